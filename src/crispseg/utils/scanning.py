"""Helpers for scanning many masks: a threaded map, run-length counting and sampling."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np

from crispseg.utils.errors import CrispsegError
from crispseg.utils.parallel import get_default_thread_count
from crispseg.utils.types import ProgressCallback

_MAX_THREADS = 8
_BATCH_SIZE = 256


def map_files[Item, Result](
    read: Callable[[Item], Result], items: Sequence[Item], progress: ProgressCallback | None = None
) -> Iterator[Result | Exception]:
    """Yield `read(item)` for each item in order, or the error that an invalid file raised. `read` runs on threads."""

    def try_read(item: Item) -> Result | Exception:
        try:
            return read(item)
        except (CrispsegError, OSError) as error:
            return error.with_traceback(None)

    completed = count(1)
    with ThreadPoolExecutor(min(get_default_thread_count(), _MAX_THREADS)) as pool:
        for start in range(0, len(items), _BATCH_SIZE):
            for result in pool.map(try_read, items[start : start + _BATCH_SIZE]):
                if progress:
                    progress(next(completed), len(items))
                yield result


def compute_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run-length encode the flattened `values`, and return the value and the length of each run.

    >>> compute_runs(np.array([[7, 7], [7, 2]]))
    (array([7, 2]), array([3, 1]))
    """
    flat = values.ravel()
    bounds = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [flat.size]])
    return flat[bounds[:-1]], np.diff(bounds)


def count_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(values, return_counts=True)`, computed from runs, which is faster for masks."""
    run_values, lengths = compute_runs(values)
    unique, inverse = np.unique(run_values, return_inverse=True)
    return unique.astype(np.int64), np.bincount(inverse, lengths).astype(np.int64)


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items.

    >>> sample_evenly(range(10), 3)
    [0, 3, 6]
    """
    sample_count = min(max_count, len(items))
    return [items[index * len(items) // sample_count] for index in range(sample_count)]
