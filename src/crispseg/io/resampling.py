"""Lazy resampling of a raster onto a parallel grid."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import ceil

import numpy as np

from crispseg.core.separable import Taps
from crispseg.io.lazy_array import LazyArray, get_window_shape
from crispseg.io.nodata import merge_masks
from crispseg.io.raster import Raster
from crispseg.utils.types import Shape, Window

type Extent = tuple[float, float]
"""The two ends of an axis of the new grid, in source coordinates where pixel `i` spans `i` to `i + 1`."""

_MIN_SCORE = -1e30
"""Replaces -inf, which a weight of 0 would turn into NaN."""


def resample_raster(raster: Raster, extents: Sequence[Extent], shape: Shape, *, is_mask: bool) -> Raster:
    """Apply `resample_array` to every array of `raster`."""
    pixels = resample_array(raster.move_channels_last().pixels, raster.nodata_mask, extents, shape, is_mask=is_mask)
    return replace(raster.transform_grid(lambda array: _resample_nearest(array, extents, shape)), pixels=pixels)


def resample_array(
    array: LazyArray, nodata_mask: LazyArray | None, extents: Sequence[Extent], shape: Shape, *, is_mask: bool
) -> LazyArray:
    """Resample the leading axes to `shape`: masks by nearest neighbor, and scores linearly without their nodata.

    The dtype is kept, and pixels outside the source repeat its edge.
    """
    resampled = _resample_nearest(array, extents, shape)
    is_whole_pixel_shift = all(
        abs(stop - start - size) < 1e-3 and abs(start - round(start)) < 1e-3
        for (start, stop), size in zip(extents, shape, strict=True)
    )
    if is_mask or is_whole_pixel_shift:
        return resampled

    def read_window(window: Window) -> np.ndarray:
        return _interpolate_linear(array, nodata_mask, _compute_centers(extents, shape, window), window[len(shape) :])

    return replace(resampled, fetch=read_window)


def resize_nearest(array: LazyArray, shape: Shape) -> LazyArray:
    """Resize an array without channels by nearest neighbor."""
    return array if array.shape == shape else _resample_nearest(array, [(0, size) for size in array.shape], shape)


def _resample_nearest(array: LazyArray, extents: Sequence[Extent], shape: Shape) -> LazyArray:
    rank = len(shape)

    def read_window(window: Window) -> np.ndarray:
        if 0 in get_window_shape(window):
            return np.empty(get_window_shape(window), array.dtype)
        centers = _compute_centers(extents, shape, window)
        indices = [
            np.floor(axis).astype(np.intp).clip(0, size - 1) for axis, size in zip(centers, array.shape, strict=False)
        ]
        values = array[(*(slice(axis[0], axis[-1] + 1) for axis in indices), *window[rank:])]
        for axis, axis_indices in enumerate(indices):
            values = values.take(axis_indices - axis_indices[0], axis)
        return values

    block_shape = array.block_shape
    if block_shape is not None:
        axes = zip(block_shape, extents, shape, strict=False)
        spatial = (min(size, ceil(block * size / (stop - start))) for block, (start, stop), size in axes)
        block_shape = (*spatial, *block_shape[rank:])
    return LazyArray((*shape, *array.shape[rank:]), array.dtype, read_window, block_shape, array.storage_order)


def open_outside_mask(source_shape: Shape, extents: Sequence[Extent], shape: Shape) -> LazyArray | None:
    """Return the pixels of the new grid that the source does not cover, or None if it covers all of them.

    Coarse pixels seldom add up to the size of the new grid, so an edge that is short by less than one source pixel
    counts as covered if that source pixel is larger than a new one.
    """
    centers = _compute_centers(extents, shape, tuple(slice(0, size) for size in shape))
    is_outside = []
    for axis_centers, (start, stop), source_size in zip(centers, extents, source_shape, strict=True):
        margin = max(0.0, 1 - (stop - start) / len(axis_centers)) + 1e-6
        is_outside.append((axis_centers < -margin) | (axis_centers > source_size + margin))
    if not any(axis.any() for axis in is_outside):
        return None

    def read_window(window: Window) -> np.ndarray:
        parts = (axis[axis_slice] for axis, axis_slice in zip(is_outside, window, strict=True))
        return reduce(np.logical_or, np.meshgrid(*parts, indexing="ij", sparse=True))

    return LazyArray(shape, np.dtype(bool), read_window)


def fill_outside(raster: Raster, outside_mask: LazyArray, *, with_zeros: bool) -> Raster:
    """Mark the pixels of `outside_mask` as nodata, or set them to 0."""
    if not with_zeros:
        return replace(raster, nodata_mask=merge_masks(raster.nodata_mask, outside_mask))

    def fill_array(array: LazyArray) -> LazyArray:
        def read_window(window: Window) -> np.ndarray:
            values = array.fetch(window).copy()
            values[outside_mask[window[: outside_mask.ndim]]] = 0
            return values

        return replace(array, fetch=read_window)

    return raster.transform_grid(fill_array)


def _compute_centers(extents: Sequence[Extent], shape: Shape, window: Window) -> list[np.ndarray]:
    return [
        start + (np.arange(axis_slice.start, axis_slice.stop) + 0.5) * ((stop - start) / size)
        for (start, stop), size, axis_slice in zip(extents, shape, window, strict=False)
    ]


def _interpolate_linear(
    source: LazyArray, nodata_mask: LazyArray | None, centers: list[np.ndarray], channel_window: Window
) -> np.ndarray:
    axis_taps = [Taps.create_interpolation(axis - 0.5, size) for axis, size in zip(centers, source.shape, strict=False)]
    window = tuple(slice(int(taps.index[0, 0]), int(taps.index[-1, -1]) + 1) for taps in axis_taps)

    def interpolate_values(values: np.ndarray) -> np.ndarray:
        for axis, (taps, axis_slice) in enumerate(zip(axis_taps, window, strict=True)):
            indices, weights = (
                taps.index.T - axis_slice.start,
                taps.weight.T.reshape(2, -1, *[1] * (values.ndim - axis - 1)),
            )
            values = values.take(indices[0], axis) * weights[0] + values.take(indices[1], axis) * weights[1]
        return values

    values = np.maximum(source[window + channel_window], np.float32(_MIN_SCORE), dtype=np.float32)
    if nodata_mask is None:
        values = interpolate_values(values)
    else:
        is_valid = ~nodata_mask[window].reshape(get_window_shape(window) + (1,) * len(channel_window))
        total_weights = interpolate_values(is_valid.astype(np.float32))
        values = interpolate_values(np.where(is_valid, values, 0)) / np.maximum(total_weights, 1e-12)
    with np.errstate(over="ignore"):
        return (values if source.dtype.kind == "f" else values.round()).astype(source.dtype)
