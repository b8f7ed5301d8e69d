"""`Affinity` against its formula, and through `refine`."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.special import softmax

from crispseg import CRF, Affinity, Balance, Contrast, InputError, refine, refine_points
from crispseg.tiling import refine_tiled


def compute_reference_step(term, features, logits, spacing, nodata_mask):
    """Compute one iteration pixel by pixel. `features` are (*shape, K), in units of sigma."""
    shape, log_ratios, scores = nodata_mask.shape, np.log1p(softmax(logits, 0) / term.floor), logits.copy()
    directions = [
        direction for direction in product((-1, 0, 1), repeat=len(shape)) if 0 < np.count_nonzero(direction) <= 2
    ]
    dilations = [np.maximum(1, np.rint(np.divide(distance, spacing))).astype(int) for distance in term.distances]
    for pixel in map(tuple, np.argwhere(~nodata_mask)):
        neighbors = [tuple(pixel + dilation * direction) for dilation in dilations for direction in directions]
        neighbors = [
            neighbor
            for neighbor in neighbors
            if all(map(range.__contains__, map(range, shape), neighbor)) and not nodata_mask[neighbor]
        ]
        if neighbors:
            weights = softmax([-0.5 * np.square(features[neighbor] - features[pixel]).sum() for neighbor in neighbors])
            scores[:, *pixel] += term.weight * (weights @ [log_ratios[:, *neighbor] for neighbor in neighbors])
    return softmax(scores, 0)


@given(st.integers(0, 999), st.sampled_from([(1, 1), (1, 9), (6, 7), (3, 4, 5)]), st.booleans())
def test_affinity_step_matches_formula(seed, shape, guided):
    rng = np.random.default_rng(seed)
    image, logits = rng.integers(0, 60, (*shape, 3)).astype(np.uint8), rng.normal(0, 2, (4, *shape))
    guide, spacing = rng.normal(size=(*shape, 2)), rng.uniform(0.5, 2, len(shape))
    nodata_mask = rng.random(shape) < 0.2 * (image.size > 30)
    term = Affinity(rng.uniform(0.2, 5, 2), rng.uniform(0.5, 2), 20, 0.05)
    inputs = {"guide": np.moveaxis(guide, -1, 0) if guided else None, "spacing": spacing, "nodata": nodata_mask}
    result = refine(image, logits=logits, crf=CRF([term], 1), **inputs, channel_axis=-1, label_axis=0, exact=True)
    assert_allclose(
        result.probs,
        compute_reference_step(term, guide if guided else image / 20, logits, spacing, nodata_mask),
        atol=1e-4,
    )


def test_guide_moves_boundary_on_uniform_image():
    truth = np.broadcast_to(np.arange(60) >= 30, (40, 60))
    logits, image = np.broadcast_to((np.arange(60) - 32.5) / 2, (40, 60)), np.zeros((40, 60), np.uint8)
    crf = CRF([Affinity(), Balance(12, 1)], 3)
    assert (refine(image, logits=logits, crf=crf).labels != truth).mean() > 0.03
    assert_array_equal(refine(image, logits=logits, crf=crf, guide=5.0 * truth).labels, truth)


def test_automatic_settings_add_contrast_for_guide(scene):
    term_types = [type(term) for term in refine(scene.image, probs=scene.probs, guide=scene.truth).crf.terms]
    assert (term_types.count(Contrast), term_types.count(Affinity)) == (1, 0)


def test_affinity_agrees_across_approximations_threads_and_tiles():
    rng = np.random.default_rng(0)
    logits = ndimage.gaussian_filter(rng.normal(0, 90, (5, 150, 170)), (0, 6, 6)).astype(np.float32)
    image = (40 * np.roll(logits, 2, 2).argmax(0) + rng.integers(0, 20, (150, 170))).astype(np.uint8)
    inputs = {"logits": logits, "crf": CRF([Affinity((2, 5), 0.5)], 3)}
    exact, serial, parallel = (
        refine(image, **inputs, **options) for options in ({"exact": True}, {"threads": 1}, {"threads": 3})
    )
    assert exact.changed > 0.01
    assert (serial.labels == exact.labels).mean() >= 0.999
    assert_array_equal(serial.probs, parallel.probs)
    assert_array_equal(refine_tiled(image, **inputs, exact=True, tile=50).labels, exact.labels)


def test_affinity_validates_inputs(scene):
    with pytest.raises(InputError, match="Affinity needs an image or a volume"):
        refine_points(np.arange(6.0), logits=np.arange(6.0) - 3, crf=CRF([Affinity()]))
    with pytest.raises(InputError, match="distances cannot be"):
        Affinity((4, 0))
    assert refine(scene.image, probs=scene.probs, crf=CRF([Affinity(1e9)]), spacing=(1e-6, 1e-6)).changed == 0
