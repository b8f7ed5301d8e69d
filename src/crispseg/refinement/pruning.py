"""Label pruning: skipping the labels that cannot win at any pixel, so that cost follows the labels that can."""

from collections.abc import Callable
from math import inf, log
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, to_numeric_array

_SAMPLE_COUNT = 499
_NEGLIGIBLE_PROBABILITY = 1e-3
_MIN_RARE_MARGIN = 1.0
_MAX_RARE_FRACTION = 5e-4
RARE_SAMPLE_COUNT = 1 << 13
"""The pixel count that resolves `_MAX_RARE_FRACTION`."""


class LabelSelection(NamedTuple):
    """Indices into the planes of the scores."""

    active_labels: NDArray[np.int64]
    residual_labels: NDArray[np.int64]
    """Pruned labels with a significant total. They share one channel, so the softmax denominator is unchanged."""


def find_reachable_labels(min_margins: NDArray[Any], pruning_margin: float) -> NDArray[np.bool_]:
    """Find the labels that may win, from each label's smallest logit margin to a pixel's maximum.

    A label cannot win if its margin exceeds both `pruning_margin` and the log of the number of labels that are the
    argmax somewhere: one of those then has a larger mean probability in every neighborhood, however they are mixed.
    """
    return min_margins <= _compute_margin_limit(min_margins, pruning_margin)


def find_rare_labels(
    min_margins: NDArray[Any], pruning_margin: float, sample_logits: Callable[[NDArray[np.int64]], NDArray[Any]]
) -> NDArray[np.bool_]:
    """Find the reachable labels that trail the argmax clearly at every pixel, and are reachable at almost none.

    Such a label has no neighborhood in which it could collect messages. `sample_logits(labels)` returns the adjusted
    (len(labels), n) logits at about `RARE_SAMPLE_COUNT` pixels.
    """
    limit = _compute_margin_limit(min_margins, pruning_margin)
    is_rare: NDArray[np.bool_] = (min_margins > _MIN_RARE_MARGIN) & (min_margins <= limit) & (limit < inf)
    if is_rare.any():
        labels = np.flatnonzero(min_margins <= limit)
        sample = sample_logits(labels)
        margins = sample.max(axis=0) - sample[is_rare[labels]]
        fractions = np.count_nonzero(margins <= limit, axis=1) / sample.shape[1]
        is_rare[is_rare] = (fractions < _MAX_RARE_FRACTION) & (margins.min(axis=1) > _MIN_RARE_MARGIN)
    return is_rare


def adjust_logits(logits: NDArray[Any], inverse_temperature: float, bias: NDArray[Any]) -> NDArray[Any]:
    """Apply the temperature and the bias to (L, n) `logits`, with a finite value in place of -inf."""
    adjusted: NDArray[Any] = np.maximum(logits, -1e30)
    adjusted *= inverse_temperature
    adjusted += bias[:, None]
    return adjusted


def _compute_margin_limit(min_margins: NDArray[Any], pruning_margin: float) -> float:
    return max(pruning_margin, log(int(np.count_nonzero(min_margins == 0)) or 1))


def select_labels(
    logits: DeviceArray,
    min_margins: NDArray[Any],
    is_active: NDArray[np.bool_],
    inverse_temperature: float,
    bias: NDArray[Any],
) -> LabelSelection:
    """Split the labels of (L, N) `logits` into active labels, residual labels and negligible labels."""
    active_labels, pruned_labels = np.flatnonzero(is_active), np.flatnonzero(~is_active)
    if len(pruned_labels) and np.exp(-min_margins[pruned_labels]).sum() > _NEGLIGIBLE_PROBABILITY:
        sample = to_numeric_array(logits[:, :: logits.shape[1] // _SAMPLE_COUNT | 1], "logits")
        sample = adjust_logits(sample, inverse_temperature, bias)
        odds = np.exp(sample - sample.max(axis=0))
        if (odds[pruned_labels].sum(axis=0) / odds.sum(axis=0)).mean() > _NEGLIGIBLE_PROBABILITY:
            return LabelSelection(active_labels, pruned_labels)
    return LabelSelection(active_labels, pruned_labels[:0])
