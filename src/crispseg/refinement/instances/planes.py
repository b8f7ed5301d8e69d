"""`Plane`: the scores of one instance and their position on the image, read one window at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, floor, prod
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, get_namespace, is_tensor
from crispseg.core.detections import Region
from crispseg.core.device_batching import read_batched
from crispseg.io.lazy_array import get_window_shape
from crispseg.utils.types import Shape, Window

type PlaneKind = Literal["masks", "probs", "logits"]

type Extent = tuple[tuple[float, float], ...]
"""A (start, stop) in pixels of the image, for each spatial axis."""

MAX_LOGIT = 12.0
_MAX_CELL_VALUE = 65535.0
"""Replaces infinite logits before interpolation, where a weight of 0 would turn them into NaN."""


@dataclass(frozen=True, eq=False)
class Plane:
    """Cells that span `extent`, which may reach beyond the image. Everything outside it is background."""

    cells: DeviceArray
    """A view of the caller's array, wherever possible."""
    kind: PlaneKind
    extent: Extent
    threshold: float
    """The value of `cells` above which a pixel belongs to the instance."""
    scale: float = 1.0
    """The value that stands for a probability of 1, in masks and probabilities."""

    @classmethod
    def from_region(cls, region: Region) -> Self:
        return cls(region.mask, "masks", tuple((side.start, side.stop) for side in region.window), 0.5)

    @cached_property
    def cell_sizes(self) -> list[float]:
        """The size of a cell in pixels, for each axis."""
        return [
            (stop - start) / max(count, 1) for (start, stop), count in zip(self.extent, self.cells.shape, strict=True)
        ]

    @property
    def is_pixel_aligned(self) -> bool:
        return all(size == 1 and start % 1 == 0 for size, (start, _) in zip(self.cell_sizes, self.extent, strict=True))

    @property
    def is_binary_mask(self) -> bool:
        """Whether `read_window` returns a bool mask."""
        return self.kind == "masks" and self.is_pixel_aligned

    def crop(self, cell_window: Window) -> Self:
        """Keep the cells in `cell_window`, whose slices have a start and a stop."""
        extent = tuple(
            (start + side.start * size, start + side.stop * size)
            for (start, _), side, size in zip(self.extent, cell_window, self.cell_sizes, strict=True)
        )
        return type(self)(self.cells[cell_window], self.kind, extent, self.threshold, self.scale)

    def find_cells(self, extent: Extent, margin: float = 0.0) -> Window:
        """Find the cells that overlap `extent` after it has grown by `margin` cells."""
        axes = zip(extent, self.extent, self.cell_sizes, self.cells.shape, strict=True)
        return tuple(
            _clip_side(floor((start - origin) / size - margin), ceil((stop - origin) / size + margin), count)
            for (start, stop), (origin, _), size, count in axes
        )

    def find_support(self, shape: Shape) -> Window | None:
        """Find the bounding window of the foreground in an image of `shape`, or None if there is no foreground."""
        if 0 in self.cells.shape or 0 in self.cell_sizes:
            return None
        plane = self
        # Each axis reads only the cells that the earlier ones have kept.
        for axis in range(len(shape)):
            other_axes = tuple(other for other in range(len(shape)) if other != axis)
            if is_tensor(plane.cells):
                maxima = read_batched(_find_maxima, plane.cells, other_axes)
            else:
                maxima = plane.cells.max(other_axes)
            indices = np.flatnonzero(maxima > self.threshold)
            if not len(indices):
                return None
            window = [slice(0, count) for count in plane.cells.shape]
            window[axis] = slice(int(indices[0]), int(indices[-1]) + 1)
            plane = plane.crop(tuple(window))
        support = tuple(
            _clip_side(floor(start), ceil(stop), size) for (start, stop), size in zip(plane.extent, shape, strict=True)
        )
        return support if prod(get_window_shape(support)) else None

    def read_window(self, window: Window, shape: Shape) -> DeviceArray:
        """Read a `window` of an image of `shape`: a bool mask if `is_binary_mask`, and otherwise float32 logits.

        The logits are 0 at the threshold. The cells must be on the host.
        """
        plane = self.crop(self.find_cells(tuple((side.start, side.stop) for side in window), 1))
        background = -MAX_LOGIT if self.kind == "logits" else 0.0
        if self.is_pixel_aligned:
            source = tuple(slice(int(start), int(stop)) for start, stop in plane.extent)
            cells = plane.cells > self.threshold if self.kind == "masks" else np.asarray(plane.cells, np.float32)
            values = paste_window(cells, source, window, background)
            if self.kind == "masks":
                return values
        else:
            cells = np.asarray(plane.cells, np.float32).clip(-_MAX_CELL_VALUE, _MAX_CELL_VALUE)
            values = apply_matrices(cells - background, plane.create_interpolation(window, shape)) + background
        if self.kind == "logits":
            return (values - self.threshold).clip(-MAX_LOGIT, MAX_LOGIT)
        probs, threshold = (values / self.scale).clip(1e-6, 1 - 1e-6), self.threshold / self.scale
        return np.log(probs / (1 - probs) * ((1 - threshold) / threshold)).clip(-MAX_LOGIT, MAX_LOGIT)

    def create_interpolation(self, window: Window, shape: Shape) -> list[NDArray[np.float32]]:
        """Create a (pixels, cells) matrix for each axis of a `window` of an image of `shape`.

        It interpolates linearly toward a border of zeros, as Mask R-CNN does, except at the image's edges.
        """
        matrices = []
        axes = zip(window, self.extent, self.cell_sizes, self.cells.shape, shape, strict=True)
        for side, (start, stop), cell_size, count, size in axes:
            positions = (np.arange(side.start, side.stop) + (0.5 - start)) / cell_size - 0.5
            positions = np.minimum(np.maximum(positions, -int(start >= 0.5)), count - int(stop > size - 0.5))
            distances = np.subtract(positions[:, None], np.arange(count), dtype=np.float32)
            matrices.append(np.maximum(1 - np.abs(distances), 0))
        return matrices


