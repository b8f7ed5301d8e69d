import pytest

from crispseg.data.boxes import open_box_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import assert_masks, create_box_mask, create_image, create_mask, save_image, write_file


def write_voc_sample(root, name):
    save_image(root / "JPEGImages/a.jpg", create_image())
    box = "<bndbox><xmin>9</xmin><ymin>7</ymin><xmax>16</xmax><ymax>12</ymax></bndbox>"
    write_file(root / "Annotations/a.xml", f"<annotation><object><name>{name}</name>{box}</object></annotation>")
    return root


def test_open_box_dataset_does_not_take_masks_for_images(tmp_path):
    save_image(tmp_path / "SegmentationClass/a.png", create_mask())
    assert_masks(open_box_dataset(write_voc_sample(tmp_path, "dog")), [create_box_mask(0, 1)])


def test_open_box_dataset_rejects_empty_class_name(tmp_path):
    with pytest.raises(InputError, match="empty name"):
        open_box_dataset(write_voc_sample(tmp_path, ""))
