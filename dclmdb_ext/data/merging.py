"""Merges the rows of an update into a model's event log."""

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.interactions import gather_rows, mark_run_starts
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.splicing import splice_rows

_COLUMN_NAMES = EventLog._fields[1:]
# The default value of each optional column.
_DEFAULT_VALUES = {
    "events": np.int16(Role.LIKE),
    "amounts": np.float32(1),
    "positions": np.int32(0),
    "contexts": np.int32(0),
    "propensities": np.float32(0),
    "orders": np.int32(0),
}


def merge_logs(
    stored: EventLog, batch: EventLog, item_count: int, preprocessing: PreprocessingConfig
) -> EventLog:
    """Return the merged rows of both logs. `batch` is newer, and has an `indptr` for all users."""
    padding = 0, batch.user_count - stored.user_count
    stored = stored._replace(indptr=np.pad(stored.indptr, padding, "edge"))
    if batch.positions is not None:
        offset = 1 if stored.positions is None else stored.positions.max(initial=0) + 1
        batch = batch._replace(positions=batch.positions + np.int32(offset))
    users = np.flatnonzero(np.diff(batch.indptr))
    row_users, rows = _concatenate_logs(stored.take_users(users), batch.take_users(users))
    sort_times = np.arange(len(rows.items)) if rows.times is None else rows.times
    shape = len(users), item_count
    changed = EventLog.from_columns(
        row_users, shape, preprocessing, rows.items, rows.events, rows.amounts, sort_times
    ).attach_columns(contexts=rows.contexts, propensities=rows.propensities, orders=rows.orders)
    changed = changed._replace(
        times=None if rows.times is None else changed.times,
        positions=None if rows.positions is None else rows.positions[changed.positions],
    )

    return splice_rows(stored, users, changed, list(map(_DEFAULT_VALUES.get, _COLUMN_NAMES)))


def mark_duplicate_rows(stored: EventLog, batch: EventLog) -> np.ndarray:
    """Mark the rows of a timestamped `batch` that match `stored` by user, item, time and event.

    A log may contain identical rows, so each stored row matches at most one row of the batch.
    """
    row_users, rows, stored_indices = _align_logs(stored, batch)
    keys = [x for x in (rows.times, rows.events, rows.items, row_users) if x is not None]
    is_new = np.arange(len(rows.items)) >= len(stored_indices)
    is_matched = np.zeros(len(rows.items), bool)
    # Rows with equal amounts are matched first.
    for columns in [keys] if rows.amounts is None else [[rows.amounts, *keys], keys]:
        unmatched = np.flatnonzero(~is_matched)
        is_matched[unmatched] = _match_rows([x[unmatched] for x in columns], is_new[unmatched])
    return is_matched[len(stored_indices) :]


def mark_rows_with_optional_fields(log: EventLog) -> np.ndarray:
    """Mark the rows with an amount, a context or an order id. Live events have no such fields."""
    mask = np.zeros(len(log.items), bool)
    for name in ("amounts", "contexts", "orders"):
        if (column := getattr(log, name)) is not None:
            mask |= column != _DEFAULT_VALUES[name]
    return mask


def mark_completed_rows(stored: EventLog, batch: EventLog) -> tuple[np.ndarray, np.ndarray]:
    """Match `stored` rows without optional fields to `batch` rows that add them to the event.

    Details are an amount, a context or an order id; see `mark_rows_with_optional_fields`.

    Returns:
        The masks of the matched rows of `stored` and of `batch`.
    """
    stored_mask, batch_mask = (
        np.zeros(len(stored.items), bool),
        mark_rows_with_optional_fields(batch),
    )
    if not batch_mask.any():
        return stored_mask, batch_mask
    row_users, rows, stored_indices = _align_logs(stored, batch)
    keys = [x for x in (rows.times, rows.events, rows.items, row_users) if x is not None]
    is_new, has_optional_fields = (
        np.arange(len(rows.items)) >= len(stored_indices),
        mark_rows_with_optional_fields(rows),
    )
    # A batch row is a duplicate if the matching stored row already has optional fields.
    is_candidate = has_optional_fields == is_new
    is_candidate[has_optional_fields] &= ~_match_rows(
        [x[has_optional_fields] for x in keys], is_new[has_optional_fields]
    )
    is_matched = is_candidate.copy()
    is_matched[is_candidate] = _match_rows([x[is_candidate] for x in keys], is_new[is_candidate])
    stored_mask[stored_indices] = is_matched[~is_new]
    return stored_mask, is_matched[is_new]


