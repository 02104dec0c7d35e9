"""Loads and saves a model file together with its list of deleted users and its kept versions.

A save takes a lock, extends the deleted-user list and only then replaces the model. After a crash
between the two writes, the next load or save removes the listed users that the model still has.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.inference.model import Model
from dclmdb_ext.persistence.manifest import list_local_shards, refresh_manifest
from dclmdb_ext.persistence.model_file import (
    check_shard_target,
    get_deleted_users,
    load_model,
    read_stored_deleted_users,
    save_model,
)
from dclmdb_ext.persistence.run_directory import (
    get_companion_path,
    get_primary_model_path,
    lock_model,
    read_deleted_users,
    record_deleted_users,
)
from dclmdb_ext.persistence.store.location import STORE_FILE, open_existing_store
from dclmdb_ext.persistence.versions import (
    KeptVersion,
    Status,
    copy_times,
    keep_current_version,
    list_versions,
    reserve_version,
    restrict_to_model_mode,
)
from dclmdb_ext.pipeline.rules import inherit_rules
from dclmdb_ext.runtime.array_files import Checksum, read_checksum
from dclmdb_ext.runtime.errors import InputError, warn
from dclmdb_ext.runtime.files import FilePermissions, remove_temporary_files


class StoredModel(NamedTuple):
    model: Model  # contains none of `deleted_users`
    deleted_users: DeletedUsers
    checksum: Checksum | None  # the model file's checksum


def open_model(path: Path, runtime: RuntimeSettings) -> StoredModel:
    """Loads the model file at `path`, and removes any users that were deleted after it was saved.

    Raises:
        InputError: If the model file or the list of deleted users is missing or damaged.
    """
    checksum = read_checksum(path)  # read before the model, so that a concurrent save is detected
    model = load_model(path)
    deleted_users = read_deleted_users(path)
    return StoredModel(exclude_users(model, deleted_users, runtime), deleted_users, checksum)


def commit_model(
    model: Model,
    path: Path,
    permissions: FilePermissions,
    runtime: RuntimeSettings,
    deleted_users: DeletedUsers,
    expected_checksum: Checksum | None = None,
    keep_as: Status | None = None,
) -> StoredModel:
    """Saves `model` without any deleted user, and adds its deletions to the deleted-user list.

    A model without standing rules inherits the rules of the file that it replaces.

    Args:
        model: The model to save.
        path: The model file to create or replace.
        permissions: Limits who can read the files.
        runtime: Used if users must be removed.
        deleted_users: Users to exclude in addition to the deleted users of `model` and of `path`.
        expected_checksum: The checksum of `path` when `model` was loaded from it, or None.
        keep_as: The status under which the existing file is kept as a version, or None to discard
            the file.

    Returns:
        The model as it was saved.

    Raises:
        InputError: If `path` no longer has `expected_checksum`. Nothing is written then.
    """
    with lock_model(path):
        if expected_checksum and read_checksum(path) not in (None, expected_checksum):
            raise InputError(
                f"{path} has changed since this model was loaded or saved, and saving would "
                "discard that change; load it again, or pass `overwrite=True`"
            )
        check_shard_target(model, path)
        previous_shards = list_local_shards(path)
        deleted_users = read_deleted_users(path) | deleted_users | get_deleted_users(model)
        model = inherit_rules(exclude_users(model, deleted_users, runtime), path)
        remove_temporary_files(path.resolve().parent, path.resolve().name)
        record_deleted_users(path, deleted_users, permissions)
        if keep_as and path.is_file():
            keep_current_version(path, keep_as)
        save_model(model, path, permissions)
        refresh_manifest(path.resolve())
        stored = StoredModel(model, deleted_users, read_checksum(path))
    finish_commit(path, deleted_users, runtime, previous_shards)
    return stored


def finish_commit(
    path: Path,
    deleted_users: DeletedUsers,
    runtime: RuntimeSettings,
    previous_shards: Sequence[Path],
) -> None:
    """Applies a newly saved model's file mode and user deletions to its versions and store.

    Any of the replaced model's `previous_shards` that is not in the new model is removed.
    """
    for shard in set(previous_shards) - set(list_local_shards(path)):
        for version in list_versions(shard):
            version.remove()
        shard.unlink(missing_ok=True)
    store_files = (get_companion_path(path, STORE_FILE + x) for x in ("", "-wal", "-shm"))
    versions = [
        x for kept in list_versions(path) for x in (kept.path, *list_local_shards(kept.path))
    ]
    restrict_to_model_mode(path, [*store_files, *versions])
    if deleted_users:
        purge_versions(path, runtime)
        if store := open_existing_store(path):
            with store:
                store.delete_users(deleted_users)


def keep_rejected_model(
    model: Model, path: Path, permissions: FilePermissions, runtime: RuntimeSettings
) -> KeptVersion:
    """Saves a model, without any deleted user, as a version of `path`. `path` is not modified."""
    with lock_model(path):
        version = reserve_version(path, "rejected")
        model = exclude_users(model, read_deleted_users(path), runtime)
        save_model(model, version.path, permissions.merge(FilePermissions.from_paths([path])))
    return version


def purge_model_file(path: Path, runtime: RuntimeSettings) -> None:
    """Rewrites a model file without its deleted users, preserving its modification time.

    Raises:
        InputError: If the file is damaged, or no user would remain.
    """
    if shard_paths := list_local_shards(path):  # one shard is in memory at a time
        for shard in shard_paths:
            purge_model_file(shard, runtime)
        return
    while path.is_file() and (deleted := read_deleted_users(path)) - read_stored_deleted_users(
        path
    ):
        # Deferred, because it imports the update code.
        from dclmdb_ext.pipeline.deletion import apply_deleted_users

        checksum, status, model = read_checksum(path), path.stat(), load_model(path)
        purged = apply_deleted_users(model, deleted, runtime)
        if purged.shape == model.shape and get_deleted_users(purged) == get_deleted_users(model):
            return  # the remaining hashes use another salt, and match none of the model's users
        with lock_model(path):
            if read_checksum(path) == checksum:
                remove_temporary_files(path.resolve().parent, path.resolve().name)
                save_model(purged, path, FilePermissions.from_paths([path]))
                copy_times(status, path)
                refresh_manifest(path.resolve())
                return


def purge_versions(path: Path, runtime: RuntimeSettings) -> None:
    """Removes deleted users from a run's shards and from every kept version.

    A version that cannot be rewritten is deleted.
    """
    read_deleted_users(path)  # raise here if the list is corrupt, before any version is deleted
    shard_paths = list_local_shards(primary := get_primary_model_path(path))
    for shard in shard_paths:
        purge_model_file(shard, runtime)
    for version in {x for file in (path, primary, *shard_paths) for x in list_versions(file)}:
        try:
            purge_model_file(version.path, runtime)
        except InputError as error:
            version.remove()
            warn(f"removed {version.path}, because users cannot be deleted from it: {error}")


def exclude_users(model: Model, deleted_users: DeletedUsers, runtime: RuntimeSettings) -> Model:
    """Returns `model` without `deleted_users`, and warns if it contained any of them."""
    if not deleted_users - get_deleted_users(model):
        return model
    # Deferred, because it imports the update code.
    from dclmdb_ext.pipeline.deletion import apply_deleted_users

    result = apply_deleted_users(model, deleted_users, runtime)
    if removed_count := len(model.user_ids) - len(result.user_ids):
        warn(f"removed {removed_count:,} users from the model, because they were deleted earlier")
    return result
