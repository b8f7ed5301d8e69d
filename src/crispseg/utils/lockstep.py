"""Automatic batching: per-image code runs in one thread per image, and their requests are executed together.

Code that calls `call_batched` is written for one image. Inside `map_lockstep`, the call blocks until every other thread
has also blocked or finished, and the calling thread of `map_lockstep` then executes all requests of one kind at once.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from queue import SimpleQueue
from typing import Any, NamedTuple

MAX_THREAD_COUNT = 256
"""More images than this are processed in consecutive groups."""

_worker = threading.local()


class _Request(NamedTuple):
    thread_index: int
    function: Callable[[Sequence[Any]], Iterable[Any]]
    argument: Any
    key: Hashable
    stage: int
    max_count: int
    response: Future[Any]


def call_batched[A, R](
    function: Callable[[Sequence[A]], Iterable[R]],
    argument: A,
    *,
    key: Hashable = None,
    stage: int = 0,
    max_count: int = MAX_THREAD_COUNT,
) -> R:
    """Return the result for `argument` of a `function` that maps a sequence of arguments to their results.

    Parameters
    ----------
    key : hashable
        Requests share a call only if their `function` and `key` are equal.
    stage : int
        A request waits while any thread has one of a lower stage, so that slower threads can join it.
    max_count : int
        The largest number of requests in one call.
    """
    if (events := getattr(_worker, "events", None)) is None:
        (result,) = function([argument])
        return result
    request = _Request(_worker.index, function, argument, key, stage, max(1, max_count), Future())
    events.put(request)
    return request.response.result()


def map_lockstep[T](function: Callable[[int], T], count: int) -> list[T]:
    """Return `[function(0), ..., function(count - 1)]`, or raise the exception of the lowest index."""
    if count == 1:
        return [function(0)]
    return [result for indices in batched(range(count), MAX_THREAD_COUNT) for result in _run_threads(function, indices)]


def _run_threads[T](function: Callable[[int], T], indices: Sequence[int]) -> list[T]:
    events: SimpleQueue[_Request | None] = SimpleQueue()

    def run_worker(index: int) -> T:
        _worker.events, _worker.index = events, index
        return function(index)

    futures: list[Future[T]] = []
    pending: list[_Request] = []
    with ThreadPoolExecutor(len(indices), "crispseg-batch") as executor:
        try:
            for index in indices:
                futures.append(executor.submit(run_worker, index))
                futures[-1].add_done_callback(lambda _: events.put(None))
            active_count = len(futures)
            while active_count:
                if len(pending) == active_count:
                    pending = _execute_first_stage(pending)
                elif (request := events.get()) is None:
                    active_count -= 1
                else:
                    pending.append(request)
        finally:
            # After Ctrl-C, no thread may be left waiting for a response.
            for request in pending:
                request.response.cancel()
            while not all(future.done() for future in futures):
                if (request := events.get()) is not None:
                    request.response.cancel()
    return [future.result() for future in futures]


def _execute_first_stage(pending: Sequence[_Request]) -> list[_Request]:
    """Respond to the requests of the lowest stage, and return the others."""
    stage = min(request.stage for request in pending)
    groups: dict[Hashable, list[_Request]] = defaultdict(list)
    for request in sorted(pending, key=lambda request: request.thread_index):
        if request.stage == stage:
            groups[request.function, request.key].append(request)
    for group in groups.values():
        for requests in batched(group, min(request.max_count for request in group)):
            try:
                results = requests[0].function([request.argument for request in requests])
                responses = list(zip(requests, results, strict=True))
            except Exception as error:
                for request in requests:
                    request.response.set_exception(error)
            else:
                for request, result in responses:
                    request.response.set_result(result)
    return [request for request in pending if request.stage != stage]
