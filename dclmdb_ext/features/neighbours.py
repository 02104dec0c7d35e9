"""Item-to-item similarity by shared users, and the features derived from it.

weight(i -> j) = sum over shared users of (history length + 3)^-0.5 / (n_i^0.8 * n_j^damping)
"""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, build_indptr, gather_rows
from dclmdb_ext.data.splicing import find_rows_with_items, select_columns
from dclmdb_ext.features.history_weights import get_history_weights
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.neighbour_updates import rescale_columns
from dclmdb_ext.features.reference_kernels import convert_neighbours_to_csr, get_kernels
from dclmdb_ext.features.sharded_pairs import Neighbours, find_neighbours
from dclmdb_ext.model.components import Component, Feature, FeatureSet
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_floats, check_indices
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from dclmdb_ext.runtime.row_buffers import replace_rows

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

# Longer histories are split into baskets, because the cost is quadratic in the basket size.
_MAX_BASKET_SIZE = 256
# An update renormalises all weights once the mean row sum differs from 1 by this much.
_MAX_SCALE_DRIFT = 0.005
_SOURCE_DAMPING = 0.8


@dataclasses.dataclass(frozen=True, eq=False)
class NeighbourTable(Component):
    """A sparse items x items matrix with a fixed number of entries per row, the largest first."""

    targets: np.ndarray  # [items, width] int32
    weights: np.ndarray  # [items, width] float32, padded with 0

    def to_csr(self) -> Any:
        """Return the [items, items] SciPy matrix."""
        return convert_neighbours_to_csr(self.targets, self.weights)

    def get_weights_to(self, target: int | np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Return the weight from each of `sources` to `target`: one item, or [sources, 1]."""
        return (self.weights[sources] * (self.targets[sources] == target)).sum(1)

    def validate(self, user_count: int, item_count: int) -> None:
        check_indices("neighbours.targets", self.targets, item_count)
        shape = item_count, self.targets.shape[-1]
        check_floats("neighbours.weights", self.weights, *shape, is_signed=False)
        if self.targets.shape != shape:
            raise ValueError(
                f"neighbours.targets must have shape {shape}, got {self.targets.shape}"
            )


@dataclasses.dataclass(frozen=True, eq=False)
class ItemNeighbours(NeighbourTable):
    """The top-k most similar items of each item."""

    max_count: int  # the maximum number of neighbours per item
    damping: float
    divisor: float | None = None  # normalises the raw weights; None if not stored in the file
    mean_row_sum: float = 1.0  # averaged over the items of all positives

    @classmethod
    def from_positives(
        cls,
        positives: InteractionMatrix,
        item_count: int,
        backend: SearchBackend,
        max_count: int = 100,
        damping: float = 0.3,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Self:
        """Find each item's neighbours. The weights of a typical positive's item sum to 1."""
        counts = group.compute_sum(positives.count_per_item(item_count))
        popularity, width = np.maximum(counts, 1).astype(np.float32), min(max_count, item_count)

        def run_kernel(*inputs: InteractionMatrix | np.ndarray) -> Neighbours:
            kernels, scales = get_kernels(backend), popularity**-damping
            return kernels.find_neighbours(*inputs, scales, width, backend.threads)

        targets, weights = find_neighbours(
            run_kernel, *_split_into_baskets(positives), item_count, group
        )
        weights *= popularity[:, None] ** -_SOURCE_DAMPING
        divisor = np.float32((weights.sum(1) * counts).sum() / max(counts.sum(), 1) or 1)
        weights /= divisor
        return cls(targets, weights, max_count, damping, float(divisor))

    def apply_update(self, delta: "InteractionDelta") -> Self:
        """Recompute the rows of the changed users' items, and rescale their columns."""
        positives, item_count = delta.dataset.history.positives, delta.item_count
        sources = delta.find_affected_items(len(self.targets))
        if sources is None or not self.divisor or self.targets.shape[1] != self.max_count:
            return self.from_positives(
                positives, item_count, delta.backend, self.max_count, self.damping
            )
        counts, previous_counts = delta.dataset.popularity, delta.previous_popularity
        factors = np.ones(item_count, np.float32)
        factors[sources] = (
            counts[sources].clip(1) / previous_counts[sources].clip(1)
        ) ** -self.damping
        rescaled = rescale_columns(self.targets, self.weights, factors, positives, sources)
        sources = np.union1d(sources, rescaled.stale_rows)
        targets, weights = self._compute_rows(positives, counts, sources, delta.backend)
        rows = np.append(sources, rescaled.rows)
        targets, weights = (
            np.vstack([targets, rescaled.targets]),
            np.vstack([weights, rescaled.weights]),
        )

        previous_sums = self.weights.take(rows, 0, mode="clip").sum(1, dtype=float)
        total = self.mean_row_sum * len(delta.previous_history.positives.items)
        total += weights.sum(1, dtype=float) @ counts[rows] - previous_sums @ previous_counts[rows]
        mean, divisor = float(total / len(positives.items)), self.divisor
        targets = replace_rows(self.targets, rows, targets, item_count)
        weights = replace_rows(self.weights, rows, weights, item_count)
        if abs(mean - 1) > _MAX_SCALE_DRIFT and mean > 1e-6:
            weights, divisor, mean = weights / np.float32(mean), divisor * mean, 1.0
        return type(self)(targets, weights, self.max_count, self.damping, divisor, mean)

    def _compute_rows(
        self,
        positives: InteractionMatrix,
        counts: np.ndarray,
        sources: np.ndarray,
        backend: SearchBackend,
    ) -> Neighbours:
        """Return the neighbour rows of the sorted `sources`, using only their users' baskets."""
        users = find_rows_with_items(positives, sources, len(counts))
        baskets, basket_weights = _split_into_baskets(positives.take_users(users))
        rows, matrix = select_columns(baskets, sources, len(counts))
        by_source = InteractionMatrix.from_pairs(
            matrix.items, rows.repeat(matrix.count_per_user()), len(sources)
        )
        popularity = np.maximum(counts, 1)
        targets, weights = get_kernels(backend).find_neighbours(
            *(baskets, by_source, basket_weights, popularity**-self.damping),
            *(self.max_count, backend.threads, sources.astype(np.int32)),
        )
        weights *= popularity[sources, None] ** -_SOURCE_DAMPING / np.float32(self.divisor)
        return targets, weights


def _split_into_baskets(positives: InteractionMatrix) -> tuple[InteractionMatrix, np.ndarray]:
    """Return the baskets and their weights. A long history is split by time, or else at random."""
    lengths = positives.count_per_user()
    basket_counts = np.maximum(-(-lengths // _MAX_BASKET_SIZE), 1)
    weights = (
        ((lengths + 3.0) ** -0.5 * basket_counts**0.5).repeat(basket_counts).astype(np.float32)
    )
    if not len(long_users := np.flatnonzero(basket_counts > 1)):
        return positives.drop_values(), weights
    indptr, entries = gather_rows(positives.indptr, long_users)
    owners, long_items = (
        np.arange(len(long_users)).repeat(np.diff(indptr)),
        positives.items[entries],
    )
    # The order depends only on the history, so an update and a rebuild split it identically.
    hashes = (np.add.reduceat(long_items, indptr[:-1], dtype=np.int64)[owners] << 32) + long_items
    hashes = hashes.view(np.uint64)
    for _ in range(2):
        hashes = (hashes ^ hashes >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    keys = (
        [hashes, owners] if positives.times is None else [hashes, positives.times[entries], owners]
    )
    items = positives.items.copy()
    items[entries] = long_items[np.lexsort(keys)]
    users = np.repeat(np.arange(len(lengths)), basket_counts)
    basket_numbers = np.arange(len(users)) - build_indptr(users, len(lengths))[users]
    starts = positives.indptr[users] + basket_numbers * lengths[users] // basket_counts[users]
    return InteractionMatrix(np.append(starts, len(items)), items), weights


@dataclasses.dataclass(frozen=True, eq=False)
class NeighbourFeatures(FeatureSet):
    """Log-summed similarities from the history to the candidate and to its neighbours."""

    neighbours: ItemNeighbours
    statistics: ItemStatistics

    @property
    def features(self) -> tuple[Feature, ...]:
        names = "neighbour_score", "recent_neighbour_score", "two_hop_score"
        return tuple(Feature(name, "neighbours") for name in names)

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        weights = get_history_weights(queries, self.statistics)
        return get_kernels(queries.backend).compute_neighbour_features(
            *(queries.positives, weights.uniform, weights.recent),
            *(self.neighbours.targets, self.neighbours.weights),
            *(candidates, queries.backend.threads),
        )
