"""Bounds the part of a very long history that a request reads."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.interactions import InteractionMatrix, is_in_sorted
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.model.queries import HistoryWindow

# A user with more than `MAX_WHOLE_HISTORY` log rows is represented by their latest `WINDOW_LENGTH`
# positives and events.
MAX_WHOLE_HISTORY, WINDOW_LENGTH = 4096, 1024
_MAX_CACHED_WINDOWS = 1024


class HistoryWindows(Mapping[int, HistoryWindow]):
    """The `HistoryWindow` of each user with a very long history, computed on first access."""

    def __init__(
        self, positives: InteractionMatrix, log: EventLog, preprocessing: PreprocessingConfig
    ) -> None:
        self._users = frozenset(np.flatnonzero(np.diff(log.indptr) > MAX_WHOLE_HISTORY).tolist())
        self._get_window = functools.lru_cache(_MAX_CACHED_WINDOWS)(
            functools.partial(_build_window, positives, log, preprocessing)
        )

    def __len__(self) -> int:
        return len(self._users)

    def __iter__(self) -> Iterator[int]:
        return iter(self._users)

    def __contains__(self, user: object) -> bool:
        return user in self._users

    def __getitem__(self, user: int) -> HistoryWindow:
        if user not in self._users:
            raise KeyError(user)
        return self._get_window(user)


def _build_window(
    all_positives: InteractionMatrix, log: EventLog, preprocessing: PreprocessingConfig, user: int
) -> HistoryWindow:
    positives = all_positives.take_users(slice(user, user + 1)).compact()
    events = log.take_users(np.array([user]))
    is_counted = is_in_sorted(events.items, positives.items) & events.mark_positives(preprocessing)
    events = events.select(is_counted).sort_chronologically()
    # Every positive has at least one counted event, so `ages` has an entry per positive.
    _, ages = np.unique(events.items[::-1], return_index=True)
    is_recent = np.zeros(len(positives.items), bool)
    is_recent[np.argsort(ages)[:WINDOW_LENGTH]] = True
    events = events.select(np.arange(len(events.items), 0, -1) <= WINDOW_LENGTH)
    return HistoryWindow(positives.select(is_recent), events, positives.items[~is_recent])
