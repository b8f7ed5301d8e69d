"""Training and fine-tuning the refiner."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import CRF, InputError, refine
from crispseg.cli.app import main
from crispseg.refiner.tensor_ops import TensorOps
from crispseg.refiner.training import loop, losses
from crispseg.refiner.training.degradation import generate_samples
from crispseg.refiner.training.random_fields import RandomFields
from crispseg.refiner.training.sources import create_photo_bank
from crispseg.refiner.weights import load_weights, read_record
from tests.refiner.helpers import create_regions

CPU = torch.device("cpu")
RECIPE = loop.Recipe(step_count=4, batch_size=2, crop_size=64, checkpoint_interval=2)


@pytest.fixture(scope="module")
def photos():
    images = [create_regions((48, 64))[0], create_regions((40, 32), seed=1)[0][..., 0]]
    return create_photo_bank([("photo", image, None) for image in images], None, CPU)[0]


def test_generate_samples_is_seeded_and_finite(photos):
    first, second, other = (generate_samples(RandomFields(8, 64, CPU, seed), photos, 0.2) for seed in (0, 0, 1))
    assert all(torch.equal(a, b) and a.isfinite().all() for a, b in zip(first, second, strict=True))
    assert not torch.equal(first.images, other.images)


def test_cpu_training_ops_match_tensor_ops(photos):
    samples = generate_samples(RandomFields(2, 64, CPU, 0), photos, 0.2)
    weights = {name: torch.tensor(layer) for name, layer in load_weights("v1").items()}
    noise = torch.full((2, losses.NOISE_COUNT), 0.4)
    actual, expected = (
        losses.compute_refiner_loss(ops(CPU), weights, samples, noise) for ops in (loop._CpuTrainingOps, TensorOps)
    )
    assert_allclose(actual, expected, rtol=1e-3)


def test_train_refiner_resumes_to_the_same_weights(photos, tmp_path):
    def interrupt(step, step_count):
        if step == 3:
            raise KeyboardInterrupt

    whole_path, resumed_path, steps = tmp_path / "whole.npz", tmp_path / "resumed.npz", []
    loop.train_refiner(photos, whole_path, RECIPE, {}, CPU)
    with pytest.raises(KeyboardInterrupt):
        loop.train_refiner(photos, resumed_path, RECIPE, {}, CPU, interrupt)
    with pytest.raises(InputError, match="other data or settings"):
        loop.train_refiner(photos, resumed_path, replace(RECIPE, seed=1), {}, CPU)
    loop.train_refiner(photos, resumed_path, RECIPE, {}, CPU, lambda step, step_count: steps.append(step))
    assert steps == [3, 4]
    whole, resumed = load_weights(str(whole_path)), load_weights(str(resumed_path))
    assert whole["fine.output"].any()
    for name, layer in whole.items():
        assert_array_equal(resumed[name], layer)
    assert sorted(tmp_path.iterdir()) == [resumed_path, whole_path]


def test_train_refiner_command_writes_usable_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "FINE_TUNING_RECIPE", replace(loop.FINE_TUNING_RECIPE, batch_size=2, crop_size=64))
    image, truth = create_regions((64, 80))
    for directory, array in (("images", image), ("masks", truth)):
        (tmp_path / "data" / directory).mkdir(parents=True)
        Image.fromarray(array).save(tmp_path / "data" / directory / "a.png")
    output_path = tmp_path / "tuned.npz"
    assert (
        main(["train-refiner", str(tmp_path / "data"), "--steps", "2", "--out", str(output_path), "--device", "cpu"])
        == 0
    )
    assert read_record(str(output_path))["recipe"]["initial_weights"] == "v1"
    assert not np.array_equal(load_weights(str(output_path))["fine.stem"], load_weights("v1")["fine.stem"])
    result = refine(image, labels=np.roll(truth, 2, axis=1), crf=CRF.load(tmp_path / "tuned.json"))
    assert np.mean(result.labels != truth) < 0.5 * np.mean(result.before != truth)
