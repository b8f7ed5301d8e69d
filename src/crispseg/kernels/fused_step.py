"""The fused mean-field step: slice the messages, apply the softmax and splat, one L1-sized chunk at a time."""

from typing import Any

import numpy as np

from crispseg.kernels import compaction, row_ops, simd
from crispseg.kernels.active_set import compute_drift_budgets, list_changed_rows
from crispseg.kernels.descriptors import CELL_SIZE, DENSE, GUARD_FLOATS, L2_CACHE_FLOATS, SPARSE, get_budget_index
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import float_pointer, get_pointer, int64, int_pointer, load, store

CHUNK_SIZE = 256
"""The maximum number of pixels that are processed together."""
MAX_CHUNK_COLUMNS = 512
"""The maximum distance between the first and the last pixel of a chunk of listed pixels."""
MAX_TAPS = 28
_CHUNK_FLOATS, _LISTED_CHUNK_FLOATS = 256, 512
"""The size of a chunk's rows. Prefetching a larger chunk fills the CPU's queue of cache misses, and stalls."""
_VECTOR_SIZE = CHUNK_SIZE + compaction.PADDING
"""The size of a scratch array with one value per row."""
_VECTOR_COUNT = 6
_SINGLE_LANE, _CACHE_LINE_LANES, _LONG_LANES = (0,), (0,) * 16, (0,) * 64
_ONES = np.ones(MAX_CHUNK_COLUMNS, np.float32)
_ROW_INDICES = np.arange(_VECTOR_SIZE, dtype=np.int32)


def get_scratch_size(width: int) -> int:
    row_count = 2 * CHUNK_SIZE + MAX_CHUNK_COLUMNS + MAX_TAPS + 4
    return _VECTOR_COUNT * _VECTOR_SIZE + 3 * GUARD_FLOATS + row_count * width


@helper
def _find_chunk(pixel_list: Any, is_listed: bool, position: int, end: int, chunk_size: int, line_length: int) -> Any:
    """Return the chunk that starts at `position`, which is a pixel or, if `is_listed`, an index into `pixel_list`.

    A chunk lies in one line. It is a tuple of its pixel count, first pixel, line and column, and of a pointer to
    pixel numbers with the origin that they are relative to.
    """
    if position >= end:
        return int64(0), int64(0), int64(0), int64(0), pixel_list, int64(0)
    pixel = int64(pixel_list[position]) if is_listed else position
    line = pixel // line_length
    column = pixel - line * line_length
    count = min(chunk_size, line_length - column, end - position)
    if not is_listed:
        return count, pixel, line, column, get_pointer(_ROW_INDICES), pixel
    pixels, end_pixel, low = (
        simd.offset_pointer(pixel_list, position),
        pixel + min(MAX_CHUNK_COLUMNS, line_length - column),
        0,
    )
    while count > 1:  # Binary search for the last pixel before `end_pixel`.
        half = count >> 1
        low, count = low + half * (pixels[low + half] < end_pixel), count - half
    return low + 1, pixel, line, column, pixels, int64(0)


@helper
def _get_entries(operator: Any, chunk: Any) -> Any:
    """Return the `entries` of `row_ops.slice_rows` for a chunk."""
    _, pixel, _, column, pixels, origin = chunk
    first = (origin if operator.kind == SPARSE else origin - pixel + column) * operator.entries_per_row
    return (
        pixels,
        int_pointer(operator.index, first),
        float_pointer(operator.weight, first),
        float_pointer(operator.scale, origin)
        if operator.scale
        else simd.offset_pointer(get_pointer(_ONES), origin - pixel),
    )


