"""Features from the base method's vectors."""

import dataclasses
import functools
from typing import Self

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.components import Feature, FeatureSet
from dclmdb_ext.model.delta import InteractionDelta
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.scorer import Scorer
from dclmdb_ext.runtime.row_buffers import get_changed_rows, replace_rows

_MAX_COMPARED_ITEMS = 128  # the number of history items that `max_cosine` samples


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddingFeatures(FeatureSet):
    """The inner product with the user, and the largest cosine with an item of their history."""

    scorer: Scorer
    statistics: ItemStatistics

    @property
    def features(self) -> tuple[Feature, ...]:
        weight = 1.0 if self.statistics.half_lives is None else 0.7
        return Feature("taste", "taste", weight), Feature("max_cosine", "neighbours")

    @functools.cached_property
    def _inverse_norms(self) -> np.ndarray:
        return _compute_inverse_norms(self.scorer.items)

    def apply_update(self, delta: InteractionDelta) -> Self:
        updated = super().apply_update(delta)
        items = updated.scorer.items
        if (rows := get_changed_rows(items, self.scorer.items)) is not None:
            norms = _compute_inverse_norms(items[rows])
            vars(updated)["_inverse_norms"] = replace_rows(
                self._inverse_norms, rows, norms, len(items)
            )
        return updated

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        return self._compare_embeddings(
            queries, self.scorer.encode_users(queries), queries.positives, candidates
        )

    def compare_items(
        self,
        queries: QueryBatch,
        items: np.ndarray,
        others: InteractionMatrix,
        candidates: np.ndarray,
    ) -> np.ndarray:
        """Return [queries, n, 2]: the cosine with `items`, and the maximum cosine with `others`."""
        directions = self.scorer.items[items] * self._inverse_norms[items, None]
        features = self._compare_embeddings(queries, directions, others, candidates)
        # The kernel leaves the features of padding candidates uninitialised.
        cosines = features[..., 0]
        np.multiply(cosines, self._inverse_norms[candidates], out=cosines, where=candidates >= 0)
        return features

    def _compare_embeddings(
        self,
        queries: QueryBatch,
        vectors: np.ndarray,
        history: InteractionMatrix,
        candidates: np.ndarray,
    ) -> np.ndarray:
        return get_kernels(queries.backend).compute_embedding_features(
            history,
            vectors,
            self.scorer.items,
            self._inverse_norms,
            candidates,
            _MAX_COMPARED_ITEMS,
            queries.backend.threads,
        )


def _compute_inverse_norms(vectors: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(np.einsum("ij,ij->i", vectors, vectors) + np.float32(1e-24))
