"""Running tasks so that a rerun executes only the unfinished ones, and a failure does not stop the others."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast

from crispseg.batch.execution import WORKER_CRASH_MESSAGE, TaskRequest, TaskResult, call_authorized
from crispseg.batch.journal import Journal, compute_settings_digest, is_up_to_date
from crispseg.batch.local import run_locally
from crispseg.batch.output_paths import Task
from crispseg.utils.errors import CrispsegError, InputError
from crispseg.utils.output_guard import check_output_paths
from crispseg.utils.parallel import get_cpu_count
from crispseg.utils.partial_files import clean_partial_files
from crispseg.utils.types import ProgressCallback

_MAX_THREAD_WORKERS = 4
"""More threads than this would contend for the GIL, so each worker gets a process."""
_MIN_TASKS_PER_PROCESS = 16


@dataclass
class Outcome[T]:
    """The outcome of each task of a run."""

    done: dict[Task, T] = field(default_factory=dict)
    """The tasks that this run executed, with the values that they returned."""
    skipped: list[Task] = field(default_factory=list)
    """The tasks that an earlier run finished with the same inputs and settings."""
    errors: dict[Task, CrispsegError] = field(default_factory=dict)
    """The tasks that failed, with their errors."""
    modified: list[Path] = field(default_factory=list)
    """The outputs of skipped tasks that someone has modified since. They were kept."""

    @property
    def failed(self) -> dict[Task, str]:
        """The tasks that failed, with their error messages."""
        return {task: str(error) for task, error in self.errors.items()}


def run_tasks[T](
    work: Callable[[Task], T],
    tasks: Sequence[Task],
    out: str | os.PathLike[str],
    settings: Mapping[str, object],
    *,
    workers: int | None = None,
    processes: bool = False,
    cluster: str | None = None,
    gpus: float = 0,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> Outcome[T]:
    """Call `work(task)` for each task that is not finished.

    Parameters
    ----------
    work : callable
        Reads `task.inputs` and writes `task.outputs`, atomically. It must be picklable for `processes` or `cluster`.
        If an output exists with contents that the journal does not list, `work` first gets temporary outputs, and the
        task fails unless they have the same contents.
    tasks : sequence of Task
    out : path
        The directory of the journal.
    settings : mapping
        Everything besides the inputs that determines the outputs. It must be serializable as JSON.
    workers : int, optional
        The number of concurrent tasks. The default is one per core.
    processes : bool
        Use processes instead of threads. They start slowly but scale to many cores. The calling script needs the
        `if __name__ == "__main__":` guard.
    cluster : str, optional
        "local" to start Ray on this machine, or the address of a Ray cluster whose nodes all see these paths.
    gpus : float
        The number of GPUs for each worker on the cluster.
    force : bool
        Repeat finished tasks, and replace files that no earlier run wrote or that were modified since.
    progress : callable, optional
        Called with the number of ended tasks and the total number of tasks.
    """
    worker_count = resolve_worker_count(workers, len(tasks))
    outputs = [path for task in tasks for path in task.outputs]
    check_output_paths(outputs, (path for task in tasks for path in task.inputs))
    journal = Journal(Path(out))
    if not force:
        _check_outputs_claimed(journal, tasks)
    journal.reserve_outputs(outputs)
    outcome = Outcome[T]()
    outcome.skipped, requests = _plan_requests(journal, tasks, compute_settings_digest(settings), force)
    journal_lock = threading.Lock()

    def record_result(result: TaskResult) -> None:
        with journal_lock:
            journal.add_result(tasks[result.task_index], result.written_digests or {}, result.record)

    with clean_partial_files(outputs):
        if not requests:
            return outcome
        function = partial(call_authorized, work)
        if cluster is None:
            results = run_locally(function, requests, record_result, min(worker_count, len(requests)), processes)
        else:
            from crispseg.batch.cluster import run_on_ray

            results = run_on_ray(function, requests, record_result, cluster, workers, gpus)
        report_progress = progress or (lambda ended_count, task_count: None)
        report_progress(len(outcome.skipped), len(tasks))
        with closing(results):
            for ended_count, result in enumerate(results, len(outcome.skipped) + 1):
                _add_result(outcome, tasks[result.task_index], result)
                report_progress(ended_count, len(tasks))
    if cluster is not None or WORKER_CRASH_MESSAGE in outcome.failed.values():
        with clean_partial_files(outputs):  # Workers of this run may have been killed.
            pass
    outcome.errors = {task: outcome.errors[task] for task in tasks if task in outcome.errors}
    return outcome


def resolve_worker_count(workers: int | None, task_count: int) -> int:
    """Return the number of local workers for `task_count` tasks. The default is one per core."""
    if workers is not None and workers < 1:
        raise InputError(f"workers= must be at least 1, but is {workers}.", parameter="workers")
    return max(1, min(workers or get_cpu_count(), task_count))


def should_use_processes(worker_count: int, task_count: int) -> bool:
    """Return whether worker processes are worth their start-up time."""
    return worker_count > _MAX_THREAD_WORKERS and task_count >= _MIN_TASKS_PER_PROCESS * worker_count


def _check_outputs_claimed(journal: Journal, tasks: Sequence[Task]) -> None:
    """Refuse existing outputs that no run has claimed. Recorded ones may have moved, and are compared by content."""
    outputs = (
        path
        for task in tasks
        if (record := journal.get_record(task)) is None or len(record.stamps) != len(task.inputs) + len(task.outputs)
        for path in task.outputs
    )
    if foreign_paths := [path for path in outputs if not journal.is_claimed(path) and path.exists()]:
        raise InputError(
            f"{len(foreign_paths):,} of the outputs, such as {foreign_paths[0]}, already exist, and no earlier run "
            "into this directory wrote them. Choose another output directory, or replace them with force=True.",
            parameter="force",
        )


def _plan_requests(
    journal: Journal, tasks: Sequence[Task], settings_digest: str, force: bool
) -> tuple[list[Task], list[TaskRequest]]:
    """Return the tasks that are up to date, and a request for each of the others."""
    skipped_tasks, requests = [], []
    for index, task in enumerate(tasks):
        record = None if force else journal.get_record(task)
        if is_up_to_date(task, record, settings_digest):
            skipped_tasks.append(task)
        else:
            record = record if record and record.settings == settings_digest else None
            replaceable_digests = None if force else journal.get_replaceable_digests(task)
            requests.append(TaskRequest(index, task, settings_digest, record, replaceable_digests))
    # After a kill, an output of this run must not pass for a user's edit of an output with the earlier settings.
    journal.invalidate_records(request.task for request in requests if request.previous_record is None)
    return skipped_tasks, requests


def _add_result[T](outcome: Outcome[T], task: Task, result: TaskResult) -> None:
    if result.error is not None:
        outcome.errors[task] = result.error
    elif result.is_skipped:
        outcome.skipped.append(task)
        outcome.modified += result.modified_outputs
    else:
        outcome.done[task] = cast("T", result.value)
