"""`propagate`: the mean of x, Ax, ..., A^L x for a square sparse matrix A."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dclmdb_ext.ops import checks
from dclmdb_ext.ops.backend import should_use_cuda_kernel, should_use_native
from dclmdb_ext.ops.csr import search_row_indices
from dclmdb_ext.ops.native import kernels
from dclmdb_ext.ops.registration import (
    is_forward_transformed,
    register_composite_op,
    register_opaque_op,
)

_VALUES_GRADIENT_ERROR = "propagate has no gradient for values; pass values.detach()"


class _Graph(NamedTuple):
    indptr: Tensor
    indices: Tensor
    values: Tensor


class _Options(NamedTuple):
    layers: int
    is_symmetric: bool  # built by nn.LightGCN, so it needs no validation and no transpose
    allow_bfloat16: bool  # the gathered rows may be rounded to bfloat16


def _compute_propagation(
    is_symmetric: bool, x: Tensor, indptr: Tensor, indices: Tensor, values: Tensor, layers: int = 2
) -> Tensor:
    if not is_symmetric:
        _check_arguments(x, indptr, indices, values, layers)
    allow_bfloat16 = x.dtype == torch.bfloat16 or (
        x.dtype == torch.float32 and checks.get_autocast_dtype(x) == torch.bfloat16
    )
    options = _Options(layers, is_symmetric, allow_bfloat16)
    return _propagate(x, _Graph(indptr, indices, values), options)


def _propagate(x: Tensor, graph: _Graph, options: _Options) -> Tensor:
    """Skips the overhead of the autograd Function where no derivative can be requested."""
    if x.requires_grad or is_forward_transformed():
        return _Propagation.apply(x, *graph, options)
    return _call_forward(x, *graph, *options)


def _check_arguments(
    x: Tensor, indptr: Tensor, indices: Tensor, values: Tensor, layers: int
) -> None:
    checks.check_matrices(x=x)
    checks.check_index_vectors(indptr=indptr, indices=indices)
    checks.check_devices(x=x, indptr=indptr, indices=indices, values=values)
    if indptr.shape[0] != x.shape[0] + 1:
        raise ValueError(f"indptr must have {x.shape[0] + 1} entries, got {indptr.shape[0]}")
    if values.shape != indices.shape or values.dtype not in checks.FLOAT_DTYPES:
        raise ValueError(
            f"values must be {indices.shape[0]} floats, got {checks.format_tensor(values)}"
        )
    if values.requires_grad and torch.is_grad_enabled():
        raise ValueError(_VALUES_GRADIENT_ERROR)
    if layers < 0:
        raise ValueError(f"layers must be at least 0, got {layers}")


class _Propagation(torch.autograd.Function):
    """The op is linear in x, so each derivative and the batching rule is another propagation."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        *tensors, options = arguments
        return _call_forward(*tensors, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, *graph, ctx.options = inputs
        ctx.save_for_backward(*graph)
        ctx.save_for_forward(*graph)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            graph = _Graph(*ctx.saved_tensors)
            transpose = graph if ctx.options.is_symmetric else _transpose_graph(*graph)
            gradient = _propagate(gradient, transpose, ctx.options)
        return gradient, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        x_tangent, _, _, values_tangent, _ = tangents
        if values_tangent is not None:
            raise ValueError(_VALUES_GRADIENT_ERROR)
        return _Propagation.apply(x_tangent, *ctx.saved_tensors, ctx.options)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        (x, *constants), (x_dim, *graph_dims, _) = arguments, in_dims
        if any(dim is not None for dim in graph_dims):
            raise ValueError(f"propagate can be vmapped over x only, got graph dims {graph_dims}")
        x = x.movedim(x_dim, 1)
        return _Propagation.apply(x.flatten(1), *constants).view(x.shape), 1


def _transpose_graph(indptr: Tensor, indices: Tensor, values: Tensor) -> _Graph:
    columns, order = indices.sort(stable=True)
    nodes = torch.arange(indptr.shape[0], dtype=columns.dtype, device=columns.device)
    rows = search_row_indices(indptr, indices.shape[0])
    return _Graph(torch.searchsorted(columns, nodes), rows[order], values[order])


def _run_forward(
    x: Tensor,
    indptr: Tensor,
    indices: Tensor,
    values: Tensor,
    layers: int,
    is_symmetric: bool,
    allow_bfloat16: bool,
) -> Tensor:
    if not is_symmetric:
        checks.check_csr("indices", indptr, indices, len(x))
        indptr, indices = indptr.long().contiguous(), indices.int().contiguous()
    if layers == 0 or x.numel() == 0:
        return x.clone(memory_format=torch.contiguous_format)
    dtype = checks.get_accumulation_dtype(x.dtype)
    graph = indptr, indices, values.to(dtype).contiguous()
    # Horner's rule: x + A(x + A(x + ...)), with the mean applied by the last layer.
    scales = [1.0] * (layers - 1) + [1 / (layers + 1)]

    if allow_bfloat16 and should_use_cuda_kernel("propagate_layer_bfloat16", x.device):
        x = x.contiguous()
        h = x.bfloat16()
        for layer, scale in enumerate(scales, 1):
            out = torch.empty_like(x if layer == layers else h)
            kernels.propagate_layer_bfloat16.default(h, x, *graph, scale, out)
            h = out
        return h

    kernel = kernels.propagate_layer.default if should_use_native(x.device) else _run_layer_in_torch
    h = first_layer = x.to(dtype).contiguous()
    for scale in scales:
        h = kernel(h, first_layer, *graph, scale)
    return h.to(x.dtype)


def _run_layer_in_torch(
    h: Tensor, x: Tensor, indptr: Tensor, indices: Tensor, values: Tensor, scale: float
) -> Tensor:
    if checks.is_capturing(x):  # the graph was not validated, so it is clamped
        indptr = indptr.clamp(0, len(indices)).cummax(0).values
        indptr[:1].zero_()
        indices = indices.clamp(0, len(x) - 1)
    # embedding_bag is a CSR product with a fixed summation order on every device.
    product = torch.nn.functional.embedding_bag(
        indices.long(), h, indptr[:-1], mode="sum", per_sample_weights=values
    )
    return product.add_(x).mul_(scale)


_TENSORS_SCHEMA = "Tensor x, Tensor indptr, Tensor indices, Tensor values"
_call_forward = register_opaque_op(
    f"_propagate_forward({_TENSORS_SCHEMA}, int layers, bool is_symmetric, bool allow_bfloat16)"
    " -> Tensor",
    _run_forward,
    lambda x, *_: x.new_empty(x.shape),
)
for _name, _is_symmetric in (("propagate", False), ("_propagate_symmetric", True)):
    register_composite_op(
        f"{_name}({_TENSORS_SCHEMA}, int layers=2) -> Tensor",
        functools.partial(_compute_propagation, _is_symmetric),
    )
