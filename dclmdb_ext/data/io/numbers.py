"""Parses numbers with either decimal mark, thousands separators and boolean words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.io.cells import EncodedColumn, is_text

_BOOLEANS = {"^(true|yes|t|y)$": "1", "^(false|no|f|n)$": "0"}
# The decimal mark and the thousands separator, as regular expressions.
_MARKS = {"point": (r"\.", ","), "comma": (",", r"\.")}
_MISSING = r"^(|-|n/?a|nan|null|none|\\n|#n/a)$"


def cast_to_floats(values: pa.Array, decimal: str) -> np.ndarray:
    """Returns float64 values, with NaN for text that is not a number with this decimal mark."""
    if is_text(values):
        point, group = _MARKS[decimal]
        group = f"[{group}' \u2019\u00a0\u202f]"
        values = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(values)), "\u2212", "-")
        values = pc.replace_substring_regex(values, r"^\((.*)\)$", r"-\1")  # accounting notation
        for pattern, digit in _BOOLEANS.items():
            values = pc.replace_substring_regex(values, pattern, digit)
        integer = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
        is_number = pc.match_substring_regex(
            values, rf"^[-+]?({integer}({point}\d*)?|{point}\d+)(e[-+]?\d+)?$"
        )
        values = pc.replace_substring_regex(pc.if_else(is_number, values, None), group, "")
        values = pc.replace_substring(values, ",", ".")
    elif values.type == pa.float32():
        values = values.cast(pa.string())  # a direct cast would turn 0.8 into 0.800000011
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def parse_numbers(
    column: EncodedColumn, decimal: str | None, separator: str | None
) -> tuple[np.ndarray, str | None]:
    """Parses each value of a column as a number.

    Args:
        column: The cells.
        decimal: "point", "comma", or None to infer the decimal mark.
        separator: The file's column separator, if it is delimited text.

    Returns:
        The numbers with NaN for a missing one, shape [values], and the decimal mark if it is known.

    Raises:
        InvalidCellsError: A value is not a number, or its decimal mark is ambiguous.
    """
    values, is_missing = column.values, column.find_empty_values()
    if is_text(values):
        is_null_word = pc.match_substring_regex(pc.utf8_lower(values), _MISSING)
        is_missing = np.asarray(is_null_word.fill_null(True))
    parsed = {mark: cast_to_floats(values, mark) for mark in ([decimal] if decimal else _MARKS)}
    failed = {mark: ~np.isfinite(numbers) & ~is_missing for mark, numbers in parsed.items()}
    best, *others = sorted(parsed, key=lambda mark: failed[mark].sum())
    column.reject_values(failed[best], "is not a number")
    if not others or failed[others[0]].any():
        return parsed[best], best
    if not (differs := (parsed["point"] != parsed["comma"]) & ~is_missing).any():
        return parsed[best], None
    if _is_mark_ambiguous(values.filter(differs), values.filter(~differs & ~is_missing), separator):
        hint = "set `decimal='point'` or `decimal='comma'`"
        column.reject_values(differs, f"has an ambiguous decimal mark; {hint}")
    return parsed["point"], "point"


def _is_mark_ambiguous(marked: pa.Array, integers: pa.Array, separator: str | None) -> bool:
    """Returns whether the decimal mark is ambiguous for numbers such as 1.200 and 1,200."""
    if pc.any(pc.match_substring(marked, ",")).as_py():
        return separator not in (None, ",")
    # A format that pads 1.2 to 1.200 would also write 3 as 3.000.
    return separator == ";" or (len(integers) > 0 and pc.any(pc.ends_with(marked, "0")).as_py())
