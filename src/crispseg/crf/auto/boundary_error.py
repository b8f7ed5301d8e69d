"""Estimating how far an input's boundaries are from the true ones, from a few patches on those boundaries."""

from __future__ import annotations

from math import ceil, exp, log, log2, prod, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.crf.auto.interpolation_grid import find_interpolation_grid, measure_block_size
from crispseg.crf.auto.sampling import Coordinates, PixelSampler
from crispseg.refiner import network
from crispseg.refiner.cpu_ops import CpuOps
from crispseg.refiner.features import MARGIN, MAX_MARGIN
from crispseg.refiner.guide import Guide, create_guide
from crispseg.refiner.inference import BINARY_STAGES, ERROR_RANGE, scale_colors

_PATCH_COUNT = 12
_CONTEXT_SIZE = network.ALIGNMENT
_CENTER: Any = (..., *2 * [slice((_CONTEXT_SIZE - network.PATCH_SIZE) // 2, (_CONTEXT_SIZE + network.PATCH_SIZE) // 2)])
_GRID_POINT_COUNTS = (1 << 10, 1 << 13, 1 << 16)
_MAX_GRID_SCORES = 1 << 18
_MAX_LEVEL, _MAX_LEVEL_SIDE = 3, 720
"""The first estimate is made at the finest pyramid level whose longer side is at most this long."""
_MIN_RESOLVED_ERROR = 1.2
"""A smaller error, in pixels of a coarse level, is estimated again at the next finer level."""
_MAX_THIN_FRACTION, _MAX_CURVATURE = 0.1, 0.2
_SOFT_ERROR_FACTOR = 1.3
_UPSAMPLED_ERROR_FACTORS = ((0.011, 0.022, 0.05), (0.8, 1.8, 5.0))
"""For these tip densities, the factors by which a model's error exceeds what boundary patches reveal."""
_UPSAMPLED_ERROR_RANGE, _MAX_EXACT_LOGIT = (1.0, 7.0), 0.0
_DRAWN_ERROR_FACTORS, _DRAWN_ERROR_RANGE = ((-2.2, -1.0), (2.0, 1.0)), (0.8, 1.2)
"""The factors for these logits of exactness, and the range of a small correction."""
_MIN_EXPECTED_GAINS = ((5.0, 25.0), (0.12, 0.06))
"""For these widths, the expected gains in pixels below which a small correction is not made. Thin masks risk more."""
_MIN_LARGE_ERROR = 1.8
_LARGE_TRIAL_FACTOR, _MIN_LARGE_TRIAL_ERROR = 1.5, 3.0
_GAIN_RANGE, _CONFIDENCE_RANGE = (1.1, 1.9), (0.54, 0.62)
"""A large correction starts and is complete at these results of its trial. Diffuse edges give less confidence."""


class ErrorEstimate(NamedTuple):
    error: float
    """The mean boundary error in pixels of the image, or 0 for a mask that is best left as it is."""
    stride: int
    """The downsampling factor at which the error is best corrected."""


def estimate_boundary_error(sampler: PixelSampler, weights: network.Weights, margin: float) -> ErrorEstimate:
    """Estimate the error of a 2-D input whose median margin is `margin`, from coarse pyramid levels to fine ones."""
    centers, label_pairs, is_hard = _find_boundary_points(sampler)
    if not centers.size:
        return ErrorEstimate(0.0, 1)
    coarsest_level = min(_MAX_LEVEL, max(0, ceil(log2(max(sampler.shape) / _MAX_LEVEL_SIDE))))
    for stride in (1 << level for level in range(coarsest_level, -1, -1)):
        guide, margins = _sample_patches(sampler, centers, label_pairs, stride, None if is_hard else margin)
        if stride > 1 and not _is_resolved(margins, is_hard):
            continue
        if is_hard:
            error = _estimate_mask_error(weights, guide, margins, _sample_label_window(sampler, centers, stride))
        else:
            error = _SOFT_ERROR_FACTOR * _predict_error(weights, guide, margins)[1]
        if error >= _MIN_RESOLVED_ERROR:
            break
    return ErrorEstimate(error * stride, stride)


def _predict_error(weights: network.Weights, guide: Guide, margins: NDArray[np.float32]) -> tuple[float, float]:
    """Predict the logit that the input is exact, and its error if it is not."""
    descriptors = network.describe_patches(CpuOps(), weights, guide, margins)
    exact_logit, log_error = network.predict_error(weights, descriptors.mean(axis=0)).tolist()
    return exact_logit, exp(min(log_error, log(ERROR_RANGE[1])))


def _estimate_mask_error(
    weights: network.Weights, guide: Guide, margins: NDArray[np.float32], labels: NDArray[np.int32]
) -> float:
    """Estimate the error of a hard mask from its patches, and from the geometry of a window of its `labels`.

    The image alone cannot tell a model's mistake from an outline that was drawn beside the edges on purpose.
    """
    center = Guide(guide.colors[_CENTER], guide.color_count, guide.coverage[_CENTER], guide.gradients[_CENTER])
    exact_logit, error = _predict_error(weights, center, margins[_CENTER])
    block_size = measure_block_size(labels)
    if block_size == 1 and (grid := find_interpolation_grid(labels)) is not None:
        # A regular array of objects is periodic too, so a mask that follows the image gets the smallest correction.
        if exact_logit > _MAX_EXACT_LOGIT:
            return _UPSAMPLED_ERROR_RANGE[0]
        return float(np.clip(error * np.interp(grid.tip_density, *_UPSAMPLED_ERROR_FACTORS), *_UPSAMPLED_ERROR_RANGE))
    full_error = error * float(np.interp(exact_logit, *_DRAWN_ERROR_FACTORS))
    min_error, max_error = _DRAWN_ERROR_RANGE
    small_error = min(max(full_error, min_error), max(max_error, block_size / 2))
    if error >= _MIN_LARGE_ERROR:
        trial = _run_trial(weights, guide, margins, max(_MIN_LARGE_TRIAL_ERROR, _LARGE_TRIAL_FACTOR * error))
        strength = min(
            np.interp(trial.gain, _GAIN_RANGE, (0, 1)), np.interp(trial.confidence, _CONFIDENCE_RANGE, (0, 1))
        )
        if strength > 0:
            return small_error + float(strength) * (full_error - small_error)
    if block_size > 1:
        return small_error
    if not _is_resolved(margins, is_hard=True):
        return 0.0  # Parts that are 1 pixel wide were drawn at full resolution, and the network would erase them.
    min_gain = np.interp(_measure_width(margins[_CENTER]), *_MIN_EXPECTED_GAINS)
    return small_error if _run_trial(weights, guide, margins, 1.0).gain >= min_gain else 0.0


def _measure_boundary(margins: NDArray[np.float32]) -> float:
    """Measure the boundary length in patches of a hard mask. The factor averages the staircase over all directions."""
    return np.pi / 4 * sum(np.count_nonzero(np.abs(np.diff(margins, axis=axis)) > MARGIN) for axis in (1, 2)) + 1


def _measure_width(margins: NDArray[np.float32]) -> float:
    """Measure the mean width of the smaller side in patches of a hard mask."""
    areas = np.minimum((margins > 0).sum(axis=(1, 2)), (margins < 0).sum(axis=(1, 2)))
    return 2 * float(areas.sum()) / _measure_boundary(margins)


def _sample_label_window(sampler: PixelSampler, centers: Coordinates, stride: int) -> NDArray[np.int32]:
    """Read the labels at every `stride` pixels of the image, or of a window around the middle one of `centers`."""
    axes = []
    for center, size in zip(centers[:, centers.shape[1] // 2].tolist(), sampler.shape, strict=True):
        start = max(0, min(center - stride * _MAX_LEVEL_SIDE // 2, size - stride * _MAX_LEVEL_SIDE))
        axes.append(np.arange(start, size, stride)[:_MAX_LEVEL_SIDE])
    return sampler.sample_labels(*axes)


class _Trial(NamedTuple):
    """The area that the refiner expects to gain, per pixel of boundary and per changed pixel."""

    gain: float
    confidence: float


def _run_trial(weights: network.Weights, guide: Guide, margins: NDArray[np.float32], error: float) -> _Trial:
    """Refine the patches of a hard mask as if its mean boundary error were `error`."""
    guides = network.build_pyramid(guide)
    inputs, log_errors = network.pool_margins(margins, guides), np.full(len(margins), log(error), np.float32)
    refined = network.run_stages(CpuOps(), weights, guides, inputs, log_errors, BINARY_STAGES)[-1][_CENTER]
    margins = margins[_CENTER]
    # A changed pixel that is right with probability p gains 2p - 1.
    gains = np.tanh(np.abs(refined[refined * margins < 0]) / 2)
    return _Trial(float(gains.sum() / _measure_boundary(margins)), float(gains.sum() / (len(gains) + 1)))


def _is_resolved(margins: NDArray[np.float32], is_hard: bool) -> bool:
    """Whether subsampled patches keep the input's detail: few parts are 1 pixel wide, and soft scores are smooth."""
    slopes = np.concatenate([np.diff(margins, axis=2), np.diff(margins, axis=1).mT])
    if is_hard:
        thin_count = np.count_nonzero(slopes[..., 1:] * slopes[..., :-1] < 0)
        return bool(thin_count <= _MAX_THIN_FRACTION * np.count_nonzero(slopes))
    return bool(np.abs(np.diff(slopes)).sum() <= _MAX_CURVATURE * np.abs(slopes).sum())


def _sample_patches(
    sampler: PixelSampler, centers: Coordinates, label_pairs: NDArray[np.intp], stride: int, margin: float | None
) -> tuple[Guide, NDArray[np.float32]]:
    """Read patches whose pixels are `stride` apart, and the first label's margins. `margin` is None for hard labels."""
    size, limits = _CONTEXT_SIZE if margin is None else network.PATCH_SIZE, np.array(sampler.shape)[:, None] - 1
    corners = centers - stride * size // 2
    coordinates = corners[:, :, None, None] + stride * np.indices((size, size))[:, None]
    shape, coordinates = coordinates.shape[1:], coordinates.reshape(2, -1)
    clipped = coordinates.clip(0, limits)
    sample = sampler.sample(clipped, label_pairs.repeat(size * size, axis=1))
    coverage = (sample.valid & (coordinates == clipped).all(axis=0)).reshape(shape).astype(np.float32)
    difference = (sample.logits[0] - sample.logits[1]).reshape(shape)
    if margin is None:
        margins = np.where(difference > 0, np.float32(MARGIN), np.float32(-MARGIN))
    else:
        limit = margin * MAX_MARGIN / MARGIN
        margins = difference.clip(-limit, limit).astype(np.float32) * np.float32(MARGIN / margin)
    colors = np.empty((shape[0], sample.colors.shape[1], size, size), np.float32)
    scale_colors(np.moveaxis(sample.colors.reshape(*shape, -1), -1, 1), colors)
    return create_guide(colors * coverage[:, None], coverage), margins * coverage


def _find_boundary_points(sampler: PixelSampler) -> tuple[Coordinates, NDArray[np.intp], bool]:
    """Find (2, n) pixels spread over the boundaries, the (2, n) labels that meet there, and if the scores are hard."""
    pixel_count = prod(sampler.shape)
    patch_count = min(_PATCH_COUNT, ceil(pixel_count / _CONTEXT_SIZE**2))
    # A finer grid is sampled only if the boundaries are too short for a coarser one.
    for point_count in _GRID_POINT_COUNTS:
        grid = _create_jittered_grid(sampler.shape, min(point_count, pixel_count))
        coordinates = grid.reshape(2, -1)
        sample = sampler.sample(coordinates)
        labels, indices = sample.logits.argmax(axis=0), np.arange(grid[0].size).reshape(grid.shape[1:])
        pairs = np.hstack(
            [[indices[:-1].ravel(), indices[1:].ravel()], [indices[:, :-1].ravel(), indices[:, 1:].ravel()]]
        )
        pairs = pairs[:, (labels[pairs[0]] != labels[pairs[1]]) & sample.valid[pairs].all(axis=0)]
        is_hard = bool(((sample.logits == sample.logits.max()) | (sample.logits == sample.logits.min())).all())
        is_too_fine = 8 * sample.logits.size > _MAX_GRID_SCORES or point_count >= pixel_count
        if pairs.shape[1] >= 3 * patch_count or is_too_fine or not is_hard:
            break
    if pairs.size:
        count = min(patch_count, pairs.shape[1])
        pairs = pairs[:, ((np.arange(count) + 0.5) * pairs.shape[1] / count).astype(np.intp)]
        centers = _locate_crossings(sampler, coordinates[:, pairs[0]], coordinates[:, pairs[1]], labels[pairs])
        return centers, labels[pairs], is_hard
    if is_hard or len(sample.logits) < 2:
        return coordinates[:, :0], pairs, is_hard
    # One label is the argmax everywhere, so the least certain pixels stand in for boundaries.
    ranking = np.argsort(sample.logits, axis=0)[:-3:-1]
    first, second = np.take_along_axis(sample.logits, ranking, axis=0)
    chosen = np.argsort(np.where(sample.valid, first - second, np.inf), kind="stable")[:patch_count]
    return coordinates[:, chosen], ranking[:, chosen], is_hard


def _create_jittered_grid(shape: tuple[int, ...], point_count: int) -> Coordinates:
    """Create (2, rows, columns) coordinates. The jitter keeps straight, thin structures from falling between them."""
    step = sqrt(prod(shape) / point_count)
    cells = np.indices([min(size, point_count, max(2, round(size / step))) for size in shape])
    jitter = (0.5 + 0.6180339887 * cells[::-1]) % 1
    return ((cells + jitter) * (np.array(shape) / cells.shape[1:])[:, None, None]).astype(np.intp)


def _locate_crossings(
    sampler: PixelSampler, starts: Coordinates, ends: Coordinates, labels: NDArray[np.intp]
) -> Coordinates:
    """Narrow each segment down to where its first label stops exceeding its second."""
    fractions, segments = np.linspace(0, 1, 17)[:, None], np.arange(starts.shape[1])
    while np.abs(ends - starts).max() > 4:
        points = np.rint(starts[:, None] + fractions * (ends - starts)[:, None]).astype(np.intp)
        first, second = sampler.sample(points.reshape(2, -1), np.tile(labels, len(fractions))).logits
        steps = np.maximum((first <= second).reshape(len(fractions), -1).argmax(axis=0), 1)
        starts, ends = points[:, steps - 1, segments], points[:, steps, segments]
    return starts
