"""Choosing between two arrangements of scores or a mask by how well they align with the edges of the image."""

from collections.abc import Sequence

import numpy as np

from crispseg.core.alignment import AlignmentScorer, ContentBox, ScoreSampler, compute_excess
from crispseg.core.letterbox import parse_letterbox
from crispseg.io.raster import Raster

_THUMBNAIL_PIXEL_COUNT = 1 << 18
_MIN_EXCESS = 2.0
_MAX_DISAGREEMENT = 0.01
"""The area on which equivalent candidates may differ, relative to the area outside the most frequent label."""


def select_aligned_raster(image: Raster, candidates: Sequence[Raster], *, is_mask: bool) -> Raster | None:
    """Return the one of two candidates that clearly aligns better with `image`, or None if neither does.

    If the two are equivalent, as those of an empty or symmetric mask are, the first is returned.
    """
    planes = [_read_planes(candidate, is_mask=is_mask) for candidate in candidates]
    kind, scale = "labels", 1.0
    if not is_mask:
        finite = planes[0][np.isfinite(planes[0])].astype(float)
        kind, scale = "logits" if finite.min(initial=0) < -0.5 else "probs", float(finite.max(initial=1))
    samplers = [ScoreSampler(candidate, kind, scale) for candidate in planes]
    pixels = image.move_channels_last().pixels.read_thumbnail(len(image.shape), _THUMBNAIL_PIXEL_COUNT)
    scorer = AlignmentScorer(pixels if pixels.ndim > len(image.shape) else pixels[..., None], image.nodata)
    first, second = (sampler.sample_labels(scorer.grid_shape) for sampler in samplers)
    if np.count_nonzero(first != second) <= _MAX_DISAGREEMENT * (first.size - np.unique_counts(first).counts.max()):
        return candidates[0]
    evidence = [_compute_evidence(scorer, sampler) for sampler in samplers]
    best = int(np.argmax(evidence))
    return candidates[best] if compute_excess(evidence[best], evidence[1 - best]) > _MIN_EXCESS else None


def _compute_evidence(scorer: AlignmentScorer, sampler: ScoreSampler) -> float:
    """Return the evidence of the best placement. A rotation moves the padding of a letterbox to either side."""
    boxes: list[ContentBox | None] = [None]
    if len(scorer.shape) == 2 and sampler.cell_shape != scorer.shape:
        centered = parse_letterbox("center", scorer.shape, sampler.cell_shape) or ()
        boxes += [tuple((start + sign * start, stop + sign * start) for start, stop in centered) for sign in (0, -1, 1)]
    return float(scorer.compute_evidence(sampler.sample_probabilities(scorer.grid_shape, boxes)).max())


def _read_planes(raster: Raster, *, is_mask: bool) -> np.ndarray:
    """Read a thumbnail as (L, *cells) scores, or as one plane of ids."""
    raster, rank = raster.move_channels_last(), len(raster.shape)
    array = raster.indices if is_mask and raster.indices is not None else raster.pixels
    values = array.read_thumbnail(rank, _THUMBNAIL_PIXEL_COUNT)
    planes = np.moveaxis(values, -1, 0) if values.ndim > rank else values[None]
    if is_mask and raster.lossy:
        return (planes[:1] > planes[0].max() / 2).astype(np.uint8)
    if is_mask and len(planes) > 1:  # One id per color.
        return np.tensordot(257 ** np.arange(len(planes)), planes.astype(np.int64), 1)[None]
    return planes
