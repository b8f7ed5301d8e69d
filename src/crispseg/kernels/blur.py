"""The blur stage of permutohedral filtering (Adams et al. 2010), and the kernel's normalization."""

from typing import Any

import numpy as np

from crispseg.kernels import row_ops, simd
from crispseg.kernels.descriptors import L2_CACHE_FLOATS
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.lattice import PREFETCH_DISTANCE
from crispseg.kernels.simd import get_pointer, int64, load, store

_SINGLE_LANE = (0,)
_CACHE_LINE_FLOATS = 16
_MIN_PREFETCH_WIDTH = 8
_NEIGHBOR_WEIGHTS = np.array([0, 0.5], np.float32)
CHUNK_SIZE = 256
_ONES, _ROW_INDICES = np.ones(CHUNK_SIZE, np.float32), np.arange(CHUNK_SIZE, dtype=np.int32)


@helper
def _blur_entry(table: Any, entry: int, next_entry: int, state: Any, carry_row: Any, width: int, lanes: Any) -> Any:
    """Blur one vertex. `state` holds its predecessor's contribution and its own row, if a row fits in registers."""
    row, next_row = (
        simd.offset_pointer(table, (entry >> 1) * width),
        simd.offset_pointer(table, (next_entry >> 1) * width),
    )
    neighbor_weight, (carry, current) = get_pointer(_NEIGHBOR_WEIGHTS)[entry & 1], state
    if width == len(row_ops.get_power_of_two_lanes(lanes)):
        following = load(next_row, 0, lanes)
        store(row, 0, current + carry + neighbor_weight * following)
        return neighbor_weight * current, following
    for block in range(0, width, len(lanes)):
        current_block, next_block = load(row, block, lanes), load(next_row, block, lanes)
        store(row, block, current_block + load(carry_row, block, lanes) + neighbor_weight * next_block)
        store(carry_row, block, neighbor_weight * current_block)
    return state