@helper
def _interpolate_lines(out: Any, operator: Any, chunk: Any, is_contiguous: bool, width: int) -> Any:
    """Apply the taps of all axes except the last to the columns that a chunk reads, and return them as a table."""
    count, line, (pixels, columns, _, _) = chunk[0], chunk[2], _get_entries(operator, chunk)
    line_entry_count, entries_per_row = operator.line_entry_count, operator.entries_per_row
    index = int_pointer(operator.line_index, line * line_entry_count)
    weight = float_pointer(operator.line_weight, line * line_entry_count)
    length, offset = operator.column_count * width, columns[pixels[0] * entries_per_row] * width
    table, stride = simd.offset_pointer(out, -offset), count if is_contiguous else 1
    for row in range(0, count, stride):
        offset = max(offset, columns[pixels[row] * entries_per_row] * width)
        end = (columns[(pixels[row + stride - 1] + 1) * entries_per_row - 1] + 1) * width
        while offset < end:
            source = float_pointer(operator.table, offset)
            total = weight[0] * load(source, index[0] * length, _LONG_LANES)
            for entry in range(1, line_entry_count):
                total = total + weight[entry] * load(source, index[entry] * length, _LONG_LANES)
            store(table, offset, total)
            offset += len(_LONG_LANES)
    return table


@helper
def _apply_stencil(
    out: Any,
    base: Any,
    pixel_count: int,
    interpolated: Any,
    taps: Any,
    entries_per_row: int,
    gains: Any,
    width: int,
    lanes: Any,
) -> None:
    """Add a stencil's output to whole spans of rows. `gains` holds the gain once for each row of a span."""
    span_lanes, row_lanes = row_ops.get_span_lanes(lanes)
    vector_lanes = row_ops.get_power_of_two_lanes(span_lanes)
    for row in range(0, pixel_count, len(row_lanes)):
        for span_offset in range(0, len(row_lanes) * width, len(vector_lanes)):
            offset, total = row * width + span_offset, simd.zeros(vector_lanes)
            for entry in range(entries_per_row):
                total = total + taps[entry] * load(interpolated, offset + entry * width, vector_lanes)
            store(out, offset, load(base, offset, vector_lanes) + total * load(gains, span_offset, vector_lanes))


@helper
def _slice_unrolled(
    out: Any,
    base: Any,
    pixel_count: int,
    table: Any,
    entries: Any,
    entries_per_row: int,
    gain: Any,
    width: int,
    lanes: Any,
) -> None:
    # A constant entry count lets the compiler unroll: 6 for the RGB bilateral lattice, 5 for the smoothness stencil, 3
    # for the spatial lattice, 2 for linear interpolation, 1 for superpixels and 8 for each ring of neighbors.
    if entries_per_row == 6:
        row_ops.slice_rows(out, base, pixel_count, table, entries, int64(6), entries_per_row, gain, width, lanes)
    elif entries_per_row == 5:
        row_ops.slice_rows(out, base, pixel_count, table, entries, int64(5), entries_per_row, gain, width, lanes)
    elif entries_per_row == 3:
        row_ops.slice_rows(out, base, pixel_count, table, entries, int64(3), entries_per_row, gain, width, lanes)
    elif entries_per_row == 2:
        row_ops.slice_rows(out, base, pixel_count, table, entries, int64(2), entries_per_row, gain, width, lanes)
    elif entries_per_row == 1:
        row_ops.slice_rows(out, base, pixel_count, table, entries, int64(1), entries_per_row, gain, width, lanes)
    elif entries_per_row % 8 == 0:
        for first in range(0, entries_per_row, 8):
            ring = (
                entries[0],
                simd.offset_pointer(entries[1], first),
                simd.offset_pointer(entries[2], first),
                entries[3],
            )
            row_ops.slice_rows(
                out, out if first else base, pixel_count, table, ring, int64(8), entries_per_row, gain, width, lanes
            )
    else:
        row_ops.slice_rows(
            out,
            base,
            pixel_count,
            table,
            entries,
            entries_per_row,
            entries_per_row,
            gain,
            width,
            row_ops.get_power_of_two_lanes(lanes),
        )


@helper
def _splat_unrolled(
    marginals: Any,
    selected_rows: Any,
    pixel_count: int,
    table: Any,
    entries: Any,
    entries_per_row: int,
    width: int,
    lanes: Any,
) -> None:
    if entries_per_row == 6:
        row_ops.splat_rows(marginals, selected_rows, pixel_count, table, entries, int64(6), width, lanes)
    elif entries_per_row == 3:
        row_ops.splat_rows(marginals, selected_rows, pixel_count, table, entries, int64(3), width, lanes)
    else:
        row_ops.splat_rows(marginals, selected_rows, pixel_count, table, entries, entries_per_row, width, lanes)


