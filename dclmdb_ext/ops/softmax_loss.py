"""`softmax_loss`: cross-entropy over all items, without materialising the logit matrix."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dclmdb_ext.ops import checks
from dclmdb_ext.ops.log_partition import can_fuse_softmax, compute_log_partition
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.registration import (
    compute_reference_gradients,
    is_backward_transformed,
    is_eager,
    is_forward_transformed,
    register_composite_op,
    register_opaque_op,
)

_REDUCTIONS = ("mean", "sum", "none")

# The loss, and its gradients for users and for items, which are empty unless requested.
type _Outputs = tuple[Tensor, Tensor, Tensor]


class _Options(NamedTuple):
    temperature: float
    ignore_index: int
    reduction: str
    matmul_dtype: torch.dtype  # the operands of matrix products may be rounded to this


def _compute_softmax_loss(
    users: Tensor,
    items: Tensor,
    targets: Tensor,
    offsets: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    matmul_dtype = users.dtype
    autocast_dtype = checks.get_autocast_dtype(users)
    if autocast_dtype and torch.float64 not in (users.dtype, items.dtype):
        matmul_dtype = autocast_dtype
        users, items = (x.float() if x.is_floating_point() else x for x in (users, items))
    _check_arguments(users, items, targets, offsets, weight, reduction)

    dtype, shape = checks.get_accumulation_dtype(users.dtype), targets.shape
    if users.dtype != dtype:
        users, items = users.to(dtype), items.to(dtype)
    if len(shape) > 1:
        users, targets = users.flatten(0, -2), targets.flatten()
    if offsets is not None:
        offsets = offsets.to(dtype)
    if weight is not None:
        weight = weight.detach().to(dtype).flatten()
    if isinstance(temperature, Tensor):
        users = _divide_by_temperature(users, targets != ignore_index, temperature)
        temperature = 1.0
    elif not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    tensors = users, items, targets.long(), offsets, weight
    options = _Options(temperature, ignore_index, reduction, matmul_dtype)

    if is_forward_transformed():
        loss = _compute_reference_loss(*tensors, options)
    else:
        # The gradients of a reduced loss are known up to a factor, so forward computes them from
        # the logits that it already has.
        needs_gradients = torch.is_grad_enabled() and (users.requires_grad or items.requires_grad)
        loss = _SoftmaxLoss.apply(*tensors, options, needs_gradients and reduction != "none")
    return loss.view(shape) if reduction == "none" else loss


def _divide_by_temperature(users: Tensor, is_kept: Tensor, temperature: Tensor) -> Tensor:
    """Applies a tensor temperature in torch, so that autograd computes its gradient."""
    if temperature.numel() != 1:
        raise ValueError(f"temperature must have one element, got {list(temperature.shape)}")
    # An ignored row may contain NaN, which must not reach the gradient of `temperature`.
    return users.where(is_kept[:, None], 0) / temperature.to(users.dtype).reshape(())


def _check_arguments(
    users: Tensor,
    items: Tensor,
    targets: Tensor,
    offsets: Tensor | None,
    weight: Tensor | None,
    reduction: str,
) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    shape, item_shape, device = tuple(users.shape), items.shape, users.device
    if len(shape) < 2 or users.dtype not in checks.FLOAT_DTYPES:
        raise ValueError(
            f"users must be floating point and [B, ..., d], got {checks.format_tensor(users)}"
        )
    if len(item_shape) != 2 or item_shape[1] != shape[-1] or items.dtype != users.dtype:
        raise ValueError(
            f"items is {checks.format_tensor(items)} but users is {checks.format_tensor(users)}: "
            "items must be a matrix, and their widths and dtypes must match"
        )
    if not 0 < item_shape[0] <= checks.MAX_ROWS:
        raise ValueError(
            f"items must have at least one row and at most {checks.MAX_ROWS}, got {item_shape[0]}"
        )
    if targets.shape != shape[:-1] or targets.dtype not in checks.INDEX_DTYPES:
        raise ValueError(
            f"targets must be int32 or int64 of shape {list(shape[:-1])}, "
            f"got {checks.format_tensor(targets)}"
        )
    if weight is not None and weight.shape != targets.shape:
        raise ValueError(f"weight must be of shape {list(targets.shape)}, got {list(weight.shape)}")
    if offsets is not None and offsets.shape != item_shape[:1]:
        raise ValueError(f"offsets must be of shape [{item_shape[0]}], got {list(offsets.shape)}")
    if offsets is not None and offsets.requires_grad:
        raise ValueError(
            "offsets are fixed, got requires_grad=True; to learn a bias, add a column to items"
        )
    for x in (items, targets, offsets, weight):
        if x is not None and x.device != device:
            checks.check_devices(
                users=users, items=items, targets=targets, offsets=offsets, weight=weight
            )


class _SoftmaxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.options, with_gradients = arguments
        loss, *gradients = _call_forward(*tensors, *ctx.options, with_gradients)
        ctx.gradients = gradients if with_gradients else None
        ctx.save_for_backward(*tensors)
        return loss

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd may modify the precomputed gradients in place, so they are used only once.
        gradients, ctx.gradients = ctx.gradients, None
        if is_backward_transformed(loss_gradient):
            users, items, targets, offsets, weight = ctx.saved_tensors
            gradients = compute_reference_gradients(
                lambda w, z: _compute_reference_loss(w, z, targets, offsets, weight, ctx.options),
                [users, items],
                loss_gradient,
            )
        elif ctx.options.reduction == "none":
            *tensors, weight = ctx.saved_tensors
            weight = loss_gradient if weight is None else weight * loss_gradient
            options = ctx.options._replace(reduction="sum")
            _, *gradients = _call_forward(*tensors, weight, *options, True)
        else:
            if gradients is None:
                _, *gradients = _call_forward(*ctx.saved_tensors, *ctx.options, True)
            is_readable = is_eager(loss_gradient) and loss_gradient.is_cpu
            if not is_readable or loss_gradient.item() != 1:
                gradients = [gradient * loss_gradient for gradient in gradients]
        return *gradients, None, None, None, None, None


def _mask_ignored_rows(
    users: Tensor, is_kept: Tensor, weight: Tensor | None, reduction: str
) -> tuple[Tensor, Tensor]:
    """Zeroes the ignored rows of `users` and `weight`, and normalises `weight` for "mean"."""
    weight = is_kept.to(users.dtype) if weight is None else weight.where(is_kept, 0)
    if reduction == "mean":
        weight = weight / is_kept.sum().clamp(min=1)
    return users.where(is_kept[:, None], 0), weight


def _compute_reference_loss(
    users: Tensor,
    items: Tensor,
    targets: Tensor,
    offsets: Tensor | None,
    weight: Tensor | None,
    options: _Options,
) -> Tensor:
    """Computes the loss from the full logit matrix, which supports every kind of derivative."""
    is_kept = targets != options.ignore_index
    users, weight = _mask_ignored_rows(users, is_kept, weight, options.reduction)
    logits = (users / options.temperature @ items.T).to(users.dtype)
    logits = logits if offsets is None else logits + offsets
    losses = weight * cross_entropy(
        logits, targets, ignore_index=options.ignore_index, reduction="none"
    )
    return losses if options.reduction == "none" else losses.sum()


def _run_forward(
    users: Tensor,
    items: Tensor,
    targets: Tensor,
    offsets: Tensor | None,
    weight: Tensor | None,
    temperature: float,
    ignore_index: int,
    reduction: str,
    matmul_dtype: torch.dtype,
    with_gradients: bool,
) -> _Outputs:
    """Validates `targets`, handles ignored rows and applies the reduction."""
    (row_count, d), kept_rows = users.shape, None
    extremes = checks.read_extremes(targets)
    if not extremes:  # graph capture needs static shapes, so ignored rows are masked
        is_kept = targets != ignore_index
        users, weight = _mask_ignored_rows(users, is_kept, weight, reduction)
        targets = targets.where(is_kept, -1)
    else:
        if extremes[0] <= ignore_index <= extremes[1]:
            kept_rows = (targets != ignore_index).nonzero().squeeze(1)
            users, targets = users[kept_rows], targets[kept_rows]
            weight = weight if weight is None else weight[kept_rows]
            extremes = checks.read_extremes(targets)
        checks.check_bounds("targets", extremes, items.shape[0])
        kept_count = targets.numel()
        scale = 1 / kept_count if reduction == "mean" and kept_count else 1
        weight = users.new_full((kept_count,), scale) if weight is None else weight * scale

    if users.dtype == torch.float32 and users.numel() and can_fuse_softmax(users.device, d):
        losses, user_gradient, item_gradient = kernels.softmax_terms.default(
            users.contiguous(),
            items.contiguous(),
            offsets if offsets is None else offsets.contiguous(),
            weight,
            matmul_dtype == torch.bfloat16,
            with_gradients,
            targets.contiguous(),
            temperature,
        )
    else:
        with torch.autocast(users.device.type, enabled=False):
            losses, user_gradient, item_gradient = _compute_terms_in_torch(
                users, items, targets, offsets, weight, temperature, matmul_dtype, with_gradients
            )

    loss = losses * weight if reduction == "none" else losses.dot(weight)
    if kept_rows is not None and reduction == "none":
        loss = _scatter_rows(loss, kept_rows, row_count)
    if kept_rows is not None and with_gradients:
        user_gradient = _scatter_rows(user_gradient, kept_rows, row_count)
    return loss, user_gradient, item_gradient


def _scatter_rows(values: Tensor, rows: Tensor, row_count: int) -> Tensor:
    return values.new_zeros(row_count, *values.shape[1:]).index_copy_(0, rows, values)


def _compute_terms_in_torch(
    users: Tensor,
    items: Tensor,
    targets: Tensor,
    offsets: Tensor | None,
    weight: Tensor,
    temperature: float,
    matmul_dtype: torch.dtype,
    with_gradients: bool,
) -> _Outputs:
    """Returns each row's loss, and the gradients of their weighted sum."""
    w, offsets = users / temperature, items.new_zeros(len(items)) if offsets is None else offsets
    log_sums, w_gradient, z_gradient = compute_log_partition(
        w, items, offsets, weight, matmul_dtype=matmul_dtype, with_gradients=with_gradients
    )
    # As in the kernels, an out-of-range target contributes no target logit.
    indices = targets.clamp(0, len(items) - 1)
    is_valid, target_rows = indices == targets, items.index_select(0, indices)
    target_logits = offsets.index_select(0, indices) + torch.linalg.vecdot(w, target_rows)
    if with_gradients:
        weight = weight.where(is_valid, 0)[:, None]
        w_gradient.addcmul_(target_rows, weight, value=-1).div_(temperature)
        # Unlike index_add_, this sums in a fixed order on a GPU.
        z_gradient -= torch.ops.aten.embedding_dense_backward(
            w.mul_(weight), indices, len(items), -1, False
        )
    return log_sums - target_logits.where(is_valid, 0), w_gradient, z_gradient


