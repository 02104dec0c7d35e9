"""The input of every retriever, feature set and scorer."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.sharding import concatenate_rows
from dclmdb_ext.model.lazy_bias import Bias
from dclmdb_ext.model.vector_index import SearchBackend


class HistoryWindow(NamedTuple):
    """The most recent interactions of one user with a very long history."""

    positives: InteractionMatrix
    events: EventLog  # positive events, oldest first
    omitted_items: np.ndarray  # the earlier positives, ascending


@dataclasses.dataclass(slots=True)
class QueryBatch:
    """A batch of recommendation queries, with one query per user.

    Attributes:
        backend: The kernels and vector indexes that serve the queries.
        history: Each query's positives and excluded items, with the request's events applied.
        users: The model's indices of the users, or None if all users are unknown.
        stored_history: The known users' history before the request's events were applied, which
            the model's stored user state reflects. None if the request did not change `history`.
        event_log: The model's log of all users, which gives each history its order.
        request_events: The events that came with the request, oldest first in each row.
        item_filter: [items] bool, where false excludes an item from every list.
        item_boosts: [items] float32 log-odds boosts, which the bias includes and retrievers also
            apply.
        contexts: For each query, values keyed by context column or user attribute. They override
            the user's stored values.
        windows: The `HistoryWindow` that limits the positives of each user with a very long
            history, keyed by user index.
    """

    backend: SearchBackend
    history: UserHistory
    users: np.ndarray | slice | None = None
    stored_history: UserHistory | None = None
    event_log: EventLog | None = None
    request_events: EventLog | None = None
    item_filter: np.ndarray | None = None
    item_boosts: Bias | None = None
    contexts: Sequence[Mapping[str, str]] | None = None
    windows: Mapping[int, HistoryWindow] | None = None
    cache: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_users(
        cls,
        backend: SearchBackend,
        users: np.ndarray | slice,
        history: UserHistory,
        event_log: EventLog | None = None,
    ) -> Self:
        """Build queries for known users, from the `history` and `event_log` of all users."""
        return cls(backend, history.take_users(users), users, None, event_log)

    def __len__(self) -> int:
        return len(self.history.positives.indptr) - 1

    @property
    def positives(self) -> InteractionMatrix:
        """Each query's positives, as a compact `InteractionMatrix`."""
        return self.get_cached("positives", self.history.positives.compact)

    @property
    def user_indices(self) -> np.ndarray | None:
        users = self.users
        return np.arange(users.start, users.stop) if isinstance(users, slice) else users

    def count_positives(self) -> np.ndarray:
        """Return each query's number of positives, including those outside its window."""
        counts = self.history.positives.count_per_user()
        for row, window in self._find_windows():
            counts[row] += len(window.omitted_items)
        return counts

    def collect_all_positives(self) -> InteractionMatrix:
        """Return the items of each query's positives, including those outside its window."""
        positives = self.positives.drop_values()
        if not (windows := self._find_windows()):
            return positives
        rows = np.repeat([x for x, _ in windows], [len(x.omitted_items) for _, x in windows])
        items = np.concatenate([x.omitted_items for _, x in windows])
        return positives.merge(InteractionMatrix.from_pairs(rows, items, len(self)))

    def has_positive(self, item: int) -> bool:
        """Return whether `item` is a positive of any query, inside or outside its window."""
        omitted = (window.omitted_items for _, window in self._find_windows())
        return any(item in items for items in (self.positives.items, *omitted))

    def collect_stored_events(self) -> EventLog | None:
        """Return each known user's stored events, oldest first, or None without a log."""
        if (users := self.user_indices) is None or self.event_log is None:
            return None
        events = [(row, window.events) for row, window in self._find_windows()]
        return take_rows_with_replacements(self.event_log, users, events).sort_chronologically()

    def apply_windows(self, history: UserHistory) -> None:
        """Limit the positives to the windows, given the `history` of all users."""
        if rows := [(row, window.positives) for row, window in self._find_windows()]:
            positives = take_rows_with_replacements(history.positives, self.user_indices, rows)
            self.history = self.history._replace(positives=positives)

    def _find_windows(self) -> list[tuple[int, HistoryWindow]]:
        if not self.windows or (users := self.user_indices) is None:
            return []
        return [(row, self.windows[x]) for row, x in enumerate(users.tolist()) if x in self.windows]

    def get_cached[T](self, key: Any, compute: Callable[[], T]) -> T:
        """Return `compute()`, memoised per batch under `key`."""
        if (value := self.cache.get(key)) is None:
            value = self.cache[key] = compute()
        return value

    def take(self, rows: np.ndarray) -> Self:
        """Return the queries at `rows`, which may repeat. Cached arrays need one row per query."""
        users, stored, events = self.user_indices, self.stored_history, self.request_events
        return dataclasses.replace(
            self,
            history=self.history.take_users(rows),
            users=None if users is None else users[rows],
            stored_history=stored and stored.take_users(rows),
            contexts=self.contexts and [self.contexts[row] for row in rows.tolist()],
            request_events=events and events.take_users(rows),
            cache={key: x[rows] for key, x in self.cache.items() if isinstance(x, np.ndarray)},
        )

    def iterate_chunks(self, chunk_size: int) -> Iterator[tuple[slice, Self]]:
        """Yield consecutive chunks of queries with their rows. An empty batch is one chunk."""
        if (count := len(self)) <= chunk_size:
            yield slice(0, count), self
            return
        for start in range(0, count, chunk_size):
            stop = min(start + chunk_size, count)
            yield slice(start, stop), self.take(np.arange(start, stop))

    def replace_history(self, history: UserHistory) -> Self:
        """Return a batch of the same users with their history replaced by `history`."""
        stored = None if self.users is None else self.stored_history or self.history
        return dataclasses.replace(self, history=history, stored_history=stored, cache={})

    def replace_exclusions(self, excluded_items: InteractionMatrix) -> Self:
        """Return a copy of this batch with its exclusions replaced by `excluded_items`."""
        history = UserHistory(self.history.positives, excluded_items)
        cache = {key: x for key, x in self.cache.items() if isinstance(x, np.ndarray)}
        return dataclasses.replace(self, history=history, cache=cache)


def take_rows_with_replacements[T: (EventLog, InteractionMatrix)](
    table: T, users: np.ndarray, replacements: list[tuple[int, T]]
) -> T:
    """Return `table.take_users(users)` with some rows replaced, without reading those rows.

    Args:
        table: The rows of all users.
        users: The users to take.
        replacements: Ascending indices into `users`, each with a compact table of one row.
    """
    parts, start = [], 0
    for row, replacement in replacements:
        if start < row:
            parts.append(table.take_users(users[start:row]))
        parts.append(replacement)
        start = row + 1
    if start < len(users) or not parts:
        parts.append(table.take_users(users[start:]))
    return parts[0] if len(parts) == 1 else concatenate_rows(parts)
