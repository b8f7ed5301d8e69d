"""Estimating the memory of refinement, and the tile size that fits in a budget."""

from collections.abc import Sequence
from math import prod

import numpy as np

from crispseg.core.limits import MAX_PIXELS, MAX_SCORES
from crispseg.core.scores import SoftScores
from crispseg.crf.memory import estimate_inference_bytes, measure_vertex_densities
from crispseg.crf.model import CRF
from crispseg.crf.terms.base import compute_pruning_margin
from crispseg.refinement.pruning import find_reachable_labels
from crispseg.tiling.source import RasterSource
from crispseg.tiling.tile_grid import sample_windows

_RESULT_BYTES_PER_PIXEL = 40
_MAX_UNSCANNED_LABELS = 16
_PATCH_PIXEL_COUNT, _MAX_PATCH_COUNT = 1 << 15, 24


def compute_max_tile_size(source: RasterSource, crf: CRF, exact: bool, budget: int) -> int:
    """Return the number of pixels that fit in `budget`. Values are read only if the worst case does not fit."""
    label_count, pixel_count, vertex_densities = source.label_count, prod(source.shape), None
    if budget < pixel_count * _estimate_bytes_per_pixel(source, crf, label_count):
        label_count = _count_active_labels(source, crf, exact)
    if budget < pixel_count * _estimate_bytes_per_pixel(source, crf, label_count):
        vertex_densities = _sample_vertex_densities(source, crf, exact)
    tile_size = int(budget / _estimate_bytes_per_pixel(source, crf, label_count, vertex_densities))
    return min(tile_size, MAX_PIXELS, MAX_SCORES // label_count)


def is_within_memory_budget(source: RasterSource, crf: CRF, budget: int) -> bool:
    """Return whether the raster fits in `budget` in one piece, whatever its values are."""
    return budget >= prod(source.shape) * _estimate_bytes_per_pixel(source, crf, source.label_count)


def _estimate_bytes_per_pixel(
    source: RasterSource, crf: CRF, active_label_count: int, vertex_densities: Sequence[float] | None = None
) -> float:
    """Return an upper bound for the inputs, inference and the result."""
    cells_per_pixel = prod(source.scores_shape) / prod(source.shape)
    # The inputs count twice, because the next tile is prefetched.
    image_dtype = source.image.dtype
    image_bytes = source.channel_count * (3 * image_dtype.itemsize + (0 if image_dtype == np.uint8 else 12))
    converted_bytes = 16 if source.kind == "labels" and cells_per_pixel == 1 else 12 * source.label_count
    score_bytes = cells_per_pixel * (2 * source.plane_count * source.scores.dtype.itemsize + converted_bytes)
    if cells_per_pixel < 1 and source.kind != "logits":  # Only logits stay at their own resolution.
        score_bytes += 12 * active_label_count
    guide_channel_count = 0 if source.guide is None else source.guide.shape[0]
    image_bytes += 12 * _has_nodata(source) + 16 * guide_channel_count
    inference_bytes = estimate_inference_bytes(
        crf.terms,
        spacing=_get_spacing(source),
        channel_count=source.channel_count,
        label_count=active_label_count,
        guide_channel_count=guide_channel_count,
        vertex_densities=vertex_densities,
    )
    probs_bytes = 12 * source.label_count * source.has_probs_output
    return image_bytes + score_bytes + inference_bytes + probs_bytes + _RESULT_BYTES_PER_PIXEL


def _has_nodata(source: RasterSource) -> bool:
    return source.nodata is not None or source.score_nodata is not None


def _get_spacing(source: RasterSource) -> Sequence[float]:
    if source.spacing is None:
        return (1.0,) * len(source.shape)
    return source.read_guide_image((slice(0, 1),) * len(source.shape)).spacing


def _sample_vertex_densities(source: RasterSource, crf: CRF, exact: bool) -> list[float]:
    patch_count = int(np.clip(prod(source.shape) // (16 * _PATCH_PIXEL_COUNT), 2, _MAX_PATCH_COUNT))
    patches = map(source.read_guide_image, sample_windows(source.shape, _PATCH_PIXEL_COUNT, patch_count))
    label_ids = np.arange(source.label_count) if source.ids is None else source.ids
    return measure_vertex_densities(crf.terms, patches, label_ids, exact or _has_nodata(source))


def _count_active_labels(source: RasterSource, crf: CRF, exact: bool) -> int:
    """Return an upper bound of the labels that survive pruning in a tile. For many labels, this scans the scores."""
    label_count, pruning_margin = source.label_count, compute_pruning_margin(crf.terms)
    if label_count <= _MAX_UNSCANNED_LABELS or exact or pruning_margin == np.inf or source.kind == "labels":
        return label_count
    bias = np.array(crf.bias if crf.bias and len(crf.bias) == label_count else [0] * label_count, np.float32)
    logit_margins = np.full(label_count, np.inf)
    for window in source.iterate_chunks(source.scores_shape, label_count):
        scores = source.read_score_window(window, np.zeros(prod(side.stop - side.start for side in window)))
        if not isinstance(scores, SoftScores):
            return label_count
        logits = scores.compute_logits().reshape(label_count, -1) / np.float32(crf.temperature) + bias[:, None]
        logit_margins = np.fmin(logit_margins, np.fmin.reduce(logits.max(axis=0) - logits, axis=1))
    return min(label_count, int(np.count_nonzero(find_reachable_labels(logit_margins, pruning_margin))) + 2)
