"""The unary potential: scores as the first message of every mean-field step, and the pruning of their labels."""

from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Message
from crispseg.backends.cpu import unary as cpu_unary
from crispseg.backends.cpu.backend import resample_axis
from crispseg.backends.cpu.factory import create_cpu_backend
from crispseg.core.arrays import DeviceArray, get_namespace, is_tensor, to_numeric_array
from crispseg.core.device_batching import apply_batched
from crispseg.core.hard_labels import HardLabels
from crispseg.core.limits import MAX_SCORES, check_limit
from crispseg.core.scores import Scores, SoftScores, check_no_nan, convert_to_soft_scores
from crispseg.core.separable import Separable, Taps
from crispseg.crf.model import CRF
from crispseg.crf.terms.base import compute_active_set_tolerance, compute_pruning_margin, find_label_indices
from crispseg.refinement.pruning import (
    RARE_SAMPLE_COUNT,
    LabelSelection,
    adjust_logits,
    find_rare_labels,
    find_reachable_labels,
    select_labels,
)
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape, Window

_MIN_SCORE = -1e30
"""Replaces -inf before interpolation, where a weight of 0 would turn it into NaN."""


class Unary(NamedTuple):
    message: Message
    backend: Any
    """The CPU backend that holds the message's table."""
    active_labels: NDArray[np.int64]
    """The index into the scores' ids of each of the table's channels."""


def upsample_scores(scores: ArrayInput, shape: Shape, window: Window | None = None) -> NDArray[np.float32]:
    """Resize (L, *cells) `scores` to (L, *shape) as `refine` does: linearly, with half-pixel centers.

    With a `window` of `shape`, only that part is computed, and only the cells under it are read.

    >>> upsample_scores([[[0, 4]]], (1, 4))
    array([[[0., 1., 3., 4.]]], dtype=float32)
    """
    planes: Any = scores if hasattr(scores, "shape") else to_numeric_array(scores, "scores")
    if len(planes.shape) != len(shape) + 1:
        raise InputError(
            f"scores must have a label axis and then {len(shape)} axes, but their shape is {planes.shape}."
        )
    cells, interpolation = find_source_cells(planes.shape[1:], shape, window or (slice(None),) * len(shape))
    return resample_planes(to_numeric_array(planes[(slice(None), *cells)], "scores"), interpolation)


def find_source_cells(cell_shape: Shape, shape: Shape, window: Window) -> tuple[Window, Separable]:
    """Return the cells that a `window` of pixels is interpolated from, and the interpolation from those cells."""
    axes = list(map(Taps.create_resize, cell_shape, shape, window))
    cells = tuple(slice(int(taps.index[0, 0]), int(taps.index[-1, -1]) + 1) for taps in axes)
    shifted_axes = (
        Taps(taps.index - side.start, taps.weight, side.stop - side.start)
        for taps, side in zip(axes, cells, strict=True)
    )
    return cells, Separable(tuple(shifted_axes))


def resample_planes(planes: NDArray[Any], interpolation: Separable) -> NDArray[np.float32]:
    """Interpolate (L, *cells) `planes` to the pixels of `interpolation`, as float32."""
    planes = np.maximum(planes, np.float32(_MIN_SCORE), dtype=np.float32)
    for axis in reversed(range(len(interpolation.axes))):
        planes = resample_axis(planes, axis + 1, interpolation.axes[axis])
    return planes


def create_unary(scores: Scores, shape: Shape, crf: CRF, *, exact: bool, thread_count: int) -> Unary:
    """Apply the temperature and the bias of `crf`, prune labels unless `exact`, and select the backend."""
    bias = select_bias(scores, crf)
    if isinstance(scores, HardLabels):
        if scores.cell_shape == shape:
            return _create_hard_unary(scores, crf, bias, exact, thread_count)
        scores = convert_to_soft_scores(scores)
    return _create_soft_unary(scores, shape, crf, bias, exact, thread_count)


def select_bias(scores: Scores, crf: CRF) -> NDArray[np.float32]:
    if crf.bias is None:
        return np.zeros(len(scores.ids), np.float32)
    if isinstance(scores, SoftScores) and len(crf.bias) != len(scores.ids):
        raise InputError(
            f"The CRF's bias covers {len(crf.bias)} labels, but the scores have {len(scores.ids)}. "
            "Use settings that were made for this model."
        )
    return np.array(crf.bias, np.float32)[find_label_indices(scores.ids, len(crf.bias), "bias")]


def _create_backend(shape: Shape, selection: LabelSelection, crf: CRF, exact: bool, thread_count: int) -> Any:
    label_count, residual_channel_count = len(selection.active_labels), min(1, len(selection.residual_labels))
    return create_cpu_backend(
        shape,
        label_count,
        residual_channel_count=residual_channel_count,
        thread_count=thread_count,
        iterations=crf.iterations,
        tolerance=None if exact or not crf.terms else compute_active_set_tolerance(crf.terms),
    )


def _create_hard_unary(
    labels: HardLabels, crf: CRF, bias: NDArray[np.float32], exact: bool, thread_count: int
) -> Unary:
    all_labels = np.arange(len(bias))
    selection = LabelSelection(all_labels, all_labels[:0])
    backend = _create_backend(labels.cell_shape, selection, crf, exact, thread_count)
    logits = np.log(labels.table.T.copy())
    table = backend.pack_logits(logits, all_labels, inverse_temperature=1 / crf.temperature, bias=bias)
    return Unary(
        Message(backend.create_lookup_operator(labels.index.reshape(-1), len(table)), table), backend, all_labels
    )


