"""`Backend.compute_log_ratio` and its gradient. Tables need a `RowLayout` width and at least `MIN_ROW_COUNT` rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels import row_ops, simd
from crispseg.kernels.gradients import map_row_blocks
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import get_pointer, load, store

MIN_ROW_COUNT = 16
_ONE, _EPSILON = np.float32(1), np.float32(1e-20)


def compute_log_ratio(table: NDArray[np.float32], floor: float, out: NDArray[np.float32], thread_count: int) -> None:
    map_row_blocks(_compute_log_ratio, thread_count, table, out, shared=(np.float32(floor),))


def backpropagate_log_ratio(
    table: NDArray[np.float32], floor: float, gradient: Any, out: Any, thread_count: int
) -> None:
    map_row_blocks(_backpropagate_log_ratio, thread_count, table, gradient, out, shared=(np.float32(floor),))


@helper
def _compute_scales(table: Any, first: int, width: int, floor: Any, lanes: Any) -> Any:
    """Return `1 / (floor * row_sum)` in each lane of the span that starts at `first`."""
    span_lanes, _ = row_ops.get_span_lanes(lanes)
    total = load(table, first, span_lanes)
    for block in range(len(lanes), width, len(lanes)):
        total = total + load(table, first + block, span_lanes)
    return simd.repeat(_ONE / (_EPSILON + floor * simd.group_sum(total, lanes)), lanes)


@kernel
def _compute_log_ratio(table: Any, out: Any, floor: Any, lanes: Any) -> None:
    width, (span_lanes, row_lanes) = row_ops.get_row_width(lanes, table.shape[1]), row_ops.get_span_lanes(lanes)
    for row in range(0, len(table), len(row_lanes)):
        first = min(row, len(table) - len(row_lanes)) * width  # The last span overlaps the previous one.
        scales = _compute_scales(get_pointer(table), first, width, floor, lanes)
        for offset in range(first, first + width, len(lanes)):
            ratios = simd.maximum(scales * load(get_pointer(table), offset, span_lanes), simd.zeros(span_lanes))
            store(get_pointer(out), offset, simd.log(_ONE + ratios))


@kernel
def _backpropagate_log_ratio(table: Any, gradient: Any, out: Any, floor: Any, lanes: Any) -> None:
    width, (span_lanes, row_lanes) = row_ops.get_row_width(lanes, table.shape[1]), row_ops.get_span_lanes(lanes)
    for row in range(0, len(table), len(row_lanes)):
        first = min(row, len(table) - len(row_lanes)) * width
        scales, total = _compute_scales(get_pointer(table), first, width, floor, lanes), simd.zeros(span_lanes)
        for offset in range(first, first + width, len(lanes)):
            ratios = scales * load(get_pointer(table), offset, span_lanes)
            grad_ratios = load(get_pointer(gradient), offset, span_lanes) / (_ONE + ratios)
            store(get_pointer(out), offset, grad_ratios)
            total = total + grad_ratios * ratios
        grad_sum = simd.repeat(floor * simd.group_sum(total, lanes), lanes)
        for offset in range(first, first + width, len(lanes)):
            store(get_pointer(out), offset, scales * (load(get_pointer(out), offset, span_lanes) - grad_sum))
