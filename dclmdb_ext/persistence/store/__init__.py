"""The store of live events, logged lists and deletions, in SQLite or PostgreSQL.

`location` and `records` import no SQLAlchemy, so a model without a store never loads it.
"""
