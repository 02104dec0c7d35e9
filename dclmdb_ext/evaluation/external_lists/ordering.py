"""Determines the order of each user's items, and checks that each user has only one list."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dclmdb_ext.data.interactions import encode_pair_keys
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.evaluation.external_lists import tables
from dclmdb_ext.evaluation.external_lists.settings import ListSettings
from dclmdb_ext.runtime.errors import InputError

_PREFIX = r"(pred(icted|iction)?|rec(ommendation|ommended)?|model|final|item|list)?"
_RANK = re.compile(_PREFIX + r"(rank(ing|s)?|rnk|position)")
_DISTANCE = re.compile(r"(cosine|euclidean|l2)?dist(ance)?")
_SCORE = re.compile(
    _PREFIX + r"(scores?|prob(a|ability)?|similarity|logit)|pred(ict(ed|ions?))?(rating)?"
    r"|est(imate)?"
)
# Rating columns often contain the ground truth, so they are the last choice for the order.
_RATING = re.compile(r"ratings?|relevance")
# Columns that never rank the items: a saved DataFrame index, or the ground truth.
_IGNORED = re.compile(r"index(level\d)?|unnamed\d|rui|label|actual|target|y?true(rating)?")
_LIST_KEY = re.compile(
    r"(algo(rithm)?|model|method|recommender|system|run|experiment|variant|fold|partition|split"
    r"|seed|dial|date|day|week|session|request|query)(name|id|version)?"
)


class Ordering(NamedTuple):
    sort_keys: np.ndarray | None  # one per (user, item) pair, lowest first; None for row order
    description: str


class OrderResolver:
    """Selects the column that ranks a table's items, and validates that choice."""

    def __init__(self, table: Table, id_columns: tuple[int, int], settings: ListSettings) -> None:
        self._table, self._settings = table, settings
        self._names = tables.get_normalized_names(table)
        self.other_columns = [i for i in range(len(table.names)) if i not in id_columns]
        self._order_column = self._select_order_column()
        self._is_rank = self._order_column in self._find_columns(_RANK)

    def get_required_columns(self) -> list[int]:
        """Returns the indices of the columns to read.

        If the ranks are unique, only the rank column and the score columns are required.
        """
        if self._order_column is not None and self._is_rank:
            return [self._order_column, *self._find_columns(_SCORE)]
        return self.other_columns

    def resolve_order(self, rows: tables.ListRows) -> Ordering:
        """Returns the sort keys of `rows`.

        Raises:
            InputError: If a key is missing, or another column could define the order.
        """
        table, index, settings = self._table, self._order_column, self._settings
        if index is None:
            if settings.lists_order:
                raise InputError(
                    f"`lists_order={settings.lists_order!r}` needs `lists_order_column`"
                )
            ordering = Ordering(None, "in row order")
        else:
            values = tables.parse_numbers(table, rows, index, settings.lists_decimal)
            if (is_missing := np.isnan(values)).any():
                name = table.names[index] if table.has_header else "rank or score"
                raise InputError(
                    f"{table.origin} has {is_missing.sum():,} rows with no {name}, starting at "
                    f"{table.locate_row(int(rows.row_indices[is_missing.argmax()]))}"
                )
            is_ascending = self._is_rank or index in self._find_columns(_DISTANCE)
            direction = settings.lists_order or ("ascending" if is_ascending else "descending")
            ordering = Ordering(
                values if direction == "ascending" else -values,
                f"by {direction} {tables.describe_column(table, index)}",
            )
        is_uncertain = index is None or index in self._find_columns(_RATING)
        if is_uncertain and settings.lists_order_column is None:
            self._check_no_conflicting_order(rows, ordering)
        return ordering

    def has_multiple_lists(self, rows: tables.ListRows, ordering: Ordering) -> bool:
        """Returns whether the ranks or scores show that some user has more than one list."""
        users, items, keys = rows.log.users, rows.log.items, ordering.sort_keys
        if (np.diff(rows.row_indices) == 0).any():  # each cell contains a whole list
            return _has_conflicting_values(users, np.zeros_like(users), rows.row_indices)
        if keys is None:
            return False
        if not self._is_rank:  # one model assigns each (user, item) pair one score
            return _has_conflicting_values(users, items, keys)
        # Equal ranks are a tie only if the scores are equal too.
        scores = [rows.columns[index] for index in self._find_columns(_SCORE)]
        return _has_conflicting_values(users, pd.factorize(keys)[0], scores[0] if scores else items)

    def find_list_key(self, rows: tables.ListRows, has_multiple_lists: bool) -> int | None:
        """Returns a column, such as `algorithm`, that distinguishes several lists of one user.

        Args:
            rows: The (user, item) pairs, with the columns to examine.
            has_multiple_lists: Whether the ranks or scores have already shown several lists.
        """
        if self._is_rank and not has_multiple_lists:
            return None
        candidates, user_count = [], len(rows.log.user_ids)
        for index, column in rows.columns.items():
            if index == self._order_column or pa.types.is_nested(column.type):
                continue
            codes = column.dictionary_encode("encode").combine_chunks().indices.to_numpy()
            sizes = pd.DataFrame({"user": rows.log.users, "code": codes}).value_counts()
            if len(sizes) == user_count:
                continue
            if _LIST_KEY.fullmatch(self._names[index]):
                return index
            # Every value of a list key usually occurs equally often for every user. That is rarely
            # true of an item attribute.
            is_complete = len(sizes) == user_count * (int(codes.max()) + 1) and user_count > 1
            if is_complete and (has_multiple_lists or sizes.min() == sizes.max() > 1):
                candidates.append(index)
        return next(iter(candidates), None)

    def _find_columns(self, *patterns: re.Pattern[str]) -> list[int]:
        return [
            index
            for index in self.other_columns
            if any(pattern.fullmatch(self._names[index]) for pattern in patterns)
        ]

    def _select_order_column(self) -> int | None:
        table, name = self._table, self._settings.lists_order_column
        if name == "none":
            return None
        if name is not None:
            if (index := tables.find_column(table, name)) not in self.other_columns:
                raise InputError(
                    f"`lists_order_column={name!r}` must name a column of {table.origin} other "
                    f"than the ids; its columns are {table.format_names()}"
                )
            return index
        for patterns in ([_RANK], [_SCORE, _DISTANCE], [_RATING]):
            if len(indices := self._find_columns(*patterns)) > 1:
                raise self._create_ambiguity_error(indices)
            if indices:
                return indices[0]
        return None

    def _check_no_conflicting_order(self, rows: tables.ListRows, ordering: Ordering) -> None:
        """Rejects a numeric column with an unknown name that would give a different order."""
        keys = [] if ordering.sort_keys is None else [ordering.sort_keys]
        order = np.lexsort([*keys, rows.log.users])
        is_same_user = np.diff(rows.log.users[order]) == 0
        ignored = {self._order_column, *self._find_columns(_IGNORED, _LIST_KEY)}
        decimal = self._settings.lists_decimal
        for index in sorted(rows.columns.keys() - ignored):
            if self._table.has_header and not self._names[index]:  # an unnamed DataFrame index
                continue
            try:
                values = tables.parse_numbers(self._table, rows, index, decimal)
            except InputError:  # not a numeric column
                continue
            with np.errstate(invalid="ignore"):
                steps = np.diff(values[order])[is_same_user]
            is_rank_in_order = (steps == 1).all()
            # A constant step of -1 could be a reversed rank instead of a score.
            is_score_in_order = not ((steps > 0).any() or (steps == -1).all())
            if not (is_rank_in_order or is_score_in_order):
                selected = [] if self._order_column is None else [self._order_column]
                raise self._create_ambiguity_error([*selected, index])

    def _create_ambiguity_error(self, indices: Sequence[int]) -> InputError:
        table = self._table
        columns = " or ".join(tables.describe_column(table, index) for index in indices)
        example = table.names[indices[-1]] if table.has_header else str(indices[-1] + 1)
        return InputError(
            f"{table.origin}: the order of the items is ambiguous, as {columns} may or may not "
            f"define it. Set `lists_order_column={example!r}` (with `lists_order='ascending'` if "
            "the lowest value is best), or `lists_order_column='none'` for row order"
        )


def _has_conflicting_values(
    users: np.ndarray, codes: np.ndarray, values: np.ndarray | pa.ChunkedArray
) -> bool:
    """Returns whether two rows have the same user and code, but different values."""
    keys = encode_pair_keys(users, codes)
    if np.diff(np.sort(keys)).all():  # the common case; sorting checks it faster than hashing
        return False
    distinct = pd.DataFrame({"key": keys, "value": np.asarray(values)}).drop_duplicates()
    return bool(distinct["key"].duplicated().any())
