"""Connects to the store's database, creates it and migrates its schema."""

import sqlite3
import stat
from pathlib import Path

import sqlalchemy as sa

from dclmdb_ext.persistence.store.records import StoreError
from dclmdb_ext.persistence.store.tables import REVISION, VERSION_TABLE
from dclmdb_ext.runtime.database_urls import require_driver, resolve_url
from dclmdb_ext.runtime.files import FilePermissions, remove_temporary_files, replace_atomically
from dclmdb_ext.runtime.locks import hold_lock

LOCK_TIMEOUT_SECONDS = 5
_MIGRATION_LOCK_KEY = int.from_bytes(b"dclmdb")
_POSTGRES_DEFAULTS = {"connect_timeout": "3", "tcp_user_timeout": "10000"}


def create_engine(location: Path | str) -> sa.Engine:
    """Returns an engine whose commits are durable. It connects on first use, and creates no file.

    Raises:
        InputError: If the driver is not installed.
    """
    if isinstance(location, str):
        url = resolve_url(location)
        with require_driver(location):
            return sa.create_engine(
                url.update_query_dict(_POSTGRES_DEFAULTS | dict(url.query)), hide_parameters=True
            )

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{location.as_uri()}?mode=rw",
            timeout=LOCK_TIMEOUT_SECONDS,
            check_same_thread=False,
            uri=True,
        )
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    return sa.create_engine(
        "sqlite://",
        creator=connect,
        poolclass=sa.QueuePool,
        paramstyle="named",
        hide_parameters=True,
    )


def create_sqlite_file(path: Path, model_path: Path) -> None:
    """Atomically creates an empty store with the model's owner and mode, unless it exists."""
    with hold_lock(path.with_name(f".dclmdb-{path.name[:64]}.lock"), LOCK_TIMEOUT_SECONDS):
        if path.exists():
            return
        remove_temporary_files(path.parent, path.name)
        permissions = FilePermissions.from_paths([model_path])
        with replace_atomically(path, permissions, template=model_path) as temporary_path:
            engine = create_engine(temporary_path)
            try:
                upgrade_schema(engine)
            finally:
                engine.dispose()
            # Stale journal files from a removed store would corrupt the new store.
            for suffix in ("-wal", "-shm"):
                path.with_name(path.name + suffix).unlink(missing_ok=True)
        path.chmod(path.stat().st_mode | stat.S_IWUSR)


def upgrade_schema(engine: sa.Engine) -> None:
    """Applies the missing revisions in one transaction. Concurrent callers wait for each other.

    Raises:
        StoreError: If a later release has migrated the store.
    """
    with engine.connect() as connection:
        if sa.inspect(connection).has_table(VERSION_TABLE):
            query = sa.select(sa.table(VERSION_TABLE, sa.column("version_num")))
            revision = connection.scalar(query) or "0"
            if revision == REVISION:
                return
            if int(revision) > int(REVISION):
                raise StoreError(
                    f"the event store's schema has revision {revision}, but this release supports "
                    f"revisions up to {REVISION}"
                )
        from alembic import command, config

        if engine.dialect.name == "sqlite":
            # In WAL mode, readers never block.
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            lock_key = sa.cast(_MIGRATION_LOCK_KEY, sa.BigInteger)
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock_key)))
        settings = config.Config(attributes={"connection": connection})
        directory = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", directory.replace("%", "%%"))
        command.upgrade(settings, REVISION)
        connection.commit()
