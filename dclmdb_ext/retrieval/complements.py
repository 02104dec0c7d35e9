"""Scores the items that are bought together with a basket's items."""

import numpy as np

from dclmdb_ext.data.baskets import Baskets
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.recency import compute_decayed_counts
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.vector_index import SearchBackend

# These constants were tuned on the validation periods of three retail data sets.
_NEIGHBOUR_COUNT = 100
_HALF_LIFE_DAYS, _MIN_RECENCY_WEIGHT = 60, 0.05
_TREND_HALF_LIVES, _TREND_WEIGHT = (7, 30), 1.0
_TARGET_DAMPING = 0.3  # 0 yields the conditional probability, and 0.5 the cosine
_SHRINKAGE, _DISCOUNT = 15.0, 2.0  # smoothing constants, in units of a basket of mean weight
_PRIOR_WEIGHT = 0.7
_USER_WEIGHT, _USER_SHARE_SCALE = 1.2, 20.0
# Larger baskets are treated as bulk imports, whose pairs would take quadratic time.
_MAX_BASKET_SIZE = 1000


class ComplementIndex:
    """Item-to-item affinities from basket co-occurrence, weighted towards recent, small baskets.

    An item's score is the log of the sum of its squared affinities to a basket's items, so one
    strong affinity outweighs many weak affinities. Items without any affinity are ranked by
    popularity.

    Args:
        baskets: The log's baskets.
        item_count: The number of items to score, which may include items that are in no basket.
        backend: The kernels and threads to build the index with.
    """

    def __init__(self, baskets: Baskets, item_count: int, backend: SearchBackend) -> None:
        self._baskets, matrix = baskets, baskets.items
        self._recency = np.exp2(-baskets.ages / _HALF_LIFE_DAYS) + np.float32(_MIN_RECENCY_WEIGHT)
        sizes = matrix.count_per_user()
        matrix = matrix.select((sizes <= _MAX_BASKET_SIZE).repeat(sizes))
        rows, weights = matrix.get_row_indices(), self._recency / np.sqrt(sizes, dtype=np.float32)
        weights /= weights.mean()
        totals = np.bincount(matrix.items, weights[rows], item_count).astype(np.float32)
        self.has_baskets = totals > 0
        target_scales = (totals + _SHRINKAGE) ** -_TARGET_DAMPING
        self._targets, scaled_counts = get_kernels(backend).find_neighbours(
            matrix,
            InteractionMatrix.from_pairs(matrix.items, rows, item_count),
            weights,
            target_scales,
            min(_NEIGHBOUR_COUNT, item_count),
            backend.threads,
        )
        # The discount prevents a single chance co-occurrence from outranking the popular items.
        discounts = _DISCOUNT * target_scales[self._targets]
        affinities = scaled_counts**2 / (scaled_counts + discounts)
        affinities *= (totals[:, None] + _SHRINKAGE) ** (_TARGET_DAMPING - 1)
        self._squared_affinities = affinities**2
        self._squared_prior = (_PRIOR_WEIGHT * (totals + 1e-3) / len(sizes)) ** 2
        short, long = (
            compute_decayed_counts(matrix.items, baskets.ages[rows], half_life, item_count)
            for half_life in _TREND_HALF_LIVES
        )
        expected = long * (short.sum() / max(long.sum(), 1e-9))
        self._trend = _TREND_WEIGHT * np.log((short + 1) / (expected + 1))

    def compute_scores(self, items: np.ndarray, user: int = -1) -> np.ndarray:
        """Return the [items] float32 log odds of being added to a basket, up to a constant.

        Args:
            items: The basket's item indices.
            user: The index of the user whose earlier purchases get higher scores, or -1 for none.
        """
        sums = self._squared_prior * np.float32(max(len(items), 1))
        np.add.at(sums, self._targets[items].ravel(), self._squared_affinities[items].ravel())
        scores = np.log(sums, out=sums)
        scores += self._trend
        if user >= 0:
            start, stop = self._baskets.users.searchsorted(np.array([user, user + 1], np.int32))
            own = self._baskets.items.take_users(slice(start, stop)).compact()
            weights = self._recency[start:stop]
            counts = np.bincount(own.items, weights.repeat(own.count_per_user()))
            shares = counts[own_items := np.flatnonzero(counts)] / (weights.sum() + 1)
            scores[own_items] += _USER_WEIGHT * np.log1p(_USER_SHARE_SCALE * shares)
        return scores
