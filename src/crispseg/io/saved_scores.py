"""The file of `--save-logits`: a .npy array, followed by a .npz archive of the other inputs of the prediction.

`numpy.load` reads the array and ignores what follows. One file is replaced atomically, and cannot lose a sidecar.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from crispseg.core.detections import Detections, Region
from crispseg.core.value_range import ValueRange, parse_value_range
from crispseg.io.lazy_array import LazyArray
from crispseg.io.npy import read_header, write_npy
from crispseg.io.reading import wrap_read_errors
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath, Shape

_VERSION_KEY, _VERSION = "crispseg_scores_version", 1


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """The arguments of `refine`, besides the logits, that a model's prediction depends on."""

    image_shape: Shape
    """(H, W, C), with the channel count that the model takes."""
    spacing: tuple[float, ...] | None
    value_range: ValueRange | None
    guide: np.ndarray | None
    detections: Detections | None


def write_scores(path: FilePath, arguments: Mapping[str, Any]) -> None:
    """Write the result of `Segmenter.refine_arguments`, without the image. Logits and guide are stored as float16."""
    arrays: dict[str, Any] = {_VERSION_KEY: _VERSION, "image_shape": np.atleast_3d(arguments["image"]).shape}
    if (spacing := arguments.get("spacing")) is not None:
        arrays["spacing"] = spacing
    if arguments.get("value_range") is not None:
        value_range = parse_value_range(arguments["value_range"])
        arrays["value_range"] = (value_range.low, value_range.high, *(value_range.clip_limits or ()))
    if (guide := arguments.get("guide")) is not None:
        arrays["guide"] = np.asarray(guide, np.float16)
    if (detections := arguments.get("detections")) is not None:
        arrays |= _encode_detections(detections)
    archive = BytesIO()
    np.savez(archive, allow_pickle=False, **arrays)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        write_npy(file, LazyArray.from_array(np.asarray(arguments["logits"], np.float16)))
        file.write(archive.getbuffer())


def read_model_inputs(path: Path) -> ModelInputs | None:
    """Read what `write_scores` appended to a .npy file, or return None for any other file."""
    with wrap_read_errors(path), path.open("rb") as file:
        if file.read(6) != b"\x93NUMPY":
            return None
        file.seek(0)
        shape, _, dtype = read_header(file, path)
        file.seek(prod(shape) * dtype.itemsize, 1)
        if file.read(2) != b"PK":
            return None
        with np.load(BytesIO(b"PK" + file.read()), allow_pickle=False) as archive:
            arrays = dict(archive)
        if _VERSION_KEY not in arrays:
            return None
        if arrays[_VERSION_KEY] > _VERSION:
            raise InputError(f"{path} was written by a newer crispseg. Upgrade crispseg, or predict again.")
        limits = arrays["value_range"].tolist() if "value_range" in arrays else None
        return ModelInputs(
            tuple(arrays["image_shape"].tolist()),
            tuple(arrays["spacing"].tolist()) if "spacing" in arrays else None,
            limits and ValueRange(limits[0], limits[1], (limits[2], limits[3]) if limits[2:] else None),
            arrays.get("guide"),
            _decode_detections(arrays) if "boxes" in arrays else None,
        )


def _encode_detections(detections: Detections) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {
        "boxes": detections.boxes,
        "class_ids": detections.class_ids,
        "detection_scores": detections.scores,
    }
    for index, region in enumerate(detections.regions):
        if region is not None:
            arrays[f"mask_{index}"] = region.mask
            arrays[f"origin_{index}"] = np.array([axis_slice.start for axis_slice in region.window])
    return arrays


def _decode_detections(arrays: Mapping[str, np.ndarray]) -> Detections:
    detections = Detections(arrays["boxes"], arrays["class_ids"], arrays["detection_scores"])
    regions = [
        Region.from_mask(arrays[f"mask_{index}"], arrays[f"origin_{index}"].tolist())
        if f"mask_{index}" in arrays
        else None
        for index in range(len(detections))
    ]
    return detections.with_regions(regions, tuple(arrays["image_shape"][:2].tolist()) if any(regions) else None)
