"""Finds a model's event store."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from dclmdb_ext.persistence.run_directory import get_companion_path, get_primary_model_path
from dclmdb_ext.runtime.database_urls import is_database_url, remove_password, resolve_url
from dclmdb_ext.runtime.errors import InputError

if TYPE_CHECKING:
    from dclmdb_ext.persistence.store.event_store import EventStore

STORE_FILE = "events.sqlite"
Database = str | os.PathLike[str] | None


def locate_store(model_path: Path, database: Database) -> Path | str:
    """Returns the path of a SQLite store, or a PostgreSQL URL without its password.

    Args:
        model_path: The model file. The default store is in the same directory.
        database: A URL, a SQLite file, or another run directory or model whose store is shared.

    Raises:
        InputError: If the URL is for another kind of database.
    """
    if not database:
        return get_companion_path(model_path, STORE_FILE)
    if is_database_url(database := remove_password(os.fspath(database))):
        url = resolve_url(database)
        if url.drivername == "postgresql+psycopg":
            return database
        if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
            raise InputError(f"`database` must be PostgreSQL or a SQLite file, got {database}")
        database = str(url.database)
    elif "://" in str(database):
        raise InputError(
            f"`database` must be PostgreSQL or a SQLite file, got a URL with the scheme "
            f"{str(database).partition('://')[0]!r}"
        )
    path = Path(database).expanduser().resolve()
    if path.suffix == ".safetensors":
        return get_companion_path(path, STORE_FILE)
    return path / STORE_FILE if path.is_dir() else path


def open_existing_store(model_path: Path, database: Database = None) -> "EventStore | None":
    """Opens the store, or returns None if no event has created the default one.

    Raises:
        InputError: If `database` names a file that does not exist.
        StoreError: If the store cannot be opened.
    """
    location = locate_store(model_path, database)
    if isinstance(location, Path) and not location.exists():
        if database and location.name != STORE_FILE:
            raise InputError(f"`database` names {location}, which does not exist")
        return None
    from dclmdb_ext.persistence.store.event_store import EventStore

    return EventStore(location, get_primary_model_path(model_path))
