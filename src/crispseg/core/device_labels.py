"""Hard labels on an accelerator. The host reads only which values occur."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import get_namespace
from crispseg.core.device_batching import Tensor, apply_batched, look_up_values, read_extremes, read_presence
from crispseg.core.hard_labels import HardLabels, UnknownLabel, prepare_hard_labels
from crispseg.core.layout import MAX_PHOTO_CHANNELS
from crispseg.core.limits import MAX_LABELS

_SUPPORTED_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64")


def can_stay_on_device(labels: Tensor) -> bool:
    """Whether `labels` can index a table, and cannot be a mask that is stored as a color image."""
    may_have_colors = labels.ndim == 3 and len(labels) > 1 and min(labels.shape[::2]) <= MAX_PHOTO_CHANNELS
    if may_have_colors or labels.ndim < 2 or _get_dtype_name(labels) not in _SUPPORTED_DTYPES:
        return False
    minimum, maximum = read_extremes(labels)
    return minimum >= 0 and maximum < MAX_LABELS


def prepare_device_labels(
    labels: Tensor, unknown: UnknownLabel, num_labels: int | None, confidence: float, pixel_count: int
) -> HardLabels:
    """Compute `prepare_hard_labels` of a tensor, by applying it to the distinct values."""
    table = np.zeros(int(read_extremes(labels)[1]) + 1, np.int32)
    values = np.flatnonzero(read_presence(labels, len(table)))
    distinct = prepare_hard_labels(
        values.astype(_get_dtype_name(labels)), None, unknown, num_labels, confidence, pixel_count
    )
    table[values] = distinct.index
    return replace(distinct, index=look_up_values(table, labels))


def decode_device_one_hot(planes: Tensor) -> Tensor:
    """Return each cell's only nonzero label, or `len(planes)` if it has none. Return None if any cell has several."""
    index = apply_batched(_find_only_labels, planes)
    return index if read_extremes(index)[0] >= 0 else None


def look_up_planes(table: NDArray[np.float32], index: Tensor) -> Tensor:
    """Return the (L, *cells) planes of the rows of `table` at `index`."""
    return apply_batched(_gather_planes, index, operands=[table.T])


def _get_dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _find_only_labels(planes: Tensor) -> Tensor:
    xp, counts = get_namespace(planes), planes.count_nonzero(1)
    return xp.where(counts == 1, planes.argmax(1), xp.where(counts == 0, planes.shape[1], -1)).int()


def _gather_planes(indices: Tensor, tables: Tensor) -> Tensor:
    flat_indices = indices.flatten(1).long()[:, None].expand(-1, tables.shape[1], -1)
    return tables.gather(2, flat_indices).unflatten(2, indices.shape[1:])
