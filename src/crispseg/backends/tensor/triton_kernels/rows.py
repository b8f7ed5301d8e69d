"""Operations on the rows of tables, outside the fused step. Each matches the `TorchOps` method of the same name."""

import triton
import triton.language as tl


@triton.jit
def gather_weighted_sum(
    out: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    base: tl.tensor,
    total_row_count: tl.tensor,
    row_count: tl.tensor,
    table_row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRIES_PER_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    block_count = tl.cdiv(WIDTH, BLOCK_WIDTH)
    out_row = (tl.program_id(0) // block_count).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = (tl.program_id(0) % block_count).to(tl.int64) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    row_mask = out_row < total_row_count
    row = out_row % row_count
    first_table_row = out_row // row_count * table_row_count
    mask = row_mask[:, None] & (channel < WIDTH)[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    for entry in range(ENTRIES_PER_ROW):
        source = first_table_row + tl.load(index + row * ENTRIES_PER_ROW + entry)
        entry_weight = tl.load(weight + row * ENTRIES_PER_ROW + entry)
        total += entry_weight[:, None] * tl.load(table + source[:, None] * WIDTH + channel[None, :], mask, 0.0)
    if scale is not None:
        total *= tl.load(scale + row)[:, None]
    if gain is not None:
        total *= tl.load(gain + channel, channel < WIDTH, 0.0)[None, :]
    offset = out_row[:, None] * WIDTH + channel[None, :]
    if base is not None:
        total += tl.load(base + offset, mask, 0.0)
    tl.store(out + offset, total, mask)


@triton.jit
def scatter_weighted_sum(
    table: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ENTRIES_PER_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    block_count = tl.cdiv(WIDTH, BLOCK_WIDTH)
    row = (tl.program_id(0) // block_count).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = (tl.program_id(0) % block_count) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    row_mask = row < row_count
    mask = row_mask[:, None] & (channel < WIDTH)
    row_values = tl.load(values + row[:, None] * WIDTH + channel, mask, 0.0)
    if scale is not None:
        row_values *= tl.load(scale + row, row_mask, 0.0)[:, None]
    for entry in range(ENTRIES_PER_ROW):
        target = tl.load(index + row * ENTRIES_PER_ROW + entry, row_mask, 0).to(tl.int64)[:, None]
        entry_weight = tl.load(weight + row * ENTRIES_PER_ROW + entry, row_mask, 0.0)[:, None]
        tl.atomic_add(table + target * WIDTH + channel, row_values * entry_weight, mask, sem="relaxed")


@triton.jit
def compare_rows(
    out: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    index: tl.tensor,
    row_count: tl.tensor,
    DISTANCE: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRIES_PER_ROW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = row < row_count
    for entry in range(ENTRIES_PER_ROW):
        source = tl.load(index + row * ENTRIES_PER_ROW + entry, row_mask, 0).to(tl.int64)
        total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
        for first in range(0, WIDTH, BLOCK_WIDTH):
            channel = (first + tl.arange(0, BLOCK_WIDTH))[None, :]
            mask = row_mask[:, None] & (channel < WIDTH)
            row_values = tl.load(values + row[:, None] * WIDTH + channel, mask, 0.0)
            other = tl.load(table + source[:, None] * WIDTH + channel, mask, 0.0)
            total += (row_values - other) * (row_values - other) if DISTANCE else row_values * other
        tl.store(out + row * ENTRIES_PER_ROW + entry, tl.sum(total, 1), row_mask)


@triton.jit
def transform_rows(
    out: tl.tensor,
    table: tl.tensor,
    matrix: tl.tensor,
    floor: tl.tensor,
    used_row_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Fill the used rows: `matmul` with a `matrix`, `compute_log_ratio` with a `floor`, zeros without a `table`."""
    end, start = tl.load(used_row_count), tl.program_id(0) * BLOCK_ROWS
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    while start < end:
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        offset, mask = row.to(tl.int64) * WIDTH + channel, (row < end) & (channel < WIDTH)
        values = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
        if table is not None:
            values = tl.load(table + offset, mask, 0.0)
        if matrix is not None:
            matrix_row = tl.arange(0, BLOCK_WIDTH)[:, None]
            factors = tl.load(matrix + matrix_row * WIDTH + channel, (matrix_row < WIDTH) & (channel < WIDTH), 0.0)
            values = tl.dot(values, factors, input_precision="ieee")
        if floor is not None:
            values = tl.log(values / (tl.sum(values, 1)[:, None] * floor + 1e-20) + 1)
        tl.store(out + offset, values, mask)
        start += tl.num_programs(0) * BLOCK_ROWS


@triton.jit
def to_rows(
    table: tl.tensor,
    planes: tl.tensor,
    inverse_temperature: tl.tensor,
    bias: tl.tensor,
    min_logit: tl.tensor,
    padding: tl.tensor,
    pixel_count: tl.tensor,
    label_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """With a `bias`, this is `create_unary_table`."""
    row_offset, plane_offset, is_inside, channel = _locate_block(
        pixel_count, label_count, WIDTH, BLOCK_ROWS, BLOCK_WIDTH
    )
    values = tl.load(planes + plane_offset, is_inside & (channel < label_count), 0.0)
    if bias is not None:
        values = tl.where(values < min_logit, min_logit, values)  # Unlike `tl.maximum`, this keeps NaN.
        values = values * tl.load(inverse_temperature) + tl.load(bias + channel, channel < label_count, 0.0)
    tl.store(table + row_offset, tl.where(channel < label_count, values, padding), is_inside & (channel < WIDTH))


@triton.jit
def to_planes(
    planes: tl.tensor,
    table: tl.tensor,
    pixel_count: tl.tensor,
    label_count: tl.tensor,
    LOG_SOFTMAX: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Transpose the first `label_count` channels."""
    row_offset, plane_offset, is_inside, channel = _locate_block(
        pixel_count, label_count, WIDTH, BLOCK_ROWS, BLOCK_WIDTH
    )
    values = tl.load(table + row_offset, is_inside & (channel < WIDTH), 0.0)
    if LOG_SOFTMAX:
        values = tl.where(channel < label_count, values, -float("inf"))
        values -= tl.max(values, 1)[:, None]
        values -= tl.log(tl.sum(tl.exp(values), 1))[:, None]
    tl.store(planes + plane_offset, values, is_inside & (channel < label_count))


@triton.jit
def _locate_block(
    pixel_count: tl.tensor,
    label_count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> tl.tuple:
    """Return this program's offsets in a (B * N, WIDTH) table and in (B, L, N) planes, its pixel mask and channels."""
    block_count = tl.cdiv(pixel_count, BLOCK_ROWS)
    image = (tl.program_id(0) // block_count).to(tl.int64)
    pixel = tl.program_id(0) % block_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    row_offset = (image * pixel_count + pixel) * WIDTH + channel
    return row_offset, (image * label_count + channel) * pixel_count + pixel, pixel < pixel_count, channel
