"""Settings for reading, preprocessing and splitting a log."""

import math
import numbers

from dclmdb_ext.config.declare import SettingGroup, setting
from dclmdb_ext.runtime.errors import InputError

_COLUMN_HELP = "by name or by position from 1 (default: inferred from its name)"
_OPTIONAL_COLUMN_HELP = "by name or by position from 1, or none (default: inferred from its name)"


class ReadingSettings(SettingGroup):
    """The format and the columns of a log. A setting that is None is inferred."""

    user_column: str | None = setting(None, f"the column of user ids, {_COLUMN_HELP}")
    item_column: str | None = setting(None, f"the column of item ids, {_COLUMN_HELP}")
    rating_column: str | None = setting(
        None, f"the column of ratings, counts or clicks, {_OPTIONAL_COLUMN_HELP}"
    )
    event_column: str | None = setting(
        None, f"the column of events' names, {_OPTIONAL_COLUMN_HELP}"
    )
    time_column: str | None = setting(None, f"the column of times, {_OPTIONAL_COLUMN_HELP}")
    order_column: str | None = setting(None, f"the column of order ids, {_OPTIONAL_COLUMN_HELP}")
    feedback: str | None = setting(
        None,
        "what the rating column holds (default: inferred from its name and values)",
        choices=("rating", "count", "click"),
    )
    time_format: str | None = setting(
        None, "the format of dates, in strptime codes (default: inferred from the column)"
    )
    decimal: str | None = setting(
        None, "the decimal mark (default: inferred from the column)", choices=("point", "comma")
    )
    separator: str | None = setting(
        None, "the column separator of a text file (default: inferred from the file)"
    )
    list_separator: str | None = setting(
        None, "the separator of several items in one cell, or none if each cell is one id"
    )
    encoding: str = setting("utf-8", "the encoding of a text file, such as cp1252 or utf-16")
    query: str | None = setting(None, "the SQL query for a log that is given as a database URL")


class DataSettings(ReadingSettings):
    """Reading, preprocessing and split settings."""

    min_rating: float | None = setting(
        None, "the lowest rating that is a positive (default: 80% of the scale's maximum)"
    )
    event_weights: dict[str, float] | None = setting(
        None, "weights such as view=1 buy=4 hide=-1, where 0 ignores an event and less is a dislike"
    )
    count_power: float = setting(
        0.25, "a count c multiplies its weight by log2(1 + c) to this power", least=0, most=4
    )
    context_columns: list[str] | None = setting(
        None,
        "columns that describe a visit, such as a country or a device, for blend to learn from",
    )
    items_query: str | None = setting(None, "the SQL query for a catalogue in a database")
    users_query: str | None = setting(None, "the SQL query for a table of users in a database")
    text_encoder: str | None = setting(
        None, "the name or path of a sentence-transformers model that embeds the items' text"
    )
    repeats: bool = setting(False, "allow recommending items that the user already has")
    max_time_gap: float | str | None = setting(
        None,
        "rows this far ahead of the rest count as misdated: in days, or else in the times' own"
        " unit; none keeps all rows (default: 300 days, or ten spans of plain numbers)",
        choices=("none",),
        least=0,
    )
    k_core: int = setting(0, "keep only users and items with this many positives", least=0)
    split: str | None = setting(
        None,
        "how to hold data out (default: as given, or else by time if the log has times)",
        choices=("random", "time", "last", "leave-one-out", "intervened"),
    )
    validation_share: float = setting(0.1, "the share held out for validation", least=0, most=0.3)
    test_share: float = setting(0.2, "the share held out for the test", least=0, most=0.4)
    intervened_share: float | None = setting(
        None,
        "the share of intervened training data, plus a fixed half of normal training data",
        least=0,
        most=0.2,
    )

    def __post_init__(self) -> None:
        if isinstance(names := self.context_columns, str | tuple | list):
            distinct = dict.fromkeys([names] if isinstance(names, str) else map(str, names))
            object.__setattr__(self, "context_columns", list(distinct) or None)
        super().__post_init__()
        if self.intervened_share is not None and self.split not in (None, "intervened"):
            raise InputError(f"`intervened_share` needs the intervened split, got {self.split!r}")
        for name, weight in (self.event_weights or {}).items():
            if (
                not isinstance(weight, numbers.Real)
                or not math.isfinite(weight)
                or abs(weight) > 1e6
            ):
                raise InputError(
                    f"`event_weights` must be in [-1e6, 1e6], got {weight!r} for {name!r}"
                )
        if self.event_weights:
            weights = {str(name): float(weight) for name, weight in self.event_weights.items()}
            object.__setattr__(self, "event_weights", weights)


# The settings that apply when an existing split is evaluated without training.
EVALUATION_SETTING_NAMES = (*ReadingSettings.get_fields(), "min_rating", "event_weights", "repeats")
