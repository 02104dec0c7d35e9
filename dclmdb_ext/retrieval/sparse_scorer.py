"""A base class for scorers whose personal term is 0 for all but a few items of each query."""

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, encode_pair_keys, is_in_sorted
from dclmdb_ext.features.reference_kernels import find_entries, rank_entries
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import TopKResult
from dclmdb_ext.retrieval.popularity import select_top_unexcluded

_QUERIES_PER_CHUNK = 4096


class SparseScorer(BaseScorer):
    """score = a sparse, non-negative term + prior - the dial's term."""

    contribution_name: str  # the name of the sparse term in explanations

    @property
    def prior(self) -> np.ndarray:
        return np.float32(1e-4) * np.log1p(self.popularity)  # breaks ties

    def compute_terms(self, queries: QueryBatch) -> InteractionMatrix:
        """Return each query's non-zero terms as a sparse row, with items in ascending order."""
        raise NotImplementedError

    def rank_items(self, queries: QueryBatch, k: int, biases: np.ndarray) -> TopKResult:
        chunks = queries.iterate_chunks(_QUERIES_PER_CHUNK)
        return TopKResult.concatenate([self._rank_chunk(x, k, biases) for _, x in chunks])

    def _rank_chunk(self, queries: QueryBatch, k: int, biases: np.ndarray) -> TopKResult:
        excluded, terms = queries.history.excluded_items.compact(), self.compute_terms(queries)
        terms = terms.select(~excluded.contains(terms))
        shape = len(biases), len(queries), k
        result = TopKResult(np.full(shape, -np.inf, np.float32), np.full(shape, -1))
        for index, bias in enumerate(biases):
            # An item with a zero sparse term can reach the top k only if its bias is in the top k.
            fill_scores, fill_items = select_top_unexcluded(bias, excluded, k)
            fill_keys = encode_pair_keys(np.arange(len(queries))[:, None], fill_items)
            is_fill = ~is_in_sorted(fill_keys, terms.get_pair_keys())
            rows = np.append(terms.get_row_indices(), np.nonzero(is_fill)[0])
            items = np.append(terms.items, fill_items[is_fill])
            scores = np.append(terms.weights + bias[terms.items], fill_scores[is_fill])
            kept, ranks = rank_entries(rows, items, scores, k)
            result.scores[index, rows[kept], ranks] = scores[kept]
            result.items[index, rows[kept], ranks] = items[kept]
        result.items[result.scores == -np.inf] = -1
        return result

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        terms = self.compute_terms(queries)
        assert terms.weights is not None
        values = np.append(terms.weights, np.float32(0))[find_entries(terms, items, 1)]
        return {self.contribution_name: values, "popularity": self.prior[items]}