def apply_matrices(values: DeviceArray, matrices: Sequence[NDArray[np.float32]]) -> DeviceArray:
    """Multiply each axis of 2-D or 3-D `values` by its (outputs, inputs) matrix."""
    *depth, rows, columns = matrices
    values = rows @ values @ columns.T
    return (depth[0] @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:]) if depth else values


def _find_maxima(batch: DeviceArray, axes: tuple[int, ...]) -> DeviceArray:
    return batch.amax([axis + 1 for axis in axes])


def is_bool_array(array: DeviceArray) -> bool:
    return bool(array.dtype == get_namespace(array).bool)


def grow_window(window: Window, margin: int, shape: Shape) -> Window:
    return tuple(_clip_side(s.start - margin, s.stop + margin, size) for s, size in zip(window, shape, strict=True))


def find_overlap(first: Window, second: Window) -> tuple[Window, Window]:
    """Find the intersection of two windows, relative to the first and relative to the second."""
    return _make_relative(second, first), _make_relative(first, second)


def paste_window(values: DeviceArray, source: Window, target: Window, fill_value: float = 0) -> DeviceArray:
    """Create the `target` window of an image that has `values` in `source` and `fill_value` elsewhere."""
    output = np.full(get_window_shape(target), fill_value, values.dtype)
    in_source, in_target = find_overlap(source, target)
    output[in_target] = values[in_source]
    return output


def create_region(mask: NDArray[np.bool_], window: Window) -> Region:
    """Crop the `mask` of a `window` to its bounding box. An empty mask gets an empty window at the origin."""
    return Region.from_mask(mask, [side.start for side in window] if mask.any() else None)


def _make_relative(window: Window, frame: Window) -> Window:
    return tuple(
        _clip_side(side.start - limits.start, side.stop - limits.start, limits.stop - limits.start)
        for side, limits in zip(window, frame, strict=True)
    )


def _clip_side(start: int, stop: int, size: int) -> slice:
    return slice(min(max(start, 0), size), min(max(stop, start, 0), size))
