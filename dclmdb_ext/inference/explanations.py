"""Explains a score by its additive parts, and by leave-one-out over the user's history."""

from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.inference.engine import InferenceEngine, UserQuery
from dclmdb_ext.model.queries import QueryBatch

_SIMILAR_ITEM_COUNT, _LATEST_ITEM_COUNT = 32, 8  # the history items that are ablated


class Explanation(NamedTuple):
    score: float
    parts: dict[str, float]  # named terms that sum to `score`
    items: dict[Any, float]  # history items, with the drop in `score` if each is removed


def explain_score(
    engine: InferenceEngine, query: UserQuery, item: Any, dial: float | None
) -> Explanation:
    """Explain the score of one item id. Raises UnknownIdError for an unknown item."""
    (index,), scorer = engine.item_index.find_indices([item]), engine.scorer
    bias, items = engine.reranker.compute_bias(dial)[0], np.array([[index]])
    penalty = {} if query.penalties is None else {"dislikes": -float(query.penalties[0, index])}
    boosts = engine.reranker.rule_offsets.boosts
    boost = {"boost": float(boosts[index])} if boosts is not None and boosts[index] else {}
    if (batch := query.batch) is None:
        terms = engine.compute_fallback_terms(query)
        parts = {name: float(term[index]) for name, term in terms.items()} | penalty | boost
        return Explanation(sum(parts.values()), parts, {})
    score = float(scorer.score_items(batch, items, bias)[0, 0])
    parts = {name: float(x[0, 0]) for name, x in scorer.compute_contributions(batch, items).items()}
    parts["dial"] = float(engine.reranker.compute_dial_bias(dial)[0, index] - scorer.prior[index])

    history_items = batch.positives.items
    by_similarity = np.argsort(-scorer.estimate_similarity(index, history_items), kind="stable")
    ablated, others = np.split(by_similarity, [_SIMILAR_ITEM_COUNT])
    ablated = np.append(ablated, others[np.isin(history_items[others], _find_latest_items(batch))])
    # Scores do not depend on the excluded items, which can be too many to copy.
    no_items = InteractionMatrix.create_empty(1)
    batch = batch.replace_exclusions(no_items)
    if stored := batch.stored_history:
        batch.stored_history = stored._replace(excluded_items=no_items)
    copies = batch.take(np.zeros_like(ablated))
    remaining = copies.positives.select((np.arange(len(history_items)) != ablated[:, None]).ravel())
    copies = copies.replace_history(copies.history._replace(positives=remaining))
    losses = score - scorer.score_items(copies, items.repeat(len(ablated), 0), bias)[:, 0]
    order = [row for row in np.argsort(-losses, kind="stable") if losses[row] > 1e-5]
    ids = engine.item_ids[history_items[ablated[order]]].tolist()
    return Explanation(
        score + sum(penalty.values()),
        parts | penalty | boost,
        dict(zip(ids, losses[order].tolist(), strict=True)),
    )


def _find_latest_items(batch: QueryBatch) -> np.ndarray:
    """Return the most recent items of one query, which affect a sequence model the most."""
    items = [batch.request_events.items] if batch.request_events else []
    if (events := batch.collect_stored_events()) is not None:
        items.insert(0, events.items)
    return np.concatenate([np.zeros(0, np.int32), *items])[-_LATEST_ITEM_COUNT:]
