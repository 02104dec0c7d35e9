"""Parses cells that contain several items: `a b c`, `a|b` or `["a", "b"]`."""

import json
import re

import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.io.dialect import SEPARATOR_NAMES

# A list as JSON, Python or NumPy prints it. A title such as "[REC]" does not match.
LIST_LITERAL = re.compile(r"""(?s)\[\s*(["'\d\[].*)?\]""")


def has_list_literals(cells: pa.Array) -> bool:
    """Returns whether every cell is in brackets, or any cell matches `LIST_LITERAL`."""
    bracketed = cells.filter(pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]")))
    return len(bracketed) == len(cells) or any(map(LIST_LITERAL.fullmatch, bracketed.to_pylist()))


def infer_list_separator(cells: list[str]) -> str | None:
    """Returns a separator that splits the cells into lists of varying length, if there is one.

    The elements must contain digits or recur in other cells, which excludes titles.
    """
    for separator in " ,;|":
        lists = [cell.replace(f"{separator} ", separator).split(separator) for cell in set(cells)]
        elements, lengths = [x for values in lists for x in values], list(map(len, lists))
        is_varied = len(set(lengths)) > 1 and sum(length > 1 for length in lengths) >= 3
        if not (is_varied and len(elements) >= 1.5 * len(lists) and all(elements)):
            continue
        are_codes = all(re.fullmatch(r"\S*\d\S*", element) for element in elements)
        if are_codes or (separator != " " and 1.5 * len(set(elements)) <= len(elements)):
            return separator
    return None


def split_cells(cells: pa.Array, separator: str | None) -> pa.Array:
    """Returns a list for each non-empty cell. With no separator, cells in brackets are parsed."""
    if separator is None:
        lists = (
            parse_list_literal(cell) if cell[0] + cell[-1] == "[]" else [cell]
            for cell in cells.to_pylist()
        )
        return pa.array(lists, pa.large_list(pa.large_string()))
    pattern = re.escape(SEPARATOR_NAMES.get(separator, separator))
    return pc.split_pattern_regex(pc.utf8_trim(cells, "[]'\" "), rf"['\" ]*{pattern}['\" ]*")


def parse_list_literal(cell: str) -> list[str]:
    """Returns the values of a list in brackets as text, with any inner lists flattened."""
    try:
        values = json.loads(cell, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        values = list(map("".join, re.findall(r""""([^"]*)"|'([^']*)'|([^\s,\[\]]+)""", cell)))
    while any(isinstance(value, list) for value in values):
        values = [x for value in values for x in (value if isinstance(value, list) else [value])]
    return ["" if value is None else str(value) for value in values] or [""]