@helper
def _blur_runs(
    table: Any, runs: Any, first: int, last: int, use_prefetch: bool, carry_row: Any, width: int, lanes: Any
) -> None:
    """Convolve each run of adjacent vertices with [1/2, 1, 1/2], in place. See `list_axis_runs` for the encoding."""
    entry = int64(runs[first])
    state = simd.zeros(lanes), load(table, (entry >> 1) * width, lanes)
    for i in range(first, last - 3, 4):
        (a, b), (c, d) = row_ops.load_index_pair(runs, i + 1), row_ops.load_index_pair(runs, i + 3)
        for pair in range(0, 4 if use_prefetch else 0, 2):
            low, high = row_ops.load_index_pair(runs, i + pair + PREFETCH_DISTANCE // 2)
            for cache_line in range(0, width, _CACHE_LINE_FLOATS):
                simd.prefetch_to_l2(table, (low >> 1) * width + cache_line)
                simd.prefetch_to_l2(table, (high >> 1) * width + cache_line)
        state = _blur_entry(table, entry, a, state, carry_row, width, lanes)
        state = _blur_entry(table, a, b, state, carry_row, width, lanes)
        state = _blur_entry(table, b, c, state, carry_row, width, lanes)
        state, entry = _blur_entry(table, c, d, state, carry_row, width, lanes), d
    for i in range(last - (last - first) % 4, last):
        state = _blur_entry(table, int64(runs[i]), int64(runs[i + 1]), state, carry_row, width, lanes)


@helper
def _find_run_start(runs: Any, first: int, last: int, part: int, part_count: int) -> int:
    offset = first + (last - first) * part // part_count
    while offset > first and runs[offset - 1] & 1:
        offset -= 1
    return offset


@kernel
def blur_lattice(
    table: Any,
    duplicates: Any,
    runs: Any,
    axis_bounds: Any,
    begin: int,
    end: int,
    part: int,
    part_count: int,
    carry_row: Any,
    lanes: Any,
) -> None:
    """Run part `part` of `part_count` of the blur stages in [`begin`, `end`), in place.

    Stage 0 adds each partition's duplicate of a vertex to the vertex's owner row (`duplicates` lists the pairs). Stage
    1 + j blurs along lattice axis j, whose runs are `axis_bounds[j, 0]` to `axis_bounds[j, 1]`. The last stage copies
    the owner rows back. `carry_row` must be zeroed.
    """
    width, values, pairs = row_ops.get_row_width(lanes, table.shape[1]), get_pointer(table), get_pointer(duplicates)
    use_prefetch = width >= _MIN_PREFETCH_WIDTH or table.size > 4 * L2_CACHE_FLOATS
    for stage in range(begin, end):
        if 0 < stage <= len(axis_bounds):
            first = _find_run_start(
                get_pointer(runs), axis_bounds[stage - 1, 0], axis_bounds[stage - 1, 1], part, part_count
            )
            last = _find_run_start(
                get_pointer(runs), axis_bounds[stage - 1, 0], axis_bounds[stage - 1, 1], part + 1, part_count
            )
            if first < last:
                _blur_runs(values, get_pointer(runs), first, last, use_prefetch, get_pointer(carry_row), width, lanes)
        else:
            _merge_duplicate_rows(values, pairs, len(duplicates), len(table), stage > 0, part, part_count, width, lanes)


@helper
def _merge_duplicate_rows(
    table: Any,
    pairs: Any,
    pair_count: int,
    row_count: int,
    copy_back: bool,
    part: int,
    part_count: int,
    width: int,
    lanes: Any,
) -> None:
    """Add duplicate rows to their owners, or copy the owners back. Each part handles a disjoint range of owners."""
    low, high = row_count * part // part_count, row_count * (part + 1) // part_count
    for pair in range(pair_count):
        upcoming = 2 * min(pair + PREFETCH_DISTANCE // 2, pair_count - 1)
        for cache_line in range(0, width if low <= pairs[upcoming + 1] < high else 0, _CACHE_LINE_FLOATS):
            simd.prefetch_to_l2(table, pairs[upcoming] * width + cache_line)
            simd.prefetch_to_l2(table, pairs[upcoming + 1] * width + cache_line)
        if low <= pairs[2 * pair + 1] < high:
            duplicate = simd.offset_pointer(table, pairs[2 * pair] * width)
            owner = simd.offset_pointer(table, pairs[2 * pair + 1] * width)
            for block in range(0, width, len(lanes)):
                if copy_back:
                    store(duplicate, block, load(owner, block, lanes))
                else:
                    store(owner, block, load(owner, block, lanes) + load(duplicate, block, lanes))


@helper
def _splat_or_slice_ones(
    is_splat: bool, table: Any, entries: Any, entries_per_row: int, count: int, ones: Any, order: Any, out: Any
) -> None:
    if is_splat:
        row_ops.splat_rows(ones, order, count, table, entries, entries_per_row, int64(1), _SINGLE_LANE)
    else:
        row_ops.slice_rows(
            out, out, count, table, entries, entries_per_row, entries_per_row, ones, int64(1), _SINGLE_LANE
        )


@kernel
def compute_normalization(
    is_splat: bool, table: Any, index: Any, weight: Any, valid: Any, order: Any, symmetric: bool, out: Any
) -> None:
    """Run one half of filtering a vector of ones, for one partition.

    With `is_splat`, splat ones into `table`. Otherwise slice the blurred `table` and write the normalization factor of
    each pixel to `out` and of each vertex to `table`: 1 / mass, or 1 / sqrt(mass) if `symmetric`. `valid` holds a
    weight for each pixel, or is empty.
    """
    entries_per_row = index.shape[1]
    if is_splat:
        row_ops.clear_values(get_pointer(table), len(table))
    for first in range(0, len(index), CHUNK_SIZE):
        count, mass = min(CHUNK_SIZE, len(index) - first), simd.offset_pointer(get_pointer(out), first)
        scale = simd.offset_pointer(get_pointer(valid), first) if len(valid) else get_pointer(_ONES)
        entries = (
            get_pointer(order) if is_splat else get_pointer(_ROW_INDICES),
            simd.offset_pointer(get_pointer(index), first * entries_per_row),
            simd.offset_pointer(get_pointer(weight), first * entries_per_row),
            scale,
        )
        if is_splat and (first == 0 or count < CHUNK_SIZE):
            row_ops.interleave_rows(get_pointer(_ROW_INDICES), count, get_pointer(order))
        for i in range(0 if is_splat else count):
            mass[i] = 1e-20
        if entries_per_row == 6:
            _splat_or_slice_ones(
                is_splat, get_pointer(table), entries, int64(6), count, get_pointer(_ONES), get_pointer(order), mass
            )
        else:
            _splat_or_slice_ones(
                is_splat,
                get_pointer(table),
                entries,
                entries_per_row,
                count,
                get_pointer(_ONES),
                get_pointer(order),
                mass,
            )
        for i in range(0 if is_splat else count):
            mass[i] = _invert_mass(mass[i], symmetric)
    for row in range(0 if is_splat else len(table)):
        get_pointer(table)[row] = _invert_mass(get_pointer(table)[row] + np.float32(1e-20), symmetric)


@helper
def _invert_mass(mass: Any, symmetric: bool) -> Any:
    return np.float32(1) / (np.sqrt(mass) if symmetric else mass)
