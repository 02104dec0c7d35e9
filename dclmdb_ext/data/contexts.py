"""Builds the user attributes and the request context of held-out queries."""

from collections.abc import Mapping

import numpy as np

from dclmdb_ext.data.dataset import Dataset, HeldOut
from dclmdb_ext.data.interactions import InteractionMatrix, build_indptr, encode_pair_keys

Context = Mapping[str, str]  # cells by the name of a context column or of a user attribute
_MAX_CONTEXTS_PER_USER = 3


def build_held_out_contexts(
    dataset: Dataset, held_out: HeldOut, users: np.ndarray, items: np.ndarray | None = None
) -> list[Context] | None:
    """Returns each user's attributes with the context of one of their held-out positives.

    Args:
        dataset: The training data.
        held_out: The validation or test part that follows `dataset`.
        users: Indices of users with held-out positives.
        items: One held-out positive item per user. Defaults to each user's lowest item index.

    Returns:
        A context for each of `users`, or None if the data has neither attributes nor contexts.
    """
    attributes, preprocessing = dataset.user_attributes, dataset.preprocessing
    if attributes is None and held_out.contexts is None:
        return None
    contexts = [attributes.get_row(user) if attributes else {} for user in users.tolist()]
    if held_out.contexts is not None:
        entries = held_out.ground_truth.indptr[users]
        if items is not None:
            keys = held_out.ground_truth.get_pair_keys()
            entries = keys.searchsorted(encode_pair_keys(users, items))
        codes = held_out.contexts.take(entries, mode="clip").tolist()
        for context, code in zip(contexts, codes, strict=True):
            cells = zip(preprocessing.context_columns, preprocessing.contexts[code], strict=True)
            context.update({name: cell for name, cell in cells if cell})
    return list(contexts)


def group_targets_by_context(
    held_out: HeldOut, users: np.ndarray
) -> tuple[np.ndarray, InteractionMatrix]:
    """Groups held-out positives into one query per user and context.

    Returns each query's user and positives, for at most `_MAX_CONTEXTS_PER_USER` contexts per user.
    """
    if held_out.contexts is None:
        return users, held_out.ground_truth.take_users(users)
    targets = held_out.ground_truth._replace(times=held_out.contexts).take_users(users)
    assert targets.times is not None
    keys, queries = np.unique(
        encode_pair_keys(targets.get_row_indices(), targets.times), return_inverse=True
    )
    rows = keys >> 32
    order = np.lexsort([-np.bincount(queries), rows])
    ranks = np.arange(len(rows)) - build_indptr(rows, len(users))[rows]
    kept = np.sort(order[ranks < _MAX_CONTEXTS_PER_USER])
    grouped = InteractionMatrix.from_pairs(queries, targets.items, len(keys))
    return users[rows[kept]], grouped.take_users(kept)
