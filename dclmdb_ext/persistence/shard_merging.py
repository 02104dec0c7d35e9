"""Merges the shards of a run into one model, and splits such a model into its shards."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.ids import convert_to_text
from dclmdb_ext.data.sharding import concatenate_rows, find_shards
from dclmdb_ext.features.last_items import LastItems
from dclmdb_ext.features.repeats import RepeatFeatures
from dclmdb_ext.inference.model import Model, UpdateState
from dclmdb_ext.inference.sharding import Sharding
from dclmdb_ext.model.components import Component, get_fields, replace_fields
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.retrieval.repeats import RepeatScorer
from dclmdb_ext.retrieval.sequence import SequenceScorer
from dclmdb_ext.runtime.errors import InputError

# The fields with a row for each user, in the components that a sharded run can produce.
_USER_FIELDS = {
    Scorer: ("users",),
    LastItems: ("items",),
    RepeatFeatures: ("earlier_occurrences",),
    RepeatScorer: ("earlier_occurrences",),
}


def _get_user_fields(component: Component) -> tuple[str, ...]:
    if isinstance(component, SequenceScorer):
        return component.user_fields
    return next((x for kind, x in _USER_FIELDS.items() if isinstance(component, kind)), ())


def replace_user_fields[C: Component](
    roots: Sequence[C], compute_fields: Callable[[Sequence[Any], tuple[str, ...]], dict[str, Any]]
) -> C:
    """Returns a copy of `roots[0]` whose per-user fields come from `compute_fields`.

    The item-side state is that of `roots[0]`.

    Args:
        roots: Components with the same structure.
        compute_fields: Maps corresponding components, and the names of their per-user fields, to
            the new values of those fields.
    """
    results: dict[int, Any] = {}  # memoised to preserve shared references

    def visit_values(values: Sequence[Any]) -> Any:
        if type(first := values[0]) is tuple:
            return tuple(map(visit_values, zip(*values, strict=True)))
        if not isinstance(first, Component):
            return first
        if id(first) not in results:
            fields = {x: visit_values([getattr(y, x) for y in values]) for x in get_fields(first)}
            if names := _get_user_fields(first):
                fields |= compute_fields(values, names)
            results[id(first)] = replace_fields(first, **fields)
        return results[id(first)]

    return visit_values(roots)


def compute_generation(model: Model) -> str:
    """Returns a digest of `model`'s item-side arrays, which all shards of a run must share.

    A fit, or an update of all shards, changes the digest.
    """
    digest = hashlib.sha256(np.ascontiguousarray(model.scorer.popularity).data)
    if embeddings := model.scorer.get_embedding_scorer():
        digest.update(np.ascontiguousarray(embeddings.items).data)
    return digest.hexdigest()[:16]


def merge_shards(shards: Sequence[Model], origin: str) -> Model:
    """Returns one model with the users of all `shards`, in shard order.

    Raises:
        InputError: If the shards differ in anything but their users. The message refers to the
            sharded model as `origin`.
    """
    shardings = _check_shards(shards, origin)

    def concatenate_fields(components: Sequence[Any], names: tuple[str, ...]) -> dict[str, Any]:
        join = (
            np.concatenate
            if isinstance(getattr(components[0], names[0]), np.ndarray)
            else concatenate_rows
        )
        return {name: join([getattr(x, name) for x in components]) for name in names}

    positives = concatenate_rows([x.history.positives for x in shards])
    excluded_items = positives.drop_values()
    if any(x.history.excluded_items.items is not x.history.positives.items for x in shards):
        excluded_items = concatenate_rows([x.history.excluded_items for x in shards])
    user_ids, offsets = [x.user_ids for x in shards], tuple(x.event_offsets for x in shards)
    if any(ids.dtype == object for ids in user_ids):
        user_ids = list(map(convert_to_text, user_ids))
    return dataclasses.replace(
        shards[0],
        scorer=replace_user_fields([x.scorer for x in shards], concatenate_fields),
        history=UserHistory(positives, excluded_items),
        event_log=concatenate_rows([x.event_log for x in shards if x.event_log]),
        user_ids=np.concatenate(user_ids),
        # `tested_scorer` has different users from its shard, so it cannot be merged; shards are
        # evaluated before merging.
        provenance=dataclasses.replace(
            shards[0].provenance, has_test=False, tested_scorer=None, tested_shape=None
        ),
        update_state=_merge_update_states(shards),
        event_offsets={key: min(x.get(key, 0) for x in offsets) for key in offsets[0]},
        sharding=dataclasses.replace(
            shardings[0],
            index=None,
            event_offsets=offsets,
            has_stale_statistics=any(x.has_stale_statistics for x in shardings),
        ),
    )


def _check_shards(shards: Sequence[Model], origin: str) -> list[Sharding]:
    def list_properties(model: Model) -> dict[str, object]:
        preprocessing, retired_ids = model.preprocessing, model.retired_item_ids
        return {
            "item tables": model.sharding and model.sharding.generation,
            "standing rules": (model.rules, None if retired_ids is None else retired_ids.tolist()),
            "catalogues": model.catalogue_ids.tolist(),
            "event types": preprocessing and preprocessing.events,
        }

    expected, shardings = list_properties(shards[0]), []
    for index, shard in enumerate(shards):
        if not shard.sharding or (shard.sharding.index, shard.sharding.count) != (
            index,
            len(shards),
        ):
            raise InputError(
                f"the file of shard {index} of {origin} has mismatched sharding metadata: "
                f"it is not shard {index} of {len(shards)}"
            )
        shardings.append(shard.sharding)
        for name, value in list_properties(shard).items():
            if value != expected[name]:
                raise InputError(
                    f"shards 0 and {index} of {origin} have different {name}; apply the same "
                    "update to every shard, roll back, or fit again"
                )
    return shardings


def _merge_update_states(shards: Sequence[Model]) -> UpdateState | None:
    """Merges the shards' update states.

    A batch or a deletion counts as applied only if every shard has applied it.
    """
    if not any(shard.update_state for shard in shards):
        return None
    states = [
        x.update_state or UpdateState(fitted_row_count=len(x.history.positives.items))
        for x in shards
    ]
    hashes = set.intersection(*(set(x.deleted_user_hashes.tolist()) for x in states))
    return dataclasses.replace(
        states[0],
        fitted_row_count=sum(x.fitted_row_count for x in states),
        added_row_count=sum(x.added_row_count for x in states),
        update_count=max(x.update_count for x in states),
        batch_digests=tuple(sorted(set.intersection(*(set(x.batch_digests) for x in states)))),
        deleted_user_hashes=np.array(sorted(hashes), np.int64),
    )


def extract_shard(model: Model, index: int) -> Model:
    """Returns one shard of a merged model. It includes the users that updates have added."""
    sharding = model.sharding
    assert sharding and model.event_log
    users = np.flatnonzero(find_shards(model.user_ids.tolist(), sharding.count) == index)

    def take_fields(components: Sequence[Any], names: tuple[str, ...]) -> dict[str, Any]:
        fields = {name: getattr(components[0], name) for name in names}
        return {
            k: x[users] if isinstance(x, np.ndarray) else x.take_users(users)
            for k, x in fields.items()
        }

    history, state = model.history.take_users(users), model.update_state
    if model.history.excluded_items.items is model.history.positives.items:
        history = history._replace(excluded_items=history.positives.drop_values())
    own_offsets = sharding.event_offsets[index]
    return dataclasses.replace(
        model,
        scorer=replace_user_fields([model.scorer], take_fields),
        history=history,
        event_log=model.event_log.take_users(users),
        user_ids=model.user_ids[users],
        update_state=state
        and dataclasses.replace(
            state,
            fitted_row_count=(state.fitted_row_count + index) // sharding.count,
            added_row_count=(state.added_row_count + index) // sharding.count,
        ),
        event_offsets=own_offsets
        | {k: max(x, own_offsets.get(k, 0)) for k, x in model.event_offsets.items()},
        sharding=dataclasses.replace(
            sharding, index=index, generation=compute_generation(model), event_offsets=()
        ),
    )
