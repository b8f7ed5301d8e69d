"""Parsing a memory limit, and dividing it among the interpreter, the arrays and the workers."""

from contextlib import suppress
from functools import lru_cache
from math import ceil

from pydantic import ByteSize, TypeAdapter, ValidationError

from crispseg.utils.errors import InputError

DEFAULT_MEMORY = "2GB"

_INTERPRETER_BYTES = 400_000_000
"""The reserve for Python, NumPy, Numba while it compiles, and the file libraries."""
_RESERVE_SLACK_BYTES = 100_000_000
"""The part of the reserve that is free while a file is decoded or encoded, since nothing is compiled then."""
_MIN_WORKER_BUDGET = 100_000_000
_CODEC_COPY_COUNT = 3
"""The copies of an array that exist while a library decodes or encodes it in one piece."""


@lru_cache
def parse_size(size: int | str) -> int:
    """Return the number of bytes in `size`, which is an integer or a string with a unit.

    >>> parse_size("1.5 GB"), parse_size("512MiB"), parse_size("8g")
    (1500000000, 536870912, 8000000000)
    """
    with suppress(ValidationError):
        if (byte_count := int(TypeAdapter(ByteSize).validate_python(size))) >= 1_000_000:
            return byte_count
    raise InputError(
        f"memory= must be a size of at least 1MB with its unit, such as 4GB, but is {size!r}.", parameter="memory"
    )


def compute_array_budget(limit: int | str) -> int:
    """Return the bytes that remain for arrays within a `limit` for the whole process."""
    byte_count = parse_size(limit)
    return max(byte_count - _INTERPRETER_BYTES, byte_count // 4)


def divide_memory_limit(limit: int | str, worker_count: int, use_processes: bool) -> int | None:
    """Return the limit that keeps `worker_count` workers together within `limit`, or None if they would get too little.

    Threads share one interpreter, and each process needs its own.
    """
    worker_budget = compute_array_budget(limit) // worker_count - use_processes * _INTERPRETER_BYTES
    if worker_budget < _MIN_WORKER_BUDGET:
        return None
    return min(worker_budget + _INTERPRETER_BYTES, 4 * worker_budget)  # The inverse of compute_array_budget.


def check_codec_memory(limit: int | str, array_bytes: int, operation: str) -> None:
    """Raise InputError if `operation`, which decodes or encodes `array_bytes` in one piece, would exceed `limit`."""
    required_bytes = _CODEC_COPY_COUNT * array_bytes
    if required_bytes > compute_array_budget(limit) + _RESERVE_SLACK_BYTES:
        required_megabytes = ceil((required_bytes + _INTERPRETER_BYTES) / 1e8) * 100
        raise InputError(
            f"{operation} in one piece would exceed the memory limit of {parse_size(limit) / 1e6:.0f}MB. Pass "
            f"memory={required_megabytes}MB, or use a tiled TIFF, NIfTI or .npy file, which are accessed in windows.",
            parameter="memory",
        )
