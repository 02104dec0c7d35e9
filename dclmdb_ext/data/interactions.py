"""A sparse users x items matrix in CSR form, with optional weights and times. NumPy only."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

MAX_INDEX_COUNT = 2**31 - 1  # the kernels index with int32


class InteractionMatrix(NamedTuple):
    """Each user's item indices, ascending.

    `indptr` need not start at 0: a matrix can be a view of some rows of larger arrays. Call
    `compact` before combining its columns with anything else that has one value per entry.
    """

    indptr: np.ndarray  # [users + 1] int64
    items: np.ndarray  # [entries] int32
    weights: np.ndarray | None = None  # [entries] float32; None if all weights are 1
    times: np.ndarray | None = None  # [entries] numbers or datetime64

    @classmethod
    def create_empty(cls, user_count: int) -> Self:
        """Return a matrix with `user_count` rows and no entries."""
        return cls(np.zeros(user_count + 1, np.int64), np.zeros(0, np.int32))

    @classmethod
    def from_pairs(cls, users: np.ndarray, items: np.ndarray, user_count: int) -> Self:
        """Build a matrix from (user, item) index pairs in any order, dropping duplicates."""
        keys = np.sort(encode_pair_keys(users, items))
        keys = keys[mark_run_starts(keys)]
        return cls(build_indptr(keys >> 32, user_count), keys.astype(np.int32))

    @classmethod
    def from_single_items(cls, items: np.ndarray) -> Self:
        """Build a matrix whose row i contains only `items[i]`."""
        return cls(np.arange(len(items) + 1), items.astype(np.int32, copy=False))

    @property
    def user_count(self) -> int:
        return len(self.indptr) - 1

    def count_per_user(self) -> np.ndarray:
        """Return the number of entries in each row."""
        return self.indptr[1:] - self.indptr[:-1]

    def count_per_item(self, item_count: int) -> np.ndarray:
        """Return the number of entries in each of `item_count` columns."""
        return count_occurrences(self.items, item_count)

    def get_row_indices(self) -> np.ndarray:
        """Return the row of each entry."""
        return np.arange(self.user_count, dtype=np.int32).repeat(self.count_per_user())

    def get_pair_keys(self) -> np.ndarray:
        """Return an ascending int64 key for each entry; see `encode_pair_keys`."""
        return encode_pair_keys(self.get_row_indices(), self.items)

    def take_users(self, users: np.ndarray | slice) -> Self:
        """Return the rows of `users`. A slice returns a view without copying."""
        if isinstance(users, slice):
            indptr = self.indptr[users.start : users.stop + 1]
            return type(self)(indptr, self.items, self.weights, self.times)
        return self._take_entries(*gather_rows(self.indptr, users))

    def compact(self) -> Self:
        """Return the matrix with its arrays trimmed to its own entries."""
        start, stop = self.indptr[0], self.indptr[-1]
        if stop - start == len(self.items):
            return self
        return self._take_entries(self.indptr - start, slice(start, stop))

    def select(self, mask: np.ndarray) -> Self:
        """Return the entries for which `mask` is true."""
        return self if mask.all() else self._take_entries(filter_indptr(self.indptr, mask), mask)

    def contains(self, other: "InteractionMatrix") -> np.ndarray:
        """Return, for each entry of `other`, whether this matrix has its (user, item) pair."""
        return is_in_sorted(other.get_pair_keys(), self.get_pair_keys())

    def merge(self, other: "InteractionMatrix") -> Self:
        """Return the union of both matrices' (user, item) pairs, without weights or times."""
        first, second = self.compact(), other.compact()
        users = np.append(first.get_row_indices(), second.get_row_indices())
        return self.from_pairs(users, np.append(first.items, second.items), self.user_count)

    def drop_values(self) -> Self:
        """Return a copy without weights or times."""
        return type(self)(self.indptr, self.items)

    def pad_users(self, user_count: int) -> Self:
        """Append empty rows until there are `user_count`."""
        return self._replace(indptr=np.pad(self.indptr, (0, user_count - self.user_count), "edge"))

    def to_csr(self, item_count: int, values: np.ndarray | None = None) -> Any:
        """Return a SciPy CSR array with `values` as data, or a boolean one if `values` is None."""
        from scipy.sparse import csr_array

        values = np.ones(len(self.items), bool) if values is None else values
        shape = self.user_count, item_count
        return csr_array((values, self.items, self.indptr.astype(np.int32)), shape)

    def _take_entries(self, indptr: np.ndarray, indices: np.ndarray | slice) -> Self:
        return type(self)(indptr, *take_columns((self.items, self.weights, self.times), indices))


def take_columns(columns: Sequence[np.ndarray | None], indices: np.ndarray | slice) -> list[Any]:
    """Index each column that is present. `indices` may be a mask."""
    if isinstance(indices, slice):
        return [None if column is None else column[indices] for column in columns]
    # One conversion to indices is several times as fast as masking each column.
    indices = np.flatnonzero(indices) if indices.dtype == bool else np.asarray(indices, np.intp)
    return [None if column is None else column.take(indices) for column in columns]


def encode_pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return `user << 32 | item`, which sorts by user and then by item."""
    keys = users.astype(np.int64) << 32
    return np.bitwise_or(keys, items, out=keys) if keys.shape == items.shape else keys | items


def mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that differ from their predecessor."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def build_indptr(sorted_rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return the CSR `indptr` for entries with the ascending row indices `sorted_rows`."""
    return sorted_rows.searchsorted(np.arange(row_count + 1, dtype=sorted_rows.dtype))


def filter_indptr(indptr: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the CSR pointers of the entries for which `mask` is true."""
    kept_counts = np.zeros(len(mask) + 1, np.int32)
    np.cumsum(mask, out=kept_counts[1:], dtype=np.int32)
    return kept_counts[indptr].astype(np.int64)


def gather_rows(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the CSR `indptr` of the submatrix of `rows`, and each entry's original index."""
    starts = indptr[rows]
    lengths = indptr[rows + 1] - starts
    new_indptr = np.concatenate([[0], lengths.cumsum()])
    return new_indptr, np.arange(new_indptr[-1]) + np.repeat(starts - new_indptr[:-1], lengths)


def is_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return `np.isin(values, sorted_values)`, by binary search."""
    if not len(sorted_values):
        return np.zeros(values.shape, bool)
    return sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values


def count_occurrences(indices: np.ndarray, size: int) -> np.ndarray:
    """Return `np.bincount(indices, minlength=size)`, in chunks that bound its int64 copy."""
    counts, chunk_size = np.zeros(size, np.int64), max(1 << 22, size)
    for start in range(0, len(indices), chunk_size):
        counts += np.bincount(indices[start : start + chunk_size], minlength=size)
    return counts
