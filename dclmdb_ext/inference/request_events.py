"""Parses the events of a request, and applies them to a user's history."""

import datetime
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role, find_known_event, normalize_event_name
from dclmdb_ext.data.history import UserHistory, generate_ordered_times, merge_positives
from dclmdb_ext.data.ids import to_id_list
from dclmdb_ext.data.interactions import InteractionMatrix, is_in_sorted
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.time_checks import convert_request_time
from dclmdb_ext.runtime.errors import InputError

_FIELDS = "item", "event", "rating", "time"
_POSITIVE_ROLES = Role.VIEW, Role.LIKE, Role.PURCHASE
_NEGATIVE_ROLES = Role.LOW_RATING, Role.RETURN, Role.DISLIKE


class RequestEvent(NamedTuple):
    item: Any
    event: str | None = None
    rating: float | None = None
    time: str | float | datetime.date | None = None


class AppliedEvents(NamedTuple):
    history: UserHistory
    sequence: EventLog  # the positive events, oldest first, as one row
    disliked_items: list[int]


def parse_events(events: Any) -> list[RequestEvent]:
    """Convert ids, records, a table or a mapping from item to rating into events.

    Raises:
        InputError: If a record has no item, or has a field that would be ignored.
    """
    if isinstance(events, Mapping):
        events = (
            [events] if "item" in events else [{"item": x, "rating": r} for x, r in events.items()]
        )
    elif hasattr(events, "columns"):
        import pyarrow as pa

        table = events.reset_index(drop=True) if hasattr(events, "reset_index") else events
        events = pa.table(table).to_pylist()
    elif (
        isinstance(events, Iterable)
        and not isinstance(events, str | bytes)
        and not hasattr(events, "dtype")
    ):
        events = list(events)
    if not (
        isinstance(events, list) and any(isinstance(x, Mapping | RequestEvent) for x in events)
    ):
        return [RequestEvent(item) for item in to_id_list(events)]
    return [_parse_event(event) for event in events]


def _parse_event(event: Any) -> RequestEvent:
    if isinstance(event, RequestEvent):
        return event
    fields = event if isinstance(event, Mapping) else {"item": event}
    if fields.get("item") is None or not fields.keys() <= set(_FIELDS):
        raise InputError(
            "an event requires the field 'item', and may also have 'event', 'rating' and 'time'; "
            f"got the fields {[str(name)[:40] for name in list(fields)[:10]]}"
        )
    # Tables mark a missing value with NaN.
    values = {name: None if value != value else value for name, value in fields.items()}
    return RequestEvent(**values | {"item": to_id_list([fields["item"]])[0]})


def encode_event(
    event: RequestEvent, preprocessing: PreprocessingConfig | None
) -> tuple[int, int, float]:
    """Return the event's index among the model's event types, its role and its weight."""
    code, role, weight = int(Role.LIKE), int(Role.LIKE), 1.0
    if event.event is not None:
        events = preprocessing.events if preprocessing else ()
        name = normalize_event_name(str(event.event))
        default = find_known_event(name)
        # An event type missing from the training log maps to the log's first type with the same
        # default role.
        matches = [i for i, x in enumerate(events) if x.name and x.name == name] or [
            i
            for i, x in enumerate(events)
            if default and x.name and (x.role, x.weight) == (default.role, default.weight)
        ]
        if matches:
            code, role, weight = matches[0], events[matches[0]].role, events[matches[0]].weight
        elif default:
            code = role = default.role
        else:
            names = [x.name for x in events if x.name] or ["view", "like", "purchase", "dislike"]
            raise InputError(
                f"unknown event {str(event.event)[:40]!r}; expected one of {', '.join(names)}"
            )
    if (rating := event.rating) is not None:
        if not (preprocessing and preprocessing.feedback == "rating"):
            raise InputError(
                f"item {str(event.item)!r} has the rating {rating!r}, but the model's training log "
                "had no ratings, so the scale is unknown; use the event 'like' or 'dislike'"
            )
        scale = preprocessing.scale
        is_number = isinstance(rating, numbers.Real) and math.isfinite(rating)
        if not is_number or (
            scale and scale.is_standard and not scale.min_value <= rating <= max(1.5 * scale.top, 5)
        ):
            raise InputError(
                "`rating` must be a finite number on the rating scale"
                + (
                    f" [{scale.min_value:g}, {max(1.5 * scale.top, 5):g}]"
                    if scale and scale.is_standard
                    else ""
                )
                + f", got {rating!r}"
            )
        if preprocessing.classify_values(np.array([float(rating)]))[0] == Role.LOW_RATING:
            code = role = int(Role.LOW_RATING)
    return code, role, weight


