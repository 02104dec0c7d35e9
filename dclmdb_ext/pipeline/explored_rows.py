"""Adds the server's exploration impressions to a split, as rows with propensities."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.ids import IdIndex
from dclmdb_ext.data.interactions import encode_pair_keys, is_in_sorted
from dclmdb_ext.data.split import Split
from dclmdb_ext.persistence.store.records import MICROSECONDS_PER_SECOND, LoggedList, StoredEvent
from dclmdb_ext.pipeline.impressions import mark_clicks
from dclmdb_ext.pipeline.live_events import (
    POSITIVE_ROLES,
    LiveRows,
    add_events_to_split,
    append_row_ids,
    convert_to_log_times,
    find_event_role,
    merge_into_split,
)


def add_store_to_split(
    split: Split, events: Sequence[StoredEvent], lists: Sequence[LoggedList]
) -> Split:
    """Returns `split` with all events, and with a propensity for each explored (user, item) pair.

    A clicked impression sets the propensity of its existing row. An unclicked impression is added
    as an ignored event.
    """
    split = add_events_to_split(split, events)
    is_explored = np.fromiter(itertools.chain.from_iterable(x.explored for x in lists), bool)
    if not is_explored.any():
        return split
    lengths = [len(logged.items) for logged in lists]
    user_index = IdIndex(split.user_ids, "user")
    users = np.repeat(
        [user_index.find_index(x.user_id) if x.user_id else -1 for x in lists], lengths
    )
    if not (is_used := is_explored & (users >= 0)).any():
        return split
    kinds = {(event.event, event.rating) for event in events}
    kinds = {x for x in kinds if find_event_role(*x, split.preprocessing) in POSITIVE_ROLES}
    clicks = mark_clicks(lists, [x for x in events if (x.event, x.rating) in kinds])[is_used]
    shown_ids = itertools.chain.from_iterable(logged.items for logged in lists)
    item_ids, items = append_row_ids(split.item_ids, list(itertools.compress(shown_ids, is_used)))
    users = users[is_used].astype(np.int32)
    propensities = np.concatenate([x.propensities for x in lists])[is_used].astype(np.float32)
    seconds = (
        np.repeat([logged.time for logged in lists], lengths)[is_used] / MICROSECONDS_PER_SECOND
    )

    log, is_miss = split.event_log, ~clicks
    misses = EventLog.from_columns(
        users[is_miss],
        (len(split.user_ids), len(item_ids)),
        split.preprocessing,
        items[is_miss],
        np.full(is_miss.sum(), Role.IGNORED, np.int16),
        None,
        None if log.times is None else convert_to_log_times(seconds[is_miss], log.times),
    ).attach_columns(propensities=propensities[is_miss])
    log = _mark_clicked_rows(split, encode_pair_keys(users, items)[clicks], propensities[clicks])
    note = f"Of {len(clicks):,} explored impressions, {clicks.sum():,} led to a positive event."
    rows = LiveRows(misses, split.user_ids, item_ids, note)
    return merge_into_split(dataclasses.replace(split, event_log=log), rows)


def _mark_clicked_rows(split: Split, keys: np.ndarray, propensities: np.ndarray) -> EventLog:
    """Sets the propensity of the last positive row of each (user, item) pair in `keys`."""
    log = split.event_log
    rows = np.flatnonzero(log.mark_positives(split.preprocessing))
    row_keys = encode_pair_keys(log.get_row_indices(), log.items)[rows]
    column = (
        np.zeros(len(log.items), np.float32)
        if log.propensities is None
        else log.propensities.copy()
    )
    has_row = is_in_sorted(keys, row_keys)
    column[rows[row_keys.searchsorted(keys[has_row], "right") - 1]] = propensities[has_row]
    return log._replace(propensities=column)
