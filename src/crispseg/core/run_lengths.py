"""Run-length encoded masks, as in COCO: runs in column-major order that alternate, starting outside the object."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from crispseg.core.detections import Region


def expand_runs(lengths: np.ndarray) -> np.ndarray:
    """Expand the runs from the object's first pixel, at `lengths[0]`, to its last into a boolean array."""
    inner_runs = lengths[1 : len(lengths) // 2 * 2]
    return np.repeat(np.arange(len(inner_runs)) % 2 == 0, inner_runs)


def convert_runs_to_region(lengths: np.ndarray, height: int) -> Region:
    """Decode the runs of a mask with `height` rows. Only the columns that the object touches are expanded."""
    covered, (column, row) = expand_runs(lengths), divmod(int(lengths[0]), height)
    columns = np.zeros(-(-(row + len(covered)) // height) * height, bool)
    columns[row : row + len(covered)] = covered
    return Region.from_mask(columns.reshape(-1, height).T, (0, column))


def convert_region_to_runs(region: Region, shape: Sequence[int]) -> np.ndarray:
    """Return the runs of `region` in an image of `shape`. Only the first run may be empty.

    >>> convert_region_to_runs(Region.from_mask(np.array([[0, 1], [1, 0]], bool)), (2, 2)).tolist()
    [1, 2, 1]
    """
    (height, width), (rows, columns) = shape, region.window
    padded = np.zeros((region.mask.shape[1], region.mask.shape[0] + 2), bool)
    padded[:, 1:-1] = region.mask.T
    x, y = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), padded.shape[1] - 1)
    # A run that continues in the next column has the same bound twice.
    bounds, counts = np.unique_counts((x + columns.start) * height + y + rows.start)
    bounds = np.sort(bounds[(counts == 1) & (bounds < height * width)])
    return np.diff(bounds, prepend=0, append=height * width)


@dataclass(frozen=True, eq=False)
class InstanceMasks:
    """The true or the predicted instances of one image."""

    shape: tuple[int, int]
    runs: Sequence[np.ndarray]
    """The run lengths of each mask."""
    labels: np.ndarray
    scores: np.ndarray | None = None
    is_crowd: np.ndarray | None = None
    """Marks the true regions in which predictions count as neither right nor wrong."""
    areas: np.ndarray | None = None
    """The areas that the annotations state. NaN stands for the mask's area."""

    @classmethod
    def from_regions(
        cls, shape: Sequence[int], regions: Sequence[Region], labels: Sequence[int] | np.ndarray
    ) -> InstanceMasks:
        runs = [convert_region_to_runs(region, shape) for region in regions]
        return cls((shape[0], shape[1]), runs, np.array(labels, np.int64))

    def to_regions(self) -> list[Region]:
        return [convert_runs_to_region(lengths, self.shape[0]) for lengths in self.runs]

    def select_instances(self, indices: np.ndarray) -> InstanceMasks:
        """Return the instances at the integer `indices`, in that order."""
        arrays = {name: getattr(self, name) for name in ("labels", "scores", "is_crowd", "areas")}
        selected = {name: array[indices] for name, array in arrays.items() if array is not None}
        return replace(self, runs=[self.runs[index] for index in indices.tolist()], **selected)
