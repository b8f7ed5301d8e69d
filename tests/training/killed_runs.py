"""Train once without interruption, and once with a SIGKILL at each of many points. Run by test_resume.py.

Each attempt is a fork of this process, so that torch is imported only once.
"""

import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import timm.models  # noqa: F401
import torch._dynamo  # noqa: F401

from crispseg.training import Listener, TrainConfig, train
from tests.training.helpers import create_dataset


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_while_saving(kill_index):
    """Kill the process at point `kill_index`. The points are mid-write, and before and after each rename."""
    kill_points = itertools.count(1)
    write_bytes, replace = Path.write_bytes, Path.replace

    def write_partially(path, data):
        if next(kill_points) == kill_index:
            write_bytes(path, data[: len(data) // 2])
            kill_process()
        return write_bytes(path, data)

    def replace_or_kill(path, target):
        if next(kill_points) == kill_index:
            kill_process()
        replace(path, target)
        if next(kill_points) == kill_index:
            kill_process()

    Path.write_bytes, Path.replace = write_partially, replace_or_kill


class KillDuringStep(Listener):
    def __init__(self, delay):
        self.timer = threading.Timer(delay, kill_process)

    def advance(self, stage, done, total):
        if stage == "Training" and self.timer.ident is None:
            self.timer.start()


def run_in_subprocess(out, kill_index=None, delay=None):
    """Run or resume the training in a child process, and return whether it was killed."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    kill_while_saving(kill_index)
    settings = {"network": "hyperseg-s", "backbone": "test_efficientnet", "pretrained": False, "batch_size": 2}
    config = TrainConfig(out=out, steps=6, validate_every=2, save_every=0, **settings)
    train(config, dataset=create_dataset(), listener=delay and KillDuringStep(delay))
    os._exit(0)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    run_in_subprocess(directory / "uninterrupted")
    kill_count = sum(
        run_in_subprocess(directory / "killed", kill_index=kill_index) for kill_index in [1, 2, 4, 5, 6, *range(1, 14)]
    )
    kill_count += sum(run_in_subprocess(directory / "killed", delay=delay) for delay in (0.003, 0.02, 0.06))
    run_in_subprocess(directory / "killed")
    print(kill_count)
