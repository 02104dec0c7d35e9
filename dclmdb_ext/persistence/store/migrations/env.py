"""Alembic's entry point. The caller provides the connection, and commits it."""

from alembic import context

from dclmdb_ext.persistence.store.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
