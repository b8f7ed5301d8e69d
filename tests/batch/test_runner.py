import json
import os
import shutil
import threading

import pytest

from crispseg.batch import Task, run_tasks
from crispseg.batch.execution import WORKER_CRASH_MESSAGE
from crispseg.batch.journal import Journal
from crispseg.utils.errors import InputError
from crispseg.utils.output_guard import protect_outputs
from crispseg.utils.output_log import JOURNAL_NAME
from tests.batch.helpers import copy_uppercase, create_tasks, read_files


@pytest.fixture
def tasks(tmp_path):
    return create_tasks(tmp_path, "abcd")


def run_copy(tasks, settings=None, work=copy_uppercase, **options):
    return run_tasks(work, tasks, tasks[0].outputs[0].parent, settings or {}, **options)


def get_executed_indices(tasks, settings=None, **options):
    outcome = run_copy(tasks, settings, **options)
    assert len(outcome.done) + len(outcome.skipped) == len(tasks)
    return sorted(map(tasks.index, outcome.done))


def test_run_tasks_repeats_only_unfinished_tasks(tasks):
    assert get_executed_indices(tasks) == [0, 1, 2, 3]
    assert get_executed_indices(tasks) == []
    status = tasks[0].inputs[0].stat()
    tasks[0].inputs[0].write_text("z")
    os.utime(tasks[0].inputs[0], ns=(status.st_atime_ns, status.st_mtime_ns - (os.name == "nt") * 10**9))
    tasks[1].outputs[0].unlink()
    tasks[2].outputs[0].write_text("")
    tasks[3].inputs[0].touch()
    assert get_executed_indices(tasks) == [0, 1, 2]
    assert read_files(tasks[0].outputs[0].parent) == {"0.out": b"Z", "1.out": b"B", "2.out": b"C", "3.out": b"D"}
    assert get_executed_indices(tasks, {"crf": "other"}) == [0, 1, 2, 3]
    assert get_executed_indices(tasks) == get_executed_indices(tasks, force=True) == [0, 1, 2, 3]


def test_run_tasks_skips_tasks_of_copied_run(tmp_path, tmp_path_factory):
    def create_run(directory):
        """The second output is outside the journal's directory, so the journal has its absolute path."""
        return [
            Task(task.inputs, (*task.outputs, directory / task.outputs[0].name))
            for task in create_tasks(directory, "ab")
        ]

    run_copy(create_run(tmp_path), work=lambda task: [path.write_text("result") for path in task.outputs])
    copied_directory = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "run")
    assert get_executed_indices(create_run(copied_directory)) == []


