"""The 95th percentile Hausdorff distance (HD95) and the surface Dice of one case, as MONAI defines them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from crispseg.metrics.counting import convert_mask_pair
from crispseg.utils.errors import InputError

SURFACE_TOLERANCE = 2.0


class SurfaceMetrics(NamedTuple):
    """One value for each requested label. NaN if the label is in neither mask."""

    hd95: np.ndarray
    """The larger of the two directed 95th percentile surface distances, in the units of `spacing`."""
    surface_dice: np.ndarray
    """The fraction of both surfaces that lies within `tolerance` of the other surface."""


def compute_surface_metrics(
    truth: ArrayLike,
    prediction: ArrayLike,
    labels: Iterable[int] = (1,),
    *,
    spacing: Sequence[float] | None = None,
    tolerance: float = SURFACE_TOLERANCE,
    ignore: int | None = 255,
) -> SurfaceMetrics:
    """Compute the HD95 and the surface Dice (normalized surface distance) of one image or volume.

    A label's surface consists of its pixels that share a face with another label or with the image border. A label
    that is in only one mask gets the worst values: a surface Dice of 0, and the image diagonal as its HD95.

    Parameters
    ----------
    truth, prediction : arrays or tensors of equal shape
        Class ids. Every axis is spatial.
    labels : ints
        The classes to measure.
    spacing : one float for each axis, optional
        The pixel or voxel size. By default 1.
    tolerance : float
        The largest distance that the surface Dice accepts, in the units of `spacing`.
    ignore : int or None
        The id of unlabeled pixels in `truth`. They are removed from both masks.

    Examples
    --------
    >>> truth = np.zeros((20, 20), int)
    >>> truth[5:15, 5:12] = 1
    >>> compute_surface_metrics(truth, np.roll(truth, 3, axis=1), spacing=(1, 0.5)).hd95
    array([1.5])
    """
    true_ids, predicted_ids = convert_mask_pair(truth, prediction)
    steps = _check_spacing(spacing, true_ids.ndim)
    check_tolerance(tolerance, "tolerance")
    is_ignored = true_ids == ignore if ignore is not None else np.zeros(true_ids.shape, bool)
    true_surface, predicted_surface = (_find_surface(ids, is_ignored) for ids in (true_ids, predicted_ids))
    true_labels, predicted_labels = true_ids[true_surface], predicted_ids[predicted_surface]
    true_points, predicted_points = np.transpose(true_surface) * steps, np.transpose(predicted_surface) * steps
    diagonal = math.hypot(*(steps * true_ids.shape))
    values = [
        _compare_surfaces(true_points[true_labels == label], predicted_points[predicted_labels == label], tolerance)
        for label in labels
    ]
    hd95, surface_dice = np.reshape(values, (-1, 2)).T
    return SurfaceMetrics(np.minimum(hd95, diagonal), surface_dice)


def check_tolerance(tolerance: float, parameter: str) -> float:
    if not 0 <= tolerance < math.inf:
        raise InputError(f"{parameter}= must be finite and non-negative, but is {tolerance}.", parameter=parameter)
    return float(tolerance)


def _check_spacing(spacing: Sequence[float] | None, axis_count: int) -> np.ndarray:
    steps = np.ones(axis_count) if spacing is None else np.asarray(spacing, np.float64)
    if steps.shape != (axis_count,) or not (np.isfinite(steps) & (steps > 0)).all():
        raise InputError(
            f"spacing= must hold one positive size for each of the {axis_count} axes, but is {spacing}.",
            parameter="spacing",
        )
    return steps


def _find_surface(ids: np.ndarray, is_ignored: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the indices of the surface pixels of all labels, in one pass for each axis."""
    is_surface, has_ignored = np.zeros(ids.shape, bool), is_ignored.any()
    for axis in range(ids.ndim):
        id_view, ignored_view, surface_view = (np.moveaxis(array, axis, 0) for array in (ids, is_ignored, is_surface))
        transitions = id_view[1:] != id_view[:-1]
        if has_ignored:
            transitions |= ignored_view[1:] != ignored_view[:-1]
        surface_view[1:] |= transitions
        surface_view[:-1] |= transitions
        surface_view[:1] = surface_view[-1:] = True
    if has_ignored:
        is_surface &= ~is_ignored
    return np.unravel_index(np.flatnonzero(is_surface), ids.shape)


def _compare_surfaces(true_points: np.ndarray, predicted_points: np.ndarray, tolerance: float) -> tuple[float, float]:
    """Return the HD95 and the surface Dice. A k-d tree's cost grows with the surface, not with the volume."""
    from scipy.spatial import KDTree  # Slow to import, and unused by the other metrics.

    if not len(true_points) or not len(predicted_points):
        return (math.inf, 0.0) if len(true_points) or len(predicted_points) else (math.nan, math.nan)
    directed_distances = [
        KDTree(targets, balanced_tree=False).query(points)[0]
        for points, targets in ((true_points, predicted_points), (predicted_points, true_points))
    ]
    hd95 = max(np.percentile(distances, 95) for distances in directed_distances)
    # The margin absorbs rounding, so that two steps of 0.7 are within a tolerance of 1.4.
    return float(hd95), float(np.mean(np.concatenate(directed_distances) <= tolerance * (1 + 1e-6)))