@helper
def _prefetch_rows(address: int, chunk: Any, width: int) -> None:
    """Prefetch a chunk's rows of the array at `address`, if there is one. It has `width` 4-byte values per pixel."""
    count, pixel, _, _, pixels, origin = chunk
    if address == 0 or count == 0:
        return
    length = (origin + pixels[count - 1] + 1 - pixel) * width
    if length <= count * max(width, len(_CACHE_LINE_LANES)):
        for offset in range(0, length, len(_CACHE_LINE_LANES)):
            simd.prefetch(float_pointer(address, pixel * width), offset)
        return
    for offset in range(0, width, len(_CACHE_LINE_LANES)):
        for row in range(count):
            simd.prefetch(float_pointer(address, origin * width + offset), pixels[row] * width)


@helper
def _prefetch_operator(operator: Any, chunk: Any, line_length: int, width: int) -> None:
    """Prefetch the per-pixel arrays that `operator` reads for a chunk."""
    for array in range(3):
        address, length = operator.scale, int64(1)
        if array and operator.kind == SPARSE:
            address, length = operator.index if array == 1 else operator.weight, operator.entries_per_row
        elif array == 1 and operator.kind == DENSE:
            address, length = operator.table, width
        elif array == 1 and operator.column_count == line_length:  # The last line of a stencil
            line = chunk[2]
            last_line = int_pointer(operator.line_index, (line + 1) * operator.line_entry_count - 1)[0]
            address, length = operator.table + 4 * (last_line - line) * line_length * width, width
        elif array:
            break
        _prefetch_rows(address, chunk, length)


@helper
def _prefetch_table_rows(operator: Any, partition: int, chunk: Any, width: int) -> None:
    first, last = int_pointer(operator.partition_rows, partition)[0], int_pointer(operator.partition_rows, partition)[1]
    if (last - first) * width > 4 * L2_CACHE_FLOATS:
        pixels, index, _, _ = _get_entries(operator, chunk)
        for offset in range(0, width, len(_CACHE_LINE_LANES)):
            table = float_pointer(operator.table, first * width + offset)
            for row in range(chunk[0]):
                for entry in range(
                    pixels[row] * operator.entries_per_row, (pixels[row] + 1) * operator.entries_per_row
                ):
                    simd.prefetch(table, index[entry] * width)


@helper
def _add_message(
    out: Any, base: Any, message: Any, partition: int, chunk: Any, buffers: Any, width: int, lanes: Any
) -> None:
    """Slice `message` at a chunk's pixels, and write its sum with the rows of `base`."""
    (count, pixel, _, column, pixels, origin), (span_lanes, row_lanes) = chunk, row_ops.get_span_lanes(lanes)
    (_, index, weight, scale), (gains, interpolated) = _get_entries(message, chunk), buffers
    entries_per_row, gain = message.entries_per_row, float_pointer(message.gain, 0)
    stencil_start = stencil_end = count
    if message.kind == SPARSE:
        table = float_pointer(message.table, int_pointer(message.partition_rows, partition)[0] * width)
    else:
        is_contiguous = origin + pixels[count - 1] + 1 - pixel == count
        table = _interpolate_lines(interpolated, message, chunk, is_contiguous, width)
        low, high = max(message.stencil_start - column, 0), min(message.stencil_end - column, count)
        if is_contiguous and low < high:
            stencil_start, stencil_end = low, high - (high - low) % len(row_lanes)
            source = simd.offset_pointer(table, index[pixels[low] * entries_per_row] * width)
            taps = simd.offset_pointer(weight, pixels[low] * entries_per_row)
            for offset in range(0, width, len(lanes)):
                store(gains, offset, simd.tile(load(gain, offset, lanes), span_lanes))
            out_rows, base_rows = simd.offset_pointer(out, low * width), simd.offset_pointer(base, low * width)
            _apply_stencil(out_rows, base_rows, stencil_end - low, source, taps, entries_per_row, gains, width, lanes)
    for side in range(1 + (stencil_end < count)):
        low, high = (stencil_end, count) if side else (int64(0), stencil_start)
        entries = simd.offset_pointer(pixels, low), index, weight, scale
        out_rows, base_rows = simd.offset_pointer(out, low * width), simd.offset_pointer(base, low * width)
        _slice_unrolled(out_rows, base_rows, high - low, table, entries, entries_per_row, gain, width, lanes)


