"""Converts the store's events to rows of a model's log or of a split."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.ids import append_ids
from dclmdb_ext.data.merging import mark_duplicate_rows, merge_logs
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.split import Split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.data.time_checks import TimeUnit, infer_time_unit
from dclmdb_ext.inference.request_events import RequestEvent, encode_event
from dclmdb_ext.persistence.store.records import MICROSECONDS_PER_SECOND, StoredEvent
from dclmdb_ext.runtime.errors import InputError

SECONDS_PER_DAY = 86_400
# The range of epoch seconds, as in `infer_time_unit`. Other values are in the log's own unit.
EPOCH_SECONDS_RANGE = 3e8, 1e10
MAX_GAP_SECONDS = 300 * SECONDS_PER_DAY  # the same threshold as the detection of misdated rows
POSITIVE_ROLES = Role.VIEW, Role.LIKE, Role.PURCHASE


class LiveRows(NamedTuple):
    """Live events encoded as log rows. New ids are appended to the log's existing ids."""

    batch: EventLog
    user_ids: np.ndarray
    item_ids: np.ndarray
    note: str


def encode_live_event(
    event: str | None, rating: float | None, preprocessing: PreprocessingConfig | None
) -> tuple[int, int]:
    """Returns an event's index among the model's events, and its `Role`.

    Raises:
        InputError: If the model cannot interpret the event's name or rating.
    """
    code, role, _ = encode_event(RequestEvent("", event, rating), preprocessing)
    if role in POSITIVE_ROLES and preprocessing and not preprocessing.named_events:
        # Use the same code as an exported log row would have for this event.
        code = role = int(preprocessing.classify_values(np.array([np.inf]))[0])
    return code, role


def find_event_role(
    event: str | None, rating: float | None, preprocessing: PreprocessingConfig | None
) -> int:
    """Returns an event's `Role`, which is IGNORED if the model cannot interpret it."""
    try:
        return encode_live_event(event, rating, preprocessing)[1]
    except InputError:
        return Role.IGNORED


def build_live_rows(
    events: Sequence[StoredEvent],
    log: EventLog,
    user_ids: np.ndarray,
    item_ids: np.ndarray,
    preprocessing: PreprocessingConfig,
    deleted_users: DeletedUsers,
) -> LiveRows:
    """Encodes events with a log's preprocessing, and counts the dropped events.

    Args:
        events: The events, in order of receipt.
        log: The existing rows. An event that matches a row's user, item, time and type is a
            duplicate.
        user_ids: The ids of the log's users.
        item_ids: The ids of the log's items.
        preprocessing: The meaning of event names and ratings.
        deleted_users: Users whose events are dropped.
    """
    counts, total_count = collections.Counter[str](), len(events)
    codes: dict[tuple[str | None, float | None], int] = {}
    problems: dict[tuple[str | None, float | None], str] = {}
    for kind in {(event.event, event.rating) for event in events}:
        try:
            codes[kind] = encode_live_event(*kind, preprocessing)[0]
        except InputError:
            problems[kind] = "with an event name or a rating that this log's rules cannot read"
    dropped_users = dict.fromkeys(preprocessing.placeholder_users, "with a placeholder for an id")
    dropped_users |= {
        x: "of deleted users" for x in {event.user_id for event in events} if x in deleted_users
    }
    reasons = [dropped_users.get(x.user_id) or problems.get((x.event, x.rating)) for x in events]
    counts.update(filter(None, reasons))
    events = [event for event, reason in zip(events, reasons, strict=True) if not reason]

    user_ids, users = append_row_ids(user_ids, [event.user_id for event in events])
    item_ids, items = append_row_ids(item_ids, [event.item_id for event in events])
    event_codes = np.array([codes[event.event, event.rating] for event in events], np.int16)
    batch = EventLog.from_columns(
        users,
        (len(user_ids), len(item_ids)),
        preprocessing,
        items,
        None if log.events is None and (event_codes == Role.LIKE).all() else event_codes,
        None,
        np.arange(len(events)) if log.times is None else _convert_times(events, log.times),
    )
    if log.times is None:
        batch = batch._replace(times=None)
    elif events:
        has_time = np.array([event.time is not None for event in events])[batch.positions]
        is_duplicate = np.zeros(len(events), bool)
        is_duplicate[has_time] = mark_duplicate_rows(log, batch.select(has_time))
        batch = batch.select(~is_duplicate)
        counts["that the log already has"] = int(is_duplicate.sum())
    outcomes = [f"{count:,} {reason}" for reason, count in counts.items() if count]
    summary = ", ".join([*outcomes, f"{len(batch.items):,} added"])
    return LiveRows(batch, user_ids, item_ids, f"Of {total_count:,} live events: {summary}.")


