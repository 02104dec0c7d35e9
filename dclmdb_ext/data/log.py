"""An interaction log before preprocessing, with users and items as indices."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dclmdb_ext.data.ids import merge_ids
from dclmdb_ext.data.interactions import MAX_INDEX_COUNT
from dclmdb_ext.runtime.errors import InputError

_COLUMNS = (
    "users",
    "items",
    "values",
    "events",
    "times",
    "is_time_imputed",
    "contexts",
    "propensities",
    "orders",
)
MAX_CONTEXT_COUNT = 100_000  # distinct combinations of the context columns' cells
_MAX_EMPTY = 2**24  # the limit on empty matrix rows or columns, which would each get an embedding


class PrivateNote(str):
    """A note that contains ids. It is printed, but omitted from shareable reports."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Log:
    """One row for each interaction, in the order of the source."""

    origin: str  # the source's name in messages
    users: np.ndarray  # indices into user_ids
    items: np.ndarray
    user_ids: np.ndarray
    item_ids: np.ndarray
    values: np.ndarray | None = None  # NaN for an event row without a value
    feedback: str | None = None  # the feedback type: "rating", "count", "click" or "sign"
    events: np.ndarray | None = None  # indices into event_names
    event_names: tuple[str, ...] = ()
    times: np.ndarray | None = None  # numbers, or datetime64
    is_time_imputed: np.ndarray | None = None  # a mask of the rows whose time was imputed
    contexts: np.ndarray | None = None  # indices into context_values
    context_values: tuple[tuple[str, ...], ...] = ()  # each has a cell for each context column
    propensities: np.ndarray | None = None  # each row's probability of random exposure
    orders: np.ndarray | None = None  # int32 hashes of the order ids; 0 where a row has none
    titles: np.ndarray | None = None  # each item's title, from the description column
    ids_are_indices: bool = False  # ids are matrix indices, which exist even with no entry
    notes: tuple[str, ...] = ()
    # The number of skipped rows, by reason.
    skipped: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # The inferred reading settings, which updates reuse.
    inferred_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.user_ids), len(self.item_ids)

    def drop_rows(self, rows: np.ndarray, reason: str) -> "Log":
        """Returns a copy without the masked `rows`, which are counted under `reason`."""
        if not (count := int(np.count_nonzero(rows))):
            return self
        keep, columns = ~rows, {name: getattr(self, name) for name in _COLUMNS}
        return dataclasses.replace(
            self,
            **{name: column[keep] for name, column in columns.items() if column is not None},
            skipped={**self.skipped, reason: self.skipped.get(reason, 0) + count},
        )

    def filter_ids(self, users: np.ndarray, items: np.ndarray, reason: str) -> "Log":
        """Returns a re-indexed copy with only some users and items.

        Args:
            users: A mask of the users to keep, shape [users].
            items: A mask of the items to keep, shape [items].
            reason: The key under which the dropped rows are counted.
        """
        if users.all() and items.all():
            return self
        log = self.drop_rows(~(users[self.users] & items[self.items]), reason)
        return dataclasses.replace(
            log,
            users=(np.cumsum(users, dtype=np.int32) - 1)[log.users],
            items=(np.cumsum(items, dtype=np.int32) - 1)[log.items],
            user_ids=self.user_ids[users],
            item_ids=self.item_ids[items],
            titles=None if self.titles is None else self.titles[items],
        )


