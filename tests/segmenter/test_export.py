import json

import numpy as np
import pytest

from crispseg.bokeh import Bokeh
from crispseg.utils.errors import InputError
from tests.training.helpers import (
    LABELS,
    create_sample,
    create_tiny_network,
    create_tiny_segmenter,
)


@pytest.mark.parametrize("name", ["bisenet", "hyperseg-s", "dinov2-linear"])
def test_onnx_logits_match_at_another_size(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    segmenter, (image, _) = create_tiny_segmenter(name), create_sample(0, (90, 201))
    segmenter.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(["logits"], {"images": image.transpose(2, 0, 1)[None] / np.float32(255)})
    np.testing.assert_allclose(logits[0], segmenter.logits(image), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"])["names"] == list(LABELS.names)


def test_export_rejects_bokeh_model(tmp_path):
    with pytest.raises(InputError, match="two passes"):
        create_tiny_segmenter(bokeh=Bokeh(0.5), coarse=create_tiny_network()).export_onnx(tmp_path / "model.onnx")
