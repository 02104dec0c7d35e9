"""Chooses the user column and the item column among those whose names match."""

import collections
import itertools
from collections.abc import Mapping

from dclmdb_ext.data.io.column_heuristics import HEURISTICS, ColumnSample
from dclmdb_ext.data.io.column_names import (
    ID_NOUNS,
    ITEM_CODES,
    KNOWN_NAMES,
    normalize_column_name,
    split_words,
)

_LABEL_SUFFIXES = ("name", "title")
_PRODUCT_WORDS = {"item", "lineitem", "product"}
_LINE_ID_NAMES = {
    prefix + suffix
    for prefix in ("lineitem", "orderitem", "orderlineitem")
    for suffix in ("id", "no", "number", "key")
}


def rank_id_column(role: str, column: ColumnSample) -> int | None:
    """Returns the preference for this column as user or item ids: 0 is best, None is no match."""
    known_names = KNOWN_NAMES[role]
    if normalize_column_name(column.name) in known_names:
        return known_names.index(normalize_column_name(column.name))
    ranks = (rank for rank, test in enumerate(HEURISTICS[role], len(known_names)) if test(column))
    return next(ranks, None)


def find_id_columns(role: str, columns: Mapping[int, ColumnSample]) -> list[int]:
    """Finds the best columns for user or item ids.

    Args:
        role: "user" or "item".
        columns: The columns that have no role yet, by index.

    Returns:
        The indices of the best columns. More than one means that the choice is ambiguous.
    """
    ranks = {
        index: (rank, column.last_word in _LABEL_SUFFIXES)
        for index, column in columns.items()
        if (rank := rank_id_column(role, column)) is not None
    }
    candidates = [index for index in ranks if columns[index].cells] or list(ranks)
    if role == "item":
        candidates = _drop_superseded_columns({index: columns[index] for index in candidates})
    best_rank = min((ranks[index] for index in candidates), default=None)
    return [index for index in candidates if ranks[index] == best_rank]


def _drop_superseded_columns(columns: dict[int, ColumnSample]) -> list[int]:
    """Drops line number columns, and then item name columns if there is an item code column."""
    for is_superseded in (_is_line_number, _is_label):
        columns = {
            index: column
            for index, column in columns.items()
            if not any(
                other is not column
                and other.field.list_path == column.field.list_path
                and 2 * other.filled_count >= column.filled_count
                and is_superseded(column, other)
                for other in columns.values()
            )
        } or columns
    return list(columns)


def _is_code(column: ColumnSample) -> bool:
    return column.last_word in ITEM_CODES or normalize_column_name(column.name) == "stockcode"


def _is_label(column: ColumnSample, other: ColumnSample) -> bool:
    """Returns whether `column` has display names for the items that `other` identifies."""
    if normalize_column_name(column.name) in ID_NOUNS["item"]:  # `product` may contain names or ids
        return _is_code(other) and column.matches(r"\D*|.* .*")
    if column.last_word not in _LABEL_SUFFIXES or other.last_word in _LABEL_SUFFIXES:
        return False
    entity_words = _PRODUCT_WORDS.union(split_words(column.name)[-2:-1])
    return _is_code(other) or bool(other.words & entity_words)


def _is_line_number(column: ColumnSample, other: ColumnSample) -> bool:
    """Returns whether `column` contains order line numbers, given the item column `other`."""
    if normalize_column_name(column.name) in _LINE_ID_NAMES:
        return True
    if "item" not in column.words or not column.matches(r"\d{1,18}(\.0)?", 1):
        return False
    pairs = [pair for pair in zip(column.rows, other.rows, strict=False) if all(pair)]
    if _is_code(other):  # a real item id would be constant for each SKU
        numbers_by_code = collections.defaultdict(list)
        for number, code in pairs:
            numbers_by_code[code].append(number)
        repeated = [numbers for numbers in numbers_by_code.values() if len(numbers) > 1]
        if 2 * sum(len(set(numbers)) > 1 for numbers in repeated) > len(repeated):
            return True
    if column.last_word == "id" or not (_is_code(other) or other.words & _PRODUCT_WORDS):
        return False
    numbers = [int(cell.removesuffix(".0")) for cell in column.cells]
    first = min(numbers)
    step = 10 if first == 10 else 1
    is_sequence = first in (0, 1, 10) and (
        all(b in (first, a + step) for a, b in itertools.pairwise(numbers))
        or set(numbers) == set(range(first, first + step * len(set(numbers)), step))
    )
    # A line number maps to different items in different orders.
    is_reused = len(set(pairs)) > 1.2 * len({number for number, _ in pairs})
    return is_sequence and is_reused
