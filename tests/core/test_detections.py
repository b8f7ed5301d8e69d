import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pycocotools import mask as coco

from crispseg import Detections, InputError
from crispseg.core.class_matching import match_classes
from crispseg.data import CocoDetections, open_dataset
from crispseg.data.boxes import compute_mask_boxes, read_ground_truth_boxes, read_voc_boxes
from crispseg.data.formats.voc import LABELS as VOC
from crispseg.metrics.average_precision import compute_average_precision

CLASSES = ["__background__", "person", "bicycle", "car", "N/A", "truck"]
NAMES = {"classes": CLASSES, "labels": ["Road", "Car", "Pedestrian"]}
BOXES = [[1, 2, 5, 6], [0, 0, 3, 3], [4, 4, 8, 7]]
MASK = np.zeros((8, 10), bool)
MASK[2:6, 3:5] = MASK[7, 9] = True


def test_match_classes_maps_coco_to_voc():
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights as Weights

    table = match_classes(Weights.COCO_V1.meta["categories"], VOC)
    expected = [5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72]
    assert table == dict(zip(expected, range(1, 21), strict=True))


def test_match_classes_prefers_alias_then_name_then_synonym():
    assert match_classes(["person", "pedestrian"], ["pedestrian", "Person"]) == {0: 1, 1: 0}
    assert match_classes(["person", "car"], ["person", "car"], {"Person": "CAR", "car": None}) == {0: 1}


def test_from_torchvision_drops_unmatched_classes():
    masks = torch.tensor(np.stack([MASK, ~MASK, MASK]) * 0.8 + 0.1)[:, None]
    output = {"boxes": torch.tensor(BOXES).float().requires_grad_(), "labels": torch.tensor([1, 2, 5])}
    output |= {"scores": torch.tensor([0.75, 0.5, 0.25]).bfloat16(), "masks": masks}
    detections = Detections.from_torchvision([output], **NAMES, aliases={"truck": "Car"})
    assert (detections.class_ids.tolist(), detections.scores.tolist()) == ([2, 1], [0.75, 0.25])
    assert_array_equal(detections.boxes, [BOXES[0], BOXES[2]])
    assert_array_equal(pickle.loads(pickle.dumps(detections)).masks, [MASK, MASK])
    assert not len(Detections.from_torchvision({key: value[:0] for key, value in output.items()}, **NAMES))


SEGMENT = {"id": 4, "label_id": 3, "score": 0.5}


@pytest.mark.parametrize(
    "output",
    [
        {"boxes": torch.tensor([[3.0, 2, 10, 8]]), "labels": torch.tensor([3]), "scores": torch.tensor([0.5])},
        {"segmentation": torch.tensor(np.where(MASK, 4.0, -1)), "segments_info": [SEGMENT]},
        {"segmentation": torch.tensor(MASK[None] * 1.0), "segments_info": [SEGMENT]},
        [{"label": "car", "score": 0.5, "box": {"xmin": 3, "ymin": 2, "xmax": 10, "ymax": 8}}],
        [{"label": "car", "score": 0.5, "mask": Image.fromarray(MASK * np.uint8(255))}],
    ],
)
def test_from_transformers_accepts_each_output_format(output):
    detections = Detections.from_transformers(output, classes=dict(enumerate(CLASSES)), labels=NAMES["labels"])
    assert (detections.boxes.tolist(), detections.class_ids.tolist(), detections.scores.tolist()) == (
        [[3, 2, 10, 8]],
        [1],
        [0.5],
    )
    assert detections.masks is None or (detections.masks[0] == MASK).all()


@pytest.mark.parametrize("output", [[], {"segmentation": None, "segments_info": []}])
def test_from_transformers_accepts_empty_output(output):
    assert len(Detections.from_transformers(output, **NAMES)) == 0


@pytest.mark.parametrize(
    ("create_detections", "message"),
    [
        (lambda: Detections([[5, 5, 2, 2]], [1]), "width, height"),
        (lambda: Detections(BOXES, [0.9, 0.8, 0.7], [1, 1, 1]), "The order is"),
        (lambda: Detections(BOXES, [1, 1, 1], [90, 80, 70]), "probabilities"),
        (lambda: Detections(BOXES, [1, 1]), r"needs shape \(2, 4\)"),
        (lambda: Detections([[0, 0, np.nan, 1]], [1]), "NaN"),
        (lambda: Detections(None, [1], None, [MASK - 0.5]), "not logits"),
        (lambda: Detections(None, [1, 1], None, [MASK, MASK.T]), "image's shape"),
        (lambda: Detections(None, [1]), "a box or a mask"),
        (lambda: Detections(BOXES, [1, 2, 9]).match(**NAMES), "id 9"),
        (lambda: match_classes(["cat"], ["dog"]), "alias"),
        (lambda: match_classes(["cat"], ["cat"], {"cot": "cat"}), "no class 'cot'"),
        (lambda: Detections.from_transformers({"logits": 0, "pred_boxes": 0}, **NAMES), "post-process"),
    ],
)
def test_detections_refuse_invalid_arguments(create_detections, message):
    with pytest.raises(InputError, match=message):
        create_detections()


@given(st.integers(0, 999), st.integers(0, 7), st.integers(0, 9), st.integers(1, 8), st.integers(1, 8))
def test_crop_matches_sliced_masks(seed, top, left, height, width):
    masks = np.random.default_rng(seed).random((3, 8, 10)) < 0.06
    window = (slice(top, min(8, top + height)), slice(left, min(10, left + width)))
    cropped = Detections(None, [0, 1, 2], None, masks).crop(window)
    restored = np.zeros_like(masks[:, *window])
    restored[cropped.class_ids] = cropped.masks
    assert_array_equal(restored, masks[:, *window])