def _create_soft_unary(
    scores: SoftScores, shape: Shape, crf: CRF, bias: NDArray[np.float32], exact: bool, thread_count: int
) -> Unary:
    logits, selection = prune_labels(scores, shape, crf, bias, exact=exact, thread_count=thread_count)
    inverse_temperature, interpolation = 1 / crf.temperature, scores.create_interpolation(shape)
    active_labels, backend = selection.active_labels, _create_backend(shape, selection, crf, exact, thread_count)
    if interpolation is not None and scores.are_probs:
        # Probabilities are interpolated as they are, not as logarithms.
        used_labels = np.concatenate(selection)
        logits = scores.compute_logits(resample_planes(scores.planes[used_labels], interpolation))
        logits, bias, interpolation = logits.reshape(len(used_labels), -1), bias[used_labels], None
        selection = LabelSelection(*np.split(np.arange(len(used_labels)), [len(active_labels)]))
    table = backend.pack_logits(
        logits,
        selection.active_labels,
        residual_labels=selection.residual_labels,
        inverse_temperature=inverse_temperature,
        bias=bias,
        floor=compute_logit_floor(scores, inverse_temperature, bias),
    )
    return Unary(Message(interpolation, table), backend, active_labels)


def prune_labels(
    scores: SoftScores, shape: Shape, crf: CRF, bias: NDArray[np.float32], *, exact: bool, thread_count: int
) -> tuple[DeviceArray, LabelSelection]:
    """Return the (L, N) logits of `scores`, and the labels that `crf` needs."""
    inverse_temperature, pruning_margin = 1 / crf.temperature, inf if exact else compute_pruning_margin(crf.terms)
    logits = scores.compute_logits().reshape(len(bias), -1)
    min_margins = compute_label_margins(scores, logits, shape, inverse_temperature, bias, pruning_margin, thread_count)
    is_active = find_reachable_labels(min_margins, pruning_margin)
    if not is_tensor(logits):  # On an accelerator, the sample would cost a synchronization.
        sample_logits = partial(_sample_logits, scores, shape, inverse_temperature, bias)
        is_active &= ~find_rare_labels(min_margins, pruning_margin, sample_logits)
    selection = select_labels(logits, min_margins, is_active, inverse_temperature, bias)
    check_limit(prod(shape) * len(selection.active_labels), MAX_SCORES, "pixels times labels", "Refine in tiles.")
    return logits, selection


def _sample_logits(
    scores: SoftScores, shape: Shape, inverse_temperature: float, bias: NDArray[np.float32], labels: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Return the adjusted logits of `labels` on a regular grid of at least `RARE_SAMPLE_COUNT` pixels, or at all."""
    stride = max(1, int((prod(shape) / RARE_SAMPLE_COUNT) ** (1 / len(shape))))
    if (interpolation := scores.create_interpolation(shape)) is None:
        planes = scores.planes[labels, *[slice(None, None, stride)] * len(shape)]
    else:
        axes = (
            Taps(taps.index[::stride].copy(), taps.weight[::stride].copy(), taps.size) for taps in interpolation.axes
        )
        planes = resample_planes(scores.planes[labels], Separable(tuple(axes)))
    return adjust_logits(scores.compute_logits(planes).reshape(len(labels), -1), inverse_temperature, bias[labels])


def compute_logit_floor(scores: SoftScores, inverse_temperature: float, bias: NDArray[np.float32]) -> float:
    """Return the lowest value of the unary's table."""
    return scores.min_relative_logit * inverse_temperature - float(np.ptp(bias))


def compute_label_margins(
    scores: SoftScores,
    logits: DeviceArray,
    shape: Shape,
    inverse_temperature: float,
    bias: NDArray[np.float32],
    pruning_margin: float,
    thread_count: int,
) -> NDArray[np.float32]:
    """Check the (L, N) `logits` of `scores` for NaN, and compute each label's smallest margin to a pixel's maximum."""
    min_margins = _compute_min_margins(logits, inverse_temperature, bias, thread_count)
    if min_margins is None:
        check_no_nan(scores.planes, "logits")
        raise InputError("logits= overflows float32 at this temperature. Scale the logits down.", parameter="logits")
    if (scores.resizing or scores.cell_shape != shape) and (min_margins > pruning_margin).any():
        # Halfway between two cells, the runner-up of both can be the argmax.
        midpoint_logits = scores.compute_logits(apply_batched(_interpolate_midpoints, scores.planes))
        midpoint_margins: Any = _compute_min_margins(midpoint_logits, inverse_temperature, bias, 1)
        min_margins = np.minimum(min_margins, midpoint_margins)
    return min_margins


def _compute_min_margins(
    logits: DeviceArray, inverse_temperature: float, bias: NDArray[np.float32], thread_count: int
) -> NDArray[np.float32] | None:
    if is_tensor(logits):
        from crispseg.backends.tensor.unary import compute_min_logit_margins

        return compute_min_logit_margins(logits, inverse_temperature, bias)
    return cpu_unary.compute_min_logit_margins(logits, inverse_temperature, bias, thread_count)


def _interpolate_midpoints(planes: DeviceArray) -> DeviceArray:
    """Return the (B, L, n) scores halfway between the cells of (B, L, *cells) `planes`, along each subset of axes."""
    xp, grids = get_namespace(planes), [planes.clip(min=_MIN_SCORE)]
    for axis in range(2, planes.ndim):
        leading = (slice(None),) * axis
        grids += [(grid + xp.concatenate([grid[*leading, 1:], grid[*leading, -1:]], axis)) / 2 for grid in grids]
    return xp.concatenate([grid.reshape(*planes.shape[:2], -1) for grid in grids[1:]], 2)
