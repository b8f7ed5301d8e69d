"""What coarse cells say beyond their contour: how sharp they are, and the fraction of each that the instance covers."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod, sqrt
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from crispseg.refinement.instances.planes import Plane, apply_matrices
from crispseg.utils.types import Shape, Window

type Form = Literal["binary", "fractions", "resampled", "scores"]
"""Cells of 0 or 1; the fractions of their area; these after interpolation or sharpening; or a model's uncertainty."""

_MAX_SAMPLE_COUNT = 12
_MAX_RAMP_WIDTHS: dict[Form, float] = {"binary": 0.15, "resampled": 0.42, "fractions": 0.85}
_RESAMPLED_RAMP_WIDTH = 1.1
_MIN_PLATEAU_FRACTION, _MAX_TAIL_RATIO = 0.2, 0.7
_STEP_COUNT, _STEP_SIZE = 5, 2.0


def classify_planes(planes: Sequence[Plane]) -> Form:
    """Determine the form of 2-D `planes` from one source, from a sample that does not depend on their order."""
    if planes[0].kind == "masks":
        return "binary"
    ordered = sorted(planes, key=lambda plane: plane.extent)
    samples = [_read_probabilities(plane) for plane in ordered[:: len(planes) // _MAX_SAMPLE_COUNT + 1]]
    ramp_width = np.median(list(map(_compute_ramp_width, samples)))
    for form, max_width in _MAX_RAMP_WIDTHS.items():
        if ramp_width < max_width:
            return form
    # Interpolated values reach 1 at a finite distance from the boundary, whereas a sigmoid has a long tail.
    ramp, shoulder, tail, plateau = np.histogram(np.concatenate(samples, None), [0.5, 0.9, 0.98, 0.9999, 2])[0]
    has_plateau = plateau > _MIN_PLATEAU_FRACTION * (ramp + shoulder + tail + plateau)
    return "resampled" if has_plateau and tail < _MAX_TAIL_RATIO * ramp else "scores"


def measure_resolution(plane: Plane, form: Form) -> float:
    """Measure the size in pixels of the cells of `plane`, or of those from which it was resampled."""
    cell_size = sqrt(prod(plane.cell_sizes))
    if form != "resampled":
        return cell_size
    return cell_size * max(1, _compute_ramp_width(_read_probabilities(plane)) / _RESAMPLED_RAMP_WIDTH)


def _read_probabilities(plane: Plane) -> NDArray[np.float32]:
    """Return the cells of `plane` as probabilities, rescaled so that its threshold is 0.5."""
    cells = np.asarray(plane.cells, np.float32)
    if plane.kind == "logits":
        return np.asarray(0.5 + 0.5 * np.tanh(0.5 * (cells - plane.threshold)), np.float32)
    threshold = plane.threshold / plane.scale
    probs = (cells / plane.scale).clip(0, 1)
    return probs * (1 - threshold) / (probs * (1 - threshold) + (1 - probs) * threshold)


def _compute_ramp_width(probs: NDArray[np.float32]) -> float:
    """Compute the mean width, in cells, of the transition from 0 to 1.

    It is 0 for a binary mask, about 0.6 for area fractions, and `4 / slope` for a sigmoid.
    """
    padded = np.zeros((probs.shape[0] + 2, probs.shape[1] + 2), np.float32)
    padded[1:-1, 1:-1] = probs
    length = np.hypot(padded[1:, 1:] - padded[:-1, 1:], padded[1:, 1:] - padded[1:, :-1]).sum()
    return float(4 * (probs * (1 - probs)).sum() / max(length, 1e-6))


def match_coverage(logits: NDArray[np.float32], window: Window, plane: Plane, shape: Shape) -> NDArray[np.float32]:
    """Shift the `logits` of a `window` of an image of `shape` until they cover each cell as much as `plane` states.

    This is iterative back-projection (Irani and Peleg, 1991): the image decides where the boundary runs within a cell.
    """
    pooling, is_complete = [], []
    for side, (start, _), size, count in zip(window, plane.extent, plane.cell_sizes, plane.cells.shape, strict=True):
        edges = (np.arange(side.start, side.stop + 1) - start) / size
        cumulative = np.minimum(np.maximum(np.subtract(edges, np.arange(count)[:, None], dtype=np.float32), 0), 1)
        pooling.append(cumulative[:, 1:] - cumulative[:, :-1])
        is_complete.append(cumulative[:, -1] - cumulative[:, 0] > 0.9)
    targets, interpolation = 2 * _read_probabilities(plane) - 1, plane.create_interpolation(window, shape)
    step_sizes, values = np.float32(_STEP_SIZE) * np.outer(*is_complete), logits / 2
    for _ in range(_STEP_COUNT):
        values += apply_matrices(step_sizes * (targets - apply_matrices(np.tanh(values), pooling)), interpolation)
    return np.asarray(values * 2, np.float32)
