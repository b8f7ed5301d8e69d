"""A downsampled grid on which wide Gaussian filters are cheap."""

from math import prod

import numpy as np

from crispseg.backends.base import Array
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core.separable import Separable, Taps
from crispseg.crf.terms.base import TermContext, check_grid_input

_CELLS_PER_SIGMA = 1.5


class CoarseGrid:
    """A Gaussian filter with the standard deviation `sigma`, in the units of `spacing`.

    Cells are aligned to raster coordinates, so overlapping tiles share them.
    """

    def __init__(self, context: TermContext, sigma: float, term_name: str) -> None:
        guide_image = context.guide_image
        check_grid_input(guide_image, term_name)
        interpolation_taps, blur_taps = [], []
        for size, spacing, origin in zip(guide_image.shape, guide_image.spacing, guide_image.origin, strict=True):
            cell_size = _compute_cell_size(sigma, spacing)
            positions = (np.arange(size) + origin) / cell_size - origin // cell_size
            interpolation_taps.append(Taps.create_interpolation(positions, int(np.ceil(positions[-1])) + 1))
            # Splatting and slicing each add a variance of 1/6 of a cell squared.
            variance = (sigma / spacing / cell_size) ** 2 - (cell_size > 1) / 3
            blur_taps.append(Taps.create_gaussian(interpolation_taps[-1].size, variance**0.5))
        self._backend, self._blur = context.backend, Separable(tuple(blur_taps))
        self.operator = Separable(tuple(interpolation_taps), guide_image.valid)
        """Splats pixels into cells, and slices cells back to pixels."""

    def blur_cells(self, splatted: Array) -> Array:
        """Return the Gaussian-weighted sum, around each cell, of the values splatted along `operator`."""
        return self._backend.slice_values(self._blur, splatted)

    def compute_normalization(self) -> Array:
        """Return the (cell count, 1) factors that convert the sums of `blur_cells` to means."""
        backend, valid = self._backend, self.operator.scale
        if valid is None:
            axis_masses = [taps.transposed.weight.sum(axis=1) for taps in self.operator.axes]
            mass = backend.asarray(prod(np.ix_(*axis_masses), start=np.ones(1)).reshape(-1, 1))
            mass = backend.xp.tile(mass, (backend.batch_size, 1))
        else:
            mass = backend.splat_values(self.operator, backend.asarray(valid[:, None]))
        return 1 / (self.blur_cells(mass) + 1e-12)


def estimate_grid_memory(sizes: MemorySizes, sigma: float, state_table_count: int) -> float:
    """Return the bytes per pixel of a factor on a `CoarseGrid` that keeps `state_table_count` tables of its own."""
    cell_sizes = [_compute_cell_size(sigma, spacing) for spacing in sizes.spacing]
    cells_per_pixel = 1 / prod(cell_sizes)
    # Splatting reduces only the last axis at first. Splatting and blurring then each need two temporary tables.
    line_bytes = sizes.estimate_splatted_table(1 / cell_sizes[-1]) + sizes.row_bytes / prod(cell_sizes[-2:])
    cell_bytes = (3 + state_table_count) * cells_per_pixel * sizes.row_bytes
    return line_bytes + cell_bytes + sizes.estimate_computed_table(cells_per_pixel)


def _compute_cell_size(sigma: float, spacing: float) -> float:
    return max(1.0, sigma / spacing / _CELLS_PER_SIGMA)
