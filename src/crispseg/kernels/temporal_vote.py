"""A weighted vote over the labels that each pixel has along its motion trajectory.

The frames of a window lie in the slots of ring buffers. A label is a non-negative code, or `NO_DATA`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.optical_flow import sample_flow
from crispseg.kernels.simd import get_pointer

type Codes = NDArray[np.int32]

NO_DATA = -1
MIXED = -2
"""The code of a block of cells whose pixels differ."""
DECAY = 0.9
"""The factor on a vote for each frame of distance."""
CONSISTENCY_SIGMA = 2.0
"""In cells: the scale of the disagreement between the forward and the backward flow that ends a trajectory."""
COLOR_SIGMA = 25.0
"""In 8-bit levels: the scale of the mean absolute color difference that cancels a vote."""
HYSTERESIS = 2.5
"""The bonus of the previous output's label, on its votes from this frame on. Past votes alone cannot keep a label."""
MIN_WEIGHT, MIN_CLEAR_MAJORITY = 0.02, 0.85

_COLOR_WEIGHTS = np.exp(-((np.arange(3 * 255 + 1) / (3 * COLOR_SIGMA)) ** 2)).astype(np.float32)


@kernel
def summarize_blocks(codes: Codes, cell_size: int, out: Codes) -> None:
    """Write to `out[y, x]` the code of all pixels in the 3x3 cells around cell (y, x), or `MIXED`."""
    height, width = codes.shape
    columns = np.empty(width, np.int32)
    for row in range(out.shape[0]):
        top = min(max(row - 1, 0) * cell_size, height - 1)
        for x in range(width):
            columns[x] = codes[top, x]
        for y in range(top + 1, min((row + 2) * cell_size, height)):
            for x in range(width):
                columns[x] = columns[x] if columns[x] == codes[y, x] else MIXED
        for column in range(out.shape[1]):
            left = min(max(column - 1, 0) * cell_size, width - 1)
            code = columns[left]
            for x in range(left + 1, min((column + 2) * cell_size, width)):
                code = code if code == columns[x] else MIXED
            out[row, column] = code


@helper
def _compare_colors(first: Any, first_pixel: int, second: Any, second_pixel: int) -> float:
    difference: Any = 0
    for channel in range(3):
        difference += abs(np.int32(first[3 * first_pixel + channel]) - np.int32(second[3 * second_pixel + channel]))
    return _COLOR_WEIGHTS[difference]


@kernel
def compute_consistency(flow: Any, reverse_flow: Any, out: Any) -> None:
    """Write each cell's weight from 0 to 1 to `out`: whether `reverse_flow` leads back from where `flow` leads."""
    height, width = out.shape
    for row in range(height):
        for column in range(width):
            dy, dx = flow[row, column, 0], flow[row, column, 1]
            y, x = np.float32(row) + dy, np.float32(column) + dx
            reverse_y, reverse_x = sample_flow(get_pointer(reverse_flow), 0, height, width, y, x)
            error = ((dy + reverse_y) ** 2 + (dx + reverse_x) ** 2) / np.float32(CONSISTENCY_SIGMA**2)
            is_inside = -0.5 < y < height - 0.5 and -0.5 < x < width - 0.5
            out[row, column] = np.exp(-error) if is_inside else 0


