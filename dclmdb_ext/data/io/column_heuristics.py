"""Heuristics that infer a column's role from its words and values when its name is not known."""

import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from dclmdb_ext.data.events import find_known_event
from dclmdb_ext.data.io.column_names import (
    ALL_ID_NOUNS,
    FEEDBACK_NAMES,
    ID_NOUNS,
    ID_SUFFIXES,
    ITEM_CODES,
    KNOWN_NAMES,
    infer_feedback_from_name,
    normalize_column_name,
    split_words,
)
from dclmdb_ext.data.io.table import NestedField

DATE = (
    r"([A-Z][a-z]{2,8},? )?"
    r"(\d{4}([-/.])\d\d?\3\d\d?"
    r"|\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\4(\d\d){1,2}"
    r"|[A-Za-z]{3,9}\.? \d\d?,? \d{4})"
    r"([ T,].*)?"
)
TIME_OF_DAY = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([AaPp][Mm]|Z|UTC|[-+]\d\d:?\d\d)?"
NUMBER = r"[-+]?[\d.,' ]*\d|(?i:true|false|yes|no)"
_SERIAL_DATE = r"[345]\d{4}([.,]\d+)?"  # days since 1899-12-30, for the years 1982 to 2064
_RATING = r"-?(10|\d)([.,][05]0*)?|(?i:true|false)"
_FLAG = r"[01](\.0)?|(?i:true|false|yes|no|[tfyn]|null|\\n)"
_CANCELLATION_TIME = re.compile(r"(cancell?(?:ed|ation)?|refund(?:ed)?)(at|on|date|time)")

# Qualifiers that do not change a name's meaning, as in `total_quantity`.
_NEUTRAL_WORDS = set(
    "user customer my given review event interaction is has was num n number of total order"
    " ordered purchase purchased sold star value utc local unix epoch ms at on line"
    " lineitem".split()
)
# Qualifiers that show that a score or count is not user feedback, as in `fraud_score`.
_NON_FEEDBACK_WORDS = set(
    "fraud risk credit spam avg average mean global helpful vote votes stock shipping net gross"
    " sentiment popularity imdb critic word page id date time text comment title type"
    " seller".split()
)
_RATING_WORDS, _FEEDBACK_WORDS = set(FEEDBACK_NAMES["rating"]), set(KNOWN_NAMES["rating"])
_AMBIGUOUS_FEEDBACK_WORDS = set("score weight count label views clicks plays".split())
_EVENT_WORDS = set("event action type kind interaction activity status feedback reaction".split())
_PAYMENT_WORDS = {"financial", "payment"}
_DELIVERY_WORDS = {"fulfillment", "fulfilment", "delivery", "shipment"}
_TIME_WORDS = set("time timestamp date datetime ts at".split())
_ACTION_WORDS = set(
    "created transaction invoice sale rating rated click clicked view viewed visit play played"
    " watched reviewed log logged t dat placed occurred".split()
)
_WORDS_IN_TIME_NAMES = (
    _TIME_WORDS | _ACTION_WORDS | _NEUTRAL_WORDS - {"number", "num", "n", "user", "customer"}
)
_MAX_SAMPLED_EVENT_TYPES = 20


class ColumnSample(NamedTuple):
    """A column's name and sampled values."""

    name: str  # for a nested field, its inference name
    rows: list[str]  # the first cells, with "" for an empty one
    cells: list[str]  # the first non-empty cells
    field: NestedField

    @property
    def words(self) -> set[str]:
        return set(split_words(self.name))

    @property
    def last_word(self) -> str:
        return "".join(split_words(self.name)[-1:])

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.rows))

    def matches(self, test: str | Callable[[str], object], min_share: float = 0.9) -> bool:
        """Returns whether `min_share` of the non-empty cells pass a pattern or a predicate."""
        predicate = re.compile(test).fullmatch if isinstance(test, str) else test
        max_failures = len(self.cells) - math.ceil(min_share * len(self.cells))
        failures = itertools.filterfalse(predicate, self.cells)
        return (
            bool(self.cells) and next(itertools.islice(failures, max_failures, None), None) is None
        )

    @property
    def has_dates(self) -> bool:
        return self.matches(DATE, 0.6) or self.matches(TIME_OF_DAY, 0.6)

    @property
    def has_serial_dates(self) -> bool:
        return bool(self.words & {"date", "datetime", "at"}) and self.matches(_SERIAL_DATE)

    @property
    def has_times(self) -> bool:
        return self.has_dates or self.has_serial_dates or self.matches(r"\d{8,}(\.\d*)?")

    @property
    def has_events(self) -> bool:
        return self.matches(find_known_event, 0.6)


