"""Alembic migrations of the store. `database.upgrade_schema` runs them."""
