"""Writing TIFF, GeoTIFF and OME-TIFF."""

from collections.abc import Iterator
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from crispseg.io.lazy_array import LazyArray
from crispseg.io.raster import Raster
from crispseg.io.tiff import GEO_TAGS, NODATA_TAG

_TILE_SIZE = 256


def write_tiff_mask(path: Path, ids: LazyArray, palette: np.ndarray, like: Raster | None, nodata: int | None) -> None:
    """Write 2-D or 3-D ids one row of tiles at a time, with the georeferencing or the calibration of `like`."""
    has_palette = ids.dtype == np.uint8
    _write_tiles(
        path,
        ids,
        "ZYX"[-ids.ndim :],
        like,
        nodata,
        compressionargs={"level": 7},  # Lower levels of libdeflate miss the long runs of a mask.
        photometric="palette" if has_palette else "minisblack",
        colormap=palette.T.astype(np.uint16) * 257 if has_palette else None,
    )


def write_tiff_probs(path: Path, probs: LazyArray, like: Raster, *, has_nodata: bool) -> None:
    """Write (L, *shape) probabilities in the same way, as the bands of an image or the channels of a volume."""
    axes, options = ("CZYX", {}) if probs.ndim == 4 else ("SYX", {"planarconfig": "separate"})
    nodata = np.nan if has_nodata else None
    _write_tiles(path, probs, axes, like, nodata, compressionargs={"level": 1}, photometric="minisblack", **options)


def _write_tiles(
    path: Path, values: LazyArray, axes: str, like: Raster | None, nodata: float | None, **options: Any
) -> None:
    tags: list[Any] = [] if nodata is None else [(NODATA_TAG, "s", 0, str(nodata), True)]
    spatial_axes, metadata = axes.lstrip("CS"), dict[str, Any](axes=axes)
    if like is not None and (like.format == "geotiff" or (like.geometry is not None and not like.is_medical)):
        tags += _read_geo_tags(like.path)
    elif like is not None and like.pixel_width:
        sizes = np.multiply(like.spacing or (1,) * len(spatial_axes), like.pixel_width).tolist()
        metadata |= {f"PhysicalSize{axis}": size for axis, size in zip(spatial_axes, sizes, strict=True)}
        options["ome"] = True
    tifffile.imwrite(
        path,
        _iterate_tiles(values),
        shape=values.shape,
        dtype=values.dtype,
        tile=(_TILE_SIZE, _TILE_SIZE),
        compression="zlib",
        bigtiff=values.size * values.dtype.itemsize > 1 << 31,
        extratags=tags,
        maxworkers=1,
        metadata=metadata,
        **options,
    )


def _read_geo_tags(path: Path) -> list[Any]:
    from crispseg.io.geotiff import encode_georeferencing

    with tifffile.TiffFile(BytesIO(encode_georeferencing(path))) as template:
        return [tag.astuple() for tag in template.pages.first.tags if tag.code in GEO_TAGS]


def _iterate_tiles(ids: LazyArray) -> Iterator[np.ndarray]:
    *page_shape, height, width = ids.shape
    for *page, top in product(*map(range, page_shape), range(0, height, _TILE_SIZE)):
        window = (*(slice(index, index + 1) for index in page), slice(top, top + _TILE_SIZE))
        rows = ids[window].reshape(-1, width)
        for left in range(0, width, _TILE_SIZE):
            yield rows[:, left : left + _TILE_SIZE]


def write_tiff_image(path: Path, image: np.ndarray) -> None:
    """Write an (H, W[, C]) image."""
    channel_count = image.shape[2] if image.ndim == 3 else 1
    photometric = "rgb" if channel_count in (3, 4) else "minisblack"
    planar_config = "contig" if channel_count > 1 else None
    tifffile.imwrite(path, image, photometric=photometric, planarconfig=planar_config, compression="zlib")