def _allocate_outputs(users: Tensor, items: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, reduction, _, with_gradients = arguments
    gradients = (x.new_empty(x.shape if with_gradients else 0) for x in (users, items))
    return users.new_empty(users.shape[:1] if reduction == "none" else ()), *gradients


_call_forward = register_opaque_op(
    "_softmax_loss_forward(Tensor users, Tensor items, Tensor targets, Tensor? offsets,"
    " Tensor? weight, float temperature, int ignore_index, str reduction, ScalarType matmul_dtype,"
    " bool with_gradients) -> (Tensor, Tensor, Tensor)",
    _run_forward,
    _allocate_outputs,
)
# Torch tries the overloads in this order. `float` accepts NumPy scalars, which `Scalar` does not,
# but it must come last because it would also accept a tensor and drop its gradient.
for _overload, _temperature in {
    "": "Scalar temperature=1.0",
    ".Tensor": "Tensor? temperature=None",
    ".float": "float temperature=1.0",
}.items():
    register_composite_op(
        f"softmax_loss{_overload}(Tensor users, Tensor items, Tensor targets,"
        f" Tensor? offsets=None, {_temperature}, Tensor? weight=None,"
        ' str reduction="mean", int ignore_index=-100) -> Tensor',
        _compute_softmax_loss,
    )
