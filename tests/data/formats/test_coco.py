import pickle

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from crispseg.data import CocoDetections, open_dataset
from crispseg.utils.errors import InputError
from tests.data.helpers import (
    LARGE,
    SMALL,
    assert_masks,
    create_box_mask,
    create_image,
    create_mask,
    save_image,
    write_file,
)


def write_coco(root, annotations, name="annotations.json", file_name="a.jpg", categories=((7, "dog"), (3, "sofa"))):
    document = {
        "images": [{"id": 1, "file_name": file_name, "height": 24, "width": 32}],
        "categories": [{"id": number, "name": name, "supercategory": "pets"} for number, name in categories],
        "annotations": [{"id": index, "image_id": 1, **rest} for index, rest in enumerate(annotations)],
    }
    return write_file(root / name, document)


def encode_runs(mask):
    flat = mask.ravel("F")
    return np.diff([0, *np.flatnonzero(flat[1:] != flat[:-1]) + 1, flat.size]).tolist()


@pytest.mark.parametrize("form", ["polygons", "flat", "rle", "plain rle"])
def test_coco_draws_small_objects_last(tmp_path, form):
    small = create_box_mask() == 2
    segmentation = {
        "polygons": [SMALL, [1, 1, 2, 2]],
        "flat": SMALL,
        "rle": {"size": [24, 32], "counts": coco_mask.encode(np.asfortranarray(small))["counts"].decode()},
        "plain rle": {"size": [24, 32], "counts": encode_runs(small)},
    }[form]
    save_image(tmp_path / "pictures/A.png", create_image())
    objects = [{"category_id": 7, "segmentation": segmentation}, {"category_id": 3, "segmentation": [LARGE]}]
    path = write_coco(tmp_path, objects, "annotations/x.json", "C:\\old\\a.jpg")
    for dataset in (open_dataset(tmp_path), pickle.loads(pickle.dumps(open_dataset(path)))):
        assert (dataset.labels.names, dataset.problems) == (("background", "sofa", "dog"), ())
        assert_masks(dataset, [create_box_mask()])


def test_coco_reads_roboflow_export(tmp_path):
    for seed, split in enumerate(("train", "valid")):
        save_image(tmp_path / split / "a.jpg", create_image(seed))
        objects = [{"category_id": 1, "segmentation": [[LARGE, SMALL][seed]]}]
        write_coco(tmp_path / split, objects, "_annotations.coco.json", categories=((0, "pets"), (1, "dog")))
    dataset = open_dataset(tmp_path)
    assert (dataset.labels.names, dataset.splits) == (("background", "dog"), {"train": 1, "val": 1})
    assert_masks(dataset, [create_box_mask(1, 1), create_box_mask(0, 1)])


def test_coco_merges_split_files_with_full_file(tmp_path):
    save_image(tmp_path / "images/a.jpg", create_image())
    save_image(tmp_path / "later/b.jpg", create_image(1))
    for name in ("annotations.json", "train.json", "val.json"):
        write_coco(tmp_path, [{"category_id": 3, "segmentation": [LARGE]}], name)
    dataset = open_dataset(tmp_path)
    assert dataset.splits == {"train": 1}
    assert [problem.path.name for problem in dataset.problems] == ["a.jpg", "later"]
    write_file(tmp_path / "instances_test.json", "")
    with pytest.raises(InputError, match="is empty"):
        open_dataset(tmp_path)


def test_coco_reports_boxes_and_unpaired_images(tmp_path):
    save_image(tmp_path / "a.jpg", create_image())
    save_image(tmp_path / "b.jpg", create_image(1))
    box = {"category_id": 3, "segmentation": [], "bbox": [4, 2, 24, 18]}
    write_coco(tmp_path, [box])
    with pytest.raises(InputError, match="holds no segmentation"):
        open_dataset(tmp_path)
    write_coco(tmp_path, [box, {"category_id": 7, "segmentation": [SMALL]}])
    write_coco(tmp_path, [], "more.json", "gone.jpg")
    dataset = open_dataset(tmp_path)
    assert_masks(dataset, [create_box_mask(255, 2)])
    assert [problem.path.name for problem in dataset.problems] == ["annotations.json", "more.json", "b.jpg"]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"category_id": 9, "segmentation": [LARGE]}, "category 9"),
        ({"segmentation": [LARGE]}, "'category_id' is missing"),
        ({"category_id": 3, "segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "far outside"),
        ({"category_id": 3, "segmentation": {"size": [32, 24], "counts": [768]}}, "has the size"),
        ({"category_id": 3, "segmentation": {"size": [24, 32], "counts": [5, 5]}}, "do not add up"),
        ({"category_id": 3, "segmentation": {"size": [24, 32], "counts": "55"}}, "do not add up"),
        ({"category_id": 3, "segmentation": {"size": [24, 32], "counts": "oo"}}, "COCO format for a.jpg"),
    ],
)
def test_coco_rejects_malformed_annotation(tmp_path, annotation, message):
    save_image(tmp_path / "a.jpg", create_image())
    write_coco(tmp_path, [annotation])
    with pytest.raises(InputError, match=f"annotations.json.*{message}"):
        open_dataset(tmp_path)[0]