@helper
def _get_target_row(target: Any, partition: int, line: int) -> int:
    """Return the first row of `target` that a partition (if it is sparse) or a line (if it is separable) writes."""
    return int_pointer(target.partition_rows, partition)[0] if target.kind == SPARSE else line * target.column_count


@kernel
def run_fused_step(
    partition: int,
    partition_bounds: Any,
    pixel_list: Any,
    listed_count: int,
    step_records: Any,
    operators: Any,
    scratch: Any,
    lanes: Any,
) -> None:
    """Run one step on all pixels of a partition or, if `listed_count` is not negative, on those in `pixel_list`.

    The list is sorted, and requires `previous_marginals`. Unless the step updates those in place, it writes the listed
    pixels' marginals to consecutive rows, from the partition's first row on.
    `operators` holds the messages, then the splat targets.
    """
    step, (span_lanes, _) = step_records[0], row_ops.get_span_lanes(lanes)
    width, line_length = row_ops.get_row_width(lanes, step.width), step.line_length
    chunk_floats = _CHUNK_FLOATS if listed_count < 0 else _LISTED_CHUNK_FLOATS
    chunk_size = max(CELL_SIZE, min(CHUNK_SIZE, chunk_floats // width // CELL_SIZE * CELL_SIZE))
    row_indices, tolerance = get_pointer(_ROW_INDICES), np.float32(step.tolerance)
    exp_sums = get_pointer(scratch)
    max_deltas, row_values = (
        simd.offset_pointer(exp_sums, _VECTOR_SIZE),
        simd.offset_pointer(exp_sums, 2 * _VECTOR_SIZE),
    )
    changed_rows = simd.offset_pointer(get_pointer(scratch.view(np.int32)), 3 * _VECTOR_SIZE)
    splat_order, splat_count = simd.offset_pointer(changed_rows, _VECTOR_SIZE), int64(0)
    splat_pixels = simd.offset_pointer(splat_order, _VECTOR_SIZE)
    rows = simd.offset_pointer(exp_sums, _VECTOR_COUNT * _VECTOR_SIZE)
    deltas = simd.offset_pointer(rows, chunk_size * width + GUARD_FLOATS)
    interpolated = simd.offset_pointer(deltas, chunk_size * width + GUARD_FLOATS)
    first_pixel, end_pixel = partition_bounds[partition], partition_bounds[partition + 1]
    for operator_index in range(len(operators) if step.has_zeroed_targets else step.message_count, len(operators)):
        target = operators[operator_index]
        first = _get_target_row(target, partition, first_pixel // line_length)
        last = _get_target_row(target, partition + 1, end_pixel // line_length)
        row_ops.clear_values(float_pointer(target.table, first * width), (last - first) * width)
    if step.max_deltas:
        row_ops.clear_values(float_pointer(step.max_deltas, first_pixel), end_pixel - first_pixel)
    is_listed, listed_pixels = listed_count >= 0, simd.offset_pointer(get_pointer(pixel_list), -first_pixel)
    position, end = first_pixel, first_pixel + listed_count if is_listed else end_pixel
    next_chunk = _find_chunk(listed_pixels, is_listed, position, end, chunk_size, line_length)
    while position < end:
        count, pixel, line, column, pixels, origin = chunk = next_chunk
        # Hardware prefetching stalls in compute-bound stages, so each stage prefetches for the next chunk.
        next_chunk = _find_chunk(listed_pixels, is_listed, position + count, end, chunk_size, line_length)
        # Local update: slice each message, and add it to the unary.
        logits = rows
        if operators[0].kind != DENSE:
            row_ops.clear_values(rows, count * width)
        elif is_listed:
            row_ops.copy_rows(rows, row_indices, float_pointer(operators[0].table, 0), pixels, count, width, lanes)
        elif step.message_count == 1 and pixel + count + CELL_SIZE > end_pixel:  # Spans must not leave the table.
            row_ops.copy_values(rows, float_pointer(operators[0].table, pixel * width), count * width, span_lanes)
        else:
            logits = float_pointer(operators[0].table, pixel * width)
        for operator_index in range(step.message_count):
            message = operators[operator_index]
            if message.kind != DENSE:
                _add_message(rows, logits, message, partition, chunk, (deltas, interpolated), width, lanes)
                logits = rows
            _prefetch_operator(message, next_chunk, line_length, width)
        if step.argmax_labels:
            channel_mask, priorities = float_pointer(step.channel_mask, 0), float_pointer(step.priorities, 0)
            row_ops.find_argmax(logits, row_values, count, channel_mask, priorities, width, lanes)
            argmax_labels = simd.uint16_pointer(step.argmax_labels, pixel)
            for i in range(count):
                argmax_labels[i] = width - np.int32(row_values[i])
        # Normalization
        marginals = rows if step.apply_softmax else logits
        if step.apply_softmax:
            row_ops.apply_softmax(logits, marginals, exp_sums, count, width, lanes)
        if step.drift_budgets:
            compute_drift_budgets(exp_sums, count, tolerance, row_values)
            budgets = float_pointer(step.drift_budgets, get_budget_index(line, column, line_length) + origin - pixel)
            if is_listed:
                row_ops.copy_rows(budgets, pixels, row_values, row_indices, count, int64(1), _SINGLE_LANE)
            else:
                row_ops.copy_values(budgets, row_values, count, _CACHE_LINE_LANES)
        _prefetch_rows(step.previous_marginals or step.marginals, next_chunk, width)
        out = float_pointer(step.marginals, position * width)
        if step.previous_marginals:
            is_in_place, old = step.previous_marginals == step.marginals, out
            previous = float_pointer(step.previous_marginals, origin * width)
            if is_listed or not is_in_place:
                old = interpolated if is_in_place else out
                row_ops.copy_rows(old, row_indices, previous, pixels, count, width, lanes)
            row_ops.compute_deltas(marginals, old, deltas, max_deltas, count, width, lanes)
            splat_count = list_changed_rows(max_deltas, exp_sums, count, tolerance, row_values, changed_rows)
            row_ops.interleave_rows(changed_rows, splat_count, splat_order)
            for i in range(splat_count):
                splat_pixels[i] = pixels[splat_order[i]]
            if step.max_deltas:
                pixel_deltas = float_pointer(step.max_deltas, origin)
                row_ops.copy_rows(
                    pixel_deltas, splat_pixels, max_deltas, splat_order, splat_count, int64(1), _SINGLE_LANE
                )
            out, out_rows = (previous, splat_pixels) if is_in_place else (out, splat_order)
            row_ops.copy_rows(out, out_rows, marginals, splat_order, splat_count, width, lanes)
        else:
            if step.marginals:
                row_ops.copy_values(out, marginals, count * width, span_lanes)
            if splat_count != count:
                splat_count = count
                row_ops.interleave_rows(row_indices, count, splat_order)
        # Splat the marginals, or only their changes.
        values = deltas if step.previous_marginals else marginals
        for operator_index in range(step.message_count, len(operators)):
            target = operators[operator_index]
            table = float_pointer(target.table, _get_target_row(target, partition, line) * width)
            _, index, weight, scale = _get_entries(target, chunk)
            entries = splat_pixels if step.previous_marginals else splat_order, index, weight, scale
            _splat_unrolled(values, splat_order, splat_count, table, entries, target.entries_per_row, width, lanes)
            if step.message_count == 1 and target.kind == SPARSE:
                _prefetch_operator(target, next_chunk, line_length, width)
        for operator_index in range(len(operators)):
            if operators[operator_index].kind == SPARSE:
                _prefetch_table_rows(operators[operator_index], partition, next_chunk, width)
        position += count
