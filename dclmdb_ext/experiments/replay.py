"""Off-policy evaluation of a model by replaying each logged request."""

import bisect
import collections
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.evaluation.off_policy import Impressions, OffPolicyResult, estimate_click_rate
from dclmdb_ext.inference.engine import InferenceEngine
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.options import parse_options
from dclmdb_ext.inference.request_events import RequestEvent
from dclmdb_ext.persistence.store.records import (
    MAX_LIVE_EVENTS,
    MICROSECONDS_PER_SECOND,
    LoggedList,
    StoredEvent,
)
from dclmdb_ext.pipeline.event_decoder import EventDecoder
from dclmdb_ext.pipeline.impressions import mark_clicks
from dclmdb_ext.pipeline.live_events import convert_to_epoch_seconds
from dclmdb_ext.pipeline.live_learning import LiveData
from dclmdb_ext.runtime.errors import InputError, UnknownIdError


class ReplayResult(NamedTuple):
    estimates: OffPolicyResult
    list_count: int
    impression_count: int
    notes: tuple[str, ...]


def replay_log(model: Model, live: LiveData, runtime: RuntimeSettings) -> ReplayResult:
    """Estimates the click rate that `model` would have had on the logged requests.

    Args:
        model: Any model. It sees each user's live events as the server did at that moment.
        live: The store's lists and all of its events.
        runtime: The device and thread settings for ranking.

    Raises:
        InputError: If no logged list is later than the model's training data, or none of the
            logged requests can be replayed.
    """
    if not live.lists:
        raise InputError("the store has no logged lists; serve with `exploration` to log them")
    decoder, offset = EventDecoder(model), model.event_offsets.get(live.store_id, 0)
    learnt_until = max(offset, _find_log_end(model, decoder))
    counts = collections.Counter[str]()
    clicks = mark_clicks(live.lists, list(filter(decoder.is_positive, live.events)))
    clicks_by_list = np.split(clicks, np.cumsum([len(logged.items) for logged in live.lists]))
    events_by_user = collections.defaultdict(list)
    for event in live.events:
        if event.sequence > offset:
            events_by_user[event.user_id].append(event)

    engine = InferenceEngine(model, runtime, warn=lambda message: None)
    lists, list_clicks, targets = [], [], []
    for logged, clicks in zip(live.lists, clicks_by_list[:-1], strict=True):
        if logged.time <= learnt_until:
            counts["that precede the end of the model's data"] += 1
        elif not logged.items:
            counts["that were empty"] += 1
        else:
            try:
                targets.append(_replay_request(engine, decoder, logged, events_by_user))
            except (InputError, UnknownIdError):
                counts["whose options or events the model cannot take"] += 1
                continue
            lists.append(logged)
            list_clicks.append(clicks)
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
    if not lists:
        raise InputError(
            f"none of the {len(live.lists):,} logged lists can be used: {skipped}. A model cannot "
            "be evaluated on lists whose clicks are in its training data"
        )
    impressions, target_lists = _index_items(engine, lists, list_clicks, targets)
    user_indices: dict[str, int] = {}
    users = [user_indices.setdefault(x.user_id or x.request_id, len(user_indices)) for x in lists]
    return ReplayResult(
        estimate_click_rate(impressions, target_lists, np.array(users)),
        len(lists),
        len(impressions.items),
        (f"Left out of {len(live.lists):,} logged lists: {skipped}.",) if skipped else (),
    )


def _find_log_end(model: Model, decoder: EventDecoder) -> float:
    """Returns the model's latest time in epoch microseconds, or 0 if its times are not dates."""
    times, unit = model.history.positives.times, decoder.time_unit
    if times is None or not (unit and unit.is_epoch):
        return 0
    return convert_to_epoch_seconds(times[[times.argmax()]], unit)[0] * MICROSECONDS_PER_SECOND


def _replay_request(
    engine: InferenceEngine,
    decoder: EventDecoder,
    logged: LoggedList,
    events_by_user: dict[str, list[StoredEvent]],
) -> np.ndarray:
    request, events = json.loads(logged.request), events_by_user.get(logged.user_id or "", [])
    end = bisect.bisect(events, logged.event_sequence, key=lambda event: event.sequence)
    history = decoder.decode_events(events[max(end - MAX_LIVE_EVENTS, 0) : end])
    history += [RequestEvent(*fields) for fields in request["items"]]
    query, options = engine.build_query(logged.user_id, history), parse_options(request["options"])
    return engine.recommend_for_query(query, request["k"], options).strip_padding()[0]


def _index_items(
    engine: InferenceEngine,
    lists: Sequence[LoggedList],
    clicks: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
) -> tuple[Impressions, np.ndarray]:
    item_ids = [item for logged in lists for item in logged.items]
    items = engine.item_index.find_indices(item_ids, missing_ok=True)
    lengths = [len(logged.items) for logged in lists]
    impressions = Impressions(
        np.arange(len(lists)).repeat(lengths),
        # Unknown items get an index that matches no target item.
        np.where(items < 0, len(engine.item_ids), items),
        np.concatenate([np.arange(length) for length in lengths]),
        np.concatenate([logged.propensities for logged in lists]),
        np.concatenate([logged.explored for logged in lists]),
        np.concatenate(clicks),
    )
    target_lists = np.full((len(targets), max(map(len, targets))), -1)
    for row, target in zip(target_lists, targets, strict=True):
        row[: len(target)] = target
    return impressions, target_lists
