"""Executing tasks on this machine's cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from queue import SimpleQueue

from crispseg.batch.execution import (
    TaskFunction,
    TaskRequest,
    TaskResult,
    create_crash_error,
    execute_task,
    to_picklable_error,
)
from crispseg.batch.output_paths import Task
from crispseg.utils.errors import CrispsegError


def run_locally(
    function: TaskFunction,
    requests: Sequence[TaskRequest],
    record_result: Callable[[TaskResult], None],
    worker_count: int,
    use_processes: bool,
) -> Generator[TaskResult]:
    """Yield results in the order of completion.

    There are two threads per worker, so that the next inputs are read while the workers are busy. `record_result` is
    called on those threads, so it also receives the results of tasks that complete after an interrupt.
    """
    processes = [_WorkerProcess(function) for _ in range(worker_count)] if use_processes else []
    workers: Sequence[TaskFunction] = processes or [function] * worker_count
    idle_workers: SimpleQueue[TaskFunction] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)
    stop_event = threading.Event()

    def call_idle_worker(task: Task) -> object:
        worker = idle_workers.get()
        try:
            if stop_event.is_set():
                raise CrispsegError("The run was interrupted.")
            return worker(task)
        finally:
            idle_workers.put(worker)

    def execute_and_record(request: TaskRequest) -> TaskResult:
        result = execute_task(call_idle_worker, request)
        record_result(result)
        return result

    pending_requests, futures = iter(requests), set[Future[TaskResult]]()
    try:
        with ThreadPoolExecutor(2 * worker_count, "crispseg-batch") as pool:
            try:
                while True:
                    next_requests = islice(pending_requests, 3 * worker_count - len(futures))
                    futures |= {pool.submit(execute_and_record, request) for request in next_requests}
                    if not futures:
                        return
                    completed, futures = wait(futures, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in completed)
            finally:
                stop_event.set()
    finally:
        for process in processes:
            process.close()


class _WorkerProcess:
    """Calls a function in a child process. If the process dies, only its current task fails, and it is restarted."""

    def __init__(self, function: TaskFunction) -> None:
        self._function = function
        self._pool: ProcessPoolExecutor | None = None

    def __call__(self, task: Task) -> object:
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(1, context, _initialize_worker, (self._function,))
        try:
            return self._pool.submit(_run_in_worker, task).result()
        except BrokenProcessPool:
            self.close()
            raise create_crash_error() from None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False)
        self._pool = None


_worker_function: TaskFunction


def _initialize_worker(function: TaskFunction) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_in_worker(task: Task) -> object:
    try:
        return _worker_function(task)
    except Exception as error:
        raise to_picklable_error(error) from None
