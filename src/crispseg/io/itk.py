"""NRRD, MetaImage and DICOM through SimpleITK. Arrays have SimpleITK's (z, y, x) axis order."""

from __future__ import annotations

import errno
import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from crispseg.io.geometry import Geometry
from crispseg.io.lazy_array import LazyArray, Window, get_window_shape
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError, require_extra

with require_extra("medical", "Reading and writing NRRD, MetaImage and DICOM"):
    import SimpleITK as sitk

_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_MAX_SLICE_OFFSET = 0.25
"""The fraction of the slice step by which a DICOM slice may deviate from a uniform grid."""
_SERIES_UID_TAG, _POSITION_TAG = "0020|000e", "0020|0032"


def open_itk(path: Path, image_io: str) -> Raster:
    """Open one file with the ITK reader named `image_io`. Vector components or a fourth axis become channels."""
    header = _read_header(path, image_io)
    size, component_count = header.GetSize(), header.GetNumberOfComponents()
    if image_io == "GDCMImageIO" and size[2:] == (1,):
        size = size[:2]
    rank = min(len(size), 3)
    extra_sizes = [count for count in (*size[3:], component_count) if count > 1]
    if len(extra_sizes) > 1:
        raise InputError(
            f"{path} has the size {size} with {component_count} components per voxel. "
            "Expected three spatial axes and at most one channel axis."
        )
    spatial_shape = size[:rank][::-1]
    shape = (*spatial_shape, *extra_sizes) if component_count > 1 else (*extra_sizes, *spatial_shape)
    pixels = LazyArray.from_loader(shape, _get_dtype(header), lambda: _read_pixels(path, image_io).reshape(shape))
    channel_axis = -1 if component_count > 1 else 0 if extra_sizes else None
    return _create_raster(path, pixels, channel_axis, _build_affine(header), rank)


def open_dicom_series(directory: Path) -> Raster:
    """Open a directory that holds one DICOM series as a volume, whose slices are read on demand."""
    series_ids = sitk.ImageSeriesReader.GetGDCMSeriesIDs(str(directory))
    if len(series_ids) != 1:
        raise InputError(
            f"{directory} holds {len(series_ids)} DICOM series, but a volume is one series. "
            "Move each series into its own directory."
        )
    paths = [Path(name) for name in sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory), series_ids[0])]
    headers = [_read_header(path, "GDCMImageIO") for path in paths]
    (width, height, _), component_count = headers[0].GetSize(), headers[0].GetNumberOfComponents()
    if len(paths) < 2 or any(header.GetSize() != (width, height, 1) for header in headers):
        raise InputError(f"The DICOM files in {directory} are not slices of one size. Pass one file instead.")
    affine = _build_affine(headers[0])
    affine[:3, 2] = _compute_slice_step(headers, directory)
    shape = (len(paths), height, width, *[component_count] * (component_count > 1))
    dtype = np.result_type(*{_get_dtype(header) for header in headers})

    def read_window(window: Window) -> np.ndarray:
        values = np.empty(get_window_shape(window), dtype)
        for index, path in enumerate(paths[window[0]]):
            values[index] = _read_pixels(path, "GDCMImageIO")[0][window[1:]]
        return values

    pixels = LazyArray(shape, dtype, read_window, (1, *shape[1:]))
    return _create_raster(directory, pixels, -1 if component_count > 1 else None, affine, 3)


def read_series_uid(path: Path) -> str | None:
    """Return the series UID of a DICOM slice, or None if the file is unreadable or is no slice with a position."""
    try:
        header = _read_header(path, "GDCMImageIO")
    except RuntimeError:
        return None
    is_slice = header.GetSize()[2] == 1 and all(map(header.HasMetaDataKey, (_SERIES_UID_TAG, _POSITION_TAG)))
    return header.GetMetaData(_SERIES_UID_TAG) if is_slice else None


def _read_header(path: Path, image_io: str) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(image_io)
    reader.ReadImageInformation()
    return reader


