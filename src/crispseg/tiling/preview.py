"""An overlay of a mask on its image, for rasters of any size and for volumes."""

import numpy as np

from crispseg.io.colors import Colors, create_palette, overlay
from crispseg.io.lazy_array import LazyArray

MAX_PREVIEW_PIXELS = 1 << 24
PREVIEW_BYTES_PER_PIXEL = 48
"""An upper bound on the peak memory of `draw_preview`."""


def draw_preview(
    image: LazyArray,
    labels: LazyArray,
    colors: Colors | None,
    nodata: int | None,
    max_pixel_count: int = MAX_PREVIEW_PIXELS,
) -> np.ndarray:
    """Draw the overlay of a channels-last image. A large one is subsampled, and a volume shows its middle slice."""
    if image.ndim > labels.ndim:
        image = image.crop((*[slice(None)] * labels.ndim, slice(3)))
    if labels.ndim == 3:
        axis = int(np.argmin(labels.shape))
        window = (*[slice(None)] * axis, slice(labels.shape[axis] // 2, None))
        image, labels = (array.crop(window).drop_axis(axis) for array in (image, labels))
    black_ids = np.flatnonzero(~create_palette(colors, 256).any(axis=1)).tolist()
    pixels, ids = (array.read_thumbnail(2, max_pixel_count) for array in (image, labels))
    return overlay(pixels, ids, colors, clear=black_ids if nodata is None else [*black_ids, nodata])
