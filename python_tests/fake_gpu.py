"""A fake GPU for testing the Python side of the CUDA code paths: `pytest --fake-gpu -k cuda`.

Its tensors are CPU tensors that report cuda:0. As on a real GPU, mixing devices raises an error,
NumPy cannot read them, and CPU-only kernels reject them. `install` cannot be undone, so it needs
its own process.
"""

import contextlib
import operator
from types import SimpleNamespace

import torch
from torch._C import DispatchKey
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from dclmdb_ext.ops import native

aten, CUDA_DEVICE = torch.ops.aten, torch.device("cuda", 0)
BACKEND_DEVICE = "fakegpu:0"
TRANSFER_OPS = (aten.copy_, aten._to_copy)
INDEXING_OPS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
capture = SimpleNamespace(is_active=False)


@contextlib.contextmanager
def capture_graph(*_, **__):
    """Replaces `torch.cuda.graph`: runs eagerly, and rejects ops that cannot be captured."""
    capture.is_active = True
    try:
        yield
    finally:
        capture.is_active = False


def check_capturable(operation):
    if capture.is_active:
        raise RuntimeError(f"{operation} synchronises with the host during CUDA graph capture")


def is_synchronising(op, args, kwargs):
    if op.overloadpacket in INDEXING_OPS:
        return any(x is not None and (x.dtype == torch.bool or not x.is_cuda) for x in args[1])
    if op.overloadpacket is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


class FakeCudaTensor(torch.Tensor):
    """A wrapper tensor whose device is PrivateUse1 in C++ and cuda:0 in Python."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = CUDA_DEVICE, True

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=BACKEND_DEVICE, **layout
        )
        self.host = host
        return self

    def __repr__(self):
        return f"FakeCudaTensor({self.host})"

    def tolist(self):
        check_capturable("tolist")
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run_op(op, args, kwargs or {})


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        super().__init__()


class DeviceRenamingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def rename_device(x):
            return (
                BACKEND_DEVICE
                if isinstance(x, str | torch.device) and str(x) in ("cuda", "cuda:0")
                else x
            )

        if function is not torch.device:
            args = map(rename_device, args)
            kwargs = {name: rename_device(x) for name, x in (kwargs or {}).items()}
        return function(*args, **kwargs or {})


class FakeGpuMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "dclmdb":  # Python implementations must also run under this mode
            with FakeGpuMode():
                if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
                    return op.decompose(*args, **kwargs or {})
                return op._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        return run_op(op, args, kwargs or {})


def run_op(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_on_gpu = any(isinstance(x, FakeCudaTensor) for x in tensors)
    if is_on_gpu and op.overloadpacket not in TRANSFER_OPS:
        if op.overloadpacket in INDEXING_OPS and isinstance(args[0], FakeCudaTensor):
            tensors = [x for x in args[2:3] if isinstance(x, torch.Tensor)]
        if any(
            not isinstance(x, FakeCudaTensor) and (x.dim() or op.namespace != "aten")
            for x in tensors
        ):
            raise RuntimeError(f"{op} expected all tensors on one device, but found cuda:0 and cpu")
        if op.namespace == "dclmdb_native" and op._opname in native.CPU_ONLY_KERNELS:
            raise NotImplementedError(f"{op} has no CUDA kernel")
    target = kwargs.get("device")
    is_output_on_gpu = is_on_gpu if target is None else torch.device(target).type != "cpu"
    is_recorded = capture.is_active and is_on_gpu
    if is_recorded and (not is_output_on_gpu or is_synchronising(op, args, kwargs)):
        check_capturable(op)
    unwrapped = tree_map(lambda x: x.host if isinstance(x, FakeCudaTensor) else x, (args, kwargs))
    result = op(
        *unwrapped[0], **unwrapped[1] | ({"device": "cpu"} if is_output_on_gpu and target else {})
    )
    if op.overloadpacket in (aten.copy_, aten.lift_fresh):
        return args[0]
    if not is_output_on_gpu:
        return result
    result = tree_map(lambda x: FakeCudaTensor(x) if isinstance(x, torch.Tensor) else x, result)
    return (
        return_and_correct_aliasing(op, args, kwargs, result)
        if is_on_gpu and op.namespace == "aten"
        else result
    )


def make_dense_tensor(*arrays_and_size, sparse=torch.sparse_csr_tensor, **options):
    """Replaces `sparse_csr_tensor`, which the baselines use and the fake GPU does not support."""
    if not isinstance(arrays_and_size[0], FakeCudaTensor):
        return sparse(*arrays_and_size, **options)
    *arrays, size = arrays_and_size
    return sparse(*(x.cpu() for x in arrays), size).to_dense().to(CUDA_DEVICE)


def register_cuda_only_kernels():
    """Implements the CUDA-only kernels with CPU kernels."""
    import cpu_half_matmul  # noqa: F401

    def topk_rescored(scores, *arguments):
        *selection, users, items, _, _ = arguments
        scores[:, : len(items)] = users @ items.T
        native.kernels.topk_select(scores, *selection)

    def propagate_layer_bfloat16(h, x, *arguments):
        *graph, scale, out = arguments
        out.copy_(native.kernels.propagate_layer(h.float(), x.float(), *graph, scale))

    for kernel in (topk_rescored, propagate_layer_bfloat16):
        native._library.impl(kernel.__name__, kernel, "CPU")


def install():
    _setup_privateuseone_for_python_backend("fakegpu")
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.Generator, cuda, generator = Generator, torch.cuda, torch.Generator()
    cuda.is_available, cuda.is_current_stream_capturing = lambda: True, lambda: capture.is_active
    cuda._lazy_init = cuda.synchronize = cuda.empty_cache = lambda *_: None
    cuda.current_device, cuda.device_count, cuda.default_generators = (
        lambda: 0,
        lambda: 1,
        (generator,),
    )
    cuda.get_device_capability = lambda *_: (9, 0)
    cuda.get_rng_state = lambda *_: generator.get_state()
    cuda.set_rng_state = lambda state, *_: generator.set_state(state)
    cuda.is_bf16_supported, cuda.manual_seed_all = lambda *_, **__: True, generator.manual_seed
    # Captured work runs immediately, and replay() does nothing.
    cuda.Stream, cuda.CUDAGraph = object, lambda: SimpleNamespace(replay=lambda: None)
    cuda.stream, cuda.graph = contextlib.nullcontext, capture_graph
    torch.sparse_csr_tensor = make_dense_tensor
    if "cpu" in native.libraries:
        native.libraries["cuda"] = native.libraries["cpu"]
        native.run_in_new_thread = operator.call  # the torch modes below are thread-local
        register_cuda_only_kernels()
    FakeGpuMode().__enter__()
    DeviceRenamingMode().__enter__()
