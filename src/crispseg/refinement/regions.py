"""`superpixels`: the SLIC segmentation of the `Superpixels` term, for inspection and reuse."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import check_integer, to_image_array
from crispseg.core.guide_image import prepare_image
from crispseg.core.layout import MAX_PHOTO_CHANNELS
from crispseg.crf.terms import Superpixels
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import get_default_thread_count
from crispseg.utils.types import ArrayInput, Axis


def superpixels(
    image: ArrayInput,
    size: float = 200,
    *,
    compactness: float = 30,
    channel_axis: Axis = "auto",
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: ArrayInput | None = None,
    threads: int | None = None,
) -> NDArray[np.int32]:
    """Compute the superpixels that the `Superpixels` term uses: SLIC, with every superpixel connected.

    Parameters
    ----------
    image : (H, W[, C]) or (D, H, W[, C]) array
    size, compactness : float
        As for `Superpixels`.
    channel_axis : int, None or "auto"
        By default the last or else the first axis, if it has up to 4 entries. Other 3-D arrays count as volumes.

    The other arguments are those of `refine`.

    Returns
    -------
    int32 array of the image's spatial shape
        Ids from 0, and -1 at nodata pixels.

    Examples
    --------
    >>> superpixels([[0, 0, 0, 255, 255, 255, 255, 255]] * 4, size=16)[0]
    array([0, 0, 0, 1, 1, 1, 1, 1], dtype=int32)
    """
    term, pixels = Superpixels(size, compactness=compactness), to_image_array(image, "image")
    axis: Any = channel_axis
    if channel_axis == "auto":
        short_axes = [axis for axis in (-1, 0) if pixels.ndim > 2 and pixels.shape[axis] <= MAX_PHOTO_CHANNELS]
        axis = short_axes[0] if short_axes else -1 if pixels.ndim == 4 else None
    if pixels.ndim - (axis is not None) not in (2, 3) or axis not in (None, *range(-pixels.ndim, pixels.ndim)):
        raise InputError(
            f"image must be (H, W[, C]) or (D, H, W[, C]), but it has shape {pixels.shape} with "
            f"channel_axis={channel_axis!r}."
        )
    shape = pixels.shape if axis is None else np.moveaxis(pixels, axis, 0).shape[1:]
    guide_image = prepare_image(pixels, shape, axis, spacing=spacing, value_range=value_range, nodata=nodata)
    thread_count = get_default_thread_count() if threads is None else check_integer(threads, "threads", 1)
    return term.compute_segments(guide_image, thread_count).reshape(shape)
