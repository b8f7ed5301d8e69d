"""Estimation of an object's mask from its bounding box and the image alone.

As in GrabCut, the box's surroundings are background, the color models of both classes are refitted in each iteration,
and a smoothness term couples neighbors. The color models are kernel densities on the permutohedral lattice, and the
solver is mean-field inference.
"""

from math import ceil, prod
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Array, Backend, Features, Message
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.core.detections import Detections, Region
from crispseg.core.guide_image import GuideImage
from crispseg.core.separable import Taps
from crispseg.crf.factor import Factor
from crispseg.crf.mean_field import run_mean_field
from crispseg.crf.terms.base import TermContext
from crispseg.crf.terms.pairwise import build_masked_lattice
from crispseg.crf.terms.smoothness import Smoothness
from crispseg.utils.types import Window

_CONTEXT_FRACTION = 1 / 3
"""The width of the context around the box, as a fraction of its sides."""
_CENTER_LOG_ODDS, _BOUNDARY_LOG_ODDS = 1.1, -0.6
"""The object's prior log-odds at the box's center, and on its inscribed ellipse."""
_SPATIAL_SIGMA_FRACTION, _COLOR_SIGMA_FRACTION = 0.6, 0.4
"""The color models' sigmas, as fractions of the box's sides and of the colors' standard deviation."""
_COLOR_WEIGHT, _DENSITY_FLOOR = 1.3, 0.02
_SMOOTHNESS, _ITERATIONS = Smoothness(1.3, 2.0), 5
_MAX_PIXELS = {2: 1 << 13, 3: 1 << 15}
"""By axis count. Larger boxes are solved on a subsampled grid."""
_MAX_CHANNELS = 3
_BACKGROUND_LOG_ODDS = 30.0


def find_foregrounds(guide_image: GuideImage, detections: Detections) -> Detections:
    """Return the detections, with an estimated mask for each one that has none."""
    pairs = zip(detections.boxes, detections.regions, strict=True)
    return detections.with_regions(
        [region or estimate_foreground(guide_image, box) for box, region in pairs], guide_image.shape
    )


def estimate_foreground(guide_image: GuideImage, box: NDArray[Any]) -> Region:
    starts, stops = box.reshape(2, -1)[:, ::-1]
    inner = _create_window(starts, stops, guide_image.shape)
    sides = [side.stop - side.start for side in inner]
    if not prod(sides):
        return Region(inner, np.zeros(sides, bool))
    margin = np.maximum(_CONTEXT_FRACTION * np.array(sides), 2)
    outer = _create_window(starts - margin, stops + margin, guide_image.shape)
    excess = prod(side.stop - side.start for side in outer) / _MAX_PIXELS[len(outer)]
    step = max(1, ceil(excess ** (1 / len(outer))))
    grid = tuple(slice(side.start, side.stop, step) for side in outer)
    coordinates = [np.arange(side.start, side.stop, step) for side in outer]
    radii = _compute_squared_radii(coordinates, starts, stops)
    inside = np.zeros(radii.shape, bool)
    ends = [
        np.searchsorted(axis_values, (side.start, side.stop))
        for axis_values, side in zip(coordinates, inner, strict=True)
    ]
    inside[tuple(slice(*pair) for pair in ends)] = True
    prior = np.where(inside, _CENTER_LOG_ODDS + (_BOUNDARY_LOG_ODDS - _CENTER_LOG_ODDS) * radii, -_BACKGROUND_LOG_ODDS)

    colors = guide_image.colors.reshape(*guide_image.shape, -1)[grid].reshape(radii.size, -1)
    valid = None if guide_image.valid is None else guide_image.valid.reshape(guide_image.shape)[grid].reshape(-1)
    positions = [
        (axis_values - axis_values[0]) / (_SPATIAL_SIGMA_FRACTION * side)
        for axis_values, side in zip(coordinates, sides, strict=True)
    ]
    probability = _infer_foreground_probability(prior, _project_colors(colors), positions, valid)
    if step > 1:
        for axis, (side, axis_values) in enumerate(zip(inner, coordinates, strict=True)):
            probability = _interpolate_axis(
                probability, axis, (np.arange(side.start, side.stop) - axis_values[0]) / step
            )
    else:
        probability = probability[
            tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
        ]
    mask = probability > 0.5
    # If the colors do not separate the object, fall back to the inscribed ellipse.
    if np.count_nonzero(mask) < 0.1 * mask.size:
        radii = _compute_squared_radii([np.arange(side.start, side.stop) for side in inner], starts, stops)
        mask = radii <= 1
    return Region(inner, mask)


