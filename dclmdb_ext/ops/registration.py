"""Registers ops in `torch.ops.dclmdb`, and connects them to autograd and torch.compile.

A differentiable op has two levels. The public op validates shapes and applies an autograd Function.
The Function calls an opaque op, which selects the backend when it runs. torch.compile traces
through the first level only, so a compiled graph never fixes the backend.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_EAGER_TYPES = (Tensor, torch.nn.Parameter)

is_transform_active = torch._C._are_functorch_transforms_active  # torch.func.grad, vmap and others
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # from is_grads_batched=True
_library = torch.library.Library("dclmdb", "DEF")


def is_eager(tensor: Tensor) -> bool:
    """Returns whether `tensor` has data and no dispatch mode, such as a tracer, is active."""
    return type(tensor) in _EAGER_TYPES and not torch._C._len_torch_dispatch_stack()


def _define_op(schema: str) -> str:
    """Returns the op's name, including any overload name."""
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    return schema.partition("(")[0]


def register_composite_op(schema: str, function: Callable[..., Tensor]) -> None:
    """Registers an op that autograd, `torch.func` and torch.compile trace through.

    Args:
        schema: The op's name and signature.
        function: The implementation.
    """
    name = _define_op(schema)
    _library.impl(name, function, "CompositeImplicitAutograd")
    # Runs `function` before torch.func unwraps the arguments, so that its calls are transformed.
    _library.impl(name, function, "FuncTorchDynamicLayerFrontMode")


def register_opaque_op[T](
    schema: str, function: Callable[..., T], fake_function: Callable[..., Any]
) -> Callable[..., T]:
    """Registers an op that has no derivative, and that torch.compile does not trace through.

    Args:
        schema: The op's name and signature.
        function: The implementation, which may read tensor values and select a backend.
        fake_function: Returns uninitialised outputs of the right shapes and dtypes.

    Returns:
        A function that calls the op, but skips the dispatcher for an eager first argument.
    """
    name = _define_op(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"dclmdb::{name}", fake_function, lib=_library)
    op = getattr(torch.ops.dclmdb, name).default

    def call_op(*arguments: Any) -> T:
        return (function if is_eager(arguments[0]) else op)(*arguments)

    return call_op


def is_forward_transformed() -> bool:
    """Returns whether forward-mode AD or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or is_transform_active()


def is_backward_transformed(output_gradient: Tensor) -> bool:
    """Returns whether the backward pass is itself being differentiated or vectorised."""
    return torch.is_grad_enabled() or is_transform_active() or _is_batched(output_gradient)


def compute_reference_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], output_gradient: Tensor
) -> list[Tensor | None]:
    """Backpropagates `output_gradient` through `function(*inputs)` with autograd.

    Returns:
        One gradient for each input, or None where the input does not require one.
    """
    with torch.enable_grad():
        # Views keep the gradients separate when one tensor is passed as several inputs.
        views = [x if x is None else x.view_as(x) for x in inputs]
        output = function(*views)
    variables = [x for x in views if x is not None and x.requires_grad]
    create_graph = torch.is_grad_enabled()
    gradients = iter(
        torch.autograd.grad(output, variables, output_gradient, create_graph=create_graph)
    )
    return [next(gradients) if x is not None and x.requires_grad else None for x in views]
