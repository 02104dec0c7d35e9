"""Merges warm items and cold-start items into one ranking over the whole catalogue."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix, build_indptr, encode_pair_keys
from dclmdb_ext.features.cold_items import MAX_RANKER_GAIN, compute_imputation_inputs
from dclmdb_ext.model.base_scorer import SIMILARITY_TEMPERATURE, BaseScorer, Dial, SimilarityIndex
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, filter_bias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult
from dclmdb_ext.ranking.next_click import SessionAwareScorer
from dclmdb_ext.ranking.two_stage import TwoStageScorer
from dclmdb_ext.retrieval.content import (
    ColdStartItemModel,
    compute_item_directions,
    compute_signals,
)

_SUBSTITUTE_COUNT = 3  # warm items that replace a cold-start item in a history
_MAX_SCORE_COUNT = 1 << 20  # the maximum (query, cold-start item) scores computed at once
_MAX_RESCORED_COUNT = 1 << 16  # the same limit for ranker rescoring, which also allocates features


class ColdStartScorer(BaseScorer):
    """Extends a model's scorer to cold-start items. It is created at load time and not stored.

    The content score retrieves cold-start items and, with an imputer, the trained ranker scores
    them. An item with a few positives gets a weighted mean of that score and its trained score.
    """

    def __init__(
        self, learnt: BaseScorer, cold_start: ColdStartItemModel, catalogue_size: int
    ) -> None:
        self.learnt, self.cold_start = learnt, cold_start
        self.rows = np.full(catalogue_size, -1, np.int32)  # each item's row in `cold_start`, or -1
        self.rows[cold_start.items] = np.arange(len(cold_start.items))
        self.learnt_shares = self.extend_values(
            np.ones(learnt.item_count), cold_start.learnt_shares
        )
        self._is_mixed = cold_start.learnt_shares > 0
        is_warm = self.rows[: learnt.item_count] < 0
        self._learnt_filter = None if is_warm.all() else is_warm

    @functools.cached_property
    def directions(self) -> np.ndarray:
        """The warm items' unit vectors."""
        return compute_item_directions(self.learnt)

    @functools.cached_property
    def prior(self) -> np.ndarray:
        return self.compute_bias(Dial())

    @functools.cached_property
    def popularity(self) -> np.ndarray:
        return np.pad(self.learnt.popularity, (0, len(self.rows) - self.learnt.item_count))

    def extend_values(self, learnt_values: np.ndarray, cold_values: Any) -> np.ndarray:
        """Return a value for each catalogue item, by merging warm-item and cold-item values."""
        values = np.empty(len(self.rows), np.float32)
        values[: len(learnt_values)], values[self.cold_start.items] = learnt_values, cold_values
        return values

    def compute_bias(self, dial: Dial) -> np.ndarray:
        cold_start, bias = self.cold_start, self.learnt.compute_bias(dial)
        cold_bias = cold_start.prior - dial.gamma * np.log(
            cold_start.typical_popularity + dial.offset
        )
        shares, learnt_bias = cold_start.learnt_shares, bias.take(cold_start.items, mode="clip")
        return self.extend_values(bias, (1 - shares) * cold_bias + shares * learnt_bias)

    def compute_cold_user_scores(self) -> np.ndarray:
        """Return the fallback scores, in which items without positives rank last."""
        scores, cold_start = self.learnt.compute_cold_user_scores(), self.cold_start
        expected = cold_start.content.log_popularity - cold_start.dislike_penalties
        last, own = (
            scores.min() - 1 + expected - expected.max(),
            scores.take(cold_start.items, mode="clip"),
        )
        return self.extend_values(scores, np.where(cold_start.learnt_shares > 0, own, last))

    @property
    def context_names(self) -> tuple[str, ...]:
        return self.learnt.context_names

    def compute_cold_user_terms(self, context: Mapping[str, str]) -> dict[str, np.ndarray]:
        terms = self.learnt.compute_cold_user_terms(context)
        return {name: self.extend_values(x, x.min()) for name, x in terms.items()}

    def _to_learnt_queries(self, queries: QueryBatch) -> QueryBatch:
        if queries.users is not None and queries.stored_history is None:
            # A later block of a long list also excludes the cold-start items of earlier blocks.
            indptr, items = (excluded := queries.history.excluded_items).indptr, excluded.items
            if (
                len(indptr) == 2
                and (end := indptr.item(1))
                and items.item(end - 1) < self.learnt.item_count
            ):
                return queries  # a single sorted row, so its last item is the largest index
            excluded = excluded.compact()
            if (is_learnt := excluded.items < self.learnt.item_count).all():
                return queries
            return queries.replace_exclusions(excluded.select(is_learnt))
        return queries.get_cached(ColdStartScorer, lambda: self._substitute_items(queries))

    def _substitute_items(self, queries: QueryBatch) -> QueryBatch:
        """Replace each cold-start item of a history with the warm items of most similar text."""
        positives, excluded = queries.positives, queries.history.excluded_items.compact()
        neighbours = self.cold_start.content.neighbours
        if (is_cold := self.learnt_shares[positives.items] == 0).any():
            substitutes = neighbours[self.rows[positives.items[is_cold]], :_SUBSTITUTE_COUNT]
            sources = np.append(
                np.flatnonzero(~is_cold), np.flatnonzero(is_cold).repeat(substitutes.shape[1])
            )
            items = np.append(positives.items[~is_cold], substitutes)
            keys = encode_pair_keys(positives.get_row_indices()[sources], items)
            keys, first = np.unique(keys, return_index=True)
            values = (
                None if x is None else x[sources[first]]
                for x in (positives.weights, positives.times)
            )
            positives = InteractionMatrix(
                build_indptr(keys >> 32, len(queries)), items[first], *values
            )
        excluded = excluded.select(excluded.items < self.learnt.item_count)
        mapped = queries.replace_history(UserHistory(positives, excluded))
        if events := queries.request_events:
            nearest = neighbours[self.rows[events.items], 0]
            is_learnt = self.learnt_shares[events.items] > 0
            mapped.request_events = events._replace(
                items=np.where(is_learnt, events.items, nearest)
            )
        return mapped

    def to_learnt_biases(self, biases: Bias) -> Bias:
        """Return the main scorer's columns of `biases`, with -inf for its cold-start items."""
        biases = filter_bias(biases[:, : self.learnt.item_count], self._learnt_filter)
        return np.ascontiguousarray(biases) if isinstance(biases, np.ndarray) else biases

    def rank_items(self, queries: QueryBatch, k: int, biases: Bias) -> TopKResult:
        learnt_count, learnt_biases = self.learnt.item_count, self.to_learnt_biases(biases)
        learnt = self.learnt.rank_items(
            self._to_learnt_queries(queries), min(k, learnt_count), learnt_biases
        )
        learnt = learnt if k <= learnt_count else TopKResult.merge([learnt], k)
        results = self._rank_cold_items(queries, k, biases, learnt)
        return TopKResult.merge([learnt, *results], k) if results else learnt

    def _rank_cold_items(
        self, queries: QueryBatch, k: int, biases: Bias, learnt: TopKResult
    ) -> list[TopKResult]:
        """Return unsorted results for the cold-start items that could rank in `learnt`'s top k."""
        cold_start, results = self.cold_start, []
        cold_biases, is_mixed = biases.take(cold_start.items, 1), self._is_mixed
        is_open = cold_biases[0] > -np.inf
        if (is_listed := is_open & ~is_mixed).any():
            if cold_start.imputer is None:
                content_biases = np.where(is_mixed, np.float32(-np.inf), cold_biases)
                results.append(self._rank_by_content(queries, k, content_biases))
            else:
                thresholds = self._compute_thresholds(learnt)
                results += self._rescore_shortlist(queries, k, biases, is_listed, thresholds)
        if (is_listed := is_open & is_mixed).any():
            results += self._rescore_shortlist(queries, k, biases, is_listed, None)
        return results

    def _compute_thresholds(self, learnt: TopKResult) -> np.ndarray:
        """Return the [biases, queries, 1] minimum content scores to rank in `learnt`'s top k."""
        scores, items = (x[..., -1:] for x in learnt)
        return np.where(items < 0, -np.inf, scores - MAX_RANKER_GAIN)

    def _rescore_shortlist(
        self,
        queries: QueryBatch,
        k: int,
        biases: Bias,
        is_listed: np.ndarray,
        thresholds: np.ndarray | None,
    ) -> list[TopKResult]:
        """Shortlist the cold-start items in `is_listed` by content score, and rescore them."""
        cold_start, depth = self.cold_start, min(max(k, FIRST_BLOCK_SIZE), int(is_listed.sum()))
        boosts = 0 if queries.item_boosts is None else queries.item_boosts[cold_start.items]
        priors = cold_start.prior + boosts
        (scores,), (items,) = self._rank_by_content(
            queries, depth, np.where(is_listed, priors, np.float32(-np.inf))[None]
        )
        content_scores = scores - priors[self.rows[items]]
        return self._rescore_items(queries, biases, items, content_scores, thresholds)

    def _rescore_items(
        self,
        queries: QueryBatch,
        biases: Bias,
        items: np.ndarray,
        content_scores: np.ndarray,
        thresholds: np.ndarray | None,
    ) -> list[TopKResult]:
        """Return the final scores of [queries, n] cold-start items, unsorted.

        An item is skipped if its content score and bias are below the [biases, queries, 1]
        `thresholds`. If all items are skipped, no features are computed and the result is empty.
        """
        is_kept = items >= 0
        if thresholds is not None:
            is_kept &= (content_scores + biases[:, items] >= thresholds).any(0)
        if not (columns := np.flatnonzero(is_kept.any(0))).size:
            return []
        items, is_kept = items[:, columns], is_kept[:, columns]
        scores = np.where(is_kept, content_scores[:, columns], 0)
        known_items, rows = np.where(is_kept, items, items.max()), np.flatnonzero(is_kept.any(1))
        for chunk in np.array_split(rows, len(rows) * len(columns) // _MAX_RESCORED_COUNT + 1):
            batch = queries if len(chunk) == len(queries) else queries.take(chunk)
            scores[chunk] = self._score_items(batch, known_items[chunk], scores[chunk])
        scores = scores + biases[:, items]
        return [TopKResult(scores, np.broadcast_to(np.where(is_kept, items, -1), scores.shape))]

    def _rank_by_content(self, queries: QueryBatch, k: int, biases: np.ndarray) -> TopKResult:
        """Rank the cold-start items by content score. `biases` has a column for each such item."""
        cold_items, results = self.cold_start.items, []
        k, biases = min(k, len(cold_items)), np.ascontiguousarray(biases)
        for _, chunk in queries.iterate_chunks(max(_MAX_SCORE_COUNT // len(cold_items), 1)):
            excluded = chunk.history.excluded_items.compact()
            if (is_cold := self.rows[excluded.items] >= 0).any():
                excluded = excluded.select(is_cold)
                rows = excluded.get_row_indices(), self.rows[excluded.items]
                excluded = InteractionMatrix.from_pairs(*rows, len(chunk))
            else:
                excluded = InteractionMatrix.create_empty(len(chunk))
            first, *others = self._compute_terms(None, chunk)
            results.append(queries.backend.select_top(sum(others, first), k, biases, excluded))
        scores, rows = TopKResult.concatenate(results)
        return TopKResult(scores, np.append(cold_items, np.int64(-1))[rows])

    def _compute_terms(self, rows: np.ndarray | None, queries: QueryBatch) -> list[np.ndarray]:
        """Return the weighted content signals of `rows` of `cold_start`, or of all rows if None."""
        cold_start = self.cold_start
        content, profiles, items = cold_start.content, cold_start.profiles, cold_start.items
        if rows is not None:
            content, items = content.take_rows(rows), items[rows]
            profiles = profiles and profiles.take_rows(rows)
        signals = compute_signals(
            *(content, profiles, items, queries.positives),
            *(self._to_learnt_queries(queries).positives, self.directions, queries.backend),
            is_subset=rows is not None,
        )
        return [weight * x for weight, x in zip(cold_start.weights, signals, strict=True)]

    def _compute_ranker_term(
        self, queries: QueryBatch, items: np.ndarray, content_scores: np.ndarray
    ) -> np.ndarray:
        """Return the ranker's [queries, n] adjustment to the content score plus the intercept."""
        cold_start, learnt, imputer = self.cold_start, self.learnt, self.cold_start.imputer
        if imputer is None or not isinstance(learnt, TwoStageScorer):
            return np.zeros_like(content_scores)
        nearest = cold_start.content.neighbours[self.rows[items], 0]
        nearest = nearest if imputer.neighbour_slopes.any() else nearest[:, :0]
        queries, references = self._to_learnt_queries(queries), imputer.reference_items
        inputs = compute_imputation_inputs(learnt.compute_features, queries, references, nearest)
        features = imputer.impute_features(inputs, content_scores)
        scores = learnt.ranker.predict_scores(features, queries.backend)
        if isinstance(learnt, SessionAwareScorer) and queries.request_events is not None:
            # Warm items are scored by the next-click ranker here, so add the mean score difference
            # between the two rankers.
            references = np.tile(references, (len(queries), 1))
            gaps = learnt.score_items(queries, references, learnt.prior) - learnt.prior[references]
            gaps -= learnt.ranker.predict_scores(inputs.references, queries.backend)
            scores += gaps.mean(1, keepdims=True)
        prior = learnt.popularity_correction * math.log1p(cold_start.typical_popularity)
        gains = scores - content_scores + np.float32(prior - cold_start.intercept)
        return np.minimum(gains, MAX_RANKER_GAIN)

    def _compute_item_terms(self, queries: QueryBatch, items: np.ndarray) -> list[np.ndarray]:
        """Return [queries, n] weighted content signals. Values for warm items are unspecified."""
        rows, columns = np.unique(self.rows[items].clip(0), return_inverse=True)
        columns, results = columns.reshape(items.shape), []
        for chunk_rows, chunk in queries.iterate_chunks(max(_MAX_SCORE_COUNT // len(rows), 1)):
            terms = np.broadcast_arrays(*self._compute_terms(rows, chunk))
            results.append([np.take_along_axis(term, columns[chunk_rows], 1) for term in terms])
        return list(map(np.concatenate, zip(*results, strict=True)))

    def score_items(self, queries: QueryBatch, items: np.ndarray, bias: Bias) -> np.ndarray:
        return self._score_items(queries, items, None) + bias[items]

    def _score_items(
        self, queries: QueryBatch, items: np.ndarray, content_scores: np.ndarray | None
    ) -> np.ndarray:
        """Return scores without the bias. Pass `content_scores` to avoid recomputing them."""
        shares, scores = self.learnt_shares[items], np.zeros(items.shape, np.float32)
        if shares.any():
            no_bias = np.zeros(self.learnt.item_count, np.float32)
            learnt_items = np.where(shares > 0, items, 0)
            scores += shares * self.learnt.score_items(
                self._to_learnt_queries(queries), learnt_items, no_bias
            )
        if (shares < 1).any():
            if content_scores is None:
                content_scores = np.sum(self._compute_item_terms(queries, items), 0)
            ranker_term = self._compute_ranker_term(queries, items, content_scores)
            scores += (1 - shares) * (content_scores + ranker_term)
        return scores

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        shares, contributions = self.learnt_shares[items], {}
        if shares.any():
            learnt = self.learnt.compute_contributions(
                self._to_learnt_queries(queries), np.where(shares > 0, items, 0)
            )
            contributions = {name: term * shares for name, term in learnt.items()}
        if (shares < 1).any():
            terms = self._compute_item_terms(queries, items)
            named_terms = [("typical", self.cold_start.prior[self.rows[items]])]
            named_terms += zip((x.group for x in self.cold_start.signals), terms, strict=True)
            if self.cold_start.imputer:
                ranker_term = self._compute_ranker_term(queries, items, np.sum(terms, 0))
                named_terms.append(("ranker", ranker_term))
            for name, term in named_terms:
                contributions[name] = contributions.get(name, 0) + term * (1 - shares)
        return contributions

    def estimate_similarity(self, item: int, other_items: np.ndarray) -> np.ndarray:
        nearest = self.cold_start.content.neighbours[self.rows[other_items], 0]
        other_items = np.where(self.rows[other_items] < 0, other_items, nearest)
        if (row := self.rows[item]) < 0:
            return self.learnt.estimate_similarity(item, other_items)
        return self.compute_similarities(row, other_items)

    def compute_similarities(self, row: int, items: np.ndarray | None = None) -> np.ndarray:
        """Return the similarity of the cold-start item at `row` to `items`, or to all items.

        The similarity is the mean of the embedding cosine and the text cosine.
        """
        content = self.cold_start.content
        query = normalize_rows(content.vectors[row])
        if items is not None:
            vectors = self.directions.take(items, 0, mode="clip")
            is_cold = self.rows[items] >= 0
            vectors[is_cold] = content.vectors[self.rows[items[is_cold]]]
            text_cosines = (items[:, None] == content.neighbours[row]) @ content.cosines[row]
            return (vectors @ query + text_cosines) / 2
        similarities = self.extend_values(self.directions @ query, content.vectors @ query)
        np.add.at(similarities, content.neighbours[row], content.cosines[row])
        return similarities / 2

    def build_similarity_index(self, backend: SearchBackend) -> SimilarityIndex:
        return ColdStartSimilarityIndex(self, backend)


class ColdStartSimilarityIndex:
    """A similarity index over warm and cold-start items.

    If the main scorer has no similarity index (`learnt` is None), only queries for cold-start items
    return complete lists.
    """

    boost_scale = SIMILARITY_TEMPERATURE

    def __init__(self, scorer: ColdStartScorer, backend: SearchBackend) -> None:
        self.scorer, self.backend = scorer, backend
        self.learnt = scorer.learnt.build_similarity_index(backend)
        learnt_bias = self.learnt.bias[0] if self.learnt else np.zeros(scorer.learnt.item_count)
        self.bias = scorer.extend_values(learnt_bias, 0)[None]

    def search(
        self, items: np.ndarray, k: int, bias: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        results = [
            self._search_similar_items(
                item, k, bias, excluded.take_users(slice(row, row + 1)).compact()
            )
            for row, item in enumerate(items)
        ]
        empty = TopKResult(np.zeros((1, 0, k), np.float32), np.zeros((1, 0, k), np.int64))
        return TopKResult.concatenate([empty, *results])

    def _search_similar_items(
        self, item: int, k: int, bias: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        scorer, learnt_count, results = self.scorer, self.scorer.learnt.item_count, []
        bias = np.asarray(bias)
        if (row := scorer.rows[item]) >= 0:
            is_listed = (scorer.rows >= 0) | (scorer.popularity > 0)
            scores = np.where(is_listed, scorer.compute_similarities(row), -np.inf)
        else:
            content = scorer.cold_start.content
            text_cosines = (content.cosines * (content.neighbours == item)).sum(1)
            cold_scores = (content.vectors @ scorer.directions[item] + text_cosines) / 2
            scores = scorer.extend_values(np.full(learnt_count, -np.inf), cold_scores)
            if self.learnt:
                learnt_bias = np.where(
                    scorer.rows[:learnt_count] < 0, bias[:, :learnt_count], np.float32(-np.inf)
                )
                if (scale := self.learnt.boost_scale / self.boost_scale) != 1:
                    # The boosts in `bias` are scaled for cosines, not for item-to-item scores.
                    unboosted = self.bias[:, :learnt_count]
                    learnt_bias = unboosted + (learnt_bias - unboosted) * np.float32(scale)
                results.append(self.learnt.search(np.array([item]), k, learnt_bias, excluded))
        results.append(self.backend.select_top(scores[None].astype(np.float32), k, bias, excluded))
        return TopKResult.merge(results, k)
