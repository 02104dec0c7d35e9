"""Reads any supported data source as logs: one for an unsplit log, or one per part of a split."""

import dataclasses
import glob
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.data.io import indexed_files
from dclmdb_ext.data.io.datasets import resolve_data_path
from dclmdb_ext.data.io.layouts import InputFile, describe_unread_files, find_layout, is_data_path
from dclmdb_ext.data.io.table_formats import check_parent_directories
from dclmdb_ext.data.io.text import detect_format
from dclmdb_ext.data.log import Log, concatenate_logs, from_matrix
from dclmdb_ext.data.sharding import create_empty_shard_error, select_shard
from dclmdb_ext.data.simulator import simulate_logs
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.runtime.database_urls import is_database_url, remove_password
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

# Later parts of a split reuse these inferred settings.
_INHERITED_SETTINGS = ("feedback", "decimal", "time_format")


class Source(NamedTuple):
    """The logs of one data source."""

    parts: dict[Part, Log]  # Part.NORMAL comes first
    name: str | None = None  # the path or data set name for reloading the source
    permissions: FilePermissions = UNRESTRICTED


class _SourceFiles(NamedTuple):
    parts: dict[Part, list[InputFile]]
    origin: str  # the source's name in messages
    name: str | None
    originals: list[Path]  # the files whose permissions the outputs inherit
    notes: tuple[str, ...] = ()


