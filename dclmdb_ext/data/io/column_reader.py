"""Reads the selected columns of a table, dictionary-encoding them while it streams."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dclmdb_ext.data.interactions import MAX_INDEX_COUNT
from dclmdb_ext.data.io.cells import EncodedColumn, normalize_type
from dclmdb_ext.data.io.column_names import ID_ROLES
from dclmdb_ext.data.io.delimited import EmptyTableError
from dclmdb_ext.data.io.nesting import UnequalListsError, explode_lists, is_list_type
from dclmdb_ext.data.io.shard_filter import ShardFilter
from dclmdb_ext.data.io.table import Table
from dclmdb_ext.data.io.times import cast_times
from dclmdb_ext.data.sharding import create_empty_shard_error
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.memory import check_memory_limit
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

SEGMENT_BYTES = 1 << 27  # one segment is read while the previous one is encoded
# These columns have mostly distinct values, so they are not dictionary-encoded.
_RAW_ROLES = ("time", "time_of_day", "order")
_MIN_BYTES_PER_ROW = 40  # the minimum memory that reading and splitting need


class ColumnData(NamedTuple):
    """The columns of a log, by role."""

    encoded: dict[str, EncodedColumn]
    raw: dict[str, pa.ChunkedArray]
    source_rows: np.ndarray | None  # each row's index in the table; None for the identity
    is_exploded: bool  # whether lists were expanded into rows
    read_count: int  # the number of rows of all shards
    replicated_count: int  # the number of rows without a user, replicated on every shard


def read_columns(
    table: Table,
    column_indices: Mapping[str, int],
    time_format: str | None,
    group: ProcessGroup = SINGLE_PROCESS,
) -> ColumnData:
    """Reads whole columns. If users or items are in lists, each element becomes a row.

    Args:
        table: The log.
        column_indices: The column of each role.
        time_format: The format of the time column, if it is known.
        group: The ranks. Only the rows of this rank's users are kept.

    Returns:
        Times and order ids as Arrow arrays, and the other columns dictionary-encoded.

    Raises:
        InputError: The table has no rows, too many rows, or a nested column that is not a list.
        MemoryError: The rows cannot fit in memory.
    """

    def convert_segment(role: str, column: pa.ChunkedArray) -> EncodedColumn | pa.ChunkedArray:
        column = normalize_type(column)
        if pa.types.is_nested(column.type):
            raise InputError(
                f"{table.origin}: the {role} column has the type {column.type}, which "
                f"is not valid for {role}s"
            )
        if role == "time" and "time_of_day" not in column_indices:
            return cast_times(column, time_format)
        if role in _RAW_ROLES:
            return column
        if role == "user" and table.separator:
            return EncodedColumn.from_high_cardinality(column)
        return EncodedColumn.from_arrow(column)

    def concatenate_segments(role: str) -> EncodedColumn | pa.ChunkedArray:
        parts = [future.result() for future in futures.pop(role)]
        return (
            _concatenate_raw_columns(parts)
            if role in _RAW_ROLES
            else EncodedColumn.concatenate(parts)
        )

    chunks = table.read(list(column_indices.values()))
    source_rows: list[np.ndarray] = []
    id_fields = [table.get_field(table.names[column_indices[role]]) for role in ID_ROLES]
    if is_exploded := any(field.is_list or field.list_path for field in id_fields):
        chunks = _explode_chunks(chunks, table, column_indices, source_rows)
    shard_filter = ShardFilter(group, list(column_indices))
    if group.size > 1:
        chunks = shard_filter.filter_chunks(chunks, source_rows)
    futures: dict[str, list[Future]] = {role: [] for role in column_indices}
    row_count, origin = 0, table.origin
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        for segment in _group_into_segments(chunks):
            if (row_count := row_count + len(segment)) > MAX_INDEX_COUNT:
                raise InputError(f"{origin} exceeds the limit of {MAX_INDEX_COUNT:,} rows")
            description = f"the first {row_count:,} rows of {origin}"
            check_memory_limit(row_count * _MIN_BYTES_PER_ROW, description, "use fewer rows")
            for (role, submitted), column in zip(futures.items(), segment.columns, strict=True):
                if submitted:
                    submitted[-1].result()
                submitted.append(pool.submit(convert_segment, role, column))
        if len(counts := set(group.all_gather(shard_filter.read_count))) > 1:
            raise InputError(
                f"each rank needs the same {origin}, but row counts range from {min(counts):,} to "
                f"{max(counts):,} rows"
            )
        if not row_count and shard_filter.read_count:
            raise create_empty_shard_error(origin, group)
        if not row_count:
            raise EmptyTableError(f"{origin} has a header but 0 rows")
        results = pool.map(concatenate_segments, column_indices)
        columns = dict(zip(column_indices, results, strict=True))
    return ColumnData(
        {role: column for role, column in columns.items() if role not in _RAW_ROLES},
        {role: column for role, column in columns.items() if role in _RAW_ROLES},
        np.concatenate(source_rows) if source_rows else None,
        is_exploded,
        shard_filter.read_count or row_count,
        shard_filter.replicated_count,
    )


def _explode_chunks(
    chunks: Iterable[pa.Table],
    table: Table,
    column_indices: Mapping[str, int],
    source_rows: list[np.ndarray],
) -> Iterator[pa.Table]:
    """Explodes each chunk, and appends the table indices of its rows to `source_rows`."""
    offset, roles = 0, list(column_indices)
    for chunk in chunks:
        rows, indices = chunk, np.arange(len(chunk))
        if any(is_list_type(chunk[roles.index(role)].type) for role in ID_ROLES):
            try:
                rows, indices = explode_lists(chunk)
            except UnequalListsError as error:
                names = [table.names[column_indices[roles[i]]] for i in error.column_indices]
                raise InputError(
                    f"{table.locate_row(offset + error.row_index)}: the lists in the columns "
                    f"{names[0]!r} and {names[1]!r} differ in length"
                ) from None
        source_rows.append(indices + offset)
        offset += len(chunk)
        yield rows


def _concatenate_raw_columns(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    if len({part.type for part in parts}) > 1:
        parts = [part.cast(pa.large_string()) for part in parts]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def _group_into_segments(chunks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Groups chunks into segments of increasing size.

    Small first segments let encoding start early; larger segments encode fewer duplicate ids.
    """
    pending: list[pa.Table] = []
    byte_count, max_bytes = 0, SEGMENT_BYTES // 8
    for chunk in filter(len, chunks):
        if pending and (byte_count >= max_bytes or not chunk.schema.equals(pending[0].schema)):
            yield pa.concat_tables(pending)
            pending, byte_count, max_bytes = [], 0, min(2 * max_bytes, SEGMENT_BYTES)
        pending.append(chunk)
        byte_count += chunk.get_total_buffer_size()  # `nbytes` fails on string views in older Arrow
    if pending:
        yield pa.concat_tables(pending)
