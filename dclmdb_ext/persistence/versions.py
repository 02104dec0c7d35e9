"""The retained versions of a model file, in the sibling directory `versions/`."""

import datetime
import os
import shutil
import stat
from pathlib import Path
from typing import Literal, NamedTuple

from dclmdb_ext.persistence.manifest import get_shard_path, list_local_shards, list_shard_paths
from dclmdb_ext.persistence.model_file import MODEL_FILE
from dclmdb_ext.persistence.run_directory import (
    METRICS_FILE,
    VERSION_NAME,
    VERSIONS_DIRECTORY,
    lock_model,
)
from dclmdb_ext.runtime.files import FilePermissions, remove_temporary_files, replace_atomically

Status = Literal["replaced", "rolled-back", "rejected"]


class KeptVersion(NamedTuple):
    number: int
    status: str
    path: Path

    @property
    def metrics_path(self) -> Path:
        """The copy of the run's metrics.json, which exists only in a run directory."""
        return self.path.with_suffix(".json")

    @property
    def saved_time(self) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self.path.stat().st_mtime, datetime.UTC)

    def remove(self) -> None:
        """Removes the version's files."""
        for path in list_local_shards(self.path):
            path.unlink(missing_ok=True)
        self.metrics_path.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


def get_versions_directory(model_path: Path) -> Path:
    """Returns the directory of this file's kept versions, which need not exist."""
    path = model_path.resolve()
    prefix = "" if path.name == MODEL_FILE else f"{path.name}."
    return path.with_name(prefix + VERSIONS_DIRECTORY)


def list_versions(model_path: Path) -> list[KeptVersion]:
    """Returns the kept versions, oldest first."""
    paths = get_versions_directory(model_path).glob("*.safetensors")
    matches = ((VERSION_NAME.fullmatch(path.name), path) for path in paths)
    return sorted(KeptVersion(int(x[1]), x[2], path) for x, path in matches if x)


def reserve_version(model_path: Path, status: Status) -> KeptVersion:
    """Returns the next version of `model_path`. Hold `lock_model` until its file is written."""
    number = max((version.number for version in list_versions(model_path)), default=0) + 1
    directory = get_versions_directory(model_path)
    remove_temporary_files(directory)
    return KeptVersion(number, status, directory / f"{number:06}.{status}.safetensors")


def keep_current_version(model_path: Path, status: Status) -> KeptVersion:
    """Retains a copy of the model file as a version, with its owner, mode and modification time.

    The caller must hold `lock_model`.
    """
    version, metrics_path = reserve_version(model_path, status), model_path.with_name(METRICS_FILE)
    copy_file(model_path, version.path)
    for index, path in enumerate(shard_paths := list_shard_paths(model_path)):
        if path.is_file():
            copy_file(path, get_shard_path(version.path, index, len(shard_paths)))
    if model_path.name == MODEL_FILE and metrics_path.is_file():
        copy_file(metrics_path, version.metrics_path)
    return version


def copy_file(source: Path, target: Path) -> None:
    """Copies atomically, with the source's owner, mode and modification time."""
    permissions = FilePermissions.from_paths([source])
    with replace_atomically(target, permissions, template=source) as temporary_path:
        shutil.copyfile(source, temporary_path)
        copy_times(source.stat(), temporary_path)


def copy_times(status: os.stat_result, path: Path) -> None:
    """Copies the modification time in `status` to `path`. It determines the model's age."""
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def prune_versions(model_path: Path, kept_count: int) -> None:
    """Keeps the latest `kept_count` replaced versions, and the latest one of each other status."""
    if not list_versions(model_path):
        return
    with lock_model(model_path):
        remaining = {"replaced": kept_count}
        for version in reversed(list_versions(model_path)):
            remaining[version.status] = remaining.get(version.status, 1) - 1
            if remaining[version.status] < 0:
                version.remove()


def restrict_to_model_mode(model_path: Path, paths: list[Path]) -> None:
    """Limits each existing file's group and other permissions to those of the model file."""
    allowed = model_path.stat().st_mode | stat.S_IRWXU
    if allowed & stat.S_IRGRP:  # a server under another account may write to the store
        allowed |= stat.S_IWGRP
    for path in paths:
        if path.exists() and (mode := stat.S_IMODE(path.stat().st_mode)) & ~allowed:
            path.chmod(mode & allowed)
