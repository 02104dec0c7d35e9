"""The softmax's log partition function and its gradients, computed in blocks of logits."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from dclmdb_ext.ops.backend import should_use_cpu_kernels, should_use_native
from dclmdb_ext.ops.native import kernels

# Logits per block: small enough to stay in a CPU's cache, and large enough to fill a GPU.
_CPU_BLOCK_SIZE, _GPU_BLOCK_SIZE = 2**20, 2**23
_MIN_BLOCK_ROWS = 128  # below this, a matrix product runs far under its peak throughput
_CUDA_MAX_DIM = 128


class LogPartition(NamedTuple):
    """The outputs of `log_partition`. The gradients are empty unless they were requested."""

    log_sums: Tensor  # [B]: log sum_j exp(<w, z_j> + offsets_j)
    w_gradient: Tensor  # [B, d]: gradient of the weighted sum of those values
    z_gradient: Tensor  # [C, d]


def can_fuse_softmax(device: torch.device, d: int) -> bool:
    """Returns whether the fused softmax kernels apply. A GPU needs bfloat16 tensor cores."""
    if should_use_cpu_kernels(device):
        return True
    return d <= _CUDA_MAX_DIM and should_use_native(device) and not _is_before_ampere(device)


@functools.cache
def _is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def compute_log_partition(
    w: Tensor,
    z: Tensor,
    offsets: Tensor,
    weights: Tensor,
    *,
    matmul_dtype: torch.dtype | None = None,
    with_gradients: bool = True,
    penalties: tuple[Tensor, Tensor] | None = None,
) -> LogPartition:
    """Computes `logsumexp(w @ z.T + offsets, 1)` without materialising all logits.

    Args:
        w: [B, d] query vectors.
        z: [C, d] item vectors.
        offsets: [C] values added to each row of logits.
        weights: [B] weight of each row in the sum that is differentiated.
        matmul_dtype: A lower precision to which matrix operands may be rounded.
        with_gradients: Whether to compute the gradients.
        penalties: Flat indices into the [B, C] logits, and the values to add at them.

    Returns:
        The [B] values, and the gradients of their weighted sum.
    """
    is_float32 = w.dtype == torch.float32
    if is_float32 and penalties is None and w.numel() and can_fuse_softmax(w.device, w.shape[1]):
        tensors = (x.contiguous() for x in (w, z, offsets, weights))
        return LogPartition(
            *kernels.log_partition.default(*tensors, matmul_dtype == torch.bfloat16, with_gradients)
        )

    result = LogPartition(
        w.new_empty(len(w)), *(x.new_zeros(x.shape if with_gradients else 0) for x in (w, z))
    )
    use_kernel = is_float32 and should_use_native(w.device)
    normalize_rows = kernels.softmax_rows.default if use_kernel else _normalize_rows_in_torch
    dtype = w.dtype if w.is_cpu else matmul_dtype or w.dtype
    w, z, offsets, weights = w.to(dtype), z.to(dtype), offsets.contiguous(), weights.contiguous()
    step = max((_CPU_BLOCK_SIZE if w.is_cpu else _GPU_BLOCK_SIZE) // len(z), _MIN_BLOCK_ROWS)
    for first in range(0, len(w), step):
        block = slice(first, first + step)
        logits = (w[block] @ z.T).to(offsets.dtype)
        if penalties:
            flat_indices, values = penalties
            indices = flat_indices - first * len(z)
            clamped = indices.clamp(0, logits.numel() - 1)
            logits.view(-1).index_add_(0, clamped, values.where(clamped == indices, 0))
        normalize_rows(logits, offsets, weights[block], result.log_sums[block])
        if with_gradients:
            probabilities = logits.to(dtype)
            result.w_gradient[block] = probabilities @ z
            result.z_gradient.add_(probabilities.T @ w[block])
    return result


def _normalize_rows_in_torch(
    logits: Tensor, offsets: Tensor, weights: Tensor, log_sums: Tensor
) -> None:
    """Overwrites each row of `logits` with weight * softmax(row + offsets)."""
    max_logits = logits.add_(offsets).amax(1, keepdim=True)
    sums = logits.sub_(max_logits).exp_().sum(1, keepdim=True)
    logits.mul_(weights[:, None] / sums)
    log_sums.copy_((max_logits + sums.log()).squeeze(1))
