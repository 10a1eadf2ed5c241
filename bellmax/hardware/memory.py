"""Checking that a run fits in the host's memory before it allocates, and reusing freed blocks."""

import collections
import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from bellmax.errors import UserError

# The files that hold a control group's limit and usage, and its prefix for keys in `memory.stat`.
_CGROUP_V2 = ("memory.max", "memory.current", "")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_MOST_REUSED = 1 << 28
_reused_bytes = 1 << 24  # glibc learns by itself to reuse blocks of up to twice this size.


class AcceleratorShortageError(UserError):
    """A run does not fit in the accelerator's memory."""


def available_bytes() -> int:
    """Returns the bytes still available under the machine's, container's and shell's limits."""
    room = [psutil.virtual_memory().available, *container_room()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            room.append(limit - process.memory_info().vms)
    return max(0, min(room))


def reuse_blocks(size: int) -> None:
    """Makes glibc keep freed blocks of `size` bytes for the next request, throughout the process.

    Otherwise a large block is mapped afresh each time, and each of its pages then costs a fault.
    """
    global _reused_bytes
    if not _reused_bytes < size <= _MOST_REUSED or platform.libc_ver()[0] != "glibc":
        return
    _reused_bytes, set_option = size, ctypes.CDLL(None).mallopt
    if set_option(_M_MMAP_THRESHOLD, 2 * size):  # Older versions refuse.
        set_option(_M_TRIM_THRESHOLD, 4 * size)


def give_back() -> None:
    """Collects garbage, such as compiled programs, and returns freed memory to the system."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def container_room(root: Path = Path("/")) -> Iterator[int]:
    """Yields the bytes left under each control group that this process is in."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        cache_keys = (f"{prefix}inactive_file", f"{prefix}active_file")  # It can be reclaimed.
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        group = Path(path.lstrip("/"))
        for folder in (mount / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # No such group, or a limit of "max".
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                stats = (row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield limit - usage + sum(int(size) for key, size in stats if key in cache_keys)


def add(*needs: Mapping[str, float]) -> dict[str, float]:
    """Adds up several mappings from flags to the bytes that they account for."""
    totals: dict[str, float] = collections.defaultdict(float)
    for part in needs:
        for flags, size in part.items():
            totals[flags] += size
    return totals


def require(needs: Mapping[str, float]) -> None:
    """Raises UserError unless `needs`, which maps flags to bytes, fits in the host's memory."""
    if problem := shortage(needs, available_bytes(), "memory"):
        raise UserError(problem)


def shortage(needs: Mapping[str, float], available: float, what: str) -> str | None:
    """Returns an error message if `needs` do not fit in the `available` bytes of `what`."""
    total = sum(needs.values())
    if total <= available:
        return None
    flags = max(needs, key=lambda name: needs[name])
    return (
        f"This run needs {total / 1e9:,.1f} GB of {what} and {available / 1e9:,.1f} GB is "
        f"available. Lower {flags}, which accounts for {needs[flags] / 1e9:,.1f} GB."
    )


def resident_bytes(pid: int | None = None) -> int:
    """Returns the resident memory of a process, by default this one."""
    return int(psutil.Process(pid).memory_info().rss)
