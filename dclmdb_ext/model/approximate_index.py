"""Approximate search over a stored `SearchIndex`; see csrc/requests/inverted_lists.h."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import Bias, LazyBias
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.vector_index import SearchBackend, TopKResult

_MIN_SCAN_PER_RESULT = 10
_MAX_EXACT_BUDGETS = 4  # search is exact if a filter allows at most this multiple of `budget` items
_MAX_FILTERED_SHARE = 0.9  # `filter_factor` applies only up to this share of allowed rows
# Further boosts share one region, which bounds the search time.
_MAX_BOOST_REGIONS = 4


class SearchSpace(NamedTuple):
    """The vectors that an index searches, with the same rows as its `SearchIndex`."""

    vectors: np.ndarray  # [rows, d] float32
    sort_keys: np.ndarray  # [rows]: a typical bias, which orders the rows within a cluster
    row_scales: np.ndarray | None = None  # [rows] float32 factors of the vectors
    item_rows: np.ndarray | None = None  # [items] int32, each item's row or -1; None for identity


class ApproximateIndex:
    """A `VectorIndex` that scans a fraction of the items. Its 8-bit lists are built on first use.

    A dense bias requests exact search, and a `LazyBias` approximate search.

    Attributes:
        scan_share: The share of the rows to scan for a list of up to `FIRST_BLOCK_SIZE` items.
        distant_scan_share: Replaces `scan_share` if a filter excludes the query's nearest items.
        filter_factor: Multiplies `scan_share` under any other filter.
    """

    def __init__(
        self,
        index: SearchIndex,
        scan_share: float,
        backend: SearchBackend,
        build_space: Callable[[], SearchSpace],
        filter_factor: float = 1.0,
    ) -> None:
        self.scan_share, self.distant_scan_share = scan_share, index.distant_scan_share
        self.filter_factor = filter_factor
        self._index, self._build_space = index, build_space
        # The backend owns this index, and a cycle would keep a replaced model in memory.
        self._backend: SearchBackend = weakref.proxy(backend)
        self._columns: dict[int, tuple[np.ndarray, Any]] = {}

    @property
    def native(self) -> Any:
        return self._backend.get_exact_index(self._index.vectors).native

    @property
    def budget(self) -> int:
        """The initial number of items to scan. A search scans more if scores are nearly equal."""
        return math.ceil(self.scan_share * len(self._index.assignments))

    def search(
        self, embeddings: np.ndarray, k: int, biases: Bias, excluded: InteractionMatrix
    ) -> TopKResult:
        if isinstance(biases, LazyBias):
            return self.search_lists(embeddings, k, biases, excluded)
        index = self._backend.get_exact_index(self._index.vectors)
        return index.search(embeddings, k, biases, excluded)

    def search_lists(
        self,
        embeddings: np.ndarray,
        k: int,
        biases: LazyBias,
        excluded: InteractionMatrix,
        seeds: InteractionMatrix | None = None,
        first_block_size: int = FIRST_BLOCK_SIZE,
    ) -> TopKResult:
        """Like `search`. A list is shorter than k only if fewer items are eligible.

        Args:
            embeddings: [queries, d] float32.
            k: The length of a list.
            biases: [biases, items]. Search is exact if a filter allows at most `budget` items.
            excluded: The items to exclude from each query's list.
            seeds: Items that each query always scans. Their weights are added to their scores.
            first_block_size: If `k` exceeds this, `budget` is scaled by `k / first_block_size`.
        """
        columns, weights = [], []
        for weight, values in biases.columns:
            rows = values.reshape(-1, values.shape[-1])
            for index, row in enumerate(rows):
                columns.append(self._get_column(row))
                weights.append(
                    [weight * (len(rows) == 1 or x == index) for x in range(len(biases))]
                )
        mask, boosted = biases.is_allowed, biases.list_favoured_masks()
        if len(boosted) > _MAX_BOOST_REGIONS:
            last = _MAX_BOOST_REGIONS - 1
            boosted[last:] = [functools.reduce(np.logical_or, boosted[last:])]
        size = biases.shape[-1] if mask is None else np.count_nonzero(mask)
        regions = [(mask, size)]
        for region in boosted if mask is None else (x & mask for x in boosted):
            if 0 < (count := np.count_nonzero(region)) < size:
                regions.append((region, count))
        depth = max(k, first_block_size)
        scale = len(self._index.assignments) * depth / first_block_size
        budget = scale * self.scan_share
        if mask is not None and size <= _MAX_EXACT_BUDGETS * budget:
            budget = max(budget, size)
        elif size < _MAX_FILTERED_SHARE * len(self._index.assignments):
            budget *= self.filter_factor
        budgets = math.ceil(budget), math.ceil(scale * self.distant_scan_share)
        return TopKResult(
            *self._lists.search(
                embeddings,
                columns,
                np.array(weights, np.float32).reshape(-1, len(biases)).T.copy(),
                *(biases.terms, regions, excluded, seeds),
                *(k, *budgets, _MIN_SCAN_PER_RESULT * depth, self._backend.threads),
            )
        )

    def _get_column(self, values: np.ndarray) -> Any:
        # The cache key is the array's memory address, because each request has its own view of a
        # long-lived array. The cache entry keeps that array alive.
        if (entry := self._columns.get(address := values.ctypes.data)) is None:
            entry = self._columns[address] = values, self._lists.create_column(values)
        return entry[1]

    @functools.cached_property
    def _lists(self) -> Any:
        space, index = self._build_space(), self._index
        lists_type, cluster_count = self._backend.kernels.InvertedLists, len(index.centroids)
        block_size, keys = lists_type.BLOCK_SIZE, space.sort_keys.astype(float)
        # Sort by cluster. The fractional term orders each cluster's rows by descending sort key.
        rows = np.argsort(
            index.assignments + (keys.max() - keys) / (2 * np.ptp(keys) + 1), kind="stable"
        )
        sizes = np.bincount(index.assignments, minlength=cluster_count)
        block_counts = -(-sizes // block_size)
        padding = block_counts * block_size - sizes
        slots = np.full((block_counts.sum(), block_size), -1, np.int32)
        if space.item_rows is not None:
            items, row_items = np.flatnonzero(space.item_rows >= 0), np.empty_like(rows)
            row_items[space.item_rows[items]] = items
            rows = row_items[rows]
        slots.reshape(-1)[np.arange(len(rows)) + (padding.cumsum() - padding).repeat(sizes)] = rows
        clusters = np.arange(cluster_count, dtype=np.int32).repeat(block_counts)
        return lists_type(
            space.vectors, space.row_scales, space.item_rows, slots, clusters, cluster_count
        )
