"""One worker's access to the event store. A store failure fails writes, but not list requests."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.persistence.model_file import resolve_model_path
from dclmdb_ext.persistence.run_directory import get_primary_model_path
from dclmdb_ext.persistence.store.location import locate_store
from dclmdb_ext.persistence.store.records import (
    Backlog,
    LoggedList,
    NewEvent,
    StoreError,
    WriteCounts,
)
from dclmdb_ext.serving.background import BatchThread, DaemonExecutor
from dclmdb_ext.serving.options import ServerOptions

if TYPE_CHECKING:
    from dclmdb_ext.persistence.store.event_store import EventStore

READ_TIMEOUT_SECONDS, WRITE_TIMEOUT_SECONDS = 2.0, 15.0
_BACKLOG_TIMEOUT_SECONDS = 5.0  # below Prometheus's default scrape timeout
MAX_QUEUED_WRITES = 10_000
_NO_USERS = DeletedUsers()

logger = logging.getLogger("uvicorn.error")


class StoreHandle:
    """Opens the store when it is first needed, and again if its file is replaced."""

    def __init__(self, options: ServerOptions) -> None:
        self._model_path = get_primary_model_path(resolve_model_path(options.model))
        self._location = locate_store(self._model_path, options.database)
        self._lock, self._inode = threading.Lock(), 0
        self.is_local = isinstance(self._location, Path)
        self.store: EventStore | None = None

    def exists(self) -> bool:
        """Returns false until the first write has created a SQLite store."""
        return self._read_inode() is not None

    def _read_inode(self) -> int | None:
        try:
            return self._location.stat().st_ino if isinstance(self._location, Path) else 0
        except OSError:
            return None

    def open(self) -> "EventStore":
        """Returns the store, which is created if necessary. Raises StoreError on failure."""
        if (store := self.store) and self._read_inode() == self._inode:
            return store
        from dclmdb_ext.persistence.store.event_store import EventStore

        with self._lock:
            if not self.store or self._read_inode() != self._inode:
                store = EventStore(self._location, self._model_path)
                self.store, self._inode = store, self._read_inode() or 0
            return self.store


class _PendingEvents(NamedTuple):
    events: list[NewEvent]
    future: asyncio.Future[WriteCounts]


class StoreClient:
    """Batches concurrent writes into one commit, and suspends reads after a store failure.

    Args:
        options: The store's location, and the retention period of lists.
        count_dropped_lists: Receives the number of lists that could not be logged.
    """

    def __init__(self, options: ServerOptions, count_dropped_lists: Callable[[int], None]) -> None:
        self.handle, self._retention_seconds = StoreHandle(options), options.retention_seconds
        self._count_dropped_lists = count_dropped_lists
        self._problems: dict[str, str] = {}  # the current error by operation: "read" or "write"
        self._writer = BatchThread(self._write_entries)
        self._reader, self._slow_reader = DaemonExecutor(), DaemonExecutor()
        self.poll()

    @property
    def problem(self) -> str | None:
        """The error of the latest read or write, or None if it succeeded."""
        return self._problems.get("read") or self._problems.get("write")

    @property
    def deleted_users(self) -> DeletedUsers:
        return store.deleted_users if (store := self.handle.store) else _NO_USERS

    def _record_problem(self, operation: str, error: StoreError | None) -> None:
        if error is None:
            if self._problems.pop(operation, None):
                logger.info("The event store can %s again", operation)
            return
        if operation not in self._problems:
            logger.warning("Could not %s: %s", operation, error)
        self._problems[operation] = str(error)

    def poll(self) -> None:
        """Reads new user deletions. If that succeeds, requests resume reading from the store."""
        try:
            if self.handle.exists():
                self.handle.open().refresh_deleted_users()
            self._record_problem("read", None)
        except StoreError as error:
            self._record_problem("read", error)

    async def read[T](self, query: Callable[["EventStore"], T], default: T) -> T | None:
        """Returns the result of `query`, `default` if there is no store, or None if it is down."""
        if "read" in self._problems:
            return None
        handle = self.handle
        try:
            if handle.store and handle.is_local:  # a local read is faster than a thread switch
                return query(handle.store)
            if not handle.exists():
                return default
            future = asyncio.wrap_future(self._reader.submit(lambda: query(handle.open())))
            timeout = READ_TIMEOUT_SECONDS if handle.store else WRITE_TIMEOUT_SECONDS
            return await asyncio.wait_for(future, timeout)
        except TimeoutError:
            self._record_problem("read", StoreError("the event store does not respond"))
        except StoreError as error:
            self._record_problem("read", error)
        return None

    def measure_backlog(self, offsets: Mapping[str, int]) -> Backlog | None:
        """Counts the events after a model's `offsets`, or returns None if the store is down."""
        if not self.handle.exists():
            return Backlog(0, None)

        def run_query() -> Backlog:
            store = self.handle.open()
            return store.measure_backlog(offsets.get(store.store_id, 0))

        future = self._slow_reader.submit(run_query)
        try:
            return future.result(_BACKLOG_TIMEOUT_SECONDS)
        except (StoreError, TimeoutError):
            future.cancel()
            return None

    async def write_events(self, events: list[NewEvent]) -> WriteCounts:
        """Returns once the events are durable.

        Raises:
            StoreError: If the commit fails or cannot be confirmed.
        """
        if len(self._writer) >= MAX_QUEUED_WRITES:
            raise StoreError(
                f"the event store's write queue is full: {MAX_QUEUED_WRITES:,} writes are waiting"
            )
        self._writer.put(_PendingEvents(events, future := asyncio.Future[WriteCounts]()))
        try:
            async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                return await future
        except TimeoutError:
            raise StoreError(
                f"the write to the event store timed out after {WRITE_TIMEOUT_SECONDS:g} seconds"
            ) from None

    def log_list(self, logged: LoggedList) -> None:
        """Queues `logged` for writing to the store, without blocking the response."""
        if len(self._writer) >= MAX_QUEUED_WRITES:
            self._count_dropped_lists(1)
        else:
            self._writer.put(logged)

    def _write_entries(self, entries: list[_PendingEvents | LoggedList]) -> None:
        pending = [x for x in entries if isinstance(x, _PendingEvents) and not x.future.done()]
        lists = [x for x in entries if isinstance(x, LoggedList)]
        outcomes: list[WriteCounts] | StoreError
        try:
            batches = [x.events for x in pending]
            outcomes = self.handle.open().write(batches, lists, self._retention_seconds)
            self._record_problem("write", None)
        except StoreError as error:
            self._record_problem("write", outcomes := error)
            self._count_dropped_lists(len(lists))
        if pending:
            pending[0].future.get_loop().call_soon_threadsafe(_resolve_futures, pending, outcomes)

    def flush(self) -> None:
        """Waits for the queued writes, at shutdown."""
        self._writer.stop(WRITE_TIMEOUT_SECONDS)


def _resolve_futures(
    pending: list[_PendingEvents], outcomes: list[WriteCounts] | StoreError
) -> None:
    for index, (_, future) in enumerate(pending):
        if future.done():
            continue
        if isinstance(outcomes, StoreError):
            future.set_exception(StoreError(str(outcomes)))
        else:
            future.set_result(outcomes[index])
