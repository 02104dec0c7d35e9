"""Recommends complementary items, which are frequently bought together with a basket."""

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.features.segments import compute_lift_weight
from dclmdb_ext.inference.engine import InferenceEngine, Recommendations, UserQuery, find_exclusions
from dclmdb_ext.inference.options import RequestOptions
from dclmdb_ext.inference.rankings import NO_ITEMS, FixedRanking

_SUBSTITUTE_COUNT = 3  # the number of warm items that replace a cold-start item of the basket


def recommend_complements(
    engine: InferenceEngine, basket: UserQuery, user: UserQuery, k: int, options: RequestOptions
) -> Recommendations:
    """Return the top-k complements of one basket, excluding the basket's own items.

    Args:
        engine: The model's engine.
        basket: The query built from only the basket's events.
        user: The query built from only the user id. It supplies past purchases and exclusions.
        k: The length of the list.
        options: Parsed options. The model's default dial is ignored; the `dial` option applies.

    Raises:
        InputError: If the model's log has no baskets, or an option is invalid for the catalogue.
    """
    index, k, reranker = engine.complement_index, engine.check_list_length(k), engine.reranker
    resolved = reranker.resolve_options(options)
    items = NO_ITEMS if basket.batch is None else basket.batch.positives.items
    if (cold_start := engine.model.cold_start) and not index.has_baskets[items].all():
        is_unsold = np.isin(cold_start.items, items[~index.has_baskets[items]])
        items = np.union1d(items, cold_start.content.neighbours[is_unsold, :_SUBSTITUTE_COUNT])
    user_index, owned_items = -1, NO_ITEMS
    excluded = user.excluded_items or InteractionMatrix.create_empty(1)
    if (batch := user.batch) is not None:
        user_index = -1 if (users := batch.user_indices) is None else int(users[0])
        excluded, owned_items = batch.history.excluded_items, batch.collect_all_positives().items
        if resolved.max_repeats is not None:
            excluded = find_exclusions(batch, resolved.max_repeats)
    scores = index.compute_scores(items, user_index)[None]
    scores[0, basket.named_items] = -np.inf
    for penalties in (basket.penalties, user.penalties):
        scores -= 0 if penalties is None else penalties
    if context := engine.add_context(UserQuery(None), options.get("context")).context:
        # As in the ranker, the weight of a segment's lift decays with the basket size.
        scores += compute_lift_weight(len(items)) * sum(
            engine.scorer.compute_cold_user_terms(context).values()
        )
    if resolved.dial:
        scores -= np.float32(resolved.dial) * np.log1p(engine.scorer.popularity)
    ranking = FixedRanking(engine.backend, scores, excluded, basket.named_items, owned_items)
    bias = resolved.offsets.add_to(np.zeros_like(scores))
    return Recommendations(None, *reranker.select_page(ranking, bias, k, resolved), resolved.offset)
