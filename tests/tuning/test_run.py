import json

import numpy as np
import pytest

from crispseg import CRF, Detections, InputError, ObjectCues, Refiner, Smoothness, choose_crf, evaluate, tune
from crispseg.data import Dataset
from crispseg.tuning import start
from tests.evaluation.helpers import create_scenes
from tests.tuning.helpers import WEAK_CRF


def test_tune_improves_weak_settings_and_reports_on_other_images(tmp_path):
    dataset, probs = create_scenes(10)
    result = tune(dataset, probs=probs, crf=WEAK_CRF, trials=25)
    assert result.best == "Tuned CRF"
    assert result.evaluation.difference(to="Starting CRF").outcome == "better"
    assert sorted([*result.tuned_on, *result.evaluation.names]) == dataset.names
    result.crf.save(tmp_path / "crf.json")
    holdout_probs = {name: probs[dataset.names.index(name)] for name in result.evaluation.names}
    reevaluated = evaluate(dataset, probs=holdout_probs, crf=tmp_path / "crf.json")
    assert reevaluated.after.figures == result.evaluation.after.figures


def test_holdout_truth_affects_neither_search_nor_selection():
    dataset, probs = create_scenes()
    first = tune(dataset, probs=probs, crf=WEAK_CRF, trials=8)
    samples = [
        (name, image, planes.argmax(0) if name in first.evaluation.names else mask)
        for (name, image, mask), planes in zip(dataset, probs, strict=True)
    ]
    second = tune(Dataset.from_samples(samples, dataset.labels), probs=probs, crf=WEAK_CRF, trials=8)
    assert (second.best, second.candidates) == ("Tuned CRF", first.candidates)
    assert second.evaluation.difference().value < 0


def test_tune_holds_out_whole_groups():
    dataset, probs = create_scenes(12, format_name=lambda index: f"patient{index % 4}_{index}")
    result = tune(dataset, probs=probs, crf=WEAK_CRF, trials=1)
    tuning_patients, holdout_patients = (
        {name[:8] for name in names} for names in (result.tuned_on, result.evaluation.names)
    )
    assert (len(tuning_patients), len(holdout_patients), tuning_patients & holdout_patients) == (2, 2, set())


def test_single_video_is_split_in_time_and_flagged():
    dataset, probs = create_scenes(format_name="frame{}".format)
    result = tune(dataset, probs=probs, crf=WEAK_CRF, trials=1)
    assert list(result.evaluation.names) == dataset.names[4:]
    assert "related to the tuning images" in result.verdict


def test_no_crf_is_best_on_perfect_scores():
    dataset, probs = create_scenes(shift=(0, 0))
    result = tune(dataset, probs=probs)
    assert result.verdict.startswith("No CRF is best")
    assert (result.crf, result.trials) == (CRF(()), 1)


def test_gain_from_biases_is_attributed_to_them():
    dataset, probs = create_scenes(shift=(0, 0))
    result = tune(dataset, logits=[np.log(planes) - [[[0]], [[0]], [[2]]] for planes in probs], trials=5)
    assert result.best == "Biases only"
    assert result.verdict.startswith("No CRF is needed")
    assert not result.crf.terms
    assert result.evaluation.after.figures["mean_iou"] == 1


@pytest.mark.parametrize("metric", ["case_dice", "hd95"])
def test_tune_optimizes_per_case_metric(metric):
    dataset, probs = create_scenes(10)
    result = tune(dataset, probs=probs, crf=WEAK_CRF, trials=20, metric=metric)
    assert result.evaluation.difference().outcome == "better"


