"""`ObjectCues` against its energy, and through `refine`, the layer and the command line."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import CRF, Appearance, Detections, InputError, ObjectCues, Smoothness, box_foregrounds, refine
from crispseg.cli.app import main
from crispseg.core.guide_image import GuideImage
from crispseg.crf.terms.base import TermContext
from crispseg.io import read_mask
from crispseg.nn import CRFLayer
from crispseg.tiling import refine_tiled
from tests.backends.reference import ReferenceBackend

MARGINALS = np.array([[0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.5, 0.25, 0.25]])


def run_one_step(term, detections, marginals):
    """Return the messages and the next validities, computed on the reference backend."""
    shape, labels = (1, len(marginals)), np.arange(marginals.shape[1])
    backend = ReferenceBackend(shape, len(labels))
    guide_image = GuideImage(shape, np.zeros((len(marginals), 1), np.uint8), (1, 1), (0, 0), detections=detections)
    factor = term.create_factor(TermContext(guide_image, backend, labels, labels))
    message, state = factor.compute_message(backend.splat_values(factor.splat_target, marginals), None)
    return backend.sum_messages([message]), state


def test_object_cues_match_known_values():
    rewards, validity = run_one_step(
        ObjectCues(3, 3, shared=True), Detections(None, [1], [0.8], [np.ones((1, 4))]), MARGINALS
    )
    assert_allclose(rewards, [[0, 0.36, 0]] * 4)
    assert_allclose(validity, [0.619233], atol=1e-6)


def test_score_bias_shifts_prior_validity():
    detections = Detections(None, [1], [0.2], [np.ones((1, 4))])
    assert_allclose(run_one_step(ObjectCues(3, 0, 0), detections, MARGINALS)[0][:, 1], 3 * 0.2 * (2 * 0.2 - 1))
    rewards, validity = run_one_step(ObjectCues(3, 0, 0, score_bias=(0, np.log(16), 0)), detections, MARGINALS)
    assert_allclose(rewards[:, 1], 3 * 0.2 * (2 * 0.8 - 1))
    assert_allclose(validity, 0.8)


@given(st.integers(0, 999))
def test_messages_and_validities_equal_expected_energy(seed):
    rng = np.random.default_rng(seed)
    marginals, weights = rng.dirichlet(np.ones(3), 4), rng.uniform(0.5, 4, 3)
    masks = (rng.random((3, 4)) < 0.5) | np.eye(3, 4, dtype=bool)
    ids, scores = rng.integers(3, size=3), rng.uniform(0.1, 0.9, 3)
    pixel_costs, validity_costs = np.zeros((4, 3)), np.zeros((3, 2))
    for x, y in product(product(range(3), repeat=4), product(range(2), repeat=3)):
        x, y = np.array(x), np.array(y)
        mismatch_counts = (((x == ids[:, None]) != y[:, None]) & masks).sum(1)
        energy = (weights[ids] * scores / masks.sum(1)) @ mismatch_counts
        label_probabilities, validity_probabilities = marginals[np.arange(4), x], np.where(y, scores, 1 - scores)
        pixel_costs[np.arange(4), x] += (
            energy * label_probabilities.prod() * validity_probabilities.prod() / label_probabilities
        )
        validity_costs[np.arange(3), y] += (
            energy * label_probabilities.prod() * validity_probabilities.prod() / validity_probabilities
        )
    term = ObjectCues(weights, weights, 0, shared=True)
    rewards, validity = run_one_step(term, Detections(None, ids, scores, masks[:, None]), marginals)
    assert_allclose(rewards - rewards[:, :1], pixel_costs[:, :1] - pixel_costs, atol=1e-9)
    odds = scores / (1 - scores) * np.exp(validity_costs[:, 0] - validity_costs[:, 1])
    assert_allclose(validity, odds / (1 + odds))


@pytest.mark.parametrize(("shape", "label_count"), [((23, 17), 2), ((200, 190), 9), ((5, 9, 7), 21)])
def test_refine_matches_reference_loop_for_any_thread_count(shape, label_count):
    rng = np.random.default_rng(0)
    logits, masks = rng.normal(size=(label_count, *shape)), rng.random((5, *shape)) < 0.4
    ids, scores, weights = rng.integers(label_count, size=5), rng.uniform(0.5, 1, 5), rng.uniform(1, 3, label_count)
    marginals, validity = torch.tensor(logits).softmax(0).numpy(), scores
    for _ in range(3):
        total = logits.copy()
        for label, mask, gain in zip(ids, masks, weights[ids] * scores * (2 * validity - 1), strict=True):
            total[label] += gain * mask
        support = np.array([marginals[label][mask].mean() for label, mask in zip(ids, masks, strict=True)])
        validity = 1 / (1 + (1 - scores) / scores * np.exp(-2 * scores * (2 * support - 1)))
        marginals = torch.tensor(total).softmax(0).numpy()
    inputs = {"crf": CRF([ObjectCues(weights, 2)], 3), "detections": Detections(None, ids, scores, masks)}
    serial, parallel = (refine(np.zeros(shape), logits=logits, **inputs, exact=True, threads=n) for n in (1, 3))
    assert_allclose(serial.probs, marginals, atol=1e-4)
    assert_allclose(serial.validity, validity, atol=1e-4)
    assert_array_equal(serial.probs, parallel.probs)


@pytest.fixture
def missed_object(scene):
    """Logits that miss the disc, and a detection box around it."""
    scene.logits = np.zeros((3, 24, 32), np.float32)
    scene.logits[0, :, :10] = scene.logits[1, :, 10:] = 5
    scene.logits[2][scene.truth == 2] = 3.5
    scene.detections = Detections([[14, 5, 29, 20]], [2], [0.99])
    return scene


def test_box_recovers_missed_object(missed_object):
    crf = CRF([Smoothness(1, 0.5), ObjectCues(4)])
    assert 2 not in refine(missed_object.image, logits=missed_object.logits, crf=crf).labels
    result = refine(missed_object.image, logits=missed_object.logits, crf=crf, detections=missed_object.detections)
    assert (result.labels == missed_object.truth).mean() > 0.99
    assert result.validity[0] > 0.99


def test_validity_is_low_for_false_and_nan_for_unused_detections(missed_object):
    detections = Detections([[0, 0, 8, 20], [0, 0, 8, 20], [40, 40, 50, 50]], [2, 2, 2], [0.6, 0.1, 0.9])
    result = refine(missed_object.image, logits=missed_object.logits, detections=detections)
    assert isinstance(result.crf.terms[-1], ObjectCues)
    assert result.validity[0] < 0.5
    assert np.isnan(result.validity[1:]).all()
    assert (result.labels[:, :8] == 0).all()


def test_hard_labels_gain_detected_class(missed_object):
    coarse_labels = np.where(missed_object.truth == 0, 7, 3).astype(np.uint8)
    detections = Detections(missed_object.detections.boxes, [5])
    inputs = {"labels": coarse_labels, "crf": CRF([ObjectCues(3)]), "detections": detections}
    labels = refine(missed_object.image, **inputs).labels
    assert (labels == np.array([7, 3, 5])[missed_object.truth]).mean() > 0.99
    assert_array_equal(
        refine_tiled(
            missed_object.image, **inputs | {"detections": box_foregrounds(missed_object.image, detections)}, tile=11
        ).labels,
        labels,
    )


def test_empty_detections_and_nodata_pixels_are_unchanged(missed_object):
    crf = CRF([ObjectCues(9)])
    result = refine(missed_object.image, logits=missed_object.logits, crf=crf, detections=Detections([], []))
    assert (result.changed, result.validity.shape) == (0, (0,))
    nodata_mask = np.indices((24, 32))[0] >= 12
    result = refine(
        missed_object.image,
        logits=missed_object.logits,
        crf=crf,
        detections=missed_object.detections,
        nodata=nodata_mask,
    )
    assert 2 in result.labels[~nodata_mask]
    assert 2 not in result.labels[nodata_mask]


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        (Detections([[0, 0, 9, 9]], [17]), "class 17"),
        (Detections([[0.1, 0.2, 0.7, 0.9]], [1]), "in pixels"),
        (Detections(None, [1], None, [np.ones((12, 16))]), "Resize"),
        (Detections([[0, 0, 0, 5, 5, 5]], [1]), "4 numbers"),
        ({"boxes": []}, "from_torchvision"),
    ],
)
def test_mismatched_detections_raise(missed_object, detections, message):
    with pytest.raises(InputError, match=message):
        refine(missed_object.image, logits=missed_object.logits, detections=detections)


def test_settings_round_trip_through_file(tmp_path):
    crf = CRF([ObjectCues((1, 2, 3), 0.5, 0.3, shared=True)])
    crf.save(tmp_path / "crf.json")
    assert CRF.load(tmp_path / "crf.json") == crf


def test_layer_passes_gradcheck():
    rng = np.random.default_rng(0)
    layer = CRFLayer(CRF([ObjectCues((1, 2, 3), 2)], 3), 3).double()
    detections = [Detections(None, [1, 2, 1], [0.6, 0.9, 0.7], rng.random((3, 3, 4)) < 0.6), None]
    names, values = zip(*layer.named_parameters(), strict=True)

    def run_layer(logits, *values):
        return torch.func.functional_call(
            layer, dict(zip(names, values, strict=True)), (torch.zeros(2, 1, 3, 4), logits, detections)
        )

    assert torch.autograd.gradcheck(
        run_layer, (torch.tensor(rng.normal(size=(2, 3, 3, 4)), requires_grad=True), *values)
    )


def test_layer_matches_refine_for_each_image(missed_object):
    layer = CRFLayer(CRF([Appearance(5, 10, 1), ObjectCues((1, 1, 4))]), 3)
    images = torch.tensor(np.stack([missed_object.image] * 2)).permute(0, 3, 1, 2)
    logits = torch.tensor(np.stack([missed_object.logits] * 2))
    batch = layer(images, logits, [None, missed_object.detections]).detach()
    assert_array_equal(batch[1], layer(images[:1], logits[:1], [missed_object.detections])[0].detach())
    for row, detections in zip(batch, (None, missed_object.detections), strict=True):
        result = refine(
            missed_object.image, logits=missed_object.logits, crf=layer.to_crf(), detections=detections, exact=True
        )
        assert_allclose(row.exp(), result.probs, atol=1e-4)


@pytest.mark.parametrize("options", ["", "--tile 20", "--crf none", "--add object_cues:weight=8"])
@pytest.mark.parametrize("is_directory", [False, True])
def test_cli_reads_coco_detections(missed_object, tmp_path, monkeypatch, options, is_directory):
    monkeypatch.chdir(tmp_path)
    for name in ("in", "scores"):
        (tmp_path / name).mkdir()
    Image.fromarray(missed_object.image).save("in/a.png")
    missed_object.logits[2] *= 4.4 / 3.5
    np.save("scores/a.npy", missed_object.logits)
    document = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 37, "name": "sports ball"}],
        "annotations": [{"image_id": 1, "category_id": 37, "bbox": [14, 5, 15, 15], "score": 0.99}],
    }
    (tmp_path / "found.json").write_text(json.dumps(document))
    files = (
        "in --logits scores -o out"
        if is_directory
        else "in/a.png --logits scores/a.npy -o out/a.png --save-crf crf.json"
    )
    arguments = f"refine {files} {options} --detections found.json".split()
    assert main(arguments) == 1
    assert main([*arguments, "--classes", "sky,grass,disc", "--alias", "sports ball=disc"]) == 0
    assert (read_mask("out/a.png") == missed_object.truth).mean() > 0.97
    assert is_directory or sum(isinstance(term, ObjectCues) for term in CRF.load("crf.json").terms) == 1
