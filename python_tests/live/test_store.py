"""The event store, on SQLite and on PostgreSQL."""

import concurrent.futures
import stat

import pytest

from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.persistence.store.location import locate_store
from dclmdb_ext.persistence.store.records import LoggedList, NewEvent, StoreError, WriteCounts

event_store = pytest.importorskip("dclmdb_ext.persistence.store.event_store")


@pytest.fixture
def open_store(database, tmp_path):
    (model_path := tmp_path / "model.safetensors").touch(0o640)
    return lambda: event_store.EventStore(locate_store(model_path, database), model_path)


@pytest.fixture
def store(open_store):
    with open_store() as store:
        yield store


def build_list(user, age_seconds=0):
    time = event_store.get_current_time() - age_seconds * 10**6
    return LoggedList(
        "r", time, user, 0, "v", None, None, "{}", ["a", "b"], [0.9, 0.1], [False, True]
    )


def test_migrations_produce_declared_schema(store):
    from alembic.autogenerate import compare_metadata
    from alembic.migration import MigrationContext

    from dclmdb_ext.persistence.store import database, tables

    engine = database.create_engine(store.location)
    with engine.begin() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": tables.VERSION_TABLE}
        )
        assert compare_metadata(context, tables.METADATA) == []
        connection.exec_driver_sql(f"update {tables.VERSION_TABLE} set version_num = '99'")
    with pytest.raises(StoreError, match="revision 99"):
        database.upgrade_schema(engine)
    engine.dispose()


def test_duplicate_events_are_stored_once(store, monkeypatch):
    events = [NewEvent("u", "a", event_id="1"), NewEvent("u", "a", time=1.8e9), NewEvent("u", "a")]
    assert store.write([events, events[::-1]]) == [WriteCounts(3), WriteCounts(0, 3)]
    assert store.write([[NewEvent("other", "a", event_id="1")]]) == [WriteCounts(1)]
    assert store.write([[events[1]._replace(request_id="r")]]) == [WriteCounts(0, 1)]
    next_day = event_store.get_current_time() + 86_400 * 10**6
    monkeypatch.setattr(event_store, "get_current_time", lambda: next_day)
    # An event with no `event_id` and no `time` is not a duplicate when it is resent a day later.
    assert store.write([events]) == [WriteCounts(1, 2)]


def test_store_preserves_event_order_and_fields(store):
    events = [NewEvent("u", f"i'{x}%s", "view", x / 2, 1.8e9 + x + 1e-6, "r") for x in range(250)]
    store.write([events, [NewEvent("other", "a")]])
    stored = store.read_user_events("u", 0)
    assert [NewEvent(*event[1:]) for event in stored] == events[-200:]
    assert store.read_user_events("u", stored[-3].sequence) == stored[-2:]
    assert store.read_user_events("unknown", 0) == []
    assert store.measure_backlog(stored[-1].sequence).event_count == 1


def test_polling_reader_receives_all_events_from_concurrent_writers(open_store):
    def write_events(name):
        with open_store() as store:
            for index in range(25):
                store.write([[NewEvent(name, str(index)), NewEvent("shared", str(index))]])

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        futures, events = [pool.submit(write_events, name) for name in "abc"], []
        with open_store() as store:
            while True:
                is_done = not concurrent.futures.wait(futures, 0.005).not_done
                events += store.read_events(events[-1].sequence if events else 0)
                if is_done:
                    break
    assert [future.result() for future in futures] == [None] * 3
    assert len(events) == len({(event.user_id, event.item_id) for event in events}) == 100


@pytest.mark.parametrize("user_ids", [[], ["private-person"]])
def test_deleted_user_is_erased_and_later_writes_are_dropped(store, open_store, user_ids, tmp_path):
    users = "private-person", "other"
    store.write([[NewEvent(user, "a") for user in users]], list(map(build_list, users)), 60)
    with open_store() as other_worker:
        other_worker.delete_users(DeletedUsers().add_users([users[0]], set()), user_ids)
    counts = store.write([[NewEvent(users[0], "b")]], [build_list(users[0])], 60)
    assert counts == [WriteCounts(of_deleted_users=1)]
    assert [x.user_id for x in (*store.read_events(), *store.read_lists())] == ["other"] * 2
    assert not [x for x in tmp_path.iterdir() if b"private-person" in x.read_bytes()]


def test_logged_lists_expire_after_retention_period(store):
    store.write([], [build_list("u", 100), recent := build_list("u", 10)], 60)
    assert store.read_lists() == [recent]
    store.remove_expired_lists()
    assert store.count_user_impressions("u") == {"a": 1, "b": 1}


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_store_files_inherit_model_file_mode(store, tmp_path):
    store.write([[NewEvent("u", "a")]])
    modes = {x.name: stat.S_IMODE(x.stat().st_mode) for x in tmp_path.glob("shop.db*")}
    assert modes == dict.fromkeys(["shop.db", "shop.db-wal", "shop.db-shm"], 0o640)
