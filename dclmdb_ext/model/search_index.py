"""The stored form of an approximate search index: a clustering of item vectors by direction."""

import dataclasses
import math
from typing import Self

import numpy as np

from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.model.validation import check_floats, check_indices
from dclmdb_ext.runtime.row_buffers import get_changed_rows

_CLUSTERS_PER_ROOT = 2  # the number of clusters, as a multiple of the square root of the row count
_TRAINING_ROWS_PER_CLUSTER, _TRAINING_ITERATIONS = 48, 8
_CHUNK_SIZE, _MAX_FILTER_FACTOR = 4096, 10**4
# A row is identified by a hash of this many leading entries. A collision can only lower recall.
_HASH_MULTIPLIERS = np.random.PCG64(0).random_raw(16) | np.uint64(1)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SearchIndex:
    """An inverted file (IVF) index over one of a model's arrays of item vectors.

    Attributes:
        name: Which of the model's arrays is indexed; see `inference.search_indexes`.
        vectors: That [rows, d] array. A model file stores it once.
        centroids: [clusters, d] unit vectors.
        assignments: [rows] int32, each row's cluster.
        scan_share: The share of the rows that a search for a user scans. None means exact search.
        similarity_scan_share: The share of the rows that a similar-items search scans.
        distant_scan_share: Replaces both scan shares if a filter excludes the nearest items.
        filter_factor: Multiplies `scan_share` under any other filter.
        similarity_filter_factor: Multiplies `similarity_scan_share` under any other filter.
    """

    name: str
    vectors: np.ndarray
    centroids: np.ndarray
    assignments: np.ndarray
    scan_share: float | None = 1.0
    similarity_scan_share: float | None = 1.0
    distant_scan_share: float = 1.0
    filter_factor: float = 1.0
    similarity_filter_factor: float = 1.0

    @classmethod
    def from_vectors(cls, name: str, vectors: np.ndarray, threads: int) -> Self:
        """Train the coarse quantiser with faiss, by spherical k-means on a sample of the rows."""
        import faiss

        cluster_count = math.ceil(min(_CLUSTERS_PER_ROOT * len(vectors) ** 0.5, len(vectors) / 32))
        rows = np.random.default_rng(0).permutation(len(vectors))
        sample = normalize_rows(vectors[rows[: cluster_count * _TRAINING_ROWS_PER_CLUSTER]])
        kmeans = faiss.Kmeans(
            vectors.shape[1],
            cluster_count,
            niter=_TRAINING_ITERATIONS,
            spherical=True,
            min_points_per_centroid=1,
        )
        previous_threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(threads)
        try:
            kmeans.train(sample)
        finally:
            faiss.omp_set_num_threads(previous_threads)
        centroids = np.array(kmeans.centroids, np.float32)
        assignments = _assign_rows(vectors, np.arange(len(vectors)), centroids)
        return cls(name=name, vectors=vectors, centroids=centroids, assignments=assignments)

    def replace_vectors(self, vectors: np.ndarray) -> Self:
        """Return an index of `vectors`, assigning only new or changed rows to clusters."""
        if vectors is self.vectors:
            return self
        sources = np.minimum(np.arange(len(vectors)), len(self.vectors) - 1)
        if (changed := get_changed_rows(vectors, self.vectors)) is None:
            changed = self._match_rows(vectors, sources)
        assignments = self.assignments[sources]
        assignments[changed] = _assign_rows(vectors, changed, self.centroids)
        return dataclasses.replace(self, vectors=vectors, assignments=assignments)

    def _match_rows(self, vectors: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Point `sources` to the previous index of each moved row, and return the changed rows."""
        old_hashes, hashes = _hash_rows(self.vectors), _hash_rows(vectors)
        changed = np.flatnonzero(old_hashes[sources] != hashes)
        if len(changed) > _CHUNK_SIZE:  # an insertion or a deletion moves all later rows
            order, changed = old_hashes.argsort(), changed[hashes[changed].argsort()]
            positions = old_hashes[order].searchsorted(hashes[changed])
            sources[changed] = order.take(positions, mode="clip")
            changed = changed[old_hashes[sources[changed]] != hashes[changed]]
        return changed

    def validate(self) -> None:
        """Raise ValueError for an array or a share that the search kernel cannot use."""
        name, (row_count, dim) = f"search index {self.name!r}", self.vectors.shape
        check_floats(f"{name} centroids", self.centroids, max(len(self.centroids), 1), dim)
        check_indices(f"{name} assignments", self.assignments, len(self.centroids))
        if self.assignments.shape != (row_count,):
            raise ValueError(
                f"{name} assignments must have shape {(row_count,)}, got {self.assignments.shape}"
            )
        for share in (self.scan_share, self.similarity_scan_share, self.distant_scan_share):
            if share is not None and not 0 < share <= 1:
                raise ValueError(f"{name} scan shares must be in (0, 1], got {share}")
        for factor in (self.filter_factor, self.similarity_filter_factor):
            if not 1 <= factor <= _MAX_FILTER_FACTOR:
                raise ValueError(
                    f"{name} filter factors must be from 1 to {_MAX_FILTER_FACTOR}, got {factor}"
                )


def _hash_rows(vectors: np.ndarray) -> np.ndarray:
    words = vectors[:, : len(_HASH_MULTIPLIERS)].view(np.uint32)
    return np.einsum("ij,j->i", words, _HASH_MULTIPLIERS[: words.shape[1]])


def _assign_rows(vectors: np.ndarray, rows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the nearest centroid of each of `rows`, without faiss, which updates do not need."""
    assignments = np.empty(len(rows), np.int32)
    for start in range(0, len(rows), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        assignments[chunk] = (vectors[rows[chunk]] @ centroids.T).argmax(1)
    return assignments