def encode_rle(mask):
    code = coco.encode(np.asfortranarray(mask, np.uint8))
    return code | {"counts": code["counts"].decode()}


RESULTS = [
    {"image_id": 7, "category_id": 3, "bbox": [1, 2, 4, 3], "score": 0.5},
    {"image_id": 7, "category_id": 2, "bbox": [0, 0, 1, 1], "score": 0.9},
    {"image_id": 7, "category_id": 1, "segmentation": encode_rle(MASK), "score": 0.75},
    {"image_id": 7, "category_id": 1, "segmentation": [[0, 0, 4, 0, 4, 2, 0, 2]], "bbox": [0, 0, 4, 2]},
]
INDEX = {
    "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(CLASSES)],
    "images": [
        {"id": 7, "file_name": "day\\street.JPG", "height": 8, "width": 10},
        {"id": 8, "file_name": "night/street.jpg"},
    ],
}


@pytest.fixture
def write_json(tmp_path):
    def write_json(name, document, encoding="utf-8"):
        (tmp_path / name).write_text(json.dumps(document), encoding)
        return tmp_path / name

    return write_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("is_complete", [False, True])
def test_coco_detections_read_boxes_and_masks(write_json, is_complete, encoding):
    path = write_json("found.json", INDEX | {"annotations": RESULTS} if is_complete else RESULTS, encoding)
    file = CocoDetections(path, labels=NAMES["labels"], index=None if is_complete else write_json("index.json", INDEX))
    detections = file.for_image("photos/day/street.png")
    assert (detections.class_ids.tolist(), detections.scores.tolist()) == ([1, 2, 2], [0.5, 0.75, 1])
    assert detections.boxes.tolist() == [[1, 2, 5, 5], [3, 2, 10, 8], [0, 0, 4, 2]]
    assert detections.regions[0] is None
    assert_array_equal(detections.masks[1], MASK)
    assert detections.masks[2].sum() == 8
    assert not len(file.for_image("night/street.jpg"))
    for image, shape, message in [
        ("street.jpg", None, "lists 2 images"),
        ("other.jpg", None, "lists no images"),
        ("day/street.jpg", (16, 20), "10 x 8 pixels"),
    ]:
        with pytest.raises(InputError, match=message):
            file.for_image(image, shape)


def test_coco_result_list_requires_categories(write_json):
    path = write_json("found.json", RESULTS)
    with pytest.raises(InputError, match="names no categories"):
        CocoDetections(path, labels=NAMES["labels"])
    file = CocoDetections(path, labels=None)
    assert file.for_image("000000000007.jpg").class_ids.tolist() == [3, 2, 1, 1]
    with pytest.raises(InputError, match="by number"):
        file.for_image("street.jpg")
    named = CocoDetections(write_json("named.json", [RESULTS[0] | {"image_id": "Street.v2.jpg"}]), labels=None)
    assert (len(named.for_image("street.v2.png")), len(named.for_image("other.png"))) == (1, 0)
    with pytest.raises(InputError, match="'bbox' is missing"):
        CocoDetections(write_json("bad.json", [{"category_id": 1}]), labels=None).for_image("a.png")


def test_coco_masks_match_pycocotools(real_data):
    path = next((real_data / "forms" / "coco_rle").rglob("*.json"))
    document = json.loads(path.read_text())
    image = document["images"][0]
    masks = [coco.decode(item["segmentation"]) for item in document["annotations"] if item["image_id"] == image["id"]]
    assert_array_equal(CocoDetections(path, labels=None).for_image(image["file_name"]).masks, masks)


def test_compute_mask_boxes_finds_each_component():
    mask = np.full((20, 30), 255, np.uint8)
    mask[1:6, 2:7] = mask[10:20, 20:30] = 1
    mask[8:14, 3:9], mask[0, 29] = 0, 1
    detections = compute_mask_boxes(mask, 2)
    assert detections.boxes.tolist() == [[3, 8, 9, 14], [2, 1, 7, 6], [20, 10, 30, 20]]
    assert detections.class_ids.tolist() == [0, 1, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_voc_boxes_converts_origin_and_skips_parts(tmp_path, encoding):
    box = "<bndbox><xmin>{}</xmin><ymin>2.0</ymin><xmax>9</xmax><ymax>8</ymax></bndbox>"
    text = f"<object><name> Käfer </name>{box.format(1)}<part><name>leg</name>{box.format(5)}</part></object>"
    declared = encoding.removesuffix("-sig")
    text = f'<?xml version="1.0" encoding="{declared}"?><annotation>{text}</annotation>'
    (tmp_path / "a.xml").write_text(text, encoding)
    boxes, names = read_voc_boxes(tmp_path / "a.xml")
    assert (boxes.tolist(), names) == ([[0, 1, 9, 8]], ["Käfer"])


def test_voc_boxes_separate_touching_objects(real_data):
    voc = open_dataset(real_data / "VOC2012")
    detections = read_ground_truth_boxes(voc, voc.names.index("2007_000129"))
    assert detections[detections.class_ids == 2].boxes[:2].tolist() == [[69, 201, 255, 500], [250, 241, 334, 500]]


def test_average_precision_counts_each_object_once():
    truth = Detections([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]], [0, 0, 0])
    detections = Detections(
        [[0, 0, 10, 9], [0, 0, 10, 10], [20, 0, 30, 10], [46, 0, 56, 10]], [0] * 4, [0.9, 0.8, 0.7, 0.6]
    )
    assert_allclose(
        compute_average_precision([(truth, detections), (truth[:0], detections[:0])], 2), [(1 + 2 / 3) / 3, np.nan]
    )
