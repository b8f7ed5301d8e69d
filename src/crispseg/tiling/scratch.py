"""Temporary arrays, in memory if they are small and otherwise on disk."""

import math
import mmap
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from crispseg.core.arrays import to_numeric_array
from crispseg.io.lazy_array import LazyArray, RawArray, decode_to_file
from crispseg.io.writing import check_mask_suffix
from crispseg.tiling.memory_limit import check_codec_memory, compute_array_budget
from crispseg.utils.errors import InputError
from crispseg.utils.partial_files import create_scratch_directory
from crispseg.utils.types import FilePath, Shape

_MAX_BLOCK_SIDE = 1024


class ScratchSpace:
    """Temporary arrays for a `with` block.

    Their files go in `directory`, beside the output, because the system's temporary directory may be in memory.
    """

    def __init__(self, directory: Path | None, memory: int | str) -> None:
        budget = compute_array_budget(memory)
        self._directory, self._memory, self._max_resident_bytes = directory, memory, budget // 16
        self.remaining_bytes = budget - 3 * self._max_resident_bytes
        """The budget that remains if the image, the scores and the labels are all held in memory."""
        self._exit_stack = ExitStack()
        self._unused_paths: Iterator[Path] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exit_stack.close()

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | RawArray:
        """Return an array of zeros to which windows can be written."""
        if math.prod(shape) * dtype.itemsize <= self._max_resident_bytes:
            return np.zeros(shape, dtype)
        return RawArray.create(self._reserve_path(), shape, dtype)

    def check_mask_output(self, path: FilePath, shape: Shape) -> str:
        """Return the suffix of the mask file `path`. Raise InputError if `shape` exceeds its format or the limit."""
        suffix = check_mask_suffix(path, shape)
        if not suffix.startswith((".tif", ".nii", ".npy")):
            check_codec_memory(self._memory, math.prod(shape), f"Encoding {path}")
        return suffix

    def cache_array(self, array: LazyArray, is_volume: bool) -> LazyArray:
        """Return `array` with cheap random access. Strips and slices would be decoded again for each tile in a row."""
        if array.block_shape is None:
            return array
        block_bytes = math.prod(array.block_shape) * array.dtype.itemsize
        check_codec_memory(self._memory, block_bytes, f"Decoding {array.filename or 'an input'} of shape {array.shape}")
        if array.size * array.dtype.itemsize <= self._max_resident_bytes:
            return LazyArray.from_array(array[()])
        if max(array.block_shape) <= _MAX_BLOCK_SIDE and not is_volume:
            # Each window is read twice: for its values and for its nodata mask.
            return replace(array, fetch=lru_cache(maxsize=1)(array.fetch))
        return decode_to_file(array, self._reserve_path())

    def _reserve_path(self) -> Path:
        if self._unused_paths is None:
            self._unused_paths = self._exit_stack.enter_context(create_scratch_directory(self._directory))
        return next(self._unused_paths)


def unmap_array(array: Any) -> Any:
    """Replace a memory-mapped array by its file, because pages accessed through the map would stay resident."""
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode != "c":
        path = Path(array.filename or "")
        if path.is_file():
            return RawArray(path, array.shape, array.dtype, array.offset, "C" if array.flags.c_contiguous else "F")
    return array


def to_lazy_array(array: Any, name: str) -> LazyArray:
    """Wrap a sliceable array, or anything that `refine` accepts. `name` is the parameter, for error messages."""
    if np.ma.is_masked(array):
        raise InputError(
            f"{name}= is a masked array, which cannot be tiled. Fill it, and mark the pixels with nodata= or unknown=.",
            parameter=(name, "nodata", "unknown"),
        )
    array = unmap_array(array)
    if isinstance(array, RawArray):
        return array.to_lazy_array()
    is_sliceable = isinstance(getattr(array, "dtype", None), np.dtype) and array.dtype.kind in "buif"
    return LazyArray.from_array(array if is_sliceable else to_numeric_array(array, name))
