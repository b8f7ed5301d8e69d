import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from crispseg.bokeh import Bokeh
from crispseg.segmenter import Preprocessing
from crispseg.segmenter.windows import compute_logit_strips
from tests.training.helpers import (
    NearestColorNetwork,
    create_color_segmenter,
    create_sample,
)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(32, 100))
def test_window_weights_sum_to_one(height, width, window):
    image = torch.rand(2, height, width)
    torch.testing.assert_close(torch.cat(list(compute_logit_strips(lambda part: part, image, window)), 1), image)


def test_windowed_bokeh_matches_untiled_bokeh():
    image, _ = create_sample(0, (150, 230))
    untiled = create_color_segmenter(bokeh=Bokeh(0.3, fusion=True), coarse=NearestColorNetwork())
    tiled = untiled.replace(network=NearestColorNetwork(), preprocessing=Preprocessing(window=64))
    np.testing.assert_allclose(tiled.logits(image), untiled.logits(image), atol=1e-5)
    np.testing.assert_array_equal(tiled.predict(image), untiled.predict(image))
    assert max(max(input_shape.shape) for input_shape in tiled.network.inputs) <= 64
