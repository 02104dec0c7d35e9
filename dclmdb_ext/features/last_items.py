"""The last few items of each query, from the stored log and the request's events."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from dclmdb_ext.data.dataset import Dataset
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.sequences import count_later_entries, extract_sequences
from dclmdb_ext.features.reference_kernels import get_kernels
from dclmdb_ext.model.components import Component, UserRemoval
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.validation import check_indices

if TYPE_CHECKING:
    from dclmdb_ext.model.delta import InteractionDelta

LAST_ITEM_COUNT = 8
_OFFSETS = np.arange(LAST_ITEM_COUNT)


class QueryItems(NamedTuple):
    """`LAST_ITEM_COUNT` entries for each query, the latest first."""

    matrix: InteractionMatrix  # a padding entry repeats the latest item
    is_present: np.ndarray  # [queries, LAST_ITEM_COUNT]: False for a padding entry

    @property
    def latest_items(self) -> np.ndarray:
        return self.matrix.items[::LAST_ITEM_COUNT]

    def broadcast_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return each entry's weight, given the [LAST_ITEM_COUNT] float32 weights by recency."""
        return (self.is_present * weights).ravel()


@dataclasses.dataclass(frozen=True, eq=False)
class LastItems(Component):
    """Each user's most recent items, precomputed so that a request need not sort a history."""

    items: np.ndarray  # [users, LAST_ITEM_COUNT] int32, most recent first, padded with -1

    @classmethod
    def from_dataset(cls, dataset: Dataset, users: np.ndarray | None = None) -> Self:
        """Collect the last positives of `users`, or of all users."""
        log, positives = dataset.event_log, dataset.history.positives
        if users is not None:
            log, positives = log.take_users(users), positives.take_users(users)
        sequences = extract_sequences(log, dataset.preprocessing, LAST_ITEM_COUNT)
        sequences = sequences.select(positives.contains(sequences))
        items = np.full((log.user_count, LAST_ITEM_COUNT), -1, np.int32)
        items[sequences.get_row_indices(), count_later_entries(sequences)] = sequences.items
        return cls(items)

    def get_query_items(self, queries: QueryBatch) -> QueryItems:
        """Return the last items of `queries`, which are computed once for each batch."""
        return queries.get_cached(QueryItems, lambda: self._collect_items(queries))

    def _collect_items(self, queries: QueryBatch) -> QueryItems:
        count, backend = len(queries), queries.backend
        if queries.users is None:
            items = np.full((count, LAST_ITEM_COUNT), -1, np.int32)
        else:
            items = self.items[queries.users]
        if (events := queries.request_events) is not None and len(events.items):
            ends = events.indptr[1:, None]
            stored_offsets = _OFFSETS - (ends - events.indptr[:-1, None])
            items = np.where(
                stored_offsets < 0,
                events.items.take(ends - 1 - _OFFSETS, mode="clip"),
                items[np.arange(count)[:, None], np.maximum(stored_offsets, 0)],
            )
        # A dislike in the request, or an explanation's ablation, removes items from the history.
        items = np.ascontiguousarray(items)
        is_present = get_kernels(backend).find_entries(queries.positives, items, 1) >= 0
        if not is_present.all():
            order = np.arange(count)[:, None], np.argsort(~is_present, 1, kind="stable")
            items, is_present = items[order], is_present[order]
            items = np.where(is_present, items, np.maximum(items[:, :1], 0))
        indptr = np.arange(0, items.size + 1, LAST_ITEM_COUNT)
        return QueryItems(InteractionMatrix(indptr, items.ravel()), is_present)

    def apply_update(self, delta: "InteractionDelta") -> Self:
        new_user_count = delta.dataset.shape[0] - len(self.items)
        items = np.pad(self.items, ((0, new_user_count), (0, 0)), constant_values=-1)
        items[delta.changed_users] = self.from_dataset(delta.dataset, delta.changed_users).items
        return type(self)(items)

    def remove_users(self, removal: UserRemoval) -> Self:
        return type(self)(self.items[removal.kept_users])

    def validate(self, user_count: int, item_count: int) -> None:
        if self.items.shape != (shape := (user_count, LAST_ITEM_COUNT)):
            raise ValueError(f"last_items must have shape {shape}, got {self.items.shape}")
        check_indices("last_items + 1", self.items + np.int32(1), item_count + 1)
