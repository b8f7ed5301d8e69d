"""The SIMD layout of a row (one pixel's or vertex's values for all labels), and operations on chunks of rows.

Where speculative store bypass is disabled, as in many virtual machines, a load waits for the addresses of all earlier
stores. Loops that scatter therefore load their indices well before the stores that precede their use.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from crispseg.kernels import simd
from crispseg.kernels.jit import helper
from crispseg.kernels.simd import intrinsic, load, store

FIXED_WIDTHS = (1, 2, 4, 8, 16, 24, 32)
BLOCK_WIDTH = 16
_ROUNDING_OFFSET = np.float32(2**-30)
PADDING_LOGIT = np.float32(-1e30)
"""The logit of a channel that holds no label. It is finite, so interpolating it produces no NaN."""


class RowLayout(NamedTuple):
    row_width: int
    variant: str
    lanes: tuple[int, ...]
    """Encodes the row width in a Numba type. A tuple of booleans denotes a wider row, made of blocks of that length."""


@cache
def get_row_layout(label_count: int) -> RowLayout:
    """Return the narrowest row layout that holds `label_count` channels."""
    for width in FIXED_WIDTHS:
        if label_count <= width:
            return RowLayout(width, str(width), (0,) * width)
    return RowLayout(-(-label_count // BLOCK_WIDTH) * BLOCK_WIDTH, "blocks", (False,) * BLOCK_WIDTH)


@intrinsic
def get_row_width(_: Any, lanes: Any, width: Any) -> Any:
    """Return `width`, as a compile-time constant if a row is one vector, which eliminates the loops over blocks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[1] if lanes.dtype == types.boolean else args[1].type(lanes.count)

    return types.int64(lanes, types.int64), emit


