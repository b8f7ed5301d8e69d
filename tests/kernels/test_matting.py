from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from crispseg.refinement.matting import MattingSystem, compute_distances, estimate_layers


def build_dense_laplacian(image, epsilon):
    """Equation 12 of Levin et al., window by window."""
    height, width = image.shape[:2]
    indices, laplacian = np.arange(height * width).reshape(height, width), np.zeros((height * width,) * 2)
    for top, left in product(range(height - 2), range(width - 2)):
        window = indices[top : top + 3, left : left + 3].ravel()
        colors = image.reshape(-1, 3)[window] / 255
        centered = colors - colors.mean(axis=0)
        inverse = np.linalg.inv(np.cov(colors.T, bias=True) + epsilon / 9 * np.eye(3))
        laplacian[np.ix_(window, window)] += np.eye(9) - (1 + centered @ inverse @ centered.T) / 9
    return laplacian


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (3, 3), (7, 4), (9, 11)])
def test_matting_system_matches_dense_solve(shape):
    rng = np.random.default_rng(0)
    image, alpha = rng.integers(0, 256, (*shape, 3), np.uint8), rng.random(shape, np.float32)
    unknown = rng.random(shape) < 0.7
    is_unknown, laplacian = unknown.ravel(), build_dense_laplacian(image, 1e-6)
    weights = np.full(is_unknown.sum(), 0.3, np.float32)
    right_side = weights * alpha[unknown] - laplacian[np.ix_(is_unknown, ~is_unknown)] @ alpha[~unknown]
    expected = alpha.copy()
    expected[unknown] = np.linalg.solve(laplacian[np.ix_(is_unknown, is_unknown)] + np.diag(weights), right_side)

    system = MattingSystem(image, unknown, alpha)
    system.solve(weights, weights * alpha[unknown], 100)
    assert_allclose(system.alpha, expected.clip(0, 1), atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (23, 17)])
def test_compute_distances_matches_octile_metric(shape):
    sources = np.random.default_rng(0).random(shape) < 0.05
    sources.flat[3] = True
    offsets = np.abs(np.indices(shape)[..., None] - np.array(np.nonzero(sources))[:, None, None])
    expected = (offsets.max(axis=0) + (2**0.5 - 1) * offsets.min(axis=0)).min(axis=-1)
    assert_allclose(compute_distances(sources), expected, atol=1e-4)


def test_estimate_layers_recovers_constant_colors():
    alpha = ndimage.gaussian_filter(np.float32(np.arange(61) > 30) * np.ones((45, 1), np.float32), 3).round(3)
    colors = np.array([[220, 40, 30], [20, 200, 90]])
    image = np.rint(colors[1] + alpha[..., None] * (colors[0] - colors[1])).astype(np.uint8)
    layers = estimate_layers(image, alpha)
    assert np.abs(layers[alpha > 0.05, 0] - colors[0]).max() < 6
    assert np.abs(layers[alpha < 0.95, 1] - colors[1]).max() < 6
