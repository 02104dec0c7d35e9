"""Detects timestamps in another unit, and timestamps far ahead of the rest of a log.

A misdated row would move the model's reference time, and so age every real row at once.
"""

import contextlib
import datetime
import numbers
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.log import Log
from dclmdb_ext.data.recency import find_reference_time, sample_times, subtract_times
from dclmdb_ext.runtime.errors import InputError, warn
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

# Just under a year: a mistyped year exceeds it, and a seasonal closure does not.
_MAX_GAP_DAYS = 300
_MAX_GAP_SPANS = 10  # the gap limit for times of unknown unit, in multiples of the log's span
_CLOCK_TOLERANCE_DAYS = 2  # covers every time zone
_MIN_ROW_COUNT = 30  # fewer rows have no typical spacing
_MAX_SKIPPED_SHARE, _MAX_SUSPECT_SHARE = 0.02, 0.3


class TimeUnit(NamedTuple):
    name: str
    day_length: float | None  # one day, in the unit of `subtract_times`
    is_epoch: bool = False


_DATES = TimeUnit("dates", 1.0, is_epoch=True)
_NUMBERS = TimeUnit("plain numbers", None)
# YYYYMMDD numbers jump by 8,870 from 31 December to 1 January. This day length sets the default
# gap limit to 9,990: above that jump, and below the 10,000 of a whole year.
_CALENDAR_NUMBERS = TimeUnit("YYYYMMDD numbers", 9990 / _MAX_GAP_DAYS)
_EPOCH_UNITS = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}


def infer_time_unit(times: np.ndarray) -> TimeUnit:
    """Infer the unit from the dtype and from the magnitude of the median."""
    if times.dtype.kind == "M":
        return _DATES
    median = float(times[0] if len(times) == 1 else np.median(sample_times(times)))
    if 1900_01_01 <= median <= 2199_12_31 and median % 10_000 <= 12_31:
        return _CALENDAR_NUMBERS
    for name, per_second in _EPOCH_UNITS.items():
        if 3e8 <= median / per_second < 1e10:
            return TimeUnit(f"epoch {name}", 86_400 * per_second, is_epoch=True)
    return _NUMBERS


def _get_max_gap(times: np.ndarray, unit: TimeUnit, max_time_gap: float | str | None) -> float:
    if max_time_gap is not None:
        return np.inf if max_time_gap == "none" else float(max_time_gap) * (unit.day_length or 1)
    if unit.day_length:
        return _MAX_GAP_DAYS * unit.day_length
    low, high = np.quantile(sample_times(times), [0.05, 1 - _MAX_SUSPECT_SHARE])
    return _MAX_GAP_SPANS * (high - low) if len(times) >= _MIN_ROW_COUNT and high > low else np.inf


