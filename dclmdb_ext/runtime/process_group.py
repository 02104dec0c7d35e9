"""Collective operations among the ranks of a sharded run. This module imports no torch."""

import dataclasses
import functools
import operator
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_PIVOT_COUNT = 256  # per rank and round of `find_order_statistic`


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """The ranks that store the shards of one data set. This base class is a single process.

    All ranks must call the same collectives in the same order, so a branch that contains one may
    depend only on the results of collectives. A subclass implements at least `all_gather`.
    """

    rank: int = 0
    size: int = 1

    @property
    def is_primary(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def all_gather[T](self, value: T) -> list[T]:
        """Returns every rank's picklable `value`, in rank order."""
        return [value]

    def gather[T](self, value: T, destination: int = 0) -> list[T]:
        """Returns every rank's `value` on the rank `destination`, and [] on the others."""
        values = self.all_gather(value)
        return values if self.rank == destination else []

    def broadcast_value[T](self, value: T | None, source: int = 0) -> T:
        """Returns the `value` of the rank `source`. The other ranks may pass None."""
        return self.all_gather(value)[source]  # type: ignore[return-value]

    def compute_sum[T](self, value: T) -> T:
        """Returns the sum over all ranks of a number, or of an array of equal shape and dtype."""
        return functools.reduce(operator.add, self.all_gather(value))

    def all_reduce(self, tensor: "Tensor") -> "Tensor":
        """Sums `tensor` over all ranks in place, and returns it."""
        return tensor if self.size == 1 else tensor.copy_(self.compute_sum(tensor))

    def broadcast(self, tensor: "Tensor") -> None:
        """Overwrites `tensor` with that of rank 0."""
        if self.size > 1:
            tensor.copy_(self.broadcast_value(tensor))

    def wait_for_all(self) -> None:
        """Blocks until every rank has reached this barrier."""
        self.all_gather(None)

    def is_true_on_any(self, condition: object) -> bool:
        """Returns whether `condition` is true on at least one rank."""
        return any(self.all_gather(bool(condition)))

    def is_true_on_all(self, condition: object) -> bool:
        """Returns whether `condition` is true on every rank."""
        return all(self.all_gather(bool(condition)))

    def concatenate(self, values: np.ndarray) -> np.ndarray:
        """Returns all ranks' arrays, joined along their first axis."""
        return values if self.size == 1 else np.concatenate(self.all_gather(values))

    def gather_sample(self, values: np.ndarray, max_count: int = 1_000_000) -> np.ndarray:
        """Returns a strided sample of about `max_count` of all ranks' `values`.

        A single process gets all of `values`.
        """
        if self.size == 1:
            return values
        return self.concatenate(values[:: self.compute_sum(len(values)) // max_count + 1])

    def gather_extremes(self, values: np.ndarray) -> np.ndarray:
        """Returns the minimum and the maximum of each rank whose `values` are not empty."""
        return self.concatenate(
            values[[values.argmin(), values.argmax()]] if len(values) else values
        )

    def compute_quota(self, count: int, max_total: int) -> int:
        """Returns how many of this rank's `count` elements are in a sample of `max_total`."""
        counts = self.all_gather(int(count))
        if (total := sum(counts)) <= max_total:
            return int(count)
        start = sum(counts[: self.rank])
        return (start + int(count)) * max_total // total - start * max_total // total

    def find_order_statistic(self, sorted_values: np.ndarray, index: int) -> np.generic:
        """Returns element `index` of the sorted union of all ranks' `sorted_values`."""
        low, high, result = 0, len(sorted_values), None
        while True:
            stride = (high - low) // _PIVOT_COUNT + 1
            pivots = np.unique(self.concatenate(sorted_values[low:high][::-stride]))
            if not len(pivots):
                assert result is not None, f"index {index} is out of range"
                return result
            ends = sorted_values.searchsorted(pivots, "right")
            position = self.compute_sum(ends).searchsorted(index, "right")
            if position:
                low = ends[position - 1]
            if position < len(pivots):
                high = sorted_values.searchsorted(result := pivots[position])

    def run_on_primary[T](self, function: Callable[[], T]) -> T:
        """Calls `function`, which uses no collective, on rank 0. All ranks get its result."""
        return self.broadcast_value(function() if self.is_primary else None)


SINGLE_PROCESS = ProcessGroup()


def read_torchrun_rank() -> tuple[int, int] | None:
    """Returns this process's rank and the rank count, or None outside torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ThreadGroup(ProcessGroup):
    barrier: threading.Barrier
    messages: list[bytes]

    def all_gather[T](self, value: T) -> list[T]:
        self.messages[self.rank] = pickle.dumps(value)  # a copy, which the sender cannot modify
        self.barrier.wait()
        messages = list(self.messages)
        self.barrier.wait()
        return list(map(pickle.loads, messages))


def run_in_threads[T](function: Callable[[ProcessGroup], T], size: int) -> list[T]:
    """Runs `function` as `size` ranks, each on a thread, and returns their results.

    Raises:
        Exception: The first error of any rank. The other ranks stop at their next collective.
    """
    barrier, messages, errors = threading.Barrier(size), [b""] * size, list[BaseException]()

    def run_rank(rank: int) -> T:
        try:
            return function(_ThreadGroup(rank, size, barrier=barrier, messages=messages))
        except BaseException as error:
            errors.append(error)
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run_rank, rank) for rank in range(size)]
        try:
            return [future.result() for future in futures]
        except threading.BrokenBarrierError:
            raise errors[0] from None
        finally:
            barrier.abort()  # stops the ranks after Ctrl-C
