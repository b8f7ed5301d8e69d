import numpy as np
import pytest

from crispseg.core.labels import LabelSet
from crispseg.data import Dataset
from crispseg.utils.errors import InputError
from tests.training.helpers import (
    LABELS,
    RecordingListener,
    create_dataset,
    create_sample,
    run_training,
)


@pytest.mark.parametrize(
    ("convert", "channels"),
    [
        (lambda image: image[..., 0], 3),
        (lambda image: np.dstack([image, np.full((64, 64), 255, np.uint8)]), 3),
        (lambda image: np.dstack([image, image[..., 0]]), 4),
        (lambda image: np.tile(image, 2).astype(np.int16) * 8 - 1000, 6),
    ],
)
def test_train_infers_channels_and_value_range(convert, channels, tmp_path):
    segmenter = run_training(tmp_path, create_dataset(convert=convert), steps=1)
    pixels = segmenter.preprocessing.to_tensor(convert(create_sample(9)[0]), segmenter.channels)
    assert len(pixels) == channels
    assert -0.05 < pixels.min() < 0.3 < 0.8 < pixels.max() < 1.05


def test_train_downscales_large_images(tmp_path):
    listener = RecordingListener()
    dataset = Dataset.from_samples([(f"{seed}", *create_sample(seed, (64, 2048))) for seed in range(2)], LABELS)
    assert run_training(tmp_path, dataset, listener, steps=1).logits(dataset[0].image, coarse=True).shape == (
        3,
        32,
        1024,
    )
    assert "Downscaling" in listener.text


@pytest.mark.parametrize(
    ("names", "settings", "flip"),
    [
        (["Left lung", "RIGHT_LUNG"], {}, False),
        (["leftHand", "rightHand"], {}, False),
        (["kidney_L", "kidney_R"], {}, False),
        (["left", "right"], {"flip": True}, True),
        (["cleft", "bright"], {}, True),
    ],
)
def test_train_disables_flip_for_left_and_right_classes(names, settings, flip, tmp_path):
    segmenter = run_training(tmp_path, create_dataset(2, labels=LabelSet(["background", *names])), steps=1, **settings)
    assert segmenter.info["training"]["flip"] is flip


def test_bokeh_requires_background_class(tmp_path):
    with pytest.raises(InputError, match="no background class"):
        run_training(tmp_path, create_dataset(labels=LabelSet(LABELS.names, background=[255])), bokeh="true-masks")


def test_value_range_excludes_padding(tmp_path):
    def pad_image(image):
        return np.where(np.arange(64)[:, None] < 9, -3024, image[..., 0].astype(np.int16))

    low, high = run_training(tmp_path, create_dataset(convert=pad_image), steps=1).preprocessing.value_range
    assert 50 < low < 60 < 220 < high < 230
