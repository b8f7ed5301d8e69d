"""Thread counts, and a parallel map for kernels that release the GIL."""

import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path

_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def get_cpu_count() -> int:
    """Return the number of CPUs that this process can use, given its affinity mask and its container's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min(len(os.sched_getaffinity(0)), _read_cpu_quota(_CGROUP_DIRECTORY) or sys.maxsize)


def get_default_thread_count() -> int:
    """Return `get_cpu_count()`, or 1 in a worker process, whose siblings use the other CPUs."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        return 1
    return get_cpu_count()


@cache
def _read_cpu_quota(cgroup_directory: Path) -> int | None:
    """Return the cgroup's CPU quota, rounded up to whole CPUs, or None if it has none."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError):
            quota, period = " ".join((cgroup_directory / name).read_text() for name in names).split()
            return None if quota in ("max", "-1") else ceil(int(quota) / int(period))
    return None


@cache
def _get_executor() -> ThreadPoolExecutor:
    # Threads start on demand, so a high limit costs nothing.
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="crispseg")


def map_parallel[T](function: Callable[[int], T], part_count: int, thread_count: int) -> list[T]:
    """Return `[function(0), ..., function(part_count - 1)]`, using `thread_count` threads including the caller's."""
    if thread_count == 1 or part_count == 1:
        return [function(part) for part in range(part_count)]
    results: dict[int, T] = {}
    # Each thread starts on a fixed range of parts, for cache locality across calls, and then steals from the others.
    thread_count = min(thread_count, part_count)
    queues = [
        deque(range(part_count * index // thread_count, part_count * (index + 1) // thread_count))
        for index in range(thread_count)
    ]

    def drain_queues(thread_index: int) -> None:
        for pop_part in (queues[thread_index].popleft, *(queue.pop for queue in queues)):
            while True:
                try:
                    part = pop_part()
                except IndexError:
                    break
                results[part] = function(part)

    futures = [_get_executor().submit(drain_queues, thread_index) for thread_index in range(1, thread_count)]
    try:
        drain_queues(0)
    finally:
        # Kernels hold raw addresses, so all threads must stop before their arrays can be freed, even on Ctrl-C.
        for queue in queues:
            queue.clear()
        errors = [future.exception() for future in futures if not future.cancel()]
    for error in errors:
        if error is not None:
            raise error
    return [results[part] for part in range(part_count)]


class ScratchPool[T]:
    """Scratch buffers for `map_parallel`, created on demand: at most one per running thread."""

    def __init__(self, create: Callable[[], T]) -> None:
        self._create, self._idle = create, list[T]()
        self.release = self._idle.append

    def acquire(self) -> T:
        try:
            return self._idle.pop()
        except IndexError:
            return self._create()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_get_executor.cache_clear)
