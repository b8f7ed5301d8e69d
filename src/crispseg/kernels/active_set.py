"""The active set: the pixels whose marginals a mean-field iteration must recompute.

Let u be the odds against a pixel's best label. While no difference of two of its logits drifts by more than
log(1 + tolerance / u), its marginals stay within the tolerance. A smaller bound is the pixel's drift budget. Each
iteration subtracts an upper bound of the drift that the message tables caused, and a pixel with a negative budget
becomes active.
"""

from typing import Any

import numpy as np

from crispseg.kernels import row_ops, simd
from crispseg.kernels.compaction import list_negative_values
from crispseg.kernels.descriptors import CELL_SIZE, SPARSE, get_budget_index
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import float_pointer, get_pointer, int_pointer, load, store

_CELL_LANES, _SINGLE_LANE, _LONG_LANES = (0,) * CELL_SIZE, (0,), (0,) * 64
_PREFETCH_DISTANCE = 2048
_ROUNDING_ERROR = np.float32(2e-7)
CHANGE_THRESHOLD_FRACTION = 1 / 32
"""The fraction of the tolerance below which a confident pixel's change is not splatted.

It is small because these errors all have the same sign.
"""
BUDGET_FRACTION = 1 / 2
"""The fraction of the tolerance that a drift budget allows.

The rest covers changes below the threshold, and limits the error that accumulates over iterations.
"""
_BUDGET_OFFSET = np.float32(0.95)
"""Replaces the 1 in log(1 + tolerance / u), so that a pixel whose argmax could change has no budget."""
_LOOSE_BOUND_FRACTION = np.float32(1 / 4)
"""The fraction of a pixel's budget that a partition-wide or tile-wide bound may use.

These are cheaper than per-pixel bounds.
"""
_MAX_LOOSELY_BOUNDED_PIXELS = 2
"""The pixels of a cell that may exceed that fraction. Recomputing them costs no more than per-pixel bounds."""
_MAX_DRIFT = np.float32(1e9)
"""Exceeds any pixel's budget, and leaves the infinite budgets of the padding infinite."""
TILE_LINES, TILE_COLUMNS = 8, 2 * CELL_SIZE


@helper
def compute_drift_budgets(exp_sums: Any, pixel_count: int, tolerance: Any, out: Any) -> None:
    """Write each pixel's drift budget, given its softmax denominator in `exp_sums`."""
    odds_increase = np.float32(tolerance * BUDGET_FRACTION)
    for offset in range(0, pixel_count, CELL_SIZE):
        odds = _ROUNDING_ERROR + (np.float32(-1) + load(exp_sums, offset, _CELL_LANES))
        store(out, offset, simd.log(_BUDGET_OFFSET + odds_increase / odds))


@helper
def list_changed_rows(max_deltas: Any, exp_sums: Any, row_count: int, tolerance: Any, work: Any, out: Any) -> int:
    """List the rows whose change, or whose odds against their best label, exceed the change threshold."""
    threshold = np.float32(tolerance * CHANGE_THRESHOLD_FRACTION)
    for offset in range(0, row_count, CELL_SIZE):
        odds = np.float32(-1) + load(exp_sums, offset, _CELL_LANES)
        store(work, offset, threshold - simd.maximum(load(max_deltas, offset, _CELL_LANES), odds))
    return list_negative_values(work, row_count, simd.int64(0), out)


@kernel
def merge_rows(
    new_table: Any, table: Any, max_deltas: Any, first_row: int, end_row: int, accumulate: bool, lanes: Any
) -> None:
    """Add or assign a range of rows of `new_table` to `table`, and zero them. Write each row's largest change."""
    width, (span_lanes, row_lanes) = row_ops.get_row_width(lanes, table.shape[1]), row_ops.get_span_lanes(lanes)
    source, target = get_pointer(new_table), get_pointer(table)
    for row in range(first_row, end_row, len(row_lanes)):
        max_magnitude = simd.zeros(span_lanes)
        for offset in range(row * width, (row + 1) * width, len(lanes)):
            for cache_line in range(offset, offset + len(span_lanes), len(_CELL_LANES)):
                simd.prefetch_to_l2(target, cache_line + _PREFETCH_DISTANCE)
            new, old = load(source, offset, span_lanes), load(target, offset, span_lanes)
            store(target, offset, old + new if accumulate else new)
            store(source, offset, simd.zeros(span_lanes))
            max_magnitude = simd.maximum(max_magnitude, simd.absolute(new if accumulate else new - old))
        store(get_pointer(max_deltas), row, simd.group_max(max_magnitude, lanes))


