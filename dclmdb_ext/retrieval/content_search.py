"""Candidate generation for cold-start items, in time independent of the cold-start item count.

The candidates are the best items by the content score's inner-product terms, plus its text
neighbour terms for the items that are linked to the query. The caller scores them exactly.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from dclmdb_ext.data.interactions import InteractionMatrix, build_indptr
from dclmdb_ext.model.approximate_index import ApproximateIndex, SearchSpace
from dclmdb_ext.model.components import FIRST_BLOCK_SIZE
from dclmdb_ext.model.lazy_bias import LazyBias
from dclmdb_ext.model.search_index import SearchIndex
from dclmdb_ext.model.user_encoders import normalize_rows, sum_rows
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.content import (
    ColdStartItemModel,
    ContentFeatures,
    compute_neighbour_signals,
)

# The numbers of candidates and of links scale with the index's budget, which validation selects.
_SCANNED_PER_CANDIDATE, _LINKS_PER_SCANNED = 32, 2
_MIN_CANDIDATE_COUNT, _MIN_LINKS_PER_ITEM = 2 * FIRST_BLOCK_SIZE, 8
_SHARE_BITS = 15
_SHARE_LEVELS = (1 << _SHARE_BITS) - 1


class NeighbourSimilarities(NamedTuple):
    """For each warm item, the cold-start rows that have it as a text neighbour, strongest first."""

    indptr: np.ndarray  # [warm items + 1]
    rows: np.ndarray
    shares: np.ndarray  # uint16: the link's fraction of its row's total, in 1 / `_SHARE_LEVELS`
    totals: np.ndarray  # [cold-start rows]

    @classmethod
    def from_content(cls, content: ContentFeatures, warm_count: int) -> Self:
        """Invert `content.neighbours`."""
        totals = content.normalizers[0]
        shares = content.cosines * content.cosines * content.cosines
        shares *= _SHARE_LEVELS / totals[:, None]
        levels = np.ceil(shares, out=shares).clip(0, _SHARE_LEVELS, out=shares).astype(np.uint16)
        del shares
        # One sort of packed keys orders the links by warm item, descending share and row.
        row_bits = len(totals).bit_length()
        keys = content.neighbours.astype(np.int64)
        keys <<= _SHARE_BITS
        keys |= _SHARE_LEVELS - levels
        keys <<= row_bits
        keys |= np.arange(len(keys))[:, None]
        (keys := keys[levels > 0]).sort()
        bounds = keys.searchsorted(np.arange(warm_count + 1) << (_SHARE_BITS + row_bits))
        rows = keys.astype(np.int32) & (1 << row_bits) - 1
        keys >>= row_bits
        return cls(bounds, rows, _SHARE_LEVELS - (keys.astype(np.uint16) & _SHARE_LEVELS), totals)

    def sum_similarities(
        self, history: InteractionMatrix, link_count: int, backend: SearchBackend
    ) -> InteractionMatrix:
        """Return each query's linked rows and their shares, from about `link_count` links."""
        parts = [
            backend.kernels.sum_similarities(
                *(self.indptr, self.rows, self.shares, len(self.totals), history.items[start:stop]),
                max(link_count // max(stop - start, 1), _MIN_LINKS_PER_ITEM),
            )
            for start, stop in itertools.pairwise(history.indptr.tolist())
        ]
        indptr = np.cumsum([0, *(len(rows) for rows, _ in parts)])
        rows, shares = map(np.concatenate, zip(*parts, strict=True))
        return InteractionMatrix(indptr, rows, shares / np.float32(_SHARE_LEVELS))


@dataclasses.dataclass(eq=False)
class ContentSearch:
    """The approximate searches over the cold-start items. Results are catalogue indices.

    Attributes:
        index: The stored index of `cold_start.content.vectors`.
        cold_start: The cold-start model.
        item_rows: [catalogue items] int32, each item's row in `cold_start`, or -1.
        warm_count: The number of items that the main scorer knows.
        backend: The kernels.
    """

    index: SearchIndex
    cold_start: ColdStartItemModel
    item_rows: np.ndarray
    warm_count: int
    backend: SearchBackend

    def __post_init__(self) -> None:
        def create_index(
            share: float | None, method: Callable[["ContentSearch"], SearchSpace]
        ) -> ApproximateIndex | None:
            build_space = functools.partial(method, weakref.proxy(self))  # avoids a cycle
            return ApproximateIndex(self.index, share, self.backend, build_space) if share else None

        self.user_index = create_index(self.index.scan_share, ContentSearch._build_user_space)
        self.similarity_index = create_index(
            self.index.similarity_scan_share, ContentSearch._build_similarity_space
        )

    @functools.cached_property
    def _weights(self) -> dict[str, np.float32]:
        names = (signal.name for signal in self.cold_start.signals)
        return dict(zip(names, self.cold_start.weights, strict=True))

    @functools.cached_property
    def _contents(self) -> dict[str, ContentFeatures]:
        """The content features, by the prefix of their signals' names."""
        profiles, contents = self.cold_start.profiles, {"": self.cold_start.content}
        if profiles and profiles.vector_content:
            contents["vector_"] = profiles.vector_content
        return contents

    @functools.cached_property
    def _links(self) -> dict[str, NeighbourSimilarities]:
        items = self._contents.items()
        return {
            prefix: NeighbourSimilarities.from_content(x, self.warm_count) for prefix, x in items
        }

    @functools.cached_property
    def _item_terms(self) -> np.ndarray:
        """[catalogue items]: the terms of the content score that are the same for every user."""
        terms = np.zeros(len(self.item_rows), np.float32)
        terms[self.cold_start.items] = self.cold_start.prior + sum(
            self._weights[f"{prefix}expected_popularity"] * content.log_popularity
            for prefix, content in self._contents.items()
        )
        return terms

    def _build_user_space(self) -> SearchSpace:
        cold_start, weights = self.cold_start, self._weights
        scales = {
            prefix: weights[f"{prefix}expected_taste"]
            + weights[f"{prefix}taste_cosine"] / content.normalizers[1]
            for prefix, content in self._contents.items()
        }
        sort_keys = self._item_terms[cold_start.items]
        if (item_vectors := self._item_vectors) is None:
            return SearchSpace(cold_start.content.vectors, sort_keys, scales[""], self.item_rows)
        tastes = sum(x.vectors * scales[prefix][:, None] for prefix, x in self._contents.items())
        vectors = np.hstack([tastes, weights["vector_affinity"] * item_vectors[cold_start.items]])
        return SearchSpace(vectors, sort_keys, None, self.item_rows)

    def _build_similarity_space(self) -> SearchSpace:
        content = self.cold_start.content
        return SearchSpace(content.vectors, content.normalizers[1], None, self.item_rows)

    @property
    def _item_vectors(self) -> np.ndarray | None:
        return self.cold_start.profiles.vectors if self.cold_start.profiles else None

    def retrieve_for_users(
        self,
        positives: InteractionMatrix,
        warm_positives: InteractionMatrix,
        directions: np.ndarray,
        k: int,
        offsets: LazyBias,
        excluded: InteractionMatrix,
    ) -> np.ndarray:
        """Return [queries, n] candidates for lists of length k, padded with -1.

        Args:
            positives: The compact histories, in catalogue indices.
            warm_positives: `positives`, with cold-start items replaced by warm items.
            directions: The warm items' unit vectors.
            k: The length of a list.
            offsets: [1, catalogue items], the request's filter, boosts and penalties.
            excluded: The items to exclude from each query's list.
        """
        index = self.user_index
        assert index is not None
        queries = normalize_rows(sum_rows(directions, warm_positives.drop_values()))
        if (vectors := self._item_vectors) is not None:
            queries = np.hstack(
                [queries, normalize_rows(sum_rows(vectors, positives.drop_values()))]
            )
        base_rates = warm_positives.count_per_user().astype(np.float32) / self.warm_count
        seeds = None
        for prefix, links in self._links.items():
            sums = links.sum_similarities(
                warm_positives, index.budget * _LINKS_PER_SCANNED, self.backend
            )
            totals = links.totals.take(sums.items)
            signals = compute_neighbour_signals(
                sums.weights * totals, totals, base_rates[sums.get_row_indices()]
            )
            names = (f"{prefix}neighbour_{x}" for x in ("similarity", "share", "lift"))
            first, *others = (self._weights[x] * y for x, y in zip(names, signals, strict=True))
            sums = sums._replace(weights=sum(others, first))
            seeds = sums if seeds is None else _add_matrices(seeds, sums)
        assert seeds is not None
        bias = LazyBias.from_column(self._item_terms) + offsets
        return self._search_index(index, queries, k, bias, excluded, seeds)

    def retrieve_similar(
        self,
        query: np.ndarray,
        warm_item: int | None,
        k: int,
        bias: LazyBias,
        excluded: InteractionMatrix,
    ) -> np.ndarray:
        """Return similar-item candidates for the item whose [d] unit vector is `query`."""
        index = self.similarity_index
        assert index is not None
        seeds = None
        if warm_item is not None:
            history = InteractionMatrix.from_single_items(np.array([warm_item]))
            links = self._links[""]
            seeds = links.sum_similarities(history, index.budget * _LINKS_PER_SCANNED, self.backend)
            cosines = np.cbrt(seeds.weights * links.totals.take(seeds.items))
            seeds = seeds._replace(weights=cosines / 2)
        items = self._search_index(index, query[None] / 2, k, bias, excluded, seeds)[0]
        return items[items >= 0]

    def _search_index(
        self,
        index: ApproximateIndex,
        queries: np.ndarray,
        k: int,
        bias: LazyBias,
        excluded: InteractionMatrix,
        seeds: InteractionMatrix | None,
    ) -> np.ndarray:
        depth = max(index.budget // _SCANNED_PER_CANDIDATE, _MIN_CANDIDATE_COUNT)
        count = min(
            depth * max(k, FIRST_BLOCK_SIZE) // FIRST_BLOCK_SIZE, len(self.cold_start.items)
        )
        seeds = seeds and seeds._replace(items=self.cold_start.items.take(seeds.items))
        return index.search_lists(queries, count, bias, excluded, seeds, depth).items[0]


def _add_matrices(first: InteractionMatrix, second: InteractionMatrix) -> InteractionMatrix:
    keys = np.append(first.get_pair_keys(), second.get_pair_keys())
    keys, inverse = np.unique(keys, return_inverse=True)
    weights = np.bincount(inverse, np.append(first.weights, second.weights)).astype(np.float32)
    indptr = build_indptr(keys >> 32, first.user_count)
    return InteractionMatrix(indptr, keys.astype(np.int32), weights)
