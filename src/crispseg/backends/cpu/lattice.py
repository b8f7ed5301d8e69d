"""The permutohedral lattice on the CPU: construction, blur and normalization, partition by partition."""

from functools import cache, partial
from hashlib import shake_128
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Features, Lattice, SparseOperator
from crispseg.backends.cpu.buffer_pool import allocate_table, empty
from crispseg.core.limits import check_limit
from crispseg.kernels import blur
from crispseg.kernels import lattice as kernels
from crispseg.kernels.row_ops import get_row_layout
from crispseg.utils.parallel import ScratchPool, map_parallel

_MIN_PARALLEL_ROWS = 1 << 16
_MAX_ROWS = (1 << 30) - 1
_EMPTY = np.empty(0, np.float32)


class LatticeAdjacency(NamedTuple):
    duplicates: NDArray[np.int32]
    runs: NDArray[np.int32]
    axis_bounds: NDArray[np.int64]


def build_lattice(features: Features, partition_bounds: NDArray[np.int64], thread_count: int) -> Lattice:
    """Each partition has its own vertex rows, so threads never share a row and the order of summation is fixed."""
    simplex_size = features.dimension_count + 1
    key_steps = _create_key_steps(features.dimension_count + 1)
    bounds = partition_bounds.tolist()
    index, weight = empty((bounds[-1], simplex_size), np.int32), empty((bounds[-1], simplex_size))
    values, strides = _get_strided_values(features)
    kernel_arguments = (*_pack_positions(features), values, (*strides, features.sigmas)), features.scales, key_steps
    kernel = kernels.find_simplices[values.dtype.name]

    shapes = kernels.get_scratch_shapes(max(end - begin for begin, end in pairwise(bounds)), simplex_size)
    scratch_pool = ScratchPool(lambda: tuple(empty(*shape) for shape in shapes))

    def find_partition_simplices(partition: int) -> Any:
        pixels, scratch = slice(bounds[partition], bounds[partition + 1]), scratch_pool.acquire()
        scratch[0][:] = 0
        keys = scratch[-1][
            : 1 + kernel(bounds[partition], *kernel_arguments, scratch, index[pixels], weight[pixels])
        ].copy()
        scratch_pool.release(scratch)
        return keys

    partition_keys = map_parallel(find_partition_simplices, len(bounds) - 1, thread_count)
    first_rows = list(accumulate(map(len, partition_keys), initial=0))
    check_limit(first_rows[-1], _MAX_ROWS, "lattice vertices", "Use larger sigmas, fewer channels or smaller tiles.")
    keys = (
        partition_keys[0]
        if len(partition_keys) == 1
        else np.concatenate(partition_keys, out=empty((first_rows[-1],), np.int64))
    )
    partition_rows = np.array(first_rows, np.int32)
    partition_keys.clear()
    operator = SparseOperator(index, weight, len(keys), partition_rows=partition_rows, bound=1.0)
    return Lattice(
        operator,
        _build_adjacency(keys, partition_rows, key_steps, thread_count if len(keys) > _MIN_PARALLEL_ROWS // 8 else 1),
    )


def blur_lattice(lattice: Lattice, table: NDArray[np.float32], thread_count: int) -> None:
    (width, variant, lanes), stage_count = get_row_layout(table.shape[1]), len(lattice.adjacency.axis_bounds) + 2
    kernel, operands = blur.blur_lattice[variant], (table, *lattice.adjacency)
    if thread_count == 1 or len(table) * max(1, width // 8) < _MIN_PARALLEL_ROWS:
        kernel(*operands, 0, stage_count, 0, 1, np.zeros(width, np.float32), lanes)
        return
    for stage in range(stage_count):

        def blur_part(part: int, stage: int = stage) -> None:
            kernel(*operands, stage, stage + 1, part, thread_count, np.zeros(width, np.float32), lanes)

        map_parallel(blur_part, thread_count, thread_count)


def compute_normalization(
    lattice: Lattice, symmetric: bool, partition_bounds: NDArray[np.int64], thread_count: int
) -> tuple[Any, Any]:
    operator, bounds, first_rows = lattice.operator, partition_bounds.tolist(), lattice.operator.partition_rows.tolist()
    table, out = allocate_table(operator.row_count, 1), empty((bounds[-1],))

    def run_partition(is_splat: bool, partition: int) -> None:
        pixels = slice(bounds[partition], bounds[partition + 1])
        partition_table = table[first_rows[partition] : first_rows[partition + 1], 0]
        valid = _EMPTY if operator.scale is None else operator.scale[pixels]
        blur.compute_normalization(
            is_splat,
            partition_table,
            operator.index[pixels],
            operator.weight[pixels],
            valid,
            np.empty(blur.CHUNK_SIZE + 1, np.int32),
            symmetric,
            out[pixels],
        )

    map_parallel(partial(run_partition, True), len(bounds) - 1, thread_count)
    blur_lattice(lattice, table, thread_count)
    map_parallel(partial(run_partition, False), len(bounds) - 1, thread_count)
    return out, table[:, 0]


def _build_adjacency(
    keys: NDArray[np.int64], first_rows: Any, key_steps: NDArray[np.int64], thread_count: int
) -> LatticeAdjacency:
    row_count, hash_bits = len(keys), (3 * len(keys)).bit_length()
    slots, sorted_rows, duplicates = (
        empty(shape, np.int32) for shape in ((1 << hash_bits,), (row_count + 1,), (row_count, 2))
    )
    slots[:], sorted_keys = 0, empty((row_count,), np.int64)
    vertex_count, duplicate_count = kernels.merge_vertices(
        keys, first_rows, slots, hash_bits, sorted_keys, sorted_rows, duplicates
    )
    sorted_keys[vertex_count + 1 :] = 0  # Vector comparisons read past the last key.
    vertices = sorted_keys[: vertex_count + 1], sorted_rows, slots, hash_bits
    runs = empty((len(key_steps), vertex_count + kernels.PREFETCH_DISTANCE + 1), np.int32)
    scratch_shapes = kernels.get_traversal_scratch_shapes(row_count)
    scratch_pool = ScratchPool(lambda: tuple(empty(shape, np.int32) for shape in scratch_shapes))

    def list_runs(axis: int) -> tuple[int, int]:
        length = kernels.list_axis_runs(*vertices, key_steps[axis], scratch := scratch_pool.acquire(), runs[axis])
        scratch_pool.release(scratch)
        return axis * runs.shape[1], axis * runs.shape[1] + length

    return LatticeAdjacency(
        duplicates[:duplicate_count].copy(),
        runs,
        np.array(map_parallel(list_runs, len(key_steps), thread_count), np.int64),
    )


@cache
def _create_key_steps(simplex_size: int) -> NDArray[np.int64]:
    """Return a key's increment along each lattice axis. The axes' directions sum to 0, so the increments do too."""
    key_steps = np.frombuffer(shake_128(b"lattice").digest(8 * simplex_size), "<i8").astype(np.int64)
    key_steps[-1:] = -key_steps[:-1].sum(keepdims=True)
    return key_steps


def _pack_positions(features: Features) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    shape = features.shape
    grid = np.array([(prod(shape[axis + 1 :]), shape[axis]) for axis, _ in features.positions], np.int64)
    positions = np.zeros((len(grid), max(shape)), np.float32)
    for row, (_, axis_positions) in zip(positions, features.positions, strict=True):
        row[: len(axis_positions)] = axis_positions
    return grid.reshape(-1, 2), positions


def _get_strided_values(features: Features) -> tuple[NDArray[Any], tuple[int, int]]:
    """Return a read-only view of the first value and the element strides, so one compiled kernel reads any layout."""
    values = np.zeros((1, 1), np.uint8) if features.values is None else features.values
    values = values if values.flags.aligned else values.copy()
    first = values[0, :1]
    first.flags.writeable = False
    return first, (values.strides[0] // values.itemsize, values.strides[1] // values.itemsize)
