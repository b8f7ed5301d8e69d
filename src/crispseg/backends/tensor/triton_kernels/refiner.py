"""The refiner's features and sparse convolutions. `refiner/tensor_ops.py` has the reference for each kernel.

Hidden layers are (planes, H, W, channels), and uninitialized at inactive pixels. `sites` flags the active pixels in
square blocks with a side of `2**shift`. A program processes one tile of one plane, and ends at once if it is inactive.
Plane p belongs to image `p % image_count`.

A prototype is a record of its mass, its mean squared norm, its variance and its mean color. A grid of them is
(planes, rows, columns, 2, record), with the foreground first.
"""

# Triton unrolls loops over tuples, whose length therefore changes.
# mypy: disable-error-code="assignment, var-annotated, misc"

import triton
import triton.language as tl

from crispseg.kernels import refiner_features

MARGIN, MAX_MARGIN = tl.constexpr(refiner_features.MARGIN), tl.constexpr(refiner_features.MAX_MARGIN)
MIN_WEIGHT, MIN_VARIANCE = tl.constexpr(refiner_features.MIN_WEIGHT), tl.constexpr(refiner_features.MIN_VARIANCE)
RECORD_HEADER = tl.constexpr(refiner_features.RECORD_HEADER)


@triton.jit(do_not_specialize=["height", "width", "shift", "hidden_shift"])
def convolve(
    out: tl.tensor,
    sites: tl.tensor,
    hidden: tl.tensor,
    hidden_sites: tl.tensor,
    layer: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift: tl.tensor,
    hidden_shift: tl.tensor,
    STRIDE: tl.constexpr,
    UPSAMPLING: tl.constexpr,
    SIZE: tl.constexpr,
    INPUT_COUNT: tl.constexpr,
    OUTPUT_COUNT: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Write a 3x3 convolution with a ReLU to `out`, or add a 1x1 convolution. `height` and `width` are its sizes."""
    plane, y, x = _locate_tile(height, width, TILE_SIZE)
    is_active = _is_active(sites, plane, y, x, height, width, shift)
    if tl.max(is_active.to(tl.int32), 0) > 0:
        hidden_height, hidden_width = height * STRIDE // UPSAMPLING, width * STRIDE // UPSAMPLING
        output, lane = tl.arange(0, BLOCK_OUTPUTS)[None, :], tl.arange(0, 16)
        total = tl.zeros((TILE_SIZE * TILE_SIZE, BLOCK_OUTPUTS), tl.float32)
        for tap in range(SIZE * SIZE):
            source_y = y * STRIDE // UPSAMPLING + tap // SIZE - SIZE // 2
            source_x = x * STRIDE // UPSAMPLING + tap % SIZE - SIZE // 2
            has_input = _is_active(hidden_sites, plane, source_y, source_x, hidden_height, hidden_width, hidden_shift)
            source = hidden + ((plane * hidden_height + source_y) * hidden_width + source_x)[:, None] * INPUT_COUNT
            for first in tl.static_range(0, INPUT_COUNT, 16):
                values = tl.load(source + first + lane[None, :], has_input[:, None], 0.0)
                rows = layer + (tap * INPUT_COUNT + first + lane[:, None]) * OUTPUT_COUNT
                # Three TF32 products give the precision of float32.
                total = tl.dot(values, tl.load(rows + output, output < OUTPUT_COUNT, 0.0), total, "tf32x3")
        total += tl.load(layer + SIZE * SIZE * INPUT_COUNT * OUTPUT_COUNT + output, output < OUTPUT_COUNT, 0.0)
        destination = out + ((plane * height + y) * width + x)[:, None] * OUTPUT_COUNT + output
        mask = is_active[:, None] & (output < OUTPUT_COUNT)
        tl.store(destination, total + tl.load(destination, mask, 0.0) if SIZE == 1 else tl.maximum(total, 0.0), mask)


@triton.jit
def _locate_tile(height: tl.tensor, width: tl.tensor, TILE_SIZE: tl.constexpr) -> tl.tuple:
    """Return this program's plane, and the rows and columns of its pixels."""
    row_count, column_count = tl.cdiv(height, TILE_SIZE), tl.cdiv(width, TILE_SIZE)
    tile, pixel = tl.program_id(0), tl.arange(0, TILE_SIZE * TILE_SIZE)
    y = tile // column_count % row_count * TILE_SIZE + pixel // TILE_SIZE
    return (tile // (column_count * row_count)).to(tl.int64), y, tile % column_count * TILE_SIZE + pixel % TILE_SIZE


@triton.jit
def _is_active(
    sites: tl.tensor,
    plane: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift: tl.tensor,
) -> tl.tensor:
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    offset = (plane * (height >> shift) + (y >> shift)) * (width >> shift) + (x >> shift)
    return tl.load(sites + offset, is_inside, 0.0) > 0


@triton.jit(do_not_specialize=["image_count", "coverage_count"])
def compute_prototypes(
    near: tl.tensor,
    far: tl.tensor,
    margins: tl.tensor,
    colors: tl.tensor,
    coverage: tl.tensor,
    image_count: tl.tensor,
    coverage_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNEL_COUNT: tl.constexpr,
) -> None:
    """Write the prototypes of one 16x16 cell to `far`, and those of its 4x4 blocks to `near`."""
    cell, area = tl.program_id(0), height * width
    plane = (cell // (area // 256)).to(tl.int64)
    block, pixel = tl.arange(0, 16), tl.arange(0, 16)[None, :]
    block_y, block_x = cell % (area // 256) // (width // 16) * 4 + block // 4, cell % (width // 16) * 4 + block % 4
    offset = (4 * block_y[:, None] + pixel // 4) * width + 4 * block_x[:, None] + pixel % 4
    probability = tl.sigmoid(_clamp(tl.load(margins + plane * area + offset), MAX_MARGIN))
    pixel_weight = tl.load(coverage + plane % coverage_count * area + offset) * (1 / 16)
    pixels, squared_norm = _load_colors(colors, plane % image_count, area, offset, True, CHANNEL_COUNT)
    near_cell = (plane * (height // 4) + block_y) * (width // 4) + block_x
    for side in tl.static_range(2):
        fraction = 1 - probability if side else probability
        weight = (fraction * fraction + MIN_WEIGHT) * pixel_weight
        sums = (tl.sum(weight, 1), tl.sum(weight * squared_norm, 1))
        for channel in tl.static_range(CHANNEL_COUNT):
            sums += (tl.sum(weight * pixels[channel], 1),)
        _store_prototype(near + (2 * near_cell + side) * (RECORD_HEADER + CHANNEL_COUNT), sums)
        totals = ()
        for field in tl.static_range(len(sums)):
            totals += (tl.sum(sums[field], 0) * (1 / 16),)
        _store_prototype(far + (2 * cell.to(tl.int64) + side) * (RECORD_HEADER + CHANNEL_COUNT), totals)


@triton.jit
def _store_prototype(record: tl.tensor, sums: tl.tuple) -> None:
    """`sums` are those of the weights, the squared norms and each color."""
    scale = 1 / (sums[0] + 1e-12)
    variance = sums[1] * scale
    tl.store(record, sums[0])
    tl.store(record + 1, variance)
    for channel in tl.static_range(len(sums) - 2):
        mean = sums[2 + channel] * scale
        variance -= mean * mean
        tl.store(record + RECORD_HEADER + channel, mean)
    tl.store(record + 2, tl.maximum(variance, 0.0) + MIN_VARIANCE)


@triton.jit
def _load_colors(
    colors: tl.tensor,
    image: tl.tensor,
    area: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    CHANNEL_COUNT: tl.constexpr,
) -> tl.tuple:
    pixels, squared_norm = (), 0.0
    for channel in tl.static_range(CHANNEL_COUNT):
        pixels += (tl.load(colors + (image * CHANNEL_COUNT + channel) * area + offset, mask, 0.0),)
        squared_norm += pixels[channel] * pixels[channel]
    return pixels, squared_norm


@triton.jit
def _clamp(values: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(values, -limit), limit)


@triton.jit(do_not_specialize=["image_count", "coverage_count"])
def compute_features(
    out: tl.tensor,
    sites: tl.tensor,
    near: tl.tensor,
    far: tl.tensor,
    inputs: tl.tensor,
    log_errors: tl.tensor,
    gradients: tl.tensor,
    margins: tl.tensor,
    colors: tl.tensor,
    coverage: tl.tensor,
    image_count: tl.tensor,
    coverage_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNEL_COUNT: tl.constexpr,
    COLOR_COUNT: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    plane, y, x = _locate_tile(height, width, TILE_SIZE)
    is_active = _is_active(sites, plane, y, x, height, width, 2)
    if tl.max(is_active.to(tl.int32), 0) > 0:
        image, area, offset = plane % image_count, height * width, y * width + x
        margin = _clamp(tl.load(margins + plane * area + offset, is_active, 0.0), MAX_MARGIN)
        features = (
            2 * tl.sigmoid(margin) - 1,
            margin * (1 / MARGIN),
            tl.load(inputs + plane * area + offset, is_active, 0.0) * (1 / MARGIN),
            tl.load(log_errors + plane),
        )
        pixels, _ = _load_colors(colors, image, area, offset, is_active, CHANNEL_COUNT)
        contrasts, variance, brightness = _compare_prototypes(near, plane, y, x, height, width, pixels, 4, COLOR_COUNT)
        features += contrasts
        features += _compare_prototypes(far, plane, y, x, height, width, pixels, 16, COLOR_COUNT)[0]
        for axis in tl.static_range(2):
            features += (
                tl.log(1 + tl.load(gradients + (2 * image + axis) * area + offset, is_active, 0.0) / variance),
            )
        features += (_clamp(brightness * tl.rsqrt(variance), 4.0), (tl.log(variance) + 6) * (1 / 3))
        has_data = tl.load(coverage + plane % coverage_count * area + offset, is_active, 0.0) > 0
        for number in tl.static_range(len(features)):
            destination = out + (plane * area + offset) * len(features) + number
            tl.store(destination, tl.where(has_data, features[number], 0.0), is_active)


@triton.jit
def _compare_prototypes(
    grid: tl.tensor,
    plane: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pixels: tl.tuple,
    CELL_SIZE: tl.constexpr,
    COLOR_COUNT: tl.constexpr,
) -> tl.tuple:
    """Return 4 features, the variance and the relative brightness."""
    row_count, column_count = height // CELL_SIZE, width // CELL_SIZE
    grid += plane * row_count * column_count * 2 * (RECORD_HEADER + len(pixels))
    mass, variance, density, offsets = _mix_prototypes(grid, y, x, row_count, column_count, pixels, CELL_SIZE)
    other_mass, other_variance, other_density, other_offsets = _mix_prototypes(
        grid + RECORD_HEADER + len(pixels), y, x, row_count, column_count, pixels, CELL_SIZE
    )
    preference, separation, brightness = 0.0, 0.0, 0.0
    for channel in tl.static_range(len(pixels)):
        difference = other_offsets[channel] - offsets[channel]
        preference += difference * (other_offsets[channel] + offsets[channel])
        separation += difference * difference
        if channel < COLOR_COUNT:
            brightness += offsets[channel] * mass + other_offsets[channel] * other_mass
    variance += other_variance
    features = (
        _clamp(preference / (separation + 0.02 * variance), 3.0),
        0.4 * tl.log(density / other_density),
        0.5 * tl.log(separation / variance + 0.05),
        (mass - other_mass) / (mass + other_mass),
    )
    return features, variance, brightness / ((mass + other_mass) * COLOR_COUNT**0.5)


@triton.jit
def _mix_prototypes(
    grid: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    pixels: tl.tuple,
    CELL_SIZE: tl.constexpr,
) -> tl.tuple:
    """Interpolate one side's 3x3 prototypes. Return the mass, the variance, the density and `pixels - mean`."""
    zeros = tl.zeros(y.shape, tl.float32)
    mass, squared_norm, density, sums = zeros + 1e-12, zeros, zeros, ()
    for _ in tl.static_range(len(pixels)):
        sums += (zeros,)
    for neighbor in range(9):
        row, column = y // CELL_SIZE + neighbor // 3 - 1, x // CELL_SIZE + neighbor % 3 - 1
        mask = (row >= 0) & (row < row_count) & (column >= 0) & (column < column_count)
        record = grid + (row * column_count + column) * 2 * (RECORD_HEADER + len(pixels))
        spline = _evaluate_spline(y, neighbor // 3 - 1, CELL_SIZE) * _evaluate_spline(x, neighbor % 3 - 1, CELL_SIZE)
        weight, cell_variance = tl.load(record, mask, 0.0) * spline, tl.load(record + 2, mask, 1.0)
        distance, next_sums = cell_variance, ()
        for channel in tl.static_range(len(pixels)):
            mean = tl.load(record + RECORD_HEADER + channel, mask, 0.0)
            distance += (pixels[channel] - mean) * (pixels[channel] - mean)
            next_sums += (sums[channel] + weight * mean,)
        sums = next_sums
        mass += weight
        squared_norm += weight * tl.load(record + 1, mask, 0.0)
        density += weight * cell_variance / (distance * distance)
    variance, offsets = squared_norm / mass, ()
    for index in tl.static_range(len(pixels)):
        variance -= (sums[index] / mass) * (sums[index] / mass)
        offsets += (pixels[index] - sums[index] / mass,)
    return mass, tl.maximum(variance, 0.0) + MIN_VARIANCE, density / mass + 1e-12, offsets


@triton.jit
def _evaluate_spline(position: tl.tensor, side: tl.tensor, CELL_SIZE: tl.constexpr) -> tl.tensor:
    """Return the quadratic B-spline weight of the cell before (-1), at (0) or after (1) each pixel's own."""
    offset = (position % CELL_SIZE + 0.5) * (1 / CELL_SIZE) - 0.5
    return tl.where(side == 0, 0.75 - offset * offset, 0.5 * (0.5 + side * offset) * (0.5 + side * offset))
