"""Per-user accuracy metrics, and aggregate exposure metrics. Define a new metric here."""

import functools
from collections.abc import Callable

import numpy as np

from dclmdb_ext.data.interactions import (
    InteractionMatrix,
    build_indptr,
    encode_pair_keys,
    filter_indptr,
)

Metrics = dict[str, float | None]

NOT_RANKED = np.iinfo(np.int32).max  # the rank of a relevant item that is not in the list
# Each band covers a third of the training interactions, in descending order of item popularity.
POPULARITY_BANDS = ("head", "middle", "tail")
_MAX_CHUNK_ENTRIES = 1 << 18


def find_ranks(lists: np.ndarray, ground_truth: InteractionMatrix) -> np.ndarray:
    """Finds the rank of each relevant item in its user's list.

    Args:
        lists: Item indices of shape [users, k], padded with -1.
        ground_truth: The relevant items of the same users.

    Returns:
        The 0-based ranks, or `NOT_RANKED`, with shape [len(ground_truth.items)].
    """
    ranks = np.full(len(ground_truth.items), NOT_RANKED, np.int32)
    row_indices = ground_truth.get_row_indices()
    lists, k = lists.astype(np.int32), lists.shape[1]
    chunk_size = max(_MAX_CHUNK_ENTRIES // max(k, 1), 1)
    for start in range(0, len(ranks), chunk_size):
        chunk = slice(start, start + chunk_size)
        is_match = lists.take(row_indices[chunk], 0) == ground_truth.items[chunk, None]
        flat_indices = np.flatnonzero(is_match)
        ranks[chunk][flat_indices // k] = flat_indices % k
    return ranks


class Hits:
    """The relevant items in each user's top k, sorted by user and then by rank."""

    def __init__(
        self,
        ranks: np.ndarray,
        ground_truth: InteractionMatrix,
        k: int,
        item_weights: np.ndarray | None = None,
    ) -> None:
        """Selects the ranks below `k`.

        Args:
            ranks: The rank of each entry of `ground_truth`.
            ground_truth: The relevant items; every user must have at least one.
            k: The cutoff.
            item_weights: The weights for balanced recall, with shape [items].
        """
        self.k, self.relevant_counts = k, ground_truth.count_per_user()
        self._ground_truth, self._item_weights = ground_truth, item_weights
        is_hit = ranks < k
        users, ranks = ground_truth.get_row_indices()[is_hit], ranks[is_hit]
        order = np.argsort(encode_pair_keys(users, ranks))
        self.users, self.ranks = users[order], ranks[order]
        self.items = ground_truth.items[is_hit][order]

    @functools.cached_property
    def cumulative_counts(self) -> np.ndarray:
        """For each hit, the number of its user's hits up to and including it."""
        offsets = build_indptr(self.users, len(self.relevant_counts))
        return np.arange(len(self.users)) - offsets[self.users] + 1

    def sum_by_user(self, values: np.ndarray | None = None) -> np.ndarray:
        """Sums `values` of shape [hits] for each user; without `values`, counts the hits."""
        return np.bincount(self.users, values, len(self.relevant_counts)).astype(float)

    def compute_ndcg_terms(self) -> np.ndarray:
        """Returns each hit's contribution to its user's NDCG, with shape [hits]."""
        ideal_counts = np.minimum(self.relevant_counts, self.k)
        ideal_dcg = (1 / np.log2(np.arange(ideal_counts.max(initial=0)) + 2)).cumsum()
        return 1 / np.log2(self.ranks + 2.0) / ideal_dcg[ideal_counts[self.users] - 1]

    def compute_average_precision(self) -> np.ndarray:
        """Returns each user's average precision, normalised by min(k, relevant items)."""
        precisions = self.cumulative_counts / (self.ranks + 1)
        return self.sum_by_user(precisions) / np.minimum(self.relevant_counts, self.k)

    def compute_subset_recall(self, item_mask: np.ndarray) -> np.ndarray:
        """Returns the recall of the items in `item_mask`, for users with such a relevant item."""
        truth = self._ground_truth
        counts = np.diff(filter_indptr(truth.indptr, item_mask[truth.items]))
        return self.sum_by_user(item_mask[self.items])[counts > 0] / counts[counts > 0]

    def compute_balanced_recall(self) -> np.ndarray | None:
        """Returns each user's recall weighted by `item_weights`, or None without weights."""
        if (weights := self._item_weights) is None:
            return None
        totals = np.add.reduceat(weights[self._ground_truth.items], self._ground_truth.indptr[:-1])
        return self.sum_by_user(weights[self.items]) / totals


ACCURACY_METRICS: dict[str, Callable[[Hits], np.ndarray | None]] = {
    "recall": lambda hits: hits.sum_by_user() / hits.relevant_counts,
    "hr": lambda hits: np.minimum(hits.sum_by_user(), 1),
    "ndcg": lambda hits: hits.sum_by_user(hits.compute_ndcg_terms()),
    "precision": lambda hits: hits.sum_by_user() / hits.k,
    "map": Hits.compute_average_precision,
    "mrr": lambda hits: hits.sum_by_user((hits.cumulative_counts == 1) / (hits.ranks + 1)),
    "balanced_recall": Hits.compute_balanced_recall,
}


def compute_iou(lists: np.ndarray, other_lists: np.ndarray) -> np.ndarray:
    """Computes the intersection over union of two lists per user.

    Args:
        lists: Item indices of shape [users, k], padded with -1.
        other_lists: Item indices in the same format as `lists`, possibly with a different k.

    Returns:
        An array of shape [users].
    """
    merged = np.sort(np.hstack([lists, other_lists], dtype=np.int32))
    intersection = np.count_nonzero((merged[:, 1:] == merged[:, :-1]) & (merged[:, 1:] >= 0), 1)
    union = (lists >= 0).sum(1) + (other_lists >= 0).sum(1) - intersection
    return intersection / np.maximum(union, 1)


def compute_exposure_metrics(
    exposure_counts: np.ndarray,
    hit_counts: np.ndarray,
    relevant_counts: np.ndarray,
    popularity: np.ndarray,
) -> Metrics:
    """Computes coverage, the Gini index, mean popularity and the metrics of each band.

    Args:
        exposure_counts: The number of lists that contain each item, with shape [items].
        hit_counts: The number of hits of each item.
        relevant_counts: The number of held-out interactions of each item.
        popularity: The number of training interactions of each item.

    Returns:
        The metrics by name, without a cutoff. A band with no held-out item has a recall of None.
    """
    item_count, total = len(exposure_counts), max(int(exposure_counts.sum()), 1)
    gini_weights = 2 * np.arange(1.0, item_count + 1) - item_count - 1
    metrics: Metrics = {
        "coverage": np.count_nonzero(exposure_counts) / item_count,
        "gini": float((gini_weights * np.sort(exposure_counts)).sum() / (item_count * total)),
        "mean_popularity": float((exposure_counts * popularity.astype(float)).sum() / total),
    }
    bands = _assign_popularity_bands(popularity)
    for index, band in enumerate(POPULARITY_BANDS):
        in_band = bands == index
        relevant_count = relevant_counts[in_band].sum()
        recall = float(hit_counts[in_band].sum() / relevant_count) if relevant_count else None
        metrics[f"{band}_recall"] = recall
        metrics[f"{band}_share"] = int(exposure_counts[in_band].sum()) / total
    return metrics


def _assign_popularity_bands(popularity: np.ndarray) -> np.ndarray:
    """Returns each item's index in `POPULARITY_BANDS`."""
    order = np.argsort(-popularity, kind="stable")
    counts, bands = popularity[order].astype(float), np.empty(len(order), int)
    preceding_share = (counts.cumsum() - counts) / max(counts.sum(), 1)
    bands[order] = np.minimum(preceding_share * len(POPULARITY_BANDS), len(POPULARITY_BANDS) - 1)
    return bands
