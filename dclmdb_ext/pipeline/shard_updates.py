"""Updates one shard of a run. A shard has only its users' rows, so item-side state is frozen."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dclmdb_ext.data.ids import append_ids
from dclmdb_ext.data.log import Log
from dclmdb_ext.data.sharding import find_shards, select_shard
from dclmdb_ext.inference.model import Model
from dclmdb_ext.inference.sharding import Sharding
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.delta import InteractionDelta, pad_rows
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.persistence.shard_merging import replace_user_fields
from dclmdb_ext.persistence.store.records import StoredEvent
from dclmdb_ext.retrieval.sequence import SequenceScorer

_NEW_ITEMS = "of new items, which only an update of all shards or a fit can add"


def select_shard_rows(log: Log, model: Model) -> Log:
    """Returns the rows that `model` can add. The other rows are counted in `skipped`."""
    if not model.sharding or model.sharding.index is None:
        return log
    log = select_shard(log, model.sharding.index, model.sharding.count)
    is_known = _mark_known_items(model, log.item_ids)
    has_rows = np.bincount(log.users[is_known[log.items]], minlength=log.shape[0]) > 0
    return log.filter_ids(has_rows, is_known, _NEW_ITEMS)


def select_shard_events(
    events: Sequence[StoredEvent], store_id: str, model: Model
) -> tuple[Sequence[StoredEvent], tuple[str, ...]]:
    """Returns the live events that `model` can add and has not applied, and user-facing notes."""
    if not (sharding := model.sharding):
        return events, ()
    pairs = zip(events, find_shards((x.user_id for x in events), sharding.count), strict=True)
    if sharding.index is None:
        offsets = [x.get(store_id, 0) for x in sharding.event_offsets]
        return [event for event, shard in pairs if event.sequence > offsets[shard]], ()
    own = [event for event, shard in pairs if shard == sharding.index]
    is_known = _mark_known_items(model, np.array([x.item_id for x in own], object))
    known = [event for event, is_kept in zip(own, is_known, strict=True) if is_kept]
    note = f"Left out {len(own) - len(known):,} live events of new items, until the next fit."
    return known, (note,) * (len(known) < len(own))


def _mark_known_items(model: Model, item_ids: np.ndarray) -> np.ndarray:
    return append_ids(model.item_ids, item_ids)[1] < model.shape[1]


def update_scorer(model: Model, delta: InteractionDelta) -> tuple[BaseScorer, Sharding | None]:
    """Returns the scorer and the `sharding` of `model` after `delta`."""
    if not (sharding := model.sharding):
        return delta.apply(model.scorer), None
    if sharding.index is None:
        if sharding.has_stale_statistics:  # the counts do not match the rows, so rebuild them
            delta = dataclasses.replace(delta, previous_log=None)
        return delta.apply(model.scorer), dataclasses.replace(sharding, has_stale_statistics=False)

    def update_fields(components: Sequence[Any], names: tuple[str, ...]) -> dict[str, Any]:
        updated: object
        if isinstance(component := components[0], SequenceScorer):
            updated = component.refresh_users(delta.dataset, delta.changed_users, delta.backend)
        elif isinstance(component, Scorer):
            return {"users": _fold_in_users(component, delta)}
        elif names == ("earlier_occurrences",):
            updated = delta.dataset
        else:
            updated = delta.apply(component)
        return {name: getattr(updated, name) for name in names}

    scorer = replace_user_fields([model.scorer], update_fields)
    return scorer, dataclasses.replace(sharding, has_stale_statistics=True)


def _fold_in_users(scorer: Scorer, delta: InteractionDelta) -> np.ndarray:
    """Returns the user vectors, with changed users folded in as in a request with events."""
    users, changed = pad_rows(scorer.users, delta.dataset.shape[0]), delta.changed_users
    queries = QueryBatch(
        delta.backend,
        delta.dataset.history.take_users(changed),
        changed,
        delta.previous_history.take_users(changed),
    )
    users[changed] = dataclasses.replace(scorer, users=users).encode_users(queries)
    return users
