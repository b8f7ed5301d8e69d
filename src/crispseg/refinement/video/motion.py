"""The motion between two frames, and whether there is a scene cut between them."""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels.optical_flow import BORDER, average_cells, search_patches
from crispseg.kernels.temporal_vote import compute_consistency
from crispseg.utils.parallel import map_parallel
from crispseg.utils.types import Shape

type Pyramid = list[NDArray[np.float32]]
"""Gray images from fine to coarse, each padded by `BORDER`."""

_MAX_GRID_SIDE, _MIN_LEVEL_SIDE = 320, 16
_MIN_MATCHED_FRACTION = 0.3
_MAX_MATCH_ERROR, _MIN_MATCH_CONSISTENCY = 20, 0.6


class Motion(NamedTuple):
    """The motion from a frame to the previous one at index 0, and from the previous one to it at index 1."""

    flows: list[NDArray[np.float32]]
    consistencies: NDArray[np.float32]
    """(2, h, w) weights from 0 to 1, low at occlusions."""
    matched_fraction: float
    """The fraction of cells that have a counterpart in the other frame."""

    @property
    def is_scene_cut(self) -> bool:
        return self.matched_fraction < _MIN_MATCHED_FRACTION


def plan_grid(shape: Shape) -> tuple[int, Shape]:
    """Return the side in pixels of the cells on which motion is estimated, and the shape of their grid."""
    cell_size = ceil(max(shape) / _MAX_GRID_SIDE)
    return cell_size, tuple(max(2, ceil(size / cell_size)) for size in shape)


def build_pyramid(colors: NDArray[np.uint8]) -> Pyramid:
    """Build the pyramid of a contiguous (H, W, 3) frame. Its finest level has one value per cell."""
    cell_size, grid_shape = plan_grid(colors.shape[:2])
    gray = np.empty(grid_shape, np.float32)
    average_cells(colors, cell_size, gray)
    pyramid = [np.pad(gray, BORDER, "edge")]
    while min(gray.shape) >= _MIN_LEVEL_SIDE:
        even = pyramid[-1][*(slice(BORDER, BORDER + size + size % 2) for size in gray.shape)]
        row_sums = even[::2] + even[1::2]
        gray = (row_sums[:, ::2] + row_sums[:, 1::2]) * np.float32(0.25)
        pyramid.append(np.pad(gray, BORDER, "edge"))
    return pyramid


def estimate_flow(source: Pyramid, target: Pyramid) -> NDArray[np.float32]:
    """Estimate the (h, w, 2) displacement (dy, dx) of each cell of `source` in `target`, in cells."""
    flow = np.zeros((2, 2, 2), np.float32)
    for source_level, target_level in zip(source[::-1], target[::-1], strict=True):
        flow = search_patches(source_level, target_level, flow)
    return flow


def estimate_motion(current: Pyramid, previous: Pyramid, thread_count: int = 1) -> Motion:
    """Estimate the flows between two frames of one size, in both directions."""
    pyramids = current, previous
    flows = map_parallel(lambda index: estimate_flow(pyramids[index], pyramids[1 - index]), 2, thread_count)
    consistencies = np.empty((2, *flows[0].shape[:2]), np.float32)
    for index in range(2):
        compute_consistency(flows[index], flows[1 - index], consistencies[index])
    is_consistent = consistencies[0, ::2, ::2] > _MIN_MATCH_CONSISTENCY
    cells = 2 * np.argwhere(is_consistent)
    targets = np.rint(cells + flows[0][*cells.T]).astype(np.intp)
    errors = np.abs(current[0][*(cells.T + BORDER)] - previous[0][*(targets.T + BORDER)])
    return Motion(flows, consistencies, int(np.count_nonzero(errors < _MAX_MATCH_ERROR)) / is_consistent.size)
