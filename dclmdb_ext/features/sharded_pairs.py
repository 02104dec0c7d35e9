"""Exact top-k item-item tables, from users who are sharded across ranks."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.sharding import concatenate_rows
from dclmdb_ext.runtime.process_group import ProcessGroup

_MERGE_ROW_COUNT = 4096

Neighbours = tuple[np.ndarray, np.ndarray]  # [items, width] targets and weights, largest first
# Maps the baskets, each item's baskets and the baskets' weights to each item's neighbours.
NeighbourKernel = Callable[[InteractionMatrix, InteractionMatrix, np.ndarray], Neighbours]


def find_neighbours(
    kernel: NeighbourKernel,
    baskets: InteractionMatrix,
    basket_weights: np.ndarray,
    item_count: int,
    group: ProcessGroup,
) -> Neighbours:
    """Returns item neighbours over all ranks' baskets, equal to the single-process result.

    The baskets are repartitioned by item, so that rank r has all entries whose item index is r
    modulo the rank count. Each rank in turn then broadcasts its items' baskets, and every rank
    finds the best targets for those items within its own partition.

    Args:
        kernel: Computes the neighbours on one rank.
        baskets: This rank's [baskets, items] matrix.
        basket_weights: [baskets] float32.
        item_count: The number of items.
        group: The process group.
    """
    if group.size == 1:
        return kernel(baskets, _transpose_matrix(baskets, item_count), basket_weights)
    owners, parts = baskets.items % group.size, []
    for rank in range(group.size):
        parts += group.gather(baskets.select(owners == rank), rank)
    partition, basket_weights = concatenate_rows(parts), group.concatenate(basket_weights)
    del owners, parts
    result: list[np.ndarray] = []
    for rank in range(group.size):
        own = _transpose_matrix(partition, item_count) if rank == group.rank else None
        tables = kernel(partition, group.broadcast_value(own, rank), basket_weights)
        result = result or list(tables)
        sources = np.arange(rank, item_count, group.size)
        for rows in np.split(sources, range(_MERGE_ROW_COUNT, len(sources), _MERGE_ROW_COUNT)):
            targets, weights = (np.hstack(group.all_gather(x[rows])) for x in tables)
            best = np.lexsort([targets, -weights])[:, : tables[0].shape[1]]
            result[0][rows], result[1][rows] = (
                np.take_along_axis(x, best, 1) for x in (targets, weights)
            )
    return result[0], result[1]


def _transpose_matrix(baskets: InteractionMatrix, item_count: int) -> InteractionMatrix:
    by_item = baskets.to_csr(item_count).tocsc()
    return InteractionMatrix(
        by_item.indptr.astype(np.int64), by_item.indices.astype(np.int32, copy=False)
    )


def reduce_scatter_rows(matrix: Any, group: ProcessGroup) -> Any:
    """Sums the ranks' SciPy CSR matrices. Rank r gets the rows r, r + ranks, and so on."""
    if group.size == 1:
        return matrix
    parts = []
    for rank in range(group.size):
        parts += group.gather(matrix[rank :: group.size], rank)
    return functools.reduce(operator.add, parts)


def all_gather_rows(rows: np.ndarray, group: ProcessGroup) -> np.ndarray:
    """Returns the table whose rows r, r + ranks, and so on are the `rows` of rank r."""
    if group.size == 1:
        return rows
    table = np.empty((group.compute_sum(len(rows)), *rows.shape[1:]), rows.dtype)
    for rank in range(group.size):
        table[rank :: group.size] = group.broadcast_value(rows, rank)
    return table
