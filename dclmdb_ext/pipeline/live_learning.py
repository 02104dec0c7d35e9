"""Reads the event store for an update or a fit.

A model stores the sequence number of the last event that it was trained on, and a server applies
only later events. One atomic rename replaces both the model and that offset, so each event is
applied exactly once.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.inference.model import Model
from dclmdb_ext.persistence.model_file import get_deleted_users
from dclmdb_ext.persistence.store.location import Database, open_existing_store
from dclmdb_ext.persistence.store.records import LoggedList, StoredEvent
from dclmdb_ext.pipeline.live_events import build_live_rows
from dclmdb_ext.pipeline.shard_updates import select_shard_events
from dclmdb_ext.pipeline.updates import UpdateResult, update_with_rows
from dclmdb_ext.runtime.files import UNRESTRICTED, FilePermissions


class LiveData(NamedTuple):
    """A snapshot of the store. It is empty if there is no store."""

    events: Sequence[StoredEvent] = ()
    lists: Sequence[LoggedList] = ()
    store_id: str = ""
    deleted_users: DeletedUsers = DeletedUsers()
    permissions: FilePermissions = UNRESTRICTED

    @property
    def offsets(self) -> dict[str, int]:
        """The `event_offsets` of a model that was trained on `events`."""
        return {self.store_id: self.events[-1].sequence} if self.events else {}

    @property
    def end_time(self) -> int:
        """The time of the latest event or logged list, in epoch microseconds, or 0."""
        return max([0, *(x.sequence for x in self.events[-1:]), *(x.time for x in self.lists[-1:])])

    def truncate(self, end_time: int) -> "LiveData":
        """Returns the data as it was at an earlier `end_time`, for a fit that resumes."""
        return self._replace(
            events=[x for x in self.events if x.sequence <= end_time],
            lists=[x for x in self.lists if x.time <= end_time],
        )

    def drop_users(self, deleted_users: DeletedUsers) -> "LiveData":
        """Returns the data without users whose deletion has not reached the store yet."""
        if not (pending := deleted_users - self.deleted_users):
            return self
        return self._replace(
            events=[x for x in self.events if x.user_id not in pending],
            lists=[x for x in self.lists if x.user_id is None or x.user_id not in pending],
        )


def read_live_data(
    model_path: Path,
    database: Database,
    offsets: Mapping[str, int] = {},
    max_list_count: int | None = 0,
) -> LiveData:
    """Reads the events after `offsets`, and the deletions.

    Args:
        model_path: The model file, which need not exist.
        database: The store, or None for the default one.
        offsets: A model's `event_offsets`.
        max_list_count: How many of the latest logged lists to read, or None for all.

    Raises:
        StoreError: If the store cannot be read.
    """
    if (store := open_existing_store(model_path, database)) is None:
        return LiveData()
    with store:
        lists = store.read_lists(max_list_count)
        events = store.read_events(offsets.get(store.store_id, 0))
        # A database server has no file mode, so its data inherits the model file's permissions.
        source = store.location if isinstance(store.location, Path) else model_path
        permissions = FilePermissions.from_paths([source]) if events or lists else UNRESTRICTED
        return LiveData(events, lists, store.store_id, store.refresh_deleted_users(), permissions)


def learn_live_events(
    model: Model, live: LiveData, deleted_users: DeletedUsers, runtime: RuntimeSettings
) -> UpdateResult:
    """Returns `model` updated with the events, and with the offset of the last one."""
    if not live.events:
        return UpdateResult(model, ())
    if model.event_log is None or model.preprocessing is None:
        note = (
            f"A model of format 1 cannot learn the {len(live.events):,} live events; fit it again."
        )
        return UpdateResult(model, (note,))
    events, notes = select_shard_events(live.events, live.store_id, model)
    rows = build_live_rows(
        events,
        model.event_log,
        model.user_ids,
        model.item_ids,
        model.preprocessing,
        deleted_users | get_deleted_users(model),
    )
    if len(rows.batch.items):
        model = update_with_rows(model, rows.batch, rows.user_ids, rows.item_ids, runtime)
    model = dataclasses.replace(model, event_offsets=model.event_offsets | live.offsets)
    return UpdateResult(model, (rows.note, *notes), live.permissions)


def erase_from_store(model_path: Path, database: Database, deleted_users: DeletedUsers) -> None:
    """Erases `deleted_users` from the store at `database`, if `database` is given.

    `commit_model` erases them from the default store.
    """
    if database and deleted_users and (store := open_existing_store(model_path, database)):
        with store:
            store.delete_users(deleted_users)
