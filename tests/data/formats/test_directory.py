import numpy as np
import pytest

from crispseg.data import open_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import (
    MASKS,
    assert_masks,
    create_dataset_directory,
    create_image,
    create_mask,
    save_image,
    write_file,
    write_samples,
)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("My Photos/IMG_{}.JPG", "Ground Truth/img_{}_GT.PNG"),
        ("{}.png", "{}_mask.png"),
        ("{}.jpg", "{}.png"),
        ("x/{}.png", "y/{}.png"),
        ("z/{}.png", "a/{}.png"),
        ("img_dir/train/deep/{}.jpg", "ann_dir/train/deep/{}.png"),
        ("segmentation/{}_sat.png", "segmentation/{}_mask.png"),
        ("images/{}.png", "images/{}_label.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("images/mask_{}.png", "labels/mask_{}.png"),
        ("imagesTr/a_{}_0000.png", "labelsTr/a_{}.png"),
        ("export/v2/JPEGImages/{}.jpg", "export/v2/SegmentationClass/{}.png"),
    ],
)
def test_open_dataset_detects_layout(tmp_path, image, mask):
    dataset = open_dataset(write_samples(tmp_path, image, mask))
    assert_masks(dataset, MASKS)
    assert (dataset.problems, len(set(dataset.names))) == ((), 3)


def test_open_dataset_skips_model_outputs(tmp_path):
    create_dataset_directory(tmp_path, MASKS)
    for name in ("predictions/0.png", "masks_viz/1.png", "contact-sheet.png"):
        save_image(tmp_path / name, create_image())
    write_file(tmp_path / "runs/a/labels.json", ["other", "thing"])
    (tmp_path / "scores").mkdir()
    np.save(tmp_path / "scores/0.npy", np.zeros((3, 4, 4)))
    dataset = open_dataset(tmp_path)
    assert (len(dataset), len(dataset.labels), dataset.problems) == (3, 3, ())


def test_open_dataset_reports_unpaired_files(tmp_path):
    create_dataset_directory(tmp_path, MASKS)
    unpaired = [
        save_image(tmp_path / "images/a.png", create_image()),
        save_image(tmp_path / "masks/b.png", create_mask()),
    ]
    dataset = open_dataset(tmp_path)
    assert (len(dataset), [problem.path for problem in dataset.problems]) == (3, unpaired)


def test_open_dataset_options_resolve_ambiguous_layout(tmp_path):
    write_samples(tmp_path, "images/{}.png", "masks/{}.png")
    for seed in range(3):
        save_image(tmp_path / f"labels/{seed}.png", 2 - create_mask(seed))
    with pytest.raises(InputError, match="masks="):
        open_dataset(tmp_path)
    for masks in ("masks", tmp_path / "masks", "masks/*.png"):
        dataset = open_dataset(tmp_path, masks=masks)
        assert_masks(dataset, MASKS)
        assert dataset.problems == ()
    assert_masks(open_dataset(tmp_path, images="images", masks="labels"), [2 - mask for mask in MASKS])
    assert_masks(open_dataset(tmp_path / "images", masks=tmp_path / "masks"), MASKS)


def test_splits_from_directories_share_labels(tmp_path):
    write_samples(tmp_path, "train/images/{}.png", "train/masks/{}.png")
    save_image(tmp_path / "valid/images/0.png", create_image(9))
    save_image(tmp_path / "valid/masks/0.png", create_mask() % 2)
    dataset = open_dataset(tmp_path)
    assert dataset.splits == {"train": 3, "val": 1}
    assert dataset.names == ["train/0", "train/1", "train/2", "valid/0"]
    assert open_dataset(tmp_path, "validation").labels == dataset.labels
    assert len(dataset.split("train+val")) == 4
    with pytest.raises(InputError, match=r"no split 'test'\. It has: train, val"):
        dataset.split("test")


def test_class_tables_of_splits_are_merged_by_name(tmp_path):
    for split, names in (("train", "background a b"), ("valid", "background b c")):
        write_samples(tmp_path, split + "/{}.jpg", split + "/{}_mask.png", [0])
        write_file(
            tmp_path / split / "_classes.csv",
            "Pixel Value, Class\n" + "".join(f"{i}, {name}\n" for i, name in enumerate(names.split())),
        )
    dataset = open_dataset(tmp_path)
    assert (dataset.format, dataset.labels.names) == ("Roboflow masks", ("background", "a", "b", "c"))
    assert_masks(dataset, [create_mask(), np.array([0, 2, 3])[create_mask()]])


def test_nnunet_channel_files_are_stacked(tmp_path):
    for case in ("left", "right"):
        save_image(tmp_path / f"labelsTr/{case}.png", create_mask())
        for channel in range(3):
            save_image(tmp_path / f"imagesTr/{case}_{channel:04d}.png", create_image()[..., channel])
    regions = {"background": 0, "whole": [1, 2], "core": 2}
    write_file(tmp_path / "dataset.json", {"labels": regions, "regions_class_order": [1, 2]})
    dataset = open_dataset(tmp_path)
    assert (len(dataset), dataset.labels.names, dataset.problems) == (2, ("background", "whole", "core"), ())
    np.testing.assert_array_equal(dataset[1].image, create_image())
    np.testing.assert_array_equal(dataset.read_image(1), create_image())
