"""Starts the server, and publishes each new version of the model file to its workers."""

import contextlib
import functools
import importlib.util
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dclmdb_ext.persistence.model_file import resolve_model_path
from dclmdb_ext.runtime.database_urls import restore_password
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.serving.deletion import Maintenance
from dclmdb_ext.serving.options import ServerOptions, read_or_create_token
from dclmdb_ext.serving.snapshots import (
    SnapshotPublisher,
    get_snapshot_sources,
    is_private,
    poll_in_background,
)

if TYPE_CHECKING:
    from fastapi import FastAPI

_REQUIRED_MODULES = "fastapi", "fastapi_offline", "httptools", "prometheus_client", "uvicorn"
_MAINTENANCE_TIMEOUT_SECONDS = 10  # at shutdown; unfinished maintenance resumes at the next start


def serve(options: ServerOptions) -> None:
    """Serves until SIGTERM, SIGHUP or Ctrl-C, and returns when requests in progress have finished.

    Raises:
        InputError: If `options` are unsafe, or the model cannot be served with them.
        OSError: If the address cannot be bound.
    """
    options.validate()
    if not all(map(importlib.util.find_spec, _REQUIRED_MODULES)):
        raise InputError('the server needs FastAPI and uvicorn: pip install ".[serve]"')

    if options.database:  # spawned processes receive the password through a pipe
        options = options._replace(database=restore_password(options.database))
    maintenance = Maintenance(options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_terminate_on_sighup())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dclmdb-serve-")))
        sources = get_snapshot_sources(options, directory)
        for path in map(resolve_model_path, sources.values()):
            if options.token is None and not options.no_token and is_private(path):
                print(
                    f"Other accounts cannot read {path}, so requests need a token. "
                    "Use --token-file to keep one across restarts.",
                    file=sys.stderr,
                )
                options = options._replace(token=read_or_create_token(directory / "token"))
        if options.logs_impressions:
            days = options.retention_seconds / 86_400
            print(
                f"Each list is logged with its user, and kept for {days:g} days.", file=sys.stderr
            )
        allow_private = options.token is not None or options.no_token
        for snapshot_directory, source in sources.items():
            snapshot_directory.mkdir(exist_ok=True)
            publisher = SnapshotPublisher(source, snapshot_directory, allow_private)
            stack.enter_context(poll_in_background(publisher.poll))
        stack.enter_context(poll_in_background(maintenance.poll, _MAINTENANCE_TIMEOUT_SECONDS))
        _run_uvicorn(options, directory)


def _run_uvicorn(options: ServerOptions, directory: Path) -> None:
    import uvicorn

    from dclmdb_ext.serving.protocol import LimitedHttpProtocol
    from dclmdb_ext.serving.workers import SHUTDOWN_TIMEOUT_SECONDS, run_workers

    config = uvicorn.Config(
        functools.partial(_create_worker_app, options, directory),
        factory=True,
        host=options.host,
        port=options.port,
        workers=options.workers,
        http=LimitedHttpProtocol,
        ws="none",
        access_log=False,  # the access log would contain user ids
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    try:
        with contextlib.suppress(KeyboardInterrupt):
            if options.workers == 1:
                uvicorn.Server(config).run()
            else:
                run_workers(config, options.workers, directory)
    except SystemExit:  # uvicorn has logged the cause
        raise OSError(f"could not serve on {options.host}, port {options.port}") from None


def _create_worker_app(options: ServerOptions, directory: Path) -> "FastAPI":
    # Deferred, because a worker must set its metrics directory before this import.
    from dclmdb_ext.serving.app import create_app

    return create_app(options, directory)


@contextlib.contextmanager
def _terminate_on_sighup() -> Iterator[None]:
    """Treats SIGHUP as SIGTERM, unless it is ignored, as under `nohup`."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
