"""Reading a mask on the grid of its image, following the geometry and EXIF orientation of both files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from crispseg.core.detections import Region
from crispseg.io.alignment import align_mask
from crispseg.io.lazy_array import LazyArray
from crispseg.io.mask_decoding.decoder import MaskDecoder
from crispseg.io.masks import MASK_KEYS
from crispseg.io.nodata import open_nodata_mask
from crispseg.io.orientation import match_orientation
from crispseg.io.raster import ORIENTATIONS, Raster
from crispseg.io.reading import open_raster, read_image
from crispseg.utils.errors import InputError

MaskOrientation = Literal["auto", "displayed", "stored"]
"""Whether a mask was drawn after or before the EXIF orientation of its image was applied."""


def decode_aligned_mask(decoder: MaskDecoder, path: Path, orientation: MaskOrientation, image: Raster) -> np.ndarray:
    """Decode the mask file `path` on the grid of `image`. Pixels that it does not cover get the ignore index."""
    if path.suffix.lower() == ".mat":
        return align_ids(decoder(path), path, orientation, image)
    return decoder(align_mask(open_raster(path, preferred_keys=MASK_KEYS), image, orientation=orientation))


def rasterize_aligned_mask(
    rasterize: Callable[[Raster], np.ndarray],
    path: Path,
    orientation: MaskOrientation,
    image: Raster,
    *,
    is_displayed: bool = False,
) -> np.ndarray:
    """Rasterize the annotations in `path` on the grid of `image`.

    `is_displayed` says that the format's tools apply the EXIF orientation, so that only another shape overrides it.
    """
    ids = rasterize(image)
    if is_displayed and orientation == "auto" and ids.shape == image.shape:
        return ids
    return align_ids(ids, path, orientation, image)


def open_pixel_grid(path: Path) -> Raster:
    """Return a raster with the shape and orientation of an image, which is all that polygons depend on.

    For an unrotated JPEG only the header is read, because opening the whole file takes as long as drawing its mask.
    """
    with suppress(OSError, SyntaxError), JpegImageFile(path) as header:
        if header.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return Raster.from_array(np.broadcast_to(np.uint8(0), (header.height, header.width)), path)
    return open_raster(path)


def align_ids(ids: np.ndarray, path: Path, orientation: MaskOrientation, image: Raster) -> np.ndarray:
    """Apply the EXIF orientation of `image` to `ids`, if they were drawn on its stored pixels."""
    if image.orientation == 1:
        return ids
    return np.ascontiguousarray(align_mask(Raster.from_array(ids, path), image, orientation=orientation).pixels[()])


def read_annotated_image(
    image: Raster,
    regions: Sequence[Region],
    shape: tuple[int, int],
    path: Path,
    orientation: MaskOrientation,
    *,
    is_displayed: bool,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Read `image` and its nodata mask in the orientation in which the file `path` annotates `regions` on `shape`.

    See `rasterize_aligned_mask` for `is_displayed`.
    """
    pixels = read_image(image)
    channel_axis = -1 if pixels.ndim > 2 else None
    nodata = open_nodata_mask(
        replace(image, pixels=LazyArray.from_array(pixels), channel_axis=channel_axis), channel_axis
    )
    arrays = [pixels, *([] if nodata is None else [nodata[()]])]
    if image.orientation != 1 and not (is_displayed and orientation == "auto" and shape == image.shape):
        ids = np.zeros(shape, np.uint8)
        for index, region in enumerate(regions):
            ids[region.window][region.mask] = 1 + index % 254
        mask = Raster.from_array(ids, path)
        if match_orientation(mask, image, orientation, is_mask=True, parameter="mask_orientation") is not mask:
            is_transposed, *flips = ORIENTATIONS[image.orientation]
            arrays = [np.flip(array, tuple(np.flatnonzero(flips))).swapaxes(0, is_transposed) for array in arrays]
    if arrays[0].shape[:2] != shape or pixels.ndim > 3:
        raise InputError(
            f"{path} annotates {image.path.name} with the shape {shape}, but the image has {pixels.shape}. "
            "Check whether it was resized or rotated after annotation."
        )
    return arrays[0], None if nodata is None else arrays[1]
