"""Selects between an op's compiled kernel and its pure-torch implementation."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from dclmdb_ext.config.runtime import BACKENDS
from dclmdb_ext.ops import native
from dclmdb_ext.ops.session import requested_backend
from dclmdb_ext.runtime.errors import InputError

# CUDA kernels that have not passed benchmarks/gpu_check.sh on a GPU, each with the name under which
# the README's limits list it. Only backend="native" selects them.
UNVERIFIED_CUDA_KERNELS = {
    "propagate_layer_bfloat16": "propagation on bfloat16 rows",
    "linear_scan": "`linear_scan`",
}

_process_backend = "auto"
_CPU_DEVICE_TYPE = "cpu"


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Sets the backend of every op in the process, for the duration of the block.

    Args:
        backend: "auto", "native" or "torch".

    Raises:
        InputError: `backend` is none of these.
    """
    global _process_backend
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    previous, _process_backend = _process_backend, backend
    try:
        yield
    finally:
        _process_backend = previous


def _get_requested_backend() -> str:
    backend = requested_backend.get()
    return _process_backend if backend == "auto" else backend


def should_use_native(device: torch.device) -> bool:
    """Returns whether to use the compiled kernels on `device`, and warns if "auto" cannot.

    Raises:
        InputError: The backend is "native" and the kernels cannot run on `device`.
    """
    backend = _get_requested_backend()
    if backend == "torch":
        return False
    if (reason := native.get_unavailable_reason(device)) is None:
        return True
    message = f"dclmdb_ext has no native {device.type} kernels: {reason}"
    if backend == "native":
        raise InputError(message)
    if device.type != "meta":
        warnings.warn(f"{message}. Running on pure torch, which is slower.", stacklevel=1)
    return False


def should_use_cpu_kernels(device: torch.device) -> bool:
    """Returns whether to use a kernel that exists only for the CPU."""
    return device.type == _CPU_DEVICE_TYPE and should_use_native(device)


def should_use_cuda_kernel(name: str, device: torch.device) -> bool:
    """Returns whether to use the CUDA kernel `torch.ops.dclmdb_native.<name>` on `device`."""
    is_allowed = name not in UNVERIFIED_CUDA_KERNELS or _get_requested_backend() == "native"
    return is_allowed and device.type != _CPU_DEVICE_TYPE and should_use_native(device)


def backend_name(device: torch.device | str = "cpu") -> str:
    """Returns the backend that the ops use on `device`: "native" or "torch"."""
    return "native" if should_use_native(torch.device(device)) else "torch"
