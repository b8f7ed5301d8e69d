"""The division of an image into partitions: contiguous ranges of pixels, each processed by one thread at a time."""

from functools import lru_cache
from math import isqrt, prod

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels.descriptors import CELL_SIZE

_MAX_PARTITION_COUNT = 64


@lru_cache(64)
def compute_partition_bounds(shape: tuple[int, ...]) -> NDArray[np.int64]:
    """Return each partition's first pixel, then the pixel count.

    The bounds depend only on `shape`, so results are bit-identical for any thread count.
    """
    pixel_count = prod(shape)
    alignment = shape[-1] if len(shape) > 1 else CELL_SIZE
    unit_count = pixel_count // alignment
    count = max(1, min(1 << max(0, (isqrt(pixel_count) // 80).bit_length() - 1), _MAX_PARTITION_COUNT, unit_count))
    return np.array([index * unit_count // count * alignment for index in range(count)] + [pixel_count], np.int64)
