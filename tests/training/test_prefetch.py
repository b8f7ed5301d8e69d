import threading

import pytest
import torch

from crispseg.training.prefetch import prefetch_batches


@pytest.mark.parametrize("worker_count", [0, 1, 3])
@pytest.mark.parametrize("steps", [range(0), range(4, 6), range(3, 40)])
def test_prefetch_batches_preserves_order(worker_count, steps):
    thread_count = torch.get_num_threads()
    assert list(prefetch_batches(str, steps, worker_count)) == list(map(str, steps))
    assert torch.get_num_threads() == thread_count


def test_prefetch_batches_raises_loader_error_and_stops_workers():
    batches = prefetch_batches(lambda step: 1 / (2 - step), range(10**9), 2)
    assert [next(batches), next(batches)] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("crispseg-loader")]
