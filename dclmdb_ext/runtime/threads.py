"""Default thread counts, and a torch thread count that is local to the calling thread."""

import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

_thread_count_lock = threading.Lock()
_thread_state = threading.local()


def get_default_thread_count() -> int:
    """Returns OMP_NUM_THREADS if it is set, else the core count, without importing torch."""
    if (configured := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(int(configured), 1)
    return count_available_cores()


def count_available_cores() -> int:
    """Returns the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_in_new_thread[T](function: Callable[..., T], *arguments: object) -> T:
    """Returns `function(*arguments)`, called without the caller's torch modes or OpenMP state."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def use_torch_threads(count: int | None) -> Iterator[None]:
    """Sets torch's intra-op thread count for the calling thread, for the duration of the block.

    Args:
        count: The thread count, or None to keep the current one. It is 1 in a process that was
            forked after torch was imported.
    """
    import torch

    with _thread_count_lock:
        previous_count = torch.get_num_threads()
    count = 1 if getattr(_thread_state, "has_stale_pool", False) else count or previous_count
    if count == previous_count:
        yield
        return
    _set_current_thread_count(count)
    try:
        yield
    finally:
        _set_current_thread_count(previous_count)


def _set_current_thread_count(count: int) -> None:
    """Sets this thread's count, then restores the default that `torch.set_num_threads` changes."""
    import torch

    with _thread_count_lock:
        default_count = run_in_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        run_in_new_thread(torch.set_num_threads, default_count)


def _reset_after_fork() -> None:
    """Marks the OpenMP pool as stale. A forked child has no pool threads, so using it deadlocks."""
    global _thread_count_lock
    _thread_count_lock, _thread_state.has_stale_pool = threading.Lock(), "torch" in sys.modules


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
