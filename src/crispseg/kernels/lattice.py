"""Construction of the permutohedral lattice (Adams, Baek and Davis, 2010).

A vertex's key is a fixed random linear form of its coordinates, modulo 2**64. It therefore supports any number and
range of features, a step along a lattice axis adds a constant, and its top bits serve as the hash. Vertex indices start
at 1; 0 means "absent".
"""

from typing import Any

import numpy as np

from crispseg.kernels import simd
from crispseg.kernels.compaction import PADDING, list_negative_values
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import get_pointer, int64, load, store

BATCH_SIZE = 256
PREFETCH_DISTANCE = 128
"""The prefetch distance, in entries."""
_LANES, _PROBE_LANES = (0,) * 16, (0,) * 4
_CURSOR_COUNT = 8
_ORIGIN_KEY = 0x2545F4914F6CDD1D
"""Distinguishes the origin's key from the key 0, which means "absent"."""


@helper
def _hash_key(key: int, hash_bits: int) -> int:
    return int64(np.uint64(key) >> np.uint64(64 - hash_bits))


@helper
def _find_slot(slots: Any, hash_bits: int, keys: Any, key: int) -> int:
    """Return the hash table slot that holds `key`, or the empty slot at which linear probing stops."""
    slot = _hash_key(key, hash_bits)
    # `&` instead of `and` gives one rarely taken branch instead of two unpredictable ones.
    while (slots[slot] != 0) & (keys[slots[slot]] != key):
        slot = (slot + 1) & ((1 << hash_bits) - 1)
    return slot


@helper
def _read_features(
    out: Any, first_pixel: int, pixel_count: int, grid: Any, positions: Any, values: Any, channel_layout: Any
) -> None:
    """Write feature t of each pixel to row t of `out`: the positions, then the values divided by their sigmas."""
    for axis in range(len(grid)):
        stride, size = grid[axis, 0], grid[axis, 1]
        row = simd.offset_pointer(out, axis * BATCH_SIZE)
        axis_positions = simd.offset_pointer(get_pointer(positions), axis * positions.shape[1])
        done_count = 0
        while done_count < pixel_count:
            coordinate = (first_pixel + done_count) // stride % size
            if stride == 1:
                run_length = min(pixel_count - done_count, size - coordinate)
                for i in range(run_length):
                    row[done_count + i] = axis_positions[coordinate + i]
            else:
                run_length = min(pixel_count - done_count, stride - (first_pixel + done_count) % stride)
                position = axis_positions[coordinate]
                for i in range(run_length):
                    row[done_count + i] = position
            done_count += run_length
    pixel_stride, channel_stride, sigmas = channel_layout
    for channel in range(len(sigmas)):
        row, sigma = simd.offset_pointer(out, (len(grid) + channel) * BATCH_SIZE), sigmas[channel]
        source = simd.offset_pointer(get_pointer(values), first_pixel * pixel_stride + channel * channel_stride)
        for i in range(pixel_count):
            row[i] = np.float32(source[i * pixel_stride])
        for i in range(BATCH_SIZE):
            row[i] /= sigma


