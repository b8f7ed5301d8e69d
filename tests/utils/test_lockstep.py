import threading

import pytest

from crispseg.utils import lockstep
from crispseg.utils.lockstep import call_batched, map_lockstep


class Recorder:
    def __init__(self):
        self.calls, self.threads = [], set()

    def __call__(self, values):
        self.calls.append(list(values))
        self.threads.add(threading.current_thread())
        return [2 * value for value in values]


def test_call_batched_runs_directly_outside_lockstep():
    assert call_batched(Recorder(), 4) == 8


def test_requests_share_one_call_in_calling_thread():
    double = Recorder()
    assert map_lockstep(lambda index: call_batched(double, call_batched(double, index)), 3) == [0, 4, 8]
    assert (double.calls, double.threads) == ([[0, 1, 2], [0, 2, 4]], {threading.current_thread()})


def test_later_stage_waits_for_threads_with_more_requests():
    read, solve = Recorder(), Recorder()

    def run_image(index):
        for _ in range(index):
            call_batched(read, index)
        return call_batched(solve, index, stage=1)

    map_lockstep(run_image, 3)
    assert (read.calls, solve.calls) == ([[1, 2], [2]], [[0, 1, 2]])


def test_key_max_count_and_thread_limit_split_calls(monkeypatch):
    monkeypatch.setattr(lockstep, "MAX_THREAD_COUNT", 6)
    double = Recorder()
    assert map_lockstep(lambda index: call_batched(double, index, key=index % 2, max_count=2), 8) == [*range(0, 16, 2)]
    assert double.calls == [[0, 2], [4], [1, 3], [5], [6], [7]]


def test_exception_of_lowest_index_is_raised():
    def fail(values):
        raise ValueError(values)

    with pytest.raises(ValueError, match=r"\[1\]"):
        map_lockstep(lambda index: index and call_batched(fail, index, key=index, stage=-index), 3)


def test_keyboard_interrupt_leaves_no_thread_waiting():
    def interrupt(values):
        raise KeyboardInterrupt

    thread_count = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        map_lockstep(lambda index: call_batched(interrupt, index), 3)
    assert threading.active_count() == thread_count
