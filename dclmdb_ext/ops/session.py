"""Context managers that isolate this package's code from the calling program's torch settings."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import Any

import torch

from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.threads import use_torch_threads

requested_backend = contextvars.ContextVar("backend", default="auto")

_ALLOCATOR_ERRORS = ("out of memory", "can't allocate memory")
_TORCH_BACKENDS: dict[str, Any] = {"cpu": torch.backends.mkldnn, "cuda": torch.backends.cuda}
_MATMULS = {device: library.matmul for device, library in _TORCH_BACKENDS.items()}
_precision_lock, _rng_lock = threading.Lock(), threading.RLock()


def _resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device {name!r} cannot be used on this host: {cause}") from error
    if device.type == "meta":
        raise InputError(f"device must have storage, got {name!r}")
    return device


@contextlib.contextmanager
def use_runtime(runtime: RuntimeSettings) -> Iterator[torch.device]:
    """Applies `runtime` to the calling thread, with gradients on and autocast off.

    Args:
        runtime: The device, backend and thread count.

    Yields:
        The resolved device.

    Raises:
        InputError: The device cannot be used.
        MemoryError: Torch ran out of memory inside the block.
    """
    device, token = _resolve_device(runtime.device), requested_backend.set(runtime.backend)
    is_default_cpu = torch.get_default_device().type == "cpu"
    try:
        with (
            use_torch_threads(runtime.threads),
            contextlib.nullcontext() if is_default_cpu else torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            yield device
    except RuntimeError as error:
        if not any(text in str(error) for text in _ALLOCATOR_ERRORS):
            raise
        alternative = "" if device.type == "cpu" else ", or use --device cpu"
        raise MemoryError(
            f"out of memory on {device}: lower --batch-size, --dim or --negatives{alternative}"
        ) from error
    finally:
        requested_backend.reset(token)


def is_matmul_precision_reduced(device: torch.device) -> bool:
    """Returns whether float32 matrix products on `device` may run in TF32 or bfloat16."""
    return device.type in _MATMULS and _MATMULS[device.type].fp32_precision in ("tf32", "bf16")


_saved_precisions: dict[str, list[str]] = {"cpu": [], "cuda": []}


@contextlib.contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Runs float32 matrix products on `device` in IEEE precision inside the block.

    The setting is process-wide, so it is changed only if the calling program has lowered it.
    """
    saved = _saved_precisions.get(device.type, [])
    with _precision_lock:
        if is_needed := bool(saved) or is_matmul_precision_reduced(device):
            saved.append(_MATMULS[device.type].fp32_precision)
            _MATMULS[device.type].fp32_precision = "ieee"
    try:
        yield
    finally:
        if is_needed:
            with _precision_lock:  # the last thread to exit restores the original setting
                _MATMULS[device.type].fp32_precision = saved.pop()


@contextlib.contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generators for user code inside the block, then restores them."""
    gpus = [device] if device.type == "cuda" else []
    with _rng_lock, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
