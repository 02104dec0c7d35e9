"""Reads and writes the event store. Threads and processes may share one store."""

import collections
import contextlib
import hashlib
import itertools
import json
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Self

import sqlalchemy as sa

from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.persistence.store.database import create_engine, create_sqlite_file, upgrade_schema
from dclmdb_ext.persistence.store.prepared import PreparedRunner
from dclmdb_ext.persistence.store.records import (
    MAX_LIVE_EVENTS,
    MAX_RECENT_LISTS,
    MICROSECONDS_PER_SECOND,
    Backlog,
    LoggedList,
    NewEvent,
    StoredEvent,
    StoreError,
    WriteCounts,
)
from dclmdb_ext.persistence.store.tables import DELETED_USERS, EVENTS, LISTS, STATE
from dclmdb_ext.runtime.database_urls import describe_database_error

RETRY_WINDOW_SECONDS = 600  # the deduplication window for events with no id or time
_SCAN_OVERLAP_MICROSECONDS = 600 * MICROSECONDS_PER_SECOND  # allows for queued lists and clock skew
_CHUNK_SIZE = 5000  # values in one IN clause

_EVENT_COLUMNS = [EVENTS.c[name] for name in StoredEvent._fields]
_IS_NEW_EVENT_OF_USER = sa.and_(
    EVENTS.c.user_id == sa.bindparam("user"), EVENTS.c.sequence > sa.bindparam("offset")
)
_LATEST_EVENTS = (
    sa.select(*_EVENT_COLUMNS)
    .where(_IS_NEW_EVENT_OF_USER)
    .order_by(EVENTS.c.sequence.desc())
    .limit(MAX_LIVE_EVENTS)
    .subquery()
)
_READ_USER_EVENTS = sa.select(STATE.c.deletion_count, _LATEST_EVENTS).outerjoin_from(
    STATE, _LATEST_EVENTS, sa.true()
)
_READ_USER_LISTS = (
    sa.select(sa.cast(LISTS.c["items"], sa.Text))
    .where(LISTS.c.user_id == sa.bindparam("user"))
    .order_by(LISTS.c.time.desc())
    .limit(MAX_RECENT_LISTS)
)
# Blocks other writers until the commit, and reserves `count` sequence numbers.
_LOCK_STATE = (
    sa.update(STATE)
    .values(
        # Using the current time as a lower bound keeps sequence numbers increasing after a restore
        # from a backup.
        last_sequence=sa.bindparam("count", type_=sa.BigInteger)
        + sa.case(
            (STATE.c.last_sequence > sa.bindparam("now"), STATE.c.last_sequence),
            else_=sa.bindparam("now", type_=sa.BigInteger),
        )
    )
    .returning(STATE.c.last_sequence, STATE.c.deletion_count)
)
_DIGEST_NAMES = [f"digest_{index}" for index in range(16)]  # the unused parameters are NULL
_FIND_DIGESTS = sa.select(EVENTS.c.digest, EVENTS.c.sequence).where(
    EVENTS.c.digest.in_([sa.bindparam(name, type_=sa.LargeBinary) for name in _DIGEST_NAMES])
)
_JSON_COLUMNS = "items", "propensities", "explored"
_INSERT_EVENTS, _INSERT_LISTS = sa.insert(EVENTS), sa.insert(LISTS)


def get_current_time() -> int:
    """Returns the time in epoch microseconds."""
    return time.time_ns() // 1000


