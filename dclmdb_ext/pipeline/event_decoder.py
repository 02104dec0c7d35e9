"""Converts stored events into the events of a request to one model."""

import datetime
import functools
from collections.abc import Sequence

from dclmdb_ext.data.events import Role
from dclmdb_ext.data.time_checks import infer_time_unit
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.request_events import RequestEvent
from dclmdb_ext.persistence.store.records import StoredEvent
from dclmdb_ext.pipeline.live_events import (
    EPOCH_SECONDS_RANGE,
    POSITIVE_ROLES,
    find_event_role,
    get_epoch_seconds,
)


class EventDecoder:
    """Decodes stored events with the preprocessing of `model`.

    The events may have been recorded while another model was being served.

    Attributes:
        time_unit: The unit of the model's times, or None if its log had none.
    """

    def __init__(self, model: Model) -> None:
        times = model.history.positives.times
        self.time_unit = None if times is None else infer_time_unit(times)
        self._find_role = functools.lru_cache(1024)(
            functools.partial(find_event_role, preprocessing=model.preprocessing)
        )

    def is_positive(self, event: StoredEvent) -> bool:
        """Returns whether the event is a view, a like or a purchase."""
        return self._find_role(event.event, event.rating) in POSITIVE_ROLES

    def decode_events(self, events: Sequence[StoredEvent]) -> list[RequestEvent]:
        """Returns the events that the model can interpret, oldest first."""
        return [
            RequestEvent(event.item_id, event.event, event.rating, self._convert_time(event))
            for event in sorted(events, key=get_epoch_seconds)
            if self._find_role(event.event, event.rating) != Role.IGNORED
        ]

    def _convert_time(self, event: StoredEvent) -> datetime.datetime | float | None:
        if self.time_unit is None:
            return None
        if self.time_unit.is_epoch:
            return datetime.datetime.fromtimestamp(get_epoch_seconds(event), datetime.UTC)
        is_log_time = event.time is not None and event.time < EPOCH_SECONDS_RANGE[0]
        return event.time if is_log_time and self.time_unit.day_length is None else None
