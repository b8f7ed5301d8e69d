"""Loading batches ahead of the training loop.

Workers are threads: decoding and resizing release the GIL, and all workers share one cache. Worker processes would
import the caller's script again wherever the start method is not fork, and would have to pickle the data set.
"""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

import torch

_BATCHES_PER_WORKER = 2


def prefetch_batches[Batch](
    load_batch: Callable[[int], Batch], steps: range, worker_count: int
) -> Generator[Batch, None, None]:
    """Yield `load_batch(step)` for each of `steps` in order. With no workers, the caller's thread loads them."""
    if not worker_count:
        yield from map(load_batch, steps)
        return
    queue_size, thread_count = _BATCHES_PER_WORKER * worker_count, torch.get_num_threads()
    # The intra-op thread count is thread-local, but setting it also changes the default for later threads.
    executor = ThreadPoolExecutor(worker_count, "crispseg-loader", torch.set_num_threads, (1,))
    try:
        futures = deque(executor.submit(load_batch, step) for step in steps[:queue_size])
        for step in steps[queue_size:]:
            batch = futures.popleft().result()
            futures.append(executor.submit(load_batch, step))
            yield batch
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
