"""A video whose frames are masks or mattes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from crispseg.core.labels import Color
from crispseg.io.mask_decoding.codes import pack_colors, unpack_color
from crispseg.io.raster import Raster
from crispseg.io.video import read_frames
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import compute_runs

_MAX_CHROMA_NOISE, _MAX_COLOR_COUNT = 24, 255
_MAX_PLATEAU_FRACTION = 0.002
_GRAY_CODE_STEP = 0x010101


def read_mask_frames(path: Path, kind: str, colors: dict[int, Color]) -> Iterator[Raster]:
    """Yield each frame as ids for `kind` "labels", or as one object's probability for "probs".

    The colors of a lossless video are numbered as they appear, with 0 for black, and are added to `colors`. A gray
    level of the frames before the first color is its own id, and keeps that id afterwards.
    """
    if kind == "logits":
        raise InputError(
            f"{path} is a video, which cannot hold logits. Pass it as probs= or as labels=.",
            parameter=("probs", "labels"),
        )
    _check_full_scale(path, kind)
    ids_by_code, has_colors = {0: 0}, False
    for raster, _ in read_frames(path, keep_gray_and_alpha=True):
        values = _reduce_channels(raster)
        if values.ndim == 3 and (raster.lossy or kind != "labels"):
            raise InputError(
                f"{path} is a color video, whose colors are not exact ids or probabilities. Save the masks as PNG "
                "files, as a .npy array or with a lossless codec such as FFV1."
            )
        if kind == "probs":
            values = values / np.float32(np.iinfo(values.dtype).max)
        elif raster.lossy:
            values = _threshold_levels(values, path)
        elif raster.channel_axis is not None and (values.ndim == 3 or has_colors):
            values, has_colors = _number_colors(raster.pixels[()], ids_by_code, path), True
            colors.update((label, unpack_color(code)) for code, label in ids_by_code.items())
        elif raster.channel_axis is not None:
            ids_by_code.update(
                (level * _GRAY_CODE_STEP, level) for level in np.unique(compute_runs(values)[0]).tolist()
            )
        yield replace(Raster.from_array(values, path), orientation=raster.orientation)


def _reduce_channels(raster: Raster) -> np.ndarray:
    """Return the opacity of a cutout, the levels of a gray frame, or else RGB."""
    values = raster.pixels[()]
    if values.ndim == 2:
        return values
    if values.shape[-1] == 4 and values[..., 3].min() < 255:
        return values[..., 3]
    red, green, blue = (values[..., channel].astype(np.int16) for channel in range(3))
    is_gray = max(np.abs(red - green).max(), np.abs(blue - green).max()) <= _MAX_CHROMA_NOISE * raster.lossy
    return values[..., 1] if is_gray else values[..., :3]


def _check_full_scale(path: Path, kind: str) -> None:
    """Raise `InputError` if levels that will be thresholded or scaled are dark in every frame, but not all 0."""
    maximum = 0
    for raster, _ in read_frames(path, keep_gray_and_alpha=True):
        values = _reduce_channels(raster)
        maximum = max(maximum, int(values.max()))
        if values.ndim == 3 or (kind == "labels" and not raster.lossy) or 2 * maximum > np.iinfo(values.dtype).max:
            return
    if maximum:
        raise InputError(
            f"{path} has gray levels up to {maximum}, so every pixel would be background. Class ids need a lossless "
            "codec such as FFV1, and must be passed as labels=. Otherwise make the object white.",
            parameter="labels",
        )


def _threshold_levels(levels: np.ndarray, path: Path) -> np.ndarray:
    """Convert a lossy black and white frame to 0 and 255."""
    levels = levels >> 8 * (levels.itemsize - 1)
    # A gray class, unlike a blurred edge, makes a peak in the histogram.
    histogram = np.bincount((levels[::2, ::2] >> 4).ravel(), minlength=16)
    if (peak := histogram[2:14].max()) > max(histogram[2:14].sum() / 3, _MAX_PLATEAU_FRACTION * histogram.sum(), 16):
        raise InputError(
            f"{path} is a lossy video with gray regions of {4 * peak:,} pixels, whose ids cannot be recovered. Save "
            "the masks as PNG files or with a lossless codec such as FFV1. If it is a matte, pass it as probs=.",
            parameter="probs",
        )
    return (levels > 127) * np.uint8(255)


def _number_colors(pixels: np.ndarray, ids_by_code: dict[int, int], path: Path) -> np.ndarray:
    run_codes, lengths = compute_runs(pack_colors(pixels[..., :3]))
    codes, inverse = np.unique(run_codes, return_inverse=True)
    new_codes = [code for code in codes.tolist() if code not in ids_by_code]
    if len(ids_by_code) + len(new_codes) > _MAX_COLOR_COUNT:
        raise InputError(f"{path} has over {_MAX_COLOR_COUNT} colors, so it is not a mask. Pass the frames first.")
    ids_by_code.update(zip(new_codes, sorted(set(range(256)) - set(ids_by_code.values())), strict=False))
    return (
        np.array([ids_by_code[code] for code in codes.tolist()], np.uint8)[inverse]
        .repeat(lengths)
        .reshape(pixels.shape[:2])
    )
