"""Propagates a change in some items' popularity to the other rows of a neighbour table."""

from typing import NamedTuple

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.splicing import find_rows_with_items

_TIE_TOLERANCE = np.float32(1 + 1e-5)  # covers the rounding of a rescaled weight
_CHUNK_ROW_COUNT = 2048


class RescaledRows(NamedTuple):
    rows: np.ndarray
    targets: np.ndarray  # [rows, width]
    weights: np.ndarray
    stale_rows: np.ndarray  # other rows, whose set of neighbours may have changed


def rescale_columns(
    targets: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    positives: InteractionMatrix,
    skipped_rows: np.ndarray,
) -> RescaledRows:
    """Multiply each weight by its target's factor, in the rows that have any such target.

    A table omits each item's weaker neighbours. A full row is therefore stale if a weight falls to
    the row's minimum, and any row is stale if a factor above 1 may add a neighbour to it.

    Args:
        targets: [earlier items, width] int32.
        weights: The same shape as `targets`, descending in each row.
        factors: [items] float32, mostly 1.
        positives: The current positives.
        skipped_rows: Rows that the caller recomputes, including those of all new items.
    """

    def mark_cooccurring(is_selected: np.ndarray) -> np.ndarray:
        mask = np.zeros(len(factors), bool)
        if len(items := np.flatnonzero(is_selected)):
            users = find_rows_with_items(positives, items, len(factors))
            mask[positives.drop_values().take_users(users).items] = True
            mask[skipped_rows] = False
        return mask

    is_stale = mark_cooccurring(factors > 1)
    candidates = np.flatnonzero(mark_cooccurring(is_reduced := factors < 1) & ~is_stale)
    parts = []
    for rows in np.array_split(candidates, len(candidates) // _CHUNK_ROW_COUNT + 1):
        items, old_weights = targets[rows], weights[rows]
        is_changed = is_reduced.take(items) & (old_weights > 0)
        new_weights = old_weights * factors.take(items)
        is_uncertain = (is_changed & (new_weights <= old_weights[:, -1:] * _TIE_TOLERANCE)).any(1)
        is_stale[rows[is_uncertain]] = True
        is_kept = is_changed.any(1) & ~is_uncertain
        rows, items, new_weights = rows[is_kept], items[is_kept], new_weights[is_kept]
        unsorted = np.flatnonzero((new_weights[:, 1:] > new_weights[:, :-1]).any(1))
        order = unsorted[:, None], np.argsort(-new_weights[unsorted], 1, kind="stable")
        items[unsorted], new_weights[unsorted] = items[order], new_weights[order]
        parts.append((rows, items, new_weights))
    rows, items, new_weights = map(np.concatenate, zip(*parts, strict=True))
    return RescaledRows(rows, items, new_weights, np.flatnonzero(is_stale))