def test_coco_reads_panoptic_segments(tmp_path):
    save_image(tmp_path / "val2017/a.jpg", create_image())
    save_image(
        tmp_path / "annotations/panoptic_val2017/a.png",
        np.array([[0, 0, 0], [1, 2, 3], [2, 2, 3]], np.uint8)[create_mask()],
    )
    segments = [{"id": 0x030201, "category_id": 7}, {"id": 0x030202, "category_id": 3}]
    write_coco(tmp_path, [{"file_name": "a.png", "segments_info": segments}], "annotations/panoptic_val2017.json")
    dataset = open_dataset(tmp_path, "val")
    assert dataset.labels.names == ("sofa", "dog")
    assert_masks(dataset, [np.array([255, 1, 0])[create_mask()]])


@pytest.mark.parametrize("name", [None, "", "  "])
def test_coco_numbers_categories_without_name(tmp_path, name):
    save_image(tmp_path / "a.jpg", create_image())
    objects = [{"category_id": 3, "segmentation": [LARGE]}, {"category_id": 7, "segmentation": [SMALL]}]
    write_coco(tmp_path, objects, categories=((3, name), (7, name)))
    dataset = open_dataset(tmp_path)
    assert dataset.labels.names == ("background", "class 3", "class 7")
    assert_masks(dataset, [create_box_mask()])


@pytest.mark.parametrize(
    ("classes", "ids"), [("Dog,cat,couch", (0, 3, 1)), ("dog,couch,background", (2, 1, 0)), ("dog", (0, 2, 1))]
)
def test_coco_follows_order_of_class_table(tmp_path, classes, ids):
    save_image(tmp_path / "a.jpg", create_image())
    write_coco(tmp_path, [{"category_id": 3, "segmentation": [LARGE]}, {"category_id": 7, "segmentation": [SMALL]}])
    assert_masks(open_dataset(tmp_path, classes=classes), [np.array(ids)[create_box_mask()]])
    with pytest.raises(InputError, match=r"classes sofa, which .* lacks.* settee"):
        open_dataset(tmp_path, classes="dog,settee")


def test_coco_stuff_other_does_not_cover_objects(tmp_path):
    save_image(tmp_path / "val2017/a.jpg", create_image())
    stuff = [
        {"category_id": 124, "segmentation": {"size": [24, 32], "counts": encode_runs(create_box_mask() > 0)}},
        {"category_id": 183, "segmentation": [LARGE]},
    ]
    stuff[0]["segmentation"]["counts"].insert(0, 0)
    write_coco(tmp_path, stuff, "annotations/stuff_val2017.json", categories=((124, "grass"), (183, "other")))
    assert open_dataset(tmp_path).labels.names == ("background", "grass", "other")
    for polygon, expected_ids in ((LARGE, [2, 1, 1]), (SMALL, [2, 255, 1])):
        things = [{"category_id": 1, "segmentation": [polygon]}]
        write_coco(tmp_path, things, "annotations/instances_val2017.json", categories=((1, "person"),))
        dataset = open_dataset(tmp_path)
        assert dataset.labels.names == ("background", "person", "grass")
        assert_masks(dataset, [np.array(expected_ids)[create_box_mask()]])


def write_lvis(root, **image_fields):
    save_image(root / "train2017/000000000009.jpg", create_image())
    document = {
        "images": [{"id": 9, "height": 24, "width": 32, "neg_category_ids": [], **image_fields}],
        "categories": [{"id": 3, "name": "sofa", "frequency": "f"}],
        "annotations": [{"id": 1, "image_id": 9, "category_id": 3, "segmentation": [LARGE]}],
    }
    return write_file(root / "lvis_v1_val.json", document)


@pytest.mark.parametrize(
    "name_field",
    [{"coco_url": "http://example.org/train2017/000000000009.jpg"}, {"file_name": "COCO_val2014_000000000009.jpg"}],
)
@pytest.mark.parametrize(("incomplete_ids", "uncovered_id"), [([], 0), ([3], 255)])
def test_lvis_finds_images_and_ignores_incomplete_background(tmp_path, name_field, incomplete_ids, uncovered_id):
    write_lvis(tmp_path, **name_field, not_exhaustive_category_ids=incomplete_ids)
    assert_masks(open_dataset(tmp_path, "val"), [np.where(create_box_mask(), 1, uncovered_id)])


def test_lvis_beside_coco_requires_selection(tmp_path):
    path = write_lvis(tmp_path, coco_url="http://example.org/train2017/000000000009.jpg")
    write_coco(tmp_path, [{"category_id": 7, "segmentation": [SMALL]}], file_name="000000000009.jpg")
    with pytest.raises(InputError, match="masks="):
        open_dataset(tmp_path)
    assert open_dataset(path).labels.names == ("background", "sofa")
    assert CocoDetections(path, labels=["floor", "couch"]).for_image("000000000009.jpg").class_ids.tolist() == [1]


@pytest.mark.parametrize(("orientation", "turn_count"), [(1, 0), (3, 2), (6, -1)])
def test_coco_polygons_on_stored_pixels_follow_exif_orientation(tmp_path, orientation, turn_count):
    exif = Image.Exif()
    exif[274] = orientation
    save_image(tmp_path / "a.jpg", create_image(), exif=exif)
    write_coco(tmp_path, [{"category_id": 3, "segmentation": [SMALL]}])
    dataset = open_dataset(tmp_path, mask_orientation="stored" if orientation == 3 else "auto")
    assert_masks(dataset, [np.rot90(create_box_mask(0, 1), turn_count)])
