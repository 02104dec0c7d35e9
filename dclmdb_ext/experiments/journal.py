"""Opens the Optuna journal of `tune`, and recovers it after the process was killed."""

import json
import logging
import os
from pathlib import Path

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

logger = logging.getLogger(__name__)

_RECORD_PREFIX = b'{"op_code"'


class _NoLock(JournalFileOpenLock):
    """A no-op lock. Optuna's lock file would outlive a killed process and block the next run."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def is_journal_file(path: Path) -> bool:
    """Returns whether `path` starts like a journal, even one cut off in its first record."""
    with path.open("rb") as file:
        return _RECORD_PREFIX.startswith(file.read(len(_RECORD_PREFIX)).rstrip(b"\0"))


def open_journal(path: Path) -> JournalStorage:
    """Opens or creates a journal, and truncates it at its first incomplete record.

    Args:
        path: The journal. The caller must hold the lock of its directory.

    Returns:
        The storage for `optuna.create_study`.
    """
    path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
    if path.exists():
        contents = path.read_bytes()
        valid_size = _measure_valid_prefix(contents)
        if invalid_size := len(contents) - valid_size:
            os.truncate(path, valid_size)
            logger.info("dropped %d bytes of an interrupted write from %s", invalid_size, path)
    return JournalStorage(JournalFileBackend(str(path), _NoLock(str(path))))


def _measure_valid_prefix(contents: bytes) -> int:
    """Returns the size in bytes of the leading complete records."""
    size = 0
    for line in contents.split(b"\n")[:-1]:
        try:
            json.loads(line)
        except ValueError:
            break
        size += len(line) + 1
    return size
