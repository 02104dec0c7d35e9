"""A log's rows sorted by user, item and time, each with its event type and its file position."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from dclmdb_ext.data.events import Role
from dclmdb_ext.data.interactions import (
    InteractionMatrix,
    count_occurrences,
    filter_indptr,
    gather_rows,
    mark_run_starts,
    take_columns,
)
from dclmdb_ext.data.preprocessing import PreprocessingConfig

_CHUNK_ROW_COUNT = 1 << 17  # small enough for the working arrays to stay in cache


class EventLog(NamedTuple):
    """Every usable row of a log, in CSR form by user."""

    indptr: np.ndarray  # [users + 1] int64
    items: np.ndarray  # [rows] int32
    events: np.ndarray | None = None  # indices into `PreprocessingConfig.events`; None for likes
    amounts: np.ndarray | None = None  # None if all amounts are 1
    times: np.ndarray | None = None
    positions: np.ndarray | None = None  # int32 order of arrival, which breaks ties in time
    contexts: np.ndarray | None = None  # int32 indices into `PreprocessingConfig.contexts`
    propensities: np.ndarray | None = None  # float32; above 0 only for a randomly shown row
    orders: np.ndarray | None = None  # int32 hashes of the order ids; 0 where a row has none

    @classmethod
    def from_columns(
        cls,
        users: np.ndarray,
        shape: tuple[int, int],
        preprocessing: PreprocessingConfig,
        items: np.ndarray,
        events: np.ndarray | None = None,
        amounts: np.ndarray | None = None,
        times: np.ndarray | None = None,
    ) -> Self:
        """Build a sorted log from columns in arrival order, with input indices as `positions`."""
        indptr = np.concatenate([[0], count_occurrences(users, shape[0]).cumsum()])
        order = _sort_by_pair(users, items, shape)
        columns = take_columns([items, events, amounts, times], order)
        log = cls(indptr, *columns)._replace(positions=order.astype(np.int32))
        del order
        starts = log.mark_pair_starts()
        repeated = np.flatnonzero(~(starts & np.append(starts[1:], True)))
        if len(repeated) and any(column is not None for column in (events, amounts, times)):
            subset, pairs = log._take_rows(indptr, repeated), starts[repeated].cumsum()
            roles = subset.get_roles(preprocessing)
            keys = subset.amounts, subset.events, roles, subset.times, pairs
            sources = repeated[np.lexsort([key for key in keys if key is not None])]
            for column in (log.events, log.amounts, log.times, log.positions):
                if column is not None:
                    column[repeated] = column[sources]
        return log

    @property
    def user_count(self) -> int:
        return len(self.indptr) - 1

    @property
    def columns(self) -> tuple[np.ndarray | None, ...]:
        return self[1:]

    def attach_columns(self, **columns: np.ndarray | None) -> Self:
        """Add columns, given in the row order of `from_columns`' input, to the sorted log."""
        return self._replace(**{k: x[self.positions] for k, x in columns.items() if x is not None})

    def get_row_indices(self) -> np.ndarray:
        """Return the user of each row."""
        return np.arange(self.user_count, dtype=np.int32).repeat(np.diff(self.indptr))

    def drop_values(self) -> Self:
        """Return a copy with only the users and items."""
        return type(self)(self.indptr, self.items)

    def to_interactions(self) -> InteractionMatrix:
        """Return a matrix view with one entry per row, including duplicate (user, item) pairs."""
        return InteractionMatrix(self.indptr, self.items)

    def mark_pair_starts(self) -> np.ndarray:
        """Return a mask of the first row of each (user, item) pair."""
        starts = mark_run_starts(self.items)
        starts[self.indptr[self.indptr < len(starts)]] = True
        return starts

    def get_roles(self, preprocessing: PreprocessingConfig) -> np.ndarray:
        """Return the `Role` of each row, as uint8."""
        if self.events is None:
            return np.full(len(self.items), Role.LIKE, np.uint8)
        if not preprocessing.named_events:  # an unnamed event's index is its role
            return self.events.astype(np.uint8)
        return np.array([event.role for event in preprocessing.events], np.uint8)[self.events]

    def mark_positives(self, preprocessing: PreprocessingConfig) -> np.ndarray:
        """Return a mask of the rows that are views, likes or purchases."""
        roles = self.get_roles(preprocessing)
        return (roles >= Role.VIEW.value) & (roles <= Role.PURCHASE.value)

    def select(self, mask: np.ndarray) -> Self:
        """Return the rows for which `mask` is true."""
        return self if mask.all() else self._take_rows(filter_indptr(self.indptr, mask), mask)

    def take_users(self, users: np.ndarray) -> Self:
        """Return the rows of `users`, re-indexed from 0 in the given order."""
        return self._take_rows(*gather_rows(self.indptr, users))

    def get_chronological_order(self) -> np.ndarray:
        """Return the row indices by user and time, with ties in their order of arrival."""
        keys = [key for key in (self.positions, self.times) if key is not None]
        return np.lexsort([*keys, self.get_row_indices()])

    def sort_chronologically(self) -> Self:
        """Return the rows in the order of `get_chronological_order`."""
        return self._take_rows(self.indptr, self.get_chronological_order())

    def iterate_chunks(self) -> Iterator[Self]:
        """Yield consecutive chunks of about 130,000 rows, split at user boundaries."""
        row_bounds = np.arange(_CHUNK_ROW_COUNT, len(self.items), _CHUNK_ROW_COUNT)
        bounds = sorted({0, *self.indptr.searchsorted(row_bounds).tolist(), self.user_count})
        for start, stop in zip(bounds, bounds[1:] or bounds, strict=False):
            indptr = self.indptr[start : stop + 1]
            yield self._take_rows(indptr - indptr[0], slice(indptr[0], indptr[-1]))

    def _take_rows(self, indptr: np.ndarray, indices: np.ndarray | slice) -> Self:
        return type(self)(indptr, *take_columns(self.columns, indices))


def _sort_by_pair(users: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the stable order by user and item."""
    index_bits, item_bits = len(users).bit_length(), shape[1].bit_length()

    def sort_indices(keys: np.ndarray) -> np.ndarray:
        # Sorting keys with the row index packed into the low bits is several times as fast as
        # argsort.
        keys <<= index_bits
        keys |= np.arange(len(keys), dtype=np.uint32)
        keys.sort()
        keys &= (1 << index_bits) - 1
        return keys

    if shape[0].bit_length() + item_bits + index_bits <= 63:
        keys = users.astype(np.int64)
        keys <<= item_bits
        keys |= items
        return sort_indices(keys)
    by_item = sort_indices(items.astype(np.int64))
    return by_item[sort_indices(users[by_item].astype(np.int64))]
