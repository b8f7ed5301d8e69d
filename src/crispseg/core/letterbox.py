"""Letterboxing: finding the part of padded scores that covers the image, and cropping them to it."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, floor
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from crispseg.core.alignment import AlignmentScorer, ContentBox, ScoreSampler
from crispseg.core.arrays import DeviceArray, get_namespace, is_tensor, to_numeric_array
from crispseg.core.padding_evidence import compute_log_odds, iterate_padding_features
from crispseg.core.separable import Taps
from crispseg.utils.errors import InputError
from crispseg.utils.types import Shape

type Letterbox = Literal["center", "top-left", "stretch"] | Sequence[float] | None
"""Where the image lies in the scores: a named placement, a box (x0, y0, x1, y1), or None to detect it."""

_ANCHORS = {"center": 0.5, "top-left": 0.0}
_MIN_PADDING_CELLS, _MIN_PADDING_FRACTION = 1.5, 0.02
"""Less padding than this is the rounding of the scores' size."""
_NETWORK_SIZE_MULTIPLE = 32
_SLIGHT_PADDING_FRACTION = 0.1
"""Resizing to a multiple of a network's stride changes the aspect ratio by less than this."""
_CROP_FRACTIONS = (1.0, 224 / 256)
"""The part of the image's shorter side that the center crop of a classifier keeps."""
_UNUSUAL_LOG_ODDS, _CROP_LOG_ODDS = -4.0, -6.0
_KEPT_ASPECT_ERROR = 0.015
_MAX_RISKS = (0.004, 0.015, 0.08)
"""The highest probability of a wrong mask that is accepted after each grid of `iterate_padding_features`."""
_UNPADDING_COST = 3
"""Removing a padding that is none discards objects, so it needs this many times less risk."""
_HARMLESS_DISAGREEMENT, _SUBSTANTIAL_DISAGREEMENT = 0.03, 0.08
_COMPARISON_GRID_SIZE = 128
_CELL_TOLERANCE = 0.05


def parse_letterbox(letterbox: Letterbox, shape: Shape, cell_shape: Shape) -> ContentBox | None:
    """Return the content box of an explicit `letterbox`, or None for "stretch". It applies to the last two axes."""
    depth = tuple((0.0, float(size)) for size in cell_shape[:-2])
    if isinstance(letterbox, str) and letterbox in (*_ANCHORS, "stretch"):
        anchor = _ANCHORS.get(letterbox)
        return None if anchor is None else depth + _compute_anchored_box(shape[-2:], cell_shape[-2:], anchor)
    corners = np.empty(0) if isinstance(letterbox, str) else to_numeric_array(letterbox, "letterbox").astype(float)
    row_count, column_count = cell_shape[-2:]
    if corners.shape == (4,):
        left, top, right, bottom = corners.tolist()
        if 0 <= left < right <= column_count and 0 <= top < bottom <= row_count and corners.max() > 1:
            return (*depth, (top, bottom), (left, right))
    raise InputError(
        f"letterbox= must be center, top-left, stretch, or a box (x0, y0, x1, y1) in the pixels of the scores, "
        f"which are {column_count} wide and {row_count} high, but it is {letterbox!r}.",
        parameter="letterbox",
    )


def is_placement_certain(shape: Shape, cell_shape: Shape) -> bool:
    """Whether the shapes alone show that the scores span the image."""
    return not list_candidate_boxes(shape, cell_shape)


