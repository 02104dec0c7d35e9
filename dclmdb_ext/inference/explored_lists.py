"""Samples a request's list within its filters, rules, pins and quotas."""

import collections
import functools
from typing import NamedTuple

import numpy as np

from dclmdb_ext.inference.engine import InferenceEngine, UserQuery
from dclmdb_ext.inference.exploration import (
    RUNNER_UP_COUNT,
    ItemDistribution,
    SampledList,
    sample_list,
)
from dclmdb_ext.inference.options import RequestOptions
from dclmdb_ext.inference.reranker import ResolvedOptions


class ExploredList(NamedTuple):
    sample: SampledList
    scores: np.ndarray


class ListExplorer:
    """Builds explored lists from one engine's rankings."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine

    @functools.cached_property
    def _default_distribution(self) -> ItemDistribution:
        return self._build_distribution(self._engine.reranker.rule_offsets.is_allowed)

    def _build_distribution(self, is_allowed: np.ndarray | None) -> ItemDistribution:
        popularity = self._engine.scorer.popularity
        return ItemDistribution(
            popularity, np.ones(len(popularity), bool) if is_allowed is None else is_allowed
        )

    def build_list(
        self,
        query: UserQuery,
        k: int,
        options: RequestOptions,
        rate: float,
        rng: np.random.Generator,
    ) -> ExploredList:
        """Returns a list in which each position explores with probability `rate`.

        A request with an `offset` is not sampled, so that pagination has no duplicates or gaps.
        """
        engine = self._engine
        if not rate or "offset" in options:
            items, scores = engine.recommend_for_query(query, k, options).strip_padding()
            sample = SampledList(items, np.ones(len(items)), np.zeros(len(items), bool))
            return ExploredList(sample, scores)
        ranking = engine.recommend_for_query(query, k + RUNNER_UP_COUNT, options)
        (items, scores), resolved = (
            ranking.strip_padding(),
            engine.reranker.resolve_options(options),
        )
        is_allowed = _exclude_full_groups(resolved, items[:k], len(engine.item_ids))
        is_default = is_allowed is engine.reranker.rule_offsets.is_allowed
        sample = sample_list(
            items,
            k,
            rate,
            self._default_distribution if is_default else self._build_distribution(is_allowed),
            _find_history_items(query),
            rng,
            int(np.isin(items[:k], resolved.pins).sum()) if len(resolved.pins) else 0,
            1 if resolved.quotas else None,  # two sampled items could exceed a quota together
        )
        scores = scores[:k].copy()
        if len(explored_items := sample.items[sample.is_explored]):
            query = engine.add_context(query, options.get("context"))
            scores[sample.is_explored] = score_query_items(engine, query, explored_items, resolved)
        return ExploredList(sample, scores)


def score_query_items(
    engine: InferenceEngine, query: UserQuery, items: np.ndarray, options: ResolvedOptions
) -> np.ndarray:
    """Returns the scores that the item indices in `items` would have in the list for `query`."""
    offsets = 0 if query.penalties is None else -query.penalties[0, items]
    if options.offsets.boosts is not None:
        offsets = offsets + options.offsets.boosts[items]
    if query.batch is None:
        return sum((x[items] for x in engine.compute_fallback_terms(query).values()), offsets)
    bias = engine.reranker.compute_dial_bias(options.dial)[0]
    return engine.scorer.score_items(query.batch, items[None], bias)[0] + offsets


def _find_history_items(query: UserQuery) -> np.ndarray:
    """Return the user's history items. Exploration skips them so that `max_repeats` holds."""
    matrices = [query.excluded_items]
    if (batch := query.batch) is not None:
        matrices = [batch.collect_all_positives(), batch.history.excluded_items]
    return np.concatenate([query.named_items, *(x.compact().items for x in matrices if x)])


def _exclude_full_groups(
    options: ResolvedOptions, items: np.ndarray, item_count: int
) -> np.ndarray | None:
    """Returns the allowed-item mask, excluding groups in which `items` already fill the quota."""
    if not options.quotas:
        return options.offsets.is_allowed
    is_allowed = np.ones(item_count, bool)
    for column, max_count in options.quotas:
        counts = collections.Counter(
            tag for item in items.tolist() for tag in column.get_groups(item)
        )
        is_allowed[column.match_groups(x for x in counts if counts[x] >= max_count)] = False
    return (
        is_allowed
        if options.offsets.is_allowed is None
        else is_allowed & options.offsets.is_allowed
    )