def mark_superseded_ratings(log: EventLog, preprocessing: PreprocessingConfig) -> np.ndarray:
    """Mark each rating that a later-arriving row contradicts, for the same user, item and time."""
    assert log.times is not None and log.positions is not None
    groups = (log.mark_pair_starts() | mark_run_starts(log.times)).cumsum()
    roles, is_superseded = log.get_roles(preprocessing), np.zeros(len(groups), bool)
    ratings = np.flatnonzero((roles == Role.LOW_RATING) | (roles == Role.LIKE))
    ratings = ratings[np.lexsort([log.positions[ratings], groups[ratings]])]
    last_roles = np.zeros(len(groups) + 1, np.uint8)
    last_roles[groups[ratings]] = roles[ratings]  # the last write to an index wins
    is_superseded[ratings] = roles[ratings] != last_roles[groups[ratings]]
    return is_superseded


def mark_replaced_ratings(
    stored: EventLog, batch: EventLog, preprocessing: PreprocessingConfig
) -> np.ndarray:
    """Mark stored ratings that `batch` contradicts for the same user, item and timestamp."""
    row_users, rows, stored_indices = _align_logs(stored, batch)
    shape = batch.user_count, int(rows.items.max(initial=0)) + 1
    both = EventLog.from_columns(
        row_users, shape, preprocessing, rows.items, rows.events, None, rows.times
    )
    assert both.positions is not None
    is_new = both.positions >= len(stored_indices)
    groups = (both.mark_pair_starts() | mark_run_starts(both.times)).cumsum()
    is_replaced = mark_superseded_ratings(both, preprocessing) & np.isin(groups, groups[is_new])
    mask = np.zeros(len(stored.items), bool)
    mask[stored_indices[both.positions[is_replaced & ~is_new]]] = True
    return mask


def _align_logs(stored: EventLog, batch: EventLog) -> tuple[np.ndarray, EventLog, np.ndarray]:
    """Concatenate `batch` with its users' rows in `stored`, and also return their row indices."""
    users = np.flatnonzero(np.diff(batch.indptr)[: stored.user_count])
    stored_indices = gather_rows(stored.indptr, users)[1]
    row_users, rows = _concatenate_logs(stored.take_users(users), batch)
    row_users[: len(stored_indices)] = users[row_users[: len(stored_indices)]]
    return row_users, rows, stored_indices


def _match_rows(keys: list[np.ndarray], is_new: np.ndarray) -> np.ndarray:
    """Match stored and new rows with equal keys one to one. The stored rows come first."""
    order = np.lexsort(keys)
    starts = np.logical_or.reduce([mark_run_starts(key[order]) for key in keys])
    groups, is_new = starts.cumsum() - 1, is_new[order]
    stored_counts, new_counts = (np.bincount(groups, mask)[groups] for mask in (~is_new, is_new))
    ranks = np.arange(len(order)) - np.flatnonzero(starts)[groups] - stored_counts * is_new
    is_matched = np.empty(len(order), bool)
    is_matched[order] = ranks < np.minimum(stored_counts, new_counts)
    return is_matched


def _concatenate_logs(first: EventLog, second: EventLog) -> tuple[np.ndarray, EventLog]:
    """Return each row's user, and the concatenated columns under a single row pointer."""

    def concatenate_column(name: str) -> np.ndarray | None:
        parts = [(getattr(log, name), len(log.items)) for log in (first, second)]
        if all(column is None for column, _ in parts):
            return None
        return np.concatenate(
            [np.full(size, _DEFAULT_VALUES[name]) if x is None else x for x, size in parts]
        )

    row_users = np.concatenate([first.get_row_indices(), second.get_row_indices()])
    return row_users, EventLog(
        np.array([0, len(row_users)]), *map(concatenate_column, _COLUMN_NAMES)
    )