def apply_events(
    history: UserHistory | None,
    events: list[RequestEvent],
    items: list[int],
    preprocessing: PreprocessingConfig | None,
    reference_time: np.ndarray | None,
) -> AppliedEvents:
    """Add events to one user's history, and add their items to the excluded items.

    Args:
        history: The stored history, or None for an unknown user.
        events: Oldest first, unless all of them have a time.
        items: The index of each event's item.
        preprocessing: The meaning of event names and ratings.
        reference_time: [1], the time that event ages are measured from, or None if the training
            log has no timestamps.
    """
    times = None
    if any(event.time is not None for event in events):
        if reference_time is None:
            raise InputError(
                "an event in `items` has a `time`, but the model's log had no time column"
            )
        times = np.array([convert_request_time(event.time, reference_time) for event in events])
        if (times == times).all():
            order = np.argsort(times, kind="stable")
            events, items, times = (
                [events[i] for i in order],
                [items[i] for i in order],
                times[order],
            )

    weights: dict[int, float] = {}
    last_indices: dict[int, int] = {}
    disliked: dict[int, None] = {}
    positive_indices, codes = [], []
    for index, (event, item) in enumerate(zip(events, items, strict=True)):
        is_bare = event.event is None and event.rating is None
        code, role, weight = (
            (Role.LIKE, Role.LIKE, 1.0) if is_bare else encode_event(event, preprocessing)
        )
        if role in _POSITIVE_ROLES:
            weights[item], last_indices[item] = max(weight, weights.get(item, 0)), index
            disliked.pop(item, None)
            positive_indices.append(index)
            codes.append(code)
        elif role in _NEGATIVE_ROLES:
            weights.pop(item, None)
            disliked[item] = None
    positive_indices, codes = (
        [x for x, i in zip(values, positive_indices, strict=True) if items[i] in weights]
        for values in (positive_indices, codes)
    )
    sequence = EventLog(
        np.array([0, len(codes)]),
        np.array([items[index] for index in positive_indices], np.int32),
        np.array(codes, np.int16),
        times=None if times is None else times[positive_indices],
    )

    new_items = sorted(weights)
    positives = InteractionMatrix(np.array([0, len(new_items)]), np.array(new_items, np.int32))
    if any(weight != 1 for weight in weights.values()):
        positives = positives._replace(
            weights=np.array([weights[x] for x in new_items], np.float32)
        )
    if reference_time is not None:
        indices = np.array([last_indices[item] for item in new_items], np.int64)
        new_times = generate_ordered_times(reference_time, len(events) - 1 - indices)
        positives = positives._replace(
            times=new_times if times is None else np.fmin(new_times, times[indices])
        )
    excluded = np.array(sorted(set(items)), np.int32)
    if history is not None:
        stored = history.positives.compact()
        if disliked:
            stored = stored.select(~np.isin(stored.items, list(disliked)))
        positives = merge_positives(stored, positives)
        earlier = history.excluded_items.compact().items
        excluded = np.append(earlier, excluded[~is_in_sorted(excluded, earlier)])
        excluded.sort(kind="stable")  # merges the two sorted runs in linear time
    history = UserHistory(positives, InteractionMatrix(np.array([0, len(excluded)]), excluded))
    return AppliedEvents(history, sequence, list(disliked))
