"""Statistics of an image and its scores that need no ground truth, estimated from about a thousand pixels."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.value_range import find_inlier_range
from crispseg.crf.auto.sampling import Coordinates, PixelSample, PixelSampler

_MAX_SAMPLE_COUNT, _MIN_SAMPLE_COUNT = 1024, 256
_LAGS = np.array([1, 2, 3, 5, 8, 12, 18, 27, 40, 60, 90, 135])
_CURVATURE_RATIO = 0.33
_NOISY_FRACTION = 0.01
"""The fraction of isolated pixels from which scores count as noisy."""
_MAX_FINITE_MARGIN = 1e3
_EXCLUDED_LABEL_MARGIN = 6.0
"""The margin over a label with probability 0: about where an 8-bit probability rounds to 0."""
_OUTLIER_FRACTION = 0.03


class SoftBoundaryStatistics(NamedTuple):
    """Scores that change gradually from one label to the next, so that their values are odds."""

    blur: float
    """The distance in pixels over which they are linear across a boundary."""
    runner_up_count: float
    """The effective number of runner-up labels: one over the probability that two pixels have the same one."""


class HardBoundaryStatistics(NamedTuple):
    """Discontinuous scores, whose values are only votes: hard labels, upscaled blocks and pixel noise."""

    alignment: float = 0.0
    """The color difference across a boundary, as a fraction of the largest one within three pixels of it."""
    block_size: int = 1
    """The step in pixels of the grid on which the boundaries lie."""


class InputStatistics(NamedTuple):
    margin: float
    """The median logit margin of the best label over the runner-up."""
    boundaries: SoftBoundaryStatistics | HardBoundaryStatistics
    isolated_pixel_fraction: float
    """The fraction of pixels whose label none of their neighbors has."""
    contrast: float
    """The typical color difference across a boundary, over all channels, in 8-bit levels."""
    unknown_fraction: float
    """The fraction of pixels whose margin is 0."""


class _TopLabels(NamedTuple):
    """The two best labels at each sampled pixel, and the margin between them."""

    coordinates: Coordinates
    labels: NDArray[np.intp]
    margins: NDArray[Any]

    def select_pixels(self, index: Any) -> "_TopLabels":
        return _TopLabels(*(values[..., index] for values in self))


class _Profiles(NamedTuple):
    """Samples along the axes through each pixel. The first axes of each array are (offsets, axes, pixels)."""

    margins: NDArray[Any]
    colors: NDArray[Any]
    valid: NDArray[np.bool_]
    positions: NDArray[np.intp]
    """The coordinate along the profile's own axis."""

    def compute_color_distances(self, before: slice, after: slice) -> NDArray[Any]:
        differences = np.subtract(self.colors[after], self.colors[before], dtype=np.float32)
        return np.sqrt(np.einsum("...c,...c", differences, differences)) * (self.valid[before] & self.valid[after])


