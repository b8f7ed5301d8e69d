"""Submanifold sparse convolution (Graham and van der Maaten, 2017) by indirection (Dukhan, 2019).

Active pixels come in square blocks of side `1 << shift`. A feature table has one row for each active pixel, block after
block, and a last row of zeros that stands for every inactive pixel. A block index map has a border of one block.
"""

from typing import Any

import numpy as np

from crispseg.kernels import simd
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import get_pointer, load, offset_pointer, store

_LANE_COUNT = 16
_LANES = (0,) * _LANE_COUNT
_ROW_TILE = 6
"""6 rows of 16 outputs fill 12 of AVX2's 16 registers."""
_ROW_CHUNK = 16 * _ROW_TILE


@kernel
def index_blocks(is_active: Any) -> Any:
    """List the (plane, row, column) of the active blocks, and map each block to its index, or to -1."""
    plane_count, row_count, column_count = is_active.shape
    index_map = np.empty((plane_count, row_count + 2, column_count + 2), np.int32)
    blocks, count = np.empty((is_active.size, 3), np.int32), 0
    for plane in range(plane_count):
        for row in range(row_count + 2):
            for column in range(column_count + 2):
                index_map[plane, row, column] = -1
                if 0 < row <= row_count and 0 < column <= column_count and is_active[plane, row - 1, column - 1]:
                    blocks[count, 0], blocks[count, 1], blocks[count, 2] = plane, row - 1, column - 1
                    index_map[plane, row, column] = count
                    count += 1
    return blocks[:count], index_map


@kernel
def find_neighbors(
    blocks: Any, neighbors: Any, target_shift: int, index_map: Any, source_shift: int, zero_row: int, level_step: int
) -> None:
    """Write the source rows that each pixel of `blocks` reads.

    The target is `level_step` pyramid levels coarser than the source. For 0 and 1 a pixel reads 3x3 rows, and for -1
    it reads its parent.
    """
    side, mask, radius = 1 << target_shift, (1 << source_shift) - 1, 1 if level_step >= 0 else 0
    output, position, width = get_pointer(neighbors), 0, index_map.shape[2]
    for block in range(len(blocks)):
        indices = offset_pointer(get_pointer(index_map), (blocks[block, 0] * index_map.shape[1] + 1) * width + 1)
        for y in range(blocks[block, 1] * side, (blocks[block, 1] + 1) * side):
            center_y = y << (level_step + 1) >> 1
            for x in range(blocks[block, 2] * side, (blocks[block, 2] + 1) * side):
                center_x = x << (level_step + 1) >> 1
                for source_y in range(center_y - radius, center_y + radius + 1):
                    for source_x in range(center_x - radius, center_x + radius + 1):
                        index = indices[(source_y >> source_shift) * width + (source_x >> source_shift)]
                        row = (((index << source_shift) + (source_y & mask)) << source_shift) + (source_x & mask)
                        output[position] = zero_row if index < 0 else row
                        position += 1


@helper
def _store_output(output: Any, skip: Any, offset: int, total: Any, has_skip: bool) -> None:
    store(output, offset, total + load(skip, offset, _LANES) if has_skip else simd.maximum(total, simd.zeros(_LANES)))


@kernel
def convolve_rows(neighbors: Any, output: Any, skip: Any, source: Any, layer: Any, has_skip: bool) -> None:
    """Write `concatenate(source[neighbors]) @ layer[:-1] + layer[-1]`, plus `skip` if `has_skip`, or else rectified.

    `output` must not overlap `skip`, and its width is a multiple of 16.
    """
    row_count, tap_count = neighbors.shape
    input_count, output_count = source.shape[1], output.shape[1]
    rows, values = get_pointer(neighbors), get_pointer(source)
    for chunk in range(0, row_count, _ROW_CHUNK):
        for lane in range(0, output_count, _LANE_COUNT):
            for r0 in range(chunk, min(chunk + _ROW_CHUNK, row_count), _ROW_TILE):
                # The last tile repeats the last row.
                last = row_count - 1
                r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
                r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
                weights = offset_pointer(get_pointer(layer), lane)
                s0 = s1 = s2 = s3 = s4 = s5 = load(weights, tap_count * input_count * output_count, _LANES)
                for tap in range(tap_count):
                    p0 = offset_pointer(values, rows[r0 * tap_count + tap] * input_count)
                    p1 = offset_pointer(values, rows[r1 * tap_count + tap] * input_count)
                    p2 = offset_pointer(values, rows[r2 * tap_count + tap] * input_count)
                    p3 = offset_pointer(values, rows[r3 * tap_count + tap] * input_count)
                    p4 = offset_pointer(values, rows[r4 * tap_count + tap] * input_count)
                    p5 = offset_pointer(values, rows[r5 * tap_count + tap] * input_count)
                    for channel in range(input_count):
                        weight = load(weights, 0, _LANES)
                        s0, s1, s2 = s0 + p0[channel] * weight, s1 + p1[channel] * weight, s2 + p2[channel] * weight
                        s3, s4, s5 = s3 + p3[channel] * weight, s4 + p4[channel] * weight, s5 + p5[channel] * weight
                        weights = offset_pointer(weights, output_count)
                _store_output(get_pointer(output), get_pointer(skip), r0 * output_count + lane, s0, has_skip)
                _store_output(get_pointer(output), get_pointer(skip), r1 * output_count + lane, s1, has_skip)
                _store_output(get_pointer(output), get_pointer(skip), r2 * output_count + lane, s2, has_skip)
                _store_output(get_pointer(output), get_pointer(skip), r3 * output_count + lane, s3, has_skip)
                _store_output(get_pointer(output), get_pointer(skip), r4 * output_count + lane, s4, has_skip)
                _store_output(get_pointer(output), get_pointer(skip), r5 * output_count + lane, s5, has_skip)


@kernel
def add_projection(blocks: Any, source: Any, planes: Any, layer: Any) -> None:
    """Add `source @ layer[:-1] + layer[-1]`, which has one column, to the pixels of the 4x4 `blocks` of `planes`."""
    input_count = source.shape[1]
    for block in range(len(blocks)):
        for pixel in range(16):
            row, total = offset_pointer(get_pointer(source), (16 * block + pixel) * input_count), simd.zeros(_LANES)
            for lane in range(0, input_count, _LANE_COUNT):
                total = total + load(row, lane, _LANES) * load(get_pointer(layer), lane, _LANES)
            y, x = 4 * blocks[block, 1] + (pixel >> 2), 4 * blocks[block, 2] + (pixel & 3)
            offset = (blocks[block, 0] * planes.shape[1] + y) * planes.shape[2] + x
            get_pointer(planes)[offset] += (
                simd.extract_first(simd.group_sum(total, _LANES)) + get_pointer(layer)[input_count]
            )
