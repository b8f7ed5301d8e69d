import numpy as np
import pytest
import torch

from crispseg import CRF, Detector, ObjectCues
from crispseg.bokeh import Bokeh
from crispseg.core.labels import LabelSet
from crispseg.refinement import refine
from crispseg.segmenter import Preprocessing
from crispseg.utils.errors import InputError
from tests.training.helpers import (
    create_color_segmenter,
    create_sample,
    create_tiny_network,
    create_tiny_segmenter,
)

IMAGE, MASK = create_sample(0, (37, 53))


@pytest.mark.parametrize(
    ("settings", "input_shape"),
    [({"max_side": 75}, (50, 75)), ({"size": 60}, (60, 90)), ({"size": (64, 64)}, (64, 64)), ({"zoom": 2}, (200, 300))],
)
def test_predict_returns_image_size(settings, input_shape):
    (image, mask), segmenter = (
        create_sample(0, (100, 150)),
        create_color_segmenter(preprocessing=Preprocessing(**settings)),
    )
    assert segmenter.logits(image, coarse=True).shape == (3, *input_shape)
    assert (segmenter.predict(image) == mask).mean() > 0.98
    assert (segmenter.replace(crf="short-range").predict(image) == mask).mean() > 0.999


def test_crf_receives_undimmed_image():
    segmenter = create_tiny_segmenter(bokeh=Bokeh(1.0, (0, 1)), coarse=create_tiny_network(seed=1), crf="deeplab")
    expected = refine(IMAGE, logits=segmenter.logits(IMAGE), crf="deeplab")
    np.testing.assert_allclose(segmenter.refine(IMAGE).probs, expected.probs, atol=1e-6)


def test_bfloat16_logits_approximate_float32():
    exact = create_tiny_segmenter("bisenet")
    logits = exact.logits(IMAGE)
    np.testing.assert_allclose(exact.replace(precision="bf16").logits(IMAGE), logits, atol=0.03 * np.abs(logits).max())


def test_match_labels_uses_names_then_ids():
    assert create_color_segmenter().match_labels(LabelSet(["Bar", "sky", "Back_ground"])).tolist() == [2, 255, 0]
    assert create_color_segmenter().match_labels(LabelSet.numbered(3)).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="share no name"):
        create_color_segmenter().match_labels(LabelSet(["background", "cat", "dog"]))


def test_auto_precision_is_float32_on_bfloat16_hardware(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    segmenter = create_tiny_segmenter()
    np.testing.assert_array_equal(segmenter.replace(precision="auto").logits(IMAGE), segmenter.logits(IMAGE))


def test_match_labels_uses_synonyms():
    segmenter = create_color_segmenter().replace(labels=["aeroplane", "person", "car"])
    assert segmenter.match_labels(LabelSet(["Pedestrian", "Car", "airplane"])).tolist() == [2, 0, 1]


@pytest.mark.parametrize(("spec", "expected"), [(None, None), ("none", None), ("AUTO", "auto")])
def test_segmenter_parses_crf_keywords(spec, expected):
    assert create_color_segmenter(crf=spec).crf == expected


def test_crf_fitted_with_detector_is_dropped_with_it():
    detector = Detector(create_tiny_network("fpn", 2, width=8), ["disc", "bar"])
    fitted_crf = CRF([ObjectCues()], bias=(0, -20, -20))
    segmenter = create_color_segmenter(crf=fitted_crf, detector=detector)
    assert (segmenter.replace(detector=None).predict(IMAGE) == MASK).mean() > 0.99
    assert segmenter.with_detector(detector.replace(aliases={"bar": None})).crf == "auto"
    assert segmenter.with_detector(detector.replace(classes=["Bar", "Disc"])).crf == fitted_crf
    assert segmenter.replace(detector=None, crf=fitted_crf).crf == fitted_crf
    assert segmenter.replace(crf=CRF([ObjectCues()])).replace(detector=None).crf == CRF([ObjectCues()])
