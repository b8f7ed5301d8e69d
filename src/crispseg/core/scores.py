"""A model's output (probabilities, logits or labels), validated and converted to `SoftScores` or `HardLabels`."""

from dataclasses import dataclass
from math import log, prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import (
    DeviceArray,
    check_integer,
    check_no_invalid_values,
    get_namespace,
    is_accelerator_tensor,
    is_tensor,
    split_mask,
    to_masked_array,
    to_numeric_array,
)
from crispseg.core.device_batching import apply_batched, convert_tensor, read_extremes
from crispseg.core.device_labels import can_stay_on_device, decode_device_one_hot, look_up_planes, prepare_device_labels
from crispseg.core.hard_labels import HardLabels, UnknownLabel, check_confidence, prepare_hard_labels
from crispseg.core.layout import Layout
from crispseg.core.limits import MAX_LABELS, MAX_SCORES, check_limit
from crispseg.core.separable import Separable
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape

type ScoreKind = Literal["probs", "logits", "labels"]

MAX_OVERSHOOT = 0.3
"""How far bicubic or Lanczos resizing takes probabilities outside 0..1."""

_MIN_PROBABILITY = 1e-8
_MAX_LOGIT_RANGE = 1e6
_CACHE_BLOCK_SIZE = 1 << 16
_ROUNDING_TOLERANCE = 1e-3
_SAMPLE_COUNT = 61


@dataclass(frozen=True, eq=False)
class SoftScores:
    """One plane of scores per label. The planes span the image, in cells that may be larger than its pixels."""

    planes: DeviceArray
    """(L, *cells) float32 logits, or probabilities that need not sum to 1. Read-only. A tensor on an accelerator."""
    are_probs: bool
    ids: NDArray[Any]
    """The label id of each plane."""
    resizing: Separable | None = None
    """The interpolation from cells to pixels, for a tile whose edges do not coincide with cell edges."""
    nodata_mask: NDArray[np.bool_] | None = None
    """The cells whose scores were masked."""

    @property
    def cell_shape(self) -> Shape:
        return tuple(self.planes.shape[1:])

    @property
    def min_relative_logit(self) -> float:
        """The lowest logit relative to a pixel's maximum. It is finite, so that a probability of 0 can be overruled."""
        return log(_MIN_PROBABILITY) if self.are_probs else -_MAX_LOGIT_RANGE

    def compute_logits(self, planes: DeviceArray = None) -> DeviceArray:
        """Convert `self.planes`, or `planes` that were selected or resized from them, to logits."""
        planes = self.planes if planes is None else planes
        return apply_batched(_compute_logarithms, planes) if self.are_probs else planes

    def create_interpolation(self, shape: Shape) -> Separable | None:
        """Return the interpolation from the cells to an image of `shape`, or None if the cells are its pixels."""
        return self.resizing or (None if self.cell_shape == shape else Separable.create_resize(self.cell_shape, shape))


type Scores = SoftScores | HardLabels


def convert_to_soft_scores(labels: HardLabels) -> SoftScores:
    """Return the probabilities that hard labels stand for, which can be interpolated."""
    if is_tensor(labels.index):
        return SoftScores(look_up_planes(labels.table, labels.index), True, labels.ids)
    return SoftScores(np.ascontiguousarray(np.moveaxis(labels.table[labels.index], -1, 0)), True, labels.ids)


def select_score_argument[T](probs: T | None, logits: T | None, labels: T | None) -> tuple[ScoreKind, T]:
    """Return the name and the value of the one argument that is not None, without reading it."""
    arguments: dict[ScoreKind, T | None] = {"probs": probs, "logits": logits, "labels": labels}
    return select_one_argument(arguments)


def select_one_argument[K: str, T](arguments: dict[K, T | None]) -> tuple[K, T]:
    """Return the one item of `arguments` that is not None, or raise InputError."""
    provided = {name: value for name, value in arguments.items() if value is not None}
    if len(provided) != 1:
        *names, last_name = (f"{name}=" for name in arguments)
        raise InputError(
            f"Pass exactly one of {', '.join(names)} and {last_name}, but got {' and '.join(provided) or 'none'}.",
            parameter=tuple(arguments),
        )
    return provided.popitem()


def select_scores(
    probs: ArrayInput | None,
    logits: ArrayInput | None,
    labels: ArrayInput | None,
    *,
    keep_labels_on_device: bool = False,
) -> tuple[ScoreKind, DeviceArray]:
    """Return the name of the provided argument and its array. Soft scores on an accelerator stay there."""
    value: Any
    kind, value = select_score_argument(probs, logits, labels)
    if is_accelerator_tensor(value) and value.numel():
        value, float32 = value.detach(), get_namespace(value).float32
        if kind != "labels" and value.is_floating_point():
            return kind, value if value.dtype == float32 else convert_tensor(value, float32)
        if kind == "labels" and keep_labels_on_device and can_stay_on_device(value):
            return kind, value
    return kind, to_masked_array(value, kind)


