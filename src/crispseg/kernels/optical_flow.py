"""Optical flow by dense inverse search (Kroeger, Timofte, Dai and Van Gool, 2016), without variational refinement.

A flow is an (H, W, 2) array of displacements (dy, dx), in cells of its own grid.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels import simd
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import get_pointer, load

type Floats = NDArray[np.float32]

_PATCH_SIZE = 8
BORDER = 12
"""The padding of a gray image on each side, which bounds how far outside the image a patch can move."""
_LANES = (0,) * _PATCH_SIZE
_PATCH_STRIDE, _STEP_COUNT, _MIN_STEP = 3, 3, 0.05
_BRIGHTNESS_INVARIANCE = 0.9
"""The fraction of a patch's mean residual that does not count as error."""
_DAMPING = 20.0
"""Added to the diagonal of a patch's Hessian, so that a flat patch keeps its initial displacement."""


@kernel
def average_cells(colors: NDArray[np.uint8], cell_size: int, out: Floats) -> None:
    """Write the mean gray level of each square cell of (H, W, 3) `colors` to `out`. Edge pixels fill partial cells."""
    height, width, _ = colors.shape
    column_sums = np.empty(3 * width, np.int32)
    for row in range(out.shape[0]):
        column_sums[:] = 0
        for y in range(row * cell_size, (row + 1) * cell_size):
            line = simd.offset_pointer(get_pointer(colors), 3 * width * min(y, height - 1))
            for index in range(3 * width):
                column_sums[index] += line[index]
        for column in range(out.shape[1]):
            total = 0
            for x in range(column * cell_size, (column + 1) * cell_size):
                index = 3 * min(x, width - 1)
                total += column_sums[index] + column_sums[index + 1] + column_sums[index + 2]
            out[row, column] = total / (3 * cell_size**2)


@helper
def _sum_lanes(vector: Any) -> float:
    return simd.extract_first(simd.group_sum(vector, _LANES))


@helper
def _split_position(position: Any, size: int) -> tuple[int, Any]:
    """Clamp `position` so that it has a neighbor below `size`, and return its integer and fractional parts."""
    position = min(max(position, np.float32(0)), np.float32(size - 1))
    index = min(int(position), size - 2)
    return index, np.float32(position - np.float32(index))


@helper
def _interpolate(values: Any, offset: int, row_step: int, column_step: int, down: float, right: float) -> float:
    upper = values[offset] + right * (values[offset + column_step] - values[offset])
    lower = values[offset + row_step] + right * (values[offset + row_step + column_step] - values[offset + row_step])
    return upper + down * (lower - upper)


@helper
def sample_flow(flows: Any, offset: int, height: int, width: int, y: float, x: float) -> tuple[float, float]:
    """Interpolate the flow that starts `offset` floats after the pointer `flows`."""
    (top, down), (left, right) = _split_position(y, height), _split_position(x, width)
    offset += 2 * (top * width + left)
    dy = _interpolate(flows, offset, 2 * width, 2, down, right)
    return dy, _interpolate(flows, offset + 1, 2 * width, 2, down, right)


@helper
def _compare_patch(source: Any, target: Any, height: int, width: int, y: float, x: float) -> tuple[float, ...]:
    """Compare the patch at the pointer `source` with the patch of `target` at (y, x).

    Returns the sums of the residual, of its square, and of its products with the two gradients of `source`.
    """
    (top, down), (left, right) = _split_position(y, height - _PATCH_SIZE), _split_position(x, width - _PATCH_SIZE)
    target = simd.offset_pointer(target, top * width + left)
    total = squares = along_y = along_x = simd.zeros(_LANES)
    upper = load(target, 0, _LANES) + right * (load(target, 1, _LANES) - load(target, 0, _LANES))
    for offset in range(0, _PATCH_SIZE * width, width):
        lower = load(target, offset + width, _LANES)
        lower = lower + right * (load(target, offset + width + 1, _LANES) - lower)
        residual = upper + down * (lower - upper) - load(source, offset, _LANES)
        total, squares, upper = total + residual, squares + residual * residual, lower
        along_y = along_y + residual * (load(source, offset + width, _LANES) - load(source, offset - width, _LANES))
        along_x = along_x + residual * (load(source, offset + 1, _LANES) - load(source, offset - 1, _LANES))
    return _sum_lanes(total), _sum_lanes(squares), _sum_lanes(along_y), _sum_lanes(along_x)


@helper
def _describe_patch(source: Any, width: int) -> tuple[float, ...]:
    """Return the means of a patch's two gradients, and the entries yy, yx and xx of its inverse Hessian."""
    sum_y = sum_x = sum_yy = sum_yx = sum_xx = simd.zeros(_LANES)
    for offset in range(0, _PATCH_SIZE * width, width):
        gradient_y = load(source, offset + width, _LANES) - load(source, offset - width, _LANES)
        gradient_x = load(source, offset + 1, _LANES) - load(source, offset - 1, _LANES)
        sum_y, sum_x, sum_yx = sum_y + gradient_y, sum_x + gradient_x, sum_yx + gradient_y * gradient_x
        sum_yy, sum_xx = sum_yy + gradient_y * gradient_y, sum_xx + gradient_x * gradient_x
    area = _PATCH_SIZE**2
    mean_y, mean_x = _sum_lanes(sum_y) / area, _sum_lanes(sum_x) / area
    yy, xx = _sum_lanes(sum_yy) - area * mean_y**2 + _DAMPING, _sum_lanes(sum_xx) - area * mean_x**2 + _DAMPING
    yx = _sum_lanes(sum_yx) - area * mean_y * mean_x
    scale = 2 / (yy * xx - yx * yx)  # The gradients are differences over 2 pixels.
    return mean_y, mean_x, scale * xx, -scale * yx, scale * yy


