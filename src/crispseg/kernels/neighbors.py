"""Squared feature distances between each pixel and its grid neighbors."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels import simd
from crispseg.kernels.jit import kernel
from crispseg.kernels.simd import get_pointer
from crispseg.utils.parallel import map_parallel

_PIXELS_PER_PART = 1 << 16


def find_neighbors(
    shape: tuple[int, ...], offsets: NDArray[Any], values: NDArray[Any], thread_count: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Implement `Backend.find_neighbors` for up to three axes."""
    planes = np.require(values.T, np.float32, ["C", "W"])
    padded_offsets = np.zeros((len(offsets), 3), np.int64)
    padded_offsets[:, 3 - len(shape) :] = offsets
    index = np.empty((len(values), len(offsets)), np.int32)
    distances = np.empty((len(values), len(offsets)), np.float32)
    line_count, part_count, size = prod(shape[:-1]), len(values) // _PIXELS_PER_PART + 1, (1, 1, *shape)[-3:]

    def compare_part(part: int) -> None:
        first, last = line_count * part // part_count, line_count * (part + 1) // part_count
        _compute_distances(planes, size, padded_offsets, first, last, np.empty(shape[-1], np.float32), index, distances)

    map_parallel(compare_part, part_count, thread_count)
    return index, distances


@kernel
def _compute_distances(
    planes: Any, size: Any, offsets: Any, first: int, last: int, sums: Any, index: Any, distances: Any
) -> None:
    depth, height, width = size
    neighbor_count, total = len(offsets), get_pointer(sums)
    for line in range(first, last):
        pixel = line * width
        for neighbor in range(neighbor_count):
            z = line // height + offsets[neighbor, 0]
            y = line % height + offsets[neighbor, 1]
            column_offset = offsets[neighbor, 2]
            flat_offset = (z * height + y - line) * width + column_offset
            first_column = min(max(0, -column_offset), width)
            column_count = max(0, width - abs(column_offset)) if 0 <= z < depth and 0 <= y < height else 0
            for x in range(width):
                total[x] = -1
            inside = simd.offset_pointer(total, first_column)
            for x in range(column_count):
                inside[x] = 0
            for channel in range(len(planes)):
                own_values = simd.offset_pointer(get_pointer(planes), channel * planes.shape[1] + pixel + first_column)
                neighbor_values = simd.offset_pointer(own_values, flat_offset)
                for x in range(column_count):
                    inside[x] += (own_values[x] - neighbor_values[x]) * (own_values[x] - neighbor_values[x])
            out_index = simd.offset_pointer(get_pointer(index), pixel * neighbor_count + neighbor)
            out_distances = simd.offset_pointer(get_pointer(distances), pixel * neighbor_count + neighbor)
            for x in range(width):
                out_index[x * neighbor_count] = pixel + x + (0 if total[x] < 0 else flat_offset)
                out_distances[x * neighbor_count] = total[x]
