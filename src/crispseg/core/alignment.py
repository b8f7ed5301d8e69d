"""Evidence of how well the boundaries in scores align with the edges of an image.

The gradients of both are compared on a coarse grid. The evidence resembles a z-score: about 1 for unrelated inputs,
and 5 to 30 for a segmentation of the image. It is comparable between placements of the same scores.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import is_tensor
from crispseg.core.grid_sampling import SliceableArray, create_axis_indices, pool_blocks, read_grid, read_uniform_grid
from crispseg.core.nodata import compute_nodata_mask
from crispseg.utils.types import Shape

type ContentBox = tuple[tuple[float, float], ...]
"""The (start, stop) of the image within the scores, in cells, for each spatial axis."""

type NodataSource = float | Sequence[float] | SliceableArray | None
"""A nodata value, or a bool mask of the image's spatial shape."""

_GRID_SIZES = {2: 64, 3: 32}
_MAX_OVERSAMPLING = 3
_MAX_CHANNELS, _MAX_LABELS = 8, 4
_DIRECTED_WEIGHT = 0.35
_EPSILON = np.float32(1e-12)


class EdgeMap(NamedTuple):
    """The gradients of an image at the P interior points of a grid, with any leading batch axes."""

    directions: NDArray[np.complex64]
    """(..., P, 1): the squared gradient as a complex number, summed over the channels, standardized and conjugated."""
    gradients: NDArray[np.complex64]
    """(..., P, C): the gradient of each channel, standardized and conjugated."""


def compute_gradients(planes: NDArray[Any], rank: int) -> NDArray[np.complex64]:
    """Return the central differences of (..., *grid) `planes` along the last two axes, as (..., P) complex numbers."""
    *leading_shape, row_count, column_count = planes.shape
    gradients = np.empty((*leading_shape, max(row_count - 2, 0), max(column_count - 2, 0)), np.complex64)
    gradients.real = planes[..., 2:, 1:-1] - planes[..., :-2, 1:-1]
    gradients.imag = planes[..., 1:-1, 2:] - planes[..., 1:-1, :-2]
    return gradients.reshape(*planes.shape[:-rank], -1)


def create_edge_map(colors: NDArray[Any], rank: int, *, whiten: bool = False) -> EdgeMap:
    """Compute the `EdgeMap` of (..., C, *grid) float32 `colors` in 0..255, where NaN marks nodata."""
    gradients = compute_gradients(colors, rank)
    parts = gradients.view(np.float32)
    parts[np.isnan(parts)] = 0
    if whiten and len(parts) > 1:  # Otherwise shading would outweigh changes of hue.
        variances, axes = np.linalg.eigh((parts @ parts.T).astype(float))
        parts[:] = (axes / np.sqrt(np.abs(variances) / (variances[-1] + 1e-30) + 0.01)).T.astype(np.float32) @ parts
    magnitudes = np.abs(gradients).sum(axis=-2, keepdims=True)
    scale = np.float32(1 / max(magnitudes.shape[-1], 1))
    # The weights saturate, so that a few strong edges do not outweigh a long faint one.
    weights = 1 / (magnitudes + (3 * scale * magnitudes.sum(axis=-1, keepdims=True) + 1e-6))
    directions = np.square(gradients).sum(axis=-2, keepdims=True) * (weights / (magnitudes + _EPSILON))
    directions -= scale * directions.sum(axis=-1, keepdims=True)
    gradients *= weights
    return EdgeMap(_standardize(directions, scale), _standardize(gradients, scale))


def correlate_gradients(gradients: NDArray[np.complex64], edges: EdgeMap) -> NDArray[np.float32]:
    """Return the evidence for each of K candidates, from their (..., K, L, P) gradients.

    A true boundary is parallel to the image's edges, and the color changes in a consistent direction on entering a
    label. Squaring a gradient doubles its angle, which makes the first test independent of the gradient's sign.
    """
    if not gradients.size:
        return np.zeros(gradients.shape[:-2], np.float32)
    squares = np.square(gradients)
    squares = squares[..., 0, :] if squares.shape[-2] == 1 else squares.sum(axis=-2)
    norms = np.sqrt(np.abs(squares) + _EPSILON)
    undirected = ((squares * (1 / norms)) @ edges.directions).real[..., 0]
    directed = (gradients.reshape(*norms.shape[:-2], -1, norms.shape[-1]) @ edges.gradients).real
    directed = directed.reshape(*undirected.shape, -1)
    return (undirected + _DIRECTED_WEIGHT * np.sqrt(np.vecdot(directed, directed))) / np.sqrt(
        2 * np.vecdot(norms, norms)
    )


