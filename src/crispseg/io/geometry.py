"""The position of a pixel grid on a map or in a patient, and the mapping between two grids."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np

from crispseg.utils.types import Shape

if TYPE_CHECKING:
    from rasterio.crs import CRS

_MAX_DRIFT = 0.25
"""Pixels by which rotation or shear may displace a corner between two grids that count as parallel."""


@dataclass(frozen=True, eq=False)
class Geometry:
    """An affine map from pixel indices to world coordinates."""

    affine: np.ndarray
    """(4, 4), with a column per spatial array axis. An integer index is a pixel center. 2-D grids ignore column 2."""
    space: Literal["map", "patient"]
    """Patient coordinates increase toward right, anterior and superior (RAS), as in NIfTI."""
    crs: CRS | None = None
    unit: float = 1.0
    """The declared unit of patient coordinates, in millimeters."""

    @property
    def is_placeholder(self) -> bool:
        """Whether this is the default affine that a library gives to a bare array, such as `numpy.eye(4)`."""
        matrix = np.abs(self.affine[:3, :3])
        return bool(np.isin(matrix, (0, 1)).all() and not self.affine[:3, 3].any())

    def transpose(self, axes: tuple[int, ...]) -> Self:
        """Return the geometry of the array after `numpy.transpose(array, axes)`."""
        return replace(self, affine=self.affine[:, [*axes, *range(len(axes), 4)]])

    def resize(self, shape: Shape, new_shape: Shape) -> Self:
        """Return the geometry of a grid of `new_shape` with the extent that this one has for `shape`."""
        scales, rank, index_map = np.divide(shape, new_shape), len(shape), np.eye(4)
        index_map[:rank, :rank], index_map[:rank, 3] = np.diag(scales), (scales - 1) / 2
        return replace(self, affine=self.affine @ index_map)

    def match_unit(self, reference: Geometry) -> Self:
        """Convert to the unit of `reference`, unless the pixel sizes show that only the declaration differs."""
        size_ratio = np.linalg.norm(self.affine[:3, :2]) / np.linalg.norm(reference.affine[:3, :2])
        factor = self.unit / reference.unit
        if not abs(np.log(size_ratio * factor)) < abs(np.log(size_ratio)):
            return self
        return replace(self, affine=np.diag([factor, factor, factor, 1]) @ self.affine, unit=reference.unit)

    def compute_corners(self, shape: Shape) -> np.ndarray:
        """Return the (2 ** rank, 3) world coordinates of the outer corners of a grid."""
        indices = np.array(list(product(*((-0.5, size - 0.5) for size in shape))))
        return indices @ self.affine[:3, : len(shape)].T + self.affine[:3, 3]

    def compute_indices(self, points: np.ndarray, rank: int) -> tuple[np.ndarray, float]:
        """Return the (n, rank) indices of world `points`, and their distance in pixels from the plane of a 2-D grid."""
        matrix, offsets = self.affine[:3, :rank], points - self.affine[:3, 3]
        indices = offsets @ np.linalg.pinv(matrix).T
        return indices, float(np.abs(indices @ matrix.T - offsets).max() / np.linalg.norm(matrix, axis=0).max())


class AxisMapping(NamedTuple):
    """Where one axis of a reference grid lies in a source grid, whose pixel `i` spans `i` to `i + 1`."""

    axis: int
    is_flipped: bool
    start: float
    stop: float
    """The two ends of the reference axis, after the source axis is flipped."""


def map_axes(source: Geometry, source_shape: Shape, corners: np.ndarray) -> list[AxisMapping] | None:
    """Map each reference axis to a source axis, or return None if the grids are not parallel.

    `corners` is the result of `compute_corners` for the reference grid, in the world coordinates of `source`.

    >>> grid = Geometry(np.diag([2.0, -2, 1, 1]), "map")
    >>> map_axes(grid, (4, 6), grid.transpose((1, 0)).compute_corners((6, 2)))[1]
    AxisMapping(axis=0, is_flipped=False, start=0.0, stop=2.0)
    """
    rank = len(source_shape)
    indices, plane_distance = source.compute_indices(corners, rank)
    edges = indices[[1 << (rank - 1 - axis) for axis in range(rank)]] - indices[0]
    source_axes = np.abs(edges).argmax(axis=1).tolist()
    drift = np.abs(edges).sum(axis=1) - np.abs(edges).max(axis=1)
    if not (max(drift.max(), plane_distance) <= _MAX_DRIFT and len(set(source_axes)) == rank):
        return None
    mappings = []
    for edge, axis in zip(edges, source_axes, strict=True):
        start, length = float(indices[0, axis]) + 0.5, float(edge[axis])
        start = start if length > 0 else source_shape[axis] - start
        mappings.append(AxisMapping(axis, length < 0, start, start + abs(length)))
    return mappings