def test_study_resumes_beside_study_of_other_data(tmp_path):
    dataset, probs = create_scenes(shift=(3, 5))
    study_path, trial_numbers = tmp_path / "study.json", []

    def run_tuning(trial_count, probs=probs, interrupt_at=None):
        def record_progress(stage, completed_count, total_count):
            if stage == "Searching":
                trial_numbers.append(completed_count)
                if completed_count == interrupt_at:
                    raise KeyboardInterrupt

        return tune(dataset, probs=probs, crf=WEAK_CRF, trials=trial_count, study=study_path, progress=record_progress)

    with pytest.raises(KeyboardInterrupt):
        run_tuning(6, interrupt_at=4)
    assert "a new search was added" in run_tuning(2, create_scenes(shift=(4, 4))[1]).evaluation.notes[0]
    assert run_tuning(6).trials == 6
    assert trial_numbers == [1, 2, 3, 4, 1, 2, 5, 6]
    assert len(json.loads(study_path.read_text())["studies"]) == 2


def test_other_file_is_not_overwritten_as_study(tmp_path):
    dataset, probs = create_scenes()
    (tmp_path / "notes.json").write_text("[1]")
    with pytest.raises(InputError, match="not a study"):
        tune(dataset, probs=probs, study=tmp_path / "notes.json")
    assert (tmp_path / "notes.json").read_text() == "[1]"


def test_time_budget_ends_search():
    dataset, probs = create_scenes(shift=(3, 5))
    assert tune(dataset, probs=probs, crf=WEAK_CRF, seconds=1e-9).trials == 1


def test_optional_term_is_kept_if_it_helps():
    dataset, probs = create_scenes(10)
    result = tune(dataset, probs=probs, crf=CRF([Smoothness(1, 0.3)]), add=["Appearance", "superpixels"], trials=40)
    assert result.best == "Tuned CRF"
    assert len(result.crf.terms) > len(result.candidates["Starting CRF"].terms) == 1


def create_large_scenes():
    """Return scenes that are large enough for the default to use `Refiner`, with probabilities at a third the size."""
    dataset, probs = create_scenes(4)
    samples = [(name, *(pixels.repeat(3, 0).repeat(3, 1) for pixels in (image, mask))) for name, image, mask in dataset]
    return Dataset.from_samples(samples, dataset.labels), [
        0.9 * planes + 0.1 * np.roll(planes, 1, 2) for planes in probs
    ]


def test_automatic_start_is_better_of_refiner_and_rule_based_crf():
    dataset, probs = create_large_scenes()
    result = tune(dataset, probs=probs, trials=1, groups="none")
    tuning_probs = {name: probs[dataset.names.index(name)] for name in result.tuned_on}
    settings = {"Start": result.candidates["Starting CRF"], "Default": None}
    assert isinstance(choose_crf(dataset[0].image, probs=probs[0]).terms[0], Refiner)
    assert evaluate(dataset, probs=tuning_probs, crf=settings).difference(to="Default").value >= 0


def test_refiner_start_searches_weight_and_rule_based_terms(monkeypatch, tmp_path):
    dataset, probs = create_large_scenes()
    monkeypatch.setattr(start, "select_typical_crf", lambda _: CRF([Smoothness(12, 30)]))
    arguments = {"probs": probs, "groups": "none", "study": tmp_path / "study.json"}
    result = tune(dataset, **arguments, trials=8)
    assert result.candidates["Starting CRF"].terms == (Refiner(),)
    assert len({crf.terms[0].weight for crf in result.explored if crf.terms}) > 1
    assert any(isinstance(crf.terms[-1], Smoothness) for crf in result.explored if crf.terms)
    assert tune(dataset, **arguments, trials=1).explored == result.explored


def test_detections_add_object_cues():
    dataset, probs = create_scenes()
    result = tune(
        dataset, probs=probs, crf=WEAK_CRF, trials=3, detections=lambda *_: Detections([[13, 4, 29, 20]], [2])
    )
    assert isinstance(result.candidates["Tuned CRF"].terms[-1], ObjectCues)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seconds": 0}, "seconds= must be above 0"),
        ({"holdout": 1.5}, "fraction between 0 and 1"),
        ({"holdout": ["nobody"]}, "0 of the 8"),
        ({"add": ["magic"]}, "no term 'magic'"),
    ],
)
def test_tune_rejects_invalid_arguments(arguments, message):
    dataset, probs = create_scenes()
    with pytest.raises(InputError, match=message):
        tune(dataset, probs=probs, **arguments)
