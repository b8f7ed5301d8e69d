"""Executing one task, identically on a thread, in a worker process and on a cluster."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from crispseg.batch.journal import TaskRecord
from crispseg.batch.output_paths import Task
from crispseg.utils.errors import CrispsegError, InputError
from crispseg.utils.fingerprint import FileFingerprint, compute_file_digest, compute_fingerprint, read_file_status
from crispseg.utils.formatting import format_error
from crispseg.utils.output_guard import authorize_outputs, create_overwrite_error
from crispseg.utils.partial_files import create_scratch_directory

type TaskFunction = Callable[[Task], object]

WORKER_CRASH_MESSAGE = "The worker process died, possibly out of memory. Use a lower value for workers=."


class TaskRequest(NamedTuple):
    """A task to execute, with what the journal knows about it."""

    task_index: int
    task: Task
    settings_digest: str
    previous_record: TaskRecord | None
    replaceable_digests: frozenset[str] | None
    """The contents that an existing output may have, or None if any may be replaced."""


class TaskResult(NamedTuple):
    """The result of a request. It has a `record` if the task is finished, and otherwise an `error`."""

    task_index: int
    record: TaskRecord | None = None
    error: CrispsegError | None = None
    is_skipped: bool = False
    value: object = None
    written_digests: Mapping[int, str] | None = None
    """By index, the digests of the outputs that are known to be the task's own, even if it failed later."""
    modified_outputs: Sequence[Path] = ()
    """The outputs of a skipped task that someone has modified since it finished."""


def execute_task(function: TaskFunction, request: TaskRequest) -> TaskResult:
    """Call `function` unless the task is finished, or would replace someone else's file. Errors are returned."""
    task = request.task
    try:
        # The inputs are fingerprinted first, so that one that changes during the call is processed again.
        inputs, outputs = tuple(map(compute_fingerprint, task.inputs)), tuple(map(compute_fingerprint, task.outputs))
        foreign_digests = {
            path: output.digest
            for path, output in zip(task.outputs, outputs, strict=True)
            if request.replaceable_digests is not None and output.digest not in request.replaceable_digests
        }
        if _is_finished(request, inputs + outputs, foreign_digests):
            if foreign_digests:
                return TaskResult(
                    request.task_index, request.previous_record, is_skipped=True, modified_outputs=list(foreign_digests)
                )
            return _create_result(request, inputs, outputs)._replace(is_skipped=True)
        if foreign_digests:
            _check_reproducible(function, task, foreign_digests)
    except Exception as error:
        return TaskResult(request.task_index, error=to_picklable_error(error))
    try:
        value = function(task)
        if missing_paths := [path for path in task.outputs if not path.exists()]:
            raise CrispsegError(f"The output {missing_paths[0]} was not written.")
        return _create_result(request, inputs, tuple(map(compute_fingerprint, task.outputs)))._replace(value=value)
    except Exception as error:
        written_digests = _find_written_outputs(task, outputs, error)
        return TaskResult(request.task_index, error=to_picklable_error(error), written_digests=written_digests)


def call_authorized(function: TaskFunction, task: Task) -> object:
    """Call `function` on outputs that `execute_task` has checked, so that `refine_file` and the like accept them."""
    with authorize_outputs(task.outputs):
        return function(task)


def to_picklable_error(error: Exception) -> CrispsegError:
    """Return an error with the same one-line message and parameters, and without a traceback that retains arrays."""
    if isinstance(error, InputError):
        return InputError(str(error), parameter=error.parameter)
    return CrispsegError(format_error(error))


def create_crash_error() -> InputError:
    """Return the error for a task whose worker process died."""
    return InputError(WORKER_CRASH_MESSAGE, parameter="workers")


def _is_finished(
    request: TaskRequest, fingerprints: Sequence[FileFingerprint], foreign_digests: Mapping[Path, str]
) -> bool:
    """Return whether the settings and all files are as recorded, apart from outputs that someone has modified."""
    record, paths = request.previous_record, (*request.task.inputs, *request.task.outputs)
    if record is None or record.settings != request.settings_digest or len(record.stamps) != len(paths):
        return False
    files = zip(paths, record.stamps, fingerprints, strict=True)
    return all(recorded.digest == current.digest or path in foreign_digests for path, recorded, current in files)


def _create_result(
    request: TaskRequest, inputs: tuple[FileFingerprint, ...], outputs: tuple[FileFingerprint, ...]
) -> TaskResult:
    written_digests = {index: output.digest for index, output in enumerate(outputs)}
    return TaskResult(
        request.task_index, TaskRecord(request.settings_digest, inputs + outputs), written_digests=written_digests
    )


def _check_reproducible(function: TaskFunction, task: Task, foreign_digests: Mapping[Path, str]) -> None:
    """Raise InputError unless `function` writes exactly the bytes that the unrecorded outputs already have.

    A run that was killed before it could update the journal leaves unrecorded outputs. Only their contents tell them
    from a user's files.
    """
    with create_scratch_directory(task.outputs[0].parent) as scratch_paths:
        staged_paths = {path: next(scratch_paths) / path.name for path in task.outputs}
        for path in staged_paths.values():
            path.parent.mkdir()
        function(Task(task.inputs, tuple(staged_paths.values())))
        for path, digest in foreign_digests.items():
            if compute_file_digest(staged_paths[path]) != digest:
                raise create_overwrite_error(path)


def _find_written_outputs(task: Task, initial_outputs: Sequence[FileFingerprint], error: Exception) -> dict[int, str]:
    """Return the digests of the outputs that a failed call has replaced, by index."""
    if isinstance(error, InputError) and error.parameter == "force":
        return {}  # Someone else wrote to an output during the call.
    with suppress(OSError):
        return {
            index: compute_file_digest(path)
            for index, (path, initial) in enumerate(zip(task.outputs, initial_outputs, strict=True))
            if read_file_status(path) != initial.status
        }
    return {}
