"""Publishes a snapshot of the model whenever its file is replaced.

The parent process copies each new version to a private directory, and publishes the snapshot only
if it is valid. Workers map the snapshot, so they share its memory and are isolated from writes to
the original.
"""

import contextlib
import datetime
import errno
import hashlib
import logging
import mmap
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dclmdb_ext.inference.model import Model
from dclmdb_ext.persistence.manifest import list_local_shards, read_shard_count
from dclmdb_ext.persistence.model_file import (
    load_model,
    parse_model,
    resolve_model_path,
    save_model,
)
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions
from dclmdb_ext.serving.options import ServerOptions
from dclmdb_ext.serving.state_file import write_state

POLL_SECONDS = 0.25
STATE_FILE, COVERAGE_SUFFIX = "state", ".coverage"
_MAX_PROBLEM_LENGTH = 1000

logger = logging.getLogger("uvicorn.error")

FileSignature = tuple[int, ...] | None


def get_snapshot_sources(options: ServerOptions, directory: Path) -> dict[Path, str]:
    """Returns the control model and any challenger, by their snapshot directories."""
    challenger = {directory / "challenger": options.challenger} if options.challenger else {}
    return {directory: options.model} | challenger


def is_private(path: Path) -> bool:
    """Returns whether the file exists and some local account cannot read it."""
    return path.is_file() and FilePermissions.from_paths([path]) != UNRESTRICTED


def map_model(path: Path, origin: str) -> Model:
    """Memory-maps the model file at `path`. `origin` is the file's name in error messages."""
    if not path.stat().st_size:
        raise InputError(f"{origin} is empty")
    with path.open("rb") as file:
        return parse_model(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), origin)


def read_signature(path: Path) -> FileSignature:
    """Returns metadata that changes whenever the file does, or None if it is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _format_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")


def describe_error(error: Exception) -> str:
    """Returns a non-empty message of bounded length, for /health."""
    return str(error)[:_MAX_PROBLEM_LENGTH] or type(error).__name__


@contextlib.contextmanager
def poll_in_background(
    poll: Callable[[], None], stop_timeout_seconds: float | None = None
) -> Iterator[None]:
    """Calls `poll` periodically on a background thread. A repeated error is logged once.

    Args:
        poll: The task.
        stop_timeout_seconds: How long the block's exit waits for a call in progress.
    """
    stop = threading.Event()

    def run_loop() -> None:
        last_error = None
        while not stop.wait(POLL_SECONDS):
            try:
                poll()
                last_error = None
            except Exception as error:  # the current model is still valid
                if repr(error) != last_error:
                    logger.exception("Could not run %s", poll.__qualname__)
                last_error = repr(error)

    (thread := threading.Thread(target=run_loop, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join(stop_timeout_seconds)


class SnapshotPublisher:
    """Runs in the parent process, and publishes a snapshot of each valid version of the model.

    Args:
        source: The model file or its run directory.
        directory: The private directory for snapshots.
        allow_private: Whether to publish a model that other accounts cannot read.

    Raises:
        InputError: If the first version cannot be published.
    """

    def __init__(self, source: str, directory: Path, allow_private: bool) -> None:
        self._source, self._directory, self._allow_private = source, directory, allow_private
        self._state: dict[str, Any] = {}
        self._signature = self._attempted_signature = read_signature(resolve_model_path(source))
        self._publish_snapshot()

    def poll(self) -> None:
        """Publishes a changed file once its signature is equal in two consecutive calls."""
        previous, self._signature = (
            self._signature,
            read_signature(resolve_model_path(self._source)),
        )
        if self._signature != previous or self._signature == self._attempted_signature:
            return
        self._attempted_signature = self._signature
        try:
            self._publish_snapshot()
        except Exception as error:  # /health must report any cause of a stale model
            if isinstance(error, OSError | MemoryError):  # possibly transient, so retry
                self._attempted_signature = ()
            if (problem := describe_error(error)) != self._state["problem"]:
                logger.warning("Keeping model %s: %s", self._state["version"], problem)
                self._write_state(self._state | {"problem": problem})

    def _publish_snapshot(self) -> None:
        path, copy = resolve_model_path(self._source), self._directory / "incoming"
        if not path.is_file():
            raise InputError(f"there is no model at {path}")
        if not self._allow_private and is_private(path):
            raise InputError(
                f"{path} is private (some local accounts cannot read it), but this server has no "
                "token; restart the server to serve it with a token"
            )
        shard_paths = list_local_shards(path)
        if (
            sum(x.stat().st_size for x in (path, *shard_paths))
            > shutil.disk_usage(self._directory).free
        ):
            message = f"no space for a copy of {path} in $TMPDIR"
            raise OSError(errno.ENOSPC, message, str(self._directory))
        try:
            shutil.copyfile(path, copy)
            with copy.open("rb") as file:
                version = hashlib.file_digest(file, "sha256").hexdigest()[:16]
            if read_shard_count(copy):  # a sharded model's version is its manifest's version
                save_model(load_model(path), copy)
            if read_signature(path) != self._attempted_signature:
                raise InputError(f"{path} changed while it was being read")
            item_count, saved_time = (
                len(map_model(copy, str(path)).catalogue_ids),
                path.stat().st_mtime,
            )
            if not (snapshot := self._directory / f"{version}.model").exists():
                # Coverage flags: one byte per item, which a worker sets when it recommends that
                # item.
                snapshot.with_suffix(COVERAGE_SUFFIX).write_bytes(bytes(item_count))
                copy.replace(snapshot)
        finally:
            copy.unlink(missing_ok=True)
        self._write_state(
            {
                "model": str(path),
                "version": version,
                "saved": _format_time(saved_time),
                "loaded": _format_time(time.time()),
                "problem": None,
            }
        )
        for outdated in set(self._directory.glob("*.model")) - {snapshot}:
            with contextlib.suppress(OSError):  # Windows cannot remove a mapped file
                outdated.unlink()
                outdated.with_suffix(COVERAGE_SUFFIX).unlink()

    def _write_state(self, state: dict[str, Any]) -> None:
        # Set before the write, so that a failure does not repeat the log message.
        self._state = state
        write_state(self._directory / STATE_FILE, state)
