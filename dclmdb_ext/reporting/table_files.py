"""Writes tables in chunks, as CSV or Parquet."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions, replace_atomically

Columns = Mapping[str, np.ndarray]

# A spreadsheet evaluates a cell that matches the first pattern, unless it is a negative number.
_FORMULA_PATTERN, _NEGATIVE_NUMBER_PATTERN = r"^[=+\-@\t\r]", r"^-\d+(\.\d+)?$"
_OUTPUT_COLUMNS = {"user", "query", "rank", "item", "score", "title", "part", "because", "version"}
_MAX_MANUALLY_ENCODED_STRINGS = 10_000


def write_csv(chunks: Iterable[Columns], file: BinaryIO) -> None:
    """Writes CSV with quoted text, and an apostrophe before text that looks like a formula.

    Args:
        chunks: Consecutive parts of the table, all with the same columns.
        file: The destination.
    """
    for index, table in enumerate(map(_convert_to_table, chunks)):
        columns = list(map(_escape_formulas, table.columns))
        escaped = pa.Table.from_arrays(columns, names=table.column_names)
        pyarrow.csv.write_csv(escaped, file, pyarrow.csv.WriteOptions(include_header=index == 0))


def write_table(
    chunks: Iterable[Columns],
    path: Path,
    permissions: FilePermissions = UNRESTRICTED,
    version: str | None = None,
) -> None:
    """Writes a table atomically.

    Args:
        chunks: Consecutive parts of the table, all with the same columns; at least one.
        path: The destination, whose suffix selects the format.
        permissions: Restricts who may read the file.
        version: The model's version, which is written in a final `version` column.

    Raises:
        InputError: If the suffix is neither .csv nor .parquet.
    """
    writers = {".csv": write_csv, ".parquet": _write_parquet}
    if path.suffix.lower() not in writers:
        raise InputError(f"the output path {path} must end in {' or '.join(writers)}")
    if version is not None:
        chunks = (
            {**x, "version": np.full(len(next(iter(x.values()))), version, object)} for x in chunks
        )
    with replace_atomically(path, permissions) as temporary_path, temporary_path.open("wb") as file:
        writers[path.suffix.lower()](chunks, file)


def is_recommendations_file(path: Path) -> bool:
    """Returns whether `path` has the columns of `recommend`'s output, and not those of a log."""
    from pyarrow import parquet

    try:
        is_parquet = path.suffix.lower() == ".parquet"
        schema = parquet.read_schema(path) if is_parquet else pyarrow.csv.open_csv(path).schema
        names = set(schema.names)
    except (pa.ArrowException, UnicodeError):
        return False
    # An interaction log can also have user, item and score columns, but no `rank` or `part`.
    return {"item", "score"} <= names <= _OUTPUT_COLUMNS and bool(names & {"rank", "part"})


def _write_parquet(chunks: Iterable[Columns], file: BinaryIO) -> None:
    from pyarrow import parquet

    tables = map(_convert_to_table, chunks)
    first_table = next(tables)
    with parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in itertools.chain([first_table], tables):
            writer.write_table(table)


def _convert_to_table(columns: Columns) -> pa.Table:
    return pa.Table.from_arrays(list(map(_convert_to_array, columns.values())), names=list(columns))


def _convert_to_array(values: np.ndarray) -> pa.Array:
    """Converts to Arrow. Small inputs avoid `pa.array`, whose pandas import dominates latency."""
    if values.dtype != object:
        buffer = pa.py_buffer(np.ascontiguousarray(values))
        return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])
    if len(values) > _MAX_MANUALLY_ENCODED_STRINGS:
        return pa.array(values, pa.large_string())
    encoded = [text.encode() for text in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return pa.LargeStringArray.from_buffers(
        len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
    )


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    import pyarrow.compute as pc

    if not pa.types.is_large_string(column.type):
        return column
    is_formula = pc.match_substring_regex(column, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _NEGATIVE_NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
