"""Matching the axis order of two files of which one is medical, if their geometries do not determine it.

nibabel's arrays are (x, y, z), while those of SimpleITK and nnU-Net are (z, y, x).
"""

from dataclasses import replace

import numpy as np

from crispseg.io.edge_evidence import select_aligned_raster
from crispseg.io.lazy_array import LazyArray
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError
from crispseg.utils.types import Shape

_NNUNET_KEYS = ("probabilities", "softmax")
_MAX_STRIDE_RATIO = 0.1


def match_axis_order(raster: Raster, image: Raster, *, is_mask: bool) -> Raster:
    """Reverse the spatial axes of `raster` if its format, its shape or the edges of `image` show that it needs it."""
    # The .pkl file only identifies nnU-Net's output. It is never loaded, because unpickling can run code.
    if raster.key in _NNUNET_KEYS and raster.path.with_suffix(".pkl").is_file():
        return _match_nnunet_axes(raster, image)
    if not (image.is_medical or raster.format == "nifti"):
        return raster
    if raster.is_medical and len(image.shape) == 2 and len(raster.shape) == 3 and 1 in raster.shape:
        axis = raster.shape.index(1)
        raster = raster.transform_grid(lambda array: array.drop_axis(axis))
    if raster.is_medical and image.is_medical and raster.format != image.format:
        raster = _reverse_axes(raster)
    layouts = _list_channel_layouts(raster, len(image.shape))
    if not layouts:
        return raster
    direct, reverse = (
        min(candidates, key=lambda candidate: _compute_stride_ratio(candidate.shape, image.shape))
        for candidates in (layouts, [_reverse_axes(layout) for layout in layouts])
    )
    direct_ratio, reverse_ratio = (_compute_stride_ratio(each.shape, image.shape) for each in (direct, reverse))
    if reverse_ratio > min(_MAX_STRIDE_RATIO, direct_ratio + 1e-9):
        return raster
    if reverse_ratio < direct_ratio - 1e-9:
        return reverse
    # Both orders fit. Without clear evidence the array has the image's order, unless it has nnU-Net's key.
    if raster.is_medical and image.is_medical:
        return raster
    selected = select_aligned_raster(image, [direct, reverse], is_mask=is_mask)
    if selected is None and raster.key in _NNUNET_KEYS and image.format == "nifti":
        raise InputError(
            f"{raster.path} may be nnU-Net's output in (z, y, x) order or have the (x, y, z) order of {image.path}: "
            "both fit its shape. Keep nnU-Net's .pkl file beside it, or save your own array as .npy or NIfTI."
        )
    return reverse if selected is reverse else raster


def _match_nnunet_axes(raster: Raster, image: Raster) -> Raster:
    """nnU-Net saves (L, z, y, x) at the image's size, and (L, 1, y, x) for a 2-D image."""
    from crispseg.io.text import read_json

    pixels = raster.pixels
    is_2d = len(image.shape) == 2 and pixels.ndim == 4 and pixels.shape[1] == 1
    scores = replace(raster, pixels=pixels.drop_axis(1) if is_2d else pixels, channel_axis=0)
    if image.format == "nifti":
        scores = _reverse_axes(scores)
        plans_path = raster.path.with_name("plans.json")
        reader = read_json(plans_path).get("image_reader_writer", "") if plans_path.is_file() else ""
        if reader.endswith("WithReorient") and image.geometry is not None:
            scores = _reorient_from_ras(scores, image.geometry.affine)
    if image.channel_axis != "auto" and scores.shape != image.shape:
        raise InputError(
            f"{raster.path} is nnU-Net's output for the shape {scores.shape}, but {image.path} has {image.shape}. "
            "nnU-Net v1 crops its scores, and only its pickle says where. Pass its predicted mask as labels=.",
            parameter="labels",
        )
    return scores


def _reorient_from_ras(raster: Raster, affine: np.ndarray) -> Raster:
    """Undo the reorientation of an array with `affine` to the closest RAS axes."""
    from nibabel import io_orientation

    ras_axes, directions = io_orientation(affine).astype(int).T.tolist()

    def reorient_array(array: LazyArray) -> LazyArray:
        array = array.transpose([*ras_axes, *range(3, array.ndim)])
        for axis, direction in enumerate(directions):
            array = array.flip(axis) if direction < 0 else array
        return array

    return raster.transform_grid(reorient_array)


def _list_channel_layouts(raster: Raster, rank: int) -> list[Raster]:
    """List the choices of a channel axis that leave `rank` spatial axes."""
    if raster.channel_axis != "auto":
        layouts = [raster]
    else:
        is_batched = raster.pixels.ndim == rank + 2 and raster.pixels.shape[0] == 1
        pixels = raster.pixels.drop_axis(0) if is_batched else raster.pixels
        layouts = [replace(raster, pixels=pixels, channel_axis=axis) for axis in (None, 0, -1)]
    return [layout for layout in layouts if len(layout.shape) == rank]


def _reverse_axes(raster: Raster) -> Raster:
    rank = len(raster.shape)
    return raster.transform_grid(lambda array: array.transpose([*range(rank)[::-1], *range(rank, array.ndim)]))


def _compute_stride_ratio(shape: Shape, image_shape: Shape) -> float:
    """Return the log ratio of the largest to the smallest stride. It is 0 if `shape` has the image's proportions."""
    return float(np.ptp(np.log(np.divide(image_shape, shape))))
