"""ONNX export, verified with onnxruntime."""

import copy
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch

from crispseg.core.labels import LabelSet
from crispseg.nn import Network
from crispseg.segmenter.inputs import Preprocessing
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import CrispsegError, require_extra
from crispseg.utils.output_guard import protect_outputs

with require_extra("onnx", "Exporting to ONNX"):
    import onnxruntime
    import onnxscript  # noqa: F401  (torch's exporter needs it, but does not name the extra)

TOLERANCE = 1e-3
"""The maximum difference between onnxruntime's and torch's logits, relative to the largest logit."""

_TRACE_SHAPE = (2, 270, 410)
_TEST_SHAPES = ((1, 37, 53), (2, 150, 260))


def export_network(
    network: Network, labels: LabelSet, preprocessing: Preprocessing, path: Path, *, force: bool
) -> float:
    """Write a graph from (B, C, H, W) `images` in 0..1 to (B, L, H, W) `logits`, and return its maximum error."""
    with protect_outputs([path], force=force):
        network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
        program = _trace_network(network)
        program.model.metadata_props["labels"] = json.dumps(labels.to_dict())
        program.model.metadata_props["preprocessing"] = preprocessing.model_dump_json()
        with write_atomically(path) as temporary_path:
            program.save(temporary_path, external_data=False)
            return _verify_graph(temporary_path, network)


def _create_images(network: Network, batch_size: int, height: int, width: int) -> torch.Tensor:
    return torch.rand(batch_size, network.spec.channels, height, width, generator=torch.Generator().manual_seed(0))


def _trace_network(network: Network) -> torch.onnx.ONNXProgram:
    exporter_logger = logging.getLogger("torch.onnx")
    level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                (_create_images(network, *_TRACE_SHAPE),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error)[:500]
        raise CrispsegError(
            f"torch could not export {network.spec.name} on {network.spec.backbone}: {reason}"
        ) from error
    finally:
        exporter_logger.setLevel(level)
    assert program is not None
    return program


def _verify_graph(path: Path, network: Network) -> float:
    max_difference = 0.0
    for shape in _TEST_SHAPES:
        images = _create_images(network, *shape)
        with torch.no_grad():
            expected = network(images).numpy()
        try:
            session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
            difference = float(np.abs(session.run(None, {"images": images.numpy()})[0] - expected).max())
        except Exception as error:  # The errors of onnxruntime have no more specific base class.
            raise CrispsegError(
                f"onnxruntime cannot run the ONNX model, so it was discarded: {error!s:.500}"
            ) from error
        if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
            raise CrispsegError(
                f"The ONNX model's logits differ from torch's by {difference:.3g}, so it was discarded."
            )
        max_difference = max(max_difference, difference)
    return max_difference
