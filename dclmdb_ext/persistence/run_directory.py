"""The files of a run directory, and its list of deleted users.

The list is append-only, and it outlives every model in the directory. A model file also stores the
hashes of the users removed from it, so that updates of a copy elsewhere still exclude those users.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.persistence.manifest import get_manifest_path, list_local_shards
from dclmdb_ext.persistence.model_file import MODEL_FILE, read_stored_deleted_users
from dclmdb_ext.runtime.errors import InputError, warn
from dclmdb_ext.runtime.files import FilePermissions, remove_temporary_files, replace_atomically

METRICS_FILE, REPORT_FILE = "metrics.json", "report.html"
DELETED_USERS_FILE, RUN_LOCK_FILE = "deleted_users.json", ".dclmdb.lock"
UNFINISHED_DIRECTORY, CHECKPOINT_PATTERN = ".unfinished", "*.rank*.*.safetensors"
VERSIONS_DIRECTORY = "versions"
VERSION_NAME = re.compile(r"(\d{6,})\.(replaced|rolled-back|rejected)\.safetensors")
_LIST_FORMAT = 1
_REPORT_USERS_HEADING = b">Sample lists<"  # only `--report-users` adds this section


def get_primary_model_path(model_path: Path) -> Path:
    """Returns the model file whose list of deleted users applies to `model_path`.

    All model files in a directory that `train` wrote share one list. Elsewhere each file has its
    own list, because unrelated models can use the same user ids. A retained version uses its
    model's list, and a shard uses its manifest's list.
    """
    model_path = get_manifest_path(model_path.resolve())
    name, _, suffix = model_path.parent.name.rpartition(".")
    if suffix == VERSIONS_DIRECTORY and VERSION_NAME.fullmatch(model_path.name):
        model_path = get_manifest_path(model_path.parent.with_name(name or MODEL_FILE))
    is_run = all(model_path.with_name(name).exists() for name in (MODEL_FILE, METRICS_FILE))
    return model_path.with_name(MODEL_FILE) if is_run else model_path


def get_companion_path(model_path: Path, name: str) -> Path:
    """Returns the path of the file `name` that belongs to `model_path`. Neither needs to exist."""
    primary = get_primary_model_path(model_path)
    return primary.with_name(name if primary.name == MODEL_FILE else f"{primary.name}.{name}")


def get_deleted_users_path(model_path: Path) -> Path:
    """Returns the path of the list of deleted users that applies to `model_path`."""
    return get_companion_path(model_path, DELETED_USERS_FILE)


def read_deleted_users(model_path: Path) -> DeletedUsers:
    """Reads all deleted users of the model at `model_path`, without loading the model.

    The result includes the hashes in the existing model file, the only place where release 0.2
    stored them.

    Raises:
        InputError: If the list is damaged or has a newer format.
    """
    # A writer copies a model's hashes to the list before it replaces the model file. Reading the
    # model file first and the list second therefore misses no hash and needs no lock.
    stored = DeletedUsers()
    primary = get_primary_model_path(model_path)
    for path in {model_path.resolve(), primary, *list_local_shards(primary)}:
        stored |= read_stored_deleted_users(path)
    return _read_list(get_deleted_users_path(model_path)) | stored


def _read_list(path: Path) -> DeletedUsers:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _LIST_FORMAT:
            raise ValueError(f"expected format {_LIST_FORMAT}, got {record['format']!r}")
        return DeletedUsers(
            {salt: frozenset(map(int, hashes)) for salt, hashes in record["hashes"].items()}
        )
    except (FileNotFoundError, NotADirectoryError):
        return DeletedUsers()
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"the list of deleted users {path} is damaged ({type(error).__name__}: {error}); "
            "restore it, or remove it and repeat any deletions that the model file lacks"
        ) from error


@contextlib.contextmanager
def lock_model(model_path: Path) -> Iterator[None]:
    """Locks a model file and its list of deleted users exclusively. Readers take no lock."""
    from dclmdb_ext.runtime.locks import hold_lock  # deferred, because filelock is slow to import

    primary = get_primary_model_path(model_path)
    with hold_lock(primary.with_name(f".dclmdb-{primary.name[:64]}.lock")):
        yield


@contextlib.contextmanager
def lock_rewrite(model_path: Path) -> Iterator[None]:
    """Serialises read-modify-write commands on a model with a server's purge of deleted users."""
    from dclmdb_ext.runtime.locks import hold_lock

    path = model_path.resolve()
    with hold_lock(path.with_name(f".dclmdb-{path.name[:64]}.rewrite.lock")):
        yield


def record_deleted_users(
    model_path: Path, deleted_users: DeletedUsers, permissions: FilePermissions
) -> None:
    """Durably adds to the list of deleted users, and removes run files that may contain them.

    The caller holds `lock_model`. When this returns, every load, fit, save and server excludes
    the users, even if the model file is never rewritten.

    Args:
        model_path: The model file, which need not exist. The list gets its owner and mode.
        deleted_users: The users to add.
        permissions: Limits who can read the list.
    """
    path, primary = get_deleted_users_path(model_path), get_primary_model_path(model_path)
    if not deleted_users or not deleted_users - (recorded := _read_list(path)):
        return
    if primary.name == MODEL_FILE:
        _remove_user_data(primary.parent)
    # Hashes are strings because many JSON tools round 64-bit integers.
    hashes = {
        salt: list(map(str, sorted(values)))
        for salt, values in (recorded | deleted_users).hashes_by_salt.items()
    }
    with replace_atomically(path, permissions, template=primary) as temporary_path:
        temporary_path.write_text(json.dumps({"format": _LIST_FORMAT, "hashes": hashes}) + "\n")


def _remove_user_data(directory: Path) -> None:
    """Removes checkpoints, which contain user embeddings, and a report with user histories."""
    from dclmdb_ext.runtime.locks import Timeout, hold_lock

    if (unfinished := directory / UNFINISHED_DIRECTORY).exists():
        for checkpoint in unfinished.glob(CHECKPOINT_PATTERN):
            checkpoint.unlink(missing_ok=True)
        # A temporary checkpoint belongs to a killed fit only if the run's lock is free.
        with contextlib.suppress(Timeout), hold_lock(directory / RUN_LOCK_FILE, timeout_seconds=0):
            remove_temporary_files(unfinished)
    report = directory / REPORT_FILE
    if report.is_file() and _REPORT_USERS_HEADING in report.read_bytes():
        report.unlink()
        warn(f"removed {report}, because it may show the ids and histories of deleted users")