def convert_to_color_planes(pixels: NDArray[Any], rank: int) -> NDArray[np.float32]:
    """Convert (..., *grid, C) `pixels` to the `colors` of `create_edge_map`."""
    axes = range(pixels.ndim)
    planes = pixels[..., :: -(-pixels.shape[-1] // _MAX_CHANNELS)].transpose(
        *axes[: -rank - 1], -1, *axes[-rank - 1 : -1]
    )
    if planes.dtype == np.uint8:
        return planes.astype(np.float32, "C")
    planes, image_axes = planes.astype(float, "C"), tuple(range(-rank - 1, 0))
    planes[np.isinf(planes)] = np.nan
    planes -= np.fmin.reduce(planes, image_axes, keepdims=True)
    return (planes / (np.fmax.reduce(planes, image_axes, keepdims=True) / 255 + 1e-300)).astype(np.float32)


class AlignmentScorer:
    """Scores probability maps against one (*shape, C) image, on grids of any size."""

    def __init__(self, image: SliceableArray, nodata: NodataSource = None) -> None:
        self.shape = tuple(image.shape[:-1])
        self._image, self._nodata = image, nodata
        self._edge_maps: dict[Shape, EdgeMap] = {}

    @cached_property
    def grid_shape(self) -> Shape:
        """The grid on which the evidence is most reliable for typical errors of the boundaries."""
        return tuple(min(size, _GRID_SIZES[len(self.shape)]) for size in self.shape)

    def compute_evidence(self, probabilities: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the evidence for each of K candidates, from their (K, L, *grid) `probabilities`."""
        rank = len(self.shape)
        if (grid_shape := probabilities.shape[2:]) not in self._edge_maps:
            # Averaging, unlike sampling, keeps thin structures and suppresses texture.
            colors = self.read_colors(_oversample_grid(grid_shape, self.shape, self._image))
            self._edge_maps[grid_shape] = create_edge_map(pool_blocks(colors, grid_shape), rank, whiten=True)
        return correlate_gradients(compute_gradients(probabilities, rank), self._edge_maps[grid_shape])

    def read_colors(self, grid_shape: Shape) -> NDArray[np.float32]:
        """Return the `colors` of `create_edge_map` at the points of a grid."""
        pixels = read_uniform_grid(self._image, grid_shape)
        if (nodata_mask := self.read_nodata_mask(grid_shape, pixels)) is not None:
            pixels = np.where(nodata_mask[..., None], np.nan, pixels)
        return convert_to_color_planes(pixels, len(grid_shape))

    def read_nodata_mask(self, grid_shape: Shape, pixels: NDArray[Any] | None = None) -> NDArray[np.bool_] | None:
        """Return the nodata mask at the points of a grid, or None if the image declares no nodata."""
        nodata: Any = self._nodata
        if nodata is None:
            return None
        if len(getattr(nodata, "shape", ())) > 1:
            return read_uniform_grid(nodata, grid_shape)
        return compute_nodata_mask(read_uniform_grid(self._image, grid_shape) if pixels is None else pixels, nodata)


class ScoreSampler:
    """Samples (L, *cells) planes of any kind on a grid. `scale` stands for 1 in a single plane of probabilities."""

    def __init__(self, planes: SliceableArray, kind: str, scale: float = 1.0) -> None:
        self.planes, self.kind, self.scale = planes, kind, scale
        self.cell_shape, self.is_hard = tuple(planes.shape[1:]), kind == "labels"
        self._grids: dict[tuple[Shape, ContentBox | None], NDArray[Any]] = {}

    def sample_labels(self, grid_shape: Shape, box: ContentBox | None = None) -> NDArray[Any]:
        """Return the best label at the centers of a grid that spans `box`, by default all cells."""
        values = self.sample_values(grid_shape, box)
        if len(values) > 1:
            return values[1] > values[0] if len(values) == 2 else values.argmax(axis=0)
        return values[0] if self.is_hard else values[0] > (0 if self.kind == "logits" else self.scale / 2)

    def sample_probabilities(self, grid_shape: Shape, boxes: Sequence[ContentBox | None]) -> NDArray[np.float32]:
        """Return the (K, L, *grid) probabilities of the labels that vary most, on a grid that spans each of `boxes`."""
        has_few_planes = self.planes.shape[0] <= 2
        dense_shape = _oversample_grid(grid_shape, self.cell_shape, self.planes) if has_few_planes else grid_shape
        values = np.stack([self.sample_values(dense_shape, box) for box in boxes])
        if self.is_hard:
            return _smooth_planes(pool_blocks(_encode_frequent_ids(values), grid_shape))
        if has_few_planes:
            return pool_blocks(convert_to_foreground(values, self.kind, len(grid_shape), self.scale), grid_shape)
        planes = np.exp(values - values.max(axis=1, keepdims=True)) if self.kind == "logits" else values.clip(0)
        planes /= np.maximum(planes.sum(axis=1, keepdims=True), 1e-30)
        rows = planes[0].reshape(planes.shape[1], -1)
        variances = np.einsum("lp,lp->l", rows, rows) - rows.sum(axis=1) ** 2 / rows.shape[1]
        return planes[:, np.argsort(-variances)[:_MAX_LABELS]]

    def sample_values(self, grid_shape: Shape, box: ContentBox | None = None) -> NDArray[Any]:
        """Return the (L, *grid) values at the centers of a grid that spans `box`. The result is cached."""
        if (grid_shape, box) not in self._grids:
            full_box = tuple((0, cell_count) for cell_count in self.cell_shape)
            self._grids[grid_shape, box] = self._read_values(grid_shape, box or full_box)
        return self._grids[grid_shape, box]

    def _read_values(self, grid_shape: Shape, box: ContentBox) -> NDArray[Any]:
        indices, weights = [], {}
        for axis, (count, size, (start, stop)) in enumerate(zip(grid_shape, self.cell_shape, box, strict=True), 1):
            if self.is_hard or size >= 2 * count or (start, stop) == (0, count):
                indices.append(np.minimum(np.maximum(create_axis_indices(start, stop, count), 0), size - 1))
            else:
                indices.append(np.arange(size))
                positions = (start - 0.5 + (np.arange(count) + 0.5) * ((stop - start) / count)).clip(0, size - 1)
                weights[axis] = np.maximum(1 - np.abs(positions[:, None] - indices[-1]), 0).astype(np.float32)
        values = read_grid(self.planes, indices, 1)
        if self.is_hard:
            return np.nan_to_num(values, nan=-1) if values.dtype.kind == "f" else values
        values = convert_to_finite(values)
        for axis, matrix in weights.items():
            values = (values.swapaxes(axis, -1) @ matrix.T).swapaxes(axis, -1)
        return np.ascontiguousarray(values)


def convert_to_finite(values: NDArray[Any]) -> NDArray[np.float32]:
    """Convert scores to float32 in -1e30..1e30. NaN becomes the lower limit."""
    values = values if values.dtype in (np.float32, np.float64) else values.astype(np.float32)
    return np.fmin(np.fmax(values, -1e30), 1e30).astype(np.float32, "C", copy=False)


def convert_to_foreground(values: NDArray[np.float32], kind: str, rank: int, scale: float = 1) -> NDArray[np.float32]:
    """Convert (..., 1 or 2, *grid) finite scores to one plane that is linear in the probability of the last label."""
    first, last = (values[..., plane, *[slice(None)] * rank] for plane in (slice(0, 1), slice(-1, None)))
    is_sigmoid = values.shape[-rank - 1] == 1
    if kind == "logits":
        return np.tanh((last if is_sigmoid else last - first) / 2)
    last = np.maximum(last, 0)
    plane = np.minimum(last / np.float32(scale), 1) if is_sigmoid else last / (last + np.maximum(first, _EPSILON))
    return plane.astype(np.float32, copy=False)


def compute_excess[T: (float, NDArray[np.float32])](evidence: T, rival_evidence: T) -> T:
    """Return by how much `evidence` exceeds what chance and the overlap with a rival placement explain."""
    return evidence - 1.1 * np.maximum(rival_evidence, 0)  # type: ignore[return-value]


def _standardize(planes: NDArray[np.complex64], scale: np.float32) -> NDArray[np.complex64]:
    """Convert (..., C, P) `planes` to their (..., P, C) conjugates with a mean energy of 1. `scale` is 1 / P."""
    parts = planes.view(np.float32).reshape(*planes.shape[:-2], 1, -1)
    return (planes.conj() * (scale * (parts @ parts.mT) + _EPSILON) ** -0.5).mT


def _oversample_grid(grid_shape: Shape, shape: Shape, array: SliceableArray) -> Shape:
    """Return a multiple of `grid_shape` that samples the last two axes of `array` more densely."""
    *depth_shape, row_count, column_count = grid_shape
    factors = [max(1, min(size // count, _MAX_OVERSAMPLING)) for size, count in zip(shape, grid_shape, strict=True)]
    is_in_memory = isinstance(array, np.ndarray) or is_tensor(array)  # Each row of a file is a separate read.
    return (*depth_shape, row_count * (factors[-2] if is_in_memory else 1), column_count * factors[-1])


def _encode_frequent_ids(labels: NDArray[Any]) -> NDArray[np.float32]:
    """Convert (K, 1, *grid) `labels` to one binary plane for each of the most frequent ids, or to one for two ids."""
    sample = labels[0].ravel()
    run_starts = np.flatnonzero(np.r_[True, sample[1:] != sample[:-1]])
    ids, run_ids = np.unique(sample[run_starts], return_inverse=True)
    ids = ids[np.argsort(-np.bincount(run_ids, np.diff(run_starts, append=len(sample))))]
    return (labels == ids[: 1 if len(ids) == 2 else _MAX_LABELS].reshape(-1, *[1] * (labels.ndim - 2))).astype(
        np.float32
    )


def _smooth_planes(planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Blur the last two axes in place. That tolerates the error of the boundaries, as the ramps of soft scores do."""
    for lines in (planes, planes.mT):
        lines[..., 1:-1, :] = (lines[..., :-2, :] + lines[..., 2:, :]) / 4 + lines[..., 1:-1, :] / 2
    return planes
