import numpy as np
import pytest
from numpy.testing import assert_array_equal

from crispseg.kernels.compaction import PADDING, list_negative_values
from crispseg.kernels.jit import numba
from crispseg.kernels.simd import get_pointer


@numba.njit
def list_in_place(values, value_count, first_index):
    return list_negative_values(get_pointer(values), value_count, first_index, get_pointer(values))


@pytest.mark.parametrize("value_count", [0, 1, 31, 32, 33, 1000])
@pytest.mark.parametrize("negative_fraction", [0, 0.1, 0.5, 1])
def test_list_negative_values_matches_flatnonzero(value_count, negative_fraction):
    is_negative = np.random.default_rng(value_count).random(value_count) < negative_fraction
    values = np.concatenate([np.where(is_negative, -3, 0), np.full(PADDING, -1)], dtype=np.int32)
    assert_array_equal(values[: list_in_place(values, value_count, 7)], 7 + np.flatnonzero(is_negative))
