"""GeoTIFF pixels, and the georeferencing, nodata and scale of any format that GDAL reads, through rasterio."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from crispseg.core.nodata import is_sentinel_value
from crispseg.io.geometry import Geometry
from crispseg.io.lazy_array import LazyArray, Window, get_window_shape, iterate_windows, shift_window
from crispseg.io.raster import Raster
from crispseg.utils.errors import require_extra

with require_extra("geo", "Reading a georeferenced file"):
    import rasterio
    import rasterio.transform
    import rasterio.windows
    from rasterio.crs import CRS
    from rasterio.enums import MaskFlags
    from rasterio.errors import NotGeoreferencedWarning
    from rasterio.io import DatasetReader

_CACHE_BYTES = 1 << 24
"""The size of GDAL's block cache. Its default is 5% of the machine's memory."""
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "BMP", "GIF", "WEBP", "PNM"]
"""Formats that cannot refer to other files or to URLs."""
_MAX_EXACT_FLOAT32 = 1 << 24

# Filtered for this module, because warnings.catch_warnings is not thread-safe and windows are read on several threads.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=__name__)


@contextmanager
def _open_dataset(path: Path) -> Iterator[DatasetReader]:
    with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), DatasetReader(path.absolute(), driver=_DRIVERS) as dataset:
        yield dataset


def open_gdal_pixels(path: Path, axes: str) -> LazyArray:
    """Open the stored values of a TIFF with one page. `axes` is "YX", "YXS" or "SYX", where S is the band axis."""
    with _open_dataset(path) as dataset:
        shape, dtype = (dataset.count, *dataset.shape), np.dtype(dataset.dtypes[0])
        block_shape = (dataset.count, *dataset.block_shapes[0])

    def read_window(window: Window) -> np.ndarray:
        if 0 in get_window_shape(window):
            return np.empty(get_window_shape(window), dtype)
        with _open_dataset(path) as dataset:
            return dataset.read(dataset.indexes[window[0]], window=_convert_window(window[1:]))

    pixels = LazyArray(shape, dtype, read_window, tuple(map(min, block_shape, shape)))
    return pixels.drop_axis(0) if axes == "YX" else pixels.transpose(["SYX".index(axis) for axis in axes])


def attach_gdal_metadata(raster: Raster) -> Raster:
    """Set the geometry, the nodata and the scales of `raster` to those that GDAL reads from its file."""
    with _open_dataset(raster.path) as dataset:
        scales = tuple(zip(dataset.scales, dataset.offsets, strict=True))
        nodata, nodata_mask = _read_nodata(dataset, raster.path)
        geometry = _read_geometry(dataset)
    if len(raster.shape) != 2:  # GDAL sees only the first page of a stack.
        nodata_mask = None
    return replace(
        raster,
        geometry=geometry,
        nodata=nodata,
        nodata_mask=nodata_mask,
        scales=None if set(scales) == {(1, 0)} else scales,
    )


def _read_geometry(dataset: DatasetReader) -> Geometry | None:
    transform, crs = dataset.transform, dataset.crs
    if transform.is_identity and len(dataset.gcps[0]) >= 3:
        # Grids that share their control points share the error of the fit, so their relative position is exact.
        transform, crs = rasterio.transform.from_gcps(dataset.gcps[0]), dataset.gcps[1]
    if transform.is_identity or transform.is_degenerate:
        return None
    a, b, c, d, e, f = transform[:6]
    affine = np.array([[b, a, 0, c + (a + b) / 2], [e, d, 0, f + (d + e) / 2], [0, 0, 1, 0], [0, 0, 0, 1]])
    return Geometry(affine, "map", crs or None)


def _read_nodata(dataset: DatasetReader, path: Path) -> tuple[float | None, LazyArray | None]:
    """Return the nodata value, and GDAL's mask where it differs from a comparison with that value."""
    is_float, value = np.dtype(dataset.dtypes[0]).kind == "f", dataset.nodata
    flags = set(dataset.mask_flag_enums[0])
    declared_values = {repr(band_value) for band_value in dataset.nodatavals}
    if MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
        value, bands = None, [1]
    elif declared_values == {"None"}:
        return np.nan if is_float else None, None
    elif len(declared_values) == 1 and (np.isnan(value) or (abs(value) < _MAX_EXACT_FLOAT32 and value % 1 == 0)):
        return value, None  # Comparing saves decoding each window twice.
    else:
        bands = [band for band, band_value in enumerate(dataset.nodatavals, 1) if band_value is not None]
        value = dataset.nodatavals[bands[0] - 1] or None
    combine = np.logical_or if value is not None and is_sentinel_value(value) else np.logical_and
    block_shape = tuple(map(min, dataset.block_shapes[0], dataset.shape))

    def read_window(window: Window) -> np.ndarray:
        mask = np.empty(get_window_shape(window), bool)
        with _open_dataset(path) as reopened:
            # Each part fits in the block cache, so that interleaved bands are decoded once.
            for part in iterate_windows(mask.shape, (512, 512)):
                source = _convert_window(shift_window(part, [axis_slice.start for axis_slice in window]))
                mask[part] = combine.reduce(reopened.read_masks(bands, window=source) == 0)
                if is_float:
                    mask[part] |= np.isnan(reopened.read(window=source)).any(axis=0)
        return mask

    return value, LazyArray(dataset.shape, np.dtype(bool), read_window, block_shape)


def _convert_window(window: Window) -> rasterio.windows.Window:
    return rasterio.windows.Window.from_slices(*window)


def reproject_points(points: np.ndarray, source_crs: CRS, target_crs: CRS) -> np.ndarray:
    """Convert (n, 3) map coordinates to another CRS. The result is NaN if no conversion exists."""
    from rasterio._err import CPLE_BaseError
    from rasterio.warp import transform

    try:
        with rasterio.Env():
            return np.column_stack([*transform(source_crs, target_crs, points[:, 0], points[:, 1]), points[:, 2]])
    except CPLE_BaseError:
        return np.full_like(points, np.nan)


def encode_georeferencing(path: Path) -> bytes:
    """Return a GeoTIFF of one pixel with the georeferencing of `path`, from which the TIFF writer copies the tags.

    GDAL does not write the mask itself, because it reports no error when the disk fills up while it closes a file.
    """
    with (
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        _open_dataset(path) as source,
        rasterio.MemoryFile() as memory,
    ):
        points, points_crs = source.gcps
        location = {"transform": source.transform, "crs": source.crs}
        if points and source.transform.is_identity:
            location = {"gcps": points, "crs": points_crs or CRS()}
        with memory.open("GTiff", 1, 1, 1, dtype="uint8", rpcs=source.rpcs, **location) as template:
            template.update_tags(AREA_OR_POINT=source.tags().get("AREA_OR_POINT", "Area"))
        return memory.read()
