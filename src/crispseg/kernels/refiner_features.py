"""The refiner's per-pixel work outside of its convolutions. `refiner/tensor_ops.py` has the reference for each kernel.

A vector holds the 16 pixels of a 4x4 block. Planes are C-contiguous, and their sizes are multiples of 16. The image
arrays have one plane for each plane of the margins, or one for all. A prototype is a record of its mass, its mean
squared norm, its variance and its mean color. A grid of them has a border of one cell, whose mass is 0.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from crispseg.kernels import simd
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import full, get_pointer, load, maximum, offset_pointer, store, zeros

MARGIN = 6.0
"""The typical logit margin that the network expects. Hard labels get plus or minus this value."""
MAX_MARGIN = 2 * MARGIN
MIN_WEIGHT = 1e-5
"""Every pixel with data adds this weight to both prototypes, so both are defined in every cell."""
MIN_VARIANCE = 3e-5
"""About the variance of 8-bit quantization and compression noise."""
RECORD_HEADER = 3

_LANES = (0,) * 16
f32: Any = np.float32


@simd.intrinsic
def _load_block(_: Any, pointer: Any, offset: Any, width: Any) -> Any:
    """Load the 4x4 block at `offset` of a plane whose rows are `width` long."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, row_type, parts = builder.gep(args[0], [args[1]]), ir.VectorType(ir.FloatType(), 4), []
        for _ in range(4):
            parts.append(builder.load(builder.bitcast(address, row_type.as_pointer()), align=1))
            address = builder.gep(address, [args[2]])
        for count in (8, 16):
            lanes = ir.Constant(ir.VectorType(ir.IntType(32), count), list(range(count)))
            parts = [builder.shuffle_vector(*parts[index : index + 2], lanes) for index in range(0, len(parts), 2)]
        return parts[0]

    return simd.Vector(16)(pointer, types.int64, types.int64), emit


@helper
def _sum_lanes(vector: Any) -> Any:
    return simd.extract_first(simd.group_sum(vector, _LANES))


@helper
def _clamp(vector: Any, limit: Any) -> Any:
    return simd.where(limit < vector, full(limit, _LANES), maximum(vector, full(-limit, _LANES)))


@helper
def _compute_sigmoid(margin: Any) -> Any:
    odds = simd.exp(f32(0) - simd.absolute(margin))
    return simd.where(f32(0) < margin, full(f32(1), _LANES), odds) / (f32(1) + odds)


@kernel
def find_active_blocks(margins: Any, coverage: Any, threshold: float, radius: int) -> Any:
    """Flag the blocks with data that have a margin above `-threshold` and one below `threshold` within `radius`."""
    plane_count, height, width = margins.shape
    row_count, column_count, absent = height // 4, width // 4, full(f32(-1e30), _LANES)
    is_active = np.empty((plane_count, row_count, column_count), np.bool_)
    # Bit 0: a margin is above -threshold. Bit 1: one is below threshold. Bit 2: the block has data.
    flags = np.zeros((row_count + 2 * radius, column_count + 2 * radius), np.uint8)
    column_flags = np.empty(flags.shape[1], np.uint8)
    for plane in range(plane_count):
        values = offset_pointer(get_pointer(margins), plane * height * width)
        weights = offset_pointer(get_pointer(coverage), plane % len(coverage) * height * width)
        for row in range(row_count):
            for column in range(column_count):
                block = _load_block(values, 4 * (row * width + column), width)
                has_data = f32(0) < _load_block(weights, 4 * (row * width + column), width)
                high = simd.extract_first(simd.group_max(simd.where(has_data, block, absent), _LANES))
                low = simd.extract_first(simd.group_max(simd.where(has_data, f32(0) - block, absent), _LANES))
                flags[row + radius, column + radius] = (high > -threshold) + 2 * (low > -threshold) + 4 * (high > -1e29)
        for row in range(row_count):
            for column in range(len(column_flags)):
                column_flags[column] = 0
            for offset in range(2 * radius + 1):
                for column in range(len(column_flags)):
                    column_flags[column] |= flags[row + offset, column]
            for column in range(column_count):
                nearby = 0
                for offset in range(2 * radius + 1):
                    nearby |= get_pointer(column_flags)[column + offset]
                is_active[plane, row, column] = nearby == 7 and flags[row + radius, column + radius] >= 4
    return is_active


