"""Ranks long lists in blocks of fixed sizes, so that a shorter list is a prefix of a longer one.

A candidate stage or an approximate index reads more items for a larger k, which can change the top
of its list. Here each block is ranked with a k that does not depend on the length of the list.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.base_scorer import BaseScorer
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, find_item_filter
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.vector_index import TopKResult


def iterate_later_block_sizes(item_count: int) -> Iterator[int]:
    """Yield the sizes of the blocks after the first. They end at ranks 300, 1,000, 3,000, ..."""
    for scale in itertools.count():
        for multiple in (2, 7):
            yield min(multiple * FIRST_BLOCK_SIZE * 10**scale, item_count)


def rank_in_blocks(scorer: BaseScorer, queries: QueryBatch, k: int, biases: Bias) -> TopKResult:
    """Like `scorer.rank_items`, with lists that are prefix-consistent and complete.

    Scores descend within a block, but a block's first score can exceed the previous block's last.
    """
    if scorer.is_exhaustive and type(biases) is np.ndarray:
        return scorer.rank_items(queries, k, biases)
    first = scorer.rank_items(queries, min(k, FIRST_BLOCK_SIZE), biases)
    # A single list is checked without NumPy, whose call overhead would add request latency.
    if k <= FIRST_BLOCK_SIZE and (
        first.items.item(-1) >= 0 if first.items.size == k else -1 not in first.items[..., -1]
    ):
        return first
    result = TopKResult.merge([TopKResult(*(x[..., :0] for x in first))], k)  # all padding
    for array, block in zip(result, first, strict=True):
        array[..., : block.shape[-1]] = block
    for bias, scores, items in zip(biases, *result, strict=True):
        _fill_lists(scorer, queries, bias, items, scores)
    return result


def search_in_blocks(
    search: Callable[[int, InteractionMatrix], TopKResult],
    k: int,
    excluded: InteractionMatrix,
    item_count: int,
) -> TopKResult:
    """Like `search(k, excluded)`, for one bias, with lists that are prefix-consistent.

    `search` must return `k` items unless fewer are eligible.
    """
    blocks = [search(min(k, FIRST_BLOCK_SIZE), excluded)]
    length, block_sizes = FIRST_BLOCK_SIZE, iterate_later_block_sizes(item_count)
    while length < k:
        rows, ranks = np.nonzero((items := blocks[-1].items[0]) >= 0)
        if not len(rows):
            blocks.append(TopKResult.merge(blocks[-1:], k - length))  # all padding
            break
        excluded = excluded.merge(
            InteractionMatrix.from_pairs(rows, items[rows, ranks], len(items))
        )
        blocks.append(search(block_size := next(block_sizes), excluded))
        length += block_size
    return TopKResult(*(np.concatenate(x, -1)[..., :k] for x in zip(*blocks, strict=True)))


def _fill_lists(
    scorer: BaseScorer, queries: QueryBatch, bias: Bias, items: np.ndarray, scores: np.ndarray
) -> None:
    """Replace the padding of [queries, k] `items` and `scores` with any remaining items."""
    k, lengths = items.shape[1], np.count_nonzero(items >= 0, 1)
    if (item_filter := find_item_filter(bias[None])) is not None:
        max_length = min(k, np.count_nonzero(item_filter))
    else:
        max_length = min(k, len(bias))
    rows = np.flatnonzero((lengths > 0) & (lengths < max_length))
    for block_size in iterate_later_block_sizes(scorer.item_count):
        if not len(rows):
            return
        batch, listed_rows = queries.take(rows), np.arange(len(rows)).repeat(lengths[rows])
        listed = InteractionMatrix.from_pairs(listed_rows, (x := items[rows])[x >= 0], len(rows))
        batch = batch.replace_exclusions(batch.history.excluded_items.merge(listed))
        block = scorer.rank_items(batch, block_size, bias[None])
        counts = np.minimum(np.count_nonzero(block.items[0] >= 0, 1), k - lengths[rows])
        source_rows, ranks = np.nonzero(np.arange(block_size) < counts[:, None])
        targets = rows[source_rows], lengths[rows][source_rows] + ranks
        scores[targets], items[targets] = (x[0, source_rows, ranks] for x in block)
        lengths[rows] += counts
        rows = rows[(counts > 0) & (lengths[rows] < k)]
