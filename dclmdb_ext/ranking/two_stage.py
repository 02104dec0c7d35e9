"""Candidate generation followed by a learned ranker."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, encode_pair_keys, is_in_sorted
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.base_scorer import NO_POSITIVES_PENALTY, BaseScorer
from dclmdb_ext.model.components import (
    Feature,
    FeatureSet,
    Retriever,
    iterate_components,
    replace_fields,
)
from dclmdb_ext.model.lazy_bias import Bias, find_item_filter
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.model.subset_index import SubsetIndex
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult
from dclmdb_ext.ranking.ranker import Ranker
from dclmdb_ext.retrieval.sources import EmbeddingRetriever, build_boost_retrievers

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

_MAX_CANDIDATES_PER_CHUNK = 1 << 17
_MAX_FINE_TUNING_USERS, _FINE_TUNING_POOL_SIZE = 1500, 16_384


class CandidateChunk(NamedTuple):
    """The candidate items and their features for a contiguous slice of a query batch."""

    rows: slice  # the chunk's rows in the query batch
    items: np.ndarray  # [queries, n] int32, ascending and then padded with -1
    features: np.ndarray  # [queries, n, features] float32


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TwoStageScorer(BaseScorer):
    """score = ranker(features) + prior - the dial's term. The candidates do not depend on the dial.

    Attributes:
        base: The base method's scorer, whose vectors also define item similarity.
        statistics: The items' counts and trends.
        retrievers: The retrievers, in order. Each adds its top items that are not yet candidates.
        feature_sets: The ranker's inputs, in order.
        ranker: Scores each candidate.
        trend_index: The index of the trend that ranks items for a user with no history.
        popularity_correction: The weight of log popularity that is present in the log but absent
            from the ranker's training data, as on an intervened split.
        is_debiased: Whether the ranker was trained on randomised impressions instead of the organic
            log.
    """

    base: Scorer
    statistics: ItemStatistics
    retrievers: tuple[Retriever, ...]
    feature_sets: tuple[FeatureSet, ...]
    ranker: Ranker
    trend_index: int = 0
    popularity_correction: float = 0.0
    is_debiased: bool = False

    @property
    def popularity(self) -> np.ndarray:
        return self.base.popularity

    @functools.cached_property
    def prior(self) -> np.ndarray:
        penalties = np.float32(NO_POSITIVES_PENALTY) * (self.popularity == 0)
        return np.float32(self.popularity_correction) * self.statistics.log_popularity + penalties

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        return collect_features(self.feature_sets)

    def compute_cold_user_scores(self) -> np.ndarray:
        return self.statistics.compute_trend_scores(self.trend_index)

    @property
    def context_names(self) -> tuple[str, ...]:
        return tuple(name for x in self.feature_sets for name in x.context_names)

    def compute_cold_user_terms(self, context: Mapping[str, str]) -> dict[str, np.ndarray]:
        terms = (x.compute_cold_user_terms(context) for x in self.feature_sets)
        return {name: term for named_terms in terms for name, term in named_terms.items()}

    def get_embedding_scorer(self) -> Scorer:
        """Exports the embedding retriever's vectors and item bias."""
        return self._embedding_scorer

    @functools.cached_property
    def _embedding_scorer(self) -> Scorer:
        priors = (x.priors[0] for x in self.retrievers if isinstance(x, EmbeddingRetriever))
        return replace_fields(self.base, prior=next(priors, self.base.prior))

    def generate_candidates(self, queries: QueryBatch, k: int = 1) -> Iterator[CandidateChunk]:
        """Yield the candidates for lists of length k, with their features, a chunk at a time."""
        retrievers = self.retrievers
        if queries.item_boosts is not None:
            retrievers += build_boost_retrievers(self._embedding_scorer, queries.item_boosts)
        counts = [retriever.get_candidate_count(k) for retriever in retrievers]
        depths = [x.count_proposals(k, sum(counts[:i])) for i, x in enumerate(retrievers)]
        precomputed = {
            index: retriever.retrieve_candidates(queries, depths[index])
            for index, retriever in enumerate(retrievers)
            if retriever.prefers_large_batches
        }
        backend = queries.backend
        for rows, chunk in queries.iterate_chunks(_MAX_CANDIDATES_PER_CHUNK // sum(counts) + 1):
            proposals = [
                precomputed[i][rows]
                if i in precomputed
                else x.retrieve_candidates(chunk, depths[i])
                for i, x in enumerate(retrievers)
            ]
            items = get_kernels(backend).merge_candidates(
                [np.ascontiguousarray(source, np.int64) for source in proposals],
                *(counts, chunk.history.excluded_items, chunk.item_filter),
                *(self.item_count, backend.threads),
            )
            yield CandidateChunk(rows, items, self.compute_features(chunk, items))

    def compute_features(self, queries: QueryBatch, items: np.ndarray) -> np.ndarray:
        """Return [queries, n, features] values for any [queries, n] items."""
        items, backend = np.ascontiguousarray(items, np.int32), queries.backend
        blocks = [
            np.ascontiguousarray(feature_set.compute_features(queries, items), np.float32)
            for feature_set in self.feature_sets
        ]
        features = get_kernels(backend).concatenate_features(blocks, items, backend.threads)
        if features.shape[-1] != len(self.features):
            declared = [len(feature_set.features) for feature_set in self.feature_sets]
            computed = [block.shape[-1] for block in blocks]
            raise ValueError(f"the feature sets declare {declared} columns, but compute {computed}")
        return features

    def rank_items(self, queries: QueryBatch, k: int, biases: Bias) -> TopKResult:
        if (item_filter := find_item_filter(biases)) is not None:
            queries = dataclasses.replace(queries, item_filter=item_filter)
        backend, results = queries.backend, []
        for _, candidates, features in self.generate_candidates(queries, k):
            scores = self.ranker.predict_scores(features, backend) + biases.take(candidates, -1)
            scores = np.where(candidates < 0, np.float32(-np.inf), scores)
            row_count, width = len(biases) * len(candidates), candidates.shape[1]
            best_scores, columns = backend.select_top(
                scores.reshape(row_count, width),
                k,
                np.zeros((1, width), np.float32),
                InteractionMatrix.create_empty(row_count),
            )
            columns = columns.reshape(len(biases), len(candidates), k)
            items = candidates[np.arange(len(candidates))[:, None], columns]
            results.append(
                TopKResult(
                    best_scores.reshape(columns.shape), np.where(columns < 0, columns, items)
                )
            )
        return TopKResult.concatenate(results)

    def score_items(self, queries: QueryBatch, items: np.ndarray, bias: Bias) -> np.ndarray:
        features = self.compute_features(queries, items)
        return self.ranker.predict_scores(features, queries.backend) + bias[items]

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the baseline score, and the contribution of each feature group."""
        baseline, by_feature = self.ranker.compute_contributions(
            self.compute_features(queries, items)
        )
        contributions = {"typical": np.full(items.shape, baseline)}
        for index, feature in enumerate(self.features):
            contributions[feature.group] = (
                contributions.get(feature.group, 0) + by_feature[..., index]
            )
        return contributions | {
            "popularity": contributions.get("popularity", 0) + self.prior[items]
        }

    def apply_update(self, delta: "InteractionDelta") -> Self:
        return dataclasses.replace(
            super().apply_update(delta), ranker=self._fine_tune_ranker(delta)
        )

    def _fine_tune_ranker(self, delta: "InteractionDelta") -> Ranker:
        """Fine-tune on known users' positives after the reference time (unseen in training)."""
        if (reference_time := self.statistics.reference_time) is None or self.is_debiased:
            return self.ranker
        if not len(delta.changed_users):
            return self.ranker
        history, dataset = delta.previous_history, delta.dataset
        users = delta.changed_users[history.positives.count_per_user()[delta.changed_users] > 0]
        users = users[:: len(users) // _MAX_FINE_TUNING_USERS + 1]
        targets = dataset.history.positives.take_users(users)
        is_new = dataset.preprocessing.repeats | ~history.positives.take_users(users).contains(
            targets
        )
        targets = targets.select((targets.times > reference_time) & is_new)
        rows = np.flatnonzero(targets.count_per_user())
        if not len(rows):
            return self.ranker
        backend = self._limit_vector_search(delta.backend)
        queries = QueryBatch.from_users(backend, users[rows], history)
        chunks = list(self.generate_candidates(queries))
        candidates = np.concatenate([chunk.items for chunk in chunks])
        labels = compute_labels(candidates, targets.take_users(rows))
        if not (has_label := labels.any(1)).any():
            return self.ranker
        features = np.concatenate([chunk.features for chunk in chunks])[has_label]
        scores = self.ranker.predict_scores(features, delta.backend)
        scores[candidates[has_label] < 0] = -np.inf
        return self.ranker.fine_tune(features, scores, labels[has_label])

    def _limit_vector_search(self, backend: SearchBackend) -> SearchBackend:
        """Return a backend whose vector searches scan only a large catalogue's popular items.

        Fine-tuning then has fewer rare candidates, and a cost independent of the catalogue size.
        """
        if self.item_count <= 2 * _FINE_TUNING_POOL_SIZE:
            return backend
        trends, limited = self.statistics.compute_mean_trend(), SearchBackend(backend.runtime)
        items = np.sort(np.argpartition(-trends, _FINE_TUNING_POOL_SIZE)[:_FINE_TUNING_POOL_SIZE])
        for scorer in iterate_components(self):
            if isinstance(scorer, Scorer):
                limited.set_index(scorer.items, SubsetIndex(scorer.items, items, backend))
        return limited

    def validate(self, user_count: int, item_count: int) -> None:
        super().validate(user_count, item_count)
        if (names := tuple(x.name for x in self.features)) != self.ranker.feature_names:
            raise ValueError(
                f"the ranker expects features {self.ranker.feature_names}, got {names}"
            )


def collect_features(feature_sets: tuple[FeatureSet, ...]) -> tuple[Feature, ...]:
    """Return the features of all sets, in the order of the ranker's inputs."""
    return tuple(feature for feature_set in feature_sets for feature in feature_set.features)


def compute_labels(candidates: np.ndarray, targets: InteractionMatrix) -> np.ndarray:
    """Return [queries, n] label weights, which are 0 for candidates that are not in `targets`."""
    keys = encode_pair_keys(np.arange(len(candidates))[:, None], candidates)
    # The square root is a compromise between weighting positives equally and users equally, the two
    # ways in which metrics are averaged.
    weights = 1 / np.sqrt(targets.count_per_user()[:, None])
    return (is_in_sorted(keys, targets.get_pair_keys()) * weights).astype(np.float32)
