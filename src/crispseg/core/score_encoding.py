"""Detection of scores that are of another kind than declared, or on another scale than 0..1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.independent_planes import check_exclusive_probabilities
from crispseg.core.score_values import ScoreValues
from crispseg.core.scores import MAX_OVERSHOOT, ScoreKind
from crispseg.utils.errors import InputError

_SCALES = (100, 255, 1000, 10000)
"""Values that commonly stand for a probability of 1, besides the maximum of the dtype."""
_MAX_VOTE_COUNT, _MAX_VOTE_CORE_FRACTION = 32, 0.33
_BIN_COUNT = 10
_PROBABILITIES, _MAX_CORE_FRACTIONS = (0.5, 0.75, 0.9), (0.4, 0.25, 0.0)
"""By the maximum as a probability on a smaller scale: the area above half of it, relative to that above a tenth, up to
which a map counts as faint. It is 0.3 for a Gaussian peak, and near 1 for an object."""
_MAX_SKIRT_RATIO = 0.6
"""The area above half the maximum, relative to that at level 1. The peaks of a faint map have wider skirts."""


def infer_encoding(values: ScoreValues, kind: ScoreKind) -> tuple[ScoreKind, float]:
    """Return the true kind of soft scores, and the value that stands for a probability of 1 in a single plane."""
    with np.errstate(over="ignore"):
        sample = values.sample.astype(np.float32)
    if len(sample) > 1:
        _check_not_energies(sample, kind)
    if kind == "logits":
        _check_not_log_sigmoids(values)
        kind = "probs" if _are_probabilities(values, sample) else kind
    if kind == "probs" and len(sample) == 1:
        _check_sigmoid_range(values)
    return kind, _infer_scale(values) if kind == "probs" and len(sample) == 1 else 1.0


def _check_sigmoid_range(values: ScoreValues) -> None:
    """Raise `InputError` if one plane of probabilities holds small logits, or a sigmoid of probabilities."""
    # The overshoot of resizing is negative only in thin bands.
    if np.mean(values.sample < -0.03) > 0.3:
        raise InputError(
            "probs= must not be negative, but much of it is. Pass a network's raw outputs as logits=.",
            parameter=("probs", "logits"),
        )
    if not (values.sample < 0.499).any() and 0.499 < values.extremes[0] < 0.51 and 0.7 < values.extremes[1] < 0.732:
        raise InputError(
            "probs= spans 0.5..0.73, so every pixel would be foreground. That is the sigmoid of probabilities: "
            "pass the model's output without the second sigmoid.",
            parameter="probs",
        )


def _check_not_energies(sample: NDArray[np.float32], kind: str) -> None:
    energies = sample[:, ~np.isnan(sample[0])] if not (sample < -1e-3).any() else sample[:, :0]
    if (energies > 0.01).all(axis=0).any() and (np.abs(np.exp(-energies).sum(axis=0) - 1) < 0.01).all():
        raise InputError(
            f"{kind}= holds negative log-probabilities (unary energies), whose lowest value is the best label. "
            "Negate them and pass them as logits=.",
            parameter=(kind, "logits"),
        )


def _check_not_log_sigmoids(values: ScoreValues) -> None:
    """Raise `InputError` if logits are the logarithms of one sigmoid, or of several independent ones."""
    best = values.sample.max(axis=0)
    if (best > 1e-3).any() or not (values.sample < -1).any() or _is_log_softmax(values.sample):
        return
    # The logarithms of confident probabilities crowd just below 0, while logits would cross it.
    best = values.dense_sample.max(axis=0)
    confident_count, likely_count = (np.count_nonzero(best > np.log(level)) for level in (0.85, 0.5))
    if len(values.sample) > 1:
        # Negative distances and log-likelihoods may be low for all exclusive classes, but they do not saturate at 0.
        if np.log(0.5) < values.extremes[1] <= 1e-3 and np.count_nonzero(best > np.log(0.95)) > likely_count / 3:
            check_exclusive_probabilities(np.exp(values.dense_sample), 1.0, "logits")
    elif confident_count > max(1, likely_count / 2) and values.extremes[1] <= 1e-3:
        raise InputError(
            "logits= is one plane whose values approach 0 but never exceed it, so every pixel would be background. "
            "If these are log-probabilities, pass np.exp of them as probs=.",
            parameter=("logits", "probs"),
        )


def _is_log_softmax(sample: NDArray[Any]) -> bool:
    return len(sample) > 1 and not (np.abs(np.exp(np.minimum(sample, 0), dtype=float).sum(axis=0) - 1) > 0.05).any()


def _are_probabilities(values: ScoreValues, sample: NDArray[np.float32]) -> bool:
    """Whether scores that were passed as logits are the output of a softmax or a sigmoid."""
    if (sample < -MAX_OVERSHOOT).any():
        return False
    minimum, maximum = values.extremes
    is_unsigned = values.dtype in (np.uint8, np.uint16)
    is_unit_range = minimum >= -MAX_OVERSHOOT and 0 < maximum <= 1 + MAX_OVERSHOOT
    if len(sample) > 1:
        sums = sample.sum(axis=0)
        total = 255 if is_unsigned and maximum > 1 else 1 if is_unit_range else np.nan
        if np.isfinite(sums).any() and (np.abs(sums[np.isfinite(sums)] / total - 1) < 0.03).all():
            return True
        if minimum >= 0 and (0.5 < maximum <= 1 + MAX_OVERSHOOT or (is_unsigned and 127 < maximum <= 255)):
            check_exclusive_probabilities(values.dense_sample, maximum, "logits")
        return False
    # As logits, these values would make every pixel foreground, except for the overshoot of a resized sigmoid.
    is_8_bit_sigmoid = is_unsigned and not 1 < maximum < 128
    if is_8_bit_sigmoid or (is_unit_range and (minimum >= 0 or (maximum > 0.9 and np.nanmedian(sample) > -0.01))):
        return True
    has_floor = minimum < 0.01 * maximum and np.mean(sample < 0.01 * maximum) > 0.05
    if 0 <= minimum < maximum and (has_floor or (sample == np.rint(sample)).all()):
        raise InputError(
            f"logits= is one plane without negative values ({minimum:.3g}..{maximum:.3g}), so every pixel would be "
            "foreground. Pass class ids as labels=. Pass probabilities or activations as probs=, scaled to 0..1.",
            parameter=("logits", "labels", "probs"),
        )
    return False


def _infer_scale(values: ScoreValues) -> float:
    """Return the value that stands for 1 in one plane of probabilities."""
    dtype = values.dtype
    if dtype == np.uint8 and (values.sample > 127).any():
        return 255.0
    (minimum, maximum), sample = values.extremes, values.dense_sample
    if maximum <= 1 + MAX_OVERSHOOT or minimum < 0:
        return 1.0
    for scale in _SCALES:
        # A confident map saturates just below its scale. A faint map of a larger scale has no such plateau.
        foreground = sample[sample > scale / 2]
        if 0.95 * scale <= maximum <= scale and len(foreground) and np.mean(foreground > 0.85 * scale) > 0.55:
            return float(scale)
    if dtype.kind != "u" or dtype.itemsize > 2:
        return 1.0  # `prepare_scores` refuses the values.
    scale = np.iinfo(dtype).max
    # A small object may fall between the points of the sample.
    plane = np.ma.filled(values.planes, 0) if isinstance(values.planes, np.ndarray) else np.nan_to_num(sample)
    if maximum < scale / 2 and _has_smaller_scale(plane[0].astype(dtype, copy=False)):
        raise InputError(
            f"probs= is one {dtype} plane with a maximum of {maximum:.0f}. On the scale of its dtype, 0..{scale}, "
            "every pixel would be background, but the values look like vote counts, percentages or class ids. Divide "
            "them by the value that stands for a probability of 1, or pass class ids as labels=.",
            parameter=("probs", "labels"),
        )
    return float(scale)


def _has_smaller_scale(plane: NDArray[np.unsignedinteger]) -> bool:
    """Whether a plane of integers holds objects on a smaller scale than its dtype's, and is not just faint."""
    histogram = np.bincount(plane.ravel())
    minimum, maximum = int(np.flatnonzero(histogram)[0]), len(histogram) - 1
    if maximum - minimum < 2 or minimum > maximum / 3:
        return False
    core, area = (histogram[int(minimum + level * (maximum - minimum)) + 1 :] for level in (0.5, 0.1))
    core_fraction = core.sum() / area.sum()
    # A maximum on the border is that of an object outside a crop, whose shape says nothing about the scale.
    is_interior = all(plane.take([0, -1], axis).max() < maximum for axis in (-2, -1))
    if maximum <= _MAX_VOTE_COUNT:
        is_noise = max(histogram[0], histogram[-1]) < 2 * histogram[1]
        # Truncation instead of rounding narrows the skirt, but it leaves the highest level rare.
        max_skirt_ratio = _MAX_SKIRT_RATIO * (1 if core[-1] >= 0.7 * core.mean() else 2)
        is_steep = core.sum() > max(3, max_skirt_ratio * histogram[minimum + 1])
        return bool((is_steep or (is_interior and core_fraction > _MAX_VOTE_CORE_FRACTION)) and not is_noise)
    if scale := next((scale for scale in _SCALES if scale / 2 < maximum <= scale), None):
        if is_interior:
            return bool(core_fraction > np.interp(maximum / scale, _PROBABILITIES, _MAX_CORE_FRACTIONS))
        return bool(core_fraction > _MAX_CORE_FRACTIONS[0] and core.sum() > plane.size / 30)
    # On any other scale, only saturation at the maximum shows an object.
    bins = np.add.reduceat(histogram, np.arange(_BIN_COUNT) * len(histogram) // _BIN_COUNT)
    return bool(core_fraction > _MAX_CORE_FRACTIONS[0] and bins[-1] >= max(4, 2 * bins[_BIN_COUNT // 2 : -1].max()))
