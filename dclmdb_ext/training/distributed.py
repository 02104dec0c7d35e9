"""The process group of torchrun's ranks, on torch.distributed."""

import contextlib
import dataclasses
import datetime
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dclmdb_ext.runtime.errors import InputError
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, ProcessGroup, read_torchrun_rank

# Long enough for a step that only rank 0 runs, or for the slowest rank to read its shard.
_TIMEOUT = datetime.timedelta(hours=6)


def _run_collective(operation: Callable[..., Any], *arguments: Any) -> None:
    try:
        operation(*arguments)
    except RuntimeError as error:
        raise OSError(
            "lost the connection to another rank; unless that rank reports an error, continue "
            f"with `resume=True` ({error})"
        ) from error


@dataclasses.dataclass(frozen=True)
class TorchProcessGroup(ProcessGroup):
    """torch.distributed's default group. A collective raises OSError if a rank has failed."""

    def all_gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        _run_collective(dist.all_gather_object, values, value)
        return values

    def gather[T](self, value: T, destination: int = 0) -> list[T]:
        values = [value] * self.size if self.rank == destination else None
        _run_collective(dist.gather_object, value, values, destination)
        return values or []

    def broadcast_value[T](self, value: T | None, source: int = 0) -> T:
        values: list[Any] = [value]
        _run_collective(dist.broadcast_object_list, values, source)
        return values[0]

    def compute_sum[T](self, value: T) -> T:
        if isinstance(value, np.ndarray):
            return self.all_reduce(torch.from_numpy(value.copy())).numpy()
        return super().compute_sum(value)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        _run_collective(dist.all_reduce, tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        _run_collective(dist.broadcast, tensor, 0)


def set_cuda_device(group: ProcessGroup, device_name: str) -> None:
    """Sets the current CUDA device to the local rank, if the run uses GPUs.

    Args:
        group: The ranks.
        device_name: The `device` setting.

    Raises:
        InputError: If two ranks would share a GPU.
    """
    uses_gpu = device_name.startswith(("auto", "cuda")) and torch.cuda.is_available()
    if not (isinstance(group, TorchProcessGroup) and uses_gpu):
        return
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    if ":" in device_name or local_size > torch.cuda.device_count():
        raise InputError(
            f"each rank needs its own GPU, got `device={device_name!r}` with {local_size} ranks "
            f"and {torch.cuda.device_count()} GPUs; use `device='cuda'` and at most one rank "
            "per GPU"
        )
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


@contextlib.contextmanager
def init_process_group() -> Iterator[ProcessGroup]:
    """Yields torchrun's process group, or a single-process group outside torchrun."""
    if read_torchrun_rank() is None:
        yield SINGLE_PROCESS
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        rank, size = dist.get_rank(), dist.get_world_size()
        if rank:  # all ranks run the same steps, so rank 0 logs for them
            logging.disable(logging.INFO)
        yield TorchProcessGroup(rank, size) if size > 1 else SINGLE_PROCESS
    finally:
        dist.destroy_process_group()