def find_misdated_rows(
    times: np.ndarray,
    source: str,
    max_time_gap: float | str | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
) -> np.ndarray | None:
    """Find a small tail of rows that lies far ahead of a whole log.

    Args:
        times: The timestamp of each row.
        source: The log's name, for messages.
        max_time_gap: The maximum gap, in days if the time unit is known. "none" disables the limit.
        group: The ranks that store the log's other rows.

    Returns:
        A mask of the misdated rows, or None if there are none.

    Raises:
        InputError: If the tail has too many rows to skip, and too short a time span to be valid.
    """
    if (count := len(sample := group.gather_sample(times))) < _MIN_ROW_COUNT:
        return None
    max_gap = _get_max_gap(sample, infer_time_unit(sample), max_time_gap)
    sample = np.sort(sample[:: count // 100_000 + 1])
    sample[-1] = group.gather_extremes(times).max()
    offsets = subtract_times(sample, sample[:1]).astype(float)
    # Each candidate is the last row before a suspect tail.
    size = len(sample)
    candidates = np.arange(int(size * (1 - _MAX_SUSPECT_SHARE)), size - 1)
    ends, tail_medians = offsets[candidates], offsets[(candidates + size) // 2]
    recent_spans = ends - offsets[candidates - max(size // 100, 15)]
    # The interquartile range of the earlier rows.
    spreads = offsets[candidates * 3 // 4] - offsets[candidates // 4]
    gaps = offsets[candidates + 1] - ends
    is_small = size - 1 - candidates <= max(_MAX_SKIPPED_SHARE * size, 1)
    is_isolated = (gaps > max_gap) & (offsets[-1] - ends - gaps < np.minimum(spreads, gaps / 10))
    is_suspect = (tail_medians - ends > np.maximum(max_gap, 10 * recent_spans)) & (
        # A bulk import has no time spread, so the rows after it are treated as correctly dated.
        is_isolated | (is_small & (spreads > max_gap / 3000))
    )
    if not is_suspect.any():
        return None
    last = np.flatnonzero(is_suspect)[-1]
    end = sample[[candidates[last]]]
    is_misdated = subtract_times(times, end) > max_gap
    if not is_small[last] and is_misdated.any():
        raise InputError(_describe_gap(source, times, is_misdated, f"the other rows, {end[0]}"))
    return is_misdated


def find_misdated_update_rows(
    times: np.ndarray, model_times: np.ndarray, source: str, max_time_gap: float | str | None = None
) -> np.ndarray:
    """Return a mask of an update's rows that lie far ahead of the model's log, or in the future.

    Raises:
        InputError: If `times` has another unit than `model_times`, or most of it is misdated.
    """
    unit, model_unit = infer_time_unit(times), infer_time_unit(model_times)
    reference_time = find_reference_time(model_times)
    if unit != model_unit and not _are_similar_numbers(times, reference_time):
        raise InputError(
            f"{source} has times in another unit than the model's: {unit.name} such as "
            f"{times[0]}, expected {model_unit.name} such as {reference_time[0]}"
        )
    max_gap = _get_max_gap(model_times, model_unit, max_time_gap)
    leads = subtract_times(times, reference_time)
    if (is_misdated := leads > max_gap).any():
        # A long valid export can exceed `max_gap` through small consecutive steps. Scattered errors
        # can too, so accept such rows only if they are frequent.
        steps = np.unique(np.append(leads[leads > 0], 0))
        reachable = steps[np.argmax(np.diff(steps, append=np.inf) > max_gap)]
        if np.mean(is_misdated & (leads <= reachable)) > _MAX_SKIPPED_SHARE:
            is_misdated = leads > reachable
    if max_time_gap is None:
        is_misdated |= leads > _compute_max_time_offset(reference_time, model_unit)
    if is_misdated.mean() > 0.5:
        raise InputError(
            _describe_gap(source, times, is_misdated, f"the model's log, {reference_time[0]}")
        )
    return is_misdated


def _compute_max_time_offset(reference_time: np.ndarray, unit: TimeUnit) -> float:
    """Return how far past `reference_time` a row can be dated without being in the future."""
    if not (unit.is_epoch and unit.day_length):
        return np.inf
    now = np.array([np.datetime64("now")])
    now = now if unit == _DATES else now.astype(float) / 86_400 * unit.day_length
    lead = subtract_times(now, reference_time)[0] + _CLOCK_TOLERANCE_DAYS * unit.day_length
    return lead if lead >= 0 else np.inf  # a simulated log may run ahead of the clock


def _are_similar_numbers(times: np.ndarray, reference_time: np.ndarray) -> bool:
    """Return whether the magnitudes are close. A counter may grow into another unit's range."""
    if "M" in (times.dtype.kind, reference_time.dtype.kind):
        return False
    return bool(0.2 * reference_time[0] < np.median(times) < 5 * float(reference_time[0]))


def _describe_gap(source: str, times: np.ndarray, is_misdated: np.ndarray, end: str) -> str:
    return (
        f"{source} has {np.count_nonzero(is_misdated):,} rows with times such as "
        f"{times[is_misdated][0]}, which is in the future or far beyond the end of {end}. Correct "
        'the times or, if they are valid, set `max_time_gap="none"`'
    )


def drop_misdated_rows(log: Log, is_misdated: np.ndarray | None) -> Log:
    """Return `log` without the masked rows, count them in its summary and warn about them."""
    if is_misdated is None or not is_misdated.any():
        return log
    assert log.times is not None
    warn("rows were skipped: " + _describe_gap(log.origin, log.times, is_misdated, "the log"))
    log = log.drop_rows(is_misdated, "dated far ahead of the others")
    # Drop the ids that occur only in misdated rows, so that they do not enter the model.
    user_count, item_count = log.shape
    has_rows = (
        np.bincount(log.users, None, user_count) > 0,
        np.bincount(log.items, None, item_count) > 0,
    )
    return log.filter_ids(*has_rows, "")


def convert_request_time(value: Any, reference_time: np.ndarray) -> Any:
    """Convert an event's time to the type and unit of the model's [1] `reference_time`.

    Args:
        value: A number in the model's unit, a date or datetime, ISO 8601 text, or None.

    Returns:
        A datetime64 in UTC or a float. None maps to NaT or NaN.

    Raises:
        InputError: If `value` cannot be expressed in that unit.
    """
    unit = infer_time_unit(reference_time)
    if value is None:
        return np.datetime64("NaT", "us") if unit == _DATES else np.nan
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if isinstance(value, numbers.Real) and unit != _DATES and np.isfinite(float(value)):
            times = np.array([float(value)])
            if infer_time_unit(times) == unit or _are_similar_numbers(times, reference_time):
                return float(value)
        elif unit.is_epoch and unit.day_length and not isinstance(value, numbers.Real):
            moment = datetime.datetime.fromisoformat(str(value))
            moment = (
                moment.astimezone(datetime.UTC).replace(tzinfo=None) if moment.tzinfo else moment
            )
            date = np.datetime64(moment, "us")
            return date if unit == _DATES else date.astype(float) / 86_400e6 * unit.day_length
    raise InputError(
        f"an event has the time {str(value)[:40]!r}, but the model's times are {unit.name} such "
        f"as {reference_time[0]}"
    )
