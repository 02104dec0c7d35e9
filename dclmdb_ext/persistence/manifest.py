"""The files of a sharded model: a manifest, and a self-contained model file for each shard.

The manifest has the name of an ordinary model file. It stores the shards' checksums, so it
changes whenever a shard changes.
"""

import contextlib
import os
import re
from pathlib import Path

from dclmdb_ext.runtime.array_files import HEADER_ERRORS, read_checksum, read_header, write_arrays
from dclmdb_ext.runtime.files import FilePermissions

_SHARD_NAME = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.safetensors")


def get_shard_path(path: Path, index: int, count: int, suffix: str = ".safetensors") -> Path:
    """Returns the path of shard `index` of `count`, as in model-00002-of-00004.safetensors."""
    return path.with_name(f"{path.stem}-{index:05}-of-{count:05}{suffix}")


def get_manifest_path(path: Path) -> Path:
    """Returns the manifest of the shard at `path`, or `path` itself if it is not a shard."""
    if match := _SHARD_NAME.fullmatch(path.name):
        manifest_path = path.with_name(f"{match[1]}.safetensors")
        if read_shard_count(manifest_path) == int(match[3]):
            return manifest_path
    return path


def read_shard_count(path: Path) -> int:
    """Returns the number of shards if `path` is a manifest, and otherwise 0."""
    if path.is_file():
        with path.open("rb") as file, contextlib.suppress(*HEADER_ERRORS):
            return len(read_header(file).metadata["record"]["shard_checksums"])
    return 0


def list_shard_paths(path: Path) -> list[Path]:
    """Returns the paths of a manifest's shards, some of which may be on other hosts only."""
    count = read_shard_count(path)
    return [get_shard_path(path.resolve(), index, count) for index in range(count)]


def list_local_shards(path: Path) -> list[Path]:
    """Returns the shard files of a manifest that exist on this host."""
    return [shard for shard in list_shard_paths(path) if shard.is_file()]


def write_manifest(path: Path, shard_count: int) -> None:
    """Writes the manifest at `path`, with the modification time of its newest shard."""
    shards = [get_shard_path(path.resolve(), index, shard_count) for index in range(shard_count)]
    checksums = [x and f"{x.size}:{x.crc32.hex()}" for x in map(read_checksum, shards)]
    local = [shard for shard in shards if shard.is_file()]
    write_arrays(
        path, "model", {}, {"shard_checksums": checksums}, FilePermissions.from_paths(local)
    )
    saved_time = max(shard.stat().st_mtime_ns for shard in local)
    os.utime(path, ns=(saved_time, saved_time))


def refresh_manifest(shard_path: Path) -> None:
    """Rewrites the manifest, if there is one, after the file at `shard_path` has changed."""
    if (path := get_manifest_path(shard_path)) != shard_path:
        write_manifest(path, read_shard_count(path))
