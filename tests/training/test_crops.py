import numpy as np
import torch

from crispseg.data import Dataset
from crispseg.segmenter import Preprocessing
from crispseg.training import TrainConfig
from crispseg.training.crops import PADDING, CropLoader
from tests.training.helpers import (
    LABELS,
    NearestColorNetwork,
    create_dataset,
)


def create_loader(dataset, *process, **settings):
    return CropLoader(dataset, TrainConfig(**settings), Preprocessing(), 3, *process)


def test_crop_loader_aligns_labels_and_pads_small_images():
    crops = create_loader(create_dataset(), crop=(48, 80), scale=(0.5, 2), jitter=0, batch_size=32).load_batch(0)
    inside = crops.labels != PADDING
    assert 0.3 < inside.float().mean() < 1
    assert (NearestColorNetwork()(crops.images).argmax(1) == crops.labels)[inside].float().mean() > 0.99


def test_crop_loader_partitions_batch_among_processes():
    full_batch = create_loader(create_dataset(), crop=32).load_batch(5).images
    for rank in range(2):
        assert torch.equal(create_loader(create_dataset(), rank, 2, crop=32).load_batch(5).images, full_batch[rank::2])


def test_crop_loader_oversamples_rare_classes():
    mask = np.zeros((256, 256), np.uint8)
    mask[100:110, 100:110] = 1
    dataset = Dataset.from_samples([("a", mask, mask)], LABELS)
    hit_counts = [
        (create_loader(dataset, crop=32, rare_crops=fraction, batch_size=64).load_batch(0).labels == 1)
        .any((1, 2))
        .sum()
        for fraction in (0, 1)
    ]
    assert hit_counts[0] < 8 < 20 < hit_counts[1]
