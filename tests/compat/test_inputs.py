"""Inputs that pydensecrf rejects or mishandles, and checks that do not need pydensecrf."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import CRF, InputError, refine
from crispseg.compat.pydensecrf import densecrf as dcrf
from crispseg.compat.pydensecrf import eigen, utils
from crispseg.crf.terms import pairwise


def run_dropin(scene, unary=None, image=None, compat=10, **options):
    crf = dcrf.DenseCRF2D(w=32, h=24, nlabels=3, **options)
    crf.setUnaryEnergy(utils.unary_from_softmax(scene.probs) if unary is None else unary)
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseBilateral(80, 13, scene.image if image is None else image, compat)
    return crf.inference(5)


@pytest.mark.parametrize(
    ("normalization", "expected", "divergence"),
    [
        (dcrf.NO_NORMALIZATION, [0.973845, 0.753926, 0.501437, 0.103366], -8.22955),
        (dcrf.NORMALIZE_BEFORE, [0.951366, 0.671549, 0.432616, 0.110836], -4.78118),
        (dcrf.NORMALIZE_AFTER, [0.952182, 0.684852, 0.454171, 0.111475], -4.79065),
        (dcrf.NORMALIZE_SYMMETRIC, [0.951810, 0.679514, 0.444877, 0.111112], -4.76772),
    ],
)
def test_inference_matches_known_values(normalization, expected, divergence):
    crf = dcrf.DenseCRF(4, 2)
    crf.setUnaryEnergy(-np.log([[0.9, 0.6, 0.4, 0.2], [0.1, 0.4, 0.6, 0.8]]))
    crf.addPairwiseEnergy([[0, 1, 0.5, 2], [0, 0, 1, 1.5]], 2, normalization=normalization)
    marginals = crf.inference(1)
    assert_allclose(marginals[0], expected, atol=1e-6)
    assert crf.klDivergence(marginals) == pytest.approx(divergence, abs=1e-5)


def test_inference_matches_exact_refine(scene):
    native = refine(scene.image, probs=scene.probs, crf=CRF.preset("pydensecrf"), exact=True)
    assert_allclose(run_dropin(scene).reshape(3, 24, 32), native.probs, atol=1e-5)


def test_inference_accepts_any_dtype_and_layout(scene):
    expected, unary = run_dropin(scene), utils.unary_from_softmax(scene.probs)
    unary.flags.writeable = scene.image.flags.writeable = False
    for form in (unary, unary.astype(float), np.asfortranarray(unary), unary.tolist(), unary.reshape(3, 24, 32)):
        assert_array_equal(run_dropin(scene, unary=form), expected)
    opaque = np.dstack([scene.image, np.full((24, 32), 255, np.uint8)])
    for form in (scene.image.astype(float), np.asfortranarray(scene.image), scene.image.tolist(), opaque):
        assert_array_equal(run_dropin(scene, image=form), expected)
    assert_allclose(run_dropin(scene, image=scene.image / 255), expected, atol=1e-4)
    for compat in (np.float32(10), np.array(10), [-10, -10, -10], 10 - 10 * np.eye(3, dtype=int)):
        assert_allclose(run_dropin(scene, compat=compat), expected, atol=1e-5)


def test_bilateral_accepts_grayscale(scene):
    gray, (y, x) = scene.image[..., 0], np.mgrid[:24, :32]
    crf = dcrf.DenseCRF2D(32, 24, 3)
    crf.setUnaryEnergy(utils.unary_from_softmax(scene.probs))
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseEnergy([x / 80, y / 80, gray / 13], 10)
    assert_allclose(run_dropin(scene, image=gray), crf.inference(5), atol=1e-5)


def test_inputs_and_results_share_no_memory_with_crf(scene):
    expected, unary, image = run_dropin(scene), utils.unary_from_softmax(scene.probs), scene.image.copy()
    crf = dcrf.DenseCRF2D(32, 24, 3)
    crf.setUnaryEnergy(unary)
    crf.addPairwiseGaussian(3, 3)
    crf.addPairwiseBilateral(80, 13, image, 10)
    unary[:], image[:] = 0, 0
    first, started = crf.inference(5), crf.startInference()[0]
    crf.inference(1)[:] = 0
    crf.stepInference(*crf.startInference())
    assert_array_equal(first, expected)
    assert_allclose(started, scene.probs.reshape(3, -1), atol=1e-6)


def test_step_inference_uses_latest_unary():
    crf = dcrf.DenseCRF(1, 2)
    marginals, *scratch = crf.startInference()
    assert_allclose(marginals, 0.5, atol=1e-6)
    crf.setUnaryEnergy(-np.log([[0.9], [0.1]]))
    crf.stepInference(marginals, *scratch)
    assert_allclose(marginals[:, 0], [0.9, 0.1], atol=1e-6)


def test_infinite_costs_exclude_labels(scene):
    unary = utils.unary_from_softmax(scene.probs)
    unary[0, :128] = unary[:, 500] = np.inf
    marginals = run_dropin(scene, unary=unary)
    assert_allclose(marginals.sum(0), 1, atol=1e-5)
    assert marginals[0, :128].max() < 1e-20
    assert marginals[:, 500].argmax() == scene.truth.flat[500]
    crf = dcrf.DenseCRF(1, 2)
    crf.setUnaryEnergy([[np.inf], [2]])
    assert crf.klDivergence(crf.inference(0)) == pytest.approx(2)


def test_distant_points_share_no_vertex():
    """pydensecrf's 16-bit keys wrap at this distance, so there the points share their vertices."""
    crf = dcrf.DenseCRF(4, 2)
    crf.setUnaryEnergy(-np.log([[0.6, 0.01, 0.01, 0.01], [0.4, 0.99, 0.99, 0.99]]))
    crf.addPairwiseEnergy(np.arange(4) * 65536 / np.sqrt(4 / 3), 1)
    assert_allclose(crf.inference(1)[:, 0], [0.646906, 0.353094], atol=1e-5)


