"""Saves and loads a model as one safetensors file, without unpickling or importing code."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Buffer
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.inference.model import Model
from dclmdb_ext.persistence.manifest import (
    get_manifest_path,
    get_shard_path,
    list_local_shards,
    list_shard_paths,
    read_shard_count,
    write_manifest,
)
from dclmdb_ext.persistence.migrations import MIGRATIONS
from dclmdb_ext.persistence.serialization import (
    MissingPluginError,
    decode_array,
    deserialize_value,
    serialize_value,
)
from dclmdb_ext.persistence.shard_merging import extract_shard, merge_shards
from dclmdb_ext.runtime.array_files import (
    FORMAT,
    ArrayFileContents,
    parse_arrays,
    read_array,
    read_arrays,
    read_header,
    write_arrays,
)
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import (
    UNRESTRICTED,
    FilePermissions,
    remove_temporary_files,
    replace_atomically,
)
from dclmdb_ext.runtime.memory import check_memory_limit

MODEL_FILE = "model.safetensors"
_DAMAGE_ERRORS = ValueError, IndexError, KeyError, TypeError, AttributeError, RecursionError


def resolve_model_path(location: str | os.PathLike[str]) -> Path:
    """Return the model file for `location`, which is that file or a run directory."""
    path = Path(location).expanduser()
    return path / MODEL_FILE if path.is_dir() else path


def save_model(
    model: Model, target: Path | BinaryIO, permissions: FilePermissions = UNRESTRICTED
) -> None:
    """Write `model` to a binary file object, or atomically to a path.

    A merged model is written as shards again if `target` is a run's model file.
    """
    if not isinstance(target, Path):
        with tempfile.TemporaryDirectory() as directory:
            _write_model_file(model, path := Path(directory, MODEL_FILE))
            with path.open("rb") as file:
                shutil.copyfileobj(file, target)
    elif model.sharding and model.sharding.index is None and target.name == MODEL_FILE:
        count = model.sharding.count
        with contextlib.ExitStack() as stack:  # no shard is replaced until all are written
            for index in range(count):
                path = get_shard_path(target.resolve(), index, count)
                remove_temporary_files(path.parent, path.name)
                temporary_path = stack.enter_context(replace_atomically(path, permissions))
                _write_model_file(extract_shard(model, index), temporary_path)
        write_manifest(target, count)
    else:
        _write_model_file(model, target, permissions)


def _write_model_file(
    model: Model, path: Path, permissions: FilePermissions = UNRESTRICTED
) -> None:
    record, arrays = serialize_value(model)
    write_arrays(path, "model", arrays, record, permissions)


def check_shard_target(model: Model, path: Path) -> None:
    """Raise InputError if saving `model` at `path` would discard some shards of a run."""
    index = model.sharding.index if model.sharding else None
    if index is not None and read_shard_count(path):
        raise InputError(
            f"cannot overwrite the sharded model {path} with only shard {index}; save the shard "
            "to its own file"
        )
    if (manifest_path := get_manifest_path(path := path.resolve())) != path and (
        not model.sharding
        or index is None
        or path != get_shard_path(manifest_path, index, model.sharding.count)
    ):
        raise InputError(
            f"cannot overwrite {path}: it is a shard of {manifest_path}, and the model to save "
            "is not that shard"
        )


def load_model(path: Path) -> Model:
    """Read a model of any format, or merge the shards of a manifest.

    Raises:
        InputError: If a file is missing or damaged.
    """
    if not (shard_paths := list_shard_paths(path)):
        return _build_model(read_arrays(path, "model"), str(path))
    if missing := [x for x in shard_paths if not x.is_file()]:
        raise InputError(
            f"the shard file {missing[0]} is missing; copy it from the host that wrote it, or pass "
            "the path of a single shard"
        )
    check_memory_limit(
        2 * sum(x.stat().st_size for x in shard_paths),
        f"merging the shards of {path}",
        "name one shard's file",
    )
    model = merge_shards(list(map(load_model, shard_paths)), str(path))
    model.validate()
    return model


def parse_model(buffer: Buffer, source: str) -> Model:
    """Like `load_model`, for a file's bytes. The model's arrays are views of `buffer`."""
    return _build_model(parse_arrays(buffer, "model", source), source)


def _build_model(contents: ArrayFileContents, source: str) -> Model:
    try:
        record, arrays = contents.record, contents.arrays
        for version in range(contents.format, FORMAT):
            record, arrays = MIGRATIONS[version](record, arrays)
        model = deserialize_value(record, arrays)
        model.validate()
    except MissingPluginError:
        raise
    except _DAMAGE_ERRORS as error:
        raise InputError(f"{source} is damaged: {type(error).__name__}: {error}") from error
    return model


def get_deleted_users(model: Model) -> DeletedUsers:
    """Return the deleted users that have already been removed from `model`."""
    state = model.update_state
    return (
        DeletedUsers.from_hashes(state.salt, state.deleted_user_hashes) if state else DeletedUsers()
    )


def compute_version(source: Model | Path) -> str:
    """Return the version that the server reports: the start of the model file's SHA-256."""
    with tempfile.TemporaryDirectory() as directory:
        if isinstance(source, Model):
            save_model(source, source := Path(directory, MODEL_FILE))
        with source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def read_stored_rules(path: Path) -> tuple[str | None, np.ndarray | None]:
    """Read only a file's `rules` and `retired_item_ids`. Both are None if it is not a model."""
    if not path.is_file():
        return None, None
    rules = retired_ids = None
    path = next(iter(list_local_shards(path)), path)
    with path.open("rb") as file, contextlib.suppress(*_DAMAGE_ERRORS):
        record = (header := read_header(file)).metadata["record"]
        rules, reference = record["rules"], record["retired_item_ids"]
        array = read_array(file, header, reference["$array"])
        retired_ids = decode_array(array, reference["dtype"])
    return rules, retired_ids


def read_stored_deleted_users(path: Path) -> DeletedUsers:
    """Read the deleted users stored in the model file at `path`, without loading the model.

    The result is empty if the file is missing, truncated or not a model, so that such a file can
    still be replaced.
    """
    if not path.is_file():
        return DeletedUsers()
    with path.open("rb") as file, contextlib.suppress(*_DAMAGE_ERRORS):
        header = read_header(file)
        is_format_2 = header.metadata["format"] == 2
        state = header.metadata["record"]["ledger" if is_format_2 else "update_state"]
        reference = state["forgotten" if is_format_2 else "deleted_user_hashes"]
        return DeletedUsers.from_hashes(
            state["salt"], read_array(file, header, reference["$array"])
        )
    return DeletedUsers()