def _read_pixels(path: Path, image_io: str) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO=image_io))


def _get_dtype(header: sitk.ImageFileReader) -> np.dtype:
    return sitk.GetArrayFromImage(sitk.Image([1, 1], header.GetPixelID())).dtype


def _build_affine(header: sitk.ImageFileReader) -> np.ndarray:
    """Return the (4, 4) affine from (x, y, z) indices to LPS coordinates."""
    dimension, affine = header.GetDimension(), np.eye(4)
    rank = min(dimension, 3)
    affine[:rank, :rank] = (np.reshape(header.GetDirection(), (dimension, -1)) * header.GetSpacing())[:rank, :rank]
    affine[:rank, 3] = header.GetOrigin()[:rank]
    return affine


def _compute_slice_step(headers: Sequence[sitk.ImageFileReader], directory: Path) -> np.ndarray:
    origins = np.array([header.GetOrigin() for header in headers])
    step = (origins[-1] - origins[0]) / (len(origins) - 1)
    offsets = np.linalg.norm(origins - np.linspace(origins[0], origins[-1], len(origins)), axis=1)
    if not offsets.max() < _MAX_SLICE_OFFSET * np.linalg.norm(step):
        distances = np.linalg.norm(np.diff(origins, axis=0), axis=1)
        raise InputError(
            f"The DICOM slices in {directory} are {distances.min():.3g} to {distances.max():.3g} mm apart, but a "
            "volume needs a uniform step. Add the missing slices, remove repeated ones, or resample the series."
        )
    return step


def _create_raster(path: Path, pixels: LazyArray, channel_axis: int | None, affine: np.ndarray, rank: int) -> Raster:
    geometry = Geometry(_LPS_TO_RAS @ affine, "patient").transpose(tuple(range(rank))[::-1])
    spacing = np.linalg.norm(geometry.affine[:3, :rank], axis=0)
    # Sigmas of 2-D images are in pixel widths in every other format too.
    spacing = spacing / spacing[-1] if rank == 2 else spacing
    return Raster(path, "itk", pixels, channel_axis, spacing=tuple(spacing.tolist()), geometry=geometry)


def write_itk_mask(path: Path, ids: np.ndarray, geometry: Geometry | None, spacing: tuple[float, ...] | None) -> None:
    """Write (z, y, x) or (y, x) ids as compressed NRRD or MetaImage, as the suffix of `path` says."""
    if geometry is None:
        image = sitk.GetImageFromArray(ids)
        image.SetSpacing((spacing or (1,) * ids.ndim)[::-1])
    else:
        affine = _LPS_TO_RAS @ geometry.transpose(tuple(range(ids.ndim))[::-1]).affine
        affine[:3] *= geometry.unit
        # A slice outside the plane z = 0 needs a third axis to keep its position.
        rank = 3 if affine[2, [0, 1, 3]].any() else ids.ndim
        image = sitk.GetImageFromArray(ids.reshape((1,) * (rank - ids.ndim) + ids.shape))
        steps = np.linalg.norm(affine[:rank, :rank], axis=0)
        image.SetSpacing(steps.tolist())
        image.SetDirection((affine[:rank, :rank] / steps).ravel().tolist())
        image.SetOrigin(affine[:rank, 3].tolist())
    is_nrrd = path.suffix.lower() == ".nrrd"
    try:
        sitk.WriteImage(image, str(path), useCompression=True, imageIO="NrrdImageIO" if is_nrrd else "MetaImageIO")
        # ITK ignores a failure to flush its last buffer, so the compressed stream is verified by its checksum.
        payload = path.read_bytes().partition(b"\n\n" if is_nrrd else b"ElementDataFile = LOCAL\n")[2]
        is_complete = len((gzip if is_nrrd else zlib).decompress(payload)) == ids.nbytes
    except (RuntimeError, EOFError, zlib.error, gzip.BadGzipFile):
        is_complete = False
    if not is_complete:
        raise OSError(errno.EIO, "The write was incomplete; the disk may be full or the directory read-only", str(path))
