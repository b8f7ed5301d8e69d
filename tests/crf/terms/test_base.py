"""Behavior that `Contrast` and `Superpixels` have in common."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import CRF, Contrast, InputError, Smoothness, Superpixels, refine, refine_points
from tests.crf.terms.helpers import (
    MARGINALS,
)


@pytest.mark.parametrize(
    "term", [Contrast(), Contrast().with_guide(), Superpixels(30, 3, "mean"), Superpixels(9, 1, "potts")]
)
def test_nodata_pixels_neither_send_nor_receive(scene, term):
    nodata_mask = np.arange(32) + np.zeros((24, 1)) >= 20
    other = np.where(nodata_mask, scene.probs[::-1], scene.probs)
    first, second = (
        refine(scene.image, probs=p, nodata=nodata_mask, crf=CRF([term])).probs for p in (scene.probs, other)
    )
    assert_allclose(first[:, ~nodata_mask], second[:, ~nodata_mask], atol=1e-6)
    assert_allclose(first[:, nodata_mask], scene.probs[:, nodata_mask], atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (3, 5, 6)])
@pytest.mark.parametrize("term", [Contrast(radius=2), Superpixels(4), Superpixels(form="potts")])
def test_degenerate_shapes_preserve_uniform_labels(shape, term):
    logits = np.stack([np.zeros(shape), np.full(shape, 2)])
    result = refine(np.zeros(shape), logits=logits, crf=CRF([term]), channel_axis=None, label_axis=0)
    assert_array_equal(result.labels, np.ones(shape))
    assert np.isfinite(result.probs).all()


def test_marginals_are_identical_for_any_thread_count():
    rng = np.random.default_rng(0)
    image, logits = rng.integers(0, 256, (300, 330, 3), np.uint8), rng.normal(0, 2, (3, 30, 33))
    crf = CRF([Contrast(), Superpixels(), Superpixels(form="potts")], 2)
    assert_array_equal(*(refine(image, logits=logits, crf=crf, threads=count).probs for count in (1, 3)))


def test_settings_round_trip_through_file(tmp_path):
    crf = CRF([Contrast(1, (5, 6, 7)).with_guide(), Superpixels(50, 2, "potts", floor=1)])
    crf.save(tmp_path / "crf.json")
    assert CRF.load(tmp_path / "crf.json") == crf
    assert len(repr(crf)) < 500


def test_auxiliary_inputs_add_terms_or_raise(scene):
    crf = refine(scene.image, probs=scene.probs, segments=scene.truth, guide=scene.truth).crf
    assert {Contrast, Superpixels} <= {type(term) for term in crf.terms}
    with pytest.raises(InputError, match="no Superpixels term"):
        refine(scene.image, probs=scene.probs, segments=scene.truth, crf=CRF([Smoothness(1, 1)]))


@pytest.mark.parametrize(
    ("term", "inputs", "message"),
    [
        (Superpixels(), {"segments": np.zeros((32, 24))}, "one id for each pixel"),
        (Superpixels(), {"segments": np.full((24, 32), 0.5)}, "fractional"),
        (Contrast(), {"guide": np.zeros((4, 12, 16))}, "K features for each pixel"),
        (Contrast(), {"guide": np.full((24, 32), np.nan)}, "NaN"),
        (Contrast().with_guide(), {"guide": np.zeros((24, 32))}, "its own guide network"),
        (Contrast().with_guide(bands=1), {}, "made for other images"),
        (Contrast(1, (5, 5)), {}, "2 values"),
    ],
)
def test_invalid_inputs_raise(scene, term, inputs, message):
    with pytest.raises(InputError, match=message):
        refine(scene.image, probs=scene.probs, crf=CRF([term]), **inputs)


@pytest.mark.parametrize("term", [Contrast(), Superpixels()])
def test_point_input_raises(term):
    with pytest.raises(InputError, match="points"):
        refine_points(np.arange(4), probs=MARGINALS, crf=CRF([term]))
