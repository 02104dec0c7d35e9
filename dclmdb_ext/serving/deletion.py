"""Deletes a user while the server runs, and then erases the user from the model files.

A deletion is recorded in the event store, which all hosts share, and in each model's list of
deleted users, which outlives the store. The maintenance task synchronises the two records.
"""

import contextlib
import logging
import multiprocessing
import os
import time
from pathlib import Path

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.data.ids import strip_float_suffix
from dclmdb_ext.persistence.model_file import read_stored_deleted_users, resolve_model_path
from dclmdb_ext.persistence.run_directory import (
    get_deleted_users_path,
    lock_model,
    lock_rewrite,
    read_deleted_users,
    record_deleted_users,
)
from dclmdb_ext.persistence.store.records import StoreError
from dclmdb_ext.persistence.versions import list_versions
from dclmdb_ext.pipeline.model_store import purge_model_file, purge_versions
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import FilePermissions
from dclmdb_ext.runtime.plugins import import_plugins
from dclmdb_ext.serving.options import ServerOptions
from dclmdb_ext.serving.reloader import ServedModel
from dclmdb_ext.serving.snapshots import read_signature
from dclmdb_ext.serving.store_client import StoreHandle

RETRY_SECONDS = EXPIRY_INTERVAL_SECONDS = 30.0

logger = logging.getLogger("uvicorn.error")


def _get_model_paths(options: ServerOptions) -> list[Path]:
    return [resolve_model_path(source) for source in (options.model, options.challenger) if source]


def _is_writable(model_path: Path) -> bool:
    return os.access(model_path.resolve().parent, os.W_OK)


def delete_user(
    user: str, served: ServedModel, handle: StoreHandle, options: ServerOptions
) -> bool:
    """Records a deletion durably, and erases the user's events and lists.

    Args:
        user: The id, which may be unknown to the model.
        served: The current model, whose `deleted_users` include the store's.
        handle: The event store.
        options: Provides the paths of the served models.

    Returns:
        Whether the model files can be rewritten; false on a read-only disk.

    Raises:
        StoreError: If the store is unavailable. The user is still added to each writable
            model's list of deleted users.
    """
    user_id, engine = served.normalize_user(user), served.engine
    plain_id = strip_float_suffix(user_id)
    spellings = {
        user_id,
        plain_id,
        *([f"{plain_id}.0"] if plain_id.lstrip("-").isdecimal() else []),
    }
    known_ids = {
        str(engine.model.user_ids[i])
        for i in map(engine.user_index.find_index, spellings)
        if i >= 0
    }
    deleted_users, paths = served.deleted_users, _get_model_paths(options)
    try:
        for path in filter(_is_writable, paths):
            with lock_model(path):
                # Use the stored list's salt, so that concurrent deletions hash with the same salt.
                deleted_users = read_deleted_users(path) | deleted_users
                deleted_users = deleted_users.add_users([user_id], known_ids)
                record_deleted_users(path, deleted_users, FilePermissions.from_paths([path]))
    finally:
        deleted_users = deleted_users.add_users([user_id], known_ids)
        store = handle.open()
        store.delete_users(deleted_users, [x for x in spellings if x in deleted_users])
    return all(map(_is_writable, paths))


class Maintenance:
    """The parent process's periodic maintenance task. It is idle until a store exists.

    Args:
        options: Provides the event store's location and the model paths.
    """

    def __init__(self, options: ServerOptions) -> None:
        self._options, self._handle = options, StoreHandle(options)
        self._completed_state: object = None
        self._retry_time = self._expiry_time = 0.0

    def poll(self) -> None:
        """Removes expired logged lists, and completes any pending user deletion."""
        if not self._handle.exists():
            return
        with contextlib.suppress(StoreError):  # the workers report store errors
            store, paths = self._handle.open(), _get_model_paths(self._options)
            if (now := time.monotonic()) > self._expiry_time:
                store.remove_expired_lists()
                interval = min(EXPIRY_INTERVAL_SECONDS, self._options.retention_seconds)
                self._expiry_time = now + interval
            files = [*paths, *map(get_deleted_users_path, paths)]
            state = store.refresh_deleted_users(), list(map(read_signature, files))
            if state == self._completed_state or now < self._retry_time:
                return
            for path in paths:
                store.delete_users(read_deleted_users(path))
            if all([self._purge_model(path, store.deleted_users) for path in paths]):  # noqa: C419
                self._completed_state = state
            else:
                self._retry_time = time.monotonic() + RETRY_SECONDS

    def _purge_model(self, path: Path, deleted_users: DeletedUsers) -> bool:
        """Erases deleted users from a model file. Returns false if the purge should be retried."""
        files = [path, *(version.path for version in list_versions(path))]
        if not any(deleted_users - read_stored_deleted_users(file) for file in files):
            return True
        if not _is_writable(path):
            logger.warning("%s is read-only, so deleted users are hidden but not erased", path)
            return True
        # Purge in a separate process, to avoid contending for the GIL with request handlers.
        process = multiprocessing.get_context("spawn").Process(
            target=_purge_files, args=(path, deleted_users, self._options), daemon=True
        )
        process.start()
        process.join()
        return process.exitcode == 0


def _purge_files(path: Path, deleted_users: DeletedUsers, options: ServerOptions) -> None:
    import_plugins(options.plugins)
    runtime = RuntimeSettings.from_mapping({"threads": 1} | options.runtime)
    try:
        with lock_model(path):
            record_deleted_users(path, deleted_users, FilePermissions.from_paths([path]))
        purge_versions(path, runtime)
        with lock_rewrite(path):
            purge_model_file(path, runtime)
    except (InputError, OSError) as error:
        raise SystemExit(f"Could not erase deleted users from {path}: {error}") from None
