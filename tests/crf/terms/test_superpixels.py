"""`Superpixels` against its energies."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import CRF, Superpixels, refine
from tests.crf.terms.helpers import (
    CHAIN,
    MARGINALS,
    assert_same_effect,
    compute_costs,
    compute_expected_energy,
    create_random_case,
    parametrize_backends,
)

ONE_REGION = np.zeros((1, 4), int)


@parametrize_backends
def test_superpixels_match_known_values(backend_type):
    def compute_message(*settings, **options):
        return compute_costs(Superpixels(4, *settings, **options), CHAIN, MARGINALS, backend_type, segments=ONE_REGION)

    potts = 2 + compute_message(2, "potts", floor=1, exponent=0)
    assert_allclose(potts[[0, 2]], [[1.880, 1.925, 1.985], [1.580, 1.970, 1.995]], atol=1e-6)
    assert_allclose(compute_message(0.7, "potts")[0], -2.035415 * MARGINALS[1:].prod(0), atol=1e-6)
    assert_allclose(compute_message(1, floor=1, tolerance=0.5)[0], [-0.402040, -0.288001, -0.111727], atol=1e-5)
    assert_allclose(compute_message(1, "mean", floor=1)[0], [-0.433333, -0.35, -0.216667], atol=1e-6)


@parametrize_backends
@pytest.mark.parametrize("floor", [1, 2 / 7], ids=["eq8", "eq9"])
def test_potts_message_equals_expected_energy(backend_type, floor):
    (image, marginals), segments = create_random_case((1, 7)), np.array([[5, 5, 90, 5, 90, -1, 7]])
    regions = [np.flatnonzero(segments == name) for name in (5, 90, 7)]
    variance_norms = [np.linalg.norm((image[0, region] / 255).var(0)) for region in regions]
    gammas = [
        0.7 * len(r) ** 0.8 * (floor + (1 - floor) * np.exp(-12 * g))
        for r, g in zip(regions, variance_norms, strict=True)
    ]
    expected = compute_expected_energy(
        lambda x: np.dot(gammas, [len(set(x[region])) > 1 for region in regions]), marginals
    )
    assert_same_effect(
        compute_costs(Superpixels(3, 0.7, "potts", floor=floor), image, marginals, backend_type, segments=segments),
        expected,
    )


def test_robust_message_approximates_exact_distribution():
    probabilities = np.random.default_rng(0).beta(7, 3, 300)
    distribution = np.ones(1)
    for probability in probabilities[1:]:
        distribution = np.convolve(distribution, [probability, 1 - probability])
    flat, marginals = np.zeros((1, 300), np.uint8), np.stack([probabilities, 1 - probabilities], 1)
    assert 0.1 < distribution[:90].sum() < 0.9
    assert_allclose(
        -compute_costs(Superpixels(), flat, marginals, segments=flat)[0], [distribution[:90].sum(), 0], atol=0.006
    )


@parametrize_backends
@given(seed=st.integers(0, 999), margin=st.floats(0, 12))
def test_dominant_label_approximation_matches_exact_message(backend_type, seed, margin):
    rng = np.random.default_rng(seed)
    odds = np.exp(rng.normal(0, 2, (60, 3)) + margin * np.eye(3)[np.repeat([0, 2, 1], [20, 39, 1])])
    case = Superpixels(form="potts"), np.zeros((3, 20), np.uint8), odds / odds.sum(1, keepdims=True), backend_type
    segments = np.repeat([[0], [1], [1]], 20, axis=1)
    assert_allclose(compute_costs(*case, False, segments), compute_costs(*case, True, segments), atol=2e-4)


@pytest.mark.parametrize("form", ["robust", "potts", "mean"])
def test_approximations_preserve_labels_of_real_scores(real_data, form):

    path = sorted((real_data / "scores" / "CamVid").rglob("*.np*"))[0]
    logits = np.load(path)
    image = np.asarray(Image.open(next((real_data / "CamVid").glob(f"*/{path.stem}.*"))))
    approximate, exact = (
        refine(image, logits=logits, crf=CRF([Superpixels(form=form)]), exact=e) for e in (False, True)
    )
    assert np.mean(approximate.labels == exact.labels) >= 0.999


def test_segments_align_mask_to_regions(scene):
    crf = CRF([Superpixels(weight=4, tolerance=0.45)])
    for ids in (scene.truth, scene.truth * 10.0**9, scene.truth.astype(np.uint64) + 2**63):
        assert_array_equal(refine(scene.image, probs=scene.probs, segments=ids, crf=crf).labels, scene.truth)
    result_without_regions = refine(scene.image, probs=scene.probs, segments=np.full((24, 32), -1), crf=crf)
    assert_array_equal(result_without_regions.labels, scene.rough)