@helper
def _normalize_record(record: Any, channel_count: int) -> None:
    """Turn sums of weights, squared norms and colors into a prototype."""
    scale, squared_norm = f32(1) / (record[0] + f32(1e-12)), f32(0)
    for channel in range(RECORD_HEADER, RECORD_HEADER + channel_count):
        record[channel] *= scale
        squared_norm += record[channel] * record[channel]
    record[1] *= scale
    record[2] = max(record[1] - squared_norm, f32(0)) + f32(MIN_VARIANCE)


@kernel
def compute_prototypes(cells: Any, margins: Any, colors: Any, coverage: Any, near: Any, far: Any) -> None:
    """Write the prototypes of the 16x16 `cells`, each (plane, row, column), to `far`, and of their blocks to `near`.

    Both grids are (B, rows + 2, columns + 2, 2, record), and initially 0.
    """
    channel_count, height, width = colors.shape[1:]
    record_size = RECORD_HEADER + channel_count
    for cell in range(len(cells)):
        plane, cell_row, cell_column = cells[cell, 0], cells[cell, 1], cells[cell, 2]
        image = plane % len(colors)
        totals = get_pointer(far[plane, cell_row + 1, cell_column + 1])
        for block in range(16):
            row, column = 4 * cell_row + (block >> 2), 4 * cell_column + (block & 3)
            offset = 4 * (row * width + column)
            margin = _load_block(get_pointer(margins), plane * height * width + offset, width)
            weight = f32(1 / 16) * _load_block(get_pointer(coverage), image * height * width + offset, width)
            probability = _compute_sigmoid(_clamp(margin, f32(MAX_MARGIN)))
            inside = (f32(MIN_WEIGHT) + probability * probability) * weight
            outside = (f32(MIN_WEIGHT) + (f32(1) - probability) * (f32(1) - probability)) * weight
            near_cell = (plane * near.shape[1] + row + 1) * near.shape[2] + column + 1
            foreground, squared_norm = offset_pointer(get_pointer(near), near_cell * 2 * record_size), zeros(_LANES)
            background = offset_pointer(foreground, record_size)
            for channel in range(channel_count):
                color = _load_block(
                    get_pointer(colors), (image * channel_count + channel) * height * width + offset, width
                )
                squared_norm = squared_norm + color * color
                foreground[RECORD_HEADER + channel] = _sum_lanes(inside * color)
                background[RECORD_HEADER + channel] = _sum_lanes(outside * color)
            foreground[0], foreground[1] = _sum_lanes(inside), _sum_lanes(inside * squared_norm)
            background[0], background[1] = _sum_lanes(outside), _sum_lanes(outside * squared_norm)
            for field in range(2 * record_size):
                store(totals, field, foreground[field] * full(f32(1 / 16), (0,)) + load(totals, field, (0,)))
            for side in range(2):
                _normalize_record(offset_pointer(foreground, side * record_size), channel_count)
        for side in range(2):
            _normalize_record(offset_pointer(totals, side * record_size), channel_count)