def read_source(
    data: object,
    settings: DataSettings,
    rng: np.random.Generator,
    inferred_settings: Mapping[str, object] = {},
    is_intervened: bool = False,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Source:
    """Reads a data source.

    Args:
        data: A path, a glob pattern, a data set name, a database URL, a table, a SciPy sparse
            matrix, or None for simulated data.
        settings: The reading settings.
        rng: The generator for simulated data.
        inferred_settings: The settings that were inferred for an earlier part of the same data.
        is_intervened: Whether the rows were shown at random, and so may have propensities.
        group: The ranks. The logs have only this rank's users.

    Returns:
        The log of each part.

    Raises:
        InputError: The source cannot be found or read.
    """
    settings = _inherit_settings(settings, inferred_settings)
    if data is None or (isinstance(data, str) and data == "simulated"):
        logs = simulate_logs(rng).items()
        return Source({part: _keep_own_users(log, group) for part, log in logs}, "simulated")
    if issparse(data):
        log = from_matrix(data, "the matrix", settings.feedback)
        return Source({Part.NORMAL: _keep_own_users(log, group)})
    if is_database_url(data):
        from dclmdb_ext.data.io.conversion import convert_to_log
        from dclmdb_ext.data.io.databases import get_database_permissions, open_database

        log = convert_to_log(open_database(data, settings.query), settings, is_intervened, group)
        return Source({Part.NORMAL: log}, remove_password(data), get_database_permissions(data))
    if not isinstance(data, str | os.PathLike):
        from dclmdb_ext.data.io.arrow_tables import open_frame
        from dclmdb_ext.data.io.conversion import convert_to_log

        log = convert_to_log(open_frame(data), settings, is_intervened, group)
        return Source({Part.NORMAL: log})

    with tempfile.TemporaryDirectory() as directory:
        source = _find_files(os.fspath(data), Path(directory), group)
        first = source.parts[Part.NORMAL][0]
        is_adjacency = (
            len(source.parts) > 1
            and detect_format(first.path) == ".txt"
            and indexed_files.is_adjacency(*first, settings.encoding)
        )
        parts = {}
        for part, files in source.parts.items():
            parts[part] = _read_files(
                files,
                source.origin,
                settings,
                Path(directory),
                is_adjacency,
                is_intervened or part == Part.INTERVENED,
                group,
            )
            settings = _inherit_settings(settings, parts[part].inferred_settings)
    log = parts[Part.NORMAL]
    parts[Part.NORMAL] = dataclasses.replace(log, notes=(*log.notes, *source.notes))
    return Source(parts, source.name, FilePermissions.from_paths(source.originals))


def _inherit_settings(settings: DataSettings, inferred: Mapping[str, object]) -> DataSettings:
    return settings.replace(
        **{name: inferred[name] for name in _INHERITED_SETTINGS if name in inferred}
    )


def _read_files(
    files: list[InputFile],
    origin: str,
    settings: DataSettings,
    temp_directory: Path,
    is_adjacency: bool,
    is_intervened: bool,
    group: ProcessGroup,
) -> Log:
    file_format = detect_format(files[0].path)
    if is_adjacency:
        logs = [indexed_files.read_adjacency(*file, settings.encoding) for file in files]
    elif file_format == ".npz":
        logs = [indexed_files.read_npz(*file, settings.feedback) for file in files]
    elif file_format == ".ascii":
        logs = [indexed_files.read_dense_ratings(*file, settings.encoding) for file in files]
    else:
        # Deferred, because Arrow is slow to import.
        from dclmdb_ext.data.io.conversion import convert_to_log
        from dclmdb_ext.data.io.formats import open_log

        return convert_to_log(
            open_log(files, origin, settings, temp_directory), settings, is_intervened, group
        )
    return concatenate_logs([_keep_own_users(log, group) for log in logs], origin)


def _keep_own_users(log: Log, group: ProcessGroup) -> Log:
    """Shards a log whose format cannot be filtered while it is read."""
    if group.size == 1:
        return log
    if not len((shard := select_shard(log, group.rank, group.size)).users) and len(log.users):
        raise create_empty_shard_error(log.origin, group)
    return dataclasses.replace(shard, skipped=log.skipped if group.is_primary else {})


def expand_glob(pattern: str) -> list[Path]:
    """Returns the sorted files that match a glob pattern, or [] if it is a literal path."""
    if Path(pattern).exists() or not glob.has_magic(pattern):
        return []
    matches = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    return sorted(path for path in map(Path, matches) if path.is_file())


def _find_files(data: str, temp_directory: Path, group: ProcessGroup) -> _SourceFiles:
    if matches := expand_glob(data):
        check_parent_directories(matches, data)
        parts = {Part.NORMAL: [InputFile(path, str(path)) for path in matches]}
        return _SourceFiles(parts, data, str(Path(data).expanduser().absolute()), matches)
    path = Path(data) if data == "-" else resolve_data_path(data)
    name = str(path.resolve()) if Path(data).expanduser().exists() else data
    if path.is_dir():
        files = list(_list_files(path, PurePosixPath(), frozenset()))
        layout = find_layout(files, str(path))
        parts = {
            part: [InputFile(path / file, str(path / file)) for file in part_files]
            for part, part_files in layout.items()
        }
        originals = [file.path for part_files in parts.values() for file in part_files]
        check_parent_directories(originals, str(path))
        return _SourceFiles(parts, str(path), name, originals, describe_unread_files(files, layout))
    if not path.is_file():  # a pipe can be read only once, and schema inference needs two passes
        if group.size > 1:
            raise InputError(f"`data={data!r}` is a pipe, but each rank reads the log; use a file")
        pipe = sys.stdin.buffer if data == "-" else path.open("rb")
        with pipe, (copy := temp_directory / path.name).open("wb") as file:
            shutil.copyfileobj(pipe, file)
        originals = [] if data == "-" else [path]
        return _SourceFiles({Part.NORMAL: [InputFile(copy, data)]}, data, None, originals)
    if path.suffix.lower() == ".zip":
        return _extract_zip(path, name, temp_directory)
    return _SourceFiles({Part.NORMAL: [InputFile(path, str(path))]}, str(path), name, [path])


def _list_files(
    root: Path, relative: PurePosixPath, ancestors: frozenset[Path]
) -> Iterator[PurePosixPath]:
    """Lists files recursively, following symbolic links except those that form a cycle."""
    if (directory := (root / relative).resolve()) in ancestors:
        return
    try:
        entries = list(os.scandir(directory))
    except OSError as error:
        if relative.parts and not is_data_path(relative):
            return
        raise InputError(f"{root / relative} cannot be read: {error}") from error
    for entry in entries:
        if entry.is_dir():
            yield from _list_files(root, relative / entry.name, ancestors | {directory})
        elif entry.is_file():
            yield relative / entry.name
        elif entry.is_symlink() and is_data_path(relative / entry.name):
            raise InputError(f"{root / relative / entry.name} is a broken symbolic link")


def _extract_zip(path: Path, name: str, temp_directory: Path) -> _SourceFiles:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(m.filename): m for m in archive.infolist() if not m.is_dir()}
            layout = find_layout(members, str(path))
            parts = {
                part: [
                    InputFile(Path(archive.extract(members[x], temp_directory)), f"{path}/{x}")
                    for x in files
                ]
                for part, files in layout.items()
            }
    except (InputError, MemoryError):
        raise
    except Exception as error:  # zipfile propagates the error types of each decompressor
        raise InputError(f"{path} cannot be unpacked: {str(error) or 'it is truncated'}") from error
    return _SourceFiles(parts, str(path), name, [path], describe_unread_files(members, layout))
