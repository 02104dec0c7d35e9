"""Parses and validates the cells of a user or item column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.ids import check_float_precision, sort_ids
from dclmdb_ext.data.io.cells import EncodedColumn, is_text, match_pattern

ROUNDED_ID_PROBLEM = (
    "is an id that a spreadsheet has rounded, or that was stored as a float; export the ids as text"
)
_INTEGER = r"^(0|-?[1-9]\d*)(\.0)?$"
_FLOAT_ID = r"^-?(\d([.,]\d+)?[eE]\+?\d\d|\d{16,}[.,]0+)$"
_OBJECT_LITERAL = r"""^(\[\s*)*\{\s*["'][^"']*["']\s*:"""


def parse_ids(column: EncodedColumn, is_multi_file: bool) -> tuple[np.ndarray, np.ndarray]:
    """Maps a column to sorted ids.

    Args:
        column: The cells, all non-empty.
        is_multi_file: Whether the cells come from several files.

    Returns:
        The id index of each row, shape [rows], and the ids as int64 or str, shape [ids].

    Raises:
        InvalidCellsError: A text id has been rounded to a float.
        InputError: Float ids are too large to be exact.
    """
    ids = column.values
    if is_text(ids):
        column.reject_values(find_rounded_ids(ids), ROUNDED_ID_PROBLEM)
        # pandas writes 7 as "7.0" only in the files where the column has a missing value.
        if is_multi_file and match_pattern(ids, _INTEGER).all():
            has_mixed_spelling = not match_pattern(ids, r"\.0$").all()
            ids = pc.replace_substring_regex(ids, r"\.0$", "") if has_mixed_spelling else ids
    else:
        if pa.types.is_floating(ids.type):
            check_float_precision(ids.to_numpy())
        try:
            is_number = pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type)
            ids = ids.cast(pa.int64() if is_number else pa.large_string())
        except pa.ArrowInvalid:  # fractions, or values beyond int64
            ids = pa.array([str(value) for value in ids.to_pylist()])
    encoded = ids.dictionary_encode()
    sorted_ids, new_indices = sort_ids(encoded.dictionary)
    return new_indices[encoded.indices.to_numpy()][column.codes], sorted_ids


def find_rounded_ids(ids: pa.Array) -> np.ndarray:
    """Returns a mask of the text ids that are floats with too few digits to identify an integer."""
    is_rounded = match_pattern(ids, _FLOAT_ID)
    candidates = ids.filter(is_rounded).to_pylist()
    for index, text in zip(np.flatnonzero(is_rounded), candidates, strict=True):
        mantissa, _, exponent = text.lower().replace(",", ".").partition("e")
        decimal_count = len(mantissa.partition(".")[2])
        if exponent and not (decimal_count or "+" in exponent):  # a hexadecimal id, such as 1e18
            is_rounded[index] = False
        elif abs(float(text.replace(",", "."))) < 2**53:
            # R writes the exact id 100000 as 1e+05.
            lacks_digits = "+" in exponent and decimal_count < int(exponent)
            is_rounded[index] = lacks_digits and (decimal_count > 0 or int(exponent) >= 11)
    return is_rounded


def reject_objects(column: EncodedColumn) -> None:
    """Raises InvalidCellsError if a cell is the text of a JSON object or a Python dict."""
    if is_text(column.values):
        column.reject_values(
            match_pattern(column.values, _OBJECT_LITERAL),
            "is an object, not an id; put the id in its own column, or save the log as JSON Lines "
            "or Parquet with the same structure in every record",
        )


def find_similar_ids(ids: np.ndarray) -> list[str]:
    """Returns the ids that differ only in case, in Unicode form, or by a final "." or ".0"."""
    if ids.dtype != object:
        return []
    normalized = pa.array(ids, pa.large_string())
    if not pc.all(pc.string_is_ascii(normalized)).as_py():
        normalized = pc.utf8_normalize(normalized, "NFKC")
    normalized = pc.utf8_lower(normalized)
    if pc.any(pc.match_substring(normalized, ".")).as_py():
        normalized = pc.replace_substring_regex(normalized, r"\.0?$", "")
    groups = normalized.dictionary_encode().indices.to_numpy()
    similar = np.flatnonzero(np.bincount(groups)[groups] > 1)
    return ids[similar[np.argsort(groups[similar], kind="stable")]].tolist()