def test_run_tasks_continues_after_failure_and_retries_it(tmp_path):
    tasks, progress_calls = create_tasks(tmp_path, ["a", "invalid", "c"]), []
    for _ in range(2):
        outcome = run_copy(tasks, progress=lambda *counts: progress_calls.append(counts))
        assert outcome.failed == {tasks[1]: "Invalid text=."}
    assert read_files(tmp_path / "out") == {"0.out": b"A", "2.out": b"C"}
    assert progress_calls == [(0, 3), (1, 3), (2, 3), (3, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("lost_line_count", [1, 2], ids=["record", "record and digest"])
def test_run_tasks_resumes_after_truncated_journal(tmp_path, tasks, lost_line_count):
    run_copy(tasks, workers=1)
    journal_path = tmp_path / "out" / JOURNAL_NAME
    journal_path.write_bytes(journal_path.read_bytes().rsplit(b"\n", lost_line_count - 1)[0][:-20])
    (tmp_path / "out/.partial-0123.out").write_text("half")
    assert len(get_executed_indices(tasks)) == 1
    assert get_executed_indices(tasks) == []
    assert len(read_files(tmp_path / "out")) == 4


def test_run_tasks_keeps_state_when_compacting_journal(tmp_path, tasks):
    run_copy(tasks)
    journal_path = tmp_path / "out" / JOURNAL_NAME
    journal_path.write_bytes(journal_path.read_bytes() * 100)
    assert get_executed_indices(tasks) == []
    assert len(journal_path.read_bytes().splitlines()) < 10
    assert get_executed_indices(tasks, {"crf": "other"}) == [0, 1, 2, 3]


def test_run_tasks_rejects_newer_journal(tmp_path, tasks):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / JOURNAL_NAME).write_text(json.dumps({"version": 99, "output": "0.out"}))
    with pytest.raises(InputError, match="newer"):
        run_copy(tasks)


def test_run_tasks_keeps_unclaimed_files_unless_forced(tmp_path, tasks):
    (tmp_path / "out").mkdir()
    tasks[2].outputs[0].write_text("ground truth")
    with pytest.raises(InputError, match="force=True"):
        run_copy(tasks)
    assert read_files(tmp_path / "out") == {"2.out": b"ground truth"}
    assert get_executed_indices(tasks, force=True) == [0, 1, 2, 3]


def test_run_tasks_skips_finished_task_with_modified_output(tasks):
    run_copy(tasks)
    tasks[1].outputs[0].write_text("corrected")
    for _ in range(2):
        outcome = run_copy(tasks)
        assert (len(outcome.skipped), outcome.modified) == (4, [tasks[1].outputs[0]])
    assert tasks[1].outputs[0].read_text() == "corrected"


@pytest.mark.parametrize("change", ["settings", "input", "earlier failure"])
def test_run_tasks_fails_task_that_would_replace_modified_output(tmp_path, change):
    tasks = create_tasks(tmp_path, ["a", "invalid" if change == "earlier failure" else "b"])
    run_copy(tasks)
    tasks[1].outputs[0].write_text("corrected")
    settings = {"crf": "other"} if change == "settings" else {}
    tasks[1].inputs[0].write_text("b" if settings else "z")
    for _ in range(2):
        assert {task: error.parameter for task, error in run_copy(tasks, settings).errors.items()} == {
            tasks[1]: "force"
        }
        assert read_files(tmp_path / "out") == {"0.out": b"A", "1.out": b"corrected"}
    assert get_executed_indices(tasks, settings, force=True) == [0, 1]


def test_run_tasks_does_not_skip_output_of_killed_run_with_other_settings(tasks, monkeypatch):
    run_copy(tasks)
    with monkeypatch.context() as killed_run:
        killed_run.setattr(Journal, "add_result", lambda *_: None)
        run_copy(tasks[:1], {"crf": "other"}, lambda task: task.outputs[0].write_text("other settings"))
    assert list(run_copy(tasks).failed) == tasks[:1]


def test_run_tasks_replaces_output_of_task_that_failed_after_writing(tasks):
    def write_and_fail(task):
        task.outputs[0].write_text("first of two outputs")
        raise OSError(28, "No space left on device")

    assert len(run_copy(tasks, work=write_and_fail).failed) == 4
    assert get_executed_indices(tasks) == [0, 1, 2, 3]


def test_run_tasks_shares_overwrite_check_with_single_outputs(tmp_path, tasks):
    def copy_protected(task):
        with protect_outputs(task.outputs):
            copy_uppercase(task)

    run_copy(tasks)
    copy_protected(Task(tasks[1].inputs, tasks[0].outputs))
    tasks[2].outputs[0].write_text("corrected")
    assert get_executed_indices(tasks, work=copy_protected, force=True) == [0, 1, 2, 3]


def test_run_tasks_never_overwrites_input(tmp_path, tasks):
    (tmp_path / "sub").mkdir()
    with pytest.raises(InputError, match="overwrite the input"):
        run_copy([*tasks, Task(tasks[0].inputs, (tmp_path / "sub/../1.txt",))], force=True)
    with pytest.raises(InputError, match="Two outputs"):
        run_copy([*tasks, Task(tasks[0].inputs, tasks[1].outputs)])


def test_run_tasks_runs_one_task_per_worker(tmp_path):
    barrier, active_tasks, active_counts = threading.Barrier(3), [], []

    def count_active_tasks(task):
        active_tasks.append(task)
        barrier.wait(120)
        active_counts.append(len(active_tasks))
        barrier.wait(120)
        active_tasks.remove(task)
        copy_uppercase(task)

    assert len(run_copy(create_tasks(tmp_path, "abcdef"), work=count_active_tasks, workers=3).done) == 6
    assert set(active_counts) == {3}


def test_run_tasks_records_all_finished_tasks_on_interrupt(tmp_path):
    tasks = create_tasks(tmp_path, "abcdefghijkl")

    def interrupt_run(ended_count, task_count):
        if ended_count == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_copy(tasks, workers=1, progress=interrupt_run)
    finished_count = len(read_files(tmp_path / "out"))
    assert 2 <= finished_count < 12
    assert len(get_executed_indices(tasks)) == 12 - finished_count


def test_run_tasks_survives_worker_process_crash(tmp_path):
    tasks = create_tasks(tmp_path, ["a", "crash", "invalid", "d", "e"])
    outcome = run_copy(tasks, workers=2, processes=True)
    assert outcome.failed == {tasks[1]: WORKER_CRASH_MESSAGE, tasks[2]: "Invalid text=."}
    assert [error.parameter for error in outcome.errors.values()] == ["workers", "text"]
    assert read_files(tmp_path / "out") == {"0.out": b"A", "3.out": b"D", "4.out": b"E"}
    assert os.getpid() not in outcome.done.values()
