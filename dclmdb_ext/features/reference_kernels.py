"""NumPy and SciPy fallbacks for the kernels in csrc/requests, used if they are not compiled."""

import sys
from typing import Any

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, encode_pair_keys, is_in_sorted
from dclmdb_ext.model.vector_index import SearchBackend

_BLOCK_SIZE = 1 << 22  # the number of similarities in memory at once


def get_kernels(backend: SearchBackend) -> Any:
    """Return the compiled kernels of `backend`, or else this module."""
    return backend.kernels or sys.modules[__name__]


def convert_neighbours_to_csr(targets: np.ndarray, weights: np.ndarray) -> Any:
    """Return the [items, items] SciPy matrix of [items, width] neighbour arrays."""
    from scipy.sparse import csr_array

    item_count, width = targets.shape
    # If `indptr` had a wider dtype, SciPy would upcast and copy `targets`.
    indptr = np.arange(item_count + 1, dtype=np.int32 if targets.size < 2**31 else None) * width
    return csr_array((weights.ravel(), targets.ravel(), indptr), (item_count, item_count))


def rank_entries(
    rows: np.ndarray, items: np.ndarray, scores: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the entries that are among their row's k best, and their ranks."""
    order = np.lexsort([items, -scores, rows])
    ranks = np.arange(len(order)) - rows[order].searchsorted(rows[order])
    return order[ranks < k], ranks[ranks < k]


def _mark_eligible(
    rows: np.ndarray, items: np.ndarray, excluded: InteractionMatrix, item_filter: np.ndarray | None
) -> np.ndarray:
    keys = encode_pair_keys(rows, items)
    is_eligible = (items >= 0) & ~is_in_sorted(keys, excluded.compact().get_pair_keys())
    return is_eligible if item_filter is None else is_eligible & item_filter[items]


def find_neighbours(
    baskets: InteractionMatrix,
    item_baskets: InteractionMatrix,
    basket_weights: np.ndarray,
    target_scales: np.ndarray,
    width: int,
    threads: int,
    sources: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return [sources, width] targets and weights, by the weighted count of shared baskets.

    `item_baskets` has a row for each of the int32 `sources`, which default to all items.
    """
    item_count = len(target_scales)
    sources = np.arange(item_count, dtype=np.int32) if sources is None else sources
    by_source = item_baskets.to_csr(baskets.user_count, basket_weights[item_baskets.items])
    by_target = baskets.to_csr(item_count, np.ones(len(baskets.items), np.float32))
    targets = np.repeat(sources[:, None], width, 1)
    weights, chunk_size = np.zeros(targets.shape, np.float32), _BLOCK_SIZE // item_count + 1
    for start in range(0, len(sources), chunk_size):
        shared = (by_source[start : start + chunk_size] @ by_target).tocoo()
        is_off_diagonal = sources[shared.row + start] != shared.col
        rows, items = shared.row[is_off_diagonal] + start, shared.col[is_off_diagonal]
        scores = shared.data[is_off_diagonal] * target_scales[items]
        kept, ranks = rank_entries(rows, items, scores, width)
        targets[rows[kept], ranks], weights[rows[kept], ranks] = items[kept], scores[kept]
    return targets, weights


def retrieve_by_history(
    positives: InteractionMatrix,
    entry_weights: np.ndarray,
    neighbours: tuple[np.ndarray, np.ndarray] | None,
    excluded: InteractionMatrix,
    item_filter: np.ndarray | None,
    item_count: int,
    k: int,
    threads: int,
) -> np.ndarray:
    """Return the [queries, k] top items by weighted similarity to the history.

    Without `neighbours`, the history's own items are ranked by their weights.
    """
    sums = positives.to_csr(item_count, entry_weights)
    sums = (sums if neighbours is None else sums @ convert_neighbours_to_csr(*neighbours)).tocoo()
    mask = (sums.data > 0) & _mark_eligible(sums.row, sums.col, excluded, item_filter)
    rows, items = sums.row[mask], sums.col[mask]
    kept, ranks = rank_entries(rows, items, sums.data[mask], k)
    result = np.full((positives.user_count, k), -1, np.int64)
    result[rows[kept], ranks] = items[kept]
    return result


def merge_candidates(
    proposals: list[np.ndarray],
    counts: list[int],
    excluded: InteractionMatrix,
    item_filter: np.ndarray | None,
    item_count: int,
    threads: int,
) -> np.ndarray:
    """Merge each source's top `count` eligible, distinct items into sorted rows padded with -1."""
    candidates = np.full((excluded.user_count, sum(counts)), -1, np.int32)
    for row in range(excluded.user_count):
        selected, row_excluded = np.zeros(0, np.int64), excluded.take_users(slice(row, row + 1))
        for source, count in zip(proposals, counts, strict=True):
            items = source[row % len(source)]
            items = items[(items < item_count) & ~np.isin(items, selected)]
            items = items[_mark_eligible(items * 0, items, row_excluded, item_filter)]
            first_indices = np.sort(np.unique(items, return_index=True)[1])
            selected = np.append(selected, items[first_indices[:count]])
        candidates[row, : len(selected)] = np.sort(selected)
    return candidates


def sum_shared_terms(
    history: InteractionMatrix,
    first_weights: np.ndarray,
    second_weights: np.ndarray,
    item_terms: InteractionMatrix,
    term_values: np.ndarray,
    term_attributes: np.ndarray,
    attribute_count: int,
    candidates: np.ndarray,
    threads: int,
) -> np.ndarray:
    """Return [queries, n, attributes, 2] products of a candidate's terms with the history's."""
    terms = item_terms.to_csr(len(term_attributes), term_values)
    attributes = np.eye(attribute_count, dtype=np.float32)[term_attributes]
    sums = np.zeros((*candidates.shape, attribute_count, 2), np.float32)
    for index, weights in enumerate((first_weights, second_weights)):
        profiles = history.to_csr(terms.shape[0], weights) @ terms
        for row, items in enumerate(candidates):
            products = terms[items] @ (attributes * profiles[[row]].toarray().T)
            sums[row, ..., index] = products * (items >= 0)[:, None]
    return sums


def find_entries(matrix: InteractionMatrix, candidates: np.ndarray, threads: int) -> np.ndarray:
    """Return the index of each candidate among the entries of its row of `matrix`, or -1."""
    keys = encode_pair_keys(np.arange(len(candidates))[:, None], candidates)
    entry_keys = matrix.get_pair_keys()
    return np.where(is_in_sorted(keys, entry_keys), entry_keys.searchsorted(keys), -1)


def compute_embedding_features(
    positives: InteractionMatrix,
    users: np.ndarray,
    items: np.ndarray,
    inverse_norms: np.ndarray,
    candidates: np.ndarray,
    max_compared: int,
    threads: int,
) -> np.ndarray:
    """Return [queries, n, 2]: the inner product, and the largest cosine with the history, or 0."""
    features = np.zeros((*candidates.shape, 2), np.float32)
    for row, columns in enumerate(candidates):
        history = positives.items[slice(*positives.indptr[row : row + 2])]
        sample, vectors = history[:: max(-(-len(history) // max_compared), 1)], items[columns]
        max_products = (vectors @ items[sample].T * inverse_norms[sample]).max(1, initial=0)
        features[row] = np.column_stack(
            [vectors @ users[row], max_products * inverse_norms[columns]]
        )
    return features


def compute_neighbour_features(
    positives: InteractionMatrix,
    uniform_weights: np.ndarray,
    recent_weights: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    threads: int,
) -> np.ndarray:
    """Return [queries, n, 3] log-summed similarities: per history weighting, and over two hops."""
    features = np.zeros((*candidates.shape, 3), np.float32)
    for row, columns in enumerate(candidates):
        entries = slice(*positives.indptr[row : row + 2])
        history = positives.items[entries]
        uniform, recent = (
            np.bincount(
                targets[history].ravel(),
                (weights[history] * x[entries, None]).ravel(),
                len(targets),
            )
            for x in (uniform_weights, recent_weights)
        )
        two_hop = (weights[columns] * uniform[targets[columns]]).sum(1)
        features[row] = np.log1p([uniform[columns], recent[columns], two_hop]).T
    return features


def concatenate_features(
    blocks: list[np.ndarray], candidates: np.ndarray, threads: int
) -> np.ndarray:
    """Broadcast and join [queries or 1, n or 1, width] blocks. Padding candidates get zeros."""
    expanded = [np.broadcast_to(block, (*candidates.shape, block.shape[-1])) for block in blocks]
    return np.where(candidates[..., None] >= 0, np.concatenate(expanded, -1), np.float32(0))
