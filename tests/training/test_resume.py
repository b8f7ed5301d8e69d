import os
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from crispseg.segmenter import Segmenter
from tests.training.helpers import (
    TINY_DINO_CONFIG,
    RecordingListener,
    run_training,
)

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
def test_resume_after_sigkill_reproduces_weights(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.training.killed_runs", tmp_path]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=ONE_THREAD, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 18
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    for name in ("best", "last"):
        assert Segmenter.load(killed / name).digest == Segmenter.load(uninterrupted / name).digest
        assert sorted(os.listdir(killed / name)) == sorted(os.listdir(uninterrupted / name))  # noqa: PTH208
    losses = [EventAccumulator(str(out / "logs")).Reload().Scalars("train/loss") for out in (uninterrupted, killed)]
    assert [event.value for event in losses[0]] == [event.value for event in losses[1]]


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "precision": "fp32"},
        {"precision": "fp16", "crop": 32},
        {"bokeh": "predicted-masks", "shrink": True},
        {"network": "dinov2-linear", "backbone": None, "network_options": {"config": TINY_DINO_CONFIG}},
    ],
)
def test_resume_after_interrupt_reproduces_weights(settings, tmp_path):
    settings = settings | {"steps": 4, "save_every": 0, "val_share": 0}
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "stopped", listener=RecordingListener(interrupt_step=3), **settings)
    listener = RecordingListener()
    resumed = run_training(tmp_path / "stopped", listener=listener, **settings)
    assert listener.steps[:2] == [3, 4]
    assert resumed.digest == run_training(tmp_path / "uninterrupted", **settings).digest
