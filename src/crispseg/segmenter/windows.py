"""Sliding-window inference on large images."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def compute_logit_strips(run_network: Callable[[Tensor], Tensor], image: Tensor, window: int) -> Iterator[Tensor]:
    """Yield the (L, rows, W) logits of a (C, H, W) image from top to bottom, with one row of windows in memory.

    `run_network` maps a window to its logits. Overlapping windows are blended with tapered weights.
    """
    height, width = image.shape[1:]
    if height * width <= 2 * window * window:
        yield run_network(image)
        return
    rows, columns = _plan_windows(height, window), _plan_windows(width, window)
    overlap_logits = None
    for index, (top, row_weights) in enumerate(rows):
        strip = None
        for left, column_weights in columns:
            column_slice = slice(left, left + len(column_weights))
            logits = run_network(image[:, top : top + len(row_weights), column_slice])
            if strip is None:
                strip = logits.new_zeros(len(logits), len(row_weights), width)
            strip[..., column_slice].addcmul_(logits, (row_weights[:, None] * column_weights).to(logits.device))
        assert strip is not None
        if overlap_logits is not None:
            strip[:, : overlap_logits.shape[1]] += overlap_logits
        finished_height = (rows[index + 1][0] if index + 1 < len(rows) else height) - top
        overlap_logits = strip[:, finished_height:].clone()
        yield strip[:, :finished_height]


def _plan_windows(length: int, window: int) -> list[tuple[int, Tensor]]:
    """Return the offset and the blending weights of each window along one axis. Each pixel's weights sum to 1."""
    overlap = window // 8
    window_count = max(1, math.ceil((length - overlap) / (window - overlap)))
    size = min(length, math.ceil((length + (window_count - 1) * overlap) / window_count / 32) * 32, window)
    starts = [round(index * (length - size) / max(1, window_count - 1)) for index in range(window_count)]
    ramp = torch.arange(1.0, size + 1)
    taper = torch.minimum(ramp, ramp.flip(0)).clamp(max=overlap) ** 2
    weight_sums = torch.zeros(length)
    for start in starts:
        weight_sums[start : start + size] += taper
    return [(start, taper / weight_sums[start : start + size]) for start in starts]