@helper
def _compute_barycentric_weights(dimension_count: int, scales: Any, key_steps: Any, work: Any, buffers: Any) -> None:
    """Find the enclosing simplex of a vector of pixels.

    Writes the first vertex's key, and each vertex's barycentric weight and the lattice axis that leads to the next.

    The float32 operations and their order match pydensecrf's, because rounding decides the simplex of a point on a
    face.
    """
    (features, barycentric, axes, first_keys), lane_count = buffers, len(_LANES)
    vertex_count, zero, one = np.float32(dimension_count + 1), simd.zeros(_LANES), np.float32(1)
    remainder, nearest = work, simd.offset_pointer(work, (dimension_count + 1) * lane_count)
    scaled_remainder = simd.offset_pointer(nearest, (dimension_count + 1) * lane_count)
    rank = simd.offset_pointer(nearest, 2 * (dimension_count + 1) * lane_count)
    # Elevate the features into the hyperplane H_d, and round to the nearest remainder-0 lattice point.
    total = coordinate_sum = zero
    for j in range(dimension_count, -1, -1):
        scaled = simd.multiply_unfused(scales[j - 1], load(features, (j - 1) * BATCH_SIZE, _LANES)) if j else zero
        elevated, total = total - simd.multiply_unfused(np.float32(j), scaled), total + scaled
        rounded = simd.rint(simd.multiply_unfused(one / vertex_count, elevated))
        store(remainder, j * lane_count, elevated - simd.multiply_unfused(vertex_count, rounded))
        store(nearest, j * lane_count, rounded)
        coordinate_sum = coordinate_sum + rounded
    # Rank the remainders to identify the simplex, and move points that were rounded off the hyperplane back onto it.
    key = simd.full(_ORIGIN_KEY, _LANES)
    for j in range(dimension_count + 1):
        own_remainder, own_rank = load(remainder, j * lane_count, _LANES), coordinate_sum
        for other in range(j):
            own_rank = simd.where(
                own_remainder <= load(remainder, other * lane_count, _LANES), one + own_rank, own_rank
            )
        for other in range(j + 1, dimension_count + 1):
            own_rank = simd.where(own_remainder < load(remainder, other * lane_count, _LANES), one + own_rank, own_rank)
        wrap = simd.where(zero > own_rank, one + zero, simd.where(vertex_count <= own_rank, -one + zero, zero))
        store(
            scaled_remainder,
            j * lane_count,
            simd.multiply_unfused(one / vertex_count, own_remainder - vertex_count * wrap),
        )
        store(rank, j * lane_count, own_rank + vertex_count * wrap)
        # The remainder-0 vertex's coordinates sum to 0, so only this part of the linear form remains.
        key = key - key_steps[j] * simd.to_int64(load(nearest, j * lane_count, _LANES) + wrap)
    # The barycentric weights are the differences of the sorted remainders.
    store(first_keys, 0, key)
    smallest_remainder = previous_remainder = zero
    for vertex in range(dimension_count + 1):
        remainder_at_rank, axis = previous_remainder, zero
        for j in range(dimension_count + 1):
            is_next = np.float32(dimension_count - vertex) == load(rank, j * lane_count, _LANES)
            remainder_at_rank = simd.where(is_next, load(scaled_remainder, j * lane_count, _LANES), remainder_at_rank)
            axis = simd.where(is_next, simd.full(np.float32(j), _LANES), axis)
        store(barycentric, vertex * lane_count, simd.maximum(remainder_at_rank - previous_remainder, zero))
        store(axes, vertex * lane_count, simd.to_int64(axis))
        previous_remainder, smallest_remainder = remainder_at_rank, smallest_remainder if vertex else remainder_at_rank
    store(barycentric, 0, simd.maximum(one + (smallest_remainder - previous_remainder), zero))


@helper
def _rehash_keys(slots: Any, hash_bits: int, keys: Any, count: int) -> None:
    for slot in range(1 << hash_bits):
        slots[slot] = 0
    for vertex in range(1, count + 1):
        slots[_find_slot(slots, hash_bits, keys, keys[vertex])] = vertex


@helper
def _compute_entries(
    pixel_count: int, dimension_count: int, scales: Any, key_steps: Any, buffers: Any, keys: Any, weights: Any
) -> None:
    """Write the keys and barycentric weights of the simplex vertices of a batch of pixels, pixel by pixel."""
    features, barycentric, work, axes, first_keys = buffers
    simplex_size = dimension_count + 1
    for first in range(0, pixel_count, len(_LANES)):
        vectors = simd.offset_pointer(features, first), barycentric, axes, first_keys
        _compute_barycentric_weights(dimension_count, scales, key_steps, work, vectors)
        for lane in range(min(len(_LANES), pixel_count - first)):
            key, entry = first_keys[lane], (first + lane) * simplex_size
            simd.prefetch(weights, entry + BATCH_SIZE * simplex_size)
            for vertex in range(simplex_size):
                keys[entry + vertex], weights[entry + vertex] = key, barycentric[vertex * len(_LANES) + lane]
                key += key_steps[axes[vertex * len(_LANES) + lane]]


@helper
def _insert_keys(
    keys: Any, key_count: int, table: Any, hash_bits: int, vertex_keys: Any, vertex_count: int, misses: Any, out: Any
) -> int:
    """Write the vertex of each key, adding those that are new, and return the new vertex count.

    The first pass lists the keys that are not in their home slots, so that no branch depends on a load.
    """
    for entry in range(key_count):
        vertex = table[_hash_key(keys[entry], hash_bits)]
        out[entry] = vertex if vertex_keys[vertex] == keys[entry] else -1
    for miss in range(list_negative_values(out, key_count, int64(0), misses)):
        key = keys[misses[miss]]
        slot = _find_slot(table, hash_bits, vertex_keys, key)
        is_new = table[slot] == 0
        vertex_count += is_new
        table[slot] = out[misses[miss]] = vertex = table[slot] + vertex_count * is_new
        vertex_keys[vertex] = key
    return vertex_count


