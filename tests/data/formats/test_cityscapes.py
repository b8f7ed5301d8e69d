import numpy as np
import pytest

from crispseg.data import open_dataset
from crispseg.data.formats.cityscapes import LABELS
from tests.data.helpers import (
    MASKS,
    assert_masks,
    create_image,
    create_mask,
    save_image,
    write_file,
    write_samples,
)


@pytest.mark.parametrize("kind", ["labelIds", "labelTrainIds", "color"])
def test_cityscapes_decodes_each_mask_kind(tmp_path, kind):
    stored = {
        "labelIds": np.array([4, 7, 26], np.uint8),
        "labelTrainIds": np.array([255, 0, 13], np.uint8),
        "color": np.array([[0, 0, 0], [128, 64, 128], [0, 0, 142]], np.uint8),
    }[kind]
    for split in ("train", "test"):
        name = f"{split}/ulm/ulm_00000{len(split)}_000019"
        save_image(tmp_path / f"leftImg8bit/{name}_leftImg8bit.png", create_image())
        save_image(tmp_path / f"gtFine/{name}_gtFine_{kind}.png", stored[create_mask() * (split == "train")])
        save_image(tmp_path / f"gtFine/{name}_gtFine_instanceIds.png", create_mask() * np.uint16(26001))
    dataset = open_dataset(tmp_path)
    assert (dataset.format, dataset.splits, dataset.problems) == ("Cityscapes", {"train": 1}, ())
    assert dataset.labels.names[13] == "car"
    assert_masks(dataset, [np.array([255, 0, 13])[create_mask()]])


def test_cityscapes_layout_accepts_custom_classes(tmp_path):
    write_samples(tmp_path, "imgsFine/leftImg8bit/default/{}_leftImg8bit.png", "gtFine/default/{}_gtFine_labelIds.png")
    assert len(open_dataset(tmp_path).labels) == 3
    write_file(tmp_path / "label_colors.txt", "0 0 0 background\n1 20 3 land\n200 5 6 sun\n")
    dataset = open_dataset(tmp_path)
    assert dataset.labels.names == ("background", "land", "sun")
    assert_masks(dataset, MASKS)


def test_cityscapes_converts_label_ids_for_table_of_training_classes(tmp_path):
    save_image(tmp_path / "leftImg8bit/val/a_leftImg8bit.png", create_image())
    save_image(tmp_path / "gtFine/val/a_gtFine_labelIds.png", np.array([4, 7, 11], np.uint8)[create_mask()])
    dataset = open_dataset(tmp_path, classes=dict(enumerate(LABELS.names)))
    assert_masks(dataset, [np.array([255, 0, 2])[create_mask()]])
