"""Replaces rows of an immutable array in time proportional to the number of replaced rows.

A large array is double-buffered. Each version keeps the memory of the version before it, and
records which rows differ. Once no array refers to that memory, the next version reuses it and
copies only the differing rows. Otherwise the next version is a full copy, so no visible array ever
changes.
"""

import weakref
from typing import NamedTuple

import numpy as np

MIN_RECYCLED_BYTES = 1 << 23
_GROWTH_DIVISOR = 8  # a buffer has 1/8 spare capacity, which uses no memory until it is written


class _Predecessor(NamedTuple):
    lease: "weakref.ref[_Lease]"
    reusable: list[np.ndarray]  # the `reusable` list of `lease`


class _Lease:
    """The base object of every view of a buffer, which lives as long as any view does."""

    def __init__(self, buffer: np.ndarray, byte_count: int) -> None:
        self.buffer, self.byte_count = buffer, byte_count
        self.__array_interface__ = buffer[:byte_count].__array_interface__
        self.reusable = [buffer]  # `list.pop` is atomic, so only one successor gets the buffer
        self.predecessor: _Predecessor | None = None
        self.shape: tuple[int, ...] | None = None  # the shape that `changed_rows` refers to
        self.source: weakref.ref[np.ndarray] | None = None  # the array that was patched
        self.changed_rows: np.ndarray | None = None  # including the appended rows

    def take_spare_buffer(self, byte_count: int) -> np.ndarray | None:
        """Return the predecessor's buffer, if it is unreferenced and fits `byte_count` bytes."""
        if self.predecessor is None or self.predecessor.lease() is not None:
            return None
        try:
            buffer = self.predecessor.reusable.pop()
        except IndexError:
            return None
        return buffer if len(buffer) >= byte_count else None


def allocate_bytes(byte_count: int) -> np.ndarray:
    """Return an uninitialised uint8 array, whose memory `replace_rows` can reuse later."""
    if byte_count < MIN_RECYCLED_BYTES:
        return np.empty(byte_count, np.uint8)
    return np.asarray(_Lease(_allocate_buffer(byte_count), byte_count))


def replace_rows(
    array: np.ndarray, rows: np.ndarray, values: np.ndarray, row_count: int | None = None
) -> np.ndarray:
    """Return a read-only version of `array` with `values` in `rows`. `array` is not modified.

    Args:
        array: [n, ...] numbers, which must not be modified afterwards.
        rows: Distinct indices below `row_count`.
        values: [len(rows), ...].
        row_count: The length of the result, by default n. Appended rows that are not in `rows`
            are zero.
    """
    row_count = len(array) if row_count is None else row_count
    if not len(rows) and row_count == len(array):
        return array
    shape, kept_count = (row_count, *array.shape[1:]), min(row_count, len(array))
    if array.nbytes < MIN_RECYCLED_BYTES:
        result = np.empty(shape, array.dtype)
        result[:kept_count] = array[:kept_count]
    else:
        result, lease = _copy_into_buffer(array, shape)
        lease.shape, lease.source = shape, weakref.ref(array)
        lease.changed_rows = np.union1d(rows, np.arange(kept_count, row_count))
    result[kept_count:] = 0
    result[rows] = values
    result.flags.writeable = False
    return result


def get_changed_rows(array: np.ndarray, source: np.ndarray | None = None) -> np.ndarray | None:
    """Return the rows that `replace_rows` wrote to create `array`, or None if they are unknown.

    With `source`, the result is also None unless `array` was created from that array.
    """
    if array is source:
        return np.zeros(0, np.int64)
    lease = _find_lease(array)
    if lease is None or lease.source is None or not (source is None or lease.source() is source):
        return None
    return lease.changed_rows


def _copy_into_buffer(array: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, _Lease]:
    """Return an array of `shape` that starts with the rows of `array`, and its lease."""
    byte_count, kept_count = array[0].nbytes * shape[0], min(shape[0], len(array))
    current = _find_lease(array)
    spare = current.take_spare_buffer(byte_count) if current else None
    lease = _Lease(_allocate_buffer(byte_count) if spare is None else spare, byte_count)
    result = np.asarray(lease).view(array.dtype).reshape(shape)
    if current and spare is not None:
        assert current.changed_rows is not None
        stale_rows = current.changed_rows[current.changed_rows < kept_count]
        result[stale_rows] = array[stale_rows]
    else:
        result[:kept_count] = array[:kept_count]
    if current:
        lease.predecessor = _Predecessor(weakref.ref(current), current.reusable)
    return result, lease


def _allocate_buffer(byte_count: int) -> np.ndarray:
    return np.empty(byte_count + byte_count // _GROWTH_DIVISOR, np.uint8)


def _find_lease(array: np.ndarray) -> _Lease | None:
    """Return the lease whose bytes are exactly those of `array`, or None."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if not (isinstance(base, _Lease) and array.flags.c_contiguous):
        return None
    return base if base.byte_count == array.nbytes and base.shape in (None, array.shape) else None
