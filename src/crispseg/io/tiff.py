"""Reading TIFF of any bit depth, channel count, page count and compression, in windows."""

import logging
import math
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from crispseg.io.lazy_array import LazyArray, RawArray, get_window_shape, normalize_window, shift_window
from crispseg.io.microscopy import read_calibration
from crispseg.io.raster import Raster
from crispseg.io.sidecars import list_gdal_sidecars, read_unparsed_position
from crispseg.utils.errors import InputError
from crispseg.utils.types import Window

NODATA_TAG = 42113
GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
"""Pixel scale, tie points, transformation matrix, the three GeoKey tags, and rational polynomial coefficients."""
_ORIENTATION_TAG, _GDAL_METADATA_TAG = 274, 42112
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_PLAIN_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)
"""tifffile decodes these faster than GDAL. GDAL reads other codecs and sparse files, which can encode nodata."""
_GDAL_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR)
"""Those for which GDAL returns the same stored values as tifffile."""

# tifffile logs an error for GDAL's usual float32 nodata value, the lowest finite one. GDAL reads that tag here.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


def open_tiff(path: Path) -> Raster:
    """Open a TIFF. Samples and channels become the channel axis; other pages become the slices of a volume."""
    flags: dict[str, Any] = {}
    with tifffile.TiffFile(path) as file:
        # Pages that tifffile appended one at a time are one series each; the generic series stacks them.
        if file.is_shaped and len(file.series) > 1:
            flags["is_shaped"] = False
    with tifffile.TiffFile(path, **flags) as file:
        series = _select_series(file, path)
        page = series.keyframe
        if page.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB) or (
            page.photometric == PHOTOMETRIC.YCBCR and page.compression not in _JPEG_COMPRESSIONS
        ):
            from crispseg.io.pillow import open_bitmap

            return open_bitmap(path, path.read_bytes())
        raster, spatial_axes = _open_series(file, series, path, flags)
        has_sidecars = bool(list_gdal_sidecars(path))
        position = read_unparsed_position(path) if has_sidecars else None
        if _requires_gdal(file, series) or (has_sidecars and position is None):
            raster = _open_with_gdal(raster, series)
        else:
            nodata = float(page.tags.valueof(NODATA_TAG).replace(",", ".")) if NODATA_TAG in page.tags else None
            raster = replace(raster, nodata=nodata, unparsed_position=position)
        if "YX" in spatial_axes and raster.geometry is None:  # A geotransform describes the pixels as stored.
            raster = raster.apply_orientation(page.tags.valueof(_ORIENTATION_TAG), spatial_axes.index("Y"))
        return _apply_photometric(raster, page)


def _open_series(file: tifffile.TiffFile, series: Any, path: Path, flags: dict[str, Any]) -> tuple[Raster, str]:
    """Return the stored values, and tifffile's codes for the spatial axes."""
    pixels, axes, page = _open_stored_values(file, series, path, flags), series.axes, series.keyframe
    # tifffile.imwrite keeps a trailing axis of length 1 as an axis of its own.
    if pixels.ndim > 2 and pixels.shape[-1] == 1 and axes[-1] != "X":
        pixels, axes = pixels.drop_axis(-1), axes[:-1]
    channel_axes = [axis for axis, code in enumerate(axes) if code in "SC"]
    if len(channel_axes) > 1:
        raise InputError(f"{path} has both channels and color samples (axes {axes}). Save it with one of them.")
    spatial_axes = axes.replace("C", "").replace("S", "")
    spacing, pixel_width = read_calibration(file, spatial_axes)
    # Parsing OME-XML again is needed only if the channels can be a third spatial axis.
    stack_spacing = spacing if spatial_axes == "ZYX" or pixels.ndim == 2 else read_calibration(file, "ZYX")[0]
    raster = Raster(
        path,
        "tiff",
        pixels,
        channel_axis=channel_axes[0] if channel_axes else "auto" if set(axes) & set("QI") else None,
        has_alpha="S" in axes and page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)),
        lossy=page.compression in _JPEG_COMPRESSIONS,
        spacing=spacing,
        stack_spacing=stack_spacing,
        pixel_width=pixel_width,
    )
    return raster, spatial_axes


def _requires_gdal(file: tifffile.TiffFile, series: Any) -> bool:
    """Whether the file has georeferencing, or nodata or a scale in a form that GDAL defines."""
    page = series.keyframe
    return (
        any(tag in page.tags for tag in (*GEO_TAGS, _GDAL_METADATA_TAG))
        or (NODATA_TAG in page.tags and series.dtype.kind == "f")
        or page.compression == COMPRESSION.LERC
        or any(other.keyframe.is_mask for other in file.series[1:])
    )


def _open_with_gdal(raster: Raster, series: Any) -> Raster:
    from crispseg.io.geotiff import attach_gdal_metadata, open_gdal_pixels

    page, pixels, channel_axis = series.keyframe, raster.pixels, raster.channel_axis
    is_plain = page.compression in _PLAIN_COMPRESSIONS and all(page.databytecounts)
    is_supported = series.axes in ("YX", "YXS", "SYX") and page.photometric in _GDAL_PHOTOMETRICS
    if is_supported and not is_plain and pixels.dtype != bool:
        pixels = open_gdal_pixels(raster.path, series.axes)
    elif channel_axis == "auto" and pixels.ndim == 3 and page.is_geotiff:  # The pages of a map are channels.
        channel_axis = 0
    return attach_gdal_metadata(replace(raster, format="geotiff", pixels=pixels, channel_axis=channel_axis))


