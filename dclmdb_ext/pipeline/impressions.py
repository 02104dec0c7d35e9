"""Attributes positive events to the logged recommendation lists that preceded them."""

import bisect
import collections
from collections.abc import Sequence

import numpy as np

from dclmdb_ext.persistence.store.records import MICROSECONDS_PER_SECOND, LoggedList, StoredEvent

ATTRIBUTION_SECONDS = 1800  # the attribution window of an event without a `request_id`


def mark_clicks(lists: Sequence[LoggedList], positives: Sequence[StoredEvent]) -> np.ndarray:
    """Marks the impressions that led to a positive event.

    An event belongs to the list with its `request_id`. Without one, it belongs to its user's latest
    list that showed the item within the preceding half hour.

    Args:
        lists: The logged recommendation lists, oldest first.
        positives: Views, likes and purchases.

    Returns:
        A mask over the concatenated items of all lists.
    """
    starts = np.cumsum([0, *(len(logged.items) for logged in lists)])
    by_request = {logged.request_id: index for index, logged in enumerate(lists)}
    by_user = collections.defaultdict(list)
    for index, logged in enumerate(lists):
        by_user[logged.user_id].append(index)

    def find_list(event: StoredEvent) -> int | None:
        if event.request_id is not None:
            index = by_request.get(event.request_id)
            is_valid = index is not None and lists[index].user_id in (None, event.user_id)
            return index if is_valid and event.item_id in lists[index].items else None  # type: ignore[index]
        indices = by_user.get(event.user_id, [])
        first, last = (
            bisect.bisect(indices, time, key=lambda index: lists[index].time)
            for time in (
                event.sequence - ATTRIBUTION_SECONDS * MICROSECONDS_PER_SECOND,
                event.sequence,
            )
        )
        return next((x for x in indices[first:last][::-1] if event.item_id in lists[x].items), None)

    is_clicked = np.zeros(starts[-1], bool)
    for event in positives:
        if (source := find_list(event)) is not None:
            is_clicked[starts[source] + lists[source].items.index(event.item_id)] = True
    return is_clicked
