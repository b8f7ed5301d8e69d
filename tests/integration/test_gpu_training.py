"""Short training runs of every network on a GPU, and predictions that agree with the CPU's."""

import pytest
import torch

from crispseg import Segmenter, train, train_detector
from crispseg.nn.factory import NETWORKS
from crispseg.training import TrainConfig
from tests.training.helpers import TINY_DINO_CONFIG, TINY_SETTINGS, create_dataset, create_sample, create_tiny_segmenter

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


def assert_devices_agree(model_directory, min_accuracy):
    image, mask = create_sample(99)
    on_gpu, on_cpu = (Segmenter.load(model_directory, device=device).predict(image) for device in ("cuda", "cpu"))
    assert (on_gpu == on_cpu).mean() > 0.99
    assert (on_gpu == mask).mean() > min_accuracy


@pytest.mark.parametrize("network", NETWORKS)
def test_train_learns_on_gpu(network, tmp_path):
    settings = TINY_SETTINGS | {"network": network, "steps": 60, "batch_size": 4, "lr": 5e-3}
    if network.startswith("hyperseg"):
        settings["backbone"] = "test_efficientnet"
    if network == "dinov2-linear":
        settings |= {"backbone": None, "network_options": {"config": TINY_DINO_CONFIG}, "lr": 0.03}
    train(TrainConfig(out=tmp_path, **settings), dataset=create_dataset(12))
    assert_devices_agree(tmp_path, min_accuracy=0.75)


def test_joint_training_with_detector_learns_on_gpu(tmp_path):
    common = {"batch_size": 4, "crop": 64, "pretrained": False}
    detector = TrainConfig(out=tmp_path / "fpn", recipe="fpn", backbone="test_resnet", steps=20, **common)
    train_detector(detector, dataset=create_dataset(12))
    create_tiny_segmenter().save(tmp_path / "fcn")
    stages = {"init": tmp_path / "fcn", "detector": str(tmp_path / "fpn")}
    train(
        TrainConfig(out=tmp_path / "joint", recipe="crf-fcn", steps=60, lr=5e-3, **stages, **common),
        dataset=create_dataset(12),
    )
    assert_devices_agree(tmp_path / "joint", min_accuracy=0.75)