def _create_span_intrinsic(lane_count: int, min_row_count: int) -> Any:
    @intrinsic
    def get_lanes(_: Any, lanes: Any) -> Any:
        """Return the lanes of a span (several consecutive rows) and one lane per row of it."""
        row_count = 1 if lanes.dtype == types.boolean else max(min_row_count, min(lane_count // lanes.count, 16))
        pair = types.Tuple([types.UniTuple(types.int64, count) for count in (row_count * lanes.count, row_count)])
        return pair(lanes), lambda context, *_: context.get_constant_null(pair)

    return get_lanes


# Long spans amortize horizontal reductions. Short ones leave registers for the constants of `exp`.
get_span_lanes, get_short_span_lanes = _create_span_intrinsic(64, 4), _create_span_intrinsic(32, 1)


@intrinsic
def get_power_of_two_lanes(_: Any, lanes: Any) -> Any:
    """Return the largest power-of-two lane count that divides `len(lanes)`.

    LLVM scalarizes a loop-carried vector of any other length.
    """
    lanes_type = types.UniTuple(types.int64, lanes.count & -lanes.count)
    return lanes_type(lanes), lambda context, *_: context.get_constant_null(lanes_type)


@helper
def load_index_pair(index: Any, first: int) -> tuple[int, int]:
    """Read two non-negative int32 values with one load. The loops that call this are limited by their loads."""
    pair = simd.extract_first(load(simd.int64_pointer(simd.get_address(index) + 4 * first, 0), 0, (0,)))
    return pair & 0xFFFFFFFF, pair >> 32


@helper
def slice_rows(
    out: Any,
    base: Any,
    row_count: int,
    table: Any,
    entries: Any,
    entry_count: int,
    entry_stride: int,
    gain: Any,
    width: int,
    lanes: Any,
) -> None:
    """Slice: write `base` plus the weighted sum of the table rows that each pixel refers to, times `gain`.

    `entries` holds four pointers: the pixel of each row, and the pixels' index, weight and scale. Of each pixel's
    `entry_stride` entries, the first `entry_count` are used.
    """
    pixels, index, weight, scale = entries
    for block in range(0, width, len(lanes)):
        source, block_gain = simd.offset_pointer(table, block), load(gain, block, lanes)
        for row in range(row_count):
            pixel = pixels[row]
            first_entry, offset = pixel * entry_stride, row * width + block
            row_index, row_weight = simd.offset_pointer(index, first_entry), simd.offset_pointer(weight, first_entry)
            total = simd.full(np.float32(-0.0), lanes)  # The identity of addition, which the compiler removes.
            for entry in range(0, entry_count - 1, 2):
                low, high = load_index_pair(row_index, entry)
                total = total + row_weight[entry] * load(source, low * width, lanes)
                total = total + row_weight[entry + 1] * load(source, high * width, lanes)
            if entry_count % 2:
                total = total + row_weight[entry_count - 1] * load(source, row_index[entry_count - 1] * width, lanes)
            store(out, offset, load(base, offset, lanes) + total * (scale[pixel] * block_gain))


@helper
def _add_weighted(table: Any, offset: int, weight: Any, value: Any, lanes: Any) -> None:
    store(table, offset, load(table, offset, lanes) + weight * value)


@helper
def _add_to_three_rows(table: Any, offsets: Any, weight: Any, value: Any, lanes: Any) -> None:
    _add_weighted(table, offsets[0], weight[0], value, lanes)
    _add_weighted(table, offsets[1], weight[1], value, lanes)
    _add_weighted(table, offsets[2], weight[2], value, lanes)


@helper
def _get_three_offsets(index: Any, first: int, width: int) -> tuple[int, int, int]:
    low, high = load_index_pair(index, first)
    return low * width, high * width, index[first + 2] * width


@helper
def splat_rows(
    rows: Any,
    selected_rows: Any,
    row_count: int,
    table: Any,
    entries: Any,
    entries_per_row: int,
    width: int,
    lanes: Any,
) -> None:
    """Splat: add each selected row, weighted, to the table rows that it refers to.

    `entries` is that of `slice_rows`, with the pixel of each selected row and one spare element.
    """
    pixels, index, weight, scale = entries
    next_pixel = pixels[0]
    for i in range(row_count):
        pixel, next_pixel, row = next_pixel, pixels[i + 1], selected_rows[i]
        pixel_index = simd.offset_pointer(index, pixel * entries_per_row)
        pixel_weight = simd.offset_pointer(weight, pixel * entries_per_row)
        for block in range(0, width, len(lanes)):
            target, value = simd.offset_pointer(table, block), scale[pixel] * load(rows, row * width + block, lanes)
            for entry in range(0, entries_per_row - 5, 6):
                low, high = (
                    _get_three_offsets(pixel_index, entry, width),
                    _get_three_offsets(pixel_index, entry + 3, width),
                )
                _add_to_three_rows(target, low, simd.offset_pointer(pixel_weight, entry), value, lanes)
                _add_to_three_rows(target, high, simd.offset_pointer(pixel_weight, entry + 3), value, lanes)
            if entries_per_row % 6 >= 3:
                entry = entries_per_row // 6 * 6
                offsets = _get_three_offsets(pixel_index, entry, width)
                _add_to_three_rows(target, offsets, simd.offset_pointer(pixel_weight, entry), value, lanes)
            for entry in range(entries_per_row // 3 * 3, entries_per_row):
                _add_weighted(target, pixel_index[entry] * width, pixel_weight[entry], value, lanes)


@helper
def interleave_rows(rows: Any, row_count: int, out: Any) -> None:
    """Reorder a list of rows for `splat_rows`."""
    # Adjacent pixels update the same table rows. Interleaving distant ones avoids store-to-load dependencies.
    stride = row_count >> 2
    for first in range(stride):
        for quarter in range(4):
            store(out, 4 * first + quarter, load(rows, first + quarter * stride, (0,)))
    for i in range(4 * stride, row_count):
        store(out, i, load(rows, i, (0,)))


@helper
def copy_rows(
    target: Any, target_rows: Any, source: Any, source_rows: Any, row_count: int, width: int, lanes: Any
) -> None:
    """Copy row `source_rows[i]` of `source` to row `target_rows[i]` of `target`, which has two spare elements."""
    next_row, row_after_next = target_rows[0], target_rows[1]
    for i in range(row_count):
        target_offset, source_offset = next_row * width, source_rows[i] * width
        next_row, row_after_next = row_after_next, target_rows[i + 2]
        for block in range(0, width, len(lanes)):
            store(target, target_offset + block, load(source, source_offset + block, lanes))


@helper
def compute_row_max(rows: Any, out: Any, row_count: int, width: int, lanes: Any) -> None:
    """Write each row's maximum. Here and below, buffers must be padded to a whole number of spans."""
    span_lanes, row_lanes = get_span_lanes(lanes)
    for row in range(0, row_count, len(row_lanes)):
        best = load(rows, row * width, span_lanes)
        for block in range(len(lanes), width, len(lanes)):
            best = simd.maximum(best, load(rows, row * width + block, span_lanes))
        store(out, row, simd.group_max(best, lanes))


@helper
def apply_softmax(rows: Any, out: Any, exp_sums: Any, row_count: int, width: int, lanes: Any) -> None:
    """Write the softmax of `rows` to `out`, and each row's `sum(exp(logit - max_logit))` to `exp_sums`."""
    (span_lanes, row_lanes), (short_lanes, short_row_lanes) = get_span_lanes(lanes), get_short_span_lanes(lanes)
    compute_row_max(rows, exp_sums, row_count, width, lanes)
    for row in range(0, row_count + -row_count % len(row_lanes), len(short_row_lanes)):
        best = simd.repeat(load(exp_sums, row, short_row_lanes), lanes)
        for offset in range(row * width, (row + 1) * width, len(lanes)):
            store(out, offset, simd.exp(load(rows, offset, short_lanes) - best))
    for row in range(0, row_count, len(row_lanes)):
        total = load(out, row * width, span_lanes)
        for block in range(len(lanes), width, len(lanes)):
            total = total + load(out, row * width + block, span_lanes)
        store(exp_sums, row, simd.group_sum(total, lanes))
    for row in range(0, row_count, len(row_lanes)):
        inverse_sum = simd.repeat(np.float32(1) / load(exp_sums, row, row_lanes), lanes)
        for offset in range(row * width, (row + 1) * width, len(lanes)):
            store(out, offset, inverse_sum * load(out, offset, span_lanes))


@helper
def find_argmax(
    rows: Any, out: Any, row_count: int, channel_mask: Any, priorities: Any, width: int, lanes: Any
) -> None:
    """Write the value of `priorities` at each row's argmax, as a float. The highest priority breaks ties.

    `channel_mask` is added to the rows first, to exclude the residual and padding channels.
    """
    span_lanes, row_lanes = get_span_lanes(lanes)
    for row in range(0, row_count, len(row_lanes)):
        offset, best = row * width, simd.full(PADDING_LOGIT, span_lanes)
        for block in range(0, width, len(lanes)):
            best = simd.maximum(
                best, load(rows, offset + block, span_lanes) + simd.tile(load(channel_mask, block, lanes), span_lanes)
            )
        store(out, row, simd.group_max(best, lanes))
    for row in range(0, row_count, len(row_lanes)):
        offset, best, best_priority = row * width, simd.repeat(load(out, row, row_lanes), lanes), simd.zeros(span_lanes)
        for block in range(0, width, len(lanes)):
            is_best = (
                load(rows, offset + block, span_lanes) + simd.tile(load(channel_mask, block, lanes), span_lanes) == best
            )
            best_priority = simd.maximum(
                best_priority, simd.where(is_best, simd.tile(load(priorities, block, lanes), span_lanes), best_priority)
            )
        store(out, row, simd.group_max(best_priority, lanes))


@helper
def compute_deltas(new: Any, old: Any, out: Any, max_deltas: Any, row_count: int, width: int, lanes: Any) -> None:
    """Write `new - old`, and each row's largest absolute change."""
    span_lanes, row_lanes = get_span_lanes(lanes)
    for row in range(0, row_count, len(row_lanes)):
        max_magnitude = simd.zeros(span_lanes)
        for offset in range(row * width, (row + 1) * width, len(lanes)):
            # Rounding tiny changes to zero keeps denormals, which are slow, out of the tables.
            delta = (_ROUNDING_OFFSET + load(new, offset, span_lanes)) - (
                _ROUNDING_OFFSET + load(old, offset, span_lanes)
            )
            store(out, offset, delta)
            magnitude = simd.absolute(delta)
            max_magnitude = magnitude if width == len(lanes) else simd.maximum(max_magnitude, magnitude)
        store(max_deltas, row, simd.group_max(max_magnitude, lanes))


@helper
def copy_values(target: Any, source: Any, length: int, lanes: Any) -> None:
    vector_end = length - length % len(lanes)
    for offset in range(0, vector_end, len(lanes)):
        store(target, offset, load(source, offset, lanes))
    for offset in range(vector_end, length):
        target[offset] = source[offset]


@helper
def clear_values(target: Any, length: int) -> None:
    for offset in range(length):
        target[offset] = 0
