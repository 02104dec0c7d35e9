"""Exact search among a fixed subset of the items, which needs no pass over the others."""

from typing import Any

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, is_in_sorted
from dclmdb_ext.model.lazy_bias import Bias
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult


class SubsetIndex:
    """A `VectorIndex` restricted to `items`, a sorted array of at least k item indices."""

    def __init__(self, vectors: np.ndarray, items: np.ndarray, backend: SearchBackend) -> None:
        self._vectors, self._items, self._backend = vectors, items, backend

    @property
    def native(self) -> Any:
        return self._backend.get_exact_index(self._vectors).native

    def search(
        self, embeddings: np.ndarray, k: int, biases: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        items, excluded = self._items, excluded.compact()
        excluded = excluded.select(is_in_sorted(excluded.items, items))
        excluded = excluded._replace(items=items.searchsorted(excluded.items).astype(np.int32))
        vectors = self._backend.get_cached((self._vectors, items), lambda: self._vectors[items])
        biases = np.asarray(biases).take(items, 1)
        scores, rows = self._backend.get_exact_index(vectors).search(
            embeddings, k, biases, excluded
        )
        return TopKResult(scores, np.append(items, -1)[rows])
