"""Checks allocations in advance, because overcommitting triggers the OOM killer, not an error."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_memory_limit(required_bytes: int, description: str, remedy: str) -> None:
    """Compares an allocation with physical memory, resource limits and cgroup limits.

    Args:
        required_bytes: The estimated peak size of the allocation.
        description: What needs the memory, for the error message.
        remedy: How the user can reduce it, for the error message.

    Raises:
        MemoryError: If `required_bytes` exceeds the lowest limit.
    """
    if required_bytes > (limit := min(_read_memory_limits(), default=math.inf)):
        raise MemoryError(
            f"{description} would take {required_bytes / 1e9:.1f} GB, and this process may use "
            f"{limit / 1e9:.1f} GB: {remedy}"
        )


def _read_memory_limits() -> Iterator[int]:
    if sys.platform == "win32":  # Windows does not overcommit, so the allocation itself fails
        return
    import resource

    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit_type in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (soft_limit := resource.getrlimit(limit_type)[0]) != resource.RLIM_INFINITY:
            yield soft_limit
    for file in _list_cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):  # the file is missing or contains "max"
            yield int(file.read_text())


def _list_cgroup_limit_files() -> Iterator[Path]:
    """Yields the cgroup v1 and v2 limit files of this process's groups and their ancestors."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for ancestor in (group, *group.parents):
            yield _CGROUP_ROOT / ancestor / "memory.max"
            yield _CGROUP_ROOT / "memory" / ancestor / "memory.limit_in_bytes"
