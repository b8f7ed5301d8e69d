"""The 8-connected components of (B, H, W) labels, by a parallel union-find (Komura, 2015).

`parents` starts with the first pixel of each pixel's run along its row. Pixels whose label is -1 have no component.
"""

# Triton unrolls loops over tuples, whose length therefore changes.
# mypy: disable-error-code="assignment, var-annotated, misc"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def link_runs(
    parents: tl.tensor,
    labels: tl.tensor,
    pixel_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Unite each run with the runs of its label that it touches in the row above, at one pixel for each pair."""
    pixel = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    label = tl.load(labels + pixel, pixel < pixel_count, -1)
    neighbors = ()
    for step in tl.static_range(4):  # Above on the left, above, above on the right, and on the left.
        neighbor_label = _load_neighbor(labels, pixel, label >= 0, step // 3 - 1, step % 3 - 1, height, width)
        neighbors += ((neighbor_label == label) & (label >= 0),)
    above_left, above, above_right, left = neighbors
    _unite_sets(parents, pixel, pixel - width - above_left.to(tl.int32), ~left & (above_left | above))
    _unite_sets(parents, pixel, pixel - width + 1, above_right & ~above)


@triton.jit
def _load_neighbor(
    labels: tl.tensor,
    pixel: tl.tensor,
    mask: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    y, x = pixel // width % height + row_step, pixel % width + column_step
    is_inside = mask & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(labels + pixel + row_step * width + column_step, is_inside, -1)


@triton.jit
def _unite_sets(parents: tl.tensor, first: tl.tensor, second: tl.tensor, is_pending: tl.tensor) -> None:
    """Attach the larger pixel to the smaller. If it had a parent, unite that parent with the smaller pixel next."""
    first, second = tl.load(parents + first, is_pending, 0), tl.load(parents + second, is_pending, 0)
    while tl.max(is_pending.to(tl.int32), 0) > 0:
        larger, second = tl.maximum(first, second), tl.minimum(first, second)
        first = tl.atomic_min(parents + larger, second, is_pending, sem="relaxed")
        is_pending &= (first != larger) & (first != second)


@triton.jit
def sum_evidence(
    totals: tl.tensor,
    parents: tl.tensor,
    evidence: tl.tensor,
    pixel_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Replace each parent with its root, and add the integer `evidence` of each pixel to `totals` at its root."""
    pixel = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = pixel < pixel_count
    root, is_moving = tl.load(parents + pixel, mask, 0), tl.full((), 1, tl.int32)
    while is_moving > 0:
        parent = tl.load(parents + root)
        is_moving = tl.max((parent != root).to(tl.int32), 0)
        root = parent
    tl.store(parents + pixel, root, mask)
    # A block has few roots, so summing the first ones here removes nearly all contention.
    remaining = tl.load(evidence + pixel, mask, 0)
    for _ in tl.static_range(4):
        common_root = tl.min(tl.where(remaining > 0, root, pixel_count - 1), 0)
        total = tl.sum(tl.where(root == common_root, remaining, 0), 0)
        tl.atomic_add(totals + common_root, total, total > 0, sem="relaxed")
        remaining = tl.where(root == common_root, 0, remaining)
    tl.atomic_add(totals + root, remaining, remaining > 0, sem="relaxed")


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def count_votes(
    votes: tl.tensor,
    strong_labels: tl.tensor,
    is_weak: tl.tensor,
    roots: tl.tensor,
    pixel_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Count the neighbors of weak pixels by `strong_labels`, in the (labels, pixel count) `votes` at their roots."""
    pixel = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = tl.load(is_weak + pixel, pixel < pixel_count, 0) > 0
    root = tl.load(roots + pixel, mask, 0)
    for step in tl.static_range(9):
        label = _load_neighbor(strong_labels, pixel, mask, step // 3 - 1, step % 3 - 1, height, width)
        tl.atomic_add(votes + label.to(tl.int64) * pixel_count + root, 1, label >= 0, sem="relaxed")