@kernel
def find_simplices(
    first_pixel: int, source: Any, scales: Any, key_steps: Any, scratch: Any, index: Any, weight: Any
) -> int:
    """Write the simplex vertices and barycentric weights of one partition's pixels, and return its vertex count.

    `scratch` holds the arrays that `get_scratch_shapes` describes. The last of them receives the vertices' keys.
    """
    grid, positions, values, channel_layout = source
    float_scratch, key_scratch, slots, keys = scratch
    pixel_count, simplex_size = index.shape
    features = get_pointer(float_scratch[0])
    batch_keys, work = get_pointer(key_scratch[0]), get_pointer(key_scratch[1])
    buffers = (
        features,
        get_pointer(float_scratch[1]),
        get_pointer(float_scratch[2]),
        simd.offset_pointer(work, len(_LANES)),
        work,
    )
    table = get_pointer(slots)
    vertex_keys = get_pointer(keys)
    vertex_count, hash_bits, vertex_keys[0] = int64(0), int64(1), 0
    for batch_start in range(0, pixel_count, BATCH_SIZE):
        batch_size = min(BATCH_SIZE, pixel_count - batch_start)
        _read_features(features, first_pixel + batch_start, batch_size, grid, positions, values, channel_layout)
        weights = simd.offset_pointer(get_pointer(weight), batch_start * simplex_size)
        if simplex_size == 6:  # A constant dimension lets the compiler unroll the loops for RGB images.
            _compute_entries(
                batch_size, int64(5), get_pointer(scales), get_pointer(key_steps), buffers, batch_keys, weights
            )
        else:
            _compute_entries(
                batch_size, simplex_size - 1, get_pointer(scales), get_pointer(key_steps), buffers, batch_keys, weights
            )
        # Each collision costs a branch misprediction, so the load factor is low. Large tables are denser, to fit the
        # cache.
        if (
            vertex_count << (4 if hash_bits < 18 else 2)
        ) + 2 * batch_size * simplex_size >= 1 << hash_bits and 2 << hash_bits <= len(slots):
            while (
                vertex_count << (5 if hash_bits < 18 else 2)
            ) + 4 * batch_size * simplex_size >= 1 << hash_bits and 2 << hash_bits <= len(slots):
                hash_bits += 1
            _rehash_keys(table, hash_bits, vertex_keys, vertex_count)
        vertices = simd.offset_pointer(get_pointer(index), batch_start * simplex_size)
        vertex_count = _insert_keys(
            batch_keys,
            batch_size * simplex_size,
            table,
            hash_bits,
            vertex_keys,
            vertex_count,
            get_pointer(key_scratch[1].view(np.int32)),
            vertices,
        )
    return vertex_count


def get_scratch_shapes(pixel_count: int, simplex_size: int) -> tuple[tuple[tuple[int, ...], Any], ...]:
    """Return the shapes and dtypes of the worst-case scratch arrays of `find_simplices`.

    Most pages are never touched.
    """
    max_vertex_count = pixel_count * simplex_size + 1
    slot_count = 2 << max_vertex_count.bit_length()
    return (
        ((3, simplex_size * BATCH_SIZE), np.float32),
        ((2, simplex_size * BATCH_SIZE), np.int64),
        ((slot_count,), np.int32),
        ((max_vertex_count,), np.int64),
    )


@kernel
def merge_vertices(
    keys: Any, partition_rows: Any, slots: Any, hash_bits: int, sorted_keys: Any, sorted_rows: Any, duplicates: Any
) -> Any:
    """Number the distinct vertices in hash order, and pair each duplicate row with the first row that has its key.

    `partition_rows` holds each partition's row 0, which is not a vertex. Returns the counts of vertices and of
    duplicates.
    """
    table = get_pointer(slots)
    vertex_keys = get_pointer(keys)
    pairs = get_pointer(duplicates)
    rows = get_pointer(sorted_rows)
    duplicate_count = 0
    for partition in range(len(partition_rows) - 1):
        for row in range(partition_rows[partition] + 1, partition_rows[partition + 1]):
            simd.prefetch_to_l2(table, _hash_key(vertex_keys[min(row + PREFETCH_DISTANCE, len(keys) - 1)], hash_bits))
            slot = _find_slot(table, hash_bits, vertex_keys, vertex_keys[row])
            is_new = table[slot] == 0
            table[slot] = owner = row if is_new else table[slot]
            pairs[2 * duplicate_count], pairs[2 * duplicate_count + 1] = row, owner
            duplicate_count += 1 - is_new
    vertex_count, rows[0] = 0, 0
    for slot in range(len(slots)):
        rows[vertex_count + 1] = row = table[slot]
        vertex_count += row != 0
        table[slot] = vertex_count * (row != 0)
    for vertex in range(vertex_count + 1):
        get_pointer(sorted_keys)[vertex] = vertex_keys[rows[vertex]]
    return vertex_count, duplicate_count


