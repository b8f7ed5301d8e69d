"""Samples of the scores for the checks of their values, read on first use."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.alignment import AlignmentScorer, ContentBox
from crispseg.core.arrays import is_tensor
from crispseg.core.device_batching import read_extremes
from crispseg.core.grid_sampling import SliceableArray, read_uniform_grid
from crispseg.core.orientation import create_screening
from crispseg.utils.types import Shape

_DENSE_GRID_SIZES = {2: 96, 3: 32}


class ScoreValues:
    """The values of (L, *cells) `planes` inside `box`. Samples are NaN at masked cells and at the image's nodata."""

    def __init__(self, planes: SliceableArray, scorer: AlignmentScorer, box: ContentBox | None) -> None:
        self.planes, self._scorer, self._box = planes, scorer, box
        screening = create_screening(scorer.shape, scorer.shape if box else tuple(planes.shape[1:]))
        self.sample = self._read_grid(screening.grid_shape)
        """The (L, *grid) values on the grid of the orientation check, in their own dtype unless any is NaN."""

    @cached_property
    def dense_sample(self) -> NDArray[np.float32]:
        """The (L, *grid) values on a grid that includes most small objects."""
        grid_size = _DENSE_GRID_SIZES[len(self._scorer.shape)]
        with np.errstate(over="ignore"):
            return self._read_grid(tuple(min(count, grid_size) for count in self.planes.shape[1:])).astype(np.float32)

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The minimum and the maximum: of all values in memory, and of `dense_sample` on disk or beside nodata."""
        planes: Any = self.planes
        if (is_tensor(planes) or isinstance(planes, np.ndarray)) and np.isfinite(self.sample).all():
            minimum, maximum = read_extremes(planes)
            if np.isfinite([minimum, maximum]).all():
                return minimum, maximum
        finite = self.dense_sample[np.isfinite(self.dense_sample)]
        return (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)

    @cached_property
    def dtype(self) -> np.dtype:
        planes: Any = self.planes
        return np.dtype(np.float32) if is_tensor(planes) else planes.dtype

    def _read_grid(self, grid_shape: Shape) -> NDArray[Any]:
        sample = read_uniform_grid(self.planes, grid_shape, 1, self._box)
        nodata_mask = self._scorer.read_nodata_mask(grid_shape)
        return sample if nodata_mask is None else np.where(nodata_mask, np.float32(np.nan), sample)
