import numpy as np
import pytest

from crispseg.data import open_dataset
from crispseg.data.predicted_masks import create_mask_reader
from crispseg.utils.errors import InputError
from tests.data.helpers import create_dataset_directory, create_image, create_mask, save_image


@pytest.mark.parametrize("offset", [0, 1])
def test_create_mask_reader_detects_one_based_predictions(tmp_path, offset):
    root = create_dataset_directory(tmp_path / "set", [create_mask() + 1])
    dataset = open_dataset(root, classes="a,b,c,d", mask_values="one-based")
    read_mask, label_count, _ = create_mask_reader(dataset, [save_image(tmp_path / "0.png", create_mask(1) + offset)])
    assert label_count == 4
    np.testing.assert_array_equal(read_mask(0), create_mask(1))


@pytest.mark.parametrize(("ids", "label_count"), [([0, 1, 2], 4), ([2, 0, 1], 3)])
def test_create_mask_reader_detects_ids_before_merging(tmp_path, ids, label_count):
    root = create_dataset_directory(tmp_path / "set", [create_mask()])
    dataset = open_dataset(root, classes="a,b,c,d", merge={"b": ["b"], "c": ["c"], "a": ["a", "d"]}, rest="other")
    prediction = save_image(tmp_path / "0.png", np.array(ids, np.uint8)[create_mask()])
    assert create_mask_reader(dataset, [prediction])[1] == label_count


def test_create_mask_reader_uses_ground_truth_levels_for_jpeg_images(tmp_path):
    levels = np.array([0, 128, 255], np.uint8)
    save_image(tmp_path / "set/images/0.jpg", create_image())
    save_image(tmp_path / "set/masks/0.png", levels[create_mask()])
    dataset = open_dataset(tmp_path / "set")
    read_mask, *_ = create_mask_reader(dataset, [save_image(tmp_path / "0.png", levels[create_mask(1)])])
    np.testing.assert_array_equal(read_mask(0), create_mask(1))
    with pytest.raises(InputError, match="ids 0 to 2"):
        create_mask_reader(dataset, [save_image(tmp_path / "0.png", create_mask() * 7)])
