"""The files of instances: reading the arguments of `refine_instances`, and writing its masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from crispseg.core.detections import Region
from crispseg.core.letterbox import Letterbox
from crispseg.core.scores import ScoreKind
from crispseg.io.alignment import align_raster
from crispseg.io.inputs import read_image_arguments, read_refine_arguments
from crispseg.io.lazy_array import LazyArray, get_window_shape
from crispseg.io.npy import write_npy
from crispseg.io.orientation import Orientation, orient_letterbox
from crispseg.io.raster import ORIENTATIONS, Raster
from crispseg.io.reading import open_raster, wrap_read_errors
from crispseg.io.text import read_json, read_text, wrap_format_errors
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError
from crispseg.utils.types import Shape, Window

_NUMPY_SUFFIXES = (".npy", ".npz")
_KEYS = {
    "masks": ("masks", "mask"),
    "logits": ("logits", "masks"),
    "probs": ("probs", "probabilities", "masks"),
    "boxes": ("boxes",),
    "class_ids": ("class_ids", "labels"),
    "scores": ("scores",),
}


def read_instance_array(path: Path, name: str) -> np.ndarray:
    """Read the argument `name` from a .npy file, from its key in a .npz file, or from JSON or a table of numbers."""
    with wrap_read_errors(path), wrap_format_errors(path, f"an array of {name}"):
        if path.suffix.lower() == ".json":
            return np.array(read_json(path), float)
        if path.suffix.lower() not in _NUMPY_SUFFIXES:
            rows = [line.replace(",", " ").split() for line in read_text(path).splitlines() if line.strip()]
            return np.array(rows, float) if name == "boxes" else np.array(rows, float).ravel()
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            keys = loaded.files if len(loaded.files) == 1 else [key for key in _KEYS[name] if key in loaded.files]
            if not keys:
                raise InputError(f"{path} holds the arrays {', '.join(loaded.files)}, but none is named {name}.")
            return np.asarray(loaded[keys[0]])


def read_instance_arguments(
    image: Raster,
    name: Literal["masks", "logits", "probs"],
    path: Path,
    boxes: np.ndarray | None,
    letterbox: Letterbox,
    orientation: Orientation,
) -> dict[str, Any]:
    """Read `image` and the instances in `path`, aligned with it. The result also has `boxes` and `letterbox`."""
    if path.suffix.lower() not in _NUMPY_SUFFIXES:
        header = open_raster(path)
        is_one_plane = header.format == "bitmap" or header.palette is not None or header.pixels.ndim == len(image.shape)
        is_id_image = name == "masks" and is_one_plane
        kind: ScoreKind = "labels" if is_id_image else "logits" if name == "logits" else "probs"
        unknown = None if is_id_image else "auto"
        arguments = read_refine_arguments(
            image, kind, path, letterbox=letterbox, score_orientation=orientation, unknown=unknown
        )
        common = {key: arguments.get(key) for key in ("image", "channel_axis", "spacing", "nodata", "letterbox")}
        return {**common, name: arguments[kind], "boxes": boxes}
    values = read_instance_array(path, name)
    values = values[:, 0] if values.ndim == len(image.shape) + 2 and values.shape[1] == 1 else values
    if values.size and values.ndim in (len(image.shape), len(image.shape) + 1) and image.format != "array":
        raster = Raster(path, "array", LazyArray.from_array(values), 0 if values.ndim > len(image.shape) else None)
        is_full_size = sorted(raster.shape) == sorted(image.shape)
        if boxes is not None and not is_full_size and image.orientation != 1 and orientation == "auto":
            raise InputError(
                f"{image.path} has the EXIF orientation {image.orientation}, and boxes do not show whether it was "
                "applied. Pass score_orientation=displayed if they describe the photo as a viewer displays it, or "
                "score_orientation=stored if they describe the stored pixels, as Pillow reads them.",
                parameter="score_orientation",
            )
        if (aligned := align_raster(raster, image, orientation=orientation)) is not raster:
            values = np.asarray(aligned.pixels)
            values = values[None] if aligned.channel_axis is None else np.moveaxis(values, int(aligned.channel_axis), 0)
        if aligned.orientation != 1 and boxes is not None:
            boxes = _orient_boxes(boxes, image)
        if aligned.orientation != 1 and not is_full_size and (boxes is None or letterbox is not None):
            union = replace(aligned, pixels=LazyArray.from_array(values.max(axis=0)), channel_axis=None)
            letterbox = orient_letterbox(letterbox, "logits" if name == "logits" else "probs", union, image)
    return {**read_image_arguments(image), name: values, "boxes": boxes, "letterbox": letterbox}


def write_instance_masks(path: Path, regions: Sequence[Region], shape: Shape) -> None:
    """Write `regions` as an (N, *shape) bool .npy file, without holding that array in memory."""

    def read_window(window: Window) -> np.ndarray:
        masks = np.zeros(get_window_shape(window), bool)
        for mask, region in zip(masks, regions[window[0]], strict=True):
            if (part := region.crop(window[1:])).mask.size:
                mask[part.window] = part.mask
        return masks

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        write_npy(file, LazyArray((len(regions), *shape), np.dtype(bool), read_window, (1, *shape)))


def _orient_boxes(boxes: np.ndarray, image: Raster) -> np.ndarray:
    """Move (N, 4) `boxes` from the stored pixels of `image` to the displayed ones."""
    if boxes.shape[-1:] != (4,):
        return boxes  # `refine_instances` reports the shape.
    is_transposed, *flips = ORIENTATIONS[image.orientation]
    corners = boxes.reshape(-1, 2, 2)[..., :: -1 if is_transposed else 1]
    return np.where(flips[::-1], np.array(image.shape[::-1]) - corners[:, ::-1], corners).reshape(-1, 4)
