"""Matrix products for the compatibility transform. On tables this narrow, BLAS takes twice as long."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels import simd
from crispseg.kernels.gradients import map_row_blocks
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import get_pointer, load, store

SUPPORTED_WIDTHS = (16, 24, 32)
_CHUNK_SIZE, _SUM_WIDTH = 64, 32
_LANES = (0,) * _SUM_WIDTH
"""The accumulator width for all tables, because LLVM scalarizes a loop-carried vector of 24 lanes."""


def matmul(
    table: NDArray[np.float32], matrix: NDArray[np.float32], out: NDArray[np.float32], thread_count: int
) -> None:
    """Write `table @ matrix`, for a square matrix."""
    padded_rows = np.zeros((len(matrix), _SUM_WIDTH), np.float32)
    padded_rows[:, : len(matrix)] = matrix
    map_row_blocks(_matmul, thread_count, table, out, shared=(padded_rows,))


def sum_outer_products(left: NDArray[np.float32], right: NDArray[np.float32], thread_count: int) -> NDArray[np.float32]:
    """`left.T @ right`."""
    return np.sum(map_row_blocks(_sum_outer_products, thread_count, left, right), axis=0)[:, : left.shape[1]]


@helper
def _add_products(sums: Any, factors: Any, stride: int, padded_rows: Any, row_count: int) -> None:
    """Add the sum over i of `factors[k][i * stride] * padded_rows[i]` to row k of `sums`.

    Four accumulators hide the latency.
    """
    a, b = load(sums, 0, _LANES), load(sums, _SUM_WIDTH, _LANES)
    c, d = load(sums, 2 * _SUM_WIDTH, _LANES), load(sums, 3 * _SUM_WIDTH, _LANES)
    for i in range(row_count):
        padded_row, offset = load(padded_rows, i * _SUM_WIDTH, _LANES), i * stride
        a, b = a + factors[0][offset] * padded_row, b + factors[1][offset] * padded_row
        c, d = c + factors[2][offset] * padded_row, d + factors[3][offset] * padded_row
    store(sums, 0, a)
    store(sums, _SUM_WIDTH, b)
    store(sums, 2 * _SUM_WIDTH, c)
    store(sums, 3 * _SUM_WIDTH, d)


@kernel
def _matmul(table: Any, out: Any, padded_rows: Any, lanes: Any) -> Any:
    width, last, scratch = len(lanes), len(table) - 1, np.zeros((4, _SUM_WIDTH), np.float32)
    source, sums = get_pointer(table), get_pointer(scratch)
    for row in range(0, len(table), 4):
        rows = row * width, min(row + 1, last) * width, min(row + 2, last) * width, min(row + 3, last) * width
        first, second = simd.offset_pointer(source, rows[0]), simd.offset_pointer(source, rows[1])
        factors = first, second, simd.offset_pointer(source, rows[2]), simd.offset_pointer(source, rows[3])
        _add_products(sums, factors, 1, get_pointer(padded_rows), width)
        for k in range(4):
            store(get_pointer(out), rows[k], load(sums, k * _SUM_WIDTH, lanes))
            store(sums, k * _SUM_WIDTH, simd.zeros(_LANES))
    return scratch  # Keeps `scratch` alive: Numba frees an array that only raw pointers refer to.


@kernel
def _sum_outer_products(left: Any, right: Any, lanes: Any) -> Any:
    width = len(lanes)
    scratch = np.zeros((width + _CHUNK_SIZE, _SUM_WIDTH), np.float32)
    padded_rows = simd.offset_pointer(get_pointer(scratch), width * _SUM_WIDTH)
    for first in range(0, len(left), _CHUNK_SIZE):
        row_count = min(_CHUNK_SIZE, len(left) - first)
        for row in range(row_count):
            store(padded_rows, row * _SUM_WIDTH, load(get_pointer(right), (first + row) * width, lanes))
        for channel in range(0, width, 4):
            left_rows = simd.offset_pointer(get_pointer(left), first * width + channel)
            factors = (
                left_rows,
                simd.offset_pointer(left_rows, 1),
                simd.offset_pointer(left_rows, 2),
                simd.offset_pointer(left_rows, 3),
            )
            _add_products(
                simd.offset_pointer(get_pointer(scratch), channel * _SUM_WIDTH), factors, width, padded_rows, row_count
            )
    return scratch[:width]