def test_unary_from_labels_accepts_unsigned_and_single_label():
    expected = utils.unary_from_labels([0, 1, 2], 2, 0.7)
    for dtype in (np.uint8, np.uint64, np.float32):
        assert_array_equal(utils.unary_from_labels(np.array([0, 1, 2], dtype), 2, 0.7), expected)
    assert_array_equal(utils.unary_from_labels([False, True], 2, 0.7, zero_unsure=False), expected[:, 1:])
    assert_allclose(utils.unary_from_labels([0, 0], 1, 0.7, zero_unsure=False), [[-np.log(0.7)] * 2])


@pytest.mark.parametrize("convert", [np.log, lambda probs: np.log(probs) + 9, lambda probs: np.uint8(255 * probs)])
def test_unary_from_softmax_rejects_scores_that_clipping_destroys(scene, convert):
    with pytest.raises(InputError, match="sm= must hold probabilities"):
        utils.unary_from_softmax(convert(scene.probs))


@pytest.mark.parametrize("convert", [lambda probs: 2 * probs - 0.35, lambda probs: 3 * probs])
def test_unary_from_softmax_accepts_overshoot_and_sums(scene, convert):
    assert_array_equal(utils.unary_from_softmax(convert(scene.probs)).argmin(0), scene.probs.argmax(0).ravel())


IMAGE, ZEROS = np.zeros((4, 6, 3), np.uint8), np.zeros((2, 24))
ONE_NAN = np.where(np.arange(48).reshape(2, 24) == 29, np.nan, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda crf: dcrf.DenseCRF2D(0, 4, 2), "w must be an integer of at least 1"),
        (lambda crf: dcrf.DenseCRF(5, -1), "nlabels must"),
        (lambda crf: dcrf.DenseCRF((4, 6), 2), "nvar must"),
        (lambda crf: dcrf.DenseCRF2D(30000, 30000, 2), "900,000,000 pixels.*tiles"),
        (lambda crf: crf.setUnaryEnergy(ZEROS.T), r"\(2, 24\), but it has \(24, 2\).*moveaxis"),
        (lambda crf: crf.setUnaryEnergy(ZEROS.reshape(2, 6, 4)), "width first"),
        (lambda crf: crf.setUnaryEnergy(ZEROS[:1]), r"\(2, 24\)"),
        (lambda crf: crf.setUnaryEnergy(3), r"\(2, 24\)"),
        (lambda crf: crf.setUnaryEnergy(ONE_NAN), r"1 NaN or -inf value, the first at \(1, 5\)"),
        (lambda crf: crf.setUnaryEnergy(ZEROS - np.inf), "48 NaN or -inf"),
        (lambda crf: crf.setUnaryEnergy(ZEROS, ZEROS), "logistic"),
        (lambda crf: crf.setUnary(ZEROS), "setUnaryEnergy"),
        (lambda crf: crf.setUnary(dcrf.Unary()), "ConstUnary"),
        (lambda crf: crf.setUnary(dcrf.ConstUnary(ZEROS[:, :5])), r"\(2, 24\)"),
        (lambda crf: crf.addPairwiseGaussian(0, 3), "sxy must be one positive"),
        (lambda crf: crf.addPairwiseGaussian((1, np.nan), 3), "sxy must be one positive"),
        (lambda crf: crf.addPairwiseGaussian((1, 2, 3), 3), "or 2 of them"),
        (lambda crf: crf.addPairwiseGaussian(1e-9, 3), "sxy is too small"),
        (lambda crf: crf.addPairwiseGaussian(1, np.ones(3)), r"compat.*\(3,\)"),
        (lambda crf: crf.addPairwiseGaussian(1, np.ones((2, 3))), r"compat.*\(2, 3\)"),
        (lambda crf: crf.addPairwiseGaussian(1, np.nan), "compat must be finite"),
        (lambda crf: crf.addPairwiseGaussian(1, 3, normalization=4), "NORMALIZE_SYMMETRIC"),
        (lambda crf: crf.addPairwiseGaussian(1, 3, dcrf.NORMALIZE_SYMMETRIC), "kernel must be"),
        (lambda crf: crf.addPairwiseBilateral(1, 0, IMAGE, 3), "srgb must"),
        (lambda crf: crf.addPairwiseBilateral(1, 1e-9, IMAGE, 3), "srgb is too small"),
        (lambda crf: crf.addPairwiseBilateral(1, 1, IMAGE.swapaxes(0, 1), 3), "width first"),
        (lambda crf: crf.addPairwiseBilateral(1, 1, IMAGE.transpose(2, 0, 1), 3), "channels last"),
        (lambda crf: crf.addPairwiseBilateral(1, 1, IMAGE * np.nan, 3), "rgbim has 24 NaN"),
        (lambda crf: crf.addPairwiseEnergy(ZEROS[:, :5], 3), r"\(d, 24\)"),
        (lambda crf: crf.addPairwiseEnergy(ZEROS.T, 3), "moveaxis"),
        (lambda crf: crf.addPairwiseEnergy(3, 3), r"\(d, 24\)"),
        (lambda crf: crf.addPairwiseEnergy(ONE_NAN, 3), "features has 1 NaN"),
        (lambda crf: crf.addPairwiseEnergy(ZEROS + 1e300, 3), "larger sigmas"),
        (lambda crf: crf.inference(None), "niter"),
        (lambda crf: crf.stepInference(ZEROS[:, :5], None, None), r"\(2, 24\)"),
        (lambda crf: crf.stepInference(ZEROS.tolist(), None, None), "in place"),
        (lambda crf: crf.klDivergence(ONE_NAN), "Q has 1 NaN"),
        (lambda crf: eigen.matrixXf([1, 2]), "2-D"),
        (lambda crf: utils.unary_from_labels([0, 255], 2, 0.7), r"0\.\.2, but they span 0\.\.255"),
        (lambda crf: utils.unary_from_labels([-1, 1], 2, 0.7, False), "span -1"),
        (lambda crf: utils.unary_from_labels([0.5], 2, 0.7), "fractional"),
        (lambda crf: utils.unary_from_labels([1], 2, 1), "gt_prob"),
        (lambda crf: utils.unary_from_softmax(ZEROS, scale=0), "scale"),
        (lambda crf: utils.create_pairwise_gaussian((1, 1), IMAGE.shape), "sdims"),
        (lambda crf: utils.create_pairwise_gaussian((1, 0), (4, 6)), "sdims"),
        (lambda crf: utils.create_pairwise_bilateral((1, 1), (1, 1, 1), IMAGE), "chdim=2"),
        (lambda crf: utils.create_pairwise_bilateral((1, 1), 1, IMAGE, 3), "chdim must"),
        (lambda crf: utils.create_pairwise_bilateral((1, 1), 0, IMAGE, 2), "schan"),
    ],
)
def test_invalid_input_raises_and_preserves_state(call, message):
    crf = dcrf.DenseCRF2D(6, 4, 2)
    with pytest.raises(InputError, match=message):
        call(crf)
    assert_allclose(crf.inference(2), 0.5, atol=1e-6)


