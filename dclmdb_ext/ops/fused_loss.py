"""`fused_loss`: the BPR loss and both triplet losses, on gathered embedding rows."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from dclmdb_ext.ops import checks
from dclmdb_ext.ops.backend import should_use_cpu_kernels, should_use_native
from dclmdb_ext.ops.native import LOSS_ROWS_SCHEMA, LOSS_SCALARS_SCHEMA, kernels
from dclmdb_ext.ops.registration import (
    compute_reference_gradients,
    is_backward_transformed,
    is_eager,
    is_forward_transformed,
    register_composite_op,
    register_opaque_op,
)

TRIPLET_SIGNS = {"distance": 1.0, "similarity": -1.0}
_NONE, _MEAN, _SUM = range(3)  # enum Reduction in csrc/bindings/ops.cpp
_REDUCTIONS = {"none": _NONE, "mean": _MEAN, "sum": _SUM}


class _Options(NamedTuple):
    """The scalar arguments of the kernel, in the order of its signature."""

    alpha: float
    beta: float
    margin: float
    triplet_sign: float
    reduction: int


def _compute_fused_loss(
    w: Tensor,
    z_pos: Tensor,
    z_neg: Tensor,
    u: Tensor | None = None,
    i_pos: Tensor | None = None,
    alpha: float = 0.05,
    beta: float = 0.005,
    margin: float = 0.2,
    weight: Tensor | None = None,
    triplet: str = "distance",
    reduction: str = "mean",
) -> Tensor:
    if triplet not in TRIPLET_SIGNS:
        raise ValueError(f"triplet must be 'distance' or 'similarity', got {triplet!r}")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    rows = _prepare_rows(w, z_pos, z_neg, u, i_pos)
    options = _Options(alpha, beta, margin, TRIPLET_SIGNS[triplet], _REDUCTIONS[reduction])
    if weight is not None:
        checks.check_devices(w=w, weight=weight)
        if weight.shape != w.shape[:1]:
            raise ValueError(f"weight must be of shape [{w.shape[0]}], got {list(weight.shape)}")
        weight = weight.detach().to(checks.get_accumulation_dtype(rows[0].dtype)).contiguous()
    if is_forward_transformed():
        return _compute_reference_loss(*rows, weight=weight, options=options)
    # The output gradient of a reduced loss is nearly always 1, so the CPU kernel writes the row
    # gradients in the forward pass, while the rows are in cache. Backward must then read the
    # output gradient's value, which rules out GPUs and tracing.
    with_gradients = (
        reduction != "none"
        and is_eager(w)
        and w.requires_grad
        and torch.is_grad_enabled()
        and should_use_cpu_kernels(w.device)
    )
    return _FusedLoss.apply(*rows, weight, options, with_gradients)


def _prepare_rows(
    w: Tensor, z_pos: Tensor, z_neg: Tensor, u: Tensor | None, i_pos: Tensor | None
) -> list[Any]:
    """Validates the rows, and returns them in one kernel dtype with unit stride along d."""
    shape, dtype, device, z_neg_shape = w.shape, w.dtype, w.device, tuple(z_neg.shape)
    if len(shape) != 2 or dtype not in checks.FLOAT_DTYPES:
        raise ValueError(f"w must be floating point and [B, d], got {checks.format_tensor(w)}")
    if len(z_neg_shape) == 3:
        if z_neg_shape[1] == 0:
            raise ValueError(f"z_neg must have at least one negative, got {list(z_neg_shape)}")
        z_neg_shape = z_neg_shape[::2]
    needs_conversion = not w.is_contiguous() or (dtype.itemsize < 4 and not w.is_cuda)
    for name, x in (("z_pos", z_pos), ("z_neg", z_neg), ("u", u), ("i_pos", i_pos)):
        if x is None:
            continue
        if (z_neg_shape if name == "z_neg" else x.shape) != shape:
            raise ValueError(f"{name} is {list(x.shape)}, which does not match w, {list(shape)}")
        if x.device != device:
            checks.check_devices(w=w, **{name: x})
        if x.dtype != w.dtype:
            if x.dtype not in checks.FLOAT_DTYPES:
                raise ValueError(f"{name} must be floating point, got {x.dtype}")
            if checks.get_autocast_dtype(w) is None:
                raise ValueError(f"{name} is {x.dtype} but w is {w.dtype}: use one dtype")
            dtype, needs_conversion = torch.promote_types(dtype, x.dtype), True
        needs_conversion = needs_conversion or not x.is_contiguous()
    rows = [w, z_pos, z_neg, u, i_pos]
    if not needs_conversion:
        return rows
    dtype = dtype if w.is_cuda else checks.get_accumulation_dtype(dtype)
    return [
        x if x is None or (x.dtype == dtype and x.stride(-1) == 1) else x.to(dtype).contiguous()
        for x in rows
    ]


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.options, with_gradients = arguments
        kernel = kernels.fused_loss.default if with_gradients else _call_forward
        loss, score_gradients, *gradients = kernel(*tensors, *ctx.options, with_gradients)
        ctx.gradients = gradients and _align_gradients(gradients, *tensors)
        ctx.save_for_backward(*tensors, score_gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd may modify the precomputed gradients in place, so they are used only once.
        gradients, ctx.gradients = ctx.gradients, None
        if is_backward_transformed(loss_gradient):
            *rows, weight, _ = ctx.saved_tensors
            loss = functools.partial(_compute_reference_loss, weight=weight, options=ctx.options)
            gradients = compute_reference_gradients(loss, rows, loss_gradient)
        elif not gradients or loss_gradient.item() != 1:
            *rows, weight, score_gradients = ctx.saved_tensors
            gradients = _call_backward(*rows, score_gradients, loss_gradient, ctx.options.reduction)
            gradients = _align_gradients(gradients, *rows, weight)
        return *gradients, None, None, None


def _align_gradients(gradients: list[Any], *tensors: Tensor | None) -> list[Any]:
    """Inserts None for an absent u or i_pos, for which the kernels return no gradient."""
    _, _, _, u, i_pos, _ = tensors
    if i_pos is None:
        gradients.append(None)
    if u is None:
        gradients.insert(-1, None)
    return gradients


def _run_forward(w: Tensor, *arguments: Any) -> list[Tensor]:
    """Returns the loss and its [B, 3 + K] score gradients (`ScoreSlot` in csrc/common/loss.h)."""
    if should_use_native(w.device):
        return kernels.fused_loss.default(w, *arguments)
    return _run_forward_in_torch(w, *arguments)


def _run_backward(w: Tensor, *arguments: Any) -> list[Tensor]:
    """Returns one gradient for each row argument that is not None."""
    if should_use_native(w.device):
        return kernels.fused_loss_backward.default(w, *arguments)
    return _run_backward_in_torch(w, *arguments)


def _upcast_rows(*rows: Any) -> list[Any]:
    return [x if x is None else x.to(checks.get_accumulation_dtype(x.dtype)) for x in rows]


def _view_as_3d(z_neg: Tensor) -> Tensor:
    return z_neg if z_neg.dim() == 3 else z_neg[:, None]


def _compute_terms(*rows: Any, options: _Options) -> tuple[Tensor, Tensor]:
    """Returns the [B, K] score differences, and the [B, 2] hinge losses for u and i_pos."""
    w, z_pos, z_neg, u, i_pos = _upcast_rows(*rows)
    scores = (w * z_pos).sum(1)
    hinges = [
        torch.zeros_like(scores)
        if base is None
        else (options.triplet_sign * (scores - (base * anchor).sum(1)) + options.margin).relu()
        for base, anchor in ((u, z_pos), (i_pos, w))
    ]
    return scores[:, None] - (w[:, None] * _view_as_3d(z_neg)).sum(2), torch.stack(hinges, 1)


def _reduce_terms(
    differences: Tensor, hinges: Tensor, weight: Tensor | None, options: _Options
) -> Tensor:
    losses = options.beta * hinges.sum(1) - options.alpha * logsigmoid(differences).mean(1)
    if weight is not None:
        losses = losses * weight
    if options.reduction == _NONE:
        return losses
    return losses.mean() if options.reduction == _MEAN and losses.numel() else losses.sum()


def _compute_reference_loss(*rows: Any, weight: Tensor | None, options: _Options) -> Tensor:
    """Computes the loss in ordinary torch ops, which support every kind of derivative."""
    return _reduce_terms(*_compute_terms(*rows, options=options), weight, options)


def _run_forward_in_torch(*arguments: Any) -> list[Tensor]:
    *rows, weight, alpha, beta, margin, triplet_sign, reduction, _ = arguments
    options = _Options(alpha, beta, margin, triplet_sign, reduction)
    differences, hinges = _compute_terms(*rows, options=options)
    for_hinges = hinges.sign() * (-triplet_sign * beta)
    for_negatives = differences.neg().sigmoid() * (alpha / differences.shape[1])
    for_positive = -for_hinges.sum(1, keepdim=True) - for_negatives.sum(1, keepdim=True)
    score_gradients = torch.cat([for_hinges, for_positive, for_negatives], 1)
    if weight is not None:
        score_gradients *= weight[:, None]
    return [_reduce_terms(differences, hinges, weight, options), score_gradients]


def _run_backward_in_torch(*arguments: Any) -> list[Tensor]:
    *rows, score_gradients, loss_gradient, reduction = arguments
    w, z_pos, z_neg, u, i_pos = _upcast_rows(*rows)
    scale = loss_gradient.reshape(-1, 1) / (max(len(w), 1) if reduction == _MEAN else 1)
    for_u, for_i, for_positive, for_negatives = (score_gradients * scale).tensor_split([1, 2, 3], 1)
    for_negatives = for_negatives[:, :, None]
    w_gradient = for_positive * z_pos + (for_negatives * _view_as_3d(z_neg)).sum(1)
    gradients = [
        w_gradient if i_pos is None else w_gradient + for_i * i_pos,
        for_positive * w if u is None else for_positive * w + for_u * u,
        (for_negatives * w[:, None]).reshape(z_neg.shape),
        for_u * z_pos,
        for_i * w,
    ]
    pairs = zip(gradients, rows, strict=True)
    return [gradient.to(x.dtype).contiguous() for gradient, x in pairs if x is not None]


def _allocate_forward_outputs(*arguments: Any) -> list[Tensor]:
    w, _, z_neg, *_, reduction, _ = arguments
    allocate = functools.partial(w.new_empty, dtype=checks.get_accumulation_dtype(w.dtype))
    loss = allocate(w.shape[:1] if reduction == _NONE else ())
    return [loss, allocate((w.shape[0], 3 + _view_as_3d(z_neg).shape[1]))]


def _allocate_backward_outputs(*arguments: Any) -> list[Tensor]:
    *rows, _, _, _ = arguments
    return [x.new_empty(x.shape) for x in rows if x is not None]


_call_forward = register_opaque_op(
    f"_fused_loss_forward({LOSS_ROWS_SCHEMA}, Tensor? weight, {LOSS_SCALARS_SCHEMA},"
    " int reduction, bool with_gradients) -> Tensor[]",
    _run_forward,
    _allocate_forward_outputs,
)
_call_backward = register_opaque_op(
    f"_fused_loss_backward({LOSS_ROWS_SCHEMA}, Tensor score_gradients, Tensor loss_gradient,"
    " int reduction) -> Tensor[]",
    _run_backward,
    _allocate_backward_outputs,
)
register_composite_op(
    "fused_loss(Tensor w, Tensor z_pos, Tensor z_neg, Tensor? u=None, Tensor? i_pos=None,"
    " float alpha=0.05, float beta=0.005, float margin=0.2, Tensor? weight=None,"
    ' str triplet="distance", str reduction="mean") -> Tensor',
    _compute_fused_loss,
)
