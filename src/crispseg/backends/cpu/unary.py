"""Operations on label-first (L, N) logits on the CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import NO_LABELS
from crispseg.backends.cpu.partitions import compute_partition_bounds
from crispseg.kernels import unary
from crispseg.utils.parallel import map_parallel

_CACHE_BLOCK_SIZE = 1 << 16


def compute_min_logit_margins(
    logits: NDArray[np.float32], inverse_temperature: float, bias: NDArray[np.float32], thread_count: int
) -> NDArray[np.float32] | None:
    """Return each label's smallest margin to a pixel's maximum of `logits * inverse_temperature + bias`.

    Returns None if any logit is NaN or +inf.
    """
    partition_bounds, source = compute_partition_bounds(logits.shape[1:]), _to_read_only(logits)
    min_margins, labels = np.full((len(partition_bounds) - 1, len(logits)), np.inf, np.float32), np.arange(len(logits))

    def scan_partition(partition: int) -> int:
        max_logits = np.empty(unary.CHUNK_SIZE, np.float32)
        return unary.scan_logit_margins(
            source,
            partition_bounds[partition],
            partition_bounds[partition + 1],
            labels,
            np.float32(inverse_temperature),
            bias,
            min_margins[partition],
            max_logits,
        )

    return None if any(map_parallel(scan_partition, len(min_margins), thread_count)) else min_margins.min(axis=0)


def pack_logits(
    logits: NDArray[np.float32],
    active_labels: NDArray[np.int64],
    out: NDArray[np.float32],
    *,
    residual_labels: NDArray[np.int64] = NO_LABELS,
    inverse_temperature: float = 1.0,
    bias: NDArray[np.float32] | None = None,
    floor: float = -1e20,
    thread_count: int = 1,
) -> None:
    """Write the result of `Backend.pack_logits` to the (N, row width) table `out`."""
    partition_bounds, source = compute_partition_bounds(logits.shape[1:]), _to_read_only(logits)
    parameters = np.float32(inverse_temperature), np.float32(floor)
    offsets = np.zeros(len(logits), np.float32) if bias is None else bias

    def pack_partition(partition: int) -> None:
        scratch = np.zeros((3, 2 * unary.CHUNK_SIZE), np.float32)
        unary.pack_logits(
            source,
            partition_bounds[partition],
            partition_bounds[partition + 1],
            active_labels,
            residual_labels,
            parameters,
            offsets,
            scratch,
            out,
        )

    map_parallel(pack_partition, len(partition_bounds) - 1, thread_count)


def compute_costs(probs: NDArray[Any], scale: float, minimum: float) -> NDArray[np.float32]:
    """Return `-log(clip(scale * probs + (1 - scale) / L, minimum, 1))` for (L, N) `probs`, computed in float32."""
    costs = np.empty(probs.shape, np.float32)
    if probs.dtype != np.float32 or not probs.flags.c_contiguous:
        block_size = max(256, _CACHE_BLOCK_SIZE // len(probs))  # Transposing in blocks is several times faster.
        for begin in range(0, probs.shape[1], block_size):
            costs[:, begin : begin + block_size] = probs[:, begin : begin + block_size]
        probs = costs
    parameters = np.array([scale, (1 - scale) / len(probs), minimum], np.float32)
    unary.compute_costs(_to_read_only(probs).reshape(-1), *parameters, costs.reshape(-1))
    return costs


def _to_read_only(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Numba compiles separately for read-only and writable arrays, so kernels receive only read-only ones."""
    view = np.require(logits, np.float32, ["C", "A"]).view()
    view.flags.writeable = False
    return view
