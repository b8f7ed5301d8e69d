"""Telling the slices of a volume from channels or labels, where a library's defaults have tagged them wrongly.

Without an `axes` entry, tifffile tags the first of three axes as color samples or as channels. nibabel puts the
channels of any 4-D array last.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from crispseg.core.scores import ScoreKind
from crispseg.io.lazy_array import sample_indices
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError
from crispseg.utils.types import Axis, Shape

_SAMPLE_SIZE = 64
_MIN_SLICE_CORRELATION = 0.6
"""The scores of adjacent slices correlate, while those of two labels compete."""
_MIN_COLOR_LEVEL = 64
_MAX_AMBIGUOUS_PLANE_COUNT = 16
"""Beyond this, an image is unlikely to have exactly as many labels as channels."""


def resolve_stack_axes(
    image: Raster, scores: Raster, kind: ScoreKind, *, channel_axis: Axis, label_axis: Axis
) -> tuple[Raster, Raster]:
    """Return both rasters with the channel axes under which they fit each other.

    `channel_axis` and `label_axis` override the files, unless they are "auto". The files' tags are kept if they fit.
    """
    images, planes = _list_axis_candidates(image, channel_axis), _list_axis_candidates(scores, label_axis)
    declared = images[0], planes[0]
    if len(images) == len(planes) == 1:
        return declared
    pairs = [pair for pair in product(images, planes) if _has_matching_axes(*pair)]
    pairs = [pair for pair in pairs if _list_shapes(pair[0]) & _list_shapes(pair[1])] or pairs
    flat_pair, volume_pair = (next((pair for pair in pairs if _get_rank(*pair) == rank), None) for rank in (2, 3))
    if flat_pair and volume_pair and scores.pixels.ndim == 3:
        return volume_pair if _are_slices(image, scores, kind) else flat_pair
    if kind == "labels" and not volume_pair:
        return declared
    return next(iter(pairs), declared)


def _list_axis_candidates(raster: Raster, axis: Axis) -> list[Raster]:
    """List the plausible channel axes of a file, with the declared one first."""
    rank, declared = raster.pixels.ndim, raster.channel_axis
    axes: list[Axis] = [declared]
    if axis != "auto":
        axes = [axis]
    elif raster.format == "tiff" and raster.indices is None and (rank, declared) in ((3, 0), (3, None), (4, 1)):
        axes.append(None if declared == 0 else 0)
    elif raster.format == "nifti" and rank == 4:
        axes.append(0)
    return [_set_channel_axis(raster, each) for each in axes]


def _set_channel_axis(raster: Raster, axis: Axis) -> Raster:
    if axis == raster.channel_axis:
        return raster
    raster = replace(raster, channel_axis=axis)
    if raster.format != "tiff":
        return raster
    spacing = raster.stack_spacing if len(raster.shape) == 3 else raster.spacing and raster.spacing[-2:]
    return replace(raster, has_alpha=raster.has_alpha and axis is not None, spacing=spacing)


def _get_rank(image: Raster, scores: Raster) -> int:
    return len(scores.shape if image.channel_axis == "auto" else image.shape)


def _list_shapes(raster: Raster) -> set[Shape]:
    """List the spatial shapes that a raster can have. An untagged array may have channels first or last."""
    shape = raster.shape
    shapes = {shape, shape[1:], shape[:-1]} if raster.channel_axis == "auto" else {shape}
    return {each for each in shapes if len(each) in (2, 3)}


def _has_matching_axes(image: Raster, scores: Raster) -> bool:
    """Whether both can be 2-D, or both volumes of the same depth."""
    is_reversed = image.format != scores.format and image.shape == scores.shape[::-1]
    return is_reversed or any(left[:-2] == right[:-2] for left, right in product(*map(_list_shapes, (image, scores))))


def _are_slices(image: Raster, scores: Raster, kind: ScoreKind) -> bool:
    """Whether (N, h, w) scores describe the N slices of a volume, and not a 2-D image with N channels."""
    plane_count, *shape = scores.pixels.shape
    if image.channel_axis is None or plane_count > _MAX_AMBIGUOUS_PLANE_COUNT:
        return True
    indices = [sample_indices(size, min(size, _SAMPLE_SIZE)) for size in scores.pixels.shape]
    planes = (
        np.nan_to_num(scores.pixels.read_indices(indices).astype(np.float32)).clip(-1e6, 1e6).reshape(plane_count, -1)
    )
    if kind == "labels":
        if plane_count not in (3, 4) or scores.channel_axis != 0:
            return True
        if (planes == planes[0]).all() or (planes.sum(axis=0) == 1).all():
            return False
        if planes.max() < _MIN_COLOR_LEVEL or not np.isin(planes, (0, planes.max())).all():
            return bool(planes.max() < _MIN_COLOR_LEVEL)
    else:
        centered = planes - planes.mean(axis=1, keepdims=True)
        if (centered[1:] * centered[:-1]).sum() <= _MIN_SLICE_CORRELATION * np.square(centered[1:]).sum():
            return False
    raise InputError(
        f"{image.path} and {scores.path} both hold {plane_count} planes of {tuple(shape)}, which may be channels or "
        f"slices. Pass channel_axis=none for a volume, or channel_axis=0 for a 2-D image with {plane_count} channels.",
        parameter="channel_axis",
    )
