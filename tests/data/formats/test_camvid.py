import pickle

import numpy as np
import pytest

from crispseg.data import open_dataset, survey
from crispseg.utils.errors import InputError
from tests.data.helpers import (
    assert_masks,
    create_dataset_directory,
    create_image,
    create_mask,
    save_image,
    write_samples,
)


def write_camvid(root):
    mask = (np.arange(24 * 32).reshape(24, 32) // 64).astype(np.uint8)
    for seed, split in enumerate(("train", "val", "test")):
        save_image(root / split / f"{seed}.png", create_image(seed))
        save_image(root / f"{split}annot" / f"{seed}.png", mask)
    return mask


def test_camvid_ignores_void(tmp_path):
    mask = write_camvid(tmp_path)
    dataset = open_dataset(tmp_path, "test")
    assert len(dataset.labels) == 11
    assert dataset.description == "CamVid test, 11-class protocol (Unlabelled ignored), 1 of 233 images"
    assert_masks(dataset, [np.where(mask == 11, 255, mask)])


@pytest.mark.parametrize("protocol", [12, "12", "12-class"])
def test_camvid_12_class_protocol_scores_void(tmp_path, protocol):
    mask = write_camvid(tmp_path)
    dataset = open_dataset(tmp_path, "val", protocol)
    assert "12-class protocol" in dataset.description
    assert survey(dataset).background_rate == pytest.approx(1 / 12)
    assert_masks(dataset, [mask])


def test_camvid_description_keeps_protocol_after_merge(tmp_path):
    mask = write_camvid(tmp_path)
    dataset = open_dataset(tmp_path, "val", merge={"object": ["Car", "pedestrian", 10]}, rest="other")
    assert "2 classes regrouped from the 11-class protocol" in dataset.description
    assert_masks(pickle.loads(pickle.dumps(dataset)), [np.where(mask == 11, 255, mask >= 8)])
    assert_masks(dataset.regroup(ignore=["other"]), [np.where((mask >= 8) & (mask < 11), 0, 255)])


def test_camvid_layout_with_other_ids_is_not_camvid(tmp_path):
    assert open_dataset(write_samples(tmp_path, "train/{}.png", "trainannot/{}.png")).format == "images and masks"


def test_open_dataset_rejects_invalid_protocol(tmp_path):
    create_dataset_directory(tmp_path / "a", [(create_mask() == 2) * np.uint8(255)])
    with pytest.raises(InputError, match="for CamVid"):
        open_dataset(tmp_path / "a", protocol=11)
    write_camvid(tmp_path / "b")
    with pytest.raises(InputError, match="protocol= is '13'"):
        open_dataset(tmp_path / "b", protocol=13)
