import pytest
import torch

from crispseg.data import open_dataset
from crispseg.nn.hub import DownloadError
from crispseg.training import TrainConfig, train
from tests.training.helpers import (
    TINY_DINO_CONFIG,
    compute_accuracy,
    create_tiny_network,
    run_training,
)


def test_linear_probe_trains_only_its_head(tmp_path):
    settings = {"network": "dinov2-linear", "backbone": None, "network_options": {"config": TINY_DINO_CONFIG}}
    segmenter = run_training(tmp_path, **settings, steps=60, lr=0.03, flip=True)
    assert compute_accuracy(segmenter) > 0.9
    torch.testing.assert_close(
        segmenter.network.backbone.state_dict(), create_tiny_network("dinov2-linear").backbone.state_dict()
    )


def test_linear_probe_learns_camvid_from_six_images(real_data, tmp_path):
    camvid = open_dataset(real_data / "CamVid")
    training, validation = camvid.split("train").subset(range(0, 360, 60)), camvid.split("val").subset([0, 50])
    try:
        segmenter = train(
            TrainConfig(out=tmp_path, network="dinov2-linear", steps=80), dataset=training, validation=validation
        )
    except DownloadError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    assert segmenter.info["mean_iou"] > 0.4
    assert segmenter.network.spec.origin == {"weights": "facebook/dinov2-small", "license": "apache-2.0"}
