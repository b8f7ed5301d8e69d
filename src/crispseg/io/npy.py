"""NumPy's .npy and .npz files. Nothing is unpickled."""

import math
import threading
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from crispseg.io.lazy_array import CHUNK_BYTES, LazyArray, RawArray, Window, get_window_shape
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError
from crispseg.utils.types import Shape

_DEFAULT_KEYS = ("logits", "probs", "probabilities", "softmax", "scores", "labels", "mask", "image")


def open_npy(path: Path) -> Raster:
    """Open a .npy file."""
    with path.open("rb") as file:
        shape, is_fortran_order, dtype = read_header(file, path)
        array = RawArray(path, shape, dtype, file.tell(), "F" if is_fortran_order else "C").to_lazy_array()
        expected_size = file.tell() + array.size * dtype.itemsize
    if (size := path.stat().st_size) < expected_size:
        raise InputError(f"{path} is truncated: it has {size:,} of {expected_size:,} bytes. Save it again.")
    return Raster(path, "array", array, "auto")


def open_npz(path: Path, key: str | None, preferred_keys: Sequence[str] = ()) -> Raster:
    """Open one array of a .npz file: the one named `key`, the only one, or the only one in `preferred_keys`."""
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names:
            raise InputError(
                f"{path} is a zip archive without a NumPy array. If torch.save wrote it, "
                "save the tensor with numpy.save(path, tensor.cpu().numpy()) instead."
            )
        if key is None:
            matching_names = [name for name in names if name.lower() in (preferred_keys or _DEFAULT_KEYS)]
            key = names[0] if len(names) == 1 else matching_names[0] if len(matching_names) == 1 else None
        if key not in names:
            raise InputError(
                f"{path} holds the arrays {', '.join(names)}{f', but not {key!r}' if key else ''}. Name one with key=.",
                parameter="key",
            )
        with archive.open(f"{key}.npy") as file:
            shape, is_fortran_order, dtype = read_header(file, path)
            offset = file.tell()

    def load_array() -> np.ndarray:
        with np.load(path, allow_pickle=False) as archive:
            return archive[key]

    if len(shape) < 3 or math.prod(shape) * dtype.itemsize <= CHUNK_BYTES:
        array = LazyArray.from_loader(shape, dtype, load_array)
    elif is_fortran_order:
        array = _stream_member(path, f"{key}.npy", offset, shape[::-1], dtype).transpose(range(len(shape))[::-1])
    else:
        array = _stream_member(path, f"{key}.npy", offset, shape, dtype)
    return Raster(path, "array", array, "auto", key=key)


def _stream_member(path: Path, name: str, offset: int, shape: Shape, dtype: np.dtype) -> LazyArray:
    """Read a C-ordered array in a zip archive one plane at a time."""
    # With the stream kept open, each plane continues where the previous one ended. It closes with the array.
    with zipfile.ZipFile(path) as archive:
        stream = archive.open(name)
    lock, plane_bytes = threading.Lock(), math.prod(shape[-2:]) * dtype.itemsize

    def read_window(window: Window) -> np.ndarray:
        values = np.empty(get_window_shape(window), dtype)
        plane_indices = np.arange(math.prod(shape[:-2])).reshape(shape[:-2])[window[:-2]]
        with lock:
            for coordinates, index in np.ndenumerate(plane_indices):
                stream.seek(offset + int(index) * plane_bytes)
                values[coordinates] = np.frombuffer(stream.read(plane_bytes), dtype).reshape(shape[-2:])[window[-2:]]
        return values

    return LazyArray(shape, dtype, read_window, (1,) * (len(shape) - 2) + shape[-2:])


def read_header(file: IO[bytes], path: Path) -> tuple[Shape, bool, np.dtype]:
    """Read the shape, the Fortran order flag and the dtype of the array at the position of `file`."""
    read_fields = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_fields(file)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled Python objects, such as a dict, and loading those can run code. "
            "Save a plain array with numpy.save."
        )
    return shape, is_fortran_order, dtype


def write_npy(file: IO[bytes], values: LazyArray) -> None:
    """Write an array in .npy format, in chunks. Unlike `numpy.save`, this raises if the last write is short."""
    header = {"descr": npy.dtype_to_descr(values.dtype), "fortran_order": False, "shape": values.shape}
    npy.write_array_header_1_0(file, header)
    write_values(file, values)


def write_values(file: IO[bytes], values: LazyArray) -> None:
    """Write the raw values in C order."""
    for window in LazyArray(values.shape, values.dtype, values.fetch).iterate_chunks():
        file.write(values[window].tobytes())
