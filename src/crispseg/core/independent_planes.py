"""Detection of score planes that are not mutually exclusive classes.

Instance masks, multi-label sigmoids, nested regions and class activation maps have no background plane, so a softmax
over them would give every background pixel to an object.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.score_values import ScoreValues
from crispseg.core.scores import MAX_OVERSHOOT
from crispseg.utils.errors import InputError

_MIN_SAMPLE_COUNT = 32
MIN_UNCOVERED_FRACTION, _MIN_EMPTY_FRACTION = 0.03, 0.01
_UNCOVERED_LEVEL, _UNDECIDED_LEVEL = 0.18, 0.3
"""Fractions of the highest probability, below which no plane claims a pixel."""
_MAX_VOTE_COUNT = 90
_CONFIDENT_LOGIT, _MIN_MODE_GAP = 2.0, 5.0


def check_exclusive_planes(values: ScoreValues, kind: str) -> None:
    """Raise `InputError` unless the planes of `values`, of which there are several, can be exclusive classes."""
    with np.errstate(over="ignore"):
        sample = values.sample.astype(np.float32)
    if kind == "logits":
        best = sample.max(axis=0)
        may_miss_objects = not (best > _CONFIDENT_LOGIT).any() and (best < -_CONFIDENT_LOGIT).mean() > 0.5
        _check_exclusive_logits(values.dense_sample if may_miss_objects or best.size < 512 else sample)
    elif not (sample < -MAX_OVERSHOOT).any():  # `prepare_scores` has the message for logits.
        check_exclusive_probabilities(values.dense_sample, values.extremes[1])
        if (np.count_nonzero(sample > 0, axis=0) > 1).any():  # One-hot planes mark unlabeled pixels with zeros.
            _check_not_color_image(values)
            _check_no_empty_block(values.dense_sample)


def has_constant_sum(sample: NDArray[Any]) -> bool:
    """Whether the planes of an (L, ...) sample have the same positive sum at all cells that have scores."""
    sums = sample.sum(axis=0, dtype=float)
    sums = sums[sums > 0]
    return bool(len(sums)) and bool(sums.min() > 0.9 * sums.max())


def check_exclusive_probabilities(sample: NDArray[np.floating], maximum: float, kind: str = "probs") -> None:
    """Raise `InputError` if an (L, *grid) sample of probabilities, with this overall `maximum`, is not exclusive."""
    values = sample[:, np.isfinite(sample).all(axis=0)]
    if values.shape[1] < _MIN_SAMPLE_COUNT or not 0 < maximum < np.inf:
        return
    is_binary = np.isin(values, (0, maximum)).all()
    is_integer = bool((values == np.rint(values)).all())
    is_vote_count = 1 < maximum < _MAX_VOTE_COUNT and is_integer
    is_normalized = has_constant_sum(values) and values.sum(axis=0).max() > maximum / 2 and not is_binary
    if is_vote_count or is_normalized:
        return
    runner_up, best = np.sort(sample, axis=0)[-2:] / maximum
    # Sigmoids and normalized activations are bounded. Other scales, as of exponentiated logits, vary freely.
    is_bounded = maximum <= 1 + MAX_OVERSHOOT or (maximum <= 65535 and is_integer)
    is_uncovered = (best < _UNCOVERED_LEVEL) | ((best < _UNDECIDED_LEVEL) & (best < 1.5 * runner_up))
    is_uncovered = is_uncovered if is_bounded else best <= 0
    if _compute_interior_fraction(is_uncovered) > MIN_UNCOVERED_FRACTION and not _has_background(values / maximum):
        raise _create_error(kind, f"all {len(sample)} planes are near 0 at {is_uncovered.mean():.0%} of the pixels")
    is_max_normalized = (values.max(axis=0) == maximum).all() and not is_binary
    if not is_max_normalized and (0.9 < maximum < 1.1 or maximum == 255):
        overlaps = (values > 0.9 * maximum) & (np.count_nonzero(values > 0.9 * maximum, axis=0) > 1)
        overlap_counts, areas = overlaps.sum(axis=1), (values > maximum / 2).sum(axis=1)
        if (is_nested := (overlap_counts >= 8) & (overlap_counts > 0.6 * areas)).any():
            raise _create_error(kind, f"plane {is_nested.argmax()} is near 1 where another plane is too")


def _check_not_color_image(values: ScoreValues) -> None:
    """Raise `InputError` if probabilities are the channels of a photo, a color mask or a heat map."""
    if len(values.sample) not in (3, 4):
        return
    colors = values.dense_sample[:, np.isfinite(values.dense_sample).all(axis=0)]
    if colors.shape[1] < _MIN_SAMPLE_COUNT or (colors[3:] != colors.max()).any() or has_constant_sum(colors[:3]):
        return
    is_8_bit = values.dtype == np.uint8 and colors.max() > _MAX_VOTE_COUNT
    has_full_sums = np.mean(np.abs(colors.sum(axis=0) / 255 - 1) < 0.1) > 0.5
    has_threshold = (colors.min(axis=1) == colors.max(axis=1)).any()
    if len(colors) == 4 or (is_8_bit and not has_full_sums and not has_threshold):
        raise InputError(
            "probs= looks like a color image, such as a photo, a color mask or a heat map: its channels do not have a "
            "constant sum. Pass the values that it was drawn from, or a color mask's ids as labels=. If the channels "
            "are classes, divide them by their sum.",
            parameter=("probs", "labels"),
        )


def _check_no_empty_block(sample: NDArray[np.floating]) -> None:
    """Raise `InputError` if an (L, *grid) sample of probabilities is 0 in all planes over a large contiguous area."""
    is_empty = ~sample.any(axis=0)
    if is_empty.size >= _MIN_SAMPLE_COUNT and _compute_interior_fraction(is_empty) > _MIN_EMPTY_FRACTION:
        raise InputError(
            f"probs= is 0 for all {len(sample)} labels in a block of {is_empty.mean():.0%} of the pixels, which would "
            "take the labels of the objects around it. If the block has no data, mask it: np.ma.masked_array(probs, "
            "np.broadcast_to(probs.sum(0) == 0, probs.shape)), or declare 0 as the file's nodata. To fill it in from "
            "its neighbors, give all labels the same positive probability there.",
            parameter="probs",
        )


def _check_exclusive_logits(sample: NDArray[np.floating]) -> None:
    """Raise `InputError` if an (L, *grid) sample holds sigmoid logits: positive in the objects, negative outside."""
    best = sample.max(axis=0)
    if best.size < _MIN_SAMPLE_COUNT or not (best > 0).any():
        return
    if (floor_fraction := _compute_floor_fraction(sample, best)) > 0.4:
        raise _create_error(
            "logits", f"all {len(sample)} planes are near their minimum at {floor_fraction:.0%} of the pixels"
        )
    is_low, is_high = (best < -_CONFIDENT_LOGIT) & (best > -1e3), best > min(_CONFIDENT_LOGIT, best.max() / 2)
    low_count = np.count_nonzero(is_low)
    if not is_high.any() or low_count < max(MIN_UNCOVERED_FRACTION * best.size, _MIN_SAMPLE_COUNT):
        return
    (low_runner_up, low_best), (high_runner_up, high_best) = (
        np.sort(sample[:, cells], axis=0)[-2:] for cells in (is_low, is_high)
    )
    low_level, high_level = float(np.median(low_best)), float(np.median(high_best))
    low_margin, high_margin = float(np.median(low_best - low_runner_up)), float(np.median(high_best - high_runner_up))
    # The maximum of softmax logits may be negative too, but it varies gradually and does not have two modes.
    between_count = np.count_nonzero((best > min(-_CONFIDENT_LOGIT, low_level / 3)) & (best < high_level / 2))
    is_sharp = between_count < 1.2 * min(int(low_count), len(high_best))
    # A background class wins clearly, and among many classes it lies farther above the typical one than below 0.
    is_background = low_margin > _CONFIDENT_LOGIT and len(sample) > 4 and 2 * low_level > np.median(sample[:, is_low])
    has_two_modes = is_sharp or (between_count < low_count / 2 and not is_background)
    if not has_two_modes or high_level - low_level <= max(_MIN_MODE_GAP, low_margin / 2):
        return
    # Nor is an exclusive class far below 0 in one place where it wins, and far above 0 in another.
    is_same_winner = np.isin(sample[:, is_low].argmax(axis=0), sample[:, is_high].argmax(axis=0)).mean() > 0.5
    is_overlapping = np.median(high_runner_up) > max(_CONFIDENT_LOGIT, 0.6 * high_level)
    if low_margin < high_margin / 2 or is_overlapping or is_same_winner:
        raise _create_error("logits", f"all {len(sample)} planes are negative at {is_low.mean():.0%} of the pixels")


def _compute_floor_fraction(sample: NDArray[np.floating], best: NDArray[np.floating]) -> float:
    """Return the fraction of cells at which no logit is positive, and even the `best` is near the lowest logits.

    That is the background of class activation maps. Among softmax logits, the losing labels lie far below the best.
    """
    is_inactive = (best < 0) | ~sample.any(axis=0)
    if is_inactive.mean() < 0.25 or not np.isfinite(sample).all():
        return 0.0
    floor = np.quantile(sample, 0.1)
    return float((is_inactive & (best - floor < 0.1 * (best.max() - floor))).mean())


def _compute_interior_fraction(mask: NDArray[np.bool_]) -> float:
    """Return the fraction of `mask` that remains after an erosion, which removes thin bands and scattered cells."""
    for axis, size in enumerate(mask.shape):
        mask = np.lib.stride_tricks.sliding_window_view(mask, min(size, max(3, size // 12)), axis).all(axis=-1)
    return float(mask.mean())


def _has_background(values: NDArray[np.floating]) -> bool:
    """Whether one of the (L, n) planes is a background score: a constant threshold, or falling as the others rise."""
    for index in np.argsort(values.max(axis=1) <= 0.04)[: np.count_nonzero(values.max(axis=1) > 0.04)]:
        plane, others = values[index], np.delete(values, index, axis=0).max(axis=0)
        is_lowest = others <= np.quantile(others, 0.02)
        if (plane[is_lowest] > 1.2 * others[is_lowest]).mean() > 0.9:
            ordered = plane[np.argsort(others, kind="stable")]
            # A function of the others' maximum that never rises equals its own running minimum.
            if (ordered - np.minimum.accumulate(ordered)).mean() < 0.25 * plane.mean():
                return True
    return False


def _create_error(kind: str, evidence: str) -> InputError:
    normalization = "pass their softmax as probs=" if kind == "logits" else "divide them by their sum"
    return InputError(
        f"{kind}= must hold mutually exclusive classes, but {evidence}. These look like independent planes, such as "
        "instance masks, multi-label sigmoids, nested regions or class activation maps. Pass them to "
        "refine_instances (crispseg refine-instances), or, if they do not overlap, add a background plane: "
        "np.concatenate([1 - p.max(0, keepdims=True), p]). "
        f"If the classes are exclusive, {normalization}, and mask the pixels that have no scores.",
        parameter=(kind, "probs"),
    )