@helper
def _mix_prototypes(records: Any, row_stride: int, spline: Any, pixels: Any, count: int, scratch: Any, out: Any) -> Any:
    """Interpolate one side's 3x3 prototypes. Write `pixels - mean` to `out`, and return mass, variance and density."""
    cell_stride = 2 * (RECORD_HEADER + count)
    mass, squared_norm, density = full(f32(1e-12), _LANES), zeros(_LANES), zeros(_LANES)
    for row in range(3):
        for column in range(3):
            record, neighbor = offset_pointer(records, row * row_stride + column * cell_stride), 16 * (3 * row + column)
            weight, distance = record[0] * load(spline, neighbor, _LANES), full(f32(1e-12) + record[2], _LANES)
            store(scratch, neighbor, weight)
            for channel in range(count):
                difference = record[RECORD_HEADER + channel] - load(pixels, 16 * channel, _LANES)
                distance = distance + difference * difference
            mass, squared_norm = mass + weight, squared_norm + record[1] * weight
            density = density + record[2] * weight / (distance * distance)
    scale = f32(1) / mass
    variance = squared_norm * scale
    for channel in range(count):
        mean = zeros(_LANES)
        for row in range(3):
            means = offset_pointer(records, row * row_stride + RECORD_HEADER + channel)
            left, center = load(scratch, 48 * row, _LANES), load(scratch, 48 * row + 16, _LANES)
            right = load(scratch, 48 * row + 32, _LANES)
            mean = mean + (means[0] * left + means[cell_stride] * center + means[2 * cell_stride] * right)
        mean = mean * scale
        variance = variance - mean * mean
        store(out, 16 * channel, load(pixels, 16 * channel, _LANES) - mean)
    return mass, f32(MIN_VARIANCE) + maximum(variance, zeros(_LANES)), f32(1e-12) + density * scale


@kernel
def compute_block_features(
    blocks: Any,
    output: Any,
    margins: Any,
    inputs: Any,
    log_errors: Any,
    colors: Any,
    color_count: int,
    coverage: Any,
    gradients: Any,
    grids: Any,
    splines: Any,
) -> Any:
    """Write 16 features for each pixel of `blocks`.

    `grids` are the near and far prototypes. `splines` is (17, 9, 16): the weights of the 3x3 neighbors for a near cell,
    and then for each block of a far cell.
    """
    channel_count, height, width = colors.shape[1:]
    area, record_size, color_scale = height * width, RECORD_HEADER + channel_count, f32(1 / np.sqrt(color_count))
    scratch = np.empty((25 + 3 * channel_count, 16), np.float32)
    features, weights, pixels = (
        get_pointer(scratch),
        offset_pointer(get_pointer(scratch), 16 * 16),
        offset_pointer(get_pointer(scratch), 25 * 16),
    )
    offsets = offset_pointer(pixels, 16 * channel_count)
    for block in range(len(blocks)):
        plane, row, column = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        image, offset = plane % len(colors), 4 * (row * width + column)
        margin = _clamp(_load_block(get_pointer(margins), plane * area + offset, width), f32(MAX_MARGIN))
        store(features, 0, f32(-1) + f32(2) * _compute_sigmoid(margin))
        store(features, 16, f32(1 / MARGIN) * margin)
        store(features, 32, f32(1 / MARGIN) * _load_block(get_pointer(inputs), plane * area + offset, width))
        store(features, 48, full(log_errors[plane], _LANES))
        for channel in range(channel_count):
            color = _load_block(get_pointer(colors), (image * channel_count + channel) * area + offset, width)
            store(pixels, 16 * channel, color)
        for level in range(2):
            grid = grids[level]
            cell = (plane * grid.shape[1] + (row >> 2 * level)) * grid.shape[2] + (column >> 2 * level)
            records, row_stride = (
                offset_pointer(get_pointer(grid), 2 * record_size * cell),
                2 * record_size * grid.shape[2],
            )
            spline = offset_pointer(get_pointer(splines), 144 * level * (1 + 4 * (row & 3) + (column & 3)))
            mass, variance, density = _mix_prototypes(
                records, row_stride, spline, pixels, channel_count, weights, offsets
            )
            records, other_offsets = offset_pointer(records, record_size), offset_pointer(offsets, 16 * channel_count)
            other_mass, other_variance, other_density = _mix_prototypes(
                records, row_stride, spline, pixels, channel_count, weights, other_offsets
            )
            projection = separation = brightness = zeros(_LANES)
            for channel in range(channel_count):
                inside, outside = load(offsets, 16 * channel, _LANES), load(other_offsets, 16 * channel, _LANES)
                projection = projection + (outside - inside) * (outside + inside)
                separation = separation + (outside - inside) * (outside - inside)
                if channel < color_count:
                    brightness = brightness + mass * inside + other_mass * outside
            variance, target = variance + other_variance, offset_pointer(features, 64 + 64 * level)
            store(target, 0, _clamp(projection / (separation + f32(0.02) * variance), f32(3)))
            store(target, 16, f32(0.4) * simd.log(density / other_density))
            store(target, 32, f32(0.5) * simd.log(f32(0.05) + separation / variance))
            store(target, 48, (mass - other_mass) / (mass + other_mass))
            if level == 0:
                for axis in range(2):
                    gradient = _load_block(get_pointer(gradients), (2 * image + axis) * area + offset, width)
                    store(features, 16 * (12 + axis), simd.log(f32(1) + gradient / variance))
                brightness = color_scale * brightness / ((mass + other_mass) * simd.sqrt(variance))
                store(features, 16 * 14, _clamp(brightness, f32(4)))
                store(features, 16 * 15, f32(2) + f32(1 / 3) * simd.log(variance))
        store(weights, 0, _load_block(get_pointer(coverage), image * area + offset, width))
        for pixel in range(16):
            target = offset_pointer(get_pointer(output), 16 * (16 * block + pixel))
            for feature in range(16):
                target[feature] = features[16 * feature + pixel]
            if weights[pixel] == 0:
                store(target, 0, zeros(_LANES))
    return scratch  # Numba would free an array that only pointers refer to.


