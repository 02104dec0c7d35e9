"""Item lifts per segment: a user attribute value or a context value.

A segment's lift for an item is log((count + s) / (expected count + s)), with smoothing s.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.segments import SegmentColumn, SegmentRows, collect_segment_rows, encode_column
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.components import Component, Feature, FeatureSet, Retriever, UserRemoval
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_csr, check_floats, check_indices
from dclmdb_ext.model.vector_index import SearchBackend

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

_TOP_ITEM_COUNT = 100  # the number of top items per segment that retrieval uses
_FADE_LENGTH = 4  # the history length at which a lift's initial weight has halved


def compute_lift_weight(lengths: Any) -> Any:
    """Return the initial weight of a segment lift, which decays with the history `lengths`."""
    return _FADE_LENGTH / (_FADE_LENGTH + lengths)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SegmentCounts(Component):
    """Weighted counts of the positives of one column's segments. Segment 0 is empty.

    Attributes:
        counts: Segments x items.
        totals: [segments], the sum of each row.
        shares: [items], each item's share of all positives.
    """

    counts: InteractionMatrix
    totals: np.ndarray
    shares: np.ndarray

    @classmethod
    def from_rows(
        cls, rows: SegmentRows, segments: np.ndarray, segment_count: int, item_count: int
    ) -> Self:
        """Count the interactions in `rows` per segment and item, given [rows, slots] `segments`."""
        from scipy.sparse import csr_array

        indices, slots = np.nonzero(segments)
        entries = rows.weights[indices], (segments[indices, slots], rows.items[indices])
        matrix = csr_array(entries, (segment_count, item_count))
        shares = np.bincount(rows.items, rows.weights, item_count) / (rows.weights.sum() + 1e-9)
        counts = InteractionMatrix(
            matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data
        )
        return cls(counts=counts, totals=matrix.sum(1), shares=shares.astype(np.float32))

    @functools.cached_property
    def _padded_counts(self) -> np.ndarray:
        return np.append(self.counts.weights, np.float32(0))

    def compute_lifts(
        self, segments: np.ndarray, items: np.ndarray, smoothing: float, backend: SearchBackend
    ) -> np.ndarray:
        """Return [queries, n] lifts of `items`, averaged over each query's [slots] segments."""
        lifts, shares = np.zeros(items.shape, np.float32), self.shares.take(items)
        for slot in segments.T:
            for segment in set(slot.tolist()) - {0}:
                rows = slot == segment
                matrix = self.counts.take_users(slice(segment, segment + 1))
                entries = get_kernels(backend).find_entries(
                    matrix, items[rows].reshape(1, -1), backend.threads
                )
                counts = self._padded_counts[entries].reshape(-1, items.shape[1])
                expected = self.totals[segment] * shares[rows]
                lifts[rows] += np.log((counts + smoothing) / (expected + smoothing))
        if segments.shape[1] > 1:
            lifts /= np.count_nonzero(segments, 1, keepdims=True).clip(1)
        return lifts

    def compute_all_lifts(self, segment: int, smoothing: float) -> np.ndarray:
        """Return one segment's [items] lifts."""
        row = self.counts.take_users(slice(segment, segment + 1)).compact()
        counts = np.full(len(self.shares), smoothing, np.float32)
        counts[row.items] += row.weights
        return np.log(counts / (self.totals[segment] * self.shares + np.float32(smoothing)))

    def validate(self, user_count: int, item_count: int) -> None:
        check_csr("segment counts", self.counts, len(self.totals), item_count)
        check_floats("segment counts", self.counts.weights, len(self.counts.items))
        check_floats("segment shares", self.shares, item_count)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SegmentFeatures(Retriever, FeatureSet):
    """Lift features for one user attribute or context column, and a retriever of top items.

    Attributes:
        column: The column, with its selected parameters.
        values: The normalised value of each segment from index 1. Empty for a binned number.
        user_segments: [users, slots] int32, which apply if a request has no value.
        counts: The positives of each segment.
        top_items: [segments, n], by trend and lift, padded with -1.
        statistics: The items' trends.
    """

    candidate_count = 20

    column: SegmentColumn
    values: np.ndarray
    user_segments: np.ndarray
    counts: SegmentCounts
    top_items: np.ndarray
    statistics: ItemStatistics

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, statistics: ItemStatistics, column: SegmentColumn
    ) -> Self:
        """Count the positives of `dataset` by the segments of `column`."""
        rows = collect_segment_rows(dataset, statistics.half_lives, statistics.reference_time)
        encoded = encode_column(dataset, rows, column)
        counts = SegmentCounts.from_rows(
            rows, encoded.rows, encoded.segment_count, dataset.shape[1]
        )
        matrix, segments = counts.counts, counts.counts.get_row_indices()
        assert matrix.weights is not None
        expected = counts.totals[segments] * counts.shares[matrix.items]
        lifts = np.log((matrix.weights + column.smoothing) / (expected + column.smoothing))
        scores = statistics.compute_mean_trend()[matrix.items] + column.weight * lifts
        ranks = np.arange(len(segments)) - matrix.indptr[segments]
        width = int(np.clip(ranks.max(initial=0) + 1, 1, _TOP_ITEM_COUNT))
        top_items, is_top = np.full((encoded.segment_count, width), -1, np.int32), ranks < width
        items = matrix.items[np.lexsort([-scores, segments])]
        top_items[segments[is_top], ranks[is_top]] = items[is_top]
        return cls(
            column=column,
            values=encoded.values,
            user_segments=encoded.users,
            counts=counts,
            top_items=top_items,
            statistics=statistics,
        )

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        group = self.column.group
        # The initial score is the lift decayed by history length. As a single feature, that value
        # would be near 0 on a log of long histories, so the ranker would learn a very large weight
        # and apply it to short histories.
        return Feature(f"short_lift:{group}", group, 0.5), Feature(
            f"long_lift:{group}", group, -0.5
        )

    @property
    def context_names(self) -> tuple[str, ...]:
        return (self.column.name,)

    @functools.cached_property
    def _segments_by_value(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.values.tolist(), 1)}

    def find_segments(self, context: Mapping[str, str]) -> list[int]:
        """Return the segments of this column's value in `context`. An unseen value has none."""
        return self.column.parse_cell(context.get(self.column.name, ""), self._segments_by_value)

    def _get_segments(self, queries: QueryBatch) -> np.ndarray:
        return queries.get_cached(self.column.group, lambda: self._encode_queries(queries))

    def _encode_queries(self, queries: QueryBatch) -> np.ndarray:
        users, slot_count = queries.user_indices, self.user_segments.shape[1]
        segments = np.zeros((len(queries), slot_count), np.int32)
        if users is not None:
            segments = self.user_segments[users]
        for row, context in enumerate(queries.contexts or ()):
            if context.get(self.column.name):
                segments[row] = [*self.find_segments(context), *[0] * slot_count][:slot_count]
        return segments

    def retrieve_candidates(self, queries: QueryBatch, k: int) -> np.ndarray:
        items = self.top_items[self._get_segments(queries)].swapaxes(1, 2)
        return items.reshape(len(items), items.shape[1] * items.shape[2])

    def compute_features(self, queries: QueryBatch, candidates: np.ndarray) -> np.ndarray:
        column, lengths = self.column, queries.positives.count_per_user()[:, None]
        lifts = column.weight * self.counts.compute_lifts(
            self._get_segments(queries), candidates, column.smoothing, queries.backend
        )
        fading_lifts = lifts * compute_lift_weight(lengths)
        return np.stack([lifts + fading_lifts, lifts - fading_lifts], -1)

    def compute_cold_user_terms(self, context: Mapping[str, str]) -> dict[str, np.ndarray]:
        if not (segments := self.find_segments(context)):
            return {}
        lifts = sum(self.counts.compute_all_lifts(x, self.column.smoothing) for x in segments)
        return {self.column.group: lifts * np.float32(self.column.weight / len(segments))}

    def apply_update(self, delta: "InteractionDelta") -> Self:
        return self.from_dataset(delta.dataset, delta.apply(self.statistics), self.column)

    def remove_users(self, removal: UserRemoval) -> Self:
        assert removal.dataset
        return self.from_dataset(removal.dataset, removal.apply(self.statistics), self.column)

    def validate(self, user_count: int, item_count: int) -> None:
        segment_count = self.column.count_segments(self.values)
        check_floats("segment totals", self.counts.totals, segment_count)
        check_indices("user_segments", self.user_segments, segment_count)
        check_indices("top_items", self.top_items + np.int32(1), item_count + 1)
        if (len(self.user_segments), len(self.top_items)) != (user_count, segment_count):
            raise ValueError(
                f"user_segments and top_items must have {user_count} and {segment_count} rows, "
                f"got {len(self.user_segments)} and {len(self.top_items)}"
            )
