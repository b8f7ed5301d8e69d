import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from crispseg.bokeh import Bokeh, dim_background
from crispseg.data import open_dataset, survey
from crispseg.segmenter import Segmenter
from crispseg.utils.errors import InputError
from tests.training.helpers import LABELS, NearestColorNetwork, create_sample


def create_bokeh_segmenter(**options):
    return Segmenter(
        NearestColorNetwork(), LABELS, bokeh=Bokeh(0.8, **options), coarse=NearestColorNetwork(), precision="fp32"
    )


def get_last_input(network):
    return network.inputs[-1][0].permute(1, 2, 0).numpy()


def test_dim_background_matches_formula():
    image, background = np.full((2, 2, 3), 200.0), np.array([[True, True], [True, False]])
    dimmed = dim_background(image, background, background_rate=0.7481)
    np.testing.assert_allclose(dimmed[background], 87.785, rtol=1e-6)
    assert (dimmed[1, 1] == 200).all()
    assert (image == 200).all()
    rounded = dim_background(image.astype(np.uint8), background, background_rate=0.7481)
    assert (rounded.dtype, rounded[0, 0, 0]) == (np.uint8, 88)


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 30), st.integers(0, 35))
def test_shrink_matches_erosion_for_arrays_and_tensors(seed, height, width, margin):
    background = np.random.default_rng(seed).random((height, width)) > 0.01
    image = np.ones((height, width), np.float32)
    eroded = ndimage.minimum_filter(background, 2 * margin + 1, mode="constant", cval=True)
    for convert in (np.asarray, torch.from_numpy):
        dimmed = dim_background(convert(image), convert(background), background_rate=0.5, margin=margin)
        np.testing.assert_allclose(dimmed, 1 - 0.5 * background.mean() * eroded, rtol=1e-6)


def test_shrink_radius_is_two_percent_of_diagonal():
    labels = np.zeros((360, 480), int)
    labels[100, 100] = 1
    assert (Bokeh(0.5, shrink=True).factors(labels) == 1).sum() == 25 * 25


def test_factors_ignore_padding_and_are_per_image():
    labels = np.array([[[0, 1, 0, 0]], [[0, 255, 0, 0]]])
    inside = np.array([[[True, True, False, False]]] * 2)
    factors = Bokeh(0.8, (0, 255)).factors(labels, inside)
    np.testing.assert_allclose(factors[:, 0], [[0.6, 1, 1, 1], [0.2, 0.2, 1, 1]], rtol=1e-6)


def test_camvid_background_rate_matches_paper(real_data):
    dataset = open_dataset(real_data / "CamVid", "train", "12")
    assert survey(dataset, images=False).background_rate == pytest.approx(0.0395, abs=5e-5)


def test_second_pass_receives_dimmed_background():
    (image, mask), segmenter = create_sample(0), create_bokeh_segmenter()
    segmenter.predict(image)
    np.testing.assert_allclose(get_last_input(segmenter.coarse), image / 255, rtol=1e-6)
    expected = dim_background(image / 255, mask == 0, background_rate=0.8)
    np.testing.assert_allclose(get_last_input(segmenter.network), expected, rtol=1e-5)


def test_oracle_dims_by_ground_truth():
    (image, _), (_, other), segmenter = create_sample(0), create_sample(1), create_bokeh_segmenter()
    segmenter.oracle_logits(image, other)
    expected = dim_background(image / 255, other == 0, background_rate=0.8)
    np.testing.assert_allclose(get_last_input(segmenter.network), expected, rtol=1e-5)
    assert not segmenter.coarse.inputs


def test_fusion_averages_probabilities_of_both_passes():
    image, _ = create_sample(0)
    passes = Segmenter(NearestColorNetwork(), LABELS, precision="fp32"), create_bokeh_segmenter()
    expected = sum(torch.from_numpy(one.logits(image)).softmax(0) for one in passes) / 2
    np.testing.assert_allclose(np.exp(create_bokeh_segmenter(fusion=True).logits(image)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Bokeh(74.8), "pass 0.748"),
        (lambda: Bokeh(0.5, ()), "empty"),
        (lambda: dim_background(np.ones((3, 4, 5)), np.ones((4, 5), bool), background_rate=0.5), "channels last"),
        (lambda: dim_background(np.ones((4, 5)), np.ones((4, 5), int), background_rate=0.5), "bool mask"),
        (lambda: Segmenter(NearestColorNetwork(), LABELS, bokeh=Bokeh(0.5)), "set together"),
        (lambda: create_bokeh_segmenter(background_ids=[255]), "none of them is a class"),
    ],
)
def test_bokeh_rejects_invalid_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
