"""Detection of scores that are flipped, rotated or transposed relative to their image."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations, product
from math import hypot, prod
from operator import add
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.alignment import (
    AlignmentScorer,
    ContentBox,
    ScoreSampler,
    compute_excess,
    compute_gradients,
    convert_to_finite,
    convert_to_foreground,
    correlate_gradients,
    create_edge_map,
)
from crispseg.core.grid_sampling import read_uniform_grid
from crispseg.utils.errors import InputError
from crispseg.utils.types import Shape

_SCREENING_GRID_SIZES = {2: 32, 3: 12}
_MIN_SCREENING_STRIDE = 4
_MAX_SMALL_IMAGE_AREA = 192 * 192
_INCONCLUSIVE_EXCESS, _SHIFTED_EXCESS = 1.0, 0.5
_MAX_RIVAL_COUNT = 3
_MAX_SHIFT_FRACTION, _MIN_SHIFT_PIXELS = 0.05, 6
"""Scores that align after a shift of this size are inaccurate, not flipped."""


class _Thresholds(NamedTuple):
    """The values of `compute_excess` that fail the screening, and that overrule the caller."""

    screening: float
    decisive: float


# The screening grid may miss the thin structures of a large image, so there the scores must align best as they are.
# A small image is often a crop with one inaccurate boundary, whose flip may align by chance.
_LARGE_IMAGE_THRESHOLDS, _SMALL_IMAGE_THRESHOLDS = _Thresholds(0.0, 3.0), _Thresholds(2.0, 5.0)


class _Orientation(NamedTuple):
    axis_order: tuple[int, ...]
    flipped_axes: tuple[int, ...]

    def transform(self, planes: NDArray[Any]) -> NDArray[Any]:
        steps = (slice(None, None, -1 if axis in self.flipped_axes else 1) for axis in range(planes.ndim - 1))
        return planes.transpose(0, *(axis + 1 for axis in self.axis_order))[:, *steps]

    def describe(self) -> str:
        is_transposed = self.axis_order != tuple(sorted(self.axis_order))
        if len(self.axis_order) == 3:
            steps = [f"transposed to the axis order {self.axis_order}"] * is_transposed
            return " and ".join(steps + [f"flipped along the axes {self.flipped_axes}"] * bool(self.flipped_axes))
        if is_transposed:
            return "rotated by 90 degrees" if len(self.flipped_axes) == 1 else "transposed"
        flips: dict[tuple[int, ...], str] = {(0,): "flipped vertically", (1,): "flipped horizontally"}
        return flips.get(self.flipped_axes, "rotated by 180 degrees")


class Screening(NamedTuple):
    """A fast comparison of all orientations on a sparse grid, which clears most inputs."""

    grid_shape: Shape
    orientations: list[_Orientation]
    """The identity is first."""
    permutations: NDArray[np.intp]
    """(orientations, 1, *grid): the flat grid index that each orientation moves to each point."""
    thresholds: _Thresholds

    def compute_evidence(self, colors: NDArray[np.float32], sample: NDArray[Any], kind: str) -> NDArray[np.float32]:
        """Return the (..., orientations) evidence for (..., L, *grid) scores and the (..., C, *grid) `colors`."""
        rank = len(self.grid_shape)
        is_soft = kind != "labels" and sample.shape[-rank - 1] <= 2
        if is_soft:
            plane = convert_to_foreground(convert_to_finite(sample), kind, rank)
        else:
            plane = convert_to_finite(sample) if kind == "labels" else sample.argmax(-rank - 1).astype(np.float32)
        plane = plane.reshape(*sample.shape[: -rank - 1], -1)
        gradients = compute_gradients(plane.take(self.permutations, -1), rank)
        if not is_soft:  # The difference of two ids shows only that they differ.
            np.sign(gradients.view(np.float32), out=gradients.view(np.float32))
        return correlate_gradients(gradients, create_edge_map(colors, rank))

    def is_cleared(self, evidence: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Whether the result of `compute_evidence` makes `check_orientation` unnecessary."""
        return compute_excess(evidence[..., 1:].max(axis=-1), evidence[..., 0]) <= self.thresholds.screening


