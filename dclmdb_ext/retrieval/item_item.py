"""Scorers that sum item-to-item weights over a history: item neighbours and EASE."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.features.neighbours import ItemNeighbours
from dclmdb_ext.model.base_scorer import BaseScorer, SimilarityIndex
from dclmdb_ext.model.components import Component
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.ridge import regress_columns
from dclmdb_ext.model.validation import check_floats
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult
from dclmdb_ext.runtime.memory import check_memory_limit

if TYPE_CHECKING:
    from torch import Tensor

    from dclmdb_ext.model.delta import InteractionDelta

# The score floor, relative to a query's largest similarity sum. Below it, the dial determines the
# order, so a higher floor would let a high dial promote rare items with zero similarity.
_SCORE_FLOOR = 0.001
_MAX_SCORE_COUNT = 1 << 21  # the number of scores in memory at once
_GRAM_COPIES = 5  # peak number of items x items matrices during the search for l2


@dataclasses.dataclass(frozen=True, eq=False)
class RegressionWeights(Component):
    """EASE's dense similarity matrix."""

    weights: np.ndarray  # [items, items]
    l2: float

    @staticmethod
    def compute_gram(positives: InteractionMatrix, item_count: int) -> "Tensor":
        """Return item co-occurrence counts. Raises MemoryError if EASE would not fit in memory."""
        from dclmdb_ext.ops.csr import to_tensor

        remedy = "use itemknn, or drop rare items with `k_core`"
        check_memory_limit(
            4 * _GRAM_COPIES * item_count**2, f"EASE on {item_count:,} items", remedy
        )
        matrix = positives.to_csr(item_count).astype("float32")
        return to_tensor((matrix.T @ matrix).toarray())

    @classmethod
    def from_gram(cls, gram: "Tensor", l2: float) -> Self:
        """Solve for the EASE weights, given the Gram matrix `gram` and the penalty `l2`."""
        return cls(regress_columns(gram, l2), l2)

    def apply_update(self, delta: "InteractionDelta") -> Self:
        gram = self.compute_gram(delta.dataset.history.positives, delta.item_count)
        return self.from_gram(gram, self.l2)

    def validate(self, user_count: int, item_count: int) -> None:
        check_floats("item-to-item weights", self.weights, item_count, item_count)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ItemItemScorer(BaseScorer):
    """score = log(floor + sum / the query's largest sum) + prior - the dial's term.

    The logarithm keeps the order, and lets the dial scale each sum by a power of popularity.
    """

    is_exhaustive = True

    similarities: ItemNeighbours | RegressionWeights
    popularity: np.ndarray

    @functools.cached_property
    def prior(self) -> np.ndarray:
        return np.float32(1e-4) * np.log1p(self.popularity)  # breaks ties

    def _compute_scores(self, queries: QueryBatch) -> np.ndarray:
        """Return the [queries, items] first term of the score."""
        positives, similarities = queries.positives, self.similarities
        rows = positives.to_csr(self.item_count, np.ones(len(positives.items), np.float32))
        if isinstance(similarities, ItemNeighbours):
            sums = (rows @ similarities.to_csr()).toarray()
        else:
            sums = rows @ similarities.weights
        np.maximum(sums, 0, out=sums)
        sums /= sums.max(1, keepdims=True) + np.float32(1e-30)
        return np.log(np.add(sums, np.float32(_SCORE_FLOOR), out=sums), out=sums)

    @property
    def _chunk_size(self) -> int:
        return _MAX_SCORE_COUNT // self.item_count + 1

    def rank_items(self, queries: QueryBatch, k: int, biases: np.ndarray) -> TopKResult:
        select_top = queries.backend.select_top
        return TopKResult.concatenate(
            [
                select_top(self._compute_scores(chunk), k, biases, chunk.history.excluded_items)
                for _, chunk in queries.iterate_chunks(self._chunk_size)
            ]
        )

    def compute_contributions(
        self, queries: QueryBatch, items: np.ndarray
    ) -> dict[str, np.ndarray]:
        scores = [
            np.take_along_axis(self._compute_scores(chunk), items[rows], 1)
            for rows, chunk in queries.iterate_chunks(self._chunk_size)
        ]
        return {"neighbours": np.concatenate(scores), "popularity": self.prior[items]}

    def estimate_similarity(self, item: int, other_items: np.ndarray) -> np.ndarray:
        if isinstance(matrix := self.similarities, ItemNeighbours):
            return (matrix.weights[other_items] * (matrix.targets[other_items] == item)).sum(1)
        return matrix.weights[other_items, item]

    def build_similarity_index(self, backend: SearchBackend) -> SimilarityIndex:
        return _ItemItemSimilarityIndex(self, backend, self.prior[None])

    def apply_update(self, delta: "InteractionDelta") -> Self:
        similarities = delta.apply(self.similarities)
        return type(self)(similarities=similarities, popularity=delta.dataset.popularity)


@dataclasses.dataclass
class _ItemItemSimilarityIndex:
    """Finds similar items by scoring a single-item history. Similarities range from 0 to 1."""

    scorer: ItemItemScorer
    backend: SearchBackend
    bias: np.ndarray
    boost_scale: float = 1.0

    def search(
        self, items: np.ndarray, k: int, bias: np.ndarray, excluded: InteractionMatrix
    ) -> TopKResult:
        history = UserHistory(InteractionMatrix.from_single_items(items), excluded)
        result = self.scorer.rank_items(QueryBatch(self.backend, history), k, bias)
        return TopKResult(np.exp(result.scores) - np.float32(_SCORE_FLOOR), result.items)
