"""Points that lie on no grid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import CRF, Appearance, InputError, Smoothness, refine, refine_points
from crispseg.compat.pydensecrf.densecrf import DenseCRF

SMOOTHNESS_CRF = CRF([Smoothness(0.05, 5)])


@pytest.fixture
def point_cloud():
    """Three clusters, a meter apart, with every fifth label wrong."""
    rng, truth = np.random.default_rng(0), np.arange(600) % 3
    return np.eye(3)[truth] + rng.normal(0, 0.03, (600, 3)), truth, (truth + (np.arange(600) % 5 == 0)) % 3


def test_refine_points_accepts_every_score_kind(point_cloud):
    points, truth, noisy_labels = point_cloud
    probs = np.where(np.eye(3)[noisy_labels], 0.6, 0.2)
    scribbles = {"labels": np.where(np.arange(600) < 90, truth, -1), "unknown": -1}
    for arguments in (
        {"labels": noisy_labels},
        {"probs": probs},
        {"probs": probs.T},
        {"logits": np.log(probs)},
        scribbles,
    ):
        result = refine_points(points, crf=SMOOTHNESS_CRF, **arguments)
        assert_array_equal(result.labels, truth)
        assert result.probs.shape == (3, 600)
    assert_array_equal(refine_points(points, crf=SMOOTHNESS_CRF, probs=probs[:, 1]).labels, truth == 1)


@pytest.mark.parametrize(("offset", "unit"), [((499_990, 5_400_000, 300), 1), ((48.1, -122.4, 0), 3e-5)])
def test_refine_points_keeps_precision_of_map_coordinates(point_cloud, offset, unit):
    points, truth, noisy_labels = point_cloud
    result = refine_points(points * unit + offset, labels=noisy_labels, crf=CRF([Smoothness(0.05 * unit, 5)]))
    assert_array_equal(result.labels, truth)


def test_refine_points_matches_refine_on_pixels(scene):
    y, x = np.mgrid[:24, :32].reshape(2, -1)
    options = {"crf": "psa", "exact": True}
    result = refine_points(np.c_[x, y], scene.image.reshape(-1, 3), probs=scene.probs.reshape(3, -1), **options)
    assert_allclose(result.probs, refine(scene.image, probs=scene.probs, **options).probs.reshape(3, -1), atol=1e-5)


@pytest.mark.parametrize("dimensions", [1, 2, 7, 20])
def test_refine_points_matches_pydensecrf_api(dimensions):
    rng = np.random.default_rng(dimensions)
    features, logits = rng.normal(size=(50, dimensions)).astype(np.float32), rng.normal(size=(4, 50))
    sigmas = rng.uniform(1, 4, dimensions).astype(np.float32)
    crf = DenseCRF(50, 4)
    crf.setUnaryEnergy(-logits)
    crf.addPairwiseEnergy((features / sigmas).T, 2)
    result = refine_points(features.squeeze(), logits=logits, crf=CRF([Smoothness(sigmas, 2)]), exact=True)
    assert_allclose(result.probs, crf.inference(5), atol=1e-5)


def test_single_point_receives_its_own_message():
    result = refine_points([[3, 4]], probs=[[0.6, 0.4]], crf=CRF([Smoothness(1, 1)], iterations=1), exact=True)
    assert_allclose(result.probs[:, 0], [0.646906, 0.353094], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": np.zeros((3, 8))}, r"N = 3 points"),
        ({"positions": np.zeros((8, 2, 2))}, r"positions \(N, d\)"),
        ({"positions": 5}, r"positions \(N, d\)"),
        ({"positions": np.full((8, 3), np.nan)}, "24 NaN"),
        ({"positions": np.ma.array(np.zeros((8, 3)), mask=True)}, "24 masked"),
        ({"positions": np.arange(8) * 1e9}, "sigma is too small"),
        ({"colors": np.zeros((7, 3))}, r"\(7, 3\)"),
        ({"colors": np.full((8, 3), np.nan)}, "colors has 8 NaN"),
        ({"labels": np.zeros((8, 3))}, r"labels must be \(N,\)"),
        ({"crf": CRF([Appearance(1, 1, 1)])}, "no colors"),
        ({"crf": CRF([Smoothness((1, 1), 1)])}, "sigma has 2 values.*3 coordinates"),
        ({"crf": None}, "crf= must be"),
    ],
)
def test_refine_points_refuses_invalid_arguments(options, message):
    with pytest.raises(InputError, match=message):
        refine_points(**{"positions": np.zeros((8, 3)), "labels": np.arange(8) % 2, "crf": SMOOTHNESS_CRF, **options})