def append_row_ids(known_ids: np.ndarray, row_ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns `known_ids` followed by the new ids, and the int32 index of each row's id."""
    if not row_ids:
        return known_ids, np.zeros(0, np.int32)
    codes = {text: code for code, text in enumerate(dict.fromkeys(row_ids))}
    all_ids, indices = append_ids(known_ids, np.array(list(codes), object))
    return all_ids, indices[[codes[text] for text in row_ids]]


def get_epoch_seconds(event: StoredEvent) -> float:
    """Returns the event's timestamp if it is in epoch seconds, and otherwise its receipt time."""
    if event.time is not None and EPOCH_SECONDS_RANGE[0] <= event.time < EPOCH_SECONDS_RANGE[1]:
        return event.time
    return event.sequence / MICROSECONDS_PER_SECOND


def convert_to_epoch_seconds(times: np.ndarray, unit: TimeUnit) -> np.ndarray:
    """Converts epoch `times` in `unit` to float64 epoch seconds."""
    if times.dtype.kind == "M":
        return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return times / (unit.day_length or 1) * SECONDS_PER_DAY


def convert_to_log_times(seconds: np.ndarray, log_times: np.ndarray) -> np.ndarray:
    """Converts epoch seconds to the time unit of `log_times`.

    A gap of more than 300 days after the log's end is removed, because it would decay the weights
    of all earlier rows. If the unit is not wall-clock time, the times directly follow the log's
    end.
    """
    unit, end = infer_time_unit(log_times), log_times[[log_times.argmax()]]
    order = np.argsort(seconds, kind="stable")
    if not (unit.is_epoch and unit.day_length):
        step = math.ulp(max(2 * abs(float(end[0])), 1))
        return float(end[0]) + step * (np.argsort(order) + 1)
    end_seconds = convert_to_epoch_seconds(end, unit)
    gaps = np.diff(np.maximum(seconds[order], end_seconds), prepend=end_seconds)
    shifts = np.empty(len(seconds))
    shifts[order] = np.where(gaps > MAX_GAP_SECONDS, gaps - 1, 0).cumsum()
    microseconds = np.rint((seconds - shifts) * MICROSECONDS_PER_SECOND).astype(np.int64)
    if log_times.dtype.kind == "M":
        return microseconds.astype("M8[us]").astype(np.result_type(log_times.dtype, "M8[us]"))
    ticks_per_second = round(unit.day_length / SECONDS_PER_DAY)
    if ticks_per_second > MICROSECONDS_PER_SECOND:
        return (microseconds * 1000).astype(log_times.dtype)
    return (microseconds / (MICROSECONDS_PER_SECOND // ticks_per_second)).astype(log_times.dtype)


def _convert_times(events: Sequence[StoredEvent], log_times: np.ndarray) -> np.ndarray:
    seconds = np.fromiter(map(get_epoch_seconds, events), float, len(events))
    times = convert_to_log_times(seconds, log_times)
    if infer_time_unit(log_times).is_epoch:
        return times
    own_times = np.array([event.time for event in events], float)  # None becomes NaN
    start, end = float(log_times.min()), float(log_times.max())
    return np.where(own_times <= end + 10 * (end - start), own_times, times)


def add_events_to_split(split: Split, events: Sequence[StoredEvent]) -> Split:
    """Returns `split` with `events` appended to its training part."""
    if not events:
        return split
    log, preprocessing = split.event_log, split.preprocessing
    rows = build_live_rows(
        events, log, split.user_ids, split.item_ids, preprocessing, DeletedUsers()
    )
    return merge_into_split(split, rows)


def merge_into_split(split: Split, rows: LiveRows) -> Split:
    """Returns `split` with `rows` added to its training part, and their note appended."""
    log, preprocessing = split.event_log, split.preprocessing
    assert log.positions is not None
    merged = merge_logs(log, rows.batch, len(rows.item_ids), preprocessing)
    assert merged.positions is not None
    labels = np.full(merged.positions.max() + 1, Part.NORMAL, np.uint8)
    labels[log.positions] = split.labels
    new_titles = np.full(len(rows.item_ids) - len(split.item_ids), "", object)
    return dataclasses.replace(
        split,
        event_log=merged,
        labels=labels[merged.positions],
        user_ids=rows.user_ids,
        item_ids=rows.item_ids,
        titles=None if split.titles is None else np.append(split.titles, new_titles),
        notes=(*split.notes, rows.note),
    )
