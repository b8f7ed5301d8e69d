"""Arrays that are read from their file one window at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from crispseg.utils.types import Window

CHUNK_BYTES = 1 << 23
"""The approximate size of a chunk when an array is streamed."""


@dataclass(frozen=True)
class LazyArray:
    """A read-only array that is indexed by integers and slices."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[Window], np.ndarray]
    block_shape: tuple[int, ...] | None = None
    """The shape of the smallest decodable block, or None if every window is cheap to read."""
    storage_order: tuple[int, ...] | None = None
    """The axes from slowest to fastest varying in the file, or None for C order."""
    filename: Path | None = None
    """The source file of a raster's array. The name follows `numpy.memmap`."""

    @classmethod
    def from_loader(cls, shape: Sequence[int], dtype: DTypeLike, load: Callable[[], np.ndarray]) -> Self:
        """Wrap a format that can only be decoded in full."""
        return cls(tuple(shape), np.dtype(dtype), lambda window: load()[window], tuple(shape))

    @classmethod
    def from_array(cls, array: Any) -> LazyArray:
        """Wrap anything that has a shape and a dtype and can be sliced, such as a Zarr or HDF5 array."""
        if isinstance(array, LazyArray):
            return array
        return cls(tuple(array.shape), np.dtype(array.dtype), lambda window: np.asarray(array[window]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> np.ndarray:
        entries: Any = key if isinstance(key, tuple) else (key,)
        if all(isinstance(entry, slice) and entry.step in (None, 1) for entry in entries):
            return self.fetch(normalize_window(entries, self.shape))
        indices = [np.arange(size)[entry] for size, entry in zip(self.shape, entries, strict=False)]
        if len(entries) > self.ndim or any(index.ndim > 1 or (np.diff(index.ravel()) < 0).any() for index in indices):
            raise IndexError(f"A LazyArray takes integers and ascending slices, but got {key!r}.")
        values = self.read_indices([index.ravel() for index in indices])
        return values.squeeze(tuple(axis for axis, index in enumerate(indices) if not index.ndim))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def map(self, function: Callable[[np.ndarray], np.ndarray], dtype: DTypeLike | None = None) -> Self:
        """Apply an elementwise function."""
        return replace(self, dtype=np.dtype(dtype or self.dtype), fetch=lambda window: function(self.fetch(window)))

    def map_pixels(self, function: Callable[[np.ndarray], np.ndarray], axis: int | None) -> LazyArray:
        """Apply a per-pixel function, which gets and returns the channels (along `axis`, if any) last."""
        source = self if axis is None else self.moveaxis(axis, -1)
        rank = source.ndim - (axis is not None)
        empty_result = function(np.zeros((0,) * rank + source.shape[rank:], source.dtype))
        channel_shape = empty_result.shape[rank:]
        return LazyArray(
            source.shape[:rank] + channel_shape,
            empty_result.dtype,
            lambda window: function(source[window[:rank]])[(slice(None),) * rank + window[rank:]],
            source.block_shape and source.block_shape[:rank] + channel_shape,
            source.storage_order
            and (*(axis for axis in source.storage_order if axis < rank), *range(rank, empty_result.ndim)),
        )

    def transpose(self, axes: Sequence[int]) -> LazyArray:
        """Reorder the axes, as `numpy.transpose` does."""
        inverse = [list(axes).index(axis) for axis in range(self.ndim)]
        return LazyArray(
            tuple(self.shape[axis] for axis in axes),
            self.dtype,
            lambda window: self.fetch(tuple(window[axis] for axis in inverse)).transpose(axes),
            self.block_shape and tuple(self.block_shape[axis] for axis in axes),
            tuple(inverse[axis] for axis in self.storage_order or range(self.ndim)),
        )

    def moveaxis(self, source: int, destination: int) -> LazyArray:
        """Move one axis, as `numpy.moveaxis` does."""
        axes = list(range(self.ndim))
        moved = axes.pop(source)
        axes.insert(destination % self.ndim, moved)
        return self.transpose(axes)

    def flip(self, axis: int) -> Self:
        """Reverse one axis."""

        def fetch(window: Window) -> np.ndarray:
            mirrored = list(window)
            mirrored[axis] = slice(self.shape[axis] - window[axis].stop, self.shape[axis] - window[axis].start)
            return np.flip(self.fetch(tuple(mirrored)), axis)

        return replace(self, fetch=fetch)

    def drop_axis(self, axis: int) -> LazyArray:
        """Keep index 0 of an axis, and drop the axis."""
        axis %= self.ndim
        return LazyArray(
            remove_axis(self.shape, axis),
            self.dtype,
            lambda window: self.fetch((*window[:axis], slice(0, 1), *window[axis:])).squeeze(axis),
            self.block_shape and remove_axis(self.block_shape, axis),
            self.storage_order and tuple(other - (other > axis) for other in self.storage_order if other != axis),
        )

    def append_axis(self) -> LazyArray:
        """Add a last axis of length 1."""
        return self.map_pixels(lambda values: values[..., None], None)

    def crop(self, window: Window) -> LazyArray:
        """Return a lazy view of `window`."""
        window = normalize_window(window, self.shape)
        shape, origin = get_window_shape(window), [axis_slice.start for axis_slice in window]
        return LazyArray(
            shape,
            self.dtype,
            lambda inner: self.fetch(shift_window(inner, origin)),
            self.block_shape and tuple(map(min, self.block_shape, shape)),
            self.storage_order,
        )

    def read_indices(self, indices: Sequence[np.ndarray | None]) -> np.ndarray:
        """Read `array[numpy.ix_(*indices)]` in chunks. Indices are sorted; None, or no entry, keeps a whole axis."""
        selections = [
            np.arange(size) if selection is None else selection for selection, size in zip_longest(indices, self.shape)
        ]
        values = np.empty(tuple(map(len, selections)), self.dtype)
        for window in self.iterate_chunks():
            target = tuple(
                slice(*np.searchsorted(selection, (axis_slice.start, axis_slice.stop)))
                for selection, axis_slice in zip(selections, window, strict=True)
            )
            if values[target].size:
                chunk = self.fetch(window)
                for axis, selection in enumerate(selections):
                    if axis < len(indices) and indices[axis] is not None:
                        chunk = chunk.take(selection[target[axis]] - window[axis].start, axis)
                values[target] = chunk
        return values

    def read_thumbnail(self, rank: int, max_pixel_count: int) -> np.ndarray:
        """Subsample the first `rank` axes by one factor, to about `max_pixel_count` evenly spaced pixels."""
        factor = max(1.0, (math.prod(self.shape[:rank]) / max_pixel_count) ** (1 / rank))
        return self.read_indices([sample_indices(size, math.ceil(size / factor)) for size in self.shape[:rank]])

    def iterate_chunks(self) -> Iterator[Window]:
        """Yield block-aligned windows that cover the array, in storage order."""
        order = self.storage_order or tuple(range(self.ndim))
        steps = list(self.block_shape or (1,) * self.ndim)
        for axis in reversed(order):
            max_block_count = CHUNK_BYTES // (math.prod(steps) * self.dtype.itemsize)
            steps[axis] = max(1, min(self.shape[axis], steps[axis] * max(max_block_count, 1)))
        for window in iterate_windows([self.shape[axis] for axis in order], [steps[axis] for axis in order]):
            yield tuple(window[order.index(axis)] for axis in range(self.ndim))


@dataclass(frozen=True)
class RawArray:
    """Uncompressed values in a file. It is memory-mapped per window, which bounds resident memory."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0
    layout: Literal["C", "F"] = "C"

    @classmethod
    def create(cls, path: Path, shape: Sequence[int], dtype: DTypeLike) -> Self:
        """Create a file of zeros."""
        with path.open("wb") as file:
            # The file is not sparse, so that a full disk raises OSError here and not SIGBUS in a later write.
            for chunk in iterate_windows([math.prod(shape) * np.dtype(dtype).itemsize], [CHUNK_BYTES]):
                file.write(bytes(get_window_shape(chunk)[0]))
        return cls(path, tuple(shape), np.dtype(dtype))

    def __getitem__(self, window: Window) -> np.ndarray:
        window = normalize_window(window, self.shape)
        values = np.empty(get_window_shape(window), self.dtype, order=self.layout)
        for file_window, output_window in self._split_window(window):
            values[output_window] = self._open_memmap("r")[file_window]
        return values

    def __setitem__(self, window: Window, values: np.ndarray) -> None:
        for file_window, output_window in self._split_window(normalize_window(window, self.shape)):
            self._open_memmap("r+")[file_window] = values[output_window]

    def to_lazy_array(self) -> LazyArray:
        """Wrap the values in a `LazyArray`."""
        order = tuple(reversed(range(len(self.shape)))) if self.layout == "F" else None
        return LazyArray(self.shape, self.dtype, self.__getitem__, storage_order=order)

    def _open_memmap(self, mode: Literal["r", "r+"]) -> np.memmap:
        return np.memmap(self.path, self.dtype, mode, self.offset, self.shape, self.layout)

    def _split_window(self, window: Window) -> Iterator[tuple[Window, Window]]:
        """Split a window into parts with a short span in the file, since the pages between rows are mapped too."""
        steps, span = list(get_window_shape(window)), self.dtype.itemsize
        for axis in reversed(range(len(steps))) if self.layout == "C" else range(len(steps)):
            steps[axis] = max(1, min(steps[axis], CHUNK_BYTES // span))
            span *= self.shape[axis]
        for output_window in iterate_windows(get_window_shape(window), steps):
            yield shift_window(output_window, [axis_slice.start for axis_slice in window]), output_window


def decode_to_file(array: LazyArray, path: Path) -> LazyArray:
    """Decode an array once into an uncompressed file, from which any window is cheap."""
    order = array.storage_order or tuple(range(array.ndim))
    stored = array.transpose(order)
    copy = RawArray.create(path, stored.shape, stored.dtype)
    for window in stored.iterate_chunks():
        copy[window] = stored[window]
    return copy.to_lazy_array().transpose([order.index(axis) for axis in range(array.ndim)])


def read_optional_window(array: LazyArray | None, window: Window = ()) -> np.ndarray | None:
    """Read `window`, by default everything, or return None if there is no array."""
    return None if array is None else array[window]


def sample_indices(size: int, count: int) -> np.ndarray:
    """Return the nearest source indices for resizing an axis from `size` to `count` pixels.

    >>> sample_indices(8, 2)
    array([2, 6])
    """
    return (2 * np.arange(count) + 1) * size // (2 * count)


def iterate_windows(shape: Sequence[int], steps: Sequence[int]) -> Iterator[Window]:
    """Yield windows of at most `steps` that cover `shape`, in C order."""
    axis_slices = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    return product(*axis_slices)


def normalize_window(window: slice | Window, shape: Sequence[int]) -> Window:
    """Return `window` with one slice per axis, each with an explicit start and stop inside `shape`."""
    slices = window if isinstance(window, tuple) else (window,)
    slices += (slice(None),) * (len(shape) - len(slices))
    return tuple(slice(*axis_slice.indices(size)[:2]) for axis_slice, size in zip(slices, shape, strict=True))


def get_window_shape(window: Window) -> tuple[int, ...]:
    """Return the shape of a normalized window."""
    return tuple(max(0, axis_slice.stop - axis_slice.start) for axis_slice in window)


def shift_window(window: Window, offset: Sequence[int]) -> Window:
    """Translate a normalized window by `offset`."""
    return tuple(
        slice(axis_slice.start + delta, axis_slice.stop + delta)
        for axis_slice, delta in zip(window, offset, strict=True)
    )


def remove_axis(sizes: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """Return `sizes` without the entry at `axis`."""
    return tuple(size for other, size in enumerate(sizes) if other != axis % len(sizes))
