"""Parses a time column. Numbers keep their unit, and dates become datetime64."""

import contextlib
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dclmdb_ext.data.io.cells import EncodedColumn, find_empty_cells, is_text
from dclmdb_ext.data.io.numbers import cast_to_floats
from dclmdb_ext.data.io.table import InvalidCellsError

SERIAL_FORMAT = "serial"  # the `time_format` of spreadsheet serial dates
_SERIAL_EPOCH = np.datetime64("1899-12-30", "us")
_MAX_SERIAL_DATE = 2_958_465  # 9999-12-31
_UNIT = "us"
_MAX_MISSING_SHARE = 0.1
_TWO_DIGIT_YEAR = r"^(\d\d?[-/. ]\w+[-/. ])\d\d\b(?!:)"


def cast_times(column: pa.ChunkedArray, time_format: str | None) -> pa.ChunkedArray:
    """Casts integers, timestamps and ISO 8601 text, and returns other columns unchanged.

    This fast path avoids dictionary encoding, which is slow because most times are distinct.
    """
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        zone = getattr(column.type, "tz", None)
        return column.cast(pa.timestamp(_UNIT, zone), safe=False).cast(pa.timestamp(_UNIT))
    if time_format not in (None, "ISO8601") or pa.types.is_time(column.type):
        return column
    for data_type in [pa.int64(), pa.timestamp(_UNIT)] if is_text(column) else [pa.int64()]:
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            column[:100].cast(data_type)  # a failing cast is slow, so test a prefix first
            return column.cast(data_type)
    return column


def join_date_and_time(dates: pa.ChunkedArray, times_of_day: pa.ChunkedArray) -> pa.ChunkedArray:
    """Joins a date column and a time-of-day column as text."""
    if pa.types.is_timestamp(dates.type):
        dates = dates.cast(pa.date32())
    texts = (pc.utf8_trim_whitespace(column.cast(pa.string())) for column in (dates, times_of_day))
    return pc.binary_join_element_wise(*texts, " ")


def find_missing_times(column: pa.ChunkedArray) -> np.ndarray | None:
    """Returns a mask of the empty cells, or None if there are none or too many to impute."""
    if not (column.null_count or is_text(column)):
        return None
    is_missing = find_empty_cells(column)
    return is_missing if 0 < is_missing.sum() <= len(column) * _MAX_MISSING_SHARE else None


def parse_times(column: pa.ChunkedArray, time_format: str | None) -> tuple[np.ndarray, str | None]:
    """Parses a time column.

    Args:
        column: The cells, shape [rows].
        time_format: strptime codes, "ISO8601", `SERIAL_FORMAT`, or None to infer the format.

    Returns:
        Numbers or datetime64 values, shape [rows], and the format if later rows need it. Dates
        with a time zone are converted to UTC.

    Raises:
        InvalidCellsError: A cell is empty, is not in the column's format, or is ambiguous.
    """
    if time_format == SERIAL_FORMAT:
        return _parse_serial_dates(column)
    column = cast_times(pc.utf8_trim_whitespace(column) if is_text(column) else column, time_format)
    if not column.null_count and column.type in (pa.int64(), pa.timestamp(_UNIT)):
        return _check_single_unit(column.to_numpy()), None
    encoded = EncodedColumn.from_arrow(column)
    encoded.reject_values(encoded.find_empty_values(), "is not a time")
    if time_format is None and not pa.types.is_temporal(column.type):
        for numbers in (cast_to_floats(encoded.values, mark) for mark in ("point", "comma")):
            if np.isfinite(numbers).all():
                return _check_single_unit(numbers[encoded.codes]), None
    dates, time_format = _parse_dates(encoded, time_format)
    return dates[encoded.codes], time_format


def _parse_serial_dates(column: pa.ChunkedArray) -> tuple[np.ndarray, str | None]:
    days, time_format = parse_times(column, None)
    if days.dtype.kind == "M":  # a later export of the same log may have formatted dates
        return days, time_format
    if (is_invalid := (days < 1) | (days > _MAX_SERIAL_DATE)).any():
        problem = f"{days[is_invalid][0]} is not a spreadsheet serial date"
        raise InvalidCellsError(int(is_invalid.argmax()), int(is_invalid.sum()), problem)
    return _SERIAL_EPOCH + np.round(days * 86_400.0).astype("timedelta64[s]"), SERIAL_FORMAT


def _check_single_unit(times: np.ndarray) -> np.ndarray:
    """Rejects a mix of Unix seconds and milliseconds, which would sort in the wrong order."""
    if times.dtype.kind != "M" and 5e8 < times.min() < 5e9 and times.max() > 5e11:
        is_large = times > 5e9
        if times[is_large].min() > 5e11:
            problem = f"{times[is_large][0]} is not in seconds, unlike the other timestamps"
            raise InvalidCellsError(int(is_large.argmax()), int(is_large.sum()), problem)
    return times


def _parse_dates(column: EncodedColumn, time_format: str | None) -> tuple[np.ndarray, str | None]:
    import pandas as pd

    texts = column.values.cast(pa.large_string())
    if time_format is None or "%Z" not in time_format:
        texts = pc.replace_substring_regex(texts, r" (UTC|GMT)$", "")
    texts = texts.to_pandas()
    parsed = {
        candidate: pd.to_datetime(texts, format=candidate, errors="coerce", utc=True)
        .dt.tz_localize(None)
        .to_numpy(f"datetime64[{_UNIT}]")
        for candidate in ([time_format] if time_format else _infer_date_formats(texts[0]))
    }
    best, *others = sorted(parsed, key=lambda candidate: np.isnat(parsed[candidate]).sum())
    column.reject_values(
        np.isnat(parsed[best]), f"is not a date in the format {best!r}; set `time_format`"
    )
    alternatives = [candidate for candidate in others if not np.isnat(parsed[candidate]).any()]
    choices = " or ".join(f"`time_format={candidate!r}`" for candidate in [best, *alternatives])
    for candidate in alternatives:
        problem = f"is ambiguous, as the day or the month could come first; set {choices}"
        column.reject_values(parsed[candidate] != parsed[best], problem)
    # Dates such as 01/01/2026 parse as day-first or month-first, so no format is stored.
    return parsed[best], None if alternatives else best


def _infer_date_formats(date: str) -> list[str]:
    from pandas.tseries.api import guess_datetime_format

    # pandas infers only four-digit years, and 12-hour times only before noon.
    has_two_digit_year = bool(re.match(_TWO_DIGIT_YEAR, date))
    date = re.sub(_TWO_DIGIT_YEAR, r"\g<1>1999", date)
    date = re.sub(r"(?i)\b\d\d?(:[\d:.]+ ?)[ap]m", r"11\1AM", date)
    with warnings.catch_warnings(action="ignore"):  # pandas warns when it overrides `dayfirst`
        month_first, day_first = (guess_datetime_format(date, dayfirst=d) for d in (False, True))
    if month_first is None or month_first.startswith("%Y"):
        return [month_first if month_first and re.search("%Y[^-]|%p", month_first) else "ISO8601"]
    formats = [month_first, day_first or month_first]
    formats += [x.replace("%B", "%b") for x in formats]  # "May" matches both %B and %b
    if has_two_digit_year:
        formats = [x.replace("%Y", "%y") for x in formats]
        formats += [re.sub(r"%d(.)%m(.)%y", r"%y\1%m\2%d", x) for x in formats]
    return list(dict.fromkeys(formats))
