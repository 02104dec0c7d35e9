"""The current schema. A change needs a new revision in migrations/versions."""

import sqlalchemy as sa

REVISION, VERSION_TABLE = "1", "dclmdb_version"

METADATA = sa.MetaData()

# One row. Every writer updates it first, so sequence numbers become visible in ascending order.
STATE = sa.Table(
    "dclmdb_state",
    METADATA,
    sa.Column("store_id", sa.Text, primary_key=True),
    sa.Column("last_sequence", sa.BigInteger, nullable=False),
    sa.Column("deletion_count", sa.BigInteger, nullable=False),
)

EVENTS = sa.Table(
    "dclmdb_events",
    METADATA,
    sa.Column(
        "sequence",
        sa.BigInteger().with_variant(sa.Integer, "sqlite"),  # in SQLite, an alias of the rowid
        primary_key=True,
        autoincrement=False,
    ),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("item_id", sa.Text, nullable=False),
    sa.Column("event", sa.Text),
    sa.Column("rating", sa.Double),
    sa.Column("time", sa.Double),
    sa.Column("request_id", sa.Text),
    sa.Column("digest", sa.LargeBinary, nullable=False),
    sa.Index("dclmdb_events_by_user", "user_id", "sequence"),
    sa.Index("dclmdb_events_by_digest", "digest"),
)

LISTS = sa.Table(
    "dclmdb_lists",
    METADATA,
    sa.Column("request_id", sa.Text, nullable=False),
    sa.Column("time", sa.BigInteger, nullable=False),
    sa.Column("user_id", sa.Text),
    sa.Column("event_sequence", sa.BigInteger, nullable=False),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("experiment", sa.Text),
    sa.Column("variant", sa.Text),
    sa.Column("request", sa.Text, nullable=False),
    sa.Column("items", sa.JSON, nullable=False),
    sa.Column("propensities", sa.JSON, nullable=False),
    sa.Column("explored", sa.JSON, nullable=False),
    sa.Column("expiry_time", sa.BigInteger, nullable=False),
    sa.Index("dclmdb_lists_by_user", "user_id", "time"),
    sa.Index("dclmdb_lists_by_expiry", "expiry_time"),
)

DELETED_USERS = sa.Table(
    "dclmdb_deleted_users",
    METADATA,
    sa.Column("salt", sa.Text, primary_key=True),
    sa.Column("hash", sa.BigInteger, primary_key=True, autoincrement=False),
)