@helper
def _find_vertex(table: Any, hash_bits: int, sorted_keys: Any, key: int) -> int:
    """Return the vertex with `key` in the hash table of `merge_vertices`, or 0.

    Consecutive slots hold consecutive vertices, so one vector comparison replaces the first probes.
    """
    slot, slot_count = _hash_key(key, hash_bits), 1 << hash_bits
    vertex, end_slot = table[slot], slot + len(_PROBE_LANES)
    if end_slot >= slot_count or table[end_slot] == vertex + len(_PROBE_LANES):
        return int64(table[_find_slot(table, hash_bits, sorted_keys, key)])
    matches = simd.to_bit_mask(key == load(sorted_keys, vertex, _PROBE_LANES))
    return int64((vertex + simd.count_set_bits(matches - 1)) * (matches != 0))


@helper
def _traverse_runs(heads: Any, run_count: int, successors: Any, visits: Any, out: Any) -> int:
    """List the runs that start at a batch of head vertices, and return the list's length.

    Several cursors advance in lockstep so that their loads overlap. Each takes the next head when its run ends.
    """
    for cursor in range(_CURSOR_COUNT):
        visits[cursor] = 0
    offset, head, is_running = 0, 0, True
    while is_running:
        is_running = False
        for visit in range(offset, offset + _CURSOR_COUNT):
            successor = successors[visits[visit]]
            takes_head = (successor == 0) & (head < run_count)
            visits[visit + _CURSOR_COUNT] = row = successor + takes_head * heads[head]
            visits[visit] = 2 * visits[visit] + (successor != 0)
            head, is_running = head + takes_head, is_running | (row != 0)
        offset += _CURSOR_COUNT
    length = 0
    for cursor in range(_CURSOR_COUNT):
        visit = cursor + _CURSOR_COUNT
        while visits[visit]:
            out[length] = visits[visit]
            length, visit = length + 1, visit + _CURSOR_COUNT
    return length


def get_traversal_scratch_shapes(row_count: int) -> tuple[tuple[int, ...], ...]:
    """Return the shapes of the worst-case int32 scratch arrays of `list_axis_runs`. Most pages are never touched."""
    return (2, row_count + PADDING), (_CURSOR_COUNT * (row_count + 2) + BATCH_SIZE,)


@kernel
def list_axis_runs(keys: Any, rows: Any, slots: Any, hash_bits: int, key_step: int, scratch: Any, out: Any) -> int:
    """List the runs of adjacent vertices along one lattice axis, and return the list's length.

    An entry is `2 * row`, plus 1 if the run continues. Isolated vertices are omitted, because the blur leaves them
    unchanged. Sorted keys plus a constant step remain sorted, so the hash table is read sequentially.
    """
    vertex_keys, vertex_rows, row_count = get_pointer(keys), get_pointer(rows), scratch[0].shape[1] - PADDING
    successors, heads, visits = get_pointer(scratch[0][0]), get_pointer(scratch[0][1]), get_pointer(scratch[1])
    has_predecessor = get_pointer(scratch[1][BATCH_SIZE:].view(np.uint8))
    for row in range(row_count):
        successors[row], has_predecessor[row] = 0, 0
    for first in range(1, len(keys), BATCH_SIZE):
        count = min(BATCH_SIZE, len(keys) - first)
        for i in range(count):
            key = vertex_keys[first + i] + key_step
            visits[i] = vertex_rows[_find_vertex(get_pointer(slots), hash_bits, vertex_keys, key)]
        next_row, next_successor = vertex_rows[first], visits[0]
        for i in range(count):
            row, successor, next_row, next_successor = (
                next_row,
                next_successor,
                vertex_rows[first + i + 1],
                visits[i + 1],
            )
            successors[row], has_predecessor[successor] = successor, 1
    for row in range(row_count):
        heads[row] = -np.int32((successors[row] != 0) & (has_predecessor[row] == 0))
    head_count, length = list_negative_values(heads, row_count, int64(0), heads), 0
    for first in range(0, head_count, BATCH_SIZE):
        batch, runs = simd.offset_pointer(heads, first), simd.offset_pointer(get_pointer(out), length)
        length += _traverse_runs(batch, min(BATCH_SIZE, head_count - first), successors, visits, runs)
    for offset in range(length, length + PREFETCH_DISTANCE + 1):
        get_pointer(out)[offset] = 0
    return length