def _select_series(file: tifffile.TiffFile, path: Path) -> Any:
    if not file.series:
        raise InputError(f"{path} is a TIFF without an image. It may be truncated: save it again.")
    first, *others = file.series
    other_images = [other for other in others if not (other.keyframe.is_reduced or other.keyframe.is_mask)]
    # A slide scanner's further series are its label and overview photos.
    if other_images and first.kind in ("generic", "shaped", "ome"):
        shapes = ", ".join(str(series.shape) for series in (first, *other_images[:3]))
        raise InputError(f"{path} holds several separate images ({shapes}). Save each in its own file.")
    return first


def _apply_photometric(raster: Raster, page: Any) -> Raster:
    """Convert palette indices, CMYK and inverted grayscale to the displayed values."""
    stored = raster.pixels
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and raster.channel_count == 1:
        table = page.colormap.T
        palette = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        colors = stored.map_pixels(lambda indices: palette.take(indices, axis=0), None)
        return replace(raster, pixels=colors, channel_axis=-1, indices=stored, palette=palette)
    if stored.dtype.kind not in "ub":
        return raster
    full_scale = (1 << int(np.max(page.bitspersample))) - 1
    if page.photometric == PHOTOMETRIC.SEPARATED and raster.channel_count == 4 + len(page.extrasamples):
        colors = stored.map_pixels(partial(_convert_cmyk_to_rgb, full_scale=full_scale), int(raster.channel_axis or 0))
        return replace(raster, pixels=colors, channel_axis=-1)
    inverted = page.photometric == PHOTOMETRIC.MINISWHITE and raster.channel_count == 1
    if stored.dtype == bool:
        levels = stored.map(lambda bits: (bits != inverted) * np.uint8(255), np.uint8)
        return replace(raster, pixels=levels, indices=stored.map(lambda bits: bits.astype(np.uint8), np.uint8))
    return (
        replace(raster, pixels=stored.map(lambda levels: full_scale - levels), indices=stored) if inverted else raster
    )


def _convert_cmyk_to_rgb(cmyk: np.ndarray, full_scale: int) -> np.ndarray:
    rgb = (full_scale - cmyk[..., :3]) * ((full_scale - cmyk[..., 3:4]) / np.float32(full_scale))
    return np.concatenate([rgb.round().astype(cmyk.dtype), cmyk[..., 4:]], axis=-1)


def _open_stored_values(file: tifffile.TiffFile, series: Any, path: Path, flags: dict[str, Any]) -> LazyArray:
    shape, page = series.shape, series.keyframe
    if series.dataoffset is not None and page.is_final:
        return RawArray(path, shape, series.dtype.newbyteorder(file.byteorder), series.dataoffset).to_lazy_array()
    pages = shape[: len(shape) - page.ndim]
    if shape[len(pages) :] != page.shape or math.prod(pages) != len(series) or series.is_multifile:
        return LazyArray.from_loader(shape, series.dtype, lambda: tifffile.imread(path, **flags).reshape(shape))

    def read_window(window: Window) -> np.ndarray:
        with tifffile.TiffFile(path, **flags) as opened:
            if get_window_shape(window) == shape:
                return opened.series[0].asarray()
            values = np.empty(get_window_shape(window), series.dtype)
            page_indices = np.asarray(np.arange(math.prod(pages)).reshape(pages)[window[: len(pages)]])
            for coordinates, index in np.ndenumerate(page_indices):
                values[coordinates] = _read_page_window(opened, opened.series[0][int(index)], window[len(pages) :])
            return values

    segment = _get_segment_shape(page)
    block = (1,) * len(pages) + tuple(segment[axis] for axis in _get_stored_axes(page))
    return LazyArray(shape, series.dtype, read_window, tuple(map(min, block, shape)))


def _get_stored_axes(page: Any) -> list[int]:
    """Return the index of each of a page's axes in tifffile's (plane, depth, row, column, sample) form."""
    return [{"Z": 1, "Y": 2, "X": 3, "S": 4 if axis else 0}[name] for axis, name in enumerate(page.axes)]


def _get_segment_shape(page: Any) -> tuple[int, ...]:
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, page.shaped[4]
    return 1, 1, page.rowsperstrip, page.imagewidth, page.shaped[4]


def _read_page_window(file: tifffile.TiffFile, frame: Any, window: Window) -> np.ndarray:
    """Decode only those tiles or strips of a page that the window touches."""
    page = frame.keyframe
    axis_slices = dict(zip(_get_stored_axes(page), window, strict=True))
    requested = normalize_window(tuple(axis_slices.get(axis, slice(None)) for axis in range(5)), page.shaped)
    segment = _get_segment_shape(page)
    counts = [math.ceil(size / step) for size, step in zip(page.shaped, segment, strict=True)]
    segment_ranges = [
        range(axis_slice.start // step, math.ceil(axis_slice.stop / step))
        for axis_slice, step in zip(requested, segment, strict=True)
    ]
    values = np.empty(get_window_shape(requested), page.dtype)
    for coordinates in product(*segment_ranges):
        index = int(np.ravel_multi_index(coordinates, counts))
        if frame.databytecounts[index]:
            file.filehandle.seek(frame.dataoffsets[index])
            data = file.filehandle.read(frame.databytecounts[index])
            decoded = page.decode(data, index, jpegtables=frame.jpegtables, jpegheader=page.jpegheader)[0][None]
        else:  # A sparse file omits its empty tiles.
            decoded = np.full(segment, page.nodata, page.dtype)
        corner = [index * step for index, step in zip(coordinates, segment, strict=True)]
        intersection = tuple(
            slice(max(axis_slice.start, start), min(axis_slice.stop, start + size))
            for axis_slice, start, size in zip(requested, corner, decoded.shape, strict=True)
        )
        values[shift_window(intersection, [-axis_slice.start for axis_slice in requested])] = decoded[
            shift_window(intersection, [-start for start in corner])
        ]
    return values.reshape(get_window_shape(window))