@kernel
def scatter_rows(source: Any, first_row: int, pixels: Any, target: Any, lanes: Any) -> None:
    """Copy consecutive rows of `source`, from `first_row` on, to the rows `pixels` of `target`."""
    width, pixel_count = row_ops.get_row_width(lanes, target.shape[1]), len(pixels)
    for i in range(pixel_count):
        offset, upcoming = get_pointer(pixels)[i] * width, get_pointer(pixels)[min(i + 32, pixel_count - 1)] * width
        for block in range(0, width, len(lanes)):
            simd.prefetch(get_pointer(target), upcoming + block)
            store(
                get_pointer(target), offset + block, load(get_pointer(source), (first_row + i) * width + block, lanes)
            )


@helper
def _scale_deltas(drift: Any, max_deltas: Any, bounds: Any, count: int) -> None:
    for row in range(count):
        drift[row] = max_deltas[row] * bounds[row]


@helper
def _compute_max(values: Any, count: int) -> Any:
    running_max, vector_end = simd.zeros(_LONG_LANES), count - count % len(_LONG_LANES)
    for offset in range(0, vector_end, len(_LONG_LANES)):
        running_max = simd.maximum(running_max, load(values, offset, _LONG_LANES))
    maximum = simd.extract_first(simd.group_max(running_max, _LONG_LANES))
    for offset in range(vector_end, count):
        maximum = max(maximum, values[offset])
    return maximum


