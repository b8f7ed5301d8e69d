"""Reading an array, a tensor or a raster on disk on a sparse grid, so that input checks need no full scan."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import product
from math import prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import is_tensor, split_mask
from crispseg.core.device_batching import read_elements
from crispseg.utils.types import Shape

_MAX_CACHED_POINTS = 4096


class SliceableArray(Protocol):
    """A NumPy array, a tensor, or a lazy array that accepts only slices without a step."""

    @property
    def shape(self) -> Shape: ...

    def __getitem__(self, window: Any, /) -> Any: ...


def create_grid_indices(shape: Sequence[int], grid_size: int) -> list[NDArray[np.intp]]:
    """Return up to `grid_size` evenly spaced indices for each axis, placed symmetrically about its center."""
    return [create_axis_indices(0, size, min(size, grid_size)) for size in shape]


@lru_cache(maxsize=256)
def create_axis_indices(start: float, stop: float, count: int) -> NDArray[np.intp]:
    """Return the indices at the centers of `count` equal parts of `start`..`stop`. The array is shared."""
    return (start + np.arange(1, 2 * count, 2) * (stop - start) / (2 * count)).astype(np.intp)


def read_uniform_grid(
    array: SliceableArray, grid_shape: Shape, first_axis: int = 0, box: Sequence[tuple[float, float]] | None = None
) -> NDArray[Any]:
    """Read the centers of a grid of `grid_shape`, as `read_grid` does. It spans `box`, by default the whole axes."""
    shape, last_axis = array.shape, first_axis + len(grid_shape)
    if (
        box is None
        and type(array) is np.ndarray
        and array.flags.c_contiguous
        and prod(grid_shape) <= _MAX_CACHED_POINTS
    ):
        flat_array = array.reshape(*shape[:first_axis], -1, *shape[last_axis:])
        return flat_array.take(_create_flat_indices(shape[first_axis:last_axis], grid_shape), first_axis)
    box = box or [(0, size) for size in shape[first_axis:last_axis]]
    return read_grid(
        array, [create_axis_indices(*side, n) for side, n in zip(box, grid_shape, strict=True)], first_axis
    )


def pool_blocks(values: NDArray[np.floating], grid_shape: Shape) -> NDArray[np.floating]:
    """Average the last axes of `values`, whose sizes are multiples of `grid_shape`, down to it."""
    for axis, count in enumerate(grid_shape, values.ndim - len(grid_shape)):
        if (factor := values.shape[axis] // count) > 1:
            leading = (slice(None),) * axis
            values = reduce(np.add, (values[*leading, offset::factor] for offset in range(factor))) / factor
    return values


def read_grid(array: SliceableArray, indices: Sequence[NDArray[np.intp]], first_axis: int = 0) -> NDArray[Any]:
    """Read the outer product of `indices`, one array per axis from `first_axis` on. Masked values become NaN."""
    leading = (slice(None),) * first_axis
    if is_tensor(array):
        return read_elements(array, np.ix_(*indices), first_axis)
    if isinstance(array, np.ndarray):
        if not array.flags.c_contiguous:
            grid_index: Any = (*leading, *np.ix_(*indices))
            return _fill_masked(array[grid_index])
        # Several times faster than advanced indexing, but `take` would copy all of a strided array.
        flat_array = array.reshape(*array.shape[:first_axis], -1, *array.shape[first_axis + len(indices) :])
        return _fill_masked(flat_array.take(_ravel_indices(indices, array.shape[first_axis:]), first_axis))
    # One line at a time, so that memory does not grow with the raster.
    last_axis = first_axis + len(indices) - 1
    lines = [
        _fill_masked(array[*leading, *(slice(index, index + 1) for index in line)].take(indices[-1], last_axis))
        for line in product(*(axis_indices.tolist() for axis_indices in indices[:-1]))
    ]
    grid = np.concatenate(lines, axis=last_axis - 1)
    return grid.reshape(*array.shape[:first_axis], *map(len, indices), *array.shape[last_axis + 1 :])


@lru_cache(maxsize=64)
def _create_flat_indices(shape: Shape, grid_shape: Shape) -> NDArray[np.intp]:
    return _ravel_indices([create_axis_indices(0, *axis) for axis in zip(shape, grid_shape, strict=True)], shape)


def _ravel_indices(indices: Sequence[NDArray[np.intp]], shape: Shape) -> NDArray[np.intp]:
    flat_indices = indices[0]
    for axis_indices, size in zip(indices[1:], shape[1:], strict=False):
        flat_indices = (flat_indices * size)[..., None] + axis_indices
    return flat_indices


def _fill_masked(values: NDArray[Any]) -> NDArray[Any]:
    data, mask = split_mask(values)
    return data if mask is None else np.where(mask, np.float32(np.nan), data)
