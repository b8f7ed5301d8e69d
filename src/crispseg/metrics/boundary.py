"""IoU restricted to the pixels near boundaries: trimap IoU and Boundary IoU."""

import math
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from crispseg.metrics.confusion import ConfusionMatrix, PooledIoU
from crispseg.metrics.counting import convert_mask_pair, count_class_pixels
from crispseg.utils.errors import InputError

TRIMAP_WIDTH = 5
BOUNDARY_BAND_FRACTION = 0.02
"""The default width of the boundary band, relative to the image diagonal (Cheng et al. 2021)."""


def compute_trimap(mask: np.ndarray, width: int, spatial_dims: int) -> np.ndarray:
    """Mark the pixels whose window of side `2 * width + 1`, clipped to the image, contains more than one id."""
    trimap = np.zeros(mask.shape, bool)
    for axis in range(mask.ndim - spatial_dims, mask.ndim):
        # A window is uniform if its cross-sections along this axis and its center line are uniform.
        ids, trimap_view = np.moveaxis(mask, axis, 0), np.moveaxis(trimap, axis, 0)
        transitions = ids[1:] != ids[:-1]
        _dilate_first_axis(trimap_view, 1)
        trimap_view[1:] |= transitions
        trimap_view[:-1] |= transitions
        _dilate_first_axis(trimap_view, width - 1)
    return trimap


def _dilate_first_axis(flags: np.ndarray, radius: int) -> None:
    """Dilate `flags` along the first axis, in place, in about log2(radius) steps."""
    current_radius = 0
    while current_radius < min(radius, len(flags)):
        # A longer step would skip pixels near the ends of the axis, where a run of flags is truncated.
        step = min(current_radius + 1, radius - current_radius)
        previous_flags = flags.copy(order="K")
        flags[step:] |= previous_flags[:-step]
        flags[:-step] |= previous_flags[step:]
        current_radius += step


def compute_band_width(shape: tuple[int, ...]) -> int:
    """Return the default width of the boundary band in an image of `shape`."""
    return max(1, round(BOUNDARY_BAND_FRACTION * math.hypot(*shape)))


def compute_boundary_band(mask: np.ndarray, width: int | None, spatial_dims: int) -> np.ndarray:
    """Mark the pixels within `width` of another id or of the image border, for all classes at once."""
    width = width or compute_band_width(mask.shape[-spatial_dims:])
    boundary_band = compute_trimap(mask, width, spatial_dims)
    for axis in range(mask.ndim - spatial_dims, mask.ndim):
        view = np.moveaxis(boundary_band, axis, 0)
        view[:width] = view[-width:] = True
    return boundary_band


def check_width(width: int, parameter: str = "width") -> int:
    if width != int(width) or width < 1:
        raise InputError(f"{parameter}= must be an integer of at least 1 pixel, but is {width}.", parameter=parameter)
    return int(width)


def _convert_spatial_masks(truth: ArrayLike, prediction: ArrayLike, spatial_dims: int) -> tuple[np.ndarray, np.ndarray]:
    true_ids, predicted_ids = convert_mask_pair(truth, prediction)
    if not 1 <= spatial_dims <= true_ids.ndim:
        raise InputError(
            f"spatial_dims= must be 1 to {true_ids.ndim} for masks of shape {true_ids.shape}, but is {spatial_dims}.",
            parameter="spatial_dims",
        )
    return true_ids, predicted_ids


class TrimapIoU(ConfusionMatrix):
    """A confusion matrix of the pixels within `width` of a ground-truth boundary, including those of ignored regions.

    The last `spatial_dims` axes of a mask are spatial, and any leading axes are a batch. Pass 3 for volumes.

    Examples
    --------
    >>> truth = np.zeros((8, 8), int)
    >>> truth[1:6, 1:6] = 1
    >>> float(TrimapIoU(2, width=1).update(truth, np.roll(truth, 1, axis=1)).iou[1]) == 11 / 21
    True
    """

    def __init__(
        self, num_labels: int, ignore: int | None = 255, *, width: int = TRIMAP_WIDTH, spatial_dims: int = 2
    ) -> None:
        super().__init__(num_labels, ignore)
        self.width, self.spatial_dims = check_width(width), spatial_dims

    @override
    def update(self, truth: ArrayLike, prediction: ArrayLike) -> Self:
        """Accumulate one mask or a batch."""
        true_ids, predicted_ids = _convert_spatial_masks(truth, prediction, self.spatial_dims)
        self._accumulate_counts(true_ids, predicted_ids, compute_trimap(true_ids, self.width, self.spatial_dims))
        return self


class BoundaryIoU(PooledIoU):
    """The IoU of each class's true and predicted boundary bands (Cheng et al. 2021).

    A band is `width` pixels wide, by default 2% of each image's diagonal. The last `spatial_dims` axes of a mask are
    spatial, and any leading axes are a batch. Pass 3 for volumes.

    Examples
    --------
    >>> truth = np.zeros((8, 8), int)
    >>> truth[1:6, 1:6] = 1
    >>> float(BoundaryIoU(2).update(truth, np.roll(truth, 1, axis=1)).iou[1]) == 8 / 24
    True
    """

    def __init__(
        self, num_labels: int, ignore: int | None = 255, *, width: int | None = None, spatial_dims: int = 2
    ) -> None:
        super().__init__(num_labels, ignore, (3, num_labels))
        self.width, self.spatial_dims = None if width is None else check_width(width), spatial_dims

    def update(self, truth: ArrayLike, prediction: ArrayLike) -> Self:
        """Accumulate one mask or a batch."""
        masks = _convert_spatial_masks(truth, prediction, self.spatial_dims)
        boundary_bands = (compute_boundary_band(mask, self.width, self.spatial_dims) for mask in masks)
        self._totals += count_class_pixels(*masks, self.num_labels, self.ignore, *boundary_bands)
        return self
