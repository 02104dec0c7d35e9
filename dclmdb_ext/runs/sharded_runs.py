"""The steps of `train` that differ under torchrun: locks, live events and saving the shards."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dclmdb_ext.config.release import ReleaseSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.data.sharding import find_shards
from dclmdb_ext.data.split import Split
from dclmdb_ext.inference.sharding import Sharding
from dclmdb_ext.persistence.manifest import get_shard_path, list_local_shards, write_manifest
from dclmdb_ext.persistence.model_file import load_model, save_model
from dclmdb_ext.persistence.run_directory import (
    METRICS_FILE,
    lock_model,
    read_deleted_users,
    record_deleted_users,
)
from dclmdb_ext.persistence.shard_merging import compute_generation
from dclmdb_ext.persistence.versions import keep_current_version, prune_versions
from dclmdb_ext.pipeline.fitting import FitResult
from dclmdb_ext.pipeline.live_events import add_events_to_split, append_row_ids
from dclmdb_ext.pipeline.live_learning import LiveData, erase_from_store
from dclmdb_ext.pipeline.model_store import StoredModel, exclude_users, finish_commit
from dclmdb_ext.pipeline.quality_gate import compare_lost_rows
from dclmdb_ext.pipeline.rules import inherit_rules
from dclmdb_ext.runs.output_directory import lock_output_directory
from dclmdb_ext.runs.releases import ModelRejectedError, is_rejected
from dclmdb_ext.runs.run_state import RunState
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.files import remove_temporary_files, replace_atomically, write_json
from dclmdb_ext.runtime.process_group import ProcessGroup

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def lock_run_directory(out: Path | None, group: ProcessGroup) -> Iterator[RunState]:
    """Locks the run's directory, or each host's copy of it if the storage is not shared.

    Rank 0 acquires the lock first. Another rank can then acquire it only on separate storage,
    where that rank becomes the owner, which writes the run-level files.
    """
    with contextlib.ExitStack() as stack:
        directory = group.run_on_primary(
            lambda: stack.enter_context(lock_output_directory(out, "train"))
        )
        is_owner = group.is_primary
        if not is_owner:
            with contextlib.suppress(InputError):
                stack.enter_context(lock_output_directory(directory, "train"))
                is_owner = True
        group.wait_for_all()
        yield RunState(directory, is_owner)


def gather_deleted_users(path: Path, group: ProcessGroup) -> DeletedUsers:
    """Returns the deleted users of the model at `path` on any host."""
    deleted_users = DeletedUsers()
    for host_users in group.all_gather(read_deleted_users(path)):
        deleted_users |= host_users
    return deleted_users


def add_events_to_shard(split: Split, live: LiveData) -> Split:
    """Adds the events of this rank's users, and the items of all events."""
    if live.store_id:
        note = "Under torchrun, the explored lists in the event store are not used."
        split = dataclasses.replace(split, notes=(*split.notes, note))
    if not live.events:
        return split
    group = split.process_group
    item_ids, _ = append_row_ids(split.item_ids, [event.item_id for event in live.events])
    titles = split.titles
    if titles is not None:
        titles = np.append(titles, np.full(len(item_ids) - len(titles), "", object))
    shards = find_shards((event.user_id for event in live.events), group.size)
    events = [x for x, shard in zip(live.events, shards, strict=True) if shard == group.rank]
    return add_events_to_split(dataclasses.replace(split, item_ids=item_ids, titles=titles), events)


def release_shards(
    result: FitResult,
    split: Split,
    path: Path,
    is_owner: bool,
    deleted_users: DeletedUsers,
    runtime: RuntimeSettings,
    release: ReleaseSettings,
) -> StoredModel:
    """Saves each rank's shard, and then the manifest at `path` and the metrics.

    No file is replaced before every rank has written its shard.

    Raises:
        ModelRejectedError: If shard 0 has lost most rows of the shard that it would replace.
    """
    group = split.process_group
    shard_path = get_shard_path(path.resolve(), group.rank, group.size)
    sharding = Sharding(
        count=group.size,
        index=group.rank,
        generation=group.run_on_primary(lambda: compute_generation(result.model)),
    )
    model = dataclasses.replace(result.model, sharding=sharding)
    if not release.force and group.run_on_primary(
        lambda: _has_lost_rows(result, path, shard_path, runtime)
    ):
        raise ModelRejectedError(
            "the new model is clearly worse: shard 0 lacks most rows of the existing shard, so "
            f"{path} is not replaced; to replace it anyway, train with `force=True`"
        )
    with lock_model(path) if is_owner else contextlib.nullcontext():
        group.wait_for_all()  # no deletion can be recorded from here on
        deleted_users = gather_deleted_users(path, group) | deleted_users
        model = inherit_rules(exclude_users(model, deleted_users, runtime), path)
        if is_owner:
            record_deleted_users(path, deleted_users, split.permissions)
        previous_shards = list_local_shards(path)
        remove_temporary_files(shard_path.parent, shard_path.name)
        with replace_atomically(shard_path, split.permissions) as temporary_path:
            save_model(model, temporary_path, split.permissions)
            if is_owner and release.keep_versions and path.is_file():
                keep_current_version(path, "replaced")
            group.wait_for_all()
        group.wait_for_all()
        if is_owner:
            write_manifest(path, group.size)
    if is_owner:
        write_json(path.with_name(METRICS_FILE), result.metrics)
        prune_versions(path, release.keep_versions)
        finish_commit(path, deleted_users, runtime, previous_shards)
    if group.is_primary:
        erase_from_store(path, release.database, deleted_users)
    return StoredModel(model, deleted_users, None)


def _has_lost_rows(
    result: FitResult, path: Path, shard_path: Path, runtime: RuntimeSettings
) -> bool:
    if not path.exists():
        return False
    comparison = None
    with contextlib.suppress(InputError):  # the old model is damaged, or is sharded differently
        comparison = compare_lost_rows(load_model(shard_path), result.model, runtime)
    if comparison is None:
        logger.info("Under torchrun, the new model's accuracy is not compared with the old one's.")
    return comparison is not None and is_rejected(comparison)
