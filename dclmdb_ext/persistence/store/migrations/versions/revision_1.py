"""Creates the tables of events, logged lists and deleted users."""

import uuid

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def upgrade() -> None:
    state = op.create_table(
        "dclmdb_state",
        sa.Column("store_id", sa.Text, primary_key=True),
        sa.Column("last_sequence", sa.BigInteger, nullable=False),
        sa.Column("deletion_count", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(state, [{"store_id": uuid.uuid4().hex, "last_sequence": 0, "deletion_count": 0}])
    op.create_table(
        "dclmdb_events",
        sa.Column(
            "sequence",
            sa.BigInteger().with_variant(sa.Integer, "sqlite"),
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
    op.create_table(
        "dclmdb_lists",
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
    op.create_table(
        "dclmdb_deleted_users",
        sa.Column("salt", sa.Text, primary_key=True),
        sa.Column("hash", sa.BigInteger, primary_key=True, autoincrement=False),
    )