def _create_window(starts: NDArray[Any], stops: NDArray[Any], shape: tuple[int, ...]) -> Window:
    ends = np.clip([np.floor(starts), np.ceil(stops)], 0, shape).astype(int).T.tolist()
    return tuple(slice(start, stop) for start, stop in ends)


def _compute_squared_radii(
    coordinates: list[NDArray[Any]], starts: NDArray[Any], stops: NDArray[Any]
) -> NDArray[np.float32]:
    """Return 0 at the box's center and 1 on its inscribed ellipse."""
    centers, radii = (starts + stops) / 2, np.maximum((stops - starts) / 2, 0.75)
    axes = [
        np.float32((axis_values + 0.5 - center) / radius) ** 2
        for axis_values, center, radius in zip(coordinates, centers, radii, strict=True)
    ]
    return sum(np.ix_(*axes))  # type: ignore[return-value]


def _project_colors(colors: NDArray[Any]) -> NDArray[np.float32]:
    """Project colors onto their principal components, in units of sigma. This amplifies low-variance components."""
    colors = colors.astype(np.float32)
    sample = colors[:: len(colors) // 499 | 1]
    mean = sample.mean(axis=0)
    variances, axes = (part[..., -_MAX_CHANNELS:] for part in np.linalg.eigh((sample - mean).T @ (sample - mean)))
    deviations = np.sqrt(np.maximum(variances, 0) / len(sample))
    sigmas = _COLOR_SIGMA_FRACTION * deviations + 1
    return (colors - mean) @ (axes / sigmas).astype(np.float32)


def _infer_foreground_probability(
    prior: NDArray[Any], colors: NDArray[np.float32], positions: list[NDArray[Any]], valid: Any
) -> NDArray[np.float32]:
    """Return the probability of the object at each pixel."""
    shape, labels = prior.shape, np.arange(2)
    backend = CpuBackend(shape, 2)
    unary = np.zeros((prior.size, backend.row_width), np.float32)
    unary[:, 1] = prior.reshape(-1)
    axis_positions = [(axis, axis_values.astype(np.float32)) for axis, axis_values in enumerate(positions)]
    features = Features(shape, axis_positions, colors, np.ones(colors.shape[1], np.float32))
    context = TermContext(GuideImage(shape, colors, (1.0,) * len(shape), (0,) * len(shape)), backend, labels, labels)
    factors = [_ColorModelFactor(backend, features, valid), _SMOOTHNESS.create_factor(context)]
    marginals = run_mean_field(Message(None, unary), factors, _ITERATIONS, backend, find_argmax=False).marginals
    return marginals[:, 1].reshape(shape)


class _ColorModelFactor(Factor):
    """Adds to each class the log-likelihood of a pixel's color under that class's local color density."""

    def __init__(self, backend: Backend, features: Features, valid: Any) -> None:
        self.splat_target = lattice = build_masked_lattice(backend, features, valid)
        self._operator = lattice.operator
        self._gain = backend.pad_to_row_width(np.full(2, _COLOR_WEIGHT))

    @override
    def compute_message(self, splatted_marginals: Array, state: Any) -> tuple[Message, Any]:
        density = splatted_marginals / (np.ones(len(splatted_marginals), np.float32) @ splatted_marginals + 1e-6)
        total_density = (density[:, 0] + density[:, 1])[:, None]
        return Message(self._operator, np.log(density + _DENSITY_FLOOR * total_density + 1e-20), self._gain), None


def _interpolate_axis(values: NDArray[Any], axis: int, coordinates: NDArray[Any]) -> NDArray[Any]:
    taps = Taps.create_interpolation(coordinates, values.shape[axis])
    weight = taps.weight.T.reshape(2, -1, *(1,) * (values.ndim - axis - 1))
    return values.take(taps.index[:, 0], axis) * weight[0] + values.take(taps.index[:, 1], axis) * weight[1]
