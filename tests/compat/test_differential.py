"""Differential tests against pydensecrf. Pixel counts are multiples of 4, so its SIMD padding has no effect."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg.compat import pydensecrf as dropin
from tests.backends.test_active_set import create_random_inputs

LABEL_COUNTS = (1, 2, 3, 4, 7, 21, 40)
COMPATS = ("number", "vector", "matrix")


class Problem:
    def __init__(self, *seed):
        rng = self.rng = np.random.default_rng(seed)
        self.h, self.w = (int(n) for n in rng.permutation([4 * rng.integers(1, 10), rng.integers(1, 40)]))
        self.label_count, self.pixel_count = int(rng.choice(LABEL_COUNTS)), self.h * self.w
        self.costs = self.draw_normal(self.label_count, self.pixel_count) * 2
        ramp = np.add.outer(np.arange(self.h) * 3, np.arange(self.w) * 2)[..., None]
        self.image = (ramp + rng.integers(0, 40, (self.h, self.w, 3))).astype(np.uint8)

    def draw_normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def draw_compat(self, kind, normalization=3):
        weight = 3 if normalization else 0.05
        if kind == "number":
            return weight * self.rng.uniform(-0.3, 1)
        return (
            weight
            / 2
            * (
                self.draw_normal(self.label_count)
                if kind == "vector"
                else self.draw_normal(self.label_count, self.label_count)
            )
        )

    def create_crf(self, package):
        crf = package.densecrf.DenseCRF2D(self.w, self.h, self.label_count)
        crf.setUnaryEnergy(self.costs)
        return crf


def assert_same_marginals(actual, expected):
    actual, expected = np.array(actual), np.array(expected)
    assert (actual.shape, actual.dtype, actual.flags.f_contiguous) == (expected.shape, expected.dtype, True)
    assert np.abs(actual - expected).mean() < 1e-6
    assert np.abs(actual - expected).max() < 1e-3


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("compat", COMPATS)
@pytest.mark.parametrize("normalization", range(4))
def test_image_kernels_match_original(original, normalization, compat, seed):
    problem = Problem(normalization, COMPATS.index(compat), seed)
    sxy = problem.rng.uniform(0.7, 9, 2)
    bilateral_sxy = problem.rng.uniform(5, 80, 2)
    srgb = problem.rng.uniform(3, 30, 3)
    sxy, bilateral_sxy, srgb = (tuple(sigmas) if seed % 2 else sigmas[0] for sigmas in (sxy, bilateral_sxy, srgb))
    first, second, results = problem.draw_compat(compat, normalization), problem.draw_compat(compat, normalization), []
    for package in (dropin, original):
        crf = problem.create_crf(package)
        crf.addPairwiseGaussian(sxy, first, seed % 3, normalization)
        crf.addPairwiseBilateral(bilateral_sxy, srgb, problem.image, second, seed % 3, normalization)
        results.append(crf.inference(5))
    assert_same_marginals(*results)


@pytest.mark.parametrize("dimension_count", [1, 2, 3, 4, 5, 6, 9, 17, 40])
@pytest.mark.parametrize("normalization", range(4))
def test_feature_kernels_match_original(original, normalization, dimension_count):
    problem = Problem(normalization, dimension_count)
    features = problem.draw_normal(dimension_count, problem.pixel_count) * np.float32(4 / dimension_count)
    compat, results = problem.draw_compat(COMPATS[(normalization + dimension_count) % 3], normalization), []
    for package in (dropin, original):
        crf = package.densecrf.DenseCRF(problem.pixel_count, problem.label_count)
        crf.setUnaryEnergy(problem.costs)
        crf.addPairwiseEnergy(features=features, compat=compat, normalization=normalization)
        results.append(crf.inference(4))
    assert_same_marginals(*results)


@pytest.mark.parametrize("compat", COMPATS)
@pytest.mark.parametrize("normalization", range(4))
def test_steps_and_kl_divergence_match_original(original, normalization, compat):
    problem = Problem(7, normalization, COMPATS.index(compat))
    weights, features = problem.draw_compat(compat, normalization), problem.draw_normal(3, problem.pixel_count)
    crfs = [problem.create_crf(package) for package in (dropin, original)]
    for crf in crfs:
        crf.addPairwiseGaussian(2, weights, normalization=normalization)
        crf.addPairwiseEnergy(features, weights, normalization=normalization)
    states = [crf.startInference() for crf in crfs]
    assert np.array(states[0][1]).shape == np.array(states[1][1]).shape
    for _ in range(4):
        assert_same_marginals(states[0][0], states[1][0])
        actual, expected = (crf.klDivergence(state[0]) for crf, state in zip(crfs, states, strict=True))
        assert type(actual) is float
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-5 * problem.pixel_count)
        for crf, state in zip(crfs, states, strict=True):
            assert crf.stepInference(*state) is None


def test_step_inference_uses_caller_marginals(original):
    problem, results = Problem(11), []
    custom_marginals = np.ascontiguousarray(
        problem.rng.dirichlet(np.ones(problem.label_count), problem.pixel_count).T, np.float32
    )
    for package in (dropin, original):
        crf = problem.create_crf(package)
        crf.addPairwiseBilateral(20, 20, problem.image, 4)
        edited, *scratch = crf.startInference()
        np.asarray(edited)[:, ::2] = custom_marginals[:, ::2]
        others = [package.eigen.matrixXf(custom_marginals), crf.inference(2)]
        for marginals in (edited, *others):
            crf.stepInference(marginals, *scratch)
        results.append([edited, *others])
    for actual, expected in zip(*results, strict=True):
        assert_same_marginals(actual, expected)


def test_unary_setters_and_repeated_inference_match_original(original):
    problem, results = Problem(12), []
    weights = problem.draw_normal(problem.label_count, 5)
    features = problem.draw_normal(5, problem.pixel_count)
    projection = problem.draw_normal(problem.pixel_count, problem.pixel_count) / 30
    for package in (dropin, original):
        crf = package.densecrf.DenseCRF2D(problem.w, problem.h, problem.label_count)
        crf.addPairwiseGaussian(3, 3)
        runs = [crf.inference(0)]
        crf.setUnary(package.densecrf.ConstUnary(problem.costs))
        runs += [crf.inference(3), crf.inference(0), crf.inference(-1), crf.inference(2.0)]
        crf.setUnary(package.densecrf.LogisticUnary(weights, features))
        runs.append(crf.inference(3))
        crf.addPairwiseBilateral(20, 20, problem.image, 4)
        crf.setUnaryEnergy(problem.costs, projection)
        results.append([*runs, crf.inference(3), problem.create_crf(package).inference(3)])
    for actual, expected in zip(*results, strict=True):
        assert_same_marginals(actual, expected)


def test_partitioned_image_matches_original(original):
    rng, results = np.random.default_rng(0), []
    image = np.kron(rng.integers(0, 200, (10, 12, 3)), np.ones((20, 20, 1))) + rng.integers(0, 12, (200, 240, 3))
    costs = rng.normal(size=(3, 200 * 240)).astype(np.float32)
    for package in (dropin, original):
        crf = package.densecrf.DenseCRF2D(240, 200, 3)
        crf.setUnaryEnergy(costs)
        crf.addPairwiseGaussian(1, 1)
        crf.addPairwiseBilateral(40, 8, image.astype(np.uint8), 2)
        results.append(crf.inference(5))
    assert_same_marginals(*results)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"scale": 0.8}, {"clip": None}, {"scale": 1, "clip": 1e-2}, {"clip": 1e-40}])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_unary_from_softmax_matches_original(original, dtype, options):
    probs = np.random.default_rng(0).dirichlet(np.full(5, 0.05), (150, 100)).astype(dtype).transpose(2, 0, 1)
    actual, expected = (package.utils.unary_from_softmax(probs, **options) for package in (dropin, original))
    assert (actual.dtype, actual.flags.c_contiguous) == (np.float32, True)
    assert_allclose(actual, expected, rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("zero_unsure", [True, False])
@pytest.mark.parametrize("count", [2, 5, 300])
def test_unary_from_labels_matches_original(original, zero_unsure, count):
    labels = np.random.default_rng(count).integers(0, count + zero_unsure, (9, 7)).T
    actual, expected = (
        package.utils.unary_from_labels(labels, count, 0.7, zero_unsure) for package in (dropin, original)
    )
    assert_array_equal(actual, expected, strict=True)
    assert actual.flags.c_contiguous


def test_deprecated_functions_match_original_and_log(original, caplog):
    probs = np.random.default_rng(0).dirichlet(np.ones(3), 8).T
    calls = [("compute_unary", probs.argmax(0), 3), ("softmax_to_unary", probs), ("softmax_to_unary", probs, 0.6)]
    for name, *arguments in calls:
        caplog.clear()
        actual = getattr(dropin.utils, name)(*arguments)
        assert f"{name} is deprecated" in caplog.text
        assert_allclose(actual, getattr(original.utils, name)(*arguments), rtol=1e-6)


@pytest.mark.parametrize("convert", [tuple, np.array])
@pytest.mark.parametrize("shape", [(9,), (6, 7), (4, 5, 6), (2, 3, 4, 5)])
def test_create_pairwise_matches_original(original, shape, convert):
    rng = np.random.default_rng(shape)
    sdims, schan = convert(rng.uniform(1, 9, len(shape)).tolist()), convert(rng.uniform(1, 9, 3).tolist())
    channels = rng.uniform(0, 255, (3, *shape))
    calls = [
        ("create_pairwise_gaussian", sdims, shape),
        ("create_pairwise_bilateral", sdims, 0.3, channels[0]),
        ("create_pairwise_bilateral", sdims, schan[:1], channels[0].astype(np.int16), -1),
        ("create_pairwise_bilateral", sdims, schan, channels, 0),
        ("create_pairwise_bilateral", sdims, 7, np.moveaxis(channels, 0, -2), -2),
        ("create_pairwise_bilateral", sdims, schan, np.moveaxis(channels, 0, -1).astype(np.uint8), len(shape)),
    ]
    for name, *arguments in calls:
        actual, expected = (getattr(package.utils, name)(*arguments) for package in (dropin, original))
        assert_array_equal(actual, expected, strict=True)


def test_short_schan_matches_original_and_warns(original):
    image = Problem(1).image
    with pytest.warns(UserWarning, match="schan covers 1 of 3 channels"):
        actual = dropin.utils.create_pairwise_bilateral((10, 10), (0.01,), image, chdim=2)
    assert_array_equal(actual, original.utils.create_pairwise_bilateral((10, 10), (0.01,), image, chdim=2))


def test_eigen_types_match_original(original):
    values = Problem(2).draw_normal(3, 4)
    for name, arguments in (("MatrixXf", ()), ("VectorXf", ()), ("matrixXf", (values,)), ("vectorXf", (values[0],))):
        actual, expected = (getattr(package.eigen, name)(*arguments) for package in (dropin, original))
        assert_array_equal(np.array(actual), np.array(expected), strict=True)
        assert isinstance(actual, getattr(dropin.eigen, type(expected).__name__))
        assert not np.shares_memory(actual, values)


@pytest.mark.parametrize("module", ["densecrf", "eigen", "utils"])
def test_public_names_match_original(original, module):
    actual, expected = getattr(dropin, module), getattr(original, module)
    for name in {name for name in dir(expected) if name[0] != "_"} - {"Number", "np", "warning"}:
        expected_member, actual_member = getattr(expected, name), getattr(actual, name)
        if isinstance(expected_member, int):
            assert (actual_member, actual_member.name, type(actual_member).__name__) == (
                expected_member,
                expected_member.name,
                type(expected_member).__name__,
            )
        elif inspect.isclass(expected_member):
            assert {member for member in dir(expected_member) if member[0] != "_"} <= set(dir(actual_member))
        elif inspect.isfunction(expected_member):
            signatures = [
                [(problem.name, problem.default) for problem in inspect.signature(f).parameters.values()]
                for f in (actual_member, expected_member)
            ]
            assert signatures[0] == signatures[1]


@pytest.mark.parametrize("weight", [3, 10, 40])
def test_active_set_keeps_marginals_of_confident_image(original, weight):
    rng, results = np.random.default_rng(weight), []
    image, logits = create_random_inputs(rng, (132, 160), 5)
    costs = -np.float32(12 / logits.std()) * logits.reshape(5, -1)
    for package in (dropin, original):
        crf = package.densecrf.DenseCRF2D(160, 132, 5)
        crf.setUnaryEnergy(costs)
        crf.addPairwiseGaussian(3, 3)
        crf.addPairwiseBilateral(30, 13, image, weight)
        results.append(np.array(crf.inference(8)))
    assert_same_marginals(*results)
    assert_allclose(*results, rtol=0.01, atol=1e-20)


def test_active_set_keeps_marginals_of_partitioned_points(original):
    image, logits = create_random_inputs(np.random.default_rng(0), (164, 161), 2)
    costs, results = -np.float32(12 / logits.std()) * logits.reshape(2, -1), []
    for package in (dropin, original):
        crf = package.densecrf.DenseCRF(costs.shape[1], 2)
        crf.setUnaryEnergy(costs)
        crf.addPairwiseEnergy(package.utils.create_pairwise_bilateral((30, 30), 20, image, 2), 8)
        results.append(crf.inference(8))
    assert_same_marginals(*results)
