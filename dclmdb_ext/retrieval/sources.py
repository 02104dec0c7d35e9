"""The retrievers of `blend`."""

import dataclasses
import functools

import numpy as np

from dclmdb_ext.data.interactions import encode_pair_keys
from dclmdb_ext.features.history_weights import get_history_weights
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.neighbours import ItemNeighbours
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.base_scorer import NO_POSITIVES_PENALTY
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE, Retriever
from dclmdb_ext.model.lazy_bias import Bias, LazyBias, filter_bias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.scorer import Scorer

MIN_SEARCH_DEPTH = 70
_RARE_WEIGHT_REDUCTION = 0.6
# The largest boost, in log odds, that needs no `BoostRetriever` if it applies to many items.
_MAX_SMALL_BOOST = 1.5
_SORT_COST = 16  # the time to sort an item, relative to the time to skip one


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddingRetriever(Retriever):
    """Runs two vector searches: one with `popularity_weight` and one with a much lower weight.

    The second search finds the rare items that a high dial promotes, so the candidates can be the
    same at every dial.
    """

    prefers_large_batches = True

    scorer: Scorer
    statistics: ItemStatistics
    popularity_weight: float

    @functools.cached_property
    def priors(self) -> np.ndarray:
        """[2, items]: the popularity term of each search."""
        weights = [self.popularity_weight, self.popularity_weight - _RARE_WEIGHT_REDUCTION]
        penalties = np.float32(NO_POSITIVES_PENALTY) * (self.scorer.popularity == 0)
        return np.float32(weights)[:, None] * self.statistics.compute_mean_trend() + penalties

    def get_candidate_count(self, list_length: int) -> int:
        depth = MIN_SEARCH_DEPTH if list_length <= FIRST_BLOCK_SIZE else list_length
        return 2 * min(depth, self.scorer.item_count)

    def count_proposals(self, list_length: int, earlier_count: int) -> int:
        return self.get_candidate_count(list_length)

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        biases = _adjust_priors(self.priors, queries)
        return np.concatenate(self.scorer.rank_items(queries, k // 2, biases).items, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class BoostRetriever(Retriever):
    """Retrieves the top items among a request's boosted items. It is created per request."""

    scorer: Scorer
    is_favoured: np.ndarray  # [items] bool
    favoured_count: int

    def get_candidate_count(self, list_length: int) -> int:
        return min(max(list_length, FIRST_BLOCK_SIZE), self.favoured_count)

    def count_proposals(self, list_length: int, earlier_count: int) -> int:
        return self.get_candidate_count(list_length)

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        if k == self.favoured_count:
            return np.flatnonzero(self.is_favoured)[None]
        bias = filter_bias(_adjust_priors(self.scorer.prior[None], queries), self.is_favoured)
        return self.scorer.rank_items(queries, k, bias).items[0]


def build_boost_retrievers(scorer: Scorer, item_boosts: Bias) -> tuple[Retriever, ...]:
    """Return a `BoostRetriever`, unless the boost is small and applies to many items."""
    boosts = item_boosts[: scorer.item_count]
    if isinstance(boosts, LazyBias):
        masks = boosts.list_favoured_masks() or [np.zeros(scorer.item_count, bool)]
        is_favoured = functools.reduce(np.logical_or, masks)
        spread = sum(abs(term.weight) for term in boosts.terms)
    else:
        is_favoured, spread = boosts > (lowest := boosts.min()), boosts.max() - lowest
    count = np.count_nonzero(is_favoured)
    if count in (0, len(is_favoured)) or (count > FIRST_BLOCK_SIZE and spread <= _MAX_SMALL_BOOST):
        return ()
    return (BoostRetriever(scorer, is_favoured, count),)


def _adjust_priors(priors: np.ndarray, queries: QueryBatch) -> Bias:
    biases = queries.backend.wrap_bias(priors)
    if queries.item_boosts is not None:
        biases = biases + queries.item_boosts[: priors.shape[1]]
    return filter_bias(biases, queries.item_filter)


def _retrieve_by_history(
    queries: QueryBatch, statistics: ItemStatistics, neighbours: ItemNeighbours | None, k: int
) -> np.ndarray:
    return get_kernels(queries.backend).retrieve_by_history(
        queries.positives,
        get_history_weights(queries, statistics).recent,
        neighbours and (neighbours.targets, neighbours.weights),
        queries.history.excluded_items,
        queries.item_filter,
        len(statistics.table),
        k,
        queries.backend.threads,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class NeighbourRetriever(Retriever):
    """Retrieves the item-kNN neighbours of the history, weighting recent items more."""

    neighbours: ItemNeighbours
    statistics: ItemStatistics

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        return _retrieve_by_history(queries, self.statistics, self.neighbours, k)


@dataclasses.dataclass(frozen=True, eq=False)
class RepeatRetriever(Retriever):
    """Retrieves the user's history items, by weight and recency."""

    candidate_count = 60

    statistics: ItemStatistics

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        return _retrieve_by_history(queries, self.statistics, None, k)


@dataclasses.dataclass(frozen=True, eq=False)
class TrendRetriever(Retriever):
    """Retrieves the items with the highest time-decayed counts."""

    candidate_count = 40

    statistics: ItemStatistics
    trend_index: int  # a column index of `statistics.trends`

    @functools.cached_property
    def _ranking(self) -> np.ndarray:
        scores = self.statistics.compute_trend_scores(self.trend_index)
        # A stable descending argsort, several times faster: the keys are each score's bits, made
        # monotonic, followed by its index.
        bits = (0 - scores).view(np.int32)
        keys = encode_pair_keys(bits ^ (bits >> 31 & 0x7FFFFFFF), np.arange(len(bits)))
        keys.sort()
        return keys[None] & 0xFFFFFFFF

    @functools.cached_property
    def _ranks(self) -> np.ndarray:
        ranks = np.empty(self._ranking.size, np.int32)
        ranks[self._ranking[0]] = np.arange(len(ranks))
        return ranks

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        ranking, mask = self._ranking, queries.item_filter
        # With a selective filter, the caller would scan most of the ranking to find k items.
        if mask is not None and np.count_nonzero(mask) ** 2 < k * len(mask) // _SORT_COST:
            return ranking[:, np.sort(self._ranks[mask])]
        return ranking
