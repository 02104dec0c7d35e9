"""Reads the events of one request from a table file."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.io.cells import decode_binary, normalize_type
from dclmdb_ext.data.io.column_names import normalize_column_name
from dclmdb_ext.data.io.formats import open_table
from dclmdb_ext.data.io.table import InvalidCellsError
from dclmdb_ext.data.io.times import parse_times
from dclmdb_ext.runtime.errors import InputError

_FIELDS = "item", "event", "rating", "time"


def read_event_records(path: Path) -> list[dict[str, Any]]:
    """Return a record for each row, with its rating and its time parsed.

    Raises:
        InputError: If the file cannot be read, lacks `item`, or has an unsupported column.
    """
    if not path.is_file():
        raise InputError(f"there is no file of `events` at {path}")
    with tempfile.TemporaryDirectory() as directory:
        table = open_table(path, str(path), ReadingSettings(item_column="item"), Path(directory))
        names = list(map(normalize_column_name, table.names))
        indices = [index for index, name in enumerate(names) if name]  # a trailing separator
        names = [names[index] for index in indices]
        if "item" not in names or len(set(names) & set(_FIELDS)) < len(names):
            raise InputError(
                f"{path} must have the column item, and may have event, rating and time; "
                f"it has {table.format_names()}"
            )
        rows = [
            row
            for chunk in table.read(indices)
            for row in zip(
                *(decode_binary(normalize_type(x)).to_pylist() for x in chunk.columns), strict=True
            )
        ]
    records = [{x: _parse_cell(x, y) for x, y in zip(names, row, strict=True)} for row in rows]
    if dated := [record for record in records if isinstance(record.get("time"), str)]:
        try:
            times = parse_times(pa.chunked_array([[record["time"] for record in dated]]), None)[0]
        except InvalidCellsError as error:
            problem = str(error).split(";")[0]
            raise InputError(f"{path}: the time {problem}; write times in ISO 8601") from None
        for record, time in zip(dated, times.tolist(), strict=True):
            record["time"] = time
    return [record for record in records if any(x is not None for x in record.values())]


def _parse_cell(name: str, cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    try:
        return float(cell.replace(",", ".")) if name in ("rating", "time") else cell.strip() or None
    except ValueError:
        return cell.strip() or None
