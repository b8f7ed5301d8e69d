"""Models and checkpoints of crispseg 0.2.0 load, predict and resume. `create_models.py` wrote the archive."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from crispseg import Detector, Segmenter, train, train_detector
from crispseg.training import Listener, TrainConfig


class StepRecorder(Listener):
    def __init__(self):
        self.steps = []

    def advance(self, stage, done, total):
        if stage == "Training":
            self.steps.append(done)


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("models-0.2.0.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def _change_directory(stored_directory, monkeypatch):
    monkeypatch.chdir(stored_directory)


@pytest.fixture
def expected():
    with np.load("expected.npz") as arrays:
        return dict(arrays)


@pytest.fixture
def runs():
    return json.loads(Path("runs.json").read_text())


def load_segmenter(directory):
    return Segmenter.load(directory, device="cpu", precision="fp32")


def test_plain_model_predicts_stored_logits(expected):
    segmenter = load_segmenter("plain")
    assert_allclose(segmenter.logits(expected["image"])[:, ::4, ::4], expected["plain_logits"], atol=1e-4)
    assert np.mean(segmenter.predict(expected["image"]) == expected["plain_labels"]) > 0.999


def test_model_with_value_range_predicts_stored_logits(expected):
    logits = load_segmenter("16-bit").logits(expected["wide_image"])
    assert_allclose(logits[:, ::4, ::4], expected["wide_logits"], atol=1e-4)


def test_joint_model_predicts_stored_probabilities(expected):
    segmenter = load_segmenter("joint")
    assert segmenter.network.has_guide
    detections = segmenter.detector.detect(expected["image"], segmenter.labels)
    assert_allclose(detections.boxes, expected["boxes"], atol=1e-2)
    assert_allclose(detections.scores, expected["scores"], atol=1e-4)
    probs = segmenter.refine(expected["image"], exact=True).probs
    assert_allclose(probs[:, ::4, ::4], expected["joint_probs"], atol=1e-3)
    assert np.mean(segmenter.predict(expected["image"]) == expected["joint_labels"]) > 0.999


@pytest.mark.parametrize("name", ["plain", "detector", "joint"])
def test_model_keeps_its_digest_and_index(name, runs, tmp_path):
    """Checkpoints and batch journals store the digest."""
    model = (Detector if name == "detector" else Segmenter).load(name, device="cpu")
    assert model.digest == runs["digests"][name]
    model.save(tmp_path)
    stored_index, saved_index = (
        json.loads(Path(directory, "segmenter.json").read_bytes()) for directory in (f"{name}/best", tmp_path)
    )
    assert saved_index == stored_index


@pytest.mark.parametrize("name", ["plain", "detector", "joint"])
def test_unfinished_run_resumes_to_stored_model(name, runs, expected):
    settings, recorder = runs["settings"][name], StepRecorder()
    train_model = train_detector if name == "detector" else train
    model = train_model(TrainConfig(**settings, out=f"unfinished-{name}"), listener=recorder)
    assert recorder.steps == [settings["steps"] - 1, settings["steps"]]
    model, image = model.replace(precision="fp32"), expected["image"]
    if name == "detector":
        assert_allclose(model.detect(image, model.classes).scores[:3], expected["scores"][:3], atol=1e-3)
    elif name == "plain":
        assert_allclose(model.logits(image)[:, ::4, ::4], expected["plain_logits"], atol=1e-3)
    else:
        assert_allclose(model.refine(image, exact=True).probs[:, ::4, ::4], expected["joint_probs"], atol=1e-3)


def test_finished_run_is_not_trained_again(runs):
    recorder = StepRecorder()
    model = train(TrainConfig(**runs["settings"]["plain"], out="plain"), listener=recorder)
    assert (recorder.steps, model.digest) == ([], runs["digests"]["plain"])
