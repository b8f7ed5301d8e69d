import numpy as np
import pytest
from numpy.testing import assert_allclose

from crispseg import CRF, refine
from crispseg.core.nodata import compute_nodata_mask
from tests.core.helpers import create_disc_scene, create_logits, create_probabilities

PIXELS = np.array([[0, 0], [0, 7], [-9999, 7], [-9999, -9999], [np.nan, 7]], np.float32)


@pytest.mark.parametrize(
    ("nodata", "expected"),
    [(0, [0, 4]), (-9999, [2, 3, 4]), ((-9999, -9999), [3, 4]), ((0, 7), [1, 4]), (np.nan, [4])],
)
def test_compute_nodata_mask_matches_sentinels_in_any_channel(nodata, expected):
    assert np.flatnonzero(compute_nodata_mask(PIXELS, nodata)).tolist() == expected


@pytest.mark.parametrize("crf", [None, "psa", CRF([], bias=(0, 1))])
@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_masked_scores_are_never_foreground(kind, stride, crf):
    image, truth = create_disc_scene()
    is_masked = np.zeros(truth.shape, bool)
    is_masked[32:64, 64:96] = True
    scores = np.ma.array(create_probabilities(truth) if kind == "probs" else create_logits(truth), mask=is_masked)
    results = []
    for fill_value in (np.nan, 255):
        scores.data[is_masked] = fill_value
        results.append(refine(image, **{kind: scores[::stride, ::stride]}, crf=crf))
    assert not results[0].labels[is_masked].any()
    assert (results[0].labels == truth).mean() > 0.95
    assert_allclose(results[0].probs, results[1].probs)


@pytest.mark.parametrize("nodata", [np.nan, 0, -9999])
def test_non_finite_pixels_are_nodata(nodata):
    pixels = np.array([[1, -np.inf], [np.inf, 1], [np.nan, 1], [1, 2]])
    assert compute_nodata_mask(pixels, nodata).tolist() == [True, True, True, False]
