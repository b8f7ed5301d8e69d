import json
import math

import numpy as np
import pytest

from crispseg import InputError, LabelSet, evaluate
from crispseg.evaluation import compare_masks
from crispseg.evaluation.tables import create_case_rows, list_remarks
from tests.evaluation.helpers import create_lesion_cases, create_scenes


def test_missed_lesions_are_in_verdict_and_per_case_metrics():
    dataset, predictions = create_lesion_cases()
    evaluation = evaluate(dataset, labels=predictions, crf={}, metric="mean_dice", spacing=(1, 2, 3))
    figures = evaluation.before.figures
    assert figures["mean_dice"] > 0.99
    assert (figures["case_dice"], figures["surface_dice"]) == (0.2, 0.2)
    assert figures["hd95"] == pytest.approx(0.8 * math.hypot(20, 48, 66))
    assert evaluation.verdict.endswith("Per-case Dice is 20.00: lesion is missed in 4 of 5 cases.")


def test_false_positive_case_scores_zero_and_empty_case_is_skipped():
    dataset, _ = create_scenes(4, labels=LabelSet(["sea", "land", "sun", "moon"]))
    predictions = [sample.mask for sample in dataset]
    predictions[0][0, 0] = 3
    evaluation = evaluate(dataset, labels=predictions, crf={})
    np.testing.assert_array_equal(evaluation.before.case_values["case_dice"][:, 3], [0, np.nan, np.nan, np.nan])
    assert create_case_rows(evaluation)[-1][:2] == ("moon: predicted in cases without it", ["1 of 4"])


def test_lower_hd95_is_better():
    methods = {"Shifted": lambda sample: np.roll(sample.mask, 2, 0), "Exact": lambda sample: sample.mask}
    evaluation = compare_masks(create_scenes()[0], methods, metric="hd95")
    assert evaluation.verdict.startswith("Exact helped: HD95 (px) went from 2.00 to 0.00, -2.00 (")
    assert (len(evaluation.after.helped), evaluation.after.harmed) == (3, ())


def test_surface_metrics_are_opt_in_with_many_classes():
    dataset, _ = create_scenes(2, labels=LabelSet.numbered(9))
    methods = {"No sun": lambda sample: np.minimum(sample.mask, 1)}
    evaluation = compare_masks(dataset, methods)
    assert "class 2 is missed in 2 of 2 cases" in list_remarks(evaluation)[0]
    with pytest.raises(InputError, match="surface_metrics=True"):
        evaluation.difference(metric="hd95")
    for arguments in ({"surface_metrics": True}, {"metric": "surface_dice"}):
        assert "hd95" in compare_masks(dataset, methods, **arguments).before.figures


def test_save_writes_figures_and_null_for_absent_class(tmp_path):
    dataset, probs = create_scenes(labels=LabelSet(["sea", "land", "sun", "moon"]))
    evaluation = evaluate(dataset, labels=[planes.argmax(0) for planes in probs], crf={"A": "psa", "B": None})
    evaluation.save(tmp_path / "out.json")
    stored = json.loads((tmp_path / "out.json").read_text())
    assert [row["name"] for row in stored["rows"]] == ["No CRF", "A", "B"]
    assert stored["groups"] == stored["images"]
    assert stored["rows"][2]["figures"] == evaluation.rows["B"].figures
    assert stored["rows"][2]["iou"][3] is None
    assert stored["rows"][2]["cases"]["present"] == [8, 8, 8, 0]
    assert np.shape(stored["rows"][2]["per_case"]["hd95"]) == (8, 4)
    assert stored["rows"][1]["differences"]["mean_iou"]["low"] == evaluation.difference().low
