"""Removes users from a fitted model."""

import dataclasses

import numpy as np

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.deleted_users import DeletedUsers
from dclmdb_ext.data.history import build_history
from dclmdb_ext.data.ids import Ids, to_id_list
from dclmdb_ext.inference.model import Model
from dclmdb_ext.model.components import UserRemoval
from dclmdb_ext.persistence.model_file import get_deleted_users
from dclmdb_ext.pipeline.attributes import erase_attributes
from dclmdb_ext.pipeline.cold_start import attach_catalogue
from dclmdb_ext.pipeline.updates import (
    UpdateResult,
    apply_dataset,
    drop_test_split,
    get_update_state,
)
from dclmdb_ext.runtime.errors import InputError


def delete_users(model: Model, users: Ids, runtime: RuntimeSettings) -> UpdateResult:
    """Removes users from a model, and records their hashes so that updates drop their rows.

    Args:
        model: The fitted model.
        users: The ids to delete. Unknown ids are recorded too.
        runtime: Used to recompute the model's statistics.

    Returns:
        The new model, with a note of how many users were removed.

    Raises:
        InputError: If no user or no positive interaction would remain.
    """
    if not (requested_ids := set(map(str, to_id_list(users)))):
        return UpdateResult(model, ())
    known_ids = set(map(str, model.user_ids.tolist()))
    # An id may be padded with spaces in one export and not in the next.
    stripped_ids = {
        user_id.strip() for user_id in requested_ids if not {user_id, user_id.strip()} <= known_ids
    }
    deleted_users = get_deleted_users(model).add_users(requested_ids | stripped_ids, known_ids)
    result = apply_deleted_users(model, deleted_users, runtime)
    removed_count = len(model.user_ids) - len(result.user_ids)
    note = f"Forgot {removed_count:,} users."
    if (unknown_count := len(requested_ids) - removed_count) > 0:
        note += f" The model did not know {unknown_count:,} of the ids, and will keep them out too."
    return UpdateResult(result, (note,))


def apply_deleted_users(
    model: Model, deleted_users: DeletedUsers, runtime: RuntimeSettings
) -> Model:
    """Removes the users that match `deleted_users`, and stores the hashes in the model.

    A model stores hashes under one salt. Removed users that were listed under another salt are
    rehashed with the model's salt.

    Raises:
        InputError: If no user or no positive interaction would remain.
    """
    applied = get_deleted_users(model)
    if not (pending := deleted_users - applied):
        return model
    state, merged = get_update_state(model), applied | pending
    if len(removed_indices := np.flatnonzero(pending.compute_mask(model.user_ids))):
        if len(merged.hashes_by_salt) > 1:
            removed_ids = map(str, model.user_ids[removed_indices].tolist())
            merged = merged.add_users(removed_ids, set(map(str, model.user_ids.tolist())))
        model = _remove_users(model, removed_indices, pending, runtime)
    else:
        model = erase_attributes(model, pending)
    salt, hashes = next(iter(merged.hashes_by_salt.items()))
    state = dataclasses.replace(
        state, salt=salt, deleted_user_hashes=np.array(sorted(hashes), np.int64)
    )
    return dataclasses.replace(model, update_state=state)


def _remove_users(
    model: Model, removed_indices: np.ndarray, deleted_users: DeletedUsers, runtime: RuntimeSettings
) -> Model:
    """Recomputes item statistics without the users at `removed_indices`, and reindexes the rest."""
    keep_mask = np.ones(model.shape[0], bool)
    keep_mask[removed_indices] = False
    if not len(kept_indices := np.flatnonzero(keep_mask)):
        raise InputError(
            f"`forget` would delete all {len(keep_mask):,} users, leaving no users at all"
        )
    if (dataset := model.to_dataset()) is not None:
        log = dataset.event_log.select(keep_mask.repeat(np.diff(dataset.event_log.indptr)))
        dataset = dataclasses.replace(
            dataset, event_log=log, history=build_history(log, dataset.preprocessing)
        )
        model = apply_dataset(model, dataset, removed_indices, runtime)
    history = model.history.take_users(kept_indices)
    if model.history.excluded_items.items is model.history.positives.items:
        history = history._replace(excluded_items=history.positives.drop_values())
    model = dataclasses.replace(
        drop_test_split(model),
        history=history,
        event_log=model.event_log and model.event_log.take_users(kept_indices),
        user_ids=model.user_ids[kept_indices],
        parameters={},  # custom parameters may have per-user rows, and inference never reads them
    )
    model = erase_attributes(model, deleted_users)
    scorer = UserRemoval(kept_indices, model.to_dataset()).apply(model.scorer)
    return attach_catalogue(
        dataclasses.replace(model, scorer=scorer), model.catalogue, runtime, keep_weights=True
    )
