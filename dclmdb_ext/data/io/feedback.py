"""Parses the rating, event and negative-flag columns of a log."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.io.cells import EncodedColumn, match_pattern
from dclmdb_ext.data.io.column_heuristics import get_negative_event, is_cancellation_time
from dclmdb_ext.data.io.column_names import infer_feedback_from_name, normalize_column_name
from dclmdb_ext.data.io.log_columns import LogColumns
from dclmdb_ext.data.io.numbers import parse_numbers
from dclmdb_ext.data.io.schema import FLAG_PREFIX
from dclmdb_ext.data.ratings import infer_feedback_from_values

_MAX_EVENT_TYPES = 1000


class Feedback(NamedTuple):
    """The value of each row, and the settings that were inferred to parse it."""

    values: np.ndarray | None = None
    kind: str | None = None  # "rating", "count", "click" or "sign"
    decimal: str | None = None


def parse_ratings(columns: LogColumns, settings: DataSettings) -> Feedback:
    """Parses the rating column. Rows with no value are dropped, unless they have an event.

    Raises:
        InputError: A cell is not a number.
    """
    if "rating" not in columns.encoded:
        return Feedback()
    values, decimal = _parse_column(columns, "rating", settings)
    name, is_missing = columns.get_inference_name("rating"), np.isnan(values)
    kind = infer_feedback_from_name(name)
    if (
        normalize_column_name(name) == "label"
        and (is_missing | (values == 0) | (values == 1)).all()
    ):
        kind = "click"
    kind = settings.feedback or kind or infer_feedback_from_values(values)
    is_flag = get_negative_event(columns.get_inference_name("event"))
    if is_missing.any() and ("event" not in columns.encoded or is_flag):
        columns.skip_rows(is_missing, f"with no {kind}")
        values = values[~is_missing]
    return Feedback(values, kind, decimal)


def apply_negative_flags(
    columns: LogColumns, feedback: Feedback, settings: DataSettings
) -> Feedback:
    """Makes a row negative if a column such as `is_returned` or `Cancelled at` is set.

    In a log with events the flag replaces the row's event, and otherwise it changes its value.

    Raises:
        InputError: A flag is not a boolean.
    """
    roles = [role for role in columns.encoded if role.startswith(FLAG_PREFIX)]
    if get_negative_event(columns.get_inference_name("event")) and not settings.event_weights:
        roles.append("event")
    masks = {role: _parse_flag(columns, role, settings) for role in roles}
    if "event" not in masks:
        for role, mask in masks.items():
            _replace_events(columns, mask, get_negative_event(columns.get_inference_name(role)))
        return feedback
    is_negative = np.logical_or.reduce(list(masks.values()))
    del columns.encoded["event"]
    if feedback.values is None:
        return Feedback(np.where(is_negative, -1.0, 1.0), "sign")
    negative_values = 0 if feedback.kind == "rating" else -np.maximum(abs(feedback.values), 1)
    return feedback._replace(values=np.where(is_negative, negative_values, feedback.values))


def parse_events(columns: LogColumns) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Returns each row's event index and the event names. An empty cell is the event `blank`.

    Raises:
        InputError: The column has too many distinct values to be events.
    """
    if (column := columns.encoded.get("event")) is None:
        return None, ()
    with columns.locate_errors("event"):
        is_excess = np.arange(len(column.values)) >= _MAX_EVENT_TYPES
        column.reject_values(is_excess, f"is one of over {_MAX_EVENT_TYPES:,} event types")
        names = pc.if_else(column.find_empty_values(), "blank", column.values.cast(pa.string()))
    return column.codes.astype(np.int16), tuple(names.to_pylist())


def _parse_column(
    columns: LogColumns, role: str, settings: DataSettings
) -> tuple[np.ndarray, str | None]:
    column = columns.encoded[role]
    with columns.locate_errors(role):
        numbers, decimal = parse_numbers(column, settings.decimal, columns.table.separator)
    return numbers[column.codes], decimal


def _parse_flag(columns: LogColumns, role: str, settings: DataSettings) -> np.ndarray:
    if not is_cancellation_time(columns.get_inference_name(role)):
        return _parse_column(columns, role, settings)[0] > 0
    column = columns.encoded[role]
    return match_pattern(column.values, "[1-9]")[column.codes]  # MySQL's null date is 0000-00-00


def _replace_events(columns: LogColumns, mask: np.ndarray, event_name: str | None) -> None:
    events = columns.encoded["event"]
    names = [events.values.cast(pa.large_string()), pa.array([event_name], pa.large_string())]
    replaced = EncodedColumn(pa.concat_arrays(names), np.where(mask, len(names[0]), events.codes))
    columns.encoded["event"] = replaced.take(np.arange(len(mask)))  # drops the unused names