@lru_cache(maxsize=64)
def create_screening(shape: Shape, cell_shape: Shape) -> Screening:
    """Return the `Screening` for an image of `shape` and scores of `cell_shape`."""
    max_count = _SCREENING_GRID_SIZES[len(shape)]
    # Axes with the same number of cells may have been swapped, so they get the same number of points.
    sizes = [min(size for size, other in zip(shape, cell_shape, strict=True) if other == count) for count in cell_shape]
    max_counts = [min(size, max_count, max(8, size // _MIN_SCREENING_STRIDE)) for size in sizes]
    # Skipping only a few cells would space the points unevenly.
    grid_shape = tuple(
        count if count <= min(size, 1.5 * limit) else limit
        for size, count, limit in zip(sizes, cell_shape, max_counts, strict=True)
    )
    orientations = _list_orientations(tuple(zip(grid_shape, cell_shape, strict=True)))
    is_small = prod(shape[-2:]) <= _MAX_SMALL_IMAGE_AREA
    points = np.arange(prod(grid_shape)).reshape(1, *grid_shape)
    indices = np.array([orientation.transform(points) for orientation in orientations], order="C")
    return Screening(
        grid_shape, orientations, indices, _SMALL_IMAGE_THRESHOLDS if is_small else _LARGE_IMAGE_THRESHOLDS
    )


def check_orientation(
    scorer: AlignmentScorer, sampler: ScoreSampler, box: ContentBox | None, sample: NDArray[Any] | None = None
) -> None:
    """Raise `InputError` if the scores align decisively better when flipped, rotated or transposed.

    `sample` holds the scores inside `box` on the grid of their `Screening`, if they were already read.
    """
    screening = create_screening(scorer.shape, scorer.shape if box else sampler.cell_shape)
    sample = read_uniform_grid(sampler.planes, screening.grid_shape, 1, box) if sample is None else sample
    sample = sample if sampler.scale == 1 else sample / np.float32(sampler.scale)
    evidence = screening.compute_evidence(scorer.read_colors(screening.grid_shape), sample, sampler.kind)
    if screening.is_cleared(evidence):
        return
    orientations = screening.orientations
    if len(scorer.shape) == 3:
        orientations = [orientations[index] for index in (0, *1 + np.argsort(-evidence[1:])[:_MAX_RIVAL_COUNT])]
    total_excess = np.zeros(len(orientations) - 1)
    # The finer grid resolves thin structures, and the coarser one tolerates inaccurate boundaries.
    for factor in (1, 2):
        grid_shape = _scale_grid(scorer, orientations, factor)
        planes = sampler.sample_probabilities(grid_shape, [box])[0]
        if (planes == planes[:, *[slice(1)] * len(grid_shape)]).all():
            return
        evidence = scorer.compute_evidence(np.stack([orientation.transform(planes) for orientation in orientations]))
        total_excess += compute_excess(evidence[1:], evidence[0])
        best = 1 + int(np.argmax(total_excess))
        if (excess := np.max(total_excess) / factor) <= _INCONCLUSIVE_EXCESS:
            return
    if excess <= screening.thresholds.decisive:
        return
    shifted_evidence = (scorer.compute_evidence(shifted[None])[0] for shifted in _shift_planes(planes, scorer.shape))
    if all(compute_excess(evidence[best], other) > _SHIFTED_EXCESS for other in shifted_evidence):
        raise InputError(
            f"{sampler.kind}= does not match the image, but matches it when {orientations[best].describe()} (edge "
            f"alignment {evidence[best]:.1f} against {evidence[0]:.1f}). Undo the flip or rotation. It often comes "
            "from test-time augmentation, an EXIF orientation or another axis order. If the orientation is correct, "
            "pass check_alignment=False.",
            parameter=(sampler.kind, "check_alignment"),
        )


def _scale_grid(scorer: AlignmentScorer, orientations: list[_Orientation], factor: int) -> Shape:
    """Return the scorer's grid, `factor` times denser in the last two axes, in a shape that `orientations` keep."""
    counts = [*scorer.grid_shape[:-2], *(factor * count for count in scorer.grid_shape[-2:])]
    counts = list(map(min, counts, scorer.shape))
    for orientation in orientations * 2:
        counts = [min(count, counts[axis]) for count, axis in zip(counts, orientation.axis_order, strict=True)]
    return tuple(counts)


def _list_orientations(sizes: tuple[tuple[int, int], ...]) -> list[_Orientation]:
    """Return the orientations that swap only axes of equal `sizes`, the identity first."""
    axes = range(len(sizes))
    orders = [order for order in permutations(axes) if tuple(sizes[axis] for axis in order) == sizes]
    flips = [tuple(axis for axis in axes if flags[axis]) for flags in product((False, True), repeat=len(axes))]
    return [_Orientation(order, flipped_axes) for order in orders for flipped_axes in flips]


def _shift_planes(planes: NDArray[np.float32], shape: Shape) -> Iterator[NDArray[np.float32]]:
    """Yield (L, *grid) `planes` at small offsets, the smallest first. The grid spans an image of `shape`."""
    grid_shape = planes.shape[1:]
    radii = [
        round(count * min(max(_MAX_SHIFT_FRACTION, _MIN_SHIFT_PIXELS / size), 2 * _MAX_SHIFT_FRACTION))
        for count, size in zip(grid_shape, shape, strict=True)
    ]
    padded = np.pad(planes, [(0, 0), *((radius, radius) for radius in radii)], "edge")
    # The gradients span two points, so every second offset suffices.
    axis_offsets = ({0, *range(-radius, radius + 1, 1 + (radius > 3))} for radius in radii)
    for offsets in sorted(product(*axis_offsets), key=lambda offsets: hypot(*offsets)):
        starts = map(add, radii, offsets)
        yield padded[:, *(slice(start, start + count) for start, count in zip(starts, grid_shape, strict=True))]