def prepare_scores(
    kind: str,
    array: DeviceArray,
    layout: Layout,
    *,
    valid: NDArray[Any] | None = None,
    unknown: UnknownLabel = None,
    num_labels: int | None = None,
    confidence: float = 0.7,
    one_hot: bool = True,
    keep_labels_on_device: bool = False,
) -> Scores:
    """Validate the scores of an image or of one window of it. `valid` is that of the `GuideImage`.

    The other keywords are those of `refine`. Whatever only the whole input shows is left to `interpret_scores`.
    """
    if num_labels is not None:
        check_limit(check_integer(num_labels, "num_labels", 1), MAX_LABELS, "labels", "Merge some classes.")
    if not (isinstance(confidence, int | float | np.floating) and 0 < confidence < 1):
        raise InputError(
            f"confidence= must lie between 0 and 1, both excluded, but it is {confidence!r}.", parameter="confidence"
        )
    planes, plane_mask = split_mask(layout.extract_planes(array))
    masked_cells = None if plane_mask is None else plane_mask.any(axis=0)
    empty_cells = _find_empty_cells(kind, planes, masked_cells, valid if layout.scores_shape == layout.shape else None)
    if kind == "labels" and is_tensor(planes):
        return prepare_device_labels(planes[0], unknown, num_labels, float(confidence), prod(layout.shape))
    if kind == "labels":
        return prepare_hard_labels(planes[0], empty_cells, unknown, num_labels, float(confidence), prod(layout.shape))
    if unknown not in (None, "auto"):
        raise InputError(
            f"unknown= applies to labels=, but {kind}= was given. Give all labels the same score at unknown pixels.",
            parameter=("unknown", "labels", kind),
        )
    xp = get_namespace(planes)
    if empty_cells is not None:
        planes = xp.where(empty_cells, 0, planes)
    is_sigmoid = len(planes) == 1 and num_labels != 1
    label_count = 2 if is_sigmoid else len(planes)
    if num_labels not in (None, label_count):
        raise InputError(
            f"num_labels is {num_labels}, but {kind} of shape {tuple(array.shape)} hold {label_count} labels.",
            parameter="num_labels",
        )
    check_limit(label_count, MAX_LABELS, "labels", "Check label_axis=, or merge some classes.")
    check_limit(prod(planes.shape), MAX_SCORES, "scores", "Refine in tiles with crispseg.tiling or the command line.")
    ids = np.arange(label_count, dtype=np.min_scalar_type(label_count - 1))
    if kind == "logits":
        planes = _to_contiguous_float32(planes)
        if is_sigmoid:
            planes = apply_batched(_expand_sigmoid_logits, planes)
        return SoftScores(planes, False, ids, nodata_mask=masked_cells)
    planes = _prepare_probabilities(planes, is_sigmoid)
    if empty_cells is not None and is_sigmoid:
        planes[:, empty_cells] = 0
    # The sample rules out almost all soft scores without a full scan.
    may_be_one_hot = one_hot and label_count > 1 and (np.count_nonzero(_sample_cells(planes), axis=0) <= 1).all()
    if may_be_one_hot:
        is_device_index = keep_labels_on_device and is_tensor(planes)
        index = decode_device_one_hot(planes) if is_device_index else _decode_one_hot(to_numeric_array(planes, kind))
        if index is not None:
            return HardLabels(index, ids, check_confidence(float(confidence), label_count), nodata_mask=masked_cells)
    return SoftScores(planes, True, ids, nodata_mask=masked_cells)


def check_no_nan(planes: DeviceArray, name: str) -> None:
    """Raise `InputError` for NaN or +inf in label-first `planes`. -inf is valid: it excludes a label."""
    check_no_invalid_values(
        ~(to_numeric_array(planes, name) < np.inf),
        f"{name}, with labels first,",
        "NaN or +inf",
        "Check the model that produced them, or mask them: np.ma.masked_invalid(scores).",
    )


def _find_empty_cells(
    kind: str, planes: DeviceArray, masked_cells: NDArray[np.bool_] | None, valid: NDArray[Any] | None
) -> DeviceArray:
    """Return the cells without scores, or None: masked cells, and nodata pixels whose scores are a fill value."""
    empty_cells = masked_cells
    if valid is not None and (is_tensor(planes) or planes.dtype.kind in "fi"):
        is_score = (planes < np.inf) & (planes >= -MAX_OVERSHOOT) if kind == "probs" else planes < np.inf
        nodata_mask = get_namespace(planes).asarray(valid == 0, device=planes.device).reshape(planes.shape[1:])
        filled_cells = nodata_mask & ~is_score.all(0)
        empty_cells = filled_cells if empty_cells is None else empty_cells | filled_cells
    return empty_cells if empty_cells is not None and empty_cells.any() else None


