"""Runs several worker processes on one socket.

uvicorn's own supervisor is unsuitable: it kills a worker that holds the GIL while it loads a large
model, it leaves workers running if it is killed, and it restarts them on SIGHUP.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import uvicorn

from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.serving.options import METRICS_VARIABLE

SHUTDOWN_TIMEOUT_SECONDS = 20  # the time that running requests get to finish
_KILL_TIMEOUT_SECONDS = SHUTDOWN_TIMEOUT_SECONDS + 10

logger = logging.getLogger("uvicorn.error")


class _Worker:
    """The parent's handle on one worker process."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, directory: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._startup, sender = context.Pipe(duplex=False)
        self.process: BaseProcess = context.Process(
            target=_run_worker, args=(config, listener, directory, sender)
        )
        self.process.start()
        sender.close()

    def wait_for_startup(self) -> str | None:
        """Blocks until the worker has loaded the model or failed, and returns any error message."""
        with self._startup:
            try:
                return self._startup.recv()
            except EOFError:
                self.process.join()
                return f"it exited with code {self.process.exitcode}"


def run_workers(config: uvicorn.Config, worker_count: int, directory: Path) -> None:
    """Keeps workers running until a KeyboardInterrupt, then stops them and re-raises it.

    A worker that dies is replaced once. If the replacement cannot start, the others continue.

    Args:
        config: uvicorn's configuration, which is pickled for each worker.
        worker_count: The number of processes.
        directory: The server's temporary directory. Workers remove it if this process is killed.

    Raises:
        InputError: If one of the initial workers cannot start, or no worker remains.
    """
    workers: list[_Worker] = []
    with config.bind_socket() as listener:
        try:
            workers.extend(_Worker(config, listener, directory) for _ in range(worker_count))
            for worker in workers:
                if error := worker.wait_for_startup():
                    raise InputError(f"a worker could not start: {error}")
            while workers:
                sentinel, *_ = wait([worker.process.sentinel for worker in workers])
                dead = next(worker for worker in workers if worker.process.sentinel == sentinel)
                dead.process.join()
                logger.warning("Replacing a worker that exited with code %s", dead.process.exitcode)
                workers[workers.index(dead)] = replacement = _Worker(config, listener, directory)
                if error := replacement.wait_for_startup():
                    logger.error("The replacement worker could not start: %s", error)
                    workers.remove(replacement)
            raise InputError(f"no worker remains, and a new one could not start: {error}")
        finally:
            listener.close()
            _stop_processes([worker.process for worker in workers])


def _stop_processes(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(_KILL_TIMEOUT_SECONDS)
        process.kill()


def _run_worker(
    config: uvicorn.Config, listener: socket.socket, directory: Path, startup: Connection
) -> None:
    """The entry point of a worker process. Sends None or an error message to `startup`."""
    # A terminal sends these signals to the whole process group; the parent stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.environ[METRICS_VARIABLE] = str(directory)  # read when prometheus_client is imported
    config.configure_logging()
    server, parent = uvicorn.Server(config), multiprocessing.parent_process()
    assert parent is not None

    def stop_on_parent_exit() -> None:
        parent.join()
        server.should_exit = True

    threading.Thread(target=stop_on_parent_exit, daemon=True).start()
    try:
        try:
            config.load()
        except (InputError, OSError, MemoryError) as error:
            startup.send(str(error) or type(error).__name__)
            return
        startup.send(None)
        server.run([listener])
    finally:
        if not parent.is_alive():
            shutil.rmtree(directory, ignore_errors=True)
