import pytest
from scipy.io import savemat

from crispseg.data import open_dataset
from tests.data.helpers import assert_masks, create_image, create_mask, save_image, write_file, write_samples


def write_voc(root):
    write_samples(root, "JPEGImages/2008_00000{}.jpg", "SegmentationClass/2008_00000{}.png", [0, 1])
    for seed in (2, 3):
        save_image(root / f"JPEGImages/2008_00000{seed}.jpg", create_image(seed))
    save_image(root / "SegmentationObject/2008_000000.png", create_mask())
    write_file(root / "ImageSets/Segmentation/train.txt", "2008_000000\n")
    write_file(root / "ImageSets/Segmentation/val.txt", "2008_000001\n")
    write_file(root / "ImageSets/Main/train.txt", "2008_000001\n")


def test_voc_description_reports_partial_copy(tmp_path):
    write_voc(tmp_path / "VOCdevkit/VOC2012")
    write_voc(tmp_path / "VOCdevkit/VOC2007")
    dataset = open_dataset(tmp_path, "val")
    assert dataset.description == "VOC 2012 val, 21 classes (void ignored), 1 of 1,449 images"
    assert (dataset.labels.background, dataset.problems) == ((0, 255), ())
    assert_masks(dataset, [create_mask(1)])


@pytest.mark.parametrize("form", ["list", "no list", "mat"])
def test_voc_train_aug_excludes_validation_images(tmp_path, form):
    write_voc(tmp_path)
    for seed in range(3):
        if form == "mat":
            path = write_file(tmp_path / f"benchmark_RELEASE/dataset/cls/2008_00000{seed}.mat", "")
            savemat(path, {"GTcls": {"Segmentation": create_mask(seed) * 7, "CategoriesPresent": [7, 14]}})
            write_file(tmp_path / "benchmark_RELEASE/dataset/train.txt", "2008_000001")
        else:
            save_image(tmp_path / f"SegmentationClassAug/2008_00000{seed}.png", create_mask(seed) * 7)
    if form == "list":
        lines = (f"/JPEGImages/2008_00000{n}.jpg /SegmentationClassAug/2008_00000{n}.png\n" for n in range(3))
        write_file(tmp_path / "ImageSets/Segmentation/trainaug.txt", "".join(lines))
    dataset = open_dataset(tmp_path, "train_aug")
    assert "2 of 10,582" in dataset.description
    assert_masks(dataset, [create_mask(0), create_mask(2) * 7])