class EventStore:
    """An open store. Every method raises StoreError if the database fails.

    Args:
        location: A SQLite file, which is created if it is missing, or a PostgreSQL URL.
        model_path: The model file whose owner and mode a new SQLite file inherits.

    Attributes:
        store_id: Identifies the store in a model's `event_offsets`.
        deleted_users: The store's deletions, as of the latest call that read or wrote user data.
    """

    def __init__(self, location: Path | str, model_path: Path) -> None:
        self.location, self._engine = location, create_engine(location)
        self.deleted_users, self._deletion_count = DeletedUsers(), 0
        self._prepared, self._deletion_lock = PreparedRunner(self._engine), threading.Lock()
        with self._translate_errors():
            if isinstance(location, Path) and not location.exists():
                create_sqlite_file(location, model_path)
            upgrade_schema(self._engine)
        with self._begin() as connection:
            self.store_id: str = connection.execute(sa.select(STATE.c.store_id)).scalar_one()
        self.refresh_deleted_users()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections."""
        self._prepared.close()
        self._engine.dispose()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error, OSError) as error:
            raise StoreError(
                f"the event store {self.location} is unavailable: {describe_database_error(error)}"
            ) from None

    @contextlib.contextmanager
    def _begin(self) -> Iterator[sa.Connection]:
        with self._translate_errors(), self._engine.begin() as connection:
            yield connection

    def write(
        self,
        batches: Sequence[Sequence[NewEvent]],
        lists: Sequence[LoggedList] = (),
        retention_seconds: float = 0,
    ) -> list[WriteCounts]:
        """Durably stores `batches` and `lists` in one transaction.

        Duplicates and the data of deleted users are skipped.

        Args:
            batches: Events, oldest first.
            lists: Responses to log.
            retention_seconds: How long the lists are kept.

        Returns:
            The outcome of each batch.
        """
        digests = [_compute_digest(event) for batch in batches for event in batch]
        with self._translate_errors(), self._prepared.begin_transaction():
            ((last_sequence, deletion_count),) = self._prepared.fetch_rows(
                _LOCK_STATE, count=len(digests), now=get_current_time()
            )
            if deletion_count != self._deletion_count:
                self.refresh_deleted_users()
            first_sequence, last_sequences = last_sequence - len(digests) + 1, dict[bytes, int]()
            for chunk in itertools.batched(digests, len(_DIGEST_NAMES)):
                parameters = dict(zip(_DIGEST_NAMES, chunk, strict=False))
                last_sequences.update(
                    sorted(self._prepared.fetch_rows(_FIND_DIGESTS, **parameters))
                )
            retry_start = first_sequence - RETRY_WINDOW_SECONDS * MICROSECONDS_PER_SECOND
            numbered_digests, rows, counts = enumerate(digests, first_sequence), [], []
            for batch in batches:
                duplicate_count = deleted_count = 0
                for event, (sequence, digest) in zip(batch, numbered_digests, strict=False):
                    is_identified = event.event_id is not None or event.time is not None
                    if event.user_id in self.deleted_users:
                        deleted_count += 1
                    elif last_sequences.get(digest, 0) > (0 if is_identified else retry_start):
                        duplicate_count += 1
                    else:
                        last_sequences[digest] = sequence
                        rows.append(event._asdict() | {"sequence": sequence, "digest": digest})
                stored_count = len(batch) - duplicate_count - deleted_count
                counts.append(WriteCounts(stored_count, duplicate_count, deleted_count))
            self._prepared.insert_rows(_INSERT_EVENTS, rows)
            retention = int(retention_seconds * MICROSECONDS_PER_SECOND)
            list_rows = [
                logged._asdict()
                | {name: json.dumps(getattr(logged, name)) for name in _JSON_COLUMNS}
                | {"expiry_time": logged.time + retention}
                for logged in lists
                if logged.user_id is None or logged.user_id not in self.deleted_users
            ]
            self._prepared.insert_rows(_INSERT_LISTS, list_rows)
        return counts

    def read_user_events(self, user_id: str, offset: int) -> list[StoredEvent]:
        """Returns the user's latest events after the sequence `offset`, in order of receipt."""
        with self._translate_errors():
            rows = self._prepared.read_rows(_READ_USER_EVENTS, user=user_id, offset=offset)
        deletion_count, first_sequence, *_ = rows[0]
        if deletion_count != self._deletion_count:
            self.refresh_deleted_users()
        return [] if first_sequence is None else sorted(StoredEvent(*row[1:]) for row in rows)

    def count_user_impressions(self, user_id: str) -> collections.Counter[str]:
        """Returns how often each item occurs in the user's latest logged lists."""
        with self._translate_errors():
            rows = self._prepared.read_rows(_READ_USER_LISTS, user=user_id)
        lists = json.loads(f"[{','.join(items for (items,) in rows)}]")
        return collections.Counter(itertools.chain.from_iterable(lists))

    def read_events(self, offset: int = 0) -> list[StoredEvent]:
        """Returns every event after the sequence `offset`, in order of receipt."""
        query = sa.select(*_EVENT_COLUMNS).where(EVENTS.c.sequence > offset)
        with self._begin() as connection:
            rows = connection.execute(query.order_by(EVENTS.c.sequence))
            return list(map(StoredEvent._make, rows))

    def read_lists(self, max_count: int | None = None) -> list[LoggedList]:
        """Returns the latest logged lists that have not expired, oldest first."""
        if max_count == 0:
            return []
        query = sa.select(*(LISTS.c[name] for name in LoggedList._fields))
        query = query.where(LISTS.c.expiry_time > get_current_time())
        query = query.order_by(LISTS.c.time.desc()).limit(max_count)
        with self._begin() as connection:
            return list(map(LoggedList._make, connection.execute(query)))[::-1]

    def measure_backlog(self, offset: int) -> Backlog:
        """Counts the events after the sequence `offset`."""
        query = sa.select(sa.func.count(), sa.func.min(EVENTS.c.sequence))
        with self._begin() as connection:
            return Backlog(*connection.execute(query.where(EVENTS.c.sequence > offset)).one())

    def remove_expired_lists(self) -> None:
        """Removes the lists whose retention period has ended, in short transactions."""
        is_expired = LISTS.c.expiry_time <= get_current_time()
        oldest = sa.select(LISTS.c.expiry_time).where(is_expired).order_by(LISTS.c.expiry_time)
        while True:
            with self._begin() as connection:
                if not (times := connection.scalars(oldest.limit(_CHUNK_SIZE)).all()):
                    return
                connection.execute(sa.delete(LISTS).where(LISTS.c.expiry_time <= times[-1]))

    def refresh_deleted_users(self) -> DeletedUsers:
        """Reads any new deletions, and returns `deleted_users`."""
        with self._begin() as connection:
            count = connection.execute(sa.select(STATE.c.deletion_count)).scalar_one()
            self._load_deletions(connection, count)
        return self.deleted_users

    def _load_deletions(self, connection: sa.Connection, deletion_count: int) -> None:
        if deletion_count == self._deletion_count:
            return
        hashes = collections.defaultdict(set)
        for salt, value in connection.execute(sa.select(DELETED_USERS)):
            hashes[salt].add(value)
        with self._deletion_lock:
            self.deleted_users |= DeletedUsers({salt: frozenset(x) for salt, x in hashes.items()})
            self._deletion_count = deletion_count

    def delete_users(self, deleted_users: DeletedUsers, user_ids: Collection[str] = ()) -> None:
        """Records the hashes that are not yet stored, and erases those users' events and lists.

        Args:
            deleted_users: All deleted users.
            user_ids: All equivalent forms of one user's id. If that is the only newly deleted
                user, these ids avoid a full table scan.
        """
        if not (added := deleted_users - self.refresh_deleted_users()):
            return
        hash_count = sum(map(len, added.hashes_by_salt.values()))
        needs_scan = hash_count > 1 or not any(user_id in added for user_id in user_ids)
        erased_ids, start = set(user_ids), get_current_time()
        if needs_scan:  # scan before locking, so that only newer rows are scanned under the lock
            with self._begin() as connection:
                erased_ids |= _find_user_ids(connection, added, 0)
        with self._begin() as connection:
            state = connection.execute(_LOCK_STATE, {"count": 0, "now": start}).one()
            self._load_deletions(connection, state.deletion_count)
            if needs_scan:
                erased_ids |= _find_user_ids(connection, added, start - _SCAN_OVERLAP_MICROSECONDS)
            for chunk in itertools.batched(erased_ids, _CHUNK_SIZE):
                for table in (EVENTS, LISTS):
                    connection.execute(sa.delete(table).where(table.c.user_id.in_(chunk)))
            hashes = (added - self.deleted_users).hashes_by_salt
            if rows := [{"salt": salt, "hash": x} for salt in hashes for x in hashes[salt]]:
                connection.execute(sa.insert(DELETED_USERS), rows)
                connection.execute(
                    sa.update(STATE).values(deletion_count=STATE.c.deletion_count + 1)
                )
        self.refresh_deleted_users()
        if isinstance(self.location, Path):  # the write-ahead log still has the erased rows
            with self._begin() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _find_user_ids(connection: sa.Connection, users: DeletedUsers, start: int) -> set[str]:
    """Returns the ids of `users` in the rows with a time after `start`."""
    query = sa.union(
        sa.select(EVENTS.c.user_id).where(EVENTS.c.sequence > start),
        sa.select(LISTS.c.user_id).where(LISTS.c.time > start, LISTS.c.user_id.is_not(None)),
    )
    return {user_id for user_id in connection.scalars(query) if user_id in users}


def _compute_digest(event: NewEvent) -> bytes:
    """Returns the event's deduplication digest.

    An `event_id` is scoped to its user and item, so the lines of an order may share an id.
    """
    identity = event if event.event_id is None else event._replace(time=None)
    if event.event_id is not None or event.time is not None:
        identity = identity._replace(request_id=None)
    return hashlib.blake2b(json.dumps(identity).encode(), digest_size=16).digest()