def run_smoothing(w, h, label_count, sxy=2, compat=3, normalization=3, threads=1):
    crf = dcrf.DenseCRF2D(w, h, label_count, threads=threads)
    crf.setUnaryEnergy(np.random.default_rng(0).normal(size=(label_count, w * h)))
    crf.addPairwiseGaussian(sxy, compat, normalization=normalization)
    return crf.inference(3)


def test_spatial_lattice_cache_distinguishes_settings(monkeypatch):
    jobs = [(8, 6, 2), (6, 8, 2), (8, 6, 3), (8, 6, 2, (2, 3)), (8, 6, 2, 2, 1), (8, 6, 2, 2, 3, 0)]
    expected = []
    for job in jobs:
        pairwise.spatial_lattice_cache.clear()
        expected.append(run_smoothing(*job))
    for _ in range(2):
        for job, marginals in zip(jobs, expected, strict=True):
            assert_array_equal(run_smoothing(*job), marginals)
        monkeypatch.setattr(pairwise, "build_masked_lattice", None)


def test_concurrent_inference_is_bit_identical():
    expected = run_smoothing(200, 160, 3)
    with ThreadPoolExecutor(4) as pool:
        for marginals in pool.map(lambda threads: run_smoothing(200, 160, 3, threads=threads), [1, 1, 1, 2, 2, 3]):
            assert_array_equal(marginals, expected)


def test_install_redirects_import():
    script = """
import sys, crispseg.compat.pydensecrf
assert "pydensecrf" not in sys.modules
crispseg.compat.install()
import pydensecrf.densecrf as dcrf, pydensecrf.eigen
from pydensecrf import densecrf
from pydensecrf.utils import compute_unary
assert dcrf is densecrf is crispseg.compat.pydensecrf.densecrf
assert compute_unary.__module__.startswith("crispseg.") and pydensecrf.eigen is dcrf.eigen
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_results_survive_buffer_reuse():
    """The buffer pool must not reuse a table while a caller holds a view of it."""
    view = run_smoothing(400, 300, 3).reshape(3, 300, 400)[1:]
    copy = view.copy()
    for compat in (1, 2):
        run_smoothing(400, 300, 3, compat=compat)
    assert_array_equal(view, copy)
