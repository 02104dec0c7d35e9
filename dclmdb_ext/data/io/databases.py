"""Reads the result of a SQL query as a table."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from dclmdb_ext.data.io.arrow_tables import build_arrow_table
from dclmdb_ext.data.io.table import SAMPLE_ROWS, Table
from dclmdb_ext.runtime.database_urls import (
    describe_database_error,
    is_database_url,
    remove_password,
    require_driver,
    resolve_url,
)
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import FilePermissions

_CHUNK_ROW_COUNT = 50_000


class DatabaseQuery(NamedTuple):
    """A table of items or users that a database provides."""

    url: str
    query: str | None


def bind_query(source: object, query: str | None) -> object:
    """Returns a `DatabaseQuery` for a database URL, and any other source unchanged."""
    return DatabaseQuery(remove_password(source), query) if is_database_url(source) else source


def get_database_permissions(source: str) -> FilePermissions:
    """Returns the permissions of derived files: a SQLite file's own, or private for a server."""
    path = _get_sqlite_path(source)
    return FilePermissions.from_paths([path] if path else [])


def _get_sqlite_path(source: str) -> Path | None:
    url = resolve_url(source)
    return Path(url.database or "").expanduser() if url.get_backend_name() == "sqlite" else None


def open_database(source: str, query: str | None, keyword: str = "query") -> Table:
    """Runs a query in a transaction that is read-only, or else rolled back.

    Args:
        source: A SQLAlchemy URL.
        query: The SQL text, which is sent unchanged.
        keyword: The setting that contains `query`, for messages.

    Raises:
        InputError: If there is no query, or the database cannot run it.
    """
    import sqlalchemy as sa

    origin, url = remove_password(source), resolve_url(source)
    if not (query and query.strip()):
        raise InputError(
            f'{origin} is a database, so it needs a query such as `{keyword}="select * from t"`'
        )
    if path := _get_sqlite_path(source):
        if not path.is_file():
            raise InputError(f"there is no SQLite database at {path}")
        url = url.set(database=str(path))
    with require_driver(source):
        engine = sa.create_engine(url, poolclass=sa.NullPool)
    try:
        with engine.connect() as connection:
            connection.execution_options(no_parameters=True, postgresql_readonly=True)
            if path:
                connection.exec_driver_sql("PRAGMA query_only = ON")
            result = connection.execution_options(stream_results=True).exec_driver_sql(query)
            names = list(result.keys())
            chunks = [
                list(map(_convert_cells, zip(*rows, strict=True)))
                for rows in result.partitions(_CHUNK_ROW_COUNT)
            ]
    except sa.exc.SQLAlchemyError as error:
        raise InputError(
            f"{origin} cannot run `{keyword}`: {describe_database_error(error)}"
        ) from None
    columns = [_join_chunks([chunk[index] for chunk in chunks]) for index in range(len(names))]
    rows = pa.table(columns, names)
    return build_arrow_table(origin, rows[:SAMPLE_ROWS], lambda indices: [rows.select(indices)])


def _convert_cells(cells: Sequence[object]) -> pa.Array:
    with contextlib.suppress(pa.ArrowException, OverflowError):
        values = pa.array(cells)
        if not isinstance(values.type, pa.BaseExtensionType):
            return values
    # SQLite allows mixed types in a column. UUIDs and irregular JSON also become text.
    return pa.array(list(map(_format_cell, cells)), pa.string())


def _format_cell(cell: object) -> str | None:
    if isinstance(cell, dict | list):
        return json.dumps(cell, default=str)
    return None if cell is None else str(cell)


def _join_chunks(chunks: list[pa.Array]) -> pa.ChunkedArray:
    """Concatenates chunks, whose types may differ because each was inferred separately."""
    with contextlib.suppress(pa.ArrowException):
        tables = [pa.table([chunk], [""]) for chunk in chunks or [pa.array([], pa.string())]]
        return pa.concat_tables(tables, promote_options="permissive")[0]
    return pa.chunked_array([list(map(_format_cell, x.to_pylist())) for x in chunks], pa.string())
