import os
import signal
import time

from crispseg.batch import Task
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError


def create_tasks(directory, texts):
    tasks = [Task((directory / f"{index}.txt",), (directory / f"out/{index}.out",)) for index in range(len(texts))]
    for task, text in zip(tasks, texts, strict=True):
        task.inputs[0].write_text(text)
    return tasks


def copy_uppercase(task):
    """Copy the input in upper case. The input "invalid" raises, and "crash" and "crash once" kill the process."""
    text = task.inputs[0].read_text()
    if text == "invalid":
        raise InputError("Invalid text=.", parameter="text")
    with write_atomically(task.outputs[0]) as temporary:
        temporary.write_text(text.upper())
        crash_marker = task.inputs[0].with_suffix(".crashed")
        if text == "crash" or (text == "crash once" and not crash_marker.exists()):
            crash_marker.touch()
            os.kill(os.getpid(), signal.SIGTERM if os.name == "nt" else signal.SIGKILL)
    return os.getpid()


def read_files(directory):
    """Return the contents of every file except the journal, including hidden files, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file() and "journal" not in path.name)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def copy_uppercase_on_node(task):
    """Call `copy_uppercase` and return the Ray node's id. The input "wait" blocks until two nodes have had a task."""
    import ray

    node_id, directory = ray.get_runtime_context().get_node_id(), task.inputs[0].parent
    (directory / f"{node_id}.node").touch()
    while task.inputs[0].read_text() == "wait" and len(list(directory.glob("*.node"))) < 2:
        time.sleep(0.05)
    copy_uppercase(task)
    return node_id
