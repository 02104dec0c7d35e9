"""`linear_scan`: h[t] = decay[t] * h[t - 1] + x[t] over packed or padded sequences."""

from typing import Any

import torch
from torch import Tensor

from dclmdb_ext.ops import checks
from dclmdb_ext.ops.backend import should_use_cpu_kernels, should_use_cuda_kernel
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.registration import (
    is_backward_transformed,
    is_forward_transformed,
    register_composite_op,
    register_opaque_op,
)


def _compute_linear_scan(
    decay: Tensor, x: Tensor, indptr: Tensor | None = None, initial: Tensor | None = None
) -> Tensor:
    _check_arguments(decay, x, indptr, initial)
    output_dtype, shape = torch.promote_types(decay.dtype, x.dtype), x.shape
    dtype = checks.get_accumulation_dtype(output_dtype)
    decay, x = decay.to(dtype).expand(shape).flatten(0, -2), x.to(dtype).flatten(0, -2)
    if indptr is None:
        indptr = torch.arange(shape[0] + 1 if len(shape) == 3 else 2, device=x.device) * shape[-2]
    is_start = _call_mark_starts(indptr, x.shape[0])
    if initial is not None:
        rows = torch.arange(x.shape[0], device=x.device)
        sequences = torch.searchsorted(indptr[1:-1].contiguous(), rows, right=True)
        x = x + decay * initial.to(dtype)[sequences].where(is_start[:, None], 0)
    return scan_rows(decay, x, is_start).view(shape).to(output_dtype)


def scan_rows(decay: Tensor, x: Tensor, is_start: Tensor) -> Tensor:
    """The differentiable recurrence, without argument validation.

    Args:
        decay: [rows, d], float32 or float64.
        x: [rows, d], of the same dtype.
        is_start: [rows] bool, true for the first row of each sequence.

    Returns:
        The [rows, d] states.
    """
    if is_forward_transformed():
        return _scan_in_torch(decay, x, is_start)
    return _LinearScan.apply(decay, x, is_start)


def _check_arguments(
    decay: Tensor, x: Tensor, indptr: Tensor | None, initial: Tensor | None
) -> None:
    checks.check_devices(decay=decay, x=x, indptr=indptr, initial=initial)
    for name, tensor in {"decay": decay, "x": x, "initial": initial}.items():
        if tensor is not None and tensor.dtype not in checks.FLOAT_DTYPES:
            raise ValueError(f"{name} must be floating point, got {checks.format_tensor(tensor)}")
    if x.dim() != 2 and (x.dim() != 3 or indptr is not None):
        raise ValueError(
            f"x must be [rows, d], or [B, L, d] without indptr, got {checks.format_tensor(x)}"
        )
    sizes = zip(reversed(decay.shape), reversed(x.shape), strict=False)
    if decay.dim() > x.dim() or any(size != 1 and size != target for size, target in sizes):
        raise ValueError(
            f"decay must broadcast to x's shape {list(x.shape)}, got {checks.format_tensor(decay)}"
        )
    sequence_count = x.shape[0] if x.dim() == 3 else 1
    if indptr is not None:
        checks.check_index_vectors(indptr=indptr)
        if (sequence_count := indptr.shape[0] - 1) < 0:
            raise ValueError("indptr must have at least 1 entry, got 0")
    if initial is not None and initial.shape != (sequence_count, x.shape[-1]):
        raise ValueError(
            f"initial must have shape {[sequence_count, x.shape[-1]]}, "
            f"got {checks.format_tensor(initial)}"
        )


class _LinearScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, decay: Tensor, x: Tensor, is_start: Tensor) -> Tensor:
        states = _call_forward(decay, x, is_start)
        ctx.save_for_backward(decay, states, is_start)
        return states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        differentiate = (
            _differentiate_in_torch if is_backward_transformed(gradient) else _call_backward
        )
        needs_decay = ctx.needs_input_grad[0]
        decay, states, is_start = ctx.saved_tensors
        x_gradient, decay_gradient = differentiate(gradient, decay, states, is_start, needs_decay)
        return decay_gradient if needs_decay else None, x_gradient, None