@kernel
def upsample_planes(planes: Any, output: Any) -> Any:
    """Double the size of planes by bilinear interpolation with half-pixel centers."""
    height, width = planes.shape[1:]
    scratch = np.empty(width + 2, np.float32)
    line = get_pointer(scratch)
    for plane in range(len(planes)):
        for row in range(2 * height):
            other_row = min(max((row >> 1) + 2 * (row & 1) - 1, 0), height - 1)
            nearest, other = get_pointer(planes[plane, row >> 1]), get_pointer(planes[plane, other_row])
            target = get_pointer(output[plane, row])
            for column in range(width):
                line[column + 1] = f32(0.75) * nearest[column] + f32(0.25) * other[column]
            line[0], line[width + 1] = line[1], line[width]
            for column in range(width):
                target[2 * column] = f32(0.75) * line[column + 1] + f32(0.25) * line[column]
                target[2 * column + 1] = f32(0.75) * line[column + 1] + f32(0.25) * line[column + 2]
    return scratch


@kernel
def find_argmax(planes: Any, output: Any) -> Any:
    """Write the index of the largest plane at each pixel. Ties go to the first."""
    width = planes.shape[2]
    scratch = np.empty(width, np.float32)
    best = get_pointer(scratch)
    for row in range(planes.shape[1]):
        indices = get_pointer(output[row])
        for column in range(width):
            best[column], indices[column] = -np.inf, 0
        for plane in range(len(planes)):
            values = get_pointer(planes[plane, row])
            for column in range(width):
                value, largest, index = values[column], best[column], indices[column]
                indices[column] = plane if value > largest else index
                best[column] = value if value > largest else largest
    return scratch


@kernel
def convert_to_margins(planes: Any) -> Any:
    """Subtract from each plane, in place, the largest of the other planes."""
    width = planes.shape[2]
    scratch = np.empty((2, width), np.float32)
    first, second = get_pointer(scratch[0]), get_pointer(scratch[1])
    for row in range(planes.shape[1]):
        for column in range(width):
            first[column] = second[column] = -3e38
        for plane in range(len(planes)):
            values = get_pointer(planes[plane, row])
            for column in range(width):
                value, largest, runner_up = values[column], first[column], second[column]
                first[column], smaller = (value, largest) if value > largest else (largest, value)
                second[column] = smaller if smaller > runner_up else runner_up
        for plane in range(len(planes)):
            values = get_pointer(planes[plane, row])
            for column in range(width):
                value, largest, runner_up = values[column], first[column], second[column]
                values[column] = value - (runner_up if value == largest else largest)
    return scratch