def detect_letterbox(scorer: AlignmentScorer, sampler: ScoreSampler) -> ContentBox | None:
    """Return the content box of padded scores, or None for a plain resize.

    A placement is accepted if the evidence favors it, or if the other probable ones give nearly the same mask.
    Otherwise `InputError` is raised.
    """
    boxes = list_candidate_boxes(scorer.shape, sampler.cell_shape)
    if not boxes:
        return None
    priors = [_compute_prior_log_odds(box, scorer.shape, sampler.cell_shape) for box in boxes]
    boxes += (crop_boxes := _list_crop_boxes(scorer.shape, sampler.cell_shape))
    priors += [_CROP_LOG_ODDS] * len(crop_boxes)
    placements = [None, *boxes]
    for features, max_risk in zip(iterate_padding_features(scorer, sampler, boxes), _MAX_RISKS, strict=True):
        log_odds = np.concatenate([[0], compute_log_odds(features, is_hard=sampler.is_hard) + priors])
        best, probabilities = int(log_odds.argmax()), np.exp(log_odds - np.logaddexp.reduce(log_odds))
        if placements[best] not in crop_boxes and 1 - probabilities[best] <= max_risk / (
            _UNPADDING_COST if best else 1
        ):
            return placements[best]
    grid_shape = tuple(min(size, _COMPARISON_GRID_SIZE) for size in scorer.shape)
    labels = [sampler.sample_labels(grid_shape, placement) for placement in placements]
    for index in dict.fromkeys([0, 0 if placements[best] in crop_boxes else best]):
        risk = probabilities @ [_compute_error_severity(labels[index], other) for other in labels]
        if risk <= _MAX_RISKS[-1] / (_UNPADDING_COST if index else 1):
            return placements[index]
    if placements[best] in crop_boxes:
        raise InputError(
            f"{sampler.kind}= matches the center of the image better than the whole, as after CenterCrop. Crop the "
            "image in the same way. If the whole image was resized for the model, pass letterbox=stretch, and if it "
            "was padded, letterbox=center or letterbox=top-left.",
            parameter=(sampler.kind, "letterbox"),
        )
    raise InputError(
        f"{sampler.kind}= has size {sampler.cell_shape}, another aspect ratio than the image's {scorer.shape}, and "
        "neither its borders nor the image's edges show whether it is padded. Pass letterbox=stretch if the image was "
        "resized for the model, letterbox=center if it was padded on both sides (YOLO), or letterbox=top-left if it "
        "was padded at the bottom or right (SAM).",
        parameter=(sampler.kind, "letterbox"),
    )


def crop_to_content(planes: DeviceArray, box: ContentBox | None, shape: Shape, *, is_labels: bool) -> DeviceArray:
    """Resample (L, *cells) `planes` so that they span exactly `box` and are no larger than an image of `shape`.

    Labels are resampled by nearest neighbor, and scores linearly.
    """
    if box is None and planes.shape[1:] == shape:
        return planes
    xp = get_namespace(planes)
    box = box or tuple((0, cell_count) for cell_count in planes.shape[1:])
    for axis, ((start, stop), size) in enumerate(zip(box, shape, strict=True), 1):
        leading, cell_count = (slice(None),) * axis, max(1, round(stop) - round(start))
        is_whole = is_labels or max(abs(start - round(start)), abs(stop - round(stop))) < _CELL_TOLERANCE
        if is_whole and cell_count <= size:
            first = min(round(start), planes.shape[axis] - 1)
            planes = planes[*leading, first : first + cell_count]
            continue
        # Twice the density, so that the second interpolation, to the pixels, adds little blur.
        cell_count = min(size, 2 * cell_count)
        planes = planes[*leading, floor(start) : ceil(stop)]
        positions = start % 1 + (np.arange(cell_count) + 0.5) * ((stop - start) / cell_count) - 0.5
        taps = Taps.create_interpolation(positions, planes.shape[axis])
        if is_labels:
            planes = planes[*leading, taps.nearest_indices]
            continue
        weights = xp.asarray(taps.weight.T.reshape(2, -1, *[1] * (len(shape) - axis)), device=planes.device)
        # The lower bound keeps a weight of 0 from turning -inf into NaN.
        with np.errstate(over="ignore", invalid="ignore"):
            planes = (planes if is_tensor(planes) else planes.astype(np.float32)).clip(min=-1e30)
            planes = planes[*leading, taps.index[:, 0]] * weights[0] + planes[*leading, taps.index[:, 1]] * weights[1]
    return planes


def _compute_anchored_box(shape: Shape, cell_shape: Shape, anchor: float, scale: float | None = None) -> ContentBox:
    """Return the box of an image that is scaled, by default to fit, with `anchor` of the padding before it."""
    sizes = list(zip(shape, cell_shape, strict=True))
    scale = scale or min(cell_count / size for size, cell_count in sizes)
    paddings = [(max(0.0, cell_count - size * scale), cell_count) for size, cell_count in sizes]
    return tuple((anchor * padding, cell_count - (1 - anchor) * padding) for padding, cell_count in paddings)


