"""The learned refiner in `refine`."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from crispseg import CRF, InputError, Refiner, Smoothness, choose_crf, refine
from crispseg.backends.cpu.buffer_pool import limit_idle_bytes
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core import scores
from crispseg.nn import CRFLayer
from crispseg.refinement import upsample_scores
from crispseg.refiner.weights import get_weights_path, read_record
from crispseg.tiling import refine_tiled
from tests.refiner.helpers import compute_iou, create_coarse_logits, create_disc, create_regions


def count_errors(result, truth):
    return np.count_nonzero(result.labels != truth) / np.count_nonzero(result.before != truth)


@pytest.mark.parametrize("scale", [1, 6])
def test_default_corrects_shifted_mask_at_any_size(scale):
    image, truth = create_disc(scale)
    result = refine(image, labels=np.roll(truth, 4 * scale, axis=1))
    assert compute_iou(result.labels == 1, truth == 1) > 0.97
    assert (result.crf.terms[0].stride > 1) == (scale > 1)


@pytest.mark.parametrize("scale", [1, 6])
def test_default_keeps_exact_mask(scale):
    image, truth = create_disc(scale)
    result = refine(image, labels=truth)
    assert (result.changed, result.crf.terms[0].boundary_error) == (0, 0)


@pytest.mark.parametrize("shape", [(160, 240), (1500, 2000)])
def test_default_keeps_exact_thin_lines(shape):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    profile = 0.5 ** ((rows - 0.15 * columns - 6 * np.sin(columns / 17)) % 45 - 20) ** 2
    image = (140 - 60 * profile + np.random.default_rng(0).normal(0, 15, shape)).clip(0, 255).astype(np.uint8)
    assert compute_iou(refine(image, labels=profile > 0.5).labels, profile > 0.5) > 0.97


def test_default_corrects_upsampled_mask_in_noisy_image():
    image, truth = create_regions((192, 256), label_count=2)
    noisy = (image + np.random.default_rng(0).normal(0, 40, image.shape)).clip(0, 255).astype(np.uint8)
    mask = upsample_scores(create_coarse_logits(truth, 8, label_count=2, noise=2), truth.shape).argmax(0)
    assert count_errors(refine(noisy, labels=mask), truth) < 0.5


def test_default_keeps_outline_drawn_across_texture():
    """The outline ignores strong stripes, as an annotation of an ultrasound image does."""
    random = np.random.default_rng(0)
    stripes = ndimage.gaussian_filter(random.normal(size=(200, 300)), (1.5, 12))
    rows, columns = np.ogrid[:200, :300]
    mask = np.hypot((rows - 100) / 35, (columns - 140) / 60) < 1
    image = (90 + 35 * stripes / stripes.std() - 15 * ndimage.gaussian_filter(1.0 * mask, 6)).clip(0, 255)
    assert compute_iou(refine(image.astype(np.uint8), labels=mask).labels, mask) > 0.99


def test_default_smooths_mask_enlarged_by_repetition():
    image, truth = create_disc()
    assert count_errors(refine(image, labels=truth[2::5, 2::5].repeat(5, 0).repeat(5, 1)), truth) < 0.3


def test_default_adds_no_components():
    image, truth = create_regions()
    noisy = (image + np.random.default_rng(0).normal(0, 25, image.shape)).clip(0, 255).astype(np.uint8)
    labels = refine(noisy, logits=create_coarse_logits(truth, 8)).labels
    actual, expected = (
        sum(ndimage.label(mask == label, np.ones((3, 3)))[1] for label in range(4)) for mask in (labels, truth)
    )
    assert actual <= 1.5 * expected


def test_default_ignores_channel_order_and_repetition():
    image, truth = create_regions()
    logits = create_coarse_logits(truth, 8)
    expected = refine(image, logits=logits).labels
    for other in (image[..., ::-1], np.tile(image, 3)):
        assert np.mean(refine(other, logits=logits).labels == expected) > 0.999


def test_default_ignores_values_under_nodata():
    image, truth = create_regions()
    logits, nodata = upsample_scores(create_coarse_logits(truth, 8), truth.shape), np.indices(truth.shape).sum(0) < 70
    first = refine(image, logits=logits, nodata=nodata)
    second = refine(image * ~nodata[..., None], logits=np.where(nodata, -logits, logits), nodata=nodata, crf=first.crf)
    assert_array_equal(first.labels[~nodata], second.labels[~nodata])
    assert_array_equal(first.labels[nodata], first.before[nodata])
    assert count_errors(first, np.where(nodata, first.before, truth)) < 0.5


def test_default_fills_tied_block_from_its_surroundings():
    image, truth = create_disc()
    probs = ndimage.gaussian_filter(np.stack([1.0 - truth, truth]), (0, 3, 3))
    probs[:, 10:40, 20:60] = 0
    assert not refine(image, probs=probs).labels[10:40, 20:60].any()


def test_probs_are_normalized_and_agree_with_labels():
    image, truth = create_regions()
    logits = create_coarse_logits(truth, 8)
    for planes in (logits, logits[:2], np.concatenate([logits - 20, logits])):
        result = refine(image, logits=planes)
        assert_allclose(result.probs.sum(0), 1, atol=1e-5)
        assert_array_equal(result.probs.argmax(0), result.labels)


def test_saved_settings_pin_the_result(tmp_path):
    image, truth = create_regions()
    mask = np.roll(truth, 3, axis=0)
    result = refine(image, labels=mask)
    result.crf.save(tmp_path / "crf.json")
    assert CRF.load(tmp_path / "crf.json") == choose_crf(image, labels=mask)
    assert_array_equal(refine(image, labels=mask, crf=tmp_path / "crf.json").labels, result.labels)


@pytest.mark.parametrize("other_terms", [(), (Smoothness(1, 1),)])
def test_refiner_without_settings_adapts_to_logit_scale(other_terms):
    image, truth = create_regions()
    result = refine(image, logits=50 * create_coarse_logits(truth, 8), crf=CRF((Refiner(), *other_terms)))
    assert count_errors(result, truth) < 0.5
    assert result.crf.terms[0].margin > 100


def test_refiner_fills_unknown_pixels():
    image, truth = create_disc()
    mask = truth.copy()
    mask[90:93, 130:133] = 255
    assert_array_equal(refine(image, labels=mask, unknown=255, crf=CRF((Refiner(0),))).labels, truth)


@pytest.mark.parametrize("distance", [0, 3, 12])
def test_max_boundary_error_bounds_the_correction(distance):
    image, truth = create_disc()
    mask = np.roll(truth, 8, axis=1)
    labels = refine(image, labels=mask, max_boundary_error=distance).labels
    depth = ndimage.distance_transform_edt(mask) + ndimage.distance_transform_edt(1 - mask)
    assert depth[labels != mask].max(initial=0) <= distance
    assert (compute_iou(labels == 1, truth == 1) > 0.97) == (distance > 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_boundary_error": -1}, "non-negative number"),
        ({"max_boundary_error": 3, "crf": "psa"}, "no Refiner term"),
        ({"max_boundary_error": 3, "channel_axis": None}, "need a 2-D image"),
        ({"crf": CRF((Refiner(), Refiner(2)))}, "one Refiner term"),
        ({"crf": CRF((Refiner(weights="missing.npz"),))}, "missing.npz"),
        ({"crf": CRF((Refiner(sha256="0"),))}, "settings expect 0"),
    ],
)
def test_refine_refuses_invalid_refiner_settings(arguments, message):
    image, truth = create_regions((32, 32))
    with pytest.raises(InputError, match=message):
        refine(image, labels=truth[..., None].repeat(3, 2) if "channel_axis" in arguments else truth, **arguments)


def test_crf_layer_refuses_refiner():
    with pytest.raises(InputError, match="no gradient"):
        CRFLayer(CRF((Refiner(),)), num_labels=2)(torch.zeros(1, 3, 8, 8), torch.zeros(1, 2, 8, 8))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("label_count", [2, 4])
def test_device_path_matches_cpu(monkeypatch, device, label_count):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    image, truth = create_regions((64, 96), label_count)
    logits, nodata = create_coarse_logits(truth, 8, label_count), np.indices(truth.shape)[0] < 5
    expected = refine(image, logits=logits, nodata=nodata)
    monkeypatch.setattr(scores, "is_accelerator_tensor", torch.is_tensor)
    actual = refine(image, logits=torch.tensor(logits, device=device), nodata=nodata)
    assert actual.labels.device.type == actual.probs.device.type == device
    assert np.mean(actual.labels.cpu().numpy() == expected.labels) > 0.999
    assert np.abs(actual.probs.cpu().numpy() - expected.probs).mean() < 1e-3


@pytest.mark.parametrize("kind", ["logits", "labels", "coarse labels", "upsampled labels"])
def test_tiles_match_whole_image(kind):
    image, truth = create_regions((96, 704))
    logits = create_coarse_logits(truth, 8)
    arrays = {"logits": logits, "labels": np.roll(truth, 3, axis=1), "coarse labels": logits.argmax(0)}
    arrays["upsampled labels"] = upsample_scores(logits, truth.shape).argmax(0)
    arguments = {kind.split()[-1]: arrays[kind]}
    whole, tiled = refine(image, **arguments), refine_tiled(image, **arguments, tile=150)
    assert tiled.tiles > 1
    assert tiled.crf == whole.crf
    assert count_errors(whole, truth) < 0.6
    assert np.mean(tiled.labels != whole.labels) < 1e-4


@pytest.mark.parametrize("label_count", [2, 5])
def test_estimate_memory_bounds_peak_when_every_pixel_is_active(label_count):
    image, _ = create_regions((512, 512))
    logits, term = np.random.default_rng(0).normal(size=(label_count, 64, 64)), Refiner(2, margin=6)
    refine(image[:64, :64], logits=logits, crf=CRF((term,)))
    with limit_idle_bytes(0):
        tracemalloc.start()
        refine(image, logits=logits, crf=CRF((term,)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 512**2 * term.estimate_memory(MemorySizes((1, 1), 3, label_count))


def test_shipped_weights_are_small_and_recorded():
    assert get_weights_path("v1").stat().st_size < 1 << 20
    assert set(read_record("v1")) == {"data", "recipe", "mean_iou"}


@pytest.mark.parametrize("valid_side", [1, 2, 3, 5])
def test_default_accepts_image_that_is_nearly_all_nodata(valid_side):
    image, truth = create_disc()
    nodata = np.ones(truth.shape, bool)
    nodata[100 : 100 + valid_side, 140 : 140 + valid_side] = False
    assert_array_equal(refine(image, labels=truth, nodata=nodata).labels, truth)
