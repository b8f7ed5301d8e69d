"""Mask AP and boundary AP, compared with pycocotools."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage

from crispseg import Detections, InputError, evaluate_instances
from crispseg.cli.app import main
from crispseg.data import open_dataset

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

SHAPE = (150, 190)
SUFFIXES = ["", "50", "75", "_small", "_medium", "_large"]


def encode_mask(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def draw_ellipse(x, y, width, height):
    rows, columns = np.ogrid[: SHAPE[0], : SHAPE[1]]
    return ((columns - x) / width) ** 2 + ((rows - y) / height) ** 2 < 1


def write_dataset(root, images, annotations, results):
    root.mkdir()
    for image_id, pixels in images.items():
        Image.fromarray(pixels).save(root / f"photo{image_id}.png")
    document = {
        "images": [
            {"id": key, "file_name": f"photo{key}.png", "height": SHAPE[0], "width": SHAPE[1]} for key in images
        ],
        "annotations": [{"id": index, "iscrowd": 0} | each for index, each in enumerate(annotations, 1)],
        "categories": [{"id": key, "name": name} for key, name in ((2, "cat"), (5, "dog"), (7, "owl"), (9, "elk"))],
    }
    (root / "truth.json").write_text(json.dumps(document))
    root.with_name("results.json").write_text(json.dumps(results))
    return root, root.with_name("results.json")


def create_random_case(root, seed):
    """Overlaps, holes, crowds, polygons, tied scores, empty masks and images, and over 100 predictions of a class."""
    rng, annotations, results = np.random.default_rng(seed), [], []
    image_ids = [30, 4, 100, 7, 21, 9]
    for image_id in image_ids[:-1]:
        for index in range(7):
            ellipse = np.array([*rng.uniform(0, SHAPE[::-1]), *rng.choice([8, 25, 90]) * rng.uniform(0.6, 1.4, 2)])
            mask = draw_ellipse(*ellipse) & ~draw_ellipse(*ellipse[:2], *ellipse[2:] * rng.choice([1e-3, 0.3]))
            fields = {"image_id": image_id, "category_id": int(rng.choice([2, 5, 7]))}
            angles = np.linspace(0, 6, 20)
            polygon = (ellipse[:2] + ellipse[2:] * np.stack([np.cos(angles), np.sin(angles)], 1)).ravel().tolist()
            segmentation = [polygon] if index % 3 == 1 else encode_mask(mask)
            annotations.append(
                fields | {"segmentation": segmentation, "area": mask.sum() * 1.2 + 1, "iscrowd": int(not index)}
            )
            for _ in range(110 if (image_id, index) == (4, 2) else rng.integers(4)):
                predicted = draw_ellipse(*ellipse + rng.normal(0, 0.06, 4) * ellipse[2]) & (rng.random() > 0.05)
                category = {"category_id": int(rng.choice([2, 9]))} if rng.random() < 0.05 else {}
                results.append(
                    fields | category | {"segmentation": encode_mask(predicted), "score": rng.integers(9) / 8}
                )
    return write_dataset(root, dict.fromkeys(image_ids, np.zeros(SHAPE, np.uint8)), annotations, results)


class BoundaryEvaluator(COCOeval):
    """Boundary AP by its definition, on whole images."""

    def computeIoU(self, image_id, category_id):
        ious = np.array(super().computeIoU(image_id, category_id))
        predictions = sorted(self._dts[image_id, category_id], key=lambda each: -each["score"])[:100]
        true_bands, predicted_bands = (
            [self.compute_band(each) for each in records] for records in (self._gts[image_id, category_id], predictions)
        )
        if ious.size:
            is_object = [not each["iscrowd"] for each in self._gts[image_id, category_id]]
            band_ious = coco_mask.iou(predicted_bands, true_bands, [0] * len(true_bands))
            ious[:, is_object] = np.minimum(ious, band_ious)[:, is_object]
        return ious

    @staticmethod
    def compute_band(record):
        mask = coco_mask.decode(record["segmentation"])
        side = 2 * round(0.02 * np.hypot(*SHAPE)) + 1
        return encode_mask(mask - ndimage.minimum_filter(mask, side, mode="constant"))


@pytest.mark.parametrize("seed", range(3))
def test_figures_match_pycocotools(tmp_path, seed):
    root, results = create_random_case(tmp_path / "data", seed)
    row = evaluate_instances(open_dataset(root), results, crf="none").before
    for kind, evaluator_type in (("mask", COCOeval), ("boundary", BoundaryEvaluator)):
        truth = COCO(root / "truth.json")
        evaluator = evaluator_type(truth, truth.loadRes(str(results)), "segm")
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        assert_allclose([row.figures[f"{kind}_ap{suffix}"] for suffix in SUFFIXES], evaluator.stats[:6], atol=1e-12)
        by_class = evaluator.eval["precision"][:, :, :3, 0, -1].mean((0, 1))
        assert_allclose(row.compute_class_values(f"{kind}_ap"), [np.nan, *by_class, np.nan], atol=1e-12)
    assert 0 < row.figures["boundary_ap"] < row.figures["mask_ap"] < 1


@pytest.fixture
def loose_case(tmp_path):
    """Eight images of one ellipse each, whose predictions are 3 pixels too large."""
    rng, images, annotations, results = np.random.default_rng(0), {}, [], []
    for image_id in range(1, 9):
        ellipse = np.array([*rng.uniform(50, 100, 2), *rng.uniform(18, 40, 2)])
        mask, fields = draw_ellipse(*ellipse), {"image_id": image_id, "category_id": 5}
        images[image_id] = (
            np.where(mask[..., None], (200, 60, 40), (30, 90, 160)) + rng.integers(9, size=(*SHAPE, 3))
        ).astype(np.uint8)
        annotations.append(fields | {"segmentation": encode_mask(mask)})
        results.append(
            fields | {"segmentation": encode_mask(draw_ellipse(*ellipse + np.array([0, 0, 3, 3]))), "score": 0.9}
        )
    return write_dataset(tmp_path / "data", images, annotations, results)


def test_command_reports_gain_of_refinement(loose_case, tmp_path, capsys):
    root, results = loose_case
    outputs = ["--json", str(tmp_path / "out.json"), "--report", str(tmp_path / "out.html")]
    assert not main(
        ["evaluate", str(root), "--instances", str(results), "--groups", "none", "--metric", "boundary_ap", *outputs]
    )
    assert "Default CRF helped: boundary AP went from" in capsys.readouterr().out
    before, after = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert before["figures"]["mask_ap"] < 0.8 < 0.95 < after["figures"]["mask_ap"]
    assert after["figures"]["mask_ap_small"] is None
    html = (tmp_path / "out.html").read_text()
    assert "Boundary AP by class" in html
    assert html.count('class="example"') == 3


def test_function_and_data_set_as_predictions(loose_case):
    dataset = open_dataset(loose_case[0])
    masks = {entry.image_path: dataset.read_mask(index) == 2 for index, entry in enumerate(dataset.entries)}
    for predictions in (loose_case[0], lambda path, shape: Detections(None, [2], masks=masks[path][None])):
        assert evaluate_instances(dataset, predictions, crf="none").before.figures["boundary_ap"] == 1


@pytest.mark.parametrize("name", ["yolo_seg", "labelme_json", "coco_polygons", "coco_rle"])
def test_annotations_score_perfectly_against_themselves(real_data, name):
    dataset = open_dataset(real_data / "forms" / name)
    assert evaluate_instances(dataset, dataset, crf="none").before.figures["boundary_ap"] == 1


def test_merged_classes_are_scored_as_one(loose_case):
    root, results = loose_case
    results.write_text(results.read_text().replace('"category_id": 5', '"category_id": 2'))
    assert evaluate_instances(open_dataset(root), results, crf="none").before.figures["mask_ap50"] == 0
    merged = open_dataset(root, merge={"pet": ["cat", "dog"]})
    assert evaluate_instances(merged, results, crf="none").before.figures["mask_ap50"] == 1


def test_no_predictions_score_zero(loose_case):
    loose_case[1].write_text("[]")
    assert evaluate_instances(open_dataset(loose_case[0]), loose_case[1]).after.figures["mask_ap"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 99}, "None of the 1 predictions has the image_id"),
        ({"category_id": 3}, "category 3 is not listed"),
        ({"score": None}, "score is not a number"),
        ({"segmentation": {"size": [5, 5], "counts": "i0"}}, r"has the size \[5, 5\]"),
        ({"segmentation": {"size": list(SHAPE), "counts": "1i"}}, "truncated"),
    ],
)
def test_invalid_results_are_rejected(loose_case, change, message):
    root, results = loose_case
    results.write_text(json.dumps([json.loads(results.read_text())[0] | change]))
    with pytest.raises(InputError, match=message):
        evaluate_instances(open_dataset(root), results, crf="none")


def test_class_masks_are_rejected(real_data):
    with pytest.raises(InputError, match="has class masks, not instances"):
        evaluate_instances(open_dataset(real_data / "forms/binary_0_255"), "results.json")


def test_results_for_yolo_need_class_matching(real_data, tmp_path, capsys):
    dataset = open_dataset(real_data / "forms/yolo_seg").subset([1])
    masks = dataset.entries[0].read_instances(dataset.entries[0].open_image)
    results = [
        {"image_id": 25, "category_id": 24, "segmentation": {"size": masks.shape, "counts": lengths.tolist()}}
        for lengths in masks.runs
    ]
    (tmp_path / "results.json").write_text(json.dumps(results))
    arguments = ["evaluate", str(dataset.root), "--instances", str(tmp_path / "results.json"), "--crf", "none"]
    assert main(arguments) == 1
    assert "--detection-ids" in capsys.readouterr().err
    assert main([*arguments, "--detection-ids"]) == 0
    assert ["giraffe", "100.00"] in map(str.split, capsys.readouterr().out.splitlines())
