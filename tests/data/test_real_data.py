import shutil

import numpy as np
import pytest
from PIL import Image

from crispseg.cli.app import main
from crispseg.data import open_dataset, survey
from tests.data.helpers import read_masks

FORMS = {
    "binary_0_255": ("images and masks", 3, 2),
    "coco_polygons": ("COCO", 3, 21),
    "coco_rle": ("COCO", 2, 134),
    "coco_rle_uncompressed": ("COCO", 2, 4),
    "cvat_mask": ("CVAT masks", 3, 7),
    "densecrf": ("images and masks", 3, 7),
    "geotiff_16bit": ("images and masks", 1, 2),
    "jpeg_masks": ("images and masks", 3, 2),
    "labelme_json": ("labelme", 3, 21),
    "labelme_json_shapes": ("labelme", 2, 12),
    "labelme_voc": ("VOC layout", 3, 21),
    "nifti": ("images and masks", 3, 3),
    "rgb_mask_csv": ("images and masks", 3, 5),
    "roboflow_png_mask": ("Roboflow masks", 4, 11),
    "tiff_16bit": ("images and masks", 2, 2),
    "yolo_seg": ("YOLO segmentation", 4, 81),
}
TABLES = {
    "cvat_mask": "labelmap.txt",
    "labelme_json": "labels.txt",
    "labelme_voc": "class_names.txt",
    "rgb_mask_csv": "class_dict.csv",
    "roboflow_png_mask": "_classes.csv",
    "yolo_seg": "data.yaml",
}


@pytest.mark.parametrize("form", FORMS)
def test_open_dataset_reads_every_format(real_data, tmp_path, form):
    dataset = open_dataset(real_data / "forms" / form)
    assert (dataset.format, len(dataset), len(dataset.labels)) == FORMS[form]
    assert main(["inspect", str(dataset.root), "--sheet", str(tmp_path / "sheet.png")]) == 0


@pytest.mark.parametrize("form", TABLES)
def test_open_dataset_without_table_keeps_regions(real_data, tmp_path, form):
    named = open_dataset(real_data / "forms" / form)
    unnamed = open_dataset(shutil.copytree(named.root, tmp_path / "copy", ignore=shutil.ignore_patterns(TABLES[form])))
    assert (unnamed.names, unnamed.problems) == (named.names, ())
    first, second = (np.concatenate([mask.ravel() for mask in read_masks(dataset)]) for dataset in (named, unnamed))
    cooccurrence = np.bincount(first.astype(np.intp) * 256 + second, minlength=1 << 16).reshape(256, 256) > 0
    assert cooccurrence.sum(0).max() == cooccurrence.sum(1).max() == 1


def test_labelme_matches_labelme_export(real_data):
    exported = sorted((real_data / "forms/labelme_voc/SegmentationClass").iterdir())
    rasterized = read_masks(open_dataset(real_data / "forms/labelme_json"))
    pairs = zip(rasterized, exported, strict=True)
    differing = [np.count_nonzero(mask != np.asarray(Image.open(path))) for mask, path in pairs]
    # One pixel of 544,000 differs, where two polygons meet.
    assert sum(differing) <= 1


def test_coco_polygons_match_labelme_export(real_data):
    exported = {name: mask for name, _, mask in open_dataset(real_data / "forms/labelme_voc")}
    for name, _, mask in open_dataset(real_data / "forms/coco_polygons"):
        assert (mask == exported[name])[exported[name] != 255].mean() > 0.98


def test_jpeg_masks_have_dark_foreground(real_data):
    dataset = open_dataset(real_data / "forms/jpeg_masks")
    assert dataset.labels.names[dataset.read_mask(1)[500, 400]] == "foreground"


@pytest.mark.parametrize(("split", "protocol", "rate"), [("train", 12, 0.0395), ("val", 11, 0.0170)])
def test_camvid_background_rate_matches_paper(real_data, split, protocol, rate):
    result = survey(open_dataset(real_data / "CamVid", split, protocol), images=False)
    assert result.background_rate == pytest.approx(rate, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "scores", "description"),
    [
        ("CamVid", "CamVid/test", "CamVid, 11-class protocol (Unlabelled ignored), 47 of 701 images"),
        ("VOC2012", "VOC2012", "VOC 2012, 21 classes (void ignored), 23 of 2,913 images"),
        ("CrackForest", "CrackForest", "CrackForest (images and masks), 2 classes, 58 of 117 images"),
    ],
)
def test_match_files_describes_partial_copy(real_data, name, scores, description):
    match = open_dataset(real_data / name).match_files(real_data / "scores" / scores)
    assert match.dataset.description == description
    assert match.dataset.names == [path.stem for path in match.files]


BENCHMARK_CLASS_COUNTS = {"Clothing": 12, "CropWeed": 3, "NerveUltrasound": 3, "GrabCut": 2, "PH2": 2}


@pytest.mark.parametrize("name", BENCHMARK_CLASS_COUNTS)
def test_benchmark_masks_keep_their_ids(real_data, name):
    dataset = open_dataset(real_data / "benchmark/sets" / name, "test")
    assert (len(dataset), len(dataset.labels), dataset.problems) == (24, BENCHMARK_CLASS_COUNTS[name], ())
    np.testing.assert_array_equal(dataset[0].mask, Image.open(dataset.entries[0].mask_path))
