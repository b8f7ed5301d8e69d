"""`LookAlikes`, `Balance` and `KeepArea` against brute-force evaluations of their formulas."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import softmax

from crispseg import CRF, Appearance, Balance, InputError, KeepArea, LookAlikes, refine, refine_points


@pytest.fixture
def logits():
    return ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 12, (3, 24, 32)), (0, 3, 3))


def compute_local_mean(probs, features):
    """Return each label's Gaussian-weighted mean around each pixel. `features` are in units of sigma."""
    kernel = np.exp(-0.5 * np.square(features[:, None] - features).sum(-1))
    return (probs.reshape(3, -1) @ (kernel / kernel.sum(0))).reshape(probs.shape)


def create_positions(sigma):
    return np.indices((24, 32)).reshape(2, -1).T / sigma


def assert_applies_message(actual, logits, message):
    """The filters approximate a Gaussian, so the tolerance is relative to the change that `message` causes."""
    expected = softmax(logits + message, 0)
    assert np.abs(actual - expected).mean() < 0.1 * np.abs(softmax(logits, 0) - expected).mean()


def test_look_alikes_adds_log_ratio_of_similar_pixels(scene, logits):
    fractions = compute_local_mean(
        softmax(logits, 0), np.hstack([create_positions(5), scene.image.reshape(-1, 3) / 20])
    )
    actual = refine(scene.image, logits=logits, crf=CRF([LookAlikes(5, 20, 1.5, 0.05)], 1), exact=True).probs
    assert_applies_message(actual, logits, 1.5 * np.log1p(fractions / 0.05))


def test_balance_subtracts_log_ratio_of_nearby_pixels(scene, logits):
    fractions = compute_local_mean(softmax(logits, 0), create_positions(6))
    actual = refine(scene.image, logits=logits, crf=CRF([Balance(6, 1.5, 0.05)], 1), exact=True).probs
    assert_applies_message(actual, logits, -1.5 * np.log1p(fractions / 0.05))


def test_balance_cancels_look_alikes_on_uniform_image(logits):
    def measure_change(*terms):
        probs = refine(np.zeros((24, 32), np.uint8), logits=logits, crf=CRF(terms, 1)).probs
        return np.abs(probs - softmax(logits, 0)).mean()

    assert measure_change(LookAlikes(5, 20, 1), Balance(5, 1)) < 0.1 * measure_change(LookAlikes(5, 20, 1))


def test_keep_area_preserves_thin_class():
    image = np.full((24, 32), 120, np.uint8)
    image[12] = 135
    probs, smoothing = np.where(image > 120, 0.8, 0.02), Appearance(12, 15, 6)
    assert refine(image, probs=probs, crf=CRF([smoothing], 10)).vanished == (1,)
    result = refine(image, probs=probs, crf=CRF([smoothing, KeepArea(20)], 10))
    assert np.array_equal(result.labels, image > 120)
    assert result.probs[1].sum() == pytest.approx(probs.sum(), rel=0.1)


@pytest.mark.parametrize("term", [LookAlikes(5, 20, 2), Balance(6, 2), KeepArea(6)])
def test_nodata_pixels_send_no_messages(scene, logits, term):
    nodata_mask, crf = np.indices((24, 32))[1] < 8, CRF([Appearance(4, 10, 2), term])
    first, second = (
        refine(scene.image, logits=np.where(nodata_mask, fill, logits), nodata=nodata_mask, crf=crf, exact=True).probs
        for fill in (logits, -logits)
    )
    np.testing.assert_allclose(first[:, ~nodata_mask], second[:, ~nodata_mask], atol=1e-6)


def test_balance_rejects_points():
    with pytest.raises(InputError, match="Balance needs an image or a volume"):
        refine_points(np.arange(6.0), logits=np.arange(6.0) - 3, crf=CRF([Balance(3, 1)]))
