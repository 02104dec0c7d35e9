"""Daemon threads for calls to a database, which may never return and must not delay an exit."""

import concurrent.futures
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("uvicorn.error")


class BatchThread[T]:
    """Passes all queued entries to `process`, so a slow call makes the next batch larger.

    Args:
        process: Receives the entries in order.
    """

    def __init__(self, process: Callable[[list[T]], None]) -> None:
        self._process, self._queue = process, queue.SimpleQueue[T | None]()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return self._queue.qsize()

    def put(self, entry: T) -> None:
        """Queues an entry."""
        self._queue.put(entry)

    def stop(self, timeout_seconds: float) -> None:
        """Waits up to `timeout_seconds` for the queued entries to be processed."""
        self._queue.put(None)
        self._thread.join(timeout_seconds)

    def _run_loop(self) -> None:
        while True:
            entries = [self._queue.get()]
            entries += [self._queue.get() for _ in range(self._queue.qsize())]
            try:
                if batch := [entry for entry in entries if entry is not None]:
                    self._process(batch)
            except Exception:
                logger.exception("A background task failed")
            if len(batch) < len(entries):
                return


class DaemonExecutor:
    """Runs calls in order on one thread. Unlike ThreadPoolExecutor, it is not joined at exit."""

    def __init__(self) -> None:
        self._thread = BatchThread(self._run_calls)

    def submit[R](self, call: Callable[[], R]) -> concurrent.futures.Future[R]:
        """Queues `call`. It is skipped if its future is cancelled first."""
        self._thread.put((future := concurrent.futures.Future[R](), call))
        return future

    @staticmethod
    def _run_calls(calls: list[tuple[concurrent.futures.Future[Any], Callable[[], Any]]]) -> None:
        for future, call in calls:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
