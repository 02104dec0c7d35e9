"""File locks between processes. The operating system releases them when a process dies."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from filelock import Timeout as Timeout

from dclmdb_ext.runtime.files import create_directory, raise_on_sigterm


@contextlib.contextmanager
def hold_lock(path: Path, timeout_seconds: float = -1) -> Iterator[None]:
    """Holds an exclusive lock, and removes the lock file afterwards.

    Args:
        path: The lock file. Its directory is created if necessary.
        timeout_seconds: How long to wait for another holder. A negative value means no limit.

    Raises:
        Timeout: If the lock is still held after `timeout_seconds`.
    """
    create_directory(path.parent)
    # The mode lets another account lock a file that a killed process left behind.
    with raise_on_sigterm(), FileLock(path, timeout_seconds, mode=0o666):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot remove an open file
                path.unlink()