@lru_cache(maxsize=256)
def list_candidate_boxes(shape: Shape, cell_shape: Shape) -> tuple[ContentBox, ...]:
    """Return the usual placements of a 2-D image in scores of `cell_shape` that leave a noticeable padding."""
    if len(shape) != 2 or shape == cell_shape:
        return ()
    # An image may also be padded to a multiple of the network's stride, without scaling.
    padded_shape = [ceil(size / _NETWORK_SIZE_MULTIPLE) * _NETWORK_SIZE_MULTIPLE for size in shape]
    stride = _find_stride(padded_shape, cell_shape)
    # Padding to a multiple of the stride after a resize of the longer side can only make the shape more square.
    elongation = (max(cell_shape) / min(cell_shape)) / (max(shape) / min(shape))
    scales: list[float | None] = [] if 1 < elongation < 1 + _SLIGHT_PADDING_FRACTION else [None]
    scales += [1 / stride] if stride else []
    boxes: list[ContentBox] = []
    for box in (
        _compute_anchored_box(shape, cell_shape, anchor, scale) for scale in scales for anchor in _ANCHORS.values()
    ):
        padding = max(cell_count - (stop - start) for cell_count, (start, stop) in zip(cell_shape, box, strict=True))
        is_padded = padding >= _MIN_PADDING_CELLS and _compute_padding_fraction(box, cell_shape) > _MIN_PADDING_FRACTION
        if is_padded and not any(np.abs(np.subtract(box, other)).max() < 0.5 for other in boxes):
            boxes.append(box)
    return tuple(boxes)


def _list_crop_boxes(shape: Shape, cell_shape: Shape) -> tuple[ContentBox, ...]:
    """Return the placements of an elongated image whose center crop is the square scores. They exceed the scores."""
    if cell_shape[0] != cell_shape[1] or max(shape) < (1 + _SLIGHT_PADDING_FRACTION) * min(shape):
        return ()
    radius = cell_shape[0] / 2
    ratios = ([size / (fraction * min(shape)) for size in shape] for fraction in _CROP_FRACTIONS)
    return tuple(tuple((radius * (1 - ratio), radius * (1 + ratio)) for ratio in sides) for sides in ratios)


def _compute_prior_log_odds(box: ContentBox, shape: Shape, cell_shape: Shape) -> float:
    """Return the evidence of the shapes alone. A plain resize changes the aspect ratio when it rounds the size."""
    floor_stride, nearest_stride = (
        _find_stride([to_integer(size / _NETWORK_SIZE_MULTIPLE) * _NETWORK_SIZE_MULTIPLE for size in shape], cell_shape)
        for to_integer in (floor, round)
    )
    aspect_error = abs(shape[0] * cell_shape[1] / (shape[1] * cell_shape[0]) - 1)
    if aspect_error < _KEPT_ASPECT_ERROR or (floor_stride and cell_shape[0] != cell_shape[1]):
        return _UNUSUAL_LOG_ODDS
    if not nearest_stride and not any(cell_count % (_NETWORK_SIZE_MULTIPLE // 4) for cell_count in cell_shape):
        return 0.0
    return float(np.interp(_compute_padding_fraction(box, cell_shape), [0.025, 0.04], [_UNUSUAL_LOG_ODDS, 0]))


def _find_stride(shape: Sequence[int], cell_shape: Shape) -> int | None:
    """Return the usual stride that maps `shape` to `cell_shape` exactly, or None."""
    return next((stride for stride in (1, 2, 4, 8, 16) if [stride * n for n in cell_shape] == list(shape)), None)


def _compute_padding_fraction(box: ContentBox, cell_shape: Shape) -> float:
    return max(1 - (stop - start) / cell_count for cell_count, (start, stop) in zip(cell_shape, box, strict=True))


def _compute_error_severity(labels: NDArray[np.generic], true_labels: NDArray[np.generic]) -> float:
    """Return 0 to 1, by the area where the label maps disagree, relative to that outside the most frequent label."""
    object_area = true_labels.size - int(np.unique_counts(true_labels).counts.max())
    disagreement = np.count_nonzero(labels != true_labels) / max(object_area, 1)
    return float(np.interp(disagreement, [_HARMLESS_DISAGREEMENT, _SUBSTANTIAL_DISAGREEMENT], [0, 1]))
