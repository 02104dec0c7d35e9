"""Infers the type of an attribute column, whose cells are stored as text, and parses its values."""

import dataclasses
import enum
import re
import unicodedata

import numpy as np

from dclmdb_ext.data.catalogue import TAG_SEPARATOR, TITLE, Column, normalize_tag

BOOLEAN_WORDS = {"true": 1.0, "yes": 1.0, "y": 1.0, "1": 1.0}
BOOLEAN_WORDS |= {"false": 0.0, "no": 0.0, "n": 0.0, "0": 0.0}
_MISSING_WORDS = frozenset(["-", "na", "n/a", "#n/a", "nan", "nat", "null", "none", r"\n"])
_ID_SUFFIX = re.compile(
    r"(?:^|[\W_])(id|code|sku|ean|upc|isbn|gtin|barcode|zip|zipcode|postcode|no|nr|number)s?\d*$"
    r"|(item|product|user|brand|category|seller|shop|store|author|parent|group)id$"
)
_CURRENCY = re.compile(r"\s*([$€£¥₹%]|\b(usd|eur|gbp|chf)\b)\s*")
_DATE_PREFIX = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ]\w+[-/. ]\d\d|\w{3,9} \d\d?,? \d{4}")
# The minimum parsed fraction for a numeric column, which tolerates cells such as "on request".
_MIN_PARSED_SHARE = 0.9
_SAMPLE_SIZE = 1000
_MIN_TEXT_WORDS, _MIN_TEXT_DISTINCT_SHARE = 3, 0.5


class ColumnType(enum.StrEnum):
    NUMBER = "number"
    DATE = "date"
    BOOLEAN = "boolean"
    CATEGORY = "category"  # this includes ids and codes, even if they consist of digits
    LIST = "list"  # categories, with several in a cell
    TEXT = "text"


@dataclasses.dataclass(frozen=True, eq=False)
class TypedColumn:
    """A column's type and parsed values. A cell such as `7.5|9` has several values.

    Attributes:
        type: The inferred type.
        codes: [rows] int32, the index of each row's cell among the distinct cells.
        tags: For each distinct cell, its values as normalised text.
        numbers: For a number, a date (in Unix seconds) or a boolean (0 or 1), the float64 values of
            all distinct cells. Missing values are left out. For other types it is None.
        number_cells: The index of the distinct cell that each of `numbers` is from.
        problem: Why some or all values that look like numbers or dates were not parsed, or "".
    """

    type: ColumnType
    codes: np.ndarray
    tags: list[list[str]]
    numbers: np.ndarray | None = None
    number_cells: np.ndarray | None = None
    problem: str = ""

    def compute_row_means(self) -> np.ndarray:
        """Return the [rows] float64 mean of each row's `numbers`, with NaN where it has none."""
        if self.number_cells is None:
            return np.full(len(self.codes), np.nan)
        sums = np.bincount(self.number_cells, self.numbers, len(self.tags))
        counts = np.bincount(self.number_cells, minlength=len(self.tags))
        return (sums / np.where(counts, counts, np.nan))[self.codes]


def infer_column(name: str, column: Column) -> TypedColumn:
    """Infer the type of a column, and parse its cells.

    Args:
        name: The column's name. An id-like name, such as `brand_id`, disables numeric parsing.
        column: The cells.

    Returns:
        The typed column.
    """
    cells = ([x] if name == TITLE else x.split(TAG_SEPARATOR) for x in column.values.tolist())
    tags = [list(dict.fromkeys(filter(None, map(normalize_tag, cell)))) for cell in cells]
    if name == TITLE:
        return TypedColumn(ColumnType.TEXT, column.codes, tags)
    value_cells = [i for i, cell in enumerate(tags) for x in cell if x not in _MISSING_WORDS]
    values = [x for cell in tags for x in cell if x not in _MISSING_WORDS]
    cell_indices = np.array(value_cells, np.int64)
    row_counts = np.bincount(column.codes, minlength=len(tags))[cell_indices]

    problem = ""
    if row_counts.any() and not _has_id_name(name):
        column_type, numbers, problem = _parse_values(values, row_counts)
        is_parsed = np.isfinite(numbers)
        if np.average(is_parsed, weights=row_counts) >= _MIN_PARSED_SHARE:
            if not is_parsed.all():
                problem = f"{values[is_parsed.argmin()][:40]!r} is not a {column_type}"
            parsed = numbers[is_parsed], cell_indices[is_parsed]
            return TypedColumn(column_type, column.codes, tags, *parsed, problem)

    word_count = sum(value.count(" ") + 1 for value in values)
    if word_count > _MIN_TEXT_WORDS * len(values) and (
        len(set(values)) > _MIN_TEXT_DISTINCT_SHARE * row_counts.sum()
    ):
        column_type = ColumnType.TEXT
    else:
        column_type = ColumnType.LIST if any(len(x) > 1 for x in tags) else ColumnType.CATEGORY
    return TypedColumn(column_type, column.codes, tags, problem=problem)


def _has_id_name(name: str) -> bool:
    return bool(_ID_SUFFIX.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip()).casefold()))


def _is_numeric_text(value: str) -> bool:
    return bool(_DATE_PREFIX.match(value) or re.fullmatch(r"[\W\de]+", _CURRENCY.sub("", value)))


def _parse_values(values: list[str], row_counts: np.ndarray) -> tuple[ColumnType, np.ndarray, str]:
    """Return the most likely numeric type, the values or NaN, and any date parsing error."""
    if all(value in BOOLEAN_WORDS for value in values):
        return ColumnType.BOOLEAN, np.array([BOOLEAN_WORDS[value] for value in values]), ""
    numbers = np.full(len(values), np.nan)
    sample = values[:: len(values) // _SAMPLE_SIZE + 1]
    if len(sample) < len(values) and not any(map(_is_numeric_text, sample)):
        return ColumnType.NUMBER, numbers, ""  # long text is not scanned
    has_digit = np.array([bool(re.search(r"\d", value[:20])) for value in values])
    is_zero_padded = any(re.fullmatch(r"0\d\d+", value) for value in values)
    if is_zero_padded or np.average(has_digit, weights=row_counts) < _MIN_PARSED_SHARE:
        return ColumnType.NUMBER, numbers, ""

    import pyarrow as pa

    from dclmdb_ext.data.io.numbers import cast_to_floats

    # NFKC maps full-width digits and signs to ASCII.
    prefixes = (unicodedata.normalize("NFKC", value[:40]) for value in values)
    amounts = pa.array([_CURRENCY.sub("", prefix) for prefix in prefixes], pa.string())
    parsed = (cast_to_floats(amounts, mark) for mark in ("point", "comma"))
    numbers = np.where(has_digit, min(parsed, key=lambda x: np.isnan(x).sum()), np.nan)
    is_date = np.isnan(numbers) & [bool(_DATE_PREFIX.match(value)) for value in values]
    if np.average(is_date, weights=row_counts) < _MIN_PARSED_SHARE:
        return ColumnType.NUMBER, numbers, ""

    from dclmdb_ext.data.io.table import InvalidCellsError
    from dclmdb_ext.data.io.times import parse_times

    dates = (values[index].removesuffix(" utc").title() for index in np.flatnonzero(is_date))
    texts = pa.chunked_array([list(dates)])
    seconds = np.full(len(values), np.nan)
    try:
        seconds[is_date] = parse_times(texts, None)[0].astype(np.int64) / 1e6
    except InvalidCellsError as error:
        return ColumnType.DATE, seconds, f"{str(error).split(';')[0]}; write dates as 2024-03-01"
    return ColumnType.DATE, seconds, ""
