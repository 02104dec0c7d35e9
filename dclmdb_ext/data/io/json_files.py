"""JSON and JSON Lines, read by DuckDB with a schema that covers every record."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from dclmdb_ext.config.data import ReadingSettings
from dclmdb_ext.data.io.arrow_tables import build_arrow_table
from dclmdb_ext.data.io.column_names import KNOWN_NAMES, count_known_names, normalize_column_name
from dclmdb_ext.data.io.delimited import EmptyTableError
from dclmdb_ext.data.io.table import SAMPLE_ROWS, Table
from dclmdb_ext.data.io.text import open_text
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.memory import check_memory_limit

MAX_KEYS = 5000
# A nested object with more keys than this is treated as a map, and is read as text.
_MAX_STRUCT_FIELDS = 500
_PREFIX_CHARACTERS = 1 << 16
_ID_KEYS = {*KNOWN_NAMES["user"], *KNOWN_NAMES["item"], "id", "email"} - {"items", "users"}


def open_json(path: Path, origin: str, settings: ReadingSettings, utf8_copy: Path) -> Table:
    """Opens records, or a DataFrame saved by pandas. Values are text, so 7 and "7" are one id.

    Args:
        path: The file, which may be compressed.
        origin: The file's name in messages.
        settings: The encoding and any column names.
        utf8_copy: A temporary path for the decoded text, which must outlive the table.

    Returns:
        A table with a column for each key of any record, nested keys included.

    Raises:
        InputError: The file is empty, is not valid JSON, or does not contain objects.
    """
    with (
        open_text(path, origin, settings.encoding) as text,
        utf8_copy.open("w", encoding="utf-8") as copy,
    ):
        copy.write(prefix := text.read(_PREFIX_CHARACTERS))
        shutil.copyfileobj(text, copy)
    if not prefix.strip():
        raise EmptyTableError(f"{origin} is empty: it has 0 rows")
    if _is_single_object(utf8_copy, prefix):
        _rewrite_as_records(utf8_copy, origin, settings)
    column_types = _infer_column_types(utf8_copy, origin)
    names = list(column_types)

    def read_columns(indices: list[int], limit: int = 2**62) -> Iterator[pa.Table]:
        columns = {names[index]: column_types[names[index]] for index in indices}
        with _connect_duckdb(utf8_copy, origin) as database:
            rows = database.read_json(str(utf8_copy), columns=columns).limit(limit)
            reader = pa.RecordBatchReader.from_stream(rows)
            yield from map(pa.table, reader)
            yield reader.schema.empty_table()

    first_rows = pa.concat_tables(read_columns(list(range(len(names))), SAMPLE_ROWS))
    return build_arrow_table(origin, first_rows, read_columns, "record")


@contextlib.contextmanager
def _connect_duckdb(path: Path, origin: str) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with duckdb.connect() as database:
            yield database
    except (duckdb.Error, pa.ArrowException, OSError, RecursionError) as error:
        cause = str(error).replace(str(path), origin).splitlines()[0]
        raise InputError(f"{origin} cannot be read as JSON: {cause}") from error


def _infer_column_types(path: Path, origin: str) -> dict[str, str]:
    """Returns each key's SQL type, with the first record's keys first and the other keys sorted."""
    with _connect_duckdb(path, origin) as database:

        def select_values(expression: str, limit: int | None) -> list[Any]:
            query = f"SELECT {expression} FROM (FROM read_json_objects(?) LIMIT ?)"
            return [value for (value,) in database.execute(query, [str(path), limit]).fetchall()]

        def merge_structures(limit: int | None) -> object:
            return json.loads(select_values("json_group_structure(json)", limit)[0] or "null")

        first, merged = merge_structures(1), merge_structures(SAMPLE_ROWS)
        # A key with a scalar value is always read as text, so flat records only need a scan for new
        # keys, which takes under half the time of merging all structures.
        is_complete = (
            isinstance(merged, dict)
            and all(
                isinstance(value, str) and value not in ("NULL", "JSON")
                for value in merged.values()
            )
            and merged.keys() >= set(select_values("DISTINCT unnest(json_keys(json))", None))
        )
        merged = merged if is_complete else merge_structures(None)
        if merged in (None, "NULL"):
            raise EmptyTableError(f"{origin} is empty: it has 0 rows")
        if not isinstance(merged, dict):
            raise InputError(f"{origin} cannot be read as JSON: each record must be an object")
        if len(merged) > MAX_KEYS:
            raise InputError(f"{origin} has {len(merged):,} keys; the limit is {MAX_KEYS:,}")
        if duplicates := _find_case_duplicates(merged):
            raise InputError(
                f"{origin} has keys that differ only in case: {duplicates}; use one spelling"
            )
        keys = dict.fromkeys([*(first if isinstance(first, dict) else ()), *sorted(merged)])
        return {key: _format_sql_type(merged[key]) for key in keys if key}


def _find_case_duplicates(structure: dict[str, object]) -> list[str]:
    """Finds two keys that collide in DuckDB, whose names are case-insensitive."""
    first_spellings: dict[str, str] = {}
    for key in sorted(structure):
        if first_spellings.setdefault(key.lower(), key) != key:
            return [first_spellings[key.lower()], key]
    return []


def _format_sql_type(structure: object) -> str:
    if isinstance(structure, list):
        return f"{_format_sql_type(structure[0])}[]"
    if (
        not isinstance(structure, dict)
        or len(structure) > _MAX_STRUCT_FIELDS
        or "" in structure
        or _find_case_duplicates(structure)
    ):
        return "VARCHAR"
    fields = (
        '"{}" {}'.format(key.replace('"', '""'), _format_sql_type(structure[key]))
        for key in sorted(structure)
    )
    return f"STRUCT({', '.join(fields)})"


def _is_single_object(path: Path, prefix: str) -> bool:
    if not prefix.lstrip().startswith("{") or re.search(r"\}\s*\{\s*\"", prefix):
        return False
    with path.open("rb") as file:  # the first record may be longer than the prefix
        first_line = next(filter(bytes.strip, file))
        return not (first_line.rstrip().endswith(b"}") and file.read(4096).lstrip()[:1] == b"{")


def _rewrite_as_records(path: Path, origin: str, settings: ReadingSettings) -> None:
    """Unwraps an object that contains a whole table. A single-record object is unchanged."""
    import pandas as pd

    check_memory_limit(20 * path.stat().st_size, origin, "save it as JSON Lines, CSV or Parquet")
    try:
        document = json.loads(path.read_bytes())
        values = list(document.values())
        record_lists = [x for x in values if isinstance(x, list) and x and isinstance(x[0], dict)]
        is_record = not _ID_KEYS.isdisjoint(map(normalize_column_name, document))
        if isinstance(document.get("data"), list) and not is_record:
            frame = pd.DataFrame(document["data"], columns=document.get("columns"), dtype=object)
        elif len(record_lists) == 1 and not is_record:  # an API response
            path.write_text(json.dumps(record_lists[0]))
            return
        elif not record_lists and set(map(type, values)) in ({dict}, {list}):
            frame = pd.DataFrame(document, dtype=object)
            if count_known_names(list(map(str, frame.index[:100])), settings) >= 2:
                frame = frame.T
        else:
            return
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{origin} cannot be read as JSON: {error}") from error
    frame.to_json(path, orient="records", lines=True)
