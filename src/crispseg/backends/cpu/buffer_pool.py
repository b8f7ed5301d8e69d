"""A pool of large buffers that later calls reuse. Fresh memory costs one page fault per page that is touched."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import addressof, c_char
from itertools import count
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from crispseg.kernels.descriptors import GUARD_FLOATS

MAX_IDLE_BYTES = 256 << 20
"""The maximum total size of the idle buffers that are kept between calls."""

_CACHE_LINE = 64
_GUARD_BYTES = bytes(4 * GUARD_FLOATS)
_MIN_POOLED_BYTES = 64 << 10


def get_address(array: NDArray[Any] | None) -> int:
    return 0 if array is None else array.__array_interface__["data"][0]


def empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Return an uninitialized array, aligned to a cache line and followed by zeros that vector loads may read."""
    array_bytes = prod(shape) * np.dtype(dtype).itemsize
    size = array_bytes + len(_GUARD_BYTES) + _CACHE_LINE
    memory = (
        _buffer_pool.acquire_buffer(size)
        if _MIN_POOLED_BYTES <= size <= MAX_IDLE_BYTES // 2
        else np.empty(size, np.uint8)
    )
    offset = -addressof(c_char.from_buffer(memory.data)) % _CACHE_LINE  # 3x faster than `get_address`
    memory.data[offset + array_bytes : offset + array_bytes + len(_GUARD_BYTES)] = _GUARD_BYTES
    return np.ndarray(shape, dtype, memory, offset)


def allocate_table(row_count: int, width: int) -> NDArray[np.float32]:
    return empty((row_count, width))


@contextmanager
def limit_idle_bytes(size: int) -> Iterator[None]:
    """Temporarily lower the limit on idle bytes to `size`, for work under a memory budget."""
    _buffer_pool.idle_limits.append(size)
    try:
        yield
    finally:
        _buffer_pool.idle_limits.remove(size)


class BufferPool:
    """Uses only atomic dict and list operations, so threads, forks and the garbage collector need no lock."""

    def __init__(self) -> None:
        self.idle_blocks: dict[int, NDArray[np.uint8]] = {}
        """In least-recently-used order."""
        self.idle_limits = [MAX_IDLE_BYTES]
        self._keys_by_size: dict[int, list[int]] = {}
        self._acquired: dict[int, tuple[Any, NDArray[np.uint8]]] = {}
        self._keys, self._allocated_bytes = count(), 0

    def acquire_buffer(self, size: int) -> NDArray[np.uint8]:
        granularity = 1 << size.bit_length() - 3  # Few size classes, so similar images can share blocks.
        size += -size % granularity
        for candidate_size in range(size, size + 3 * granularity, granularity):
            if (block := self._pop_idle_block(candidate_size)) is not None:
                break
        else:
            block = np.empty(size, np.uint8)
            self._allocated_bytes += size
        # The memoryview makes `buffer`, not `block`, the base of all views, so it is collected with the last view.
        buffer = np.frombuffer(block.data, np.uint8)
        reference = weakref.ref(buffer, self._release_buffer)
        self._acquired[id(reference)] = reference, block
        return buffer

    def _pop_idle_block(self, size: int) -> NDArray[np.uint8] | None:
        try:
            while (block := self.idle_blocks.pop(self._keys_by_size[size].pop(), None)) is None:
                pass
        except LookupError:
            return None
        return block

    def _release_buffer(self, reference: Any) -> None:
        key, block = next(self._keys), self._acquired.pop(id(reference))[1]
        self.idle_blocks[key] = block
        self._keys_by_size.setdefault(len(block), []).append(key)
        idle_limit = min(self.idle_limits)
        if self._allocated_bytes <= idle_limit:
            return
        blocks = self.idle_blocks.copy()
        excess = sum(map(len, blocks.values())) - idle_limit
        for key, oldest in blocks.items():
            if excess <= 0:
                break
            excess -= len(oldest)
            self.idle_blocks.pop(key, None)


_buffer_pool = BufferPool()
