"""The directory that a command writes to: its lock, and protection for the user's own files."""

import contextlib
import hashlib
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from dclmdb_ext.persistence.run_directory import RUN_LOCK_FILE
from dclmdb_ext.reporting.overwrite_checks import check_replaceable
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import write_json
from dclmdb_ext.runtime.locks import Timeout, hold_lock

_MANIFEST_FILE = ".dclmdb-written.json"


@contextlib.contextmanager
def lock_output_directory(directory: Path | None, label: str) -> Iterator[Path]:
    """Yield `directory`, or a new one in runs/, locked for this process.

    Raises:
        InputError: If a live process holds the lock.
    """
    is_new, directory = (
        not (directory and directory.exists()),
        directory or _create_directory(label),
    )
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(hold_lock(directory / RUN_LOCK_FILE, timeout_seconds=0))
            except Timeout:
                is_new = False
                raise InputError(
                    f"another run is writing to {directory}; wait for it to finish, or choose "
                    "another `out`"
                ) from None
            yield directory
    finally:
        if is_new and directory.is_dir() and not any(directory.iterdir()):
            directory.rmdir()


def _create_directory(label: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for attempt in itertools.count(1):
        directory = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


@contextlib.contextmanager
def track_outputs(
    directory: Path, names: Iterable[str], overwrite: bool, *inputs: str | None
) -> Iterator[None]:
    """Record the digests of the files written in the block, so a later run may replace them.

    Raises:
        InputError: If one of `names` exists with other contents, and `overwrite` is false.
    """
    manifest_path, paths = directory / _MANIFEST_FILE, [directory / name for name in names]
    manifest = json.loads(manifest_path.read_bytes()) if manifest_path.exists() else {}

    def compute_digest(path: Path) -> str:
        return hashlib.sha256(path.read_bytes()).hexdigest()

    for path in paths:
        check_replaceable(
            path, lambda path: manifest.get(path.name) == compute_digest(path), overwrite, inputs
        )
    before = {path.name: compute_digest(path) for path in paths if path.exists()}
    try:
        yield
    finally:
        after = {path.name: compute_digest(path) for path in paths if path.exists()}
        if written := dict(after.items() - before.items()):
            write_json(manifest_path, manifest | written)
