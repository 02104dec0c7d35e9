"""Checks on loaded arrays, so that no kernel receives an index that is out of bounds."""

from typing import Any

import numpy as np

from dclmdb_ext.runtime.row_buffers import get_changed_rows


def check_floats(name: str, array: np.ndarray, *shape: int, is_signed: bool = True) -> None:
    """Raise ValueError unless `array` is finite float32 of `shape`.

    Negative values are valid only if `is_signed` is true.
    """
    if array.shape != shape or array.dtype != np.float32:
        raise ValueError(
            f"{name} must be float32 of shape {shape}, got {array.dtype} of shape {array.shape}"
        )
    if not (values := _select_unchecked_values(array)).size:
        return
    # Single-pass fast path for valid arrays: a sum of squares is finite only if each value is, and
    # the bits of a non-negative finite number are below those of infinity.
    with np.errstate(all="ignore"):
        if np.isfinite(values @ values) if is_signed else values.view("u4").max() < 0x7F800000:
            return
    low, high = values.min(), values.max()
    if not np.isfinite([low, high]).all() or not (is_signed or low >= 0):
        sign = "" if is_signed else " and non-negative"
        raise ValueError(f"{name} must be finite{sign}, got values from {low} to {high}")


def check_indices(name: str, array: np.ndarray, bound: int, dtype: Any = np.int32) -> None:
    """Raise ValueError unless `array` has dtype `dtype` and all values are in [0, `bound`)."""
    if array.dtype != dtype:
        raise ValueError(f"{name} must be {np.dtype(dtype)}, got {array.dtype}")
    values = _select_unchecked_values(array)
    # A negative index is above the signed maximum when it is viewed as unsigned.
    limit = min(bound, np.iinfo(dtype).max + 1)
    if values.size and int(values.view(f"u{values.itemsize}").max()) >= limit:
        raise ValueError(f"{name} must be in [0, {bound}), got {values.min()} to {values.max()}")


def _select_unchecked_values(array: np.ndarray) -> np.ndarray:
    """Return the flat values of `array`, or only those of the rows that an update has replaced."""
    rows = get_changed_rows(array)
    return (array if rows is None else array[rows]).reshape(-1)


def check_csr(name: str, matrix: tuple[Any, ...], row_count: int, item_count: int) -> None:
    """Raise ValueError unless `matrix` has valid CSR row pointers, item indices and values."""
    indptr, items, *columns = matrix
    check_indices(f"{name}.items", items, item_count)
    has_shape = indptr.dtype == np.int64 and indptr.shape == (row_count + 1,)
    if not has_shape or indptr[0] != 0 or indptr[-1] != len(items) or (np.diff(indptr) < 0).any():
        raise ValueError(
            f"{name}.indptr must be {row_count + 1} non-decreasing int64 values from 0 to "
            f"{len(items)}, "
            f"got {indptr.dtype} of shape {indptr.shape}: {np.array2string(indptr, threshold=8)}"
        )
    if items.ndim != 1 or any(x is not None and x.shape[:1] != items.shape for x in columns):
        shapes = [x.shape for x in columns if x is not None]
        raise ValueError(
            f"{name}.items must be 1-D and every value column must have the same length, "
            f"got items of shape {items.shape} and columns of shapes {shapes}"
        )
