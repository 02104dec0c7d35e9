"""Opens one or several files as a table, with the reader for each file's format."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.io.arrow_tables import open_parquet
from dclmdb_ext.data.io.column_heuristics import ColumnSample
from dclmdb_ext.data.io.column_names import ID_ROLES, get_configured_column, normalize_column_name
from dclmdb_ext.data.io.delimited import EmptyTableError, open_delimited
from dclmdb_ext.data.io.id_columns import rank_id_column
from dclmdb_ext.data.io.layouts import InputFile, format_file_names
from dclmdb_ext.data.io.table import SAMPLE_FILES, Table, concatenate_tables
from dclmdb_ext.data.io.text import detect_format
from dclmdb_ext.data.io.workbooks import open_workbook
from dclmdb_ext.runtime.errors import InputError

_UNSUPPORTED_FORMATS = {
    ".sqlite": "a SQLite database",
    ".duckdb": "a DuckDB database",
    ".pgdump": "a PostgreSQL database dump",
    ".sql": "a SQL database dump",
    ".mdb": "an Access database",
    ".accdb": "an Access database",
    ".orc": "an ORC file",
    ".avro": "an Avro file",
    ".arrow": "an Arrow IPC (Feather) file",
    ".pkl": "a pickle",
}


def open_table(
    path: Path,
    origin: str,
    settings: ReadingSettings,
    temp_directory: Path,
    needs_sample: bool = True,
) -> Table:
    """Opens one file of any supported format.

    Args:
        path: The file.
        origin: The file's name in messages.
        settings: The encoding, and any separator and column names.
        temp_directory: A directory for converted copies, which must outlive the table.
        needs_sample: If False, delimited text with a known header is not sampled.

    Raises:
        InputError: The file is empty, damaged or in an unsupported format.
    """
    match detect_format(path):
        case ".parquet" | ".pq":
            return open_parquet(path, origin)
        case ".jsonl" | ".ndjson" | ".json":
            # Deferred, because DuckDB is slow to import.
            from dclmdb_ext.data.io.json_files import open_json

            return open_json(path, origin, settings, _create_temp_path(temp_directory))
        case ".xlsx" | ".xls" | ".ods":
            return open_workbook(path, origin, settings, _create_temp_path(temp_directory))
        case ".tar" | ".tgz" | ".7z" | ".rar":
            raise InputError(
                f"{origin} is an unsupported archive type, as only zip is supported; extract it "
                "first"
            )
        case suffix if suffix in _UNSUPPORTED_FORMATS:
            raise InputError(
                f"{origin} is {_UNSUPPORTED_FORMATS[suffix]}; export its rows to CSV or Parquet, "
                "or load them and pass the DataFrame"
            )
    return open_delimited(path, origin, settings, needs_sample)


def _create_temp_path(temp_directory: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=temp_directory), "converted")


def open_log(
    files: Sequence[InputFile], origin: str, settings: ReadingSettings, temp_directory: Path
) -> Table:
    """Opens files as one table, skipping those that are empty or have no user and item columns.

    Args:
        files: The files, in order.
        origin: The combined table's name in messages.
        settings: The encoding, and any separator and column names.
        temp_directory: A directory for converted copies, which must outlive the table.

    Raises:
        InputError: A file cannot be read, all are empty, or only some have a header.
    """

    def open_file(file: InputFile) -> Table:
        needs_sample = len(logs) < SAMPLE_FILES
        table = open_table(file.path, file.origin, settings, temp_directory, needs_sample)
        return table.add_constant_columns(_parse_partition_values(file.path))

    tables: list[Table] = []
    logs: list[Table] = []
    if len(files) == 1:
        return open_file(files[0])
    for file in files:
        with contextlib.suppress(EmptyTableError):
            tables.append(table := open_file(file))
            if has_id_columns(table, settings):
                logs.append(table)
    logs = logs or tables
    if not logs:
        raise EmptyTableError(
            f"{origin} has 0 rows in {format_file_names([x.origin for x in files])}"
        )
    used = set(map(id, logs))
    others = [table for table in tables if id(table) not in used]
    for other in others:
        if not other.has_header and len(other.names) == len(logs[0].names):
            raise InputError(
                f"{origin} cannot be read as one log: {other.origin} does not have the header of "
                f"{logs[0].origin}"
            )
    table = concatenate_tables(logs, origin)
    names = format_file_names([other.origin for other in others])
    note = f"Left out {names}, with no user and item columns."
    return dataclasses.replace(table, notes=(*table.notes, note) if others else table.notes)


def _parse_partition_values(path: Path) -> dict[str, str]:
    """Parses Hive partition columns from directory names, such as `date=2026-03-01`."""
    values = {}
    for directory in path.parents:
        name, is_partition, value = directory.name.partition("=")
        if not is_partition:
            break
        values[unquote(name)] = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return values


def has_id_columns(table: Table, settings: ReadingSettings) -> bool:
    """Returns whether the header has a user column and an item column, judging by names alone."""
    if not table.has_header:
        return False
    names = set(map(normalize_column_name, table.names + table.inference_names)) - {""}
    pairs = zip(table.inference_names, table.names, strict=True)
    columns = [ColumnSample(alias, [], [], table.get_field(name)) for alias, name in pairs]
    return all(
        normalize_column_name(get_configured_column(role, settings) or "") in names
        or any(rank_id_column(role, column) is not None for column in columns)
        for role in ID_ROLES
    )
