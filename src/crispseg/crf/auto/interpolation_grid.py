"""Detecting that a hard mask was upsampled, as a model's output is and a drawn mask is not.

Bilinearly interpolated scores are linear along each row and column between the nodes of their grid. So the extreme
points of their argmax's contours, here called tips, lie on the grid's lines, and their positions are periodic.
"""

from __future__ import annotations

from math import log2
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_OCTAVES = np.array([[3], [6], [12], [24]])
"""The shortest period, in pixels, of each octave that is searched."""
_STEPS_PER_OCTAVE = 512
_PERIODS = _OCTAVES * 2 ** (np.arange(_STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE)
_PERIOD_TOLERANCE = 16
"""The steps by which the periods of the two axes may differ, because each axis has a whole number of cells."""
_FFT_SIZE = 8192
_MAX_TIP_WIDTH = 24
_MIN_SIGNIFICANCE = 13.0
"""Drawn masks and geometric shapes exceed this in about 3 of 1,000 images."""
_MAX_AXIS_RATIO = 5
_MIN_BLOCK_SIZE, _MIN_BLOCK_COUNT = 3, 12


class InterpolationGrid(NamedTuple):
    period: float
    """The size of a cell in pixels, along the rows."""
    tip_density: float
    """The number of tips, weighted by their sharpness, for each pixel edge on a boundary.

    It is about 0.01 for a correct mask at a low resolution. Noisy scores and broken thin structures have more.
    """


class _Tips(NamedTuple):
    """The runs of one label along rows, with one other label at both ends and all along one side."""

    starts: NDArray[np.intp]
    widths: NDArray[np.intp]

    def compute_sharpness(self, period: float | NDArray[np.float64]) -> NDArray[np.float64]:
        """A run of `period` pixels contains a grid line wherever it is, so it has the weight 0."""
        return (1 - (self.widths - 1) / period).clip(0, 1)


def find_interpolation_grid(labels: NDArray[np.integer]) -> InterpolationGrid | None:
    """Find the grid from which (H, W) `labels` were bilinearly upsampled. Negative labels have no data."""
    (row_tips, row_edge_count), (column_tips, column_edge_count) = _find_tips(labels), _find_tips(labels.T)
    row_spectrum, column_spectrum = _compute_spectrum(row_tips), _compute_spectrum(column_tips)
    # The cells are square, or the grid is: models keep an image's aspect ratio, or resize it to a square.
    shifts = {0, round(_STEPS_PER_OCTAVE * log2(labels.shape[0] / labels.shape[1]))}
    padding = _PERIOD_TOLERANCE + max(map(abs, shifts))
    nearby = sliding_window_view(np.pad(column_spectrum, padding), 2 * _PERIOD_TOLERANCE + 1).max(axis=1)
    partners = np.max([nearby[padding - _PERIOD_TOLERANCE + shift :][: len(row_spectrum)] for shift in shifts], axis=0)
    # Regular stripes are periodic along one axis only.
    significance = np.minimum(row_spectrum + partners, _MAX_AXIS_RATIO * np.minimum(row_spectrum, partners))
    if significance.max() < _MIN_SIGNIFICANCE:
        return None
    period = float(_PERIODS.flat[significance.argmax()])
    sharpness = row_tips.compute_sharpness(period).sum() + column_tips.compute_sharpness(period).sum()
    return InterpolationGrid(period, float(sharpness / (row_edge_count + column_edge_count)))


def measure_block_size(labels: NDArray[np.integer]) -> float:
    """Measure the factor by which (H, W) `labels` were enlarged by repetition, or return 1 if it is under 3."""
    sizes = []
    for lines in (labels, labels.T):
        gaps = np.diff(np.flatnonzero((lines[1:] != lines[:-1]).any(axis=1)))
        if not gaps.size or gaps.min() < _MIN_BLOCK_SIZE:
            return 1.0
        sizes.append(gaps[gaps <= gaps.min() + 1])
    return float(np.concatenate(sizes).mean()) if sum(map(len, sizes)) >= _MIN_BLOCK_COUNT else 1.0


def _find_tips(labels: NDArray[np.integer]) -> tuple[_Tips, int]:
    """Find the tips that point up or down, and count the label changes along the rows."""
    inner = labels[1:-1]
    rows, columns = np.divmod(np.flatnonzero(inner[:, 1:] != inner[:, :-1]), max(1, inner.shape[1] - 1))
    edge_count, is_run = len(rows), (rows[1:] == rows[:-1]) & (np.diff(columns) <= _MAX_TIP_WIDTH)
    rows, starts, stops = rows[1:][is_run] + 1, columns[:-1][is_run] + 1, columns[1:][is_run] + 1
    outside = labels[rows, stops]
    is_enclosed = (labels[rows, starts - 1] == outside) & (np.minimum(labels[rows, starts], outside) >= 0)
    rows, starts, stops, outside = (values[is_enclosed, None] for values in (rows, starts, stops, outside))
    span = np.minimum(starts + np.arange(-1, _MAX_TIP_WIDTH + 1), stops)
    is_tip = (labels[rows - 1, span] == outside).all(axis=1) | (labels[rows + 1, span] == outside).all(axis=1)
    return _Tips(starts[is_tip, 0], (stops - starts)[is_tip, 0]), edge_count


def _compute_spectrum(tips: _Tips) -> NDArray[np.float64]:
    """Compute Rayleigh's test for each period: the negative log probability that unrelated tips are so aligned."""
    weights = tips.compute_sharpness(_OCTAVES * 2**0.5)
    # A bin is half a pixel wide, which resolves the center of a run.
    histograms = np.stack([np.bincount(2 * tips.starts + tips.widths, octave, _FFT_SIZE) for octave in weights])
    bins = np.rint(_FFT_SIZE / 2 / _PERIODS).astype(np.intp)
    powers = np.square(np.abs(np.take_along_axis(np.fft.rfft(histograms, _FFT_SIZE), bins, axis=1)))
    # Symmetric and small objects have related tips, which raise the power at all periods.
    expected_powers = np.maximum(np.square(histograms).sum(axis=1), np.median(powers[:, ::8], axis=1) / np.log(2))
    # The tail of the distribution is lighter than exponential where nearly all tips are aligned.
    coherence = powers / (np.square(weights.sum(axis=1, keepdims=True)) + 1e-9) + 1e-9
    tail_factor = 0.5 - 0.5 * np.log1p(-0.95 * coherence) / coherence
    return (tail_factor * powers / (expected_powers[:, None] + 1e-9)).ravel()
