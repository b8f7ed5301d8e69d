"""Construction and blur of the permutohedral lattice. The vertex count stays in device memory.

Vertex keys are stored in an ordered hash table (Amble and Knuth, 1974): along a probe sequence the keys decrease.
Insertion therefore needs only an atomic maximum, which unlike Triton's compare-and-swap can be masked. Each occupied
slot is assigned a table row.
"""

# Triton unrolls loops over tuples, whose length therefore changes.
# mypy: disable-error-code="assignment, var-annotated, misc"

import triton
import triton.language as tl

EMPTY_KEY = tl.constexpr(-(2**63))


@triton.jit
def find_simplices(
    keys: tl.tensor,
    weights: tl.tensor,
    scaled: tl.tensor,
    key_steps: tl.tensor,
    image_keys: tl.tensor,
    row_count: tl.tensor,
    pixel_count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Must be launched without fused multiply-adds, which would move points on a face to the adjacent simplex."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = row < row_count
    elevated, suffix_sum = (), tl.zeros((BLOCK_ROWS,), tl.float32)
    for j in tl.static_range(SIZE - 1, 0, -1):
        feature = tl.load(scaled + (row * 0 + (j - 1)) * row_count + row, mask, 0.0)
        elevated = (suffix_sum - j * feature,) + elevated  # noqa: RUF005
        suffix_sum += feature
    elevated = (suffix_sum,) + elevated  # noqa: RUF005

    nearest, remainders, nearest_sum = (), (), tl.zeros((BLOCK_ROWS,), tl.int32)
    for j in tl.static_range(SIZE):
        nearest += (_round_half_to_even(elevated[j] * (1.0 / SIZE)),)
        remainders += (elevated[j] - nearest[j].to(tl.float32) * SIZE,)
        nearest_sum += nearest[j]

    steps = ()
    for j in tl.static_range(SIZE):
        steps += (tl.load(key_steps + j),)
    key = tl.load(image_keys + row.to(tl.int32) // pixel_count, mask, 0)
    positions, fractions, previous = (), (), tl.zeros((BLOCK_ROWS,), tl.float32)
    for j in tl.static_range(SIZE):
        rank = nearest_sum
        for other in tl.static_range(SIZE):
            precedes = remainders[other] >= remainders[j] if other < j else remainders[other] > remainders[j]
            rank += precedes.to(tl.int32)
        wrap = (rank < 0).to(tl.int32) - (rank >= SIZE).to(tl.int32)
        positions += (SIZE - 1 - rank - wrap * SIZE,)
        fractions += (remainders[j] * (1.0 / SIZE) - wrap.to(tl.float32),)
        key -= (nearest[j] + wrap).to(tl.int64) * steps[j]
        previous = tl.where(positions[j] == SIZE - 1, fractions[j] - 1.0, previous)

    for vertex in tl.static_range(SIZE):
        tl.store(keys + row * SIZE + vertex, key, mask)
        fraction = previous
        for j in tl.static_range(SIZE):
            fraction = tl.where(positions[j] == vertex, fractions[j], fraction)
            key += tl.where(positions[j] == vertex, steps[j], 0)
        tl.store(weights + row * SIZE + vertex, tl.maximum(fraction - previous, 0.0), mask)
        previous = fraction


@triton.jit
def _round_half_to_even(values: tl.tensor) -> tl.tensor:
    floored = tl.floor(values)
    integers = floored.to(tl.int32)
    return integers + ((values - floored > 0.5) | ((values - floored == 0.5) & ((integers & 1) == 1))).to(tl.int32)


@triton.jit
def insert_keys(
    slot_keys: tl.tensor,
    slot_rows: tl.tensor,
    row_slots: tl.tensor,
    vertex_count: tl.tensor,
    keys: tl.tensor,
    key_count: tl.tensor,
    slot_count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Insert the (N, SIZE) `keys`, and number the slots that become occupied from `vertex_count` on."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = entry < key_count
    key = tl.load(keys + entry, mask, 0)
    slot = _hash_key(key, slot_count)
    # Most keys equal the previous pixel's, or are in the table already, and need no atomic operation.
    is_pending = mask & ((entry < SIZE) | (key != tl.load(keys + entry - SIZE, mask & (entry >= SIZE), 0)))
    is_pending &= tl.load(slot_keys + slot, is_pending, 0) != key
    has_occupied = tl.zeros((BLOCK_SIZE,), tl.int32)
    while tl.max(is_pending.to(tl.int32), 0) > 0:
        previous = tl.atomic_max(slot_keys + slot, key, is_pending, sem="relaxed")
        has_occupied |= (is_pending & (previous == EMPTY_KEY)).to(tl.int32)
        is_pending &= (previous != EMPTY_KEY) & (previous != key)
        key = tl.minimum(previous, key)
        slot = tl.where(is_pending, _get_next_slot(slot, slot_count), slot)
    occupied_count = tl.sum(has_occupied, 0)
    if occupied_count > 0:
        row = tl.atomic_add(vertex_count, occupied_count, sem="relaxed") + tl.cumsum(has_occupied, 0) - 1
        tl.store(slot_rows + slot, row, has_occupied > 0)
        tl.store(row_slots + row, slot, has_occupied > 0)


@triton.jit
def find_rows(
    rows: tl.tensor,
    slot_keys: tl.tensor,
    slot_rows: tl.tensor,
    keys: tl.tensor,
    key_count: tl.tensor,
    slot_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = entry < key_count
    tl.store(rows + entry, _find_row(slot_keys, slot_rows, slot_count, tl.load(keys + entry, mask, 0), mask), mask)


@triton.jit
def find_neighbors(
    neighbors: tl.tensor,
    slot_keys: tl.tensor,
    slot_rows: tl.tensor,
    row_slots: tl.tensor,
    vertex_count: tl.tensor,
    key_steps: tl.tensor,
    row_count: tl.tensor,
    slot_count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Fill the (SIZE, row_count, 2) `neighbors`: each vertex's successor and predecessor along each axis, or -1."""
    end, start = tl.load(vertex_count).to(tl.int64) * 2, tl.program_id(0).to(tl.int64) * BLOCK_SIZE
    while start < end:
        entry = start + tl.arange(0, BLOCK_SIZE)
        key = tl.load(slot_keys + tl.load(row_slots + entry // 2, entry < end, 0), entry < end, 0)
        destination = neighbors + entry
        for axis in range(SIZE):
            neighbor_key = key + tl.load(key_steps + axis) * (1 - 2 * (entry % 2))
            tl.store(destination, _find_row(slot_keys, slot_rows, slot_count, neighbor_key, entry < end), entry < end)
            destination += 2 * row_count
        start += tl.num_programs(0) * BLOCK_SIZE


@triton.jit
def _find_row(
    slot_keys: tl.tensor, slot_rows: tl.tensor, slot_count: tl.tensor, key: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    slot = _hash_key(key, slot_count)
    stored = tl.load(slot_keys + slot, mask, 0)
    while tl.max((mask & (stored > key)).to(tl.int32), 0) > 0:
        slot = tl.where(stored > key, _get_next_slot(slot, slot_count), slot)
        stored = tl.load(slot_keys + slot, mask, 0)
    return tl.load(slot_rows + slot, mask & (stored == key), -1)


@triton.jit
def _hash_key(key: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    """Keys are random linear forms, so their high bits are uniform."""
    return (((key >> 33) & 0x7FFFFFFF) * slot_count >> 31).to(tl.int32)


@triton.jit
def _get_next_slot(slot: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    return tl.where(slot + 1 < slot_count, slot + 1, 0)


@triton.jit
def blur_lattice(
    out: tl.tensor,
    table: tl.tensor,
    first_neighbors: tl.tensor,
    second_neighbors: tl.tensor,
    vertex_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Blur along one axis, and then along a second if it is provided, without storing the intermediate table."""
    end, start = tl.load(vertex_count), tl.program_id(0) * BLOCK_ROWS
    channel = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    while start < end:
        row = start + tl.arange(0, BLOCK_ROWS)
        row = tl.where(row < end, row, -1)
        total = _blur_row(table, first_neighbors, row, channel, WIDTH)
        if second_neighbors is not None:
            for side in tl.static_range(2):
                neighbor = tl.load(second_neighbors + 2 * row + side, row >= 0, -1)
                total += 0.5 * _blur_row(table, first_neighbors, neighbor, channel, WIDTH)
        tl.store(out + row.to(tl.int64)[:, None] * WIDTH + channel, total, (row >= 0)[:, None] & (channel < WIDTH))
        start += tl.num_programs(0) * BLOCK_ROWS


@triton.jit
def _blur_row(
    table: tl.tensor, neighbors: tl.tensor, row: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    total = _load_row(table, row, channel, WIDTH)
    for side in tl.static_range(2):
        total += 0.5 * _load_row(table, tl.load(neighbors + 2 * row + side, row >= 0, -1), channel, WIDTH)
    return total


@triton.jit
def _load_row(table: tl.tensor, row: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The row -1 holds zeros."""
    return tl.load(table + row.to(tl.int64)[:, None] * WIDTH + channel, (row >= 0)[:, None] & (channel < WIDTH), 0.0)
