"""Atomic file writes that preserve ownership and the access restrictions of their sources."""

import contextlib
import errno
import glob
import json
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from dclmdb_ext.runtime.errors import warn

_TEMPORARY_PREFIX = ".dclmdb-draft-"
_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class _Restriction(NamedTuple):
    """A source file, or one of its parent directories, that other accounts cannot access."""

    group: int | None  # the group that can access it, if any
    directory: Path | None = None  # set if it is a parent directory


class FilePermissions(NamedTuple):
    """The access restrictions of source files, which files derived from them inherit."""

    restrictions: frozenset[_Restriction] = frozenset()

    @classmethod
    def from_paths(cls, paths: Iterable[Path]) -> Self:
        """Collects the restrictions of files and of their parent directories.

        Args:
            paths: The source files. A pipe counts as readable by its owner only, and so does
                standard input, for which `paths` is empty.
        """
        paths = list(paths)
        if not paths or not all(path.is_file() for path in paths):
            return cls(frozenset([_Restriction(None)]))
        directories = {parent for path in paths for parent in path.resolve().parents}
        restrictions = [
            *(_find_restriction(path.stat(), stat.S_IROTH) for path in paths),
            *(_find_restriction(path.stat(), stat.S_IXOTH, path) for path in directories),
        ]
        return cls(frozenset(filter(None, restrictions)))

    def merge(self, other: Self) -> Self:
        """Returns the union of both sets of restrictions."""
        return type(self)(self.restrictions | other.restrictions)

    def restrict_mode(self, mode: int, group: int, path: Path) -> int:
        """Returns `mode` without the permissions that would expose the sources.

        Args:
            mode: The mode that the derived file would otherwise have.
            group: The derived file's group id.
            path: The derived file's resolved path. The restriction of a directory that also
                contains `path` is skipped, because it already protects the file.
        """
        for restriction in self.restrictions:
            if restriction.directory not in path.parents:
                mode &= ~(stat.S_IRWXO if group == restriction.group else _GROUP_AND_OTHERS)
        return stat.S_IMODE(mode)


def _find_restriction(
    status: os.stat_result, others_bit: int, directory: Path | None = None
) -> _Restriction | None:
    if status.st_mode & others_bit:
        return None
    return _Restriction(status.st_gid if status.st_mode & (others_bit << 3) else None, directory)


UNRESTRICTED = FilePermissions()


@contextlib.contextmanager
def replace_atomically(
    path: Path, permissions: FilePermissions = UNRESTRICTED, template: Path | None = None
) -> Iterator[Path]:
    """Yields a temporary path to write, then renames it to `path` atomically and durably.

    Args:
        path: The file to create or replace. A symbolic link is followed.
        permissions: Limits who can read the result.
        template: A file whose owner, group and mode the result takes, if it exists. The default
            is `path` itself.

    Raises:
        PermissionError: If the owner cannot be preserved and would lose read access.
    """
    path = path.resolve()
    create_directory(path.parent)
    # The directory has mode 0700, and also receives any temporary files of the writer.
    with (
        raise_on_sigterm(),
        tempfile.TemporaryDirectory(
            prefix=f"{_TEMPORARY_PREFIX}{path.name[:64]}-", dir=path.parent
        ) as name,
    ):
        temporary_path = Path(name, path.name)
        temporary_path.touch()
        sources = template or path, path, temporary_path
        expected = next(source for source in sources if source.exists()).stat()
        yield temporary_path
        with temporary_path.open("r+b") as file:
            _copy_permissions(expected, temporary_path, path, permissions)
            os.fsync(file.fileno())
        temporary_path.replace(path)
        _sync_directory(path.parent)


def _copy_permissions(
    expected: os.stat_result, temporary_path: Path, path: Path, permissions: FilePermissions
) -> None:
    """Sets the expected owner, group and mode of `temporary_path`, limited by `permissions`."""
    actual = temporary_path.stat()
    if actual.st_gid != expected.st_gid:
        with contextlib.suppress(PermissionError):
            os.chown(temporary_path, -1, expected.st_gid)
    # In a sticky directory such as /tmp, any account could pre-create the file to become the owner
    # of its replacement.
    is_untrusted = permissions.restrictions and path.parent.stat().st_mode & stat.S_ISVTX
    if actual.st_uid != expected.st_uid and not is_untrusted:
        with contextlib.suppress(PermissionError):
            os.chown(temporary_path, expected.st_uid, -1)
    actual = temporary_path.stat()
    mode = permissions.restrict_mode(expected.st_mode, actual.st_gid, path)
    # Limit the new group's permissions to those of other users.
    if actual.st_gid != expected.st_gid:
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if (actual.st_uid, actual.st_gid) != (expected.st_uid, expected.st_gid):
        cause = f"cannot change the owner of {path} to {expected.st_uid}:{expected.st_gid}"
        if actual.st_uid != expected.st_uid and not mode & stat.S_IRGRP:
            raise PermissionError(
                f"{cause}; uid {expected.st_uid} would lose read access, so run as that uid"
            )
        warn(f"{cause}, so it now belongs to {actual.st_uid}:{actual.st_gid}")
    temporary_path.chmod(mode)


def create_directory(directory: Path) -> None:
    """Creates `directory` and any missing parents durably."""
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    """Flushes the directory's entries to disk."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # on Windows, or without read permission
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def remove_temporary_files(directory: Path, name: str | None = None) -> None:
    """Removes the temporary directories that killed writers left in `directory`.

    Args:
        directory: The directory to clean.
        name: The file whose temporary directories to remove. The default is all files.
    """
    # Matches the suffix of `tempfile` exactly, or the name "a" would also match the file "a-b".
    pattern = "*" if name is None else f"{glob.escape(name[:64])}-{'[!-]' * 8}"
    for leftover in directory.glob(_TEMPORARY_PREFIX + pattern):
        shutil.rmtree(leftover, ignore_errors=True)


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that handlers of Ctrl-C also handle termination."""


@contextlib.contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Raises `Terminated` in the block on SIGTERM, and terminates the process if it propagates.

    Has no effect outside the main thread, or if SIGTERM already has a handler.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def raise_terminated(*_: object) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    except Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def write_text(path: Path, text: str, permissions: FilePermissions = UNRESTRICTED) -> None:
    """Atomically writes `text` as UTF-8, with its mode limited by `permissions`."""
    with replace_atomically(path, permissions) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, record: object) -> None:
    """Atomically writes `record` as indented JSON. Raises ValueError for NaN or infinity."""
    write_text(path, json.dumps(record, indent=2, allow_nan=False) + "\n")
