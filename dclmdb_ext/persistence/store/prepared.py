"""Runs statements that are compiled once, directly on the driver's cursor.

SQLAlchemy's execution layer costs several times as much as the statements of one request.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.pool import PoolProxiedConnection


class PreparedRunner:
    """Runs prepared statements on a connection per thread, without type conversion of values."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine, self._local = engine, threading.local()
        self._connections: list[PoolProxiedConnection] = []
        self._compile = functools.cache(self._compile_statement)

    def _compile_statement(self, statement: sa.ClauseElement) -> tuple[str, dict[str, Any]]:
        compiled = statement.compile(self._engine)
        return str(compiled), dict(compiled.params or {})

    def _connect(self) -> None:
        self._disconnect()
        connection: Any = self._engine.raw_connection()
        connection.detach()
        self._engine.dialect.set_isolation_level(connection.dbapi_connection, "AUTOCOMMIT")
        self._local.connection, self._local.cursor = connection, connection.cursor()
        self._connections.append(connection)

    def _disconnect(self) -> None:
        if connection := getattr(self._local, "connection", None):
            self._local.connection = None
            self._connections.remove(connection)
            connection.invalidate()

    def _execute_first(self, text: str, parameters: Mapping[str, object]) -> Any:
        """Executes a statement, reconnecting once in case the database has restarted."""
        if getattr(self._local, "connection", None):
            with contextlib.suppress(self._engine.dialect.loaded_dbapi.Error):
                return self._local.cursor.execute(text, parameters)
        self._connect()
        return self._local.cursor.execute(text, parameters)

    def read_rows(self, statement: sa.ClauseElement, **parameters: object) -> list[Any]:
        """Runs a query outside any transaction."""
        text, defaults = self._compile(statement)
        return self._execute_first(text, defaults | parameters).fetchall()

    @contextlib.contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Commits the block's calls of `fetch_rows` and `insert_rows`, unless it raises."""
        self._execute_first("BEGIN", {})
        try:
            yield
            self._local.cursor.execute("COMMIT")
        except BaseException:
            # Keep the connection open if possible, because reconnecting may fail on a full disk.
            try:
                self._local.connection.rollback()
            except self._engine.dialect.loaded_dbapi.Error:
                self._disconnect()
            raise

    def fetch_rows(self, statement: sa.ClauseElement, **parameters: object) -> list[Any]:
        """Runs a statement that returns rows, in this thread's transaction."""
        text, defaults = self._compile(statement)
        return self._local.cursor.execute(text, defaults | parameters).fetchall()

    def insert_rows(self, statement: sa.Insert, rows: Sequence[Mapping[str, object]]) -> None:
        """Inserts rows that have every column, in this thread's transaction."""
        if rows:
            self._local.cursor.executemany(self._compile(statement)[0], rows)

    def close(self) -> None:
        """Closes every thread's connection."""
        while self._connections:
            self._connections.pop().close()
