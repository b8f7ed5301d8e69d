"""The fused mean-field step: slice, softmax and splat in one pass over the pixels.

A program processes `RUN_COUNT` runs of `RUN_LENGTH` consecutive pixels. Entry k of consecutive pixels mostly refers to
the same table row, so each run sums its contributions in registers, and adds them atomically only when the row changes.

An operator is a tuple (table, index, weight, table rows per image). Its format is a pair of constants: its entries per
pixel, and whether the images share `index` and `weight`, in which case each has its own range of table rows.
"""

# Triton unrolls loops over tuples, whose length therefore changes.
# mypy: disable-error-code="assignment, var-annotated, misc"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pixel_count", "label_count"])
def run_step(
    out: tl.tensor,
    argmax: tl.tensor,
    base: tl.tensor,
    marginals: tl.tensor,
    slices: tl.tuple,
    gains: tl.tuple,
    splats: tl.tuple,
    pixel_count: tl.tensor,
    label_count: tl.tensor,
    SLICE_FORMATS: tl.constexpr,
    SPLAT_FORMATS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    RUN_COUNT: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
) -> None:
    """Add the slices to `base`, then apply the softmax, or its backward pass at `marginals`, and splat the result."""
    block_count = tl.cdiv(pixel_count, RUN_COUNT * RUN_LENGTH)
    image = (tl.program_id(0) // block_count).to(tl.int64)
    first_pixel = (tl.program_id(0) % block_count * RUN_COUNT + tl.arange(0, RUN_COUNT)) * RUN_LENGTH
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    zeros = tl.zeros((RUN_COUNT, BLOCK_WIDTH), tl.float32)
    sums = ()
    for number in tl.static_range(len(splats)):
        sums += (_repeat_value(zeros, SPLAT_FORMATS[number][0]),)

    for step in range(RUN_LENGTH):
        # Pixels past the end repeat the last pixel, and are neither stored nor splatted.
        is_inside, pixel = first_pixel + step < pixel_count, tl.minimum(first_pixel + step, pixel_count - 1)
        row = image * pixel_count + pixel
        offset, values = row[:, None] * WIDTH + channel, zeros
        if base is not None:
            values = tl.load(base + offset, channel < WIDTH, 0.0)
        for number in tl.static_range(len(slices)):
            operator_row = pixel if SLICE_FORMATS[number][1] else row
            sliced = _slice_table(slices[number], image, operator_row, channel, SLICE_FORMATS[number][0], WIDTH)
            values += sliced * tl.load(gains[number] + channel, channel < WIDTH, 0.0)
        if argmax is not None:
            best = tl.argmax(tl.where(channel < label_count, values, -float("inf")), 1)
            tl.store(argmax + row, best.to(tl.int64), is_inside)
        if SOFTMAX:
            values = tl.where(channel < WIDTH, values, -float("inf"))
            values = tl.exp(values - tl.max(values, 1)[:, None])
            values *= (1.0 / tl.sum(values, 1))[:, None]
        if marginals is not None:
            probabilities = tl.load(marginals + offset, channel < WIDTH, 0.0)
            values = probabilities * (values - tl.sum(probabilities * values, 1)[:, None])
        if out is not None:
            tl.store(out + offset, values, is_inside[:, None] & (channel < WIDTH))
        has_next = (pixel + 1 < pixel_count) & (step + 1 < RUN_LENGTH)
        next_sums = ()
        for number in tl.static_range(len(splats)):
            operator_row = pixel if SPLAT_FORMATS[number][1] else row
            next_sums += (
                _splat_values(sums[number], values, splats[number], image, operator_row, is_inside, has_next, WIDTH),
            )
        sums = next_sums


@triton.jit
def _repeat_value(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def _slice_table(
    operator: tl.tuple,
    image: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    ENTRY_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    table, index, weight, image_row_count = operator
    table += image * image_row_count * WIDTH
    first_entry, total = row.to(tl.int64) * ENTRY_COUNT, 0.0
    for entry in tl.static_range(ENTRY_COUNT):
        source = tl.load(index + first_entry + entry).to(tl.int64)
        values = tl.load(table + source[:, None] * WIDTH + channel, channel < WIDTH, 0.0)
        total += tl.load(weight + first_entry + entry)[:, None] * values
    return total


@triton.jit
def _splat_values(
    sums: tl.tuple,
    values: tl.tensor,
    operator: tl.tuple,
    image: tl.tensor,
    row: tl.tensor,
    is_inside: tl.tensor,
    has_next: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Add `values` to the sum of each entry, and move a sum to the table if the next pixel has another row."""
    table, index, weight, image_row_count = operator
    table += image * image_row_count * WIDTH
    first_entry, channel = row.to(tl.int64) * len(sums), tl.arange(0, values.shape[1])[None, :]
    # No load can be moved above an atomic operation, so all loads come first.
    targets, totals, end_masks = (), (), ()
    for entry in tl.static_range(len(sums)):
        targets += (tl.load(index + first_entry + entry),)
        totals += (sums[entry] + tl.load(weight + first_entry + entry)[:, None] * values,)
        next_target = tl.load(index + first_entry + len(sums) + entry, has_next, -1)
        end_masks += ((is_inside & (next_target != targets[entry]))[:, None],)
    next_sums = ()
    for entry in tl.static_range(len(sums)):
        destination = table + targets[entry].to(tl.int64)[:, None] * WIDTH + channel
        tl.atomic_add(destination, totals[entry], end_masks[entry] & (channel < WIDTH), sem="relaxed")
        next_sums += (tl.where(end_masks[entry], 0.0, totals[entry]),)
    return next_sums
