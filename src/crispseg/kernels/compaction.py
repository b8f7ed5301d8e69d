"""Stream compaction: listing the indices that meet a condition, without a branch for each."""

from typing import Any

import numpy as np

from crispseg.kernels import simd
from crispseg.kernels.jit import helper
from crispseg.kernels.simd import get_pointer, load, store

_BYTE_LANES, _MASK_LANES = (0,) * 8, (0,) * 32
PADDING = 2 * len(_MASK_LANES)
"""The number of elements past their ends that `list_negative_values` may read or write."""
_BYTE_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SET_BIT_INDICES = np.argsort(1 - _BYTE_BITS, axis=1, kind="stable").astype(np.int32)


@helper
def list_negative_values(values: Any, value_count: int, first_index: int, out: Any) -> int:
    """Write `first_index` plus the index of each negative value to the int32 array `out`, and return their count.

    `values` is read as int32, so for floats the sign bit decides. `out` may be `values`.
    """
    signs, count = simd.int_pointer(simd.get_address(values), 0), 0
    next_mask = simd.to_bit_mask(np.int32(0) > load(signs, 0, _MASK_LANES))
    for offset in range(0, value_count, len(_MASK_LANES)):
        mask = next_mask & (1 << min(value_count - offset, len(_MASK_LANES))) - 1
        next_mask = simd.to_bit_mask(np.int32(0) > load(signs, offset + len(_MASK_LANES), _MASK_LANES))
        for shift in range(0, len(_MASK_LANES), len(_BYTE_LANES)):
            byte = mask >> shift & 255
            indices = load(get_pointer(_SET_BIT_INDICES), byte * len(_BYTE_LANES), _BYTE_LANES)
            store(out, count, np.int32(first_index + offset + shift) + indices)
            count += simd.count_set_bits(byte)
    return count
