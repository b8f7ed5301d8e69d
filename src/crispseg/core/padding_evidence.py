"""The log odds that 2-D scores are padded around a content box, against a plain resize of the image.

They are a logistic regression on the alignment with the image's edges, and on the appearance of the padding.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.alignment import AlignmentScorer, ContentBox, ScoreSampler

_GRID_WEIGHTS = {32: 1.7, 64: 1.0, 128: 0.6}
"""The size of each grid, and the factor that gives its evidence a common scale."""
_PROFILE_SHAPE = (160, 32)
"""A narrow padding needs many rows."""
_MAX_REFLECTED_FRACTION, _OCCUPIED_LOG_ODDS = 0.15, -5.0
_MIN_PROBABILITY = 1e-6


class PaddingFeatures(NamedTuple):
    """The features of one box. All are 0 for a plain resize."""

    intercept: float
    edge_gain: float
    """The edge alignment evidence of the box, less that of a plain resize."""
    relative_edge_gain: float
    padding_width: float = 0.0
    """The square root of the fraction of the rows that lie in the padding."""
    boundary_rate: float = 0.0
    """The label boundaries in the padding, relative to those in the content, times `padding_width`."""
    cut: float = 0.0
    """The log ratio of the label changes across the edge of the box to the most across any other line."""
    seam: float = 0.0
    """The log ratio of the step in the logits at the edge of the box to the steps elsewhere."""
    flatness: float = 0.0
    """How much less the logits vary in the padding than in the content next to it, from 0 to 1."""
    roughness: float = 0.0
    """How close the variation in the padding comes to that in the content next to it, times `padding_width`."""


_SOFT_WEIGHTS = PaddingFeatures(-0.77, 1.5, 4.95, 1.72, -2.58, 3.01, 1.96, 4.08, -3.17)
_HARD_WEIGHTS = PaddingFeatures(-0.22, 2.21, 1.66, -1.18, -4.03, 5.16)
"""The maximum-likelihood fits that `python -m benchmarks.input_checks fit` prints."""


def compute_log_odds(features: NDArray[np.float64], *, is_hard: bool) -> NDArray[np.float64]:
    """Return the log odds of each row of `features`."""
    columns = PaddingFeatures(*features.T)
    # A wide padding has one color, so it has fewer boundaries than the content. A narrow one may be a reflection.
    is_wide = columns.padding_width**2 > _MAX_REFLECTED_FRACTION
    occupancy = is_wide * (2 * columns.boundary_rate / np.maximum(columns.padding_width, 1e-3) - 1).clip(0)
    return features @ (_HARD_WEIGHTS if is_hard else _SOFT_WEIGHTS) + _OCCUPIED_LOG_ODDS * occupancy


def iterate_padding_features(
    scorer: AlignmentScorer, sampler: ScoreSampler, boxes: Sequence[ContentBox]
) -> Iterator[NDArray[np.float64]]:
    """Yield the `PaddingFeatures` of each of `boxes` as rows, each time with the evidence of one more, finer grid."""
    get_profile = cache(partial(_compute_row_profile, sampler))
    border_features = []
    for box in boxes:
        axis = int(np.argmin([(stop - start) / n for (start, stop), n in zip(box, sampler.cell_shape, strict=True)]))
        is_padded = box[axis][0] > 0 or box[axis][1] < sampler.cell_shape[axis]
        side = np.divide(box[axis], sampler.cell_shape[axis])
        border_features.append(_compute_border_features(get_profile(axis), *side) if is_padded else [])
    total_evidence = np.zeros(1 + len(boxes))
    for grid_count, (grid_size, weight) in enumerate(_GRID_WEIGHTS.items(), 1):
        grid_shape = tuple(min(size, grid_size) for size in scorer.shape)
        total_evidence += weight * scorer.compute_evidence(sampler.sample_probabilities(grid_shape, [None, *boxes]))
        evidence = total_evidence / grid_count
        gains, scale = evidence[1:] - evidence[0], evidence.max(initial=0) + 3
        yield np.array(
            [PaddingFeatures(1, x, x / scale, *rest) for x, rest in zip(gains, border_features, strict=True)]
        )


class _RowProfile(NamedTuple):
    """Statistics of each row of a grid, where rows run along the padded border."""

    boundary_counts: NDArray[np.intp]
    change_counts: NDArray[np.intp]
    """The number of labels that change from each row to the next."""
    roughness: NDArray[np.floating] | None = None
    """The median change of the logits along each row, or None for a label map."""
    steps: NDArray[np.floating] | None = None
    """The median change of the logits from each row to the next, or None for a label map."""


def _compute_row_profile(sampler: ScoreSampler, axis: int) -> _RowProfile:
    row_count, column_count = map(min, _PROFILE_SHAPE, (sampler.cell_shape[axis], sampler.cell_shape[1 - axis]))
    grid_shape = (column_count, row_count) if axis else (row_count, column_count)
    labels = sampler.sample_labels(grid_shape).swapaxes(0, axis)
    counts = ((labels[:, 1:] != labels[:, :-1]).sum(axis=1), (labels[1:] != labels[:-1]).sum(axis=1))
    if sampler.is_hard or min(grid_shape) < 2:
        return _RowProfile(*counts)
    logits = _convert_to_logits(sampler.sample_values(grid_shape).swapaxes(1, 1 + axis), sampler)
    roughness = _compute_quantile(np.abs(np.diff(logits, axis=2)).sum(axis=0))
    return _RowProfile(*counts, roughness, np.abs(_compute_quantile(np.diff(logits, axis=1))).sum(axis=0))


def _convert_to_logits(values: NDArray[np.float32], sampler: ScoreSampler) -> NDArray[np.floating]:
    """Return the logits of (L, *grid) `values`, without the offset that all labels of a cell share."""
    if sampler.kind == "probs":
        values = values if len(values) > 1 else np.concatenate([sampler.scale - values, values]) / sampler.scale
        values = np.log(values.clip(_MIN_PROBABILITY))
    return values if len(values) == 1 else values - values.mean(axis=0)


def _compute_border_features(profile: _RowProfile, start: float, stop: float) -> list[float]:
    """Return the fields of `PaddingFeatures` from `padding_width` on. The content spans `start`..`stop` of 0..1."""
    row_count = len(profile.boundary_counts)
    centers = np.arange(row_count) + 0.5
    distances = np.maximum(start * row_count - centers, centers - stop * row_count)
    is_content, is_padding = distances < 0, distances > 0.4
    is_seam = np.abs(distances[1:] + distances[:-1]) <= 2
    if not is_content.any() or not is_padding.any() or is_seam.all():
        return []
    counts, width = profile.boundary_counts, is_padding.mean() ** 0.5
    boundary_rate = min(counts[is_padding].mean() / (counts[is_content].mean() + 1e-3), 1) ** 0.5
    cut = (profile.change_counts[is_seam].max(initial=0) + 2) / (profile.change_counts[~is_seam].max() + 2)
    features = [width, width * boundary_rate, np.log(max(cut, 1))]
    if profile.roughness is None or profile.steps is None:
        return features
    seam = (profile.steps[is_seam].max(initial=0) + 0.01) / (_compute_quantile(profile.steps[~is_seam], 0.9) + 0.01)
    content = profile.roughness[is_content]
    quarter_size = -(-len(content) // 4)
    content_roughness = min(_compute_quantile(content[:quarter_size]), _compute_quantile(content[-quarter_size:]))
    # Objects leak into the padding through the network's receptive field, so only its outer half counts.
    ratio = (profile.roughness[distances >= distances.max() / 2].mean() + 1e-3) / (content_roughness + 1e-3)
    roughness = np.interp(ratio, [0.3, 0.8], [0, 1]) * width * (content_roughness > 0.01)
    return [*features, min(np.log(max(seam, 1)), 3), float(np.interp(ratio, [0.05, 0.3], [1, 0])), float(roughness)]


def _compute_quantile(values: NDArray[np.floating], quantile: float = 0.5) -> NDArray[np.floating]:
    """Return the order statistic along the last axis. For small arrays this is much faster than `np.quantile`."""
    return np.sort(values, axis=-1)[..., int(quantile * values.shape[-1])]