def compute_input_statistics(sampler: PixelSampler) -> InputStatistics:
    """Estimate the statistics from which the automatic settings are selected."""
    coordinates, sample = sample_valid_pixels(sampler)
    sample_count = coordinates.shape[1]
    if not sample_count or len(sample.logits) == 1:
        return InputStatistics(1.0, HardBoundaryStatistics(), 0.0, 0.0, 0.0)
    top_labels = _find_top_labels(coordinates, sample.logits)
    color_limits = _find_color_limits(sample.colors)
    # If the sample contains too few boundaries, the image's standard deviation substitutes for their contrast.
    colors = sample.colors if color_limits is None else sample.colors.clip(*color_limits)
    min_contrast = 0.25 * float(np.sqrt(colors.var(axis=0, dtype=np.float64).sum()))
    decided = top_labels.select_pixels(top_labels.margins > 0)
    unknown_fraction = 1 - len(decided.margins) / sample_count
    if unknown_fraction == 1:
        return InputStatistics(1.0, HardBoundaryStatistics(), 0.0, min_contrast, unknown_fraction)

    neighbor_margins = _sample_profiles(sampler, decided, np.array([-1, 1])).margins
    isolated_fraction = float(np.mean((neighbor_margins <= 0).all(axis=(0, 1)))) * (1 - unknown_fraction)
    is_noisy = isolated_fraction >= _NOISY_FRACTION
    order = np.argsort(decided.margins, kind="stable")
    low_margin, margin = decided.margins[order[[len(order) // 50, len(order) // 2]]].tolist()
    # The margin is smallest at the boundaries.
    near_boundaries = decided.select_pixels(order[: max(1, sample_count // 8)])
    lags = _LAGS[: max(2, int(np.searchsorted(_LAGS, max(sampler.shape) / 2)))]
    profiles = _sample_profiles(sampler, near_boundaries, np.concatenate([-lags, lags]))
    has_soft_boundaries = not is_noisy and low_margin <= 0.8 * margin
    blur = _estimate_blur(profiles.margins, near_boundaries.margins, margin) if has_soft_boundaries else None
    distances = profiles.compute_color_distances(slice(len(lags)), slice(len(lags), None))
    if color_limits is not None:
        # A hot pixel raises the distance at a single lag, so a median over three lags removes it.
        padded = np.concatenate([distances[1:2], distances, distances[-2:-1]])
        distances = np.median([padded[:-2], distances, padded[2:]], axis=0)
    contrast = max(float(np.interp(blur or 5, lags, distances.mean(axis=(1, 2)))), min_contrast)
    runner_up_count = float(1 / np.square(np.bincount(decided.labels[1]) / len(decided.margins)).sum())
    boundaries: SoftBoundaryStatistics | HardBoundaryStatistics = HardBoundaryStatistics()
    if blur is not None:
        boundaries = SoftBoundaryStatistics(blur, runner_up_count)
    elif not is_noisy:
        boundaries = _analyze_crossings(
            sampler, decided.select_pixels(slice(max(1, sample_count // 4))), margin, runner_up_count
        )
    return InputStatistics(margin, boundaries, isolated_fraction, contrast, unknown_fraction)


def sample_valid_pixels(sampler: PixelSampler) -> tuple[Coordinates, PixelSample]:
    """Sample valid pixels by Roberts' low-discrepancy sequence, which is even and aliases with no stride."""
    rank, sample_count = len(sampler.shape), min(_MAX_SAMPLE_COUNT, max(_MIN_SAMPLE_COUNT, prod(sampler.shape) // 32))
    increments = {1: 1.6180339887, 2: 1.3247179572}.get(rank, 1.2207440846) ** -np.arange(1.0, rank + 1)

    def draw_sample(count: int) -> tuple[Coordinates, PixelSample]:
        fractions = (0.5 + np.outer(increments, np.arange(count))) % 1
        coordinates = (fractions * np.array(sampler.shape)[:, None]).astype(np.intp)
        return coordinates, sampler.sample(coordinates)

    coordinates, sample = draw_sample(sample_count)
    if sample.valid.mean() < 0.5:
        coordinates, sample = draw_sample(int(sample_count / max(sample.valid.mean(), 1 / 32)))
    valid = sample.valid
    if valid.all():
        return coordinates, sample
    return coordinates[:, valid], PixelSample(sample.colors[valid], valid[valid], sample.logits[:, valid])


def _find_color_limits(colors: NDArray[Any]) -> tuple[float, float] | None:
    """Return the range of the sampled colors without padding and hot pixels, or None if there are none."""
    extremes = float(colors.min()), float(colors.max())
    if extremes[0] >= 0 and extremes[1] <= 255 and (np.abs(colors - np.rint(colors)) < 1e-3).all():
        return None  # In an 8-bit image, outliers cannot be far enough from the rest to matter.
    limits = find_inlier_range(colors, *extremes, _OUTLIER_FRACTION)
    return None if limits == extremes else limits


def _find_top_labels(coordinates: Coordinates, logits: NDArray[np.float32]) -> _TopLabels:
    remaining_logits, pixels = logits.copy(), np.arange(logits.shape[1])
    best = logits.argmax(axis=0)
    remaining_logits[best, pixels] = -np.inf
    labels = np.stack([best, remaining_logits.argmax(axis=0)])
    return _TopLabels(coordinates, labels, _compute_margins(logits[labels, pixels]))


def _compute_margins(logit_pairs: NDArray[Any]) -> NDArray[Any]:
    margins = logit_pairs[0] - logit_pairs[1]
    return np.where(np.abs(margins) < _MAX_FINITE_MARGIN, margins, np.sign(margins) * _EXCLUDED_LABEL_MARGIN)


def _sample_profiles(sampler: PixelSampler, centers: _TopLabels, offsets: NDArray[Any]) -> _Profiles:
    # Thick slices carry little detail, so only the axes with the finest spacing are sampled.
    spacings = {axis: sampler.spacing[axis] for axis, size in enumerate(sampler.shape) if size > 1} or {0: 1.0}
    axes = [axis for axis, spacing in spacings.items() if spacing < 2 * min(spacings.values())]
    shape = (len(offsets), len(axes), len(centers.margins))
    max_positions = np.array(sampler.shape)[axes, None] - 1
    positions = np.minimum(np.maximum(centers.coordinates[axes] + offsets[:, None, None], 0), max_positions)
    coordinates = np.empty((len(sampler.shape), *shape), np.intp)
    coordinates[:] = centers.coordinates[:, None, None]
    for index, axis in enumerate(axes):
        coordinates[axis, :, index] = positions[:, index]
    sample = sampler.sample(coordinates.reshape(len(coordinates), -1), np.tile(centers.labels, shape[0] * shape[1]))
    valid = sample.valid.reshape(shape)
    margins = np.where(valid, _compute_margins(sample.logits).reshape(shape), centers.margins)
    return _Profiles(margins, sample.colors.reshape(*shape, -1), valid, positions)


def _estimate_blur(profile_margins: NDArray[Any], center_margins: NDArray[Any], margin: float) -> float | None:
    """Return the lag at which the margin's second difference is a third of its first, or None if it is constant."""
    before, after = profile_margins.reshape(2, -1, *profile_margins.shape[1:])
    differences = np.abs(after - before), np.abs(after + before - 2 * center_margins)
    if np.mean(differences[0][0].max(axis=0) < 1e-5 * margin) > 0.4:
        return None
    slope, curvature = (np.square(values.mean(axis=(1, 2)) / margin) for values in differences)
    # Pixel noise adds the same amount at every lag, and is nearly all of the curvature at the first.
    noise = curvature[0]
    ratios = np.sqrt(np.maximum(curvature - noise, 0) / np.maximum(slope - noise / 3, slope / 100 + 1e-30))
    # Sorting limits the effect of one outlying lag.
    return float(np.interp(_CURVATURE_RATIO, np.sort(ratios), _LAGS[: len(ratios)]))


def _analyze_crossings(
    sampler: PixelSampler, centers: _TopLabels, margin: float, runner_up_count: float
) -> SoftBoundaryStatistics | HardBoundaryStatistics:
    """Describe scores that are constant nearly everywhere, from where profiles cross their boundaries."""
    radius = min(24, max(4, max(sampler.shape) // 8))
    profiles = _sample_profiles(sampler, centers, np.arange(-radius, radius + 1))
    is_leading, distances = profiles.margins > 0, profiles.compute_color_distances(slice(-1), slice(1, None))
    is_crossing = (is_leading[:-1] != is_leading[1:]) & profiles.valid[:-1] & profiles.valid[1:]
    offset, axis, pixel = np.nonzero(is_crossing[3:-3])
    if not len(offset):
        return HardBoundaryStatistics(alignment=1.0)  # Objects that the sample misses are small, and easily erased.
    nearby_distances = distances[offset + np.arange(7)[:, None], axis, pixel]
    alignment = (nearby_distances[3].mean() + 1e-6) / (nearby_distances.max(axis=0).mean() + 1e-6)
    positions = np.unique(profiles.positions[offset + 4, axis, pixel] + axis * 2 * max(sampler.shape))
    # A block grid shows as many crossings at few positions.
    block_size = np.diff(positions).min() if len(offset) >= 3 * len(positions) >= 24 else 1
    side_margins = profiles.margins[offset + np.array([[3], [4]]), axis, pixel]
    if block_size == 1 and side_margins.max(axis=0).mean() < 0.8 * centers.margins[pixel].mean():
        return SoftBoundaryStatistics(float(margin / np.ptp(side_margins, axis=0).mean()), runner_up_count)
    return HardBoundaryStatistics(float(alignment), int(block_size))
