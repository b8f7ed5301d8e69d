import numpy as np
import pytest

from crispseg import CRF, Detections, InputError, Smoothness, evaluate, refine
from crispseg.evaluation import compare_masks
from crispseg.metrics import BoundaryIoU, ConfusionMatrix, TrimapIoU
from tests.evaluation.helpers import create_scenes

ERODING_CRF = CRF([Smoothness(12, 30)])


def test_evaluate_matches_metrics_of_refined_masks():
    dataset, probs = create_scenes()
    evaluation = evaluate(dataset, probs=probs, crf="short-range", trimap_width=2)
    results = [refine(sample.image, probs=p, crf="short-range") for sample, p in zip(dataset, probs, strict=True)]
    truth = np.stack([sample.mask for sample in dataset])
    for row, attribute in ((evaluation.before, "before"), (evaluation.after, "labels")):
        masks = [getattr(result, attribute) for result in results]
        assert row.figures["mean_iou"] == ConfusionMatrix(3).update(truth, masks).mean_iou
        assert row.figures["trimap_iou"] == TrimapIoU(3, width=2).update(truth, masks).mean_iou
        assert row.figures["boundary_iou"] == BoundaryIoU(3).update(truth, masks).mean_iou
    assert evaluation.after.changed == pytest.approx(np.mean([result.changed for result in results]))


def test_verdict_states_each_outcome():
    dataset, probs = create_scenes()
    assert evaluate(dataset, probs=probs).verdict.startswith("Default CRF helped: mIoU went from 6")
    harmed = evaluate(dataset, probs=probs, crf=ERODING_CRF)
    assert "did harm" in harmed.verdict
    assert "sun" in harmed.lost_classes
    assert (len(harmed.after.harmed), harmed.after.helped) == (3, ())
    assert "changed no pixel" in evaluate(dataset, probs=create_scenes(shift=(0, 0))[1]).verdict
    assert "may be chance" in evaluate(dataset.subset(range(3)), probs=probs[:3]).verdict


def test_evaluate_parses_crf_as_refine_does(tmp_path):
    dataset, probs = create_scenes(2)
    CRF.preset("psa").save(tmp_path / "crf.json")
    specs = {"preset": "PSA", "file": tmp_path / "crf.json", "auto": "auto", "default": None, "none": "none"}
    values = {name: row.figures for name, row in evaluate(dataset, probs=probs, crf=specs).rows.items()}
    assert values["preset"] == values["file"]
    assert values["auto"] == values["default"] != values["none"] == values["No CRF"]
    assert list(evaluate(dataset, probs=probs, crf="none").rows) == ["No CRF"]


def test_evaluate_passes_letterbox_to_refine():
    dataset, probs = create_scenes(2, shift=(0, 0))
    padded_probs = [np.pad(planes, ((0, 0), (0, 8), (0, 0)), constant_values=1 / 3) for planes in probs]
    assert evaluate(dataset, probs=padded_probs, letterbox="top-left", crf={}).before.figures["mean_iou"] == 1


def test_max_boundary_error_limits_refined_row_only():
    dataset, probs = create_scenes(2)
    assert evaluate(dataset, probs=probs, max_boundary_error=0).after.changed == 0
    assert list(evaluate(dataset, probs=probs, max_boundary_error=4, crf={}).rows) == ["No CRF"]


def test_detections_reach_only_rows_with_object_cues():
    dataset, probs = create_scenes(5)
    evaluation = evaluate(
        dataset,
        probs=probs,
        detections=lambda path, shape: Detections([[0, 0, shape[1], shape[0]]], [2]),
        crf={"With": None, "Without": "psa"},
    )
    assert evaluation.rows["Without"].figures == evaluate(dataset, probs=probs, crf="psa").after.figures


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probs": None}, "exactly one of"),
        ({"probs": [np.ones((3, 24, 32))]}, "1 entries for 8 images"),
        ({"probs": [np.full((5, 24, 32), 0.2)] * 8}, "scene0: The scores have 5 classes, but the data has 3"),
        ({"probs": [np.full((2, 24, 32), 0.5)] * 8}, "one-based"),
        ({"probs": [np.full((3, 24, 32), np.nan)] * 8}, "scene0: .*NaN"),
        ({"probs": {"other": 1}}, "No key of probs"),
        ({"metric": "f2"}, "no metric 'f2'"),
        ({"crf": {"No CRF": "psa"}}, "another name"),
        ({"threads": 0}, "threads= must be"),
        ({"surface_tolerance": -1}, "surface_tolerance= must be"),
    ],
)
def test_evaluate_rejects_invalid_arguments(arguments, message):
    dataset, probs = create_scenes()
    with pytest.raises(InputError, match=message):
        evaluate(dataset, **{"probs": probs} | arguments)


def test_compare_masks_copies_reused_buffer():
    dataset, buffer = create_scenes()[0], np.zeros((24, 32), np.uint8)

    def predict_into_buffer(sample):
        buffer[:] = sample.mask
        return buffer

    assert compare_masks(dataset, {"Reusing": predict_into_buffer}).before.figures["mean_iou"] == 1
