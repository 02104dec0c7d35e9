"""Intra-list diversity, computed only from training data so that methods are comparable."""

from typing import Any

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.sharding import concatenate_rows
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup

MAX_LIST_COUNT = 256
_MAX_POSITIVE_COUNT = 1_000_000  # a larger log is subsampled by user


def build_item_user_matrix(
    train: InteractionMatrix, item_count: int, group: ProcessGroup = SINGLE_PROCESS
) -> Any:
    """Return a sparse [items, users] matrix of the positives, with rows of unit length or zero."""
    stride = (group.compute_sum(int(train.count_per_user().sum())) - 1) // _MAX_POSITIVE_COUNT + 1
    train = train.drop_values().take_users(np.arange(0, train.user_count, max(stride, 1)))
    train = concatenate_rows(group.all_gather(train))
    values = train.count_per_item(item_count)[train.items].astype(np.float32) ** -0.5
    return train.to_csr(item_count, values).T.tocsr()


def compute_intra_list_diversity(lists: np.ndarray, item_users: Any) -> float | None:
    """Return the mean over lists of 1 minus the mean pairwise cosine similarity of the items.

    Args:
        lists: [lists, k] item indices, padded with -1. Lists of fewer than two items are skipped.
        item_users: The result of `build_item_user_matrix`.

    Returns:
        A value from 0 to 1, or None if no list has two items.
    """
    lengths = np.count_nonzero(is_item := lists >= 0, 1)
    if not (has_pairs := lengths > 1).any():
        return None
    items = lists[is_item]
    matrix = InteractionMatrix(np.append(0, lengths.cumsum()), items)
    members = matrix.to_csr(item_users.shape[0], np.ones(len(items), np.float32))
    sums = members @ item_users
    sums.data **= 2
    # The squared norm of a sum of unit vectors is their number plus the cosines of all pairs.
    cosine_sums = sums.sum(1) - members @ (np.diff(item_users.indptr) > 0)
    return float(1 - (cosine_sums[has_pairs] / (lengths * (lengths - 1))[has_pairs]).mean())
