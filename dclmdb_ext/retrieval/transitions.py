"""The scorer and the retriever that are based on item-to-item transition probabilities."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.features.last_items import LAST_ITEM_COUNT, LastItems
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.features.transitions import RECENCY_WEIGHTS, TransitionTable
from dclmdb_ext.model.components import Retriever
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.retrieval.sparse_scorer import SparseScorer

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

_PROBABILITY_FLOOR = 1e-5  # below this probability, the dial determines the order


@dataclasses.dataclass(frozen=True, eq=False)
class TransitionRetriever(Retriever):
    """Retrieves the most frequent successors of the user's latest items."""

    transitions: TransitionTable
    last_items: LastItems

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        last, table = self.last_items.get_query_items(queries), self.transitions
        return get_kernels(queries.backend).retrieve_by_history(
            last.matrix,
            last.broadcast_weights(RECENCY_WEIGHTS),
            (table.targets, table.weights),
            queries.history.excluded_items,
            queries.item_filter,
            len(table.targets),
            k,
            queries.backend.threads,
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TransitionScorer(SparseScorer):
    """Scores an item by the log of its summed transition probabilities from the latest items."""

    contribution_name = "sequence"

    transitions: TransitionTable
    last_items: LastItems
    popularity: np.ndarray
    decay: float  # the weight of each earlier item, relative to the one that follows it

    @classmethod
    def from_dataset(cls, dataset: Dataset, transitions: TransitionTable, decay: float) -> Self:
        """Combine `transitions` with the last items of the users of `dataset`."""
        return cls(
            transitions=transitions,
            last_items=LastItems.from_dataset(dataset),
            popularity=dataset.popularity,
            decay=decay,
        )

    def compute_terms(self, queries: QueryBatch) -> InteractionMatrix:
        last = self.last_items.get_query_items(queries)
        weights = last.broadcast_weights(np.float32(self.decay ** np.arange(LAST_ITEM_COUNT)))
        sums = last.matrix.to_csr(self.item_count, weights) @ self.transitions.to_csr()
        sums.sort_indices()
        terms = np.log1p(sums.data / np.float32(_PROBABILITY_FLOOR))
        return InteractionMatrix(sums.indptr.astype(np.int64), sums.indices.astype(np.int32), terms)

    def estimate_similarity(self, item: int, other_items: np.ndarray) -> np.ndarray:
        return self.transitions.get_weights_to(item, other_items)

    def apply_update(self, delta: "InteractionDelta") -> Self:
        return dataclasses.replace(super().apply_update(delta), popularity=delta.dataset.popularity)