@kernel
def vote_labels(
    codes: Codes,
    colors: NDArray[np.uint8],
    blocks: Codes,
    flows: Any,
    consistencies: Any,
    slots: NDArray[np.int64],
    center: int,
    cell_size: int,
    own_weight: float,
    previous: Codes,
    rows: tuple[int, int],
    out: Codes,
    is_clear: NDArray[np.bool_],
) -> None:
    """Vote on the pixels of the frame in `slots[center]` that lie in a range of cell `rows`.

    Parameters
    ----------
    codes, colors : (S, H, W) and (S, H, W, 3) arrays
    blocks : (S, h, w) array
        From `summarize_blocks`.
    flows, consistencies : (S, 2, h, w, 2) and (S, 2, h, w) arrays
        To the previous and to the next frame.
    slots : (n,) array
        The slots of the window's frames, in order.
    own_weight : float
        The weight of the frame's own label.
    previous : (H, W) array
        The output for the previous frame. It is read only if `center` is positive.
    out, is_clear : (H, W) arrays
        They must hold the frame's codes and True. `is_clear` becomes False where the majority is narrow.
    """
    _, height, width = codes.shape
    _, row_count, column_count = blocks.shape
    slot, code_pointer, color_pointer = slots[center], get_pointer(codes), get_pointer(colors)
    steps, weights = np.empty((len(slots), 4), np.int64), np.empty(len(slots), np.float32)
    candidates, votes = np.empty(len(slots), np.int32), np.empty(len(slots), np.float32)
    trajectories = np.empty((column_count, len(slots), 3), np.float32)
    is_contested = np.empty(column_count, np.bool_)
    for row in range(rows[0], rows[1]):
        # A row of cells advances one frame at a time, so that the loads of different cells overlap.
        for column in range(column_count):
            trajectories[column, center, 0], trajectories[column, center, 1] = row, column
            trajectories[column, center, 2], is_contested[column] = 1, blocks[slot, row, column] == MIXED
        for direction in range(2):
            step = 2 * direction - 1
            for index in range(center + step, len(slots) if direction else -1, step):
                source, target = slots[index - step], slots[index]
                for column in range(column_count):
                    y, x = trajectories[column, index - step, 0], trajectories[column, index - step, 1]
                    cell_y, cell_x = _round_into(y, row_count), _round_into(x, column_count)
                    weight = trajectories[column, index - step, 2] * consistencies[source, direction, cell_y, cell_x]
                    y, x = (
                        y + flows[source, direction, cell_y, cell_x, 0],
                        x + flows[source, direction, cell_y, cell_x, 1],
                    )
                    trajectories[column, index, 0], trajectories[column, index, 1] = y, x
                    trajectories[column, index, 2] = weight * np.float32(DECAY) if weight > MIN_WEIGHT else 0
                    code = blocks[target, _round_into(y, row_count), _round_into(x, column_count)]
                    is_contested[column] |= weight > MIN_WEIGHT and code != blocks[slot, row, column]
        for column in range(column_count):
            if not is_contested[column]:
                continue
            count = 0
            for index in range(len(slots)):
                if index != center and trajectories[column, index, 2] > 0:
                    steps[count, 0], steps[count, 3] = slots[index] * height, index > center
                    steps[count, 1] = np.rint((trajectories[column, index, 0] - row) * cell_size)
                    steps[count, 2] = np.rint((trajectories[column, index, 1] - column) * cell_size)
                    weights[count], count = trajectories[column, index, 2], count + 1
            for y in range(row * cell_size, min((row + 1) * cell_size, height)):
                for x in range(column * cell_size, min((column + 1) * cell_size, width)):
                    pixel = (slot * height + y) * width + x
                    if code_pointer[pixel] == NO_DATA:
                        continue
                    held_code, bonus = NO_DATA, 0.0
                    if center:
                        previous_pixel = (slots[center - 1] * height + y) * width + x
                        held_code = previous[y, x]
                        bonus = HYSTERESIS * _compare_colors(color_pointer, pixel, color_pointer, previous_pixel)
                    candidates[0], candidate_count = code_pointer[pixel], 1
                    votes[0] = own_weight + (bonus if candidates[0] == held_code else 0)
                    for index in range(count):
                        other_y = min(max(y + steps[index, 1], 0), height - 1)
                        other = (steps[index, 0] + other_y) * width + min(max(x + steps[index, 2], 0), width - 1)
                        code, position = code_pointer[other], 0
                        if code == NO_DATA:
                            continue
                        while position < candidate_count and candidates[position] != code:
                            position += 1
                        if position == candidate_count:
                            candidates[position], votes[position], candidate_count = code, 0, position + 1
                        vote = weights[index] * _compare_colors(color_pointer, pixel, color_pointer, other)
                        votes[position] += vote * (1 + bonus) if steps[index, 3] and code == held_code else vote
                    best, total = 0, 0.0
                    for position in range(candidate_count):
                        best, total = position if votes[position] > votes[best] else best, total + votes[position]
                    out[y, x], is_clear[y, x] = candidates[best], votes[best] >= MIN_CLEAR_MAJORITY * total


@helper
def _round_into(position: Any, size: int) -> np.uint64:
    return np.uint64(min(max(position + np.float32(0.5), np.float32(0)), np.float32(size - 1)))