@kernel
def search_patches(source: Floats, target: Floats, coarse_flow: Floats) -> Floats:
    """Compute the flow from `source` to `target`, gray images padded by `BORDER`, from the flow at half their size.

    In a forward and a backward sweep, each patch takes the best of its own displacement, those of its two visited
    neighbors and zero, and improves it by inverse compositional Gauss-Newton steps.
    """
    padded_height, padded_width = source.shape
    height, width = padded_height - 2 * BORDER, padded_width - 2 * BORDER
    row_count, column_count = (height - 1) // _PATCH_STRIDE + 1, (width - 1) // _PATCH_STRIDE + 1
    patches, origin = np.empty((row_count * column_count, 2), np.float32), (_PATCH_STRIDE - _PATCH_SIZE) // 2
    sums, zero = np.zeros((3, padded_height, padded_width), np.float32), np.float32(0)
    for step in (1, -1):
        for position in range(len(patches)):
            index = position if step > 0 else len(patches) - 1 - position
            top, left = index // column_count * _PATCH_STRIDE + origin, index % column_count * _PATCH_STRIDE + origin
            if step > 0:
                coarse_y, coarse_x = (
                    np.float32(top + _PATCH_SIZE / 2 - 1) / 2,
                    np.float32(left + _PATCH_SIZE / 2 - 1) / 2,
                )
                dy, dx = sample_flow(
                    get_pointer(coarse_flow), 0, coarse_flow.shape[0], coarse_flow.shape[1], coarse_y, coarse_x
                )
                patches[index, 0], patches[index, 1] = 2 * dy, 2 * dx
            top, left = top + BORDER, left + BORDER
            patch = simd.offset_pointer(get_pointer(source), top * padded_width + left)
            mean_y, mean_x, inverse_yy, inverse_yx, inverse_xx = _describe_patch(patch, padded_width)
            best_error, best_y, best_x, next_y, next_x = np.inf, zero, zero, zero, zero
            for trial in range(4 + _STEP_COUNT):
                dy, dx = (zero, zero) if trial == 3 else (next_y, next_x)
                if trial < 3:
                    distance = min(column_count if trial == 2 else trial, position)
                    dy, dx = patches[index - step * distance, 0], patches[index - step * distance, 1]
                if trial and abs(dy - best_y) + abs(dx - best_x) < _MIN_STEP:
                    continue
                total, squares, along_y, along_x = _compare_patch(
                    patch, get_pointer(target), padded_height, padded_width, np.float32(top + dy), np.float32(left + dx)
                )
                error = squares - _BRIGHTNESS_INVARIANCE * total * total / _PATCH_SIZE**2
                if error < best_error:
                    along_y, along_x = along_y - mean_y * total, along_x - mean_x * total
                    best_error, best_y, best_x = error, dy, dx
                    next_y = np.float32(dy - inverse_yy * along_y - inverse_yx * along_x)
                    next_x = np.float32(dx - inverse_yx * along_y - inverse_xx * along_x)
                elif trial > 3:
                    break
            patches[index, 0], patches[index, 1] = best_y, best_x
            if step < 0:
                _accumulate_patch(source, target, top, left, best_y, best_x, sums)
    flow = np.empty((height, width, 2), np.float32)
    for y in range(height):
        for x in range(width):
            for axis in range(2):
                flow[y, x, axis] = sums[axis, y + BORDER, x + BORDER] / sums[2, y + BORDER, x + BORDER]
    return flow


@helper
def _accumulate_patch(source: Floats, target: Floats, top: int, left: int, dy: float, dx: float, sums: Floats) -> None:
    """Add a patch's displacement to `sums[:2]` and its weight to `sums[2]`. A pixel that it fits weighs more."""
    height, width = source.shape
    row, down = _split_position(np.float32(top + dy), height - _PATCH_SIZE)
    column, right = _split_position(np.float32(left + dx), width - _PATCH_SIZE)
    moved, output = simd.offset_pointer(get_pointer(target), row * width + column), get_pointer(sums)
    upper = load(moved, 0, _LANES) + right * (load(moved, 1, _LANES) - load(moved, 0, _LANES))
    for offset in range(0, _PATCH_SIZE * width, width):
        index, lower = top * width + left + offset, load(moved, offset + width, _LANES)
        lower = lower + right * (load(moved, offset + width + 1, _LANES) - lower)
        residual, upper = upper + down * (lower - upper) - load(get_pointer(source), index, _LANES), lower
        weight = np.float32(1) / (np.float32(4) + residual * residual)
        for plane, value in enumerate((dy, dx, np.float32(1))):
            position = plane * source.size + index
            simd.store(output, position, load(output, position, _LANES) + value * weight)
