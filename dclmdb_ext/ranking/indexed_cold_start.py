"""The cold-start scorer and similarity index of a model that has search indexes."""

import functools

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, is_in_sorted
from dclmdb_ext.model.base_scorer import BaseScorer, SimilarityIndex
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, LazyBias
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.scorer import CosineSimilarityIndex
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult
from dclmdb_ext.ranking.cold_start import ColdStartScorer, ColdStartSimilarityIndex
from dclmdb_ext.retrieval.content import ColdStartItemModel
from dclmdb_ext.retrieval.content_search import ContentSearch

_QUERIES_PER_CHUNK = 64


class IndexedColdStartScorer(ColdStartScorer):
    """Given a `LazyBias`, computes the content score only for the candidates of a search."""

    def __init__(
        self,
        learnt: BaseScorer,
        cold_start: ColdStartItemModel,
        catalogue_size: int,
        index: SearchIndex | None,
        backend: SearchBackend,
    ) -> None:
        super().__init__(learnt, cold_start, catalogue_size)
        self.search = index and ContentSearch(
            index, cold_start, self.rows, learnt.item_count, backend
        )

    @functools.cached_property
    def _group_masks(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Masks of the items without and with positives. Both are None if no item has positives."""
        if not self._is_mixed.any():
            return None, None
        is_mixed = (self.rows >= 0) & (self.learnt_shares > 0)
        return ~is_mixed, is_mixed

    def _rank_cold_items(
        self, queries: QueryBatch, k: int, biases: Bias, learnt: TopKResult
    ) -> list[TopKResult]:
        if not (isinstance(biases, LazyBias) and self.search and self.search.user_index):
            return super()._rank_cold_items(queries, k, biases, learnt)
        if not len(queries):
            return []
        offsets = LazyBias((1, len(self.rows)), (), biases.terms, biases.is_allowed)
        is_unseen, is_mixed = self._group_masks
        items, scores = self._search_content(queries, k, offsets.apply_filter(is_unseen))
        if self.cold_start.imputer is None:
            results = [TopKResult(scores + biases[:, items], items[None].repeat(len(biases), 0))]
        else:
            thresholds = self._compute_thresholds(learnt)
            results = self._rescore_candidates(queries, k, biases, items, scores, thresholds)
        if is_mixed is not None:
            items, scores = self._search_content(queries, k, offsets.apply_filter(is_mixed))
            results += self._rescore_candidates(queries, k, biases, items, scores, None)
        return results

    def _search_content(
        self, queries: QueryBatch, k: int, offsets: LazyBias
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return [queries, n] candidates, padded with -1, and their content scores."""
        assert self.search
        parts = [
            self.search.retrieve_for_users(
                *(chunk.positives, self._to_learnt_queries(chunk).positives, self.directions),
                *(k, offsets, chunk.history.excluded_items),
            )
            for _, chunk in queries.iterate_chunks(_QUERIES_PER_CHUNK)
        ]
        items = np.concatenate(parts)
        scores = np.zeros(items.shape, np.float32)
        for row, query in queries.iterate_chunks(1):
            if count := np.count_nonzero(items[row] >= 0):
                first, *others = self._compute_terms(self.rows[items[row][0, :count]], query)
                scores[row, :count] = sum(others, first)
        return items, scores

    def _rescore_candidates(
        self,
        queries: QueryBatch,
        k: int,
        biases: Bias,
        items: np.ndarray,
        scores: np.ndarray,
        thresholds: np.ndarray | None,
    ) -> list[TopKResult]:
        """Rescore the candidates that an exact search would put on its shortlist."""
        keys = scores + self.cold_start.prior[self.rows[items]]
        if queries.item_boosts is not None:
            keys += queries.item_boosts[items]
        order = np.argsort(np.where(items < 0, np.inf, -keys), 1, kind="stable")
        order = np.arange(len(items))[:, None], order[:, : max(k, FIRST_BLOCK_SIZE)]
        return self._rescore_items(queries, biases, items[order], scores[order], thresholds)

    def build_similarity_index(self, backend: SearchBackend) -> SimilarityIndex:
        return IndexedSimilarityIndex(self, backend)


class IndexedSimilarityIndex(ColdStartSimilarityIndex):
    """Given a `LazyBias`, computes similarities only for the candidates of a search."""

    scorer: IndexedColdStartScorer

    def _search_similar_items(
        self, item: int, k: int, bias: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        scorer, learnt = self.scorer, self.learnt
        if not (isinstance(bias, LazyBias) and isinstance(learnt, CosineSimilarityIndex)):
            return super()._search_similar_items(item, k, bias, excluded)
        content, row = scorer.cold_start.content, scorer.rows[item]
        query = scorer.directions[item] if row < 0 else normalize_rows(content.vectors[row])
        if scorer.search and scorer.search.similarity_index:
            warm_item = item if row < 0 else None
            items = scorer.search.retrieve_similar(query, warm_item, k, bias, excluded)
            content = content.take_rows(scorer.rows[items])
        else:
            items = scorer.cold_start.items
        scores, learnt_bias = content.vectors @ query, scorer.to_learnt_biases(bias)
        if row < 0:
            scores += (content.cosines * (content.neighbours == item)).sum(1)
            results = [learnt.search(np.array([item]), k, learnt_bias, excluded)]
            scores /= 2
        else:
            # Only the item's text neighbours score above their cosine, so add them as candidates.
            found = learnt.search_vectors(query[None] / 2, k, learnt_bias, excluded).items[0, 0]
            neighbours = scorer.cold_start.content.neighbours[row]
            others = np.union1d(found[found >= 0], neighbours)
            is_new = ~np.isin(items, neighbours)
            items, results = np.append(items[is_new], others), []
            scores = np.append(scores[is_new] / 2, scorer.compute_similarities(row, others))
        scores += bias[0, items]
        items = np.where(is_in_sorted(items, excluded.items), -1, items).astype(np.int64)
        return TopKResult.merge([*results, TopKResult(scores[None, None], items[None, None])], k)
