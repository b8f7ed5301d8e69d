"""Kernels on label-first (L, N) logits, the layout that networks output."""

from typing import Any

import numpy as np

from crispseg.kernels import simd
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.row_ops import PADDING_LOGIT
from crispseg.kernels.simd import get_pointer, load, store

CHUNK_SIZE = 512
_LANES = (0,) * 16
MIN_LOGIT = np.float32(-1e37)
"""The finite value that replaces a logit of -inf."""


@helper
def _prefetch_range(values: Any, value_count: int) -> None:
    for position in range(0, value_count, len(_LANES)):
        simd.prefetch_to_l2(values, position)


@helper
def _adjust_logit(value: Any, inverse_temperature: Any, bias: Any) -> Any:
    value = value * inverse_temperature + bias
    return value if value > MIN_LOGIT else MIN_LOGIT


@helper
def _compute_max_logits(
    max_logits: Any, planes: Any, labels: Any, first: int, value_count: int, inverse_temperature: Any, bias: Any
) -> None:
    for i in range(value_count):
        max_logits[i] = MIN_LOGIT
    for label in labels:
        plane, label_bias = simd.offset_pointer(get_pointer(planes), label * planes.shape[1] + first), bias[label]
        for i in range(value_count):
            max_logits[i] = simd.scalar_maximum(max_logits[i], _adjust_logit(plane[i], inverse_temperature, label_bias))


@kernel
def scan_logit_margins(
    planes: Any,
    first: int,
    last: int,
    labels: Any,
    inverse_temperature: Any,
    bias: Any,
    min_margins: Any,
    max_logits: Any,
) -> int:
    """Lower `min_margins[l]` to label l's smallest margin to a pixel's maximum. Returns the count of NaN and +inf."""
    invalid_count, chunk_max = 0, get_pointer(max_logits)
    for begin in range(first, last, CHUNK_SIZE):
        value_count = min(CHUNK_SIZE, last - begin)
        _compute_max_logits(chunk_max, planes, labels, begin, value_count, inverse_temperature, bias)
        for label in labels:
            plane, label_bias = simd.offset_pointer(get_pointer(planes), label * planes.shape[1] + begin), bias[label]
            _prefetch_range(simd.offset_pointer(plane, CHUNK_SIZE), CHUNK_SIZE)
            # Non-negative floats are ordered like their bit patterns, and an integer minimum vectorizes.
            min_margin_bits, chunk_invalid_count = np.float32(min_margins[label]).view(np.int32), np.int32(0)
            for i in range(value_count):
                margin = np.float32(chunk_max[i] - _adjust_logit(plane[i], inverse_temperature, label_bias))
                min_margin_bits = min(min_margin_bits, np.float32(margin).view(np.int32))
                chunk_invalid_count = np.int32(chunk_invalid_count + (not plane[i] < np.float32(np.inf)))
            min_margins[label] = np.int32(min_margin_bits).view(np.float32)
            invalid_count += int(chunk_invalid_count)
    return invalid_count


@kernel
def pack_logits(
    planes: Any,
    first: int,
    last: int,
    active_labels: Any,
    residual_labels: Any,
    parameters: Any,
    bias: Any,
    scratch: Any,
    out: Any,
) -> None:
    """Write rows of the active labels' logits, shifted so that the maximum is 0 and clamped at a floor.

    If there are `residual_labels`, the next channel receives their log-sum-exp. `parameters` is (inverse temperature,
    floor).
    """
    inverse_temperature, floor = parameters
    width, chunk_size = out.shape[1], max(16, min(CHUNK_SIZE, 4096 // out.shape[1]))
    max_logits, shifted, total = get_pointer(scratch[0]), get_pointer(scratch[1]), get_pointer(scratch[2])
    for begin in range(first, last, chunk_size):
        value_count, rows = min(chunk_size, last - begin), simd.offset_pointer(get_pointer(out), begin * width)
        _compute_max_logits(max_logits, planes, active_labels, begin, value_count, inverse_temperature, bias)
        for position in range(value_count * width):
            rows[position] = PADDING_LOGIT
        for i in range(value_count + len(_LANES)):
            total[i] = 0
        for channel in range(len(active_labels) + len(residual_labels)):
            label = (
                active_labels[channel]
                if channel < len(active_labels)
                else residual_labels[channel - len(active_labels)]
            )
            plane, label_bias = simd.offset_pointer(get_pointer(planes), label * planes.shape[1] + begin), bias[label]
            _prefetch_range(simd.offset_pointer(plane, chunk_size), chunk_size)
            _prefetch_range(simd.offset_pointer(rows, chunk_size * (width + channel)), chunk_size)
            for i in range(value_count):
                value = _adjust_logit(plane[i], inverse_temperature, label_bias) - max_logits[i]
                shifted[i] = value if value > floor else floor
            if channel < len(active_labels):
                for i in range(value_count):
                    rows[i * width + channel] = shifted[i]
            else:
                for i in range(0, value_count, len(_LANES)):
                    store(total, i, load(total, i, _LANES) + simd.exp(load(shifted, i, _LANES)))
        if len(residual_labels):
            for i in range(0, value_count, len(_LANES)):
                store(total, i, simd.log(load(total, i, _LANES)))
            for i in range(value_count):
                rows[i * width + len(active_labels)] = total[i]


@kernel
def resample_axis(source: Any, index: Any, weight: Any, out: Any) -> None:
    """Apply taps along the middle axis: `out[a, i] = sum(weight[i, k] * source[a, index[i, k]])`."""
    length = source.shape[2]
    for outer in range(len(source)):
        for row in range(len(index)):
            target = simd.offset_pointer(get_pointer(out), (outer * len(index) + row) * length)
            for position in range(length):
                target[position] = 0
            for tap in range(index.shape[1]):
                line = simd.offset_pointer(get_pointer(source), (outer * source.shape[1] + index[row, tap]) * length)
                tap_weight = weight[row, tap]
                for position in range(length):
                    target[position] += tap_weight * line[position]


@kernel
def compute_costs(probs: Any, scale: Any, offset: Any, minimum: Any, out: Any) -> None:
    """Write `-log(clip(scale * probs + offset, minimum, 1))` for flat arrays, which may be the same. NaN stays NaN."""
    one, vector_end = simd.full(np.float32(1), _LANES), len(out) - len(out) % len(_LANES)
    for i in range(0, vector_end, len(_LANES)):
        values = offset + scale * load(get_pointer(probs), i, _LANES)
        clipped = simd.where(minimum > values, simd.full(minimum, _LANES), simd.where(values > one, one, values))
        store(get_pointer(out), i, np.float32(0) * clipped - simd.log(clipped))
    for i in range(vector_end, len(out)):
        value = offset + scale * probs[i]
        out[i] = -np.log(minimum if minimum > value else np.float32(1) if value > 1 else value)
