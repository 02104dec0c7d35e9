"""Detects fee items, such as postage, which occur in an unusually large share of orders."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.baskets import Baskets
from dclmdb_ext.data.interactions import encode_pair_keys

# Minimum users per group, and minimum orders per buyer of an item.
_MIN_USER_COUNT, _MIN_ORDER_COUNT = 10, 3
# On three shops' logs, postage has a share of 0.69, and no product has more than 0.27.
_MIN_SHARE = 0.45
_MIN_RATIO, _MAX_FEE_COUNT = 2, 5  # the ratio is to the share of the sixth most frequent item


class Fee(NamedTuple):
    item: int
    share: float  # the fraction of the group's orders that contain the item
    user_count: int  # the number of users in the group
    context: int | None  # the group's context; -1 for all users, and None for the item's buyers


def find_fees(baskets: Baskets, item_count: int) -> list[Fee]:
    """Return the distinct fee items, searching all users, each context and each item's buyers."""
    fees: dict[int, Fee] = {}
    for shares, user_counts, context in _iterate_groups(baskets, item_count):
        ranked = np.argsort(-shares, kind="stable")[: _MAX_FEE_COUNT + 1]
        typical_share = shares[ranked[-1]]
        for item in ranked.tolist():
            if shares[item] >= max(_MIN_SHARE, _MIN_RATIO * typical_share):
                fee = Fee(item, float(shares[item]), int(user_counts[item]), context)
                fees.setdefault(item, fee)
    return list(fees.values())


def _iterate_groups(
    baskets: Baskets, item_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray, int | None]]:
    """Yield each item's share of a group's orders, the group's size, and `Fee.context`."""
    groups = {-1: np.arange(len(baskets.users))}
    if (contexts := baskets.contexts) is not None:
        sizes = np.bincount(contexts)
        largest = np.argsort(-sizes, kind="stable")[:100].tolist()
        groups |= {context: np.flatnonzero(contexts == context) for context in largest}
    for context, rows in groups.items():
        user_count = len(np.unique(baskets.users[rows]))
        if user_count >= _MIN_USER_COUNT and len(rows) >= _MIN_USER_COUNT * _MIN_ORDER_COUNT:
            orders = baskets.items.take_users(rows)
            # A fee is charged with a product, so single-item orders are excluded.
            orders = orders.select(((sizes := orders.count_per_user()) > 1).repeat(sizes))
            shares = orders.count_per_item(item_count) / len(rows)
            yield shares, np.broadcast_to(user_count, item_count), context
    yield *_compute_buyer_shares(baskets, item_count), None


def _compute_buyer_shares(baskets: Baskets, item_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each item's mean reorder rate over its buyers, and its number of buyers.

    A buyer's reorder rate is the fraction of their other orders that also contain the item.
    """
    matrix, order_counts = baskets.items, np.bincount(baskets.users)
    matrix = matrix.select(((sizes := matrix.count_per_user()) > 1).repeat(sizes))
    users = baskets.users[matrix.get_row_indices()]
    keys = encode_pair_keys(users, matrix.items)[order_counts[users] >= _MIN_ORDER_COUNT]
    keys, counts = np.unique(keys, return_counts=True)
    items, shares = keys & 0xFFFFFFFF, (counts - 1) / (order_counts[keys >> 32] - 1)
    buyer_counts = np.bincount(items, minlength=item_count)
    means = np.bincount(items, shares, item_count) / np.maximum(buyer_counts, 1)
    return means * (buyer_counts >= _MIN_USER_COUNT), buyer_counts