@helper
def _compute_sparse_drift(drift: Any, index: Any, count: int) -> Any:
    """Return the largest drift among the table rows that `count` entries refer to."""
    a = b = c = d = np.float32(0)
    for first in range(0, count - 15, 16):
        simd.prefetch(index, first + _PREFETCH_DISTANCE // 8)
        a, b = _gather_max(a, drift, index, first), _gather_max(b, drift, index, first + 4)
        c, d = _gather_max(c, drift, index, first + 8), _gather_max(d, drift, index, first + 12)
    for offset in range(count & ~15, count):
        a = simd.scalar_maximum(a, simd.extract_first(load(drift, index[offset], _SINGLE_LANE)))
    return simd.scalar_maximum(simd.scalar_maximum(a, b), simd.scalar_maximum(c, d))


@helper
def _gather_max(maximum: Any, drift: Any, index: Any, first: int) -> Any:
    (a, b), (c, d) = row_ops.load_index_pair(index, first), row_ops.load_index_pair(index, first + 2)
    maximum = simd.scalar_maximum(simd.scalar_maximum(maximum, drift[a]), drift[b])
    return simd.scalar_maximum(simd.scalar_maximum(maximum, drift[c]), drift[d])


@helper
def _subtract_pixel_drifts(
    budgets: Any, pixel_count: int, drift: Any, scale: Any, index: Any, entry_count: int
) -> None:
    """Subtract from each pixel's budget `scale` times the largest drift among the table rows that it refers to."""
    for pixel in range(pixel_count):
        entries = simd.offset_pointer(index, pixel * entry_count)
        simd.prefetch(entries, _PREFETCH_DISTANCE // 8)
        maximum = drift[entries[entry_count - 1]] if entry_count % 2 else np.float32(0)
        for entry in range(0, entry_count - 1, 2):
            low, high = row_ops.load_index_pair(entries, entry)
            maximum = simd.scalar_maximum(maximum, simd.scalar_maximum(drift[low], drift[high]))
        budgets[pixel] += simd.scalar_maximum(-scale * maximum, -_MAX_DRIFT)


@helper
def _subtract_unrolled(budgets: Any, pixel_count: int, drift: Any, scale: Any, index: Any, entry_count: int) -> None:
    if entry_count == 6:
        _subtract_pixel_drifts(budgets, pixel_count, drift, scale, index, simd.int64(6))
    elif entry_count == 3:
        _subtract_pixel_drifts(budgets, pixel_count, drift, scale, index, simd.int64(3))
    else:
        _subtract_pixel_drifts(budgets, pixel_count, drift, scale, index, entry_count)


@helper
def _compute_stencil_drifts(column_drifts: Any, taps: Any, tap_count: int, scale: Any) -> Any:
    """Return `scale` times the weighted mean of the columns' drifts, for each pixel of a cell."""
    total, tap_sum = simd.zeros(_CELL_LANES), np.float32(1e-30)
    for tap in range(tap_count):
        total, tap_sum = total + abs(taps[tap]) * load(column_drifts, tap, _CELL_LANES), tap_sum + abs(taps[tap])
    return scale / tap_sum * total


@helper
def _interpolate_drift(operator: Any, line: int, out: Any) -> None:
    """Bound the drift of each column of a separable operator's table after interpolation across lines."""
    index = int_pointer(operator.line_index, line * operator.line_entry_count)
    weight = float_pointer(operator.line_weight, line * operator.line_entry_count)
    for first in range(0, operator.column_count, len(_LONG_LANES)):
        source, total = float_pointer(operator.table, first), simd.zeros(_LONG_LANES)
        for entry in range(operator.line_entry_count):
            total = total + abs(weight[entry]) * load(source, index[entry] * operator.column_count, _LONG_LANES)
        store(out, first, total)
    store(out, operator.column_count, simd.zeros(_CELL_LANES))


@helper
def _compute_separable_drift(column_drifts: Any, columns: Any, count: int) -> Any:
    """Return the largest drift among the columns that `count` entries refer to. It may include a few extra ones."""
    first, end = columns[0], columns[count - 1] + 1
    running_max = load(column_drifts, max(first, end - CELL_SIZE), _CELL_LANES)
    for column in range(first, end - CELL_SIZE, CELL_SIZE):
        running_max = simd.maximum(running_max, load(column_drifts, column, _CELL_LANES))
    return simd.extract_first(simd.group_max(running_max, _CELL_LANES))


@helper
def _count_small_budgets(budgets: Any, limit: Any) -> int:
    return simd.count_set_bits(simd.to_bit_mask(np.float32(0) <= budgets) & simd.to_bit_mask(limit > budgets))


@helper
def _get_partition_extent(partition: int, partition_bounds: Any, line_length: int) -> tuple[int, int, int, int]:
    """Return a partition's first line, end line, first column and end column.

    Only a partition of points, which form one line, starts inside a line.
    """
    line, last = partition_bounds[partition] // line_length, (partition_bounds[partition + 1] - 1) // line_length
    return (
        line,
        last + 1,
        partition_bounds[partition] - line * line_length,
        partition_bounds[partition + 1] - last * line_length,
    )


@helper
def _mark_rows(marks: Any, index: Any, count: int, mark: int) -> None:
    for first in range(0, count - 3, 4):
        a, b, c, d = index[first], index[first + 1], index[first + 2], index[first + 3]
        marks[a] = marks[b] = marks[c] = marks[d] = mark
    for entry in range(count & ~3, count):
        marks[index[entry]] = mark


@kernel
def list_tile_rows(partition: int, partition_bounds: Any, line_length: int, index: Any, marks: Any, out: Any) -> int:
    """List the table rows that each tile of a partition refers to, each list after its length.

    `marks` holds an int32 zero for each row of the partition. Returns the total length written to `out`.
    """
    first_line, end_line, first_column, end_column = _get_partition_extent(partition, partition_bounds, line_length)
    entries_per_row, length = index.shape[1], 0
    for tile_line in range(first_line, end_line, TILE_LINES):
        for column in range(first_column, end_column, TILE_COLUMNS):
            entry_count, low, high = (
                min(TILE_COLUMNS, end_column - column) * entries_per_row,
                np.int32(len(marks)),
                np.int32(0),
            )
            for line in range(tile_line, min(tile_line + TILE_LINES, end_line)):
                entries = simd.offset_pointer(get_pointer(index), (line * line_length + column) * entries_per_row)
                for offset in range(0, entry_count, 16):
                    simd.prefetch(entries, entry_count + offset)
                for entry in range(entry_count):
                    low, high = min(low, entries[entry]), max(high, entries[entry])
                _mark_rows(get_pointer(marks), entries, entry_count, simd.int64(-1))
            rows = simd.offset_pointer(get_pointer(out), length + 1)
            rows[-1] = row_count = list_negative_values(
                simd.offset_pointer(get_pointer(marks), low), high + 1 - low, low, rows
            )
            _mark_rows(get_pointer(marks), rows, row_count, simd.int64(0))
            length += row_count + 1
    return length


@kernel
def update_active_set(
    partition: int,
    partition_bounds: Any,
    line_length: int,
    operators: Any,
    drift_scales: Any,
    drift_budgets: Any,
    scratch: Any,
    out: Any,
) -> int:
    """Subtract the drift from a partition's budgets, list its active pixels in `out`, and return their count.

    Each operator's `table` holds the largest change of each row. Multiplied by the row's bound (in `gain`, if set) and
    by the operator's entry of `drift_scales`, it bounds the drift of a difference of two logits. `scratch` holds a line
    of pixels and `GUARD_FLOATS`.
    """
    budgets, loose_bounds = get_pointer(drift_budgets), get_pointer(scratch)
    first_line, end_line, first_column, end_column = _get_partition_extent(partition, partition_bounds, line_length)
    for operator_index in range(len(operators)):
        operator, drift_scale = operators[operator_index], drift_scales[operator_index]
        drift, partition_bound = float_pointer(operator.table, 0), np.float32(np.inf)
        if operator.kind == SPARSE and int_pointer(operator.partition_rows, partition)[1]:
            first_row = int_pointer(operator.partition_rows, partition)[0]
            end_row = int_pointer(operator.partition_rows, partition)[1]
            drift = float_pointer(operator.table, first_row)
            if operator.gain:
                _scale_deltas(drift, drift, float_pointer(operator.gain, first_row), end_row - first_row)
            partition_bound = drift_scale * _compute_max(drift, end_row - first_row)
        has_tiles = operator.tile_rows != 0 and partition_bound > _LOOSE_BOUND_FRACTION
        tile_rows = int_pointer(simd.int64_pointer(operator.tile_rows, partition)[0] if has_tiles else 0, 0)
        entries_per_row, is_sparse = operator.entries_per_row, operator.kind == SPARSE
        for line in range(first_line, end_line):
            if not is_sparse:
                _interpolate_drift(operator, line, loose_bounds)
            elif has_tiles and (line - first_line) % TILE_LINES == 0:
                for tile in range(-((first_column - end_column) // TILE_COLUMNS)):
                    loose_bounds[tile] = drift_scale * _compute_sparse_drift(
                        drift, simd.offset_pointer(tile_rows, 1), tile_rows[0]
                    )
                    tile_rows = simd.offset_pointer(tile_rows, tile_rows[0] + 1)
            line_budgets = simd.offset_pointer(budgets, get_budget_index(line, simd.int64(0), line_length))
            line_entries = int_pointer(operator.index, line * line_length * entries_per_row * is_sparse)
            for column in range(first_column, end_column, CELL_SIZE):
                cell_budgets = load(line_budgets, column, _CELL_LANES)
                entries = simd.offset_pointer(line_entries, column * entries_per_row)
                pixel_count = min(CELL_SIZE, end_column - column)
                bound = loose_bounds[(column - first_column) // TILE_COLUMNS] if has_tiles else partition_bound
                if not is_sparse and operator.stencil_start <= column <= operator.stencil_end - CELL_SIZE:
                    taps = float_pointer(operator.weight, column * entries_per_row)
                    column_drifts = simd.offset_pointer(loose_bounds, entries[0])
                    bounds = _compute_stencil_drifts(column_drifts, taps, entries_per_row, drift_scale)
                    store(line_budgets, column, cell_budgets - bounds)
                    continue
                if not is_sparse:
                    bound = drift_scale * _compute_separable_drift(loose_bounds, entries, pixel_count * entries_per_row)
                elif _count_small_budgets(cell_budgets, bound / _LOOSE_BOUND_FRACTION) > _MAX_LOOSELY_BOUNDED_PIXELS:
                    cell = simd.offset_pointer(line_budgets, column)
                    _subtract_unrolled(cell, pixel_count, drift, drift_scale, entries, entries_per_row)
                    continue
                store(line_budgets, column, -min(bound, _MAX_DRIFT) + cell_budgets)
    count = 0
    for line in range(first_line, end_line):
        count += list_negative_values(
            simd.offset_pointer(budgets, get_budget_index(line, first_column, line_length)),
            end_column - first_column,
            line * line_length + first_column,
            simd.offset_pointer(get_pointer(out), count),
        )
    return count
