"""Opening a file with the reader that its signature selects."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from crispseg.core.limits import MAX_CHANNELS, MAX_LABELS, MAX_PIXELS, MAX_RASTER_PIXELS, check_limit
from crispseg.io.dicom import SIGNATURE_SIZE, has_dicom_signature, is_dicom_directory
from crispseg.io.lazy_array import LazyArray
from crispseg.io.npy import open_npy, open_npz
from crispseg.io.raster import Raster
from crispseg.io.sidecars import has_value_sidecar, is_georeferenced_bitmap, read_unparsed_position
from crispseg.utils.errors import CrispsegError, InputError
from crispseg.utils.types import FilePath, Window

MAX_VALUES = 32 * MAX_PIXELS
"""The number of values that may be read at once from a file that does not declare its spatial axes."""

_HEAD_SIZE = 1 << 15
"""The bytes that are read to detect the format. Most masks are smaller, and so are opened only once."""
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FORMATS = "PNG, JPEG, TIFF, WebP, AVIF, BMP, GIF, JPEG 2000, NIfTI, NRRD, MetaImage, DICOM, .npy or .npz"


def open_raster(
    source: FilePath | bytes, *, key: str | None = None, preferred_keys: Sequence[str] = (), with_position: bool = True
) -> Raster:
    """Read a file's header. Its pixels are read when they are indexed.

    Parameters
    ----------
    source : path or bytes
        A file, the directory of a DICOM series, or the contents of a PNG, JPEG or similar bitmap.
    key : str, optional
        The name of the array in a .npz file.
    preferred_keys : sequence of str
        Names to look for in a .npz file that holds several arrays, if there is no `key`.
    with_position : bool
        False skips the search for a bitmap's world file, for a caller that needs only the values.
    """
    path = Path("the embedded image") if isinstance(source, bytes) else Path(source)
    with wrap_read_errors(path):
        if isinstance(source, bytes):
            from crispseg.io.pillow import open_bitmap

            raster = open_bitmap(path, source)
        else:
            raster = _open_file(path, key, preferred_keys, with_position)
    shape, dtype = raster.pixels.shape, raster.pixels.dtype
    if dtype.kind not in "buif":
        raise InputError(f"{path} holds values of type {dtype}. Expected real numbers.")
    if len(shape) < 2 or 0 in shape:
        raise InputError(f"{path} holds an array of shape {shape}. Expected at least rows and columns of pixels.")
    check_limit(raster.pixels.size // raster.channel_count, MAX_RASTER_PIXELS, f"pixels in {path}", "Split it up.")
    check_limit(raster.channel_count, MAX_LABELS, f"channels in {path}", "Check the order of its axes.")
    return replace(
        raster,
        pixels=_wrap_array(raster.pixels, path),
        indices=raster.indices and _wrap_array(raster.indices, path),
        nodata_mask=raster.nodata_mask and _wrap_array(raster.nodata_mask, path),
    )


def _open_file(path: Path, key: str | None, preferred_keys: Sequence[str], with_position: bool) -> Raster:
    # Each reader is imported on first use, so that start-up pays only for the formats that a command reads.
    try:
        with path.open("rb", buffering=0) as file:
            head = file.read(_HEAD_SIZE)
            is_complete = not file.read(1)
    except (IsADirectoryError, PermissionError):  # Windows raises the latter for a directory.
        if not is_dicom_directory(path):
            raise
        from crispseg.io.itk import open_dicom_series

        return open_dicom_series(path)
    signature = head[:SIGNATURE_SIZE]
    if not signature:
        raise InputError(f"{path} is empty.")
    if signature.startswith((b"\x93NUMPY", b"PK")):
        return open_npz(path, key, preferred_keys) if signature.startswith(b"PK") else open_npy(path)
    if signature.startswith(_TIFF_SIGNATURES):
        from crispseg.io.tiff import open_tiff

        return open_tiff(path)
    if path.name.lower().endswith((".nii", ".nii.gz")):
        from crispseg.io.nifti import open_nifti

        return open_nifti(path)
    if image_io := _select_itk_reader(path, signature):
        from crispseg.io.itk import open_itk

        return open_itk(path, image_io)
    from crispseg.io.pillow import open_bitmap

    raster = open_bitmap(path, head if is_complete else path.read_bytes())
    if raster.orientation == 1 and (is_georeferenced_bitmap if with_position else has_value_sidecar)(path):
        if position := read_unparsed_position(path):
            return replace(raster, unparsed_position=position)
        from crispseg.io.geotiff import attach_gdal_metadata

        return attach_gdal_metadata(raster)
    return raster


def _select_itk_reader(path: Path, signature: bytes) -> str | None:
    if signature.startswith(b"NRRD"):
        return "NrrdImageIO"
    if path.suffix.lower() in (".mha", ".mhd"):
        return "MetaImageIO"
    return "GDCMImageIO" if has_dicom_signature(path, signature) else None


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions of any decoder to an InputError that names `path`."""
    try:
        yield
    except (CrispsegError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not in a format that crispseg reads. Save it as {_FORMATS}.") from error
    except FileNotFoundError as error:
        raise InputError(f"There is no file {path}.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        # rasterio keeps GDAL's message in the cause, and ITK's messages begin with source locations.
        reason = str(error.__cause__ or error).strip().rpartition("\n")[2]
        raise InputError(f"Cannot read {path}, which may be damaged or truncated: {reason}") from error


def _wrap_array(array: LazyArray, path: Path) -> LazyArray:
    """Return `array` in native byte order, with read errors that name `path`."""
    dtype = array.dtype.newbyteorder("=")

    def read_window(window: Window) -> np.ndarray:
        with wrap_read_errors(path):
            return array.fetch(window).astype(dtype, copy=False)

    return replace(array, dtype=dtype, fetch=read_window, filename=path)


def read_full_array(raster: Raster, array: LazyArray) -> np.ndarray:
    """Read all of one of a raster's arrays, or raise InputError if it exceeds the in-memory limits."""
    fix = "`crispseg refine` and crispseg.tiling read such files in windows."
    if raster.channel_axis != "auto" or array.ndim == 2:
        check_limit(raster.pixels.size // raster.channel_count, MAX_PIXELS, f"pixels in {raster.path}", fix)
    check_limit(array.size, MAX_VALUES, f"values in {raster.path}", fix)
    return np.ascontiguousarray(array[()])


def read_image(source: FilePath | bytes | Raster) -> np.ndarray:
    """Read an image or a volume as a viewer displays it, with all of its channels and its full bit depth.

    The EXIF orientation is applied. Palette and CMYK images become RGB, and alpha is kept as the last channel.

    Returns
    -------
    (H, W[, C]) or (D, H, W[, C]) array
    """
    raster = source if isinstance(source, Raster) else open_raster(source, with_position=False)
    check_limit(
        raster.channel_count, MAX_CHANNELS, f"channels in {raster.path}", "Keep only those that show the edges."
    )
    return read_full_array(raster, raster.move_channels_last().pixels)
