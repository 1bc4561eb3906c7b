"""How much memory this process may use, and memory to share with its children."""

import ctypes
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

_WORKER_BYTES = 300 * 10**6  # a worker's memory, excluding its cache
_CACHE_SHARE = 0.6  # of the remaining memory; the rest is for a search index, requests and other programs
_MIN_BUDGET_BYTES = 50 * 10**6
_CGROUP_LIMIT_PATTERNS = {
    "memory.max": r"^\d+$",
    "memory.high": r"^\d+$",  # above it, the kernel throttles the process
    "memory.limit_in_bytes": r"^\d+$",
    "memory.stat": r"^hierarchical_memory_limit (\d+)$",  # in version 1, covers ancestors that are not mounted
}
_SHARED_FILE_BYTES = 2**46  # sparse: only touched pages use memory
_CLOSE_ON_EXEC = 1
# Each array of the cache reserves address space for the whole budget: four for the graph, and up to four for each of
# the four model versions that a server can hold.
_RESERVED_PER_BUDGET_BYTE = 20
_BASE_ADDRESS_SPACE_BYTES = 3 * 10**9  # for the libraries, the threads' stacks and the heap


def compute_default_budget(workers: int = 1) -> int:
    """Return the default cache size in bytes."""
    resident_budget = int(_CACHE_SHARE * (get_memory_limit() - workers * _WORKER_BYTES))
    reservable_budget = (_get_address_space_limit() - _BASE_ADDRESS_SPACE_BYTES) // _RESERVED_PER_BUDGET_BYTE
    return max(_MIN_BUDGET_BYTES, min(resident_budget, reservable_budget))


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the lowest of physical memory, the cgroup limits and the address space limit, in bytes."""
    return min(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_cgroup_limits(root), _get_address_space_limit()
    )


def create_shared_file() -> int | None:
    """Return a memfd descriptor, or None except on Linux. Unlike /dev/shm, it has no small limit in Docker."""
    if sys.platform != "linux":
        return None
    # From the C library, since conda's builds of Python lack os.memfd_create.
    descriptor = int(ctypes.CDLL(None).memfd_create(b"sageserve-graph", _CLOSE_ON_EXEC))
    os.ftruncate(descriptor, _SHARED_FILE_BYTES)
    return descriptor


def _get_address_space_limit() -> int:
    """Return the lower of `ulimit -v` and `ulimit -d` in bytes. Both count memory that is only reserved."""
    limits = (resource.getrlimit(name)[0] for name in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=2**62)


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of the process's cgroup and its ancestors, for cgroup v1 and v2."""
    membership = root / "proc/self/cgroup"
    if membership.exists():
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            cgroup_path = Path(group.lstrip("/"))
            for ancestor in cgroup_path, *cgroup_path.parents:
                directory = root / "sys/fs/cgroup" / ("memory" if controllers else "") / ancestor
                for name, pattern in _CGROUP_LIMIT_PATTERNS.items():
                    if (directory / name).exists():
                        yield from map(int, re.findall(pattern, (directory / name).read_text(), re.MULTILINE))
