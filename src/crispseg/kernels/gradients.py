"""Backward kernels and layout conversions for training. Tables have the width of a `RowLayout`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels import simd
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.row_ops import get_row_layout, get_row_width
from crispseg.kernels.simd import get_pointer, load, store
from crispseg.utils.parallel import map_parallel

_ROWS_PER_BLOCK = 1 << 14
_CHUNK_SIZE = 64


def backpropagate_softmax(marginals: NDArray[np.float32], gradient: NDArray[np.float32], thread_count: int) -> None:
    """Convert the gradient of the softmax output `marginals` to the gradient of its logits, in place."""
    map_row_blocks(_backpropagate_softmax, thread_count, marginals, gradient)


def backpropagate_gain(gradient: NDArray[np.float32], table: Any, gain: Any, thread_count: int) -> NDArray[np.float32]:
    """Convert the gradient of `table * gain` to that of `table` in place, and return the gradient of `gain`."""
    return np.sum(map_row_blocks(_backpropagate_gain, thread_count, gradient, table, shared=(gain,)), axis=0)


def compute_entry_products(
    index: Any, values: NDArray[np.float32], table: Any, thread_count: int
) -> NDArray[np.float32]:
    """Return the (N, k) dot products of `values[i]` and `table[index[i, k]]`."""
    out = np.empty(index.shape, np.float32)
    map_row_blocks(_compute_entry_products, thread_count, values, index, out, shared=(table,))
    return out


def map_row_blocks(function: Any, thread_count: int, *arrays: Any, shared: tuple[Any, ...] = ()) -> list[Any]:
    """Run a kernel on fixed blocks of rows, so that sums do not depend on `thread_count`.

    `shared` arrays are not split.
    """
    layout, row_count = get_row_layout(arrays[0].shape[1]), len(arrays[0])
    block_count = max(1, row_count // _ROWS_PER_BLOCK)

    def run_block(block: int) -> Any:
        rows = slice(row_count * block // block_count, row_count * (block + 1) // block_count)
        return function[layout.variant](*(array[rows] for array in arrays), *shared, layout.lanes)

    return map_parallel(run_block, block_count, thread_count)


@helper
def _compute_dot_product(left: Any, right: Any, width: int, lanes: Any) -> Any:
    total = simd.zeros(lanes)
    for block in range(0, width, len(lanes)):
        total = total + load(left, block, lanes) * load(right, block, lanes)
    return simd.group_sum(total, lanes)


@kernel
def _backpropagate_softmax(marginals: Any, gradient: Any, lanes: Any) -> None:
    width = get_row_width(lanes, marginals.shape[1])
    for row in range(len(marginals)):
        row_marginals = simd.offset_pointer(get_pointer(marginals), row * width)
        grad_output = simd.offset_pointer(get_pointer(gradient), row * width)
        mean = simd.repeat(_compute_dot_product(row_marginals, grad_output, width, lanes), lanes)
        for block in range(0, width, len(lanes)):
            store(grad_output, block, load(row_marginals, block, lanes) * (load(grad_output, block, lanes) - mean))


@kernel
def _backpropagate_gain(gradient: Any, table: Any, gain: Any, lanes: Any) -> Any:
    width = get_row_width(lanes, table.shape[1])
    # The sums stay in memory, because LLVM scalarizes a loop-carried vector of 24 lanes.
    sums = np.zeros(width, np.float32)
    for first in range(0, len(table) * width, width):
        for block in range(0, width, len(lanes)):
            grad_output = load(get_pointer(gradient), first + block, lanes)
            values = load(get_pointer(table), first + block, lanes)
            store(get_pointer(sums), block, load(get_pointer(sums), block, lanes) + grad_output * values)
            store(get_pointer(gradient), first + block, grad_output * load(get_pointer(gain), block, lanes))
    return sums


@kernel
def _compute_entry_products(values: Any, index: Any, out: Any, table: Any, lanes: Any) -> None:
    width, entries_per_row = get_row_width(lanes, values.shape[1]), index.shape[1]
    for row in range(len(values)):
        row_values = simd.offset_pointer(get_pointer(values), row * width)
        for entry in range(row * entries_per_row, (row + 1) * entries_per_row):
            store(
                get_pointer(out),
                entry,
                _compute_dot_product(
                    row_values, simd.offset_pointer(get_pointer(table), get_pointer(index)[entry] * width), width, lanes
                ),
            )


@kernel
def to_rows(planes: Any, table: Any, padding: Any) -> None:
    """Transpose (L, N) planes into rows, and fill the remaining channels with `padding`."""
    pixel_count, width = table.shape
    for first in range(0, pixel_count, _CHUNK_SIZE):
        chunk_size, rows = min(_CHUNK_SIZE, pixel_count - first), simd.offset_pointer(get_pointer(table), first * width)
        for offset in range(chunk_size * width):
            rows[offset] = padding
        for label in range(len(planes)):
            plane = simd.offset_pointer(get_pointer(planes), label * pixel_count + first)
            for i in range(chunk_size):
                rows[i * width + label] = plane[i]


@kernel
def to_planes(table: Any, planes: Any) -> None:
    pixel_count, width = table.shape
    for first in range(0, pixel_count, _CHUNK_SIZE):
        rows = simd.offset_pointer(get_pointer(table), first * width)
        for label in range(len(planes)):
            plane = simd.offset_pointer(get_pointer(planes), label * pixel_count + first)
            for i in range(min(_CHUNK_SIZE, pixel_count - first)):
                plane[i] = rows[i * width + label]
