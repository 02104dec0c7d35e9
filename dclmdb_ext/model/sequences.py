"""The input of a sequence model: each user's positive events in order, with types and time gaps."""

from typing import NamedTuple, Self

import numpy as np

from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.events import Role
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.recency import sample_times, subtract_times

# Rows of the context table. The rows below UNKNOWN_GAP are the buckets of `gap_bounds`, and the
# rows above UNKNOWN_TYPE are event types.
UNKNOWN_GAP, FIRST_EVENT, UNKNOWN_TYPE = 24, 25, 26
_EPOCH = np.datetime64(0, "s")


class Sequences(NamedTuple):
    """Packed sequences, oldest event first. Every column has one entry for each event."""

    indptr: np.ndarray  # [sequences + 1] int64, from 0
    items: np.ndarray  # int32
    gaps: np.ndarray  # int16 context rows, for the time since the previous event
    types: np.ndarray  # int16 context rows, for the event type


class EventEncoder(NamedTuple):
    """Maps time gaps and event types to rows of a model's context table."""

    gap_bounds: np.ndarray  # [UNKNOWN_GAP] float64 inclusive upper bounds, from 0 to infinity
    # [event types] int16: the context-table row of each type, or -1 unless it is positive feedback.
    type_rows: np.ndarray

    @classmethod
    def from_events(cls, events: EventLog, preprocessing: PreprocessingConfig) -> Self:
        """Fit the time-gap buckets and event types on chronological, positive `events`."""
        gaps = sample_times(compute_gaps(events))
        gaps = gaps[gaps > 0]
        shortest, longest = np.quantile(gaps, [0.01, 0.99]) if len(gaps) else (1, 1)
        bounds = np.concatenate([[0], np.geomspace(shortest, longest, UNKNOWN_GAP - 2), [np.inf]])
        encoder = cls(bounds, np.zeros(0, np.int16)).add_event_types(preprocessing)
        if events.events is not None and len(codes := np.unique(events.events)) > 1:
            encoder.type_rows[codes] = UNKNOWN_TYPE + 1 + np.arange(len(codes))
        return encoder

    @property
    def context_count(self) -> int:
        return int(self.type_rows.max(initial=UNKNOWN_TYPE)) + 1

    def add_event_types(self, preprocessing: PreprocessingConfig) -> Self:
        """Return an encoder that also accepts the event types that were appended since the fit."""
        roles = [event.role for event in preprocessing.events[len(self.type_rows) :]]
        rows = [UNKNOWN_TYPE if Role.VIEW <= role <= Role.PURCHASE else -1 for role in roles]
        return self._replace(type_rows=np.append(self.type_rows, np.array(rows, np.int16)))

    def encode_events(self, events: EventLog, last_times: np.ndarray | None = None) -> Sequences:
        """Encode chronological, positive `events`.

        Args:
            events: One row for each sequence.
            last_times: [sequences], the time of the event that precedes each row of `events`, from
                `get_last_times`. None means that no sequence has earlier events.
        """
        gap_rows = self.gap_bounds.searchsorted(compute_gaps(events, last_times)).astype(np.int16)
        starts, is_first = events.indptr[:-1], events.indptr[:-1] < events.indptr[1:]
        if last_times is not None:
            is_first &= last_times == -np.inf
        gap_rows[starts[is_first]] = FIRST_EVENT
        if events.events is None:
            type_rows = np.full(len(gap_rows), self.type_rows[Role.LIKE])
        else:
            type_rows = np.maximum(self.type_rows[events.events], UNKNOWN_TYPE)
        return Sequences(events.indptr, events.items, gap_rows, type_rows)

    def validate(self) -> None:
        """Raise ValueError if encoding could produce a row outside the context table."""
        if self.gap_bounds.shape != (UNKNOWN_GAP,):
            raise ValueError(
                f"gap_bounds must have shape {(UNKNOWN_GAP,)}, got {self.gap_bounds.shape}"
            )
        rows = self.type_rows
        if rows.dtype != np.int16 or rows.ndim != 1 or len(rows) < len(Role) or rows[Role.LIKE] < 0:
            raise ValueError(
                f"type_rows must be a 1-D int16 array of at least {len(Role)} entries, with a "
                f"non-negative entry for Role.LIKE, got {rows}"
            )


def convert_times(times: np.ndarray) -> np.ndarray:
    """Return float64 times, in days for dates. A missing time is NaN."""
    return subtract_times(times, _EPOCH) if times.dtype.kind == "M" else times.astype(np.float64)


def compute_gaps(events: EventLog, last_times: np.ndarray | None = None) -> np.ndarray:
    """Return the time since each event's predecessor, or NaN if either time is unknown."""
    gaps = np.full(len(events.items), np.nan)
    if events.times is not None:
        times, has_events = convert_times(events.times), events.indptr[:-1] < events.indptr[1:]
        gaps[1:], starts = times[1:] - times[:-1], events.indptr[:-1][has_events]
        gaps[starts] = np.nan if last_times is None else times[starts] - last_times[has_events]
    return gaps


def get_last_times(events: EventLog) -> np.ndarray:
    """Return each sequence's last time: NaN if it is unknown, and minus infinity if it is empty."""
    has_events = events.indptr[:-1] < events.indptr[1:]
    times = np.where(has_events, np.nan, -np.inf)
    if events.times is not None:
        times[has_events] = convert_times(events.times[events.indptr[1:][has_events] - 1])
    return times


def select_positive_events(
    log: EventLog, positives: InteractionMatrix, is_positive_type: np.ndarray
) -> EventLog:
    """Return the positive events of `log` whose (user, item) pair is in `positives`, in order."""
    mask = positives.compact().contains(log.to_interactions())
    return log.select(mask if log.events is None else mask & is_positive_type[log.events])


def keep_latest_events(events: EventLog, max_length: int) -> EventLog:
    """Return the last `max_length` events of each chronological sequence."""
    lengths = np.diff(events.indptr)
    if lengths.max(initial=0) <= max_length:
        return events
    return events.select(events.indptr[1:].repeat(lengths) - np.arange(lengths.sum()) <= max_length)


def append_events(earlier: EventLog, later: EventLog) -> EventLog:
    """Return each row of `earlier` followed by the same row of `later`, with float64 times."""
    logs = earlier, later
    order = np.argsort(np.concatenate([log.get_row_indices() for log in logs]), kind="stable")
    items = [log.items for log in logs]
    types = [np.full(len(x.items), Role.LIKE) if x.events is None else x.events for x in logs]
    times = [
        np.full(len(x.items), np.nan) if x.times is None else convert_times(x.times) for x in logs
    ]
    return EventLog(
        earlier.indptr + later.indptr,
        np.concatenate(items)[order],
        np.concatenate(types)[order],
        times=np.concatenate(times)[order],
    )
