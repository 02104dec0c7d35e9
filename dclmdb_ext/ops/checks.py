"""Argument validation, which precedes backend selection so all backends raise the same errors."""

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32)
MAX_ROWS = 2**31 - 1
# Up to this many indices, Python's min() and max() are faster than a torch reduction.
_MAX_PYTHON_SCAN = 128


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which sums of `dtype` values are accumulated."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Returns the autocast dtype for the device of `tensor`, or None if autocast is off."""
    device_type = "cpu" if tensor.is_cpu or tensor.is_meta else tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def format_tensor(tensor: Tensor) -> str:
    """Returns the dtype and shape of `tensor`, for an error message."""
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"


def check_devices(**tensors: Tensor | None) -> None:
    """Raises ValueError unless all `tensors` are on one device."""
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        details = ", ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"the tensors must be on one device, but {details}")


def check_matrices(**matrices: Tensor) -> None:
    """Raises ValueError unless all `matrices` are [rows, d], with one d and one float dtype."""
    first_name, first = next(iter(matrices.items()))
    for name, matrix in matrices.items():
        if matrix.dim() != 2 or matrix.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{name} must be a floating-point matrix, got {format_tensor(matrix)}")
        if matrix.shape[1] != first.shape[1] or matrix.dtype != first.dtype:
            raise ValueError(
                f"{name} is {format_tensor(matrix)} but {first_name} is {format_tensor(first)}: "
                "their widths and dtypes must match"
            )
        if matrix.shape[0] > MAX_ROWS:
            raise ValueError(f"{name} must have at most {MAX_ROWS} rows, got {matrix.shape[0]}")


def check_index_vectors(**vectors: Tensor) -> None:
    """Raises ValueError unless all `vectors` are one-dimensional and int32 or int64."""
    for name, vector in vectors.items():
        if vector.dim() != 1 or vector.dtype not in INDEX_DTYPES:
            raise ValueError(f"{name} must be 1-D and int32 or int64, got {format_tensor(vector)}")


def is_capturing(tensor: Tensor) -> bool:
    """Returns whether CUDA graph capture is under way, during which values cannot be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def read_extremes(indices: Tensor) -> list[int]:
    """Returns [minimum, maximum] of `indices`, or [] if it is empty or cannot be read."""
    count = indices.numel()
    if count == 0 or is_capturing(indices):
        return []
    if count <= _MAX_PYTHON_SCAN and indices.dim() == 1:
        values = indices.tolist()
        return [min(values), max(values)]
    return torch.stack(indices.aminmax()).tolist()


def check_bounds(name: str, values: list[int], bound: int) -> None:
    """Raises IndexError unless all `values`, which come from `name`, are in [0, bound)."""
    for value in values:
        if not 0 <= value < bound:
            raise IndexError(f"{name} contains {value}, which is outside [0, {bound})")


def check_range(name: str, indices: Tensor, bound: int) -> None:
    """Raises IndexError unless all `indices` are in [0, bound). Does nothing during capture."""
    check_bounds(name, read_extremes(indices), bound)


def check_csr(name: str, indptr: Tensor, indices: Tensor, column_count: int) -> None:
    """Raises IndexError unless the arrays form a valid CSR matrix. Does nothing during capture."""
    extremes = indices.aminmax() if len(indices) else ()
    check_bounds(name, check_row_pointers(name, indptr, len(indices), *extremes), column_count)


def check_row_pointers(name: str, indptr: Tensor, entry_count: int, *scalars: Tensor) -> list[int]:
    """Raises IndexError unless `indptr` rises from 0 to `entry_count`, except during capture.

    Returns:
        The values of `scalars`, read in the same transfer, because each transfer synchronises
        with the device. During capture, an empty list.
    """
    if is_capturing(indptr):
        return []
    row_lengths = indptr.diff() if len(indptr) > 1 else indptr
    first, last, min_length, *values = torch.stack(
        [indptr[0], indptr[-1], row_lengths.min(), *scalars]
    ).tolist()
    if first != 0 or last != entry_count or min_length < 0:
        raise IndexError(
            f"the indptr of {name} must be non-decreasing from 0 to {entry_count}, "
            f"got {first} to {last} with a smallest step of {min_length}"
        )
    return values
