"""The rows of the store."""

from typing import NamedTuple

MICROSECONDS_PER_SECOND = 1_000_000
MAX_LIVE_EVENTS, MAX_RECENT_LISTS = 200, 100  # limits on the rows that one request reads


class StoreError(OSError):
    """The store cannot be read or written at present."""


class NewEvent(NamedTuple):
    """A validated event that is not stored yet."""

    user_id: str
    item_id: str
    event: str | None = None
    rating: float | None = None
    time: float | None = None  # epoch seconds, or a plain number in the log's own unit
    request_id: str | None = None
    event_id: str | None = None


class StoredEvent(NamedTuple):
    sequence: int  # increases in commit order, and is the time of receipt in epoch microseconds
    user_id: str
    item_id: str
    event: str | None
    rating: float | None
    time: float | None
    request_id: str | None


class LoggedList(NamedTuple):
    """One logged recommendation list. Its three sequences have one entry per list position."""

    request_id: str
    time: int  # epoch microseconds
    user_id: str | None
    event_sequence: int  # the sequence number of the user's latest event used for the list
    version: str
    experiment: str | None
    variant: str | None
    request: str  # the request as JSON, for replay with another model
    items: list[str]
    propensities: list[float]  # the probability that the list contains the item
    explored: list[bool]


class WriteCounts(NamedTuple):
    """The outcome of writing one batch of events."""

    stored: int = 0
    duplicates: int = 0
    of_deleted_users: int = 0


class Backlog(NamedTuple):
    """The events that are not yet included in a model."""

    event_count: int
    first_sequence: int | None
