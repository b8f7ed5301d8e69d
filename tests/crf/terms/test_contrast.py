"""`Contrast` against its energy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from crispseg import CRF, Contrast, refine
from tests.crf.terms.helpers import (
    CHAIN,
    MARGINALS,
    assert_same_effect,
    compute_costs,
    compute_expected_energy,
    create_random_case,
    parametrize_backends,
)


@parametrize_backends
def test_contrast_matches_known_values(backend_type):
    message = compute_costs(Contrast(2.5, 50**0.5, floor=0.2), CHAIN, MARGINALS, backend_type)
    assert_allclose(message[1], [-0.965081, -0.497275, -0.273650], atol=1e-6)


@parametrize_backends
@pytest.mark.parametrize(("connectivity", "radius"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("matrix", [None, [[0, 1, 3], [1, -1, 2], [3, 2, 0.5]]])
def test_contrast_message_equals_expected_energy(backend_type, connectivity, radius, matrix):
    image, marginals = create_random_case()
    coordinates, colors = np.argwhere(np.ones((2, 3))), image.reshape(6, 3).astype(float)
    offsets = np.abs(coordinates[:, None] - coordinates)
    first, second = np.nonzero(np.triu((offsets.max(2) <= radius) & ((offsets > 0).sum(2) <= connectivity), 1))
    squares = ((colors[first] - colors[second]) ** 2).sum(1)
    weights, costs = 0.1 + 0.5 * np.exp(-squares / (2 * squares.mean())), np.array(matrix or 1 - np.eye(3))
    actual = compute_costs(
        Contrast(connectivity=connectivity, radius=radius, compatibility=matrix), image, marginals, backend_type
    )
    assert_same_effect(actual, compute_expected_energy(lambda x: weights @ costs[x[first], x[second]], marginals))


def test_contrast_weights_neighbors_by_spacing():
    flat, marginals = np.zeros((2, 2), np.uint8), np.eye(4)
    assert_allclose(-compute_costs(Contrast(1, connectivity=1), flat, marginals)[0], [0, 1, 1, 0])
    assert_allclose(-compute_costs(Contrast(1, connectivity=1), flat, marginals, spacing=(4, 1))[0], [0, 1, 0.25, 0])


def test_contrast_compares_guide_instead_of_colors(scene):
    crf = CRF([Contrast(1, 20)])
    expected = refine(scene.image, probs=scene.probs, crf=crf).probs
    for guide in (scene.image / 20, np.moveaxis(scene.image, -1, 0) / 20):
        assert_allclose(refine(scene.image * 0, probs=scene.probs, crf=crf, guide=guide).probs, expected, atol=1e-5)