def get_negative_event(name: str) -> str | None:
    """Returns the event marked by a flag column such as `is_returned` or `Cancelled at`, if any."""
    if match := _CANCELLATION_TIME.fullmatch(normalize_column_name(name)):
        name = match[1]
    event = find_known_event("".join(x for x in split_words(name) if x not in ("is", "was", "has")))
    return event.name if event is not None and event.weight < 0 else None


def is_cancellation_time(name: str) -> bool:
    """Returns whether `name` denotes a cancellation timestamp, such as `Cancelled at`.

    `returned_at` does not match, because every completed rental has that time.
    """
    return _CANCELLATION_TIME.fullmatch(normalize_column_name(name)) is not None


def is_negative_flag(column: ColumnSample) -> bool:
    """Returns whether a value in this column makes its row a return or a dislike."""
    if get_negative_event(column.name) is None:
        return False
    return bool(column.cells) if is_cancellation_time(column.name) else column.matches(_FLAG, 1)


def has_role_words(name: str) -> bool:
    """Returns whether the name could denote a feedback, event or time column."""
    words, role_words = set(split_words(name)), _FEEDBACK_WORDS | _EVENT_WORDS | _TIME_WORDS
    qualifiers = _NEUTRAL_WORDS | _ACTION_WORDS | _PAYMENT_WORDS | ALL_ID_NOUNS
    return (
        any(
            normalize_column_name(name) in KNOWN_NAMES[role] for role in ("rating", "event", "time")
        )
        or (bool(words & role_words) and words <= role_words | qualifiers)
        or get_negative_event(name) is not None
    )


def _is_id_column(column: ColumnSample, role: str, suffixes: tuple[str, ...] = ID_SUFFIXES) -> bool:
    words = [word for word in split_words(column.name) if word != "pseudo"]
    is_named = len(words) > 1 and words[-2] in ID_NOUNS[role] and words[-1] in suffixes
    return is_named and not column.has_dates


def _is_feedback_column(column: ColumnSample) -> bool | None:
    """Returns whether the column is feedback, or None if its name and its values disagree."""
    keywords = column.words & _FEEDBACK_WORDS - {"overall"}
    qualifiers = column.words - _FEEDBACK_WORDS - _NEUTRAL_WORDS
    is_candidate = (
        keywords or normalize_column_name(column.name) == "eventvalue"
    ) and column.matches(NUMBER)
    is_rating_count = keywords & _RATING_WORDS and keywords - _RATING_WORDS
    is_attribute = (  # such as `item_weight`
        qualifiers and qualifiers <= ALL_ID_NOUNS and keywords <= _AMBIGUOUS_FEEDBACK_WORDS
    )
    if not is_candidate or qualifiers & _NON_FEEDBACK_WORDS or is_rating_count or is_attribute:
        return False
    is_count = infer_feedback_from_name(column.name) in ("count", "click")
    values_match = is_count or column.matches(_RATING)
    return values_match if values_match == (qualifiers <= ALL_ID_NOUNS) else None


def _is_event_column(column: ColumnSample) -> bool:
    """Returns whether the column has events. An unqualified name needs only one known event."""
    if column.words & _NON_FEEDBACK_WORDS - _EVENT_WORDS:
        return False
    if not column.words & _EVENT_WORDS or len(set(column.cells)) > _MAX_SAMPLED_EVENT_TYPES:
        return column.matches(find_known_event, 1)
    is_unqualified = column.words <= _EVENT_WORDS | _NEUTRAL_WORDS | _PAYMENT_WORDS
    return column.has_events or (is_unqualified and any(map(find_known_event, column.cells)))


def _is_time_column(column: ColumnSample) -> bool:
    if not (column.words and column.words <= _WORDS_IN_TIME_NAMES):
        return False
    return column.has_times if column.words & _TIME_WORDS else column.has_dates


# The tests for each role, in order of preference. A result of None is ambiguous.
HEURISTICS: dict[str, list[Callable[[ColumnSample], bool | None]]] = {
    "user": [
        lambda column: _is_id_column(column, "user"),
        lambda column: column.words - _NEUTRAL_WORDS == {"email"},
    ],
    "item": [
        lambda column: column.last_word in ITEM_CODES and not column.has_dates,
        lambda column: _is_id_column(column, "item"),
        lambda column: _is_id_column(column, "item", ("title",)),
    ],
    "rating": [_is_feedback_column],
    "event": [
        # Prefer the payment status, because a refunded order's delivery status is still
        # "fulfilled".
        lambda column: _is_event_column(column) and not column.words & _DELIVERY_WORDS,
        _is_event_column,
    ],
    "time": [
        lambda column: _is_time_column(column) and "timestamp" in column.words,
        lambda column: _is_time_column(column) and not column.matches(TIME_OF_DAY),
        _is_time_column,
    ],
}
