"""Helpers for in-batch contrastive losses. Their cost is quadratic, so they run on small groups."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_GROUP_SIZE = 128
_CPU_GROUPS_PER_CALL = 8  # keeps the similarity matrices in cache


def compute_grouped_loss(loss: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Applies a loss to groups of at most `_GROUP_SIZE` consecutive examples.

    Args:
        loss: Maps tensors of shape [groups, n, ...] to losses of shape [groups, n].
        *tensors: The arguments of `loss`, each of shape [B, ...].

    Returns:
        Each example's loss, [B].
    """
    group_count, remainder = divmod(len(tensors[0]), _GROUP_SIZE)
    step = _CPU_GROUPS_PER_CALL if tensors[0].is_cpu else group_count + 1
    shapes = [
        (min(step, group_count - start), _GROUP_SIZE) for start in range(0, group_count, step)
    ]
    shapes += [(1, remainder)] * (remainder > 0)
    chunks = zip(*(x.split([groups * n for groups, n in shapes]) for x in tensors), strict=True)
    losses = [
        loss(*(tensor.unflatten(0, shape) for tensor in chunk)).flatten()
        for shape, chunk in zip(shapes, chunks, strict=True)
    ]
    return torch.cat(losses)


class _L2Normalize(torch.autograd.Function):
    """L2 normalisation, with half as many passes over the vectors as autograd's backward."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        scales = (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) + 1e-12).reciprocal()
        ctx.save_for_backward(normalized := vectors * scales, scales)
        return normalized

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        normalized, scales = ctx.saved_tensors
        projection = (gradient * normalized).sum(-1, keepdim=True)
        return torch.addcmul(gradient, normalized, projection, value=-1).mul_(scales)


normalize = _L2Normalize.apply
