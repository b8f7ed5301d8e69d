"""Conversion of logits to label maps, and resizing between the network's input size and the image size."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from crispseg.nn.networks.base import resize_bilinear
from crispseg.utils.errors import InputError

_MAX_STRIP_ELEMENTS = 1 << 22
_MAX_BOUNDARY_FRACTION = 0.15  # Above this fraction of boundary cells, resizing whole planes is faster.


def compute_argmax_labels(logits: Tensor, dtype: np.dtype) -> np.ndarray:
    """Compute the argmax over the first axis. Ties resolve to the lowest label."""
    if logits.device.type != "cpu":
        return logits.argmax(0).numpy(force=True).astype(dtype)
    # Plane-wise comparisons are several times faster than an argmax with a large stride.
    scores = logits.numpy()
    max_scores = scores.max(0)
    labels, pending = np.zeros(max_scores.shape, dtype), np.ones(max_scores.shape, bool)
    for plane in scores[:-1]:
        pending &= plane != max_scores
        labels += pending
    return labels


def resize_labels(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize a label map by nearest-neighbor interpolation with half-pixel centers."""
    if mask.shape == tuple(shape):
        return mask
    rows, columns = (
        ((np.arange(target_size) + 0.5) * source_size / target_size).astype(int)
        for source_size, target_size in zip(mask.shape, shape, strict=True)
    )
    return mask.take(rows, 0).take(columns, 1)


def _compute_interpolation_weights(source_size: int, target_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two source indices of each target index in linear interpolation, and the second one's weight."""
    centers = (torch.arange(target_size, dtype=torch.float64) + 0.5) * source_size / target_size - 0.5
    centers = centers.clamp(0, source_size - 1)
    lower_indices = centers.long()
    return lower_indices, (lower_indices + 1).clamp(max=source_size - 1), (centers - lower_indices).float()


def resize_in_strips(logits: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    """Resize (L, h, w) logits bilinearly to `shape`, and yield the result in strips from top to bottom."""
    label_count, source_height, _ = logits.shape
    height, width = shape
    strip_height = max(1, _MAX_STRIP_ELEMENTS // (label_count * width))
    chunks = (
        values.to(logits.device).split(strip_height) for values in _compute_interpolation_weights(source_height, height)
    )
    for above, below, weight in zip(*chunks, strict=True):
        strip = torch.lerp(logits[:, above], logits[:, below], weight[:, None])
        yield resize_bilinear(strip[None], (len(above), width))[0]


def compute_resized_labels(logits: Tensor, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Compute the argmax labels of (L, h, w) logits after bilinear resizing to `shape`.

    A label that is the argmax at all four corners of a cell is the argmax inside it, so only boundary cells are
    interpolated.
    """
    coarse_labels = compute_argmax_labels(logits, dtype)
    if coarse_labels.shape == tuple(shape):
        return coarse_labels
    corners = np.pad(coarse_labels, (0, 1), mode="edge")
    is_boundary = (
        (coarse_labels != corners[1:, :-1]) | (coarse_labels != corners[:-1, 1:]) | (coarse_labels != corners[1:, 1:])
    )
    if is_boundary.mean() > _MAX_BOUNDARY_FRACTION or logits.device.type != "cpu":
        return np.concatenate([compute_argmax_labels(strip, dtype) for strip in resize_in_strips(logits, shape)])
    (above, below, row_weights), (left, right, column_weights) = map(
        _compute_interpolation_weights, coarse_labels.shape, shape
    )
    labels, is_boundary = (cells.take(left.numpy(), 1).take(above.numpy(), 0) for cells in (coarse_labels, is_boundary))
    planes, width = logits.flatten(1), coarse_labels.shape[1]
    for pixels in torch.from_numpy(np.flatnonzero(is_boundary)).split(max(1, _MAX_STRIP_ELEMENTS // 8 // len(logits))):
        y, x = pixels // shape[1], pixels % shape[1]
        rows, columns = (above[y] * width, below[y] * width), (left[x], right[x])
        a, b, c, d = (planes.gather(1, (i + j).expand(len(planes), -1)) for j in columns for i in rows)
        interpolated = a.lerp_(b, row_weights[y]).lerp_(c.lerp_(d, row_weights[y]), column_weights[x])
        labels.put(pixels.numpy(), compute_argmax_labels(interpolated, dtype))
    return labels


def check_mask_shape(mask: np.ndarray, shape: Sequence[int]) -> None:
    if np.shape(mask) != tuple(shape):
        raise InputError(f"The mask has shape {np.shape(mask)}, but it must have the image's shape {tuple(shape)}.")
