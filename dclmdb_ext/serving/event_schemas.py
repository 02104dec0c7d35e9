"""The body of `POST /events`, with its limits."""

import datetime
import re
import time
from typing import Annotated, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, with_config

from dclmdb_ext.inference.request_events import RequestEvent, encode_event
from dclmdb_ext.persistence.store.records import NewEvent
from dclmdb_ext.pipeline.live_events import EPOCH_SECONDS_RANGE, SECONDS_PER_DAY
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.serving.reloader import ServedModel, normalize_id

MAX_BATCH_EVENTS, MAX_TEXT_LENGTH = 1000, 256
_CLOCK_TOLERANCE_SECONDS = 2 * SECONDS_PER_DAY  # allows for a local time without a time zone
_CONFIG = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

# PostgreSQL cannot store NUL in text.
_Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH, pattern=r"^[^\x00]*[^\x00\s][^\x00]*$")]
_Id = _Text | Annotated[int, Field(gt=-(2**127), lt=2**128)]


@with_config(_CONFIG)
class LiveEvent(TypedDict):
    """One user-item event. `time` is ISO 8601 or a number, and defaults to now."""

    user: _Id
    item: _Id
    event: NotRequired[_Text | None]
    rating: NotRequired[float | None]
    time: NotRequired[_Text | float | None]
    event_id: NotRequired[_Id | None]
    request_id: NotRequired[_Text | None]


@with_config(_CONFIG)
class EventBatch(TypedDict):
    events: Annotated[list[LiveEvent], Field(max_length=MAX_BATCH_EVENTS, fail_fast=True)]


class EventsResponse(BaseModel):
    stored: int
    duplicates: int = Field(description="events that the store already had")
    of_deleted_users: int = Field(description="events that were discarded")
    unknown_items: list[str] = Field(description="stored, and used after the next update")


BATCH_ADAPTER = TypeAdapter(EventBatch)


def parse_event_batch(body: bytes, served: ServedModel) -> list[NewEvent]:
    """Validates a whole batch against the schema and the model's event names and rating scale.

    Raises:
        InputError: For the first invalid event, with its index.
    """
    try:
        records = BATCH_ADAPTER.validate_json(body)["events"]
    except ValidationError as error:
        raise InputError(_describe_validation_error(error)) from None
    events = []
    for index, record in enumerate(records):
        try:
            events.append(_convert_record(record, served))
        except InputError as error:
            raise InputError(f"events[{index}]: {error}") from None
    return events


def _describe_validation_error(error: ValidationError) -> str:
    details = error.errors(include_url=False, include_input=False, include_context=False)
    location = details[0]["loc"][:3]
    messages = dict.fromkeys(
        "Text must not be blank or contain NUL"
        if x["type"] == "string_pattern_mismatch"
        else x["msg"]
        for x in details[:4]
        if x["loc"][:3] == location
    )
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x[:60]}" for x in location)
    return f"{path.removeprefix('.') or 'the body'}: {'; or '.join(messages)}"


def _convert_record(record: LiveEvent, served: ServedModel) -> NewEvent:
    engine, name, rating = served.engine, record.get("event"), record.get("rating")
    user_id = served.normalize_user(record["user"])
    item_id = normalize_id(record["item"], engine.item_index, engine.item_ids)
    # Training on a text id would convert every item id in the responses to text.
    if engine.item_ids.dtype.kind in "iu" and not re.fullmatch(r"0|-?[1-9][0-9]*", item_id):
        raise InputError(f"`item` must be an integer, like the model's ids, got {item_id[:40]!r}")
    if (preprocessing := engine.model.preprocessing) and user_id in preprocessing.placeholder_users:
        raise InputError(
            f"the user {user_id!r} is a placeholder id that many users share in the log"
        )
    if name is not None or rating is not None:
        encode_event(RequestEvent(item_id, name, rating), preprocessing)
    value, event_id = record.get("time"), record.get("event_id")
    return NewEvent(
        user_id,
        item_id,
        name,
        rating,
        None if value is None else _parse_time(value, served),
        record.get("request_id"),
        None if event_id is None else str(event_id),
    )


def _parse_time(value: str | float, served: ServedModel) -> float:
    """Returns `value` in epoch seconds, or as a plain number if the model's times are not dates."""
    low, high = EPOCH_SECONDS_RANGE
    if isinstance(value, str):
        try:
            moment = datetime.datetime.fromisoformat(value)
        except ValueError:
            raise InputError(f"`time` must be ISO 8601 or a number, got {value[:40]!r}") from None
        seconds = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    else:
        scale = next((x for x in (1, 1e3, 1e6, 1e9) if low <= value / x < high), None)
        unit = served.decoder.time_unit
        if scale is None and not (unit and unit.is_epoch):
            return value
        seconds = value / (scale or 1)
    if not low <= seconds <= time.time() + _CLOCK_TOLERANCE_SECONDS:
        raise InputError(f"`time` must be a date from 1980 to the present, got {value!r}")
    return seconds