def _sample_cells(planes: DeviceArray) -> NDArray[np.float32]:
    flat_planes = planes.reshape(len(planes), -1)
    return to_numeric_array(flat_planes[:, :: flat_planes.shape[1] // _SAMPLE_COUNT + 1], "scores")


def _to_contiguous_float32(planes: DeviceArray) -> DeviceArray:
    if is_tensor(planes):
        return convert_tensor(planes, planes.dtype)
    if planes.dtype == np.float32 and planes.flags.c_contiguous:
        return planes
    with np.errstate(over="ignore"):
        rows = np.moveaxis(planes, 0, -1)
        if len(planes) == 1 or not rows.flags.c_contiguous:
            return np.ascontiguousarray(planes, np.float32)
        # The label axis is last in memory. Transposing cache-sized blocks is several times faster.
        rows, output = rows.reshape(-1, len(planes)), np.empty(planes.shape, np.float32)
        flat_output, block_size = output.reshape(len(planes), -1), max(256, _CACHE_BLOCK_SIZE // len(planes))
        for start in range(0, len(rows), block_size):
            flat_output[:, start : start + block_size] = rows[start : start + block_size].T
        return output


def _prepare_probabilities(planes: DeviceArray, is_sigmoid: bool) -> DeviceArray:
    dtype: Any = np.dtype(np.float32) if is_tensor(planes) else planes.dtype
    planes = _to_contiguous_float32(planes)
    minimum, maximum = read_extremes(planes)
    if not maximum < np.inf:
        check_no_nan(planes, "probs")
    if minimum < -_ROUNDING_TOLERANCE and not _is_overshoot(planes, minimum, maximum):
        raise InputError(
            f"probs= must not be negative, but its minimum is {minimum:.3g}. Pass a network's raw outputs as logits=.",
            parameter=("probs", "logits"),
        )
    if not is_sigmoid:
        if minimum > 1 and dtype.kind == "f":
            sums = _sample_cells(planes).sum(axis=0, dtype=float)
            if np.abs(sums - np.rint(sums)).max() > 0.01:  # Vote counts and percentages have integer sums.
                raise InputError(
                    f"probs= should lie within 0..1, but its values span {minimum:.3g}..{maximum:.3g}. Pass a "
                    "network's raw outputs as logits=, and divide other scores by their sum.",
                    parameter=("probs", "logits"),
                )
        return planes if minimum >= 0 else apply_batched(_clip_values, planes, 0, None)
    if maximum > 1 + MAX_OVERSHOOT:
        if dtype.kind != "u" or dtype.itemsize > 2:
            raise InputError(
                f"probs= has one value per pixel, so it must lie within 0..1, but its maximum is {maximum:.3g}. "
                "Pass a network's raw outputs as logits=, and class ids as labels=.",
                parameter=("probs", "logits", "labels"),
            )
        planes = planes / np.float32(np.iinfo(dtype).max)
    planes = planes if minimum >= 0 and maximum <= 1 else apply_batched(_clip_values, planes, 0, 1)
    return apply_batched(_expand_sigmoid_probabilities, planes)


def _clip_values(batch: DeviceArray, low: float, high: float | None) -> DeviceArray:
    return batch.clip(low, high)


def _expand_sigmoid_logits(batch: DeviceArray) -> DeviceArray:
    xp = get_namespace(batch)
    return xp.concatenate([xp.zeros_like(batch), batch.clip(max=_MAX_LOGIT_RANGE)], 1)


def _expand_sigmoid_probabilities(batch: DeviceArray) -> DeviceArray:
    return get_namespace(batch).concatenate([1 - batch, batch], 1)


def _compute_logarithms(batch: DeviceArray) -> DeviceArray:
    positive = batch.clip(min=1e-37)
    return get_namespace(batch).log(positive, out=positive)


def _is_overshoot(planes: DeviceArray, minimum: float, maximum: float) -> bool:
    """Whether negative values come from resizing, which keeps each pixel's sum positive, and are not small logits."""
    is_small = minimum >= -MAX_OVERSHOOT and maximum <= 1 + MAX_OVERSHOOT
    return is_small and (len(planes) == 1 or bool(_sample_cells(planes).sum(axis=0).min() > 0))


def _decode_one_hot(planes: NDArray[np.float32]) -> NDArray[np.int32] | None:
    """Return each cell's only nonzero label, or `len(planes)` if it has none. Return None if any cell has several."""
    label_count, nonzero_count = len(planes), 0
    reversed_index = np.zeros(planes.shape[1:], np.min_scalar_type(label_count))
    for label, plane in enumerate(planes):
        is_nonzero = plane != 0
        nonzero_count += int(np.count_nonzero(is_nonzero))
        np.maximum(reversed_index, is_nonzero * reversed_index.dtype.type(label_count - label), out=reversed_index)
    if nonzero_count != np.count_nonzero(reversed_index):
        return None
    return np.subtract(label_count, reversed_index, dtype=np.int32)
