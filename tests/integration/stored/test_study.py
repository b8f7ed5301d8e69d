"""Tuning studies that version 0.2.0 wrote on Python 3.13 (pickle protocol 4) open whole and resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crispseg import CRF, Detections, LabelSet, tune
from crispseg.cli.app import main
from crispseg.data import Dataset

STORED_DIRECTORY = Path(__file__).with_name("study")
STUDY_OPTIONS = {
    "automatic": {},
    "preset": {"crf": "short-range", "add": ["contrast"], "metric": "trimap_iou", "seed": 3},
}


def run_tuning(study_path, trial_count, name_prefix="photo", **options):
    arrays = dict(np.load(STORED_DIRECTORY / "samples.npz"))
    names = [f"{name_prefix}{index}" for index in range(len(arrays["images"]))]
    samples = zip(names, arrays["images"], arrays["masks"], strict=True)
    dataset = Dataset.from_samples(samples, LabelSet(["sea", "land", "sun"]))

    def detect_objects(path, shape):
        return Detections(arrays["boxes"][[names.index(path.stem)]], [2], [0.9])

    logits = list(arrays["logits"])
    return tune(dataset, logits=logits, detections=detect_objects, study=study_path, trials=trial_count, **options)


def read_trials(study_path):
    return {key: study["trials"] for key, study in json.loads(study_path.read_text())["studies"].items()}


@pytest.mark.parametrize("name", STUDY_OPTIONS)
def test_released_study_resumes(tmp_path, name):
    study_path = Path(shutil.copy(STORED_DIRECTORY / f"{name}.study.json", tmp_path))
    ((key, stored_trials),) = read_trials(study_path).items()

    reopened = run_tuning(study_path, len(stored_trials), **STUDY_OPTIONS[name])
    assert read_trials(study_path) == {key: stored_trials}
    assert reopened.candidates["Tuned CRF"] == CRF.load(STORED_DIRECTORY / f"{name}.crf.json")

    extended = run_tuning(study_path, len(stored_trials) + 2, **STUDY_OPTIONS[name])
    assert read_trials(study_path).keys() == {key}
    assert read_trials(study_path)[key][:-2] == stored_trials
    assert extended.trials == len(stored_trials) + 2


def test_released_study_of_other_arguments_is_kept_but_not_resumed(tmp_path):
    study_path = Path(shutil.copy(STORED_DIRECTORY / "automatic.study.json", tmp_path))
    stored_trials = read_trials(study_path)
    assert run_tuning(study_path, 1, seed=1).trials == 1
    assert read_trials(study_path).items() > stored_trials.items()


def test_released_study_keeps_its_split_when_images_form_groups(tmp_path):
    study_path = Path(shutil.copy(STORED_DIRECTORY / "automatic.study.json", tmp_path))
    result = run_tuning(study_path, 1, name_prefix="frame")
    assert (result.trials, result.is_holdout_independent) == (10, False)


def test_tune_command_replaces_unmodified_settings_of_released_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = dict(np.load(STORED_DIRECTORY / "samples.npz"))
    for directory in ("data/images", "data/masks", "logits"):
        Path(directory).mkdir(parents=True)
    boxes = []
    for index, (x0, y0, x1, y1) in enumerate(arrays["boxes"].tolist()):
        for name in ("images", "masks"):
            Image.fromarray(arrays[name][index]).save(f"data/{name}/photo{index}.png")
        np.save(f"logits/photo{index}.npy", arrays["logits"][index])
        boxes.append({"image_id": f"photo{index}", "category_id": 2, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": 0.9})
    Path("boxes.json").write_text(json.dumps(boxes))
    shutil.copy(STORED_DIRECTORY / "automatic.study.json", "crf.study.json")
    command = ["tune", "data", "--logits=logits", "--detections=boxes.json", "--detection-ids", "-o", "crf.json"]

    CRF.load(STORED_DIRECTORY / "automatic.crf.json").replace(iterations=17).save("crf.json")
    assert main([*command, "--trials=10"]) == 1
    assert CRF.load("crf.json").iterations == 17

    shutil.copy(STORED_DIRECTORY / "automatic.crf.json", "crf.json")
    assert main([*command, "--trials=11"]) == 0
    assert list(map(len, read_trials(Path("crf.study.json")).values())) == [11]