def _scan_in_torch(decay: Tensor, x: Tensor, is_start: Tensor) -> Tensor:
    """Composes adjacent steps and recurses: linear work, in a logarithmic number of torch calls."""
    if (row_count := x.shape[0]) < 2:
        # Keeps `decay` in the autograd graph, as for longer sequences.
        return x + decay[:, :0].sum()

    def advance_states(rows: slice, states: Tensor) -> Tensor:
        # Masking both factors keeps a NaN in one sequence out of the others, and their gradients.
        mask = is_start[rows, None]
        return x[rows] + decay[rows].masked_fill(mask, 0) * states.masked_fill(mask, 0)

    even, odd = slice(0, row_count - 1, 2), slice(1, None, 2)
    has_start = is_start[even] | is_start[odd]
    even_decay, odd_decay = (decay[rows].masked_fill(has_start[:, None], 0) for rows in (even, odd))
    odd_states = _scan_in_torch(even_decay * odd_decay, advance_states(odd, x[even]), has_start)
    even_states = advance_states(slice(2, None, 2), odd_states[: (row_count - 1) // 2])
    even_states = torch.cat([x[:1], even_states])
    pairs = torch.stack([even_states[: row_count // 2], odd_states], 1)
    return torch.cat([pairs.reshape(row_count // 2 * 2, x.shape[1]), even_states[row_count // 2 :]])


def _differentiate_in_torch(
    gradient: Tensor, decay: Tensor, states: Tensor, is_start: Tensor, with_decay: bool
) -> tuple[Tensor, Tensor]:
    """Computes the gradient of x by the reversed recurrence, with the next row's decay."""
    x_gradient = _scan_in_torch(
        decay.roll(-1, 0).flip(0), gradient.flip(0), is_start.roll(-1, 0).flip(0)
    ).flip(0)
    if not with_decay:
        return x_gradient, decay.new_empty(0)
    return x_gradient, (x_gradient * states.roll(1, 0)).masked_fill(is_start[:, None], 0)


def _should_use_kernel(x: Tensor) -> bool:
    is_available = should_use_cpu_kernels(x.device) or should_use_cuda_kernel(
        "linear_scan", x.device
    )
    return is_available and x.numel() > 0


def _compact_decay(decay: Tensor) -> Tensor:
    """Returns a single row of `decay` if it is broadcast over the rows, as the kernel expects."""
    return (decay if decay.stride(0) else decay[:1]).contiguous()


def _run_forward(decay: Tensor, x: Tensor, is_start: Tensor) -> Tensor:
    if not _should_use_kernel(x):
        return _scan_in_torch(decay, x, is_start).contiguous()
    decay = _compact_decay(decay)
    return kernels.linear_scan.default(decay, x.contiguous(), is_start, False, None)[0]


def _run_backward(
    gradient: Tensor, decay: Tensor, states: Tensor, is_start: Tensor, with_decay: bool
) -> tuple[Tensor, Tensor]:
    if not _should_use_kernel(gradient):
        gradients = _differentiate_in_torch(gradient, decay, states, is_start, with_decay)
        return gradients[0].contiguous(), gradients[1].contiguous()
    return kernels.linear_scan.default(
        _compact_decay(decay), gradient.contiguous(), is_start, True, states if with_decay else None
    )


def _mark_starts(indptr: Tensor, row_count: int) -> Tensor:
    checks.check_row_pointers("x", indptr, row_count)
    is_start = torch.zeros(row_count + 1, dtype=torch.bool, device=indptr.device)
    # The clamp matters during CUDA graph capture, when the values are not validated.
    return is_start.index_fill_(0, indptr.long().clamp(0, row_count), True)[:row_count]


_call_mark_starts = register_opaque_op(
    "_mark_sequence_starts(Tensor indptr, SymInt row_count) -> Tensor",
    _mark_starts,
    lambda indptr, row_count: indptr.new_empty(row_count, dtype=torch.bool),
)
_call_forward = register_opaque_op(
    "_linear_scan_forward(Tensor decay, Tensor x, Tensor is_start) -> Tensor",
    _run_forward,
    lambda decay, x, is_start: x.new_empty(x.shape),
)
_call_backward = register_opaque_op(
    "_linear_scan_backward(Tensor gradient, Tensor decay, Tensor states, Tensor is_start,"
    " bool with_decay) -> (Tensor, Tensor)",
    _run_backward,
    lambda gradient, decay, states, is_start, with_decay: (
        gradient.new_empty(gradient.shape),
        gradient.new_empty(gradient.shape if with_decay else 0),
    ),
)
register_composite_op(
    "linear_scan(Tensor decay, Tensor x, Tensor? indptr=None, Tensor? initial=None) -> Tensor",
    _compute_linear_scan,
)