def from_matrix(matrix: object, origin: str, feedback: str | None = None) -> Log:
    """Builds a log with a row for each non-zero entry. The ids are the matrix indices.

    Args:
        matrix: A sparse or dense matrix, shape [users, items].
        origin: The matrix's name in messages.
        feedback: The feedback type. With None, only the signs of the entries are used.

    Raises:
        InputError: The matrix is not two-dimensional, is too large, or contains NaN.
    """
    from scipy.sparse import coo_array

    entries = coo_array(matrix)
    if entries.ndim != 2:
        raise InputError(f"{origin} must be a 2-D users x items matrix, got shape {entries.shape}")
    size = f"{origin} is {entries.shape[0]:,} x {entries.shape[1]:,} with {entries.nnz:,} entries"
    if max(*entries.shape, entries.nnz) > MAX_INDEX_COUNT:
        raise InputError(f"{size}; the limit for rows, columns and entries is {MAX_INDEX_COUNT:,}")
    if max(entries.shape) - entries.nnz > _MAX_EMPTY:
        raise InputError(
            f"{size}; the limit is {_MAX_EMPTY:,} more rows or columns than entries, because each "
            "uses memory. If these numbers are ids, pass them as a log with a user and an item "
            "column"
        )
    if missing := np.count_nonzero(np.isnan(entries.data)):
        raise InputError(f"{origin} contains NaN in {missing:,} of its entries")
    stored = entries.data != 0
    feedback = feedback or ("sign" if (entries.data < 0).any() else None)
    return Log(
        origin=origin,
        users=entries.row[stored].astype(np.int32, copy=False),
        items=entries.col[stored].astype(np.int32, copy=False),
        user_ids=np.arange(entries.shape[0], dtype=np.int64),
        item_ids=np.arange(entries.shape[1], dtype=np.int64),
        values=entries.data[stored].astype(np.float64) if feedback else None,
        feedback=feedback,
        ids_are_indices=True,
    )


def unify_ids(logs: Sequence[Log]) -> list[Log]:
    """Returns the logs re-indexed into the union of their user ids and of their item ids."""
    if len(logs) == 1:
        return list(logs)
    user_ids, user_indices = merge_ids([log.user_ids for log in logs])
    item_ids, item_indices = merge_ids([log.item_ids for log in logs])
    titles = np.full(len(item_ids), "", object)
    for log, items in zip(logs[::-1], item_indices[::-1], strict=True):
        if log.titles is not None:
            titles[items] = log.titles
    shared: dict[str, Any] = {
        "user_ids": user_ids,
        "item_ids": item_ids,
        "titles": titles if any(titles) else None,
    }
    return [
        dataclasses.replace(log, users=user[log.users], items=item[log.items], **shared)
        for log, user, item in zip(logs, user_indices, item_indices, strict=True)
    ]


def concatenate_logs(logs: Sequence[Log], origin: str) -> Log:
    """Concatenates logs. An optional column is kept only if every log has it."""
    if len(logs) == 1:
        return logs[0]
    logs = unify_ids(logs)
    names = tuple(dict.fromkeys(name for log in logs for name in log.event_names))
    logs = [reindex_events(log, names) for log in logs]
    contexts = tuple(dict.fromkeys(cells for log in logs for cells in log.context_values))
    logs = [dataclasses.replace(log, contexts=encode_contexts(log, contexts)) for log in logs]
    return dataclasses.replace(
        logs[0],
        origin=origin,
        event_names=names,
        context_values=contexts,
        notes=tuple(note for log in logs for note in log.notes),
        skipped=sum((collections.Counter(log.skipped) for log in logs), collections.Counter()),
        **{
            name: concatenate_column([getattr(log, name) for log in logs], origin)
            for name in _COLUMNS
        },
    )


def encode_contexts(log: Log, values: tuple[tuple[str, ...], ...]) -> np.ndarray | None:
    """Returns each row's int32 index into `values`, or None if `log` has no context."""
    if log.contexts is None:
        return None
    indices = {cells: index for index, cells in enumerate(values)}
    return np.array([indices[cells] for cells in log.context_values], np.int32)[log.contexts]


def reindex_events(log: Log, names: tuple[str, ...]) -> Log:
    """Returns `log` with its `events` as indices into `names`."""
    if log.events is None:
        return log
    new_indices = np.array([names.index(name) for name in log.event_names], np.int16)
    return dataclasses.replace(log, events=new_indices[log.events])


def concatenate_column(columns: Sequence[Any], origin: str) -> Any:
    """Concatenates one column of several logs, or returns None if any log omits it."""
    if any(column is None for column in columns):
        return None
    if len({column.dtype.kind == "M" for column in columns}) > 1:
        dtypes = ", ".join(str(column.dtype) for column in columns)
        raise InputError(f"{origin}: `time_column` mixes dates and numbers, got {dtypes}")
    return columns[0] if len(columns) == 1 else np.concatenate(columns)
