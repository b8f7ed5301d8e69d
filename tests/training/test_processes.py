import os
import socket
import subprocess
import sys

import pytest
import torch

from crispseg.segmenter import Segmenter
from crispseg.training import TrainConfig, train
from tests.training.helpers import (
    write_dataset,
)

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_torchrun_averages_gradients_of_two_processes(tmp_path):
    """On one training image without augmentation, two processes must take the same step as one process."""
    write_dataset(tmp_path / "data/train", 1)
    write_dataset(tmp_path / "data/val", 2, first_seed=1)
    (tmp_path / "run.toml").write_text(
        "data = 'data'\nout = 'two'\nnetwork = 'fcn8s'\nbackbone = 'test_resnet'\npretrained = false\nsteps = 1\n"
        "batch_size = 4\nscale = [1, 1]\nflip = false\njitter = 0\noptimizer = 'sgd'\nlr = 0.1\nprecision = 'fp32'\n"
        "device = 'cpu'"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, "-m", *launch.split(), "-m", "crispseg", "train", tmp_path / "run.toml"]
    result = subprocess.run(command, env=ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Best mean IoU") == 1

    one = train(TrainConfig.load(tmp_path / "run.toml", out=tmp_path / "one", batch_size=2))
    two = Segmenter.load(tmp_path / "two")
    torch.testing.assert_close(two.network.state_dict(), one.network.state_dict(), atol=1e-4, rtol=1e-3)
    assert two.info["mean_iou"] == pytest.approx(one.info["mean_iou"], abs=0.01)
