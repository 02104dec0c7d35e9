"""Finds and replaces a few rows of a log or a history, in one pass over the remaining rows."""

from collections.abc import Sequence

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory, build_history, has_only_unique_likes
from dclmdb_ext.data.interactions import InteractionMatrix, mark_run_starts
from dclmdb_ext.data.preprocessing import PreprocessingConfig

# With fewer entries per replaced row, masks are faster than a slice for each row.
_MIN_ENTRIES_PER_SLICE = 200


def find_item_entries(items: np.ndarray, selected: np.ndarray, item_count: int) -> np.ndarray:
    """Return the indices of the entries of a matrix's `items` that are among `selected`."""
    is_selected = np.zeros(item_count, bool)
    is_selected[selected] = True
    return np.flatnonzero(is_selected.take(items))


def find_rows_with_items(
    matrix: EventLog | InteractionMatrix, selected: np.ndarray, item_count: int
) -> np.ndarray:
    """Return the ascending rows of a compact matrix that have any of the `selected` items."""
    entries = find_item_entries(matrix.items, selected, item_count)
    rows = matrix.indptr.searchsorted(entries, "right") - 1
    return rows[mark_run_starts(rows)]


def select_columns(
    matrix: InteractionMatrix, columns: np.ndarray, item_count: int
) -> tuple[np.ndarray, InteractionMatrix]:
    """Return the rows that have any of `columns`, and the submatrix of those rows and columns."""
    entries = find_item_entries(matrix.items, columns, item_count)
    bounds = entries.searchsorted(matrix.indptr)
    rows, new_indices = np.flatnonzero(np.diff(bounds)), np.empty(item_count, np.int32)
    new_indices[columns] = np.arange(len(columns))
    indptr = np.append(bounds[rows], len(entries))
    return rows, InteractionMatrix(indptr, new_indices[matrix.items[entries]])


def splice_indptr(indptr: np.ndarray, rows: np.ndarray, new_indptr: np.ndarray) -> np.ndarray:
    """Return the CSR pointers after `rows` get the lengths that `new_indptr` describes."""
    lengths = np.diff(indptr, prepend=0)
    lengths[rows + 1] = np.diff(new_indptr)
    return lengths.cumsum()


def splice_column(
    indptr: np.ndarray,
    column: np.ndarray,
    rows: np.ndarray,
    new_indptr: np.ndarray,
    new_column: np.ndarray,
) -> np.ndarray:
    """Return a CSR `column` whose ascending `rows` are replaced by the rows of `new_column`."""
    if len(column) < _MIN_ENTRIES_PER_SLICE * len(rows):
        is_kept = np.ones(len(indptr) - 1, bool)
        is_kept[rows] = False
        is_target = is_kept.repeat(np.diff(splice_indptr(indptr, rows, new_indptr)))
        result = np.empty(len(is_target), np.result_type(column, new_column))
        result[is_target], result[~is_target] = column[is_kept.repeat(np.diff(indptr))], new_column
        return result
    chunks: list[np.ndarray] = []
    position = 0
    bounds = indptr[rows], indptr[rows + 1], new_indptr[:-1], new_indptr[1:]
    for start, stop, new_start, new_stop in zip(*(x.tolist() for x in bounds), strict=True):
        chunks += column[position:start], new_column[new_start:new_stop]
        position = stop
    return np.concatenate([*chunks, column[position:], new_column[:0]])


def splice_rows[T: (EventLog, InteractionMatrix)](
    stored: T, rows: np.ndarray, new: T, defaults: Sequence[np.generic | None] = ()
) -> T:
    """Return `stored` with its ascending `rows` replaced by the rows of `new`.

    Args:
        stored: A compact matrix or log that has each of `rows`.
        rows: The indices of the rows to replace.
        new: A compact matrix or log, with a row for each of `rows`.
        defaults: For each column, its value if only one of `stored` and `new` has the column.
    """

    def splice_values(index: int) -> np.ndarray | None:
        if stored[index] is None and new[index] is None:
            return None
        column, new_column = (
            np.broadcast_to(defaults[index - 1], len(x.items)) if x[index] is None else x[index]
            for x in (stored, new)
        )
        return splice_column(stored.indptr, column, rows, new.indptr, new_column)

    indptr = splice_indptr(stored.indptr, rows, new.indptr)
    return type(stored)(indptr, *map(splice_values, range(1, len(stored))))


def splice_history(
    previous: UserHistory, log: EventLog, users: np.ndarray, preprocessing: PreprocessingConfig
) -> UserHistory:
    """Return `build_history(log)`, given the history before the rows of `users` changed."""
    if not preprocessing.repeats and has_only_unique_likes(log):
        return build_history(log, preprocessing)  # views of the log
    previous = UserHistory(*(matrix.pad_users(log.user_count) for matrix in previous))
    new = build_history(log.take_users(users), preprocessing)
    positives = splice_rows(previous.positives, users, new.positives, (None, np.float32(1), None))
    if positives.weights is not None and (positives.weights == 1).all():
        positives = positives._replace(weights=None)
    if all(x.excluded_items.items is x.positives.items for x in (previous, new)):
        return UserHistory(positives, positives.drop_values())
    return UserHistory(positives, splice_rows(previous.excluded_items, users, new.excluded_items))
