"""Executing tasks on Ray Data."""

import math
import os
import pickle
import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path

from crispseg.batch.execution import TaskFunction, TaskRequest, TaskResult, create_crash_error, execute_task
from crispseg.batch.output_paths import Task
from crispseg.batch.ray_session import open_ray_session
from crispseg.utils.atomic_write import get_partial_path
from crispseg.utils.errors import CrispsegError, InputError

_MAX_BATCH_SIZE = 32
"""The number of tasks that a worker receives at once, and that are repeated if it dies."""
_MAX_WORKER_CRASHES = 2
"""The number of workers that may die on one task before the task fails."""


def run_on_ray(
    function: TaskFunction,
    requests: Sequence[TaskRequest],
    record_result: Callable[[TaskResult], None],
    address: str,
    worker_count: int | None,
    gpus_per_worker: float,
) -> Generator[TaskResult]:
    """Yield results in the order of completion. Only paths and results are sent: each node accesses the files."""
    rows = [
        {"request": pickle.dumps(request._replace(task=_make_paths_absolute(request.task)))} for request in requests
    ]
    with open_ray_session(address) as (ray, environment):
        resources = ray.cluster_resources()
        gpu_capacity = resources.get("GPU", 0) / gpus_per_worker if gpus_per_worker else math.inf
        worker_capacity = int(min(resources.get("CPU", 0), gpu_capacity))
        if not (worker_capacity or worker_count):
            raise InputError(
                f"The Ray cluster has no node with a CPU{' and a GPU' if gpus_per_worker else ''}. "
                "If it autoscales, request a number of workers with workers=.",
                parameter="workers",
            )
        worker_count = min(worker_count or worker_capacity, len(rows))
        batch_size = max(1, min(_MAX_BATCH_SIZE, len(rows) // (4 * worker_count)))
        initial_size = min(worker_count, worker_capacity) or 1
        context = ray.data.DataContext.get_current().copy()
        context.enable_progress_bars = context.print_on_execution_start = False
        with ray.data.DataContext.current(context):
            results = ray.data.from_items(rows, override_num_blocks=math.ceil(len(rows) / batch_size)).map_batches(
                _RayWorker,
                batch_size=batch_size,
                fn_constructor_args=(ray.cloudpickle.dumps(function), environment, secrets.token_hex(6)),
                compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=initial_size, max_size=worker_count),
                num_cpus=1,
                num_gpus=gpus_per_worker,
            )
            try:
                for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
                    for result in map(pickle.loads, batch["result"]):
                        record_result(result)
                        yield result
            except ray.exceptions.RayError as error:
                raise CrispsegError(
                    f"The Ray job failed: {str(error).strip().splitlines()[-1]} "
                    "Every node needs the same crispseg version. Finished outputs are kept: rerun the job to resume."
                ) from error


def _make_paths_absolute(task: Task) -> Task:
    return Task(tuple(map(Path.absolute, task.inputs)), tuple(map(Path.absolute, task.outputs)))


class _RayWorker:
    """The state of one Ray actor, so that the task function can keep a model loaded."""

    def __init__(self, pickled_function: bytes, environment: Mapping[str, str], run_id: str) -> None:
        os.environ.update(environment)  # Unpickling imports modules that locate their caches from the environment.
        self._function, self._run_id = pickle.loads(pickled_function), run_id

    def __call__(self, batch: Mapping[str, Sequence[bytes]]) -> dict[str, list[bytes]]:
        return {"result": [pickle.dumps(self._execute_request(pickle.loads(row))) for row in batch["request"]]}

    def _execute_request(self, request: TaskRequest) -> TaskResult:
        def call_with_crash_counter(task: Task) -> object:
            # Ray retries a dead worker's tasks indefinitely. A counter file, which only a crash leaves, limits that.
            if not task.inputs[0].exists():
                raise InputError(f"{task.inputs[0]} does not exist on this node. All nodes must see the same paths.")
            counter_path = get_partial_path(request.task.outputs[0], self._run_id)
            counter_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with counter_path.open("ab") as file:
                    crash_count = file.tell()
                    file.write(b".")
                if crash_count >= _MAX_WORKER_CRASHES:
                    raise create_crash_error()
                return self._function(task)
            finally:
                counter_path.unlink(missing_ok=True)

        return execute_task(call_with_crash_counter, request)
