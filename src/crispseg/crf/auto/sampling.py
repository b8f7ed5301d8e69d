"""Reading an image and its scores at single pixels, which is all that the automatic settings need."""

from collections.abc import Iterable
from itertools import product
from math import log, prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, is_tensor
from crispseg.core.device_batching import Selection, apply_batched, read_elements, read_selections
from crispseg.core.guide_image import GuideImage
from crispseg.core.hard_labels import HardLabels
from crispseg.core.scores import Scores, SoftScores
from crispseg.utils.types import Shape

Coordinates = NDArray[np.intp]
"""(axes, n) pixel coordinates."""

_DEFAULT_ODDS = 0.7 / 0.3
_MAX_MAGNITUDE = np.float32(1e30)


class PixelSample(NamedTuple):
    colors: NDArray[Any]
    """(n, C) colors in 8-bit levels."""
    valid: NDArray[np.bool_]
    """(n,) flags, False at nodata pixels."""
    logits: NDArray[np.float32]
    """(labels, n) logits, as upsampling gives them."""


class PixelSampler(Protocol):
    """An input that need not be in memory."""

    @property
    def shape(self) -> Shape: ...

    @property
    def spacing(self) -> tuple[float, ...]: ...

    def sample(self, coordinates: Coordinates, labels: NDArray[np.intp] | None = None, /) -> PixelSample:
        """Read the pixels at `coordinates`, with the logits of all labels or of the (k, n) indices in `labels`."""

    def sample_labels(self, rows: NDArray[np.intp], columns: NDArray[np.intp], /) -> NDArray[np.int32]:
        """Read the index of the best label at each of the sorted `rows` and `columns`, or -1 at nodata pixels."""


class ArraySampler:
    """The `PixelSampler` of an input in memory."""

    def __init__(self, guide_image: GuideImage, scores: Scores) -> None:
        self._guide_image, self._scores = guide_image, scores
        self.shape, self.spacing = guide_image.shape, guide_image.spacing

    def sample(self, coordinates: Coordinates, labels: NDArray[np.intp] | None = None) -> PixelSample:
        guide_image, scores = self._guide_image, self._scores
        pixels = np.ravel_multi_index(tuple(coordinates), self.shape)
        labels = np.arange(len(scores.ids))[:, None] if labels is None else labels
        color_selection = Selection(guide_image.colors, [pixels])
        if isinstance(scores, HardLabels):
            colors, cell_labels = read_selections(
                color_selection, Selection(scores.index, self._find_cells(coordinates))
            )
            # The default confidence is used here, so that the temperature does not cancel the caller's.
            logits = (labels == cell_labels) * np.float32(log(_DEFAULT_ODDS * max(1, len(scores.ids) - 1)))
        else:
            offsets, weights = self._find_corners(coordinates)
            indices = labels * prod(scores.cell_shape) + offsets[:, None]
            colors, values = read_selections(color_selection, Selection(scores.planes.reshape(-1), [indices]))
            logits = _interpolate_logits(scores, values, weights)
        valid = np.ones(len(pixels), bool) if guide_image.valid is None else guide_image.valid[pixels] > 0
        return PixelSample(colors, valid, logits)

    def sample_labels(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.int32]:
        scores, valid = self._scores, self._guide_image.valid
        cell_rows, cell_columns = self._find_cells([rows, columns])
        labels = scores.index if isinstance(scores, HardLabels) else scores.planes
        if is_tensor(labels):
            labels = labels if isinstance(scores, HardLabels) else apply_batched(_find_best_labels, labels)
            labels = read_elements(labels, np.ix_(cell_rows, cell_columns))
        elif isinstance(scores, HardLabels):
            labels = labels[cell_rows].take(cell_columns, axis=1)
        else:
            labels = labels[:, cell_rows[:, None], cell_columns].argmax(0)
        labels = labels.astype(np.int32, copy=False)
        return labels if valid is None else np.where(valid.reshape(self.shape)[np.ix_(rows, columns)] > 0, labels, -1)

    def _find_cells(self, coordinates: Iterable[NDArray[np.intp]]) -> list[NDArray[np.intp]]:
        axes = zip(coordinates, self._scores.cell_shape, self.shape, strict=True)
        return [positions * cell_count // size for positions, cell_count, size in axes]

    def _find_corners(self, coordinates: Coordinates) -> tuple[NDArray[np.intp], list[Any]]:
        """Return the (corners, n) flat indices of the cells that are interpolated, and each corner's weights."""
        scores = self._scores
        axis_taps: list[list[tuple[Any, Any]]] = []
        stride = 1
        for positions, cell_count, size in reversed([*zip(coordinates, scores.cell_shape, self.shape, strict=True)]):
            if cell_count == size:
                axis_taps.append([(positions * stride, 1)])
            else:
                cell_positions = np.minimum(
                    np.maximum((positions + 0.5) * (cell_count / size) - 0.5, 0), cell_count - 1
                )
                lower = cell_positions.astype(np.intp)
                upper, weight = np.minimum(lower + 1, cell_count - 1), (cell_positions - lower).astype(np.float32)
                axis_taps.append([(lower * stride, 1 - weight), (upper * stride, weight)])
            stride *= cell_count
        corners = list(product(*axis_taps))
        offsets = np.array([sum(offset for offset, _ in corner) for corner in corners])
        return offsets, [prod(weight for _, weight in corner) for corner in corners]


def _interpolate_logits(
    scores: SoftScores, corner_values: NDArray[np.float32], weights: list[Any]
) -> NDArray[np.float32]:
    total = np.float32(0)
    for values, weight in zip(corner_values, weights, strict=True):
        # This also replaces NaN, which `run_inference` refuses later with its position.
        total = total + np.fmin(np.fmax(values, -_MAX_MAGNITUDE), _MAX_MAGNITUDE) * weight
    return np.where(total > 0, scores.compute_logits(total), -_MAX_MAGNITUDE) if scores.are_probs else np.asarray(total)


def _find_best_labels(planes: DeviceArray) -> DeviceArray:
    return planes.argmax(1).int()
