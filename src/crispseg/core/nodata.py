"""The rule that decides which pixels of an image are nodata."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import to_numeric_array
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput

_MAX_INTENSITY = 65535


def is_sentinel_value(value: float) -> bool:
    """Whether a nodata value cannot be an intensity, so that one channel with it makes the pixel nodata.

    A valid color can have 0 or 255 in one channel, but not NaN, -9999 or 3.4e38.
    """
    return not 0 <= value <= _MAX_INTENSITY


def compute_nodata_mask(image: NDArray[np.generic], nodata: float | Sequence[float] | ArrayInput) -> NDArray[np.bool_]:
    """Find the nodata pixels of an image or of a window of it.

    Parameters
    ----------
    image : (..., C) array
    nodata : float, one float per channel, or a bool array of shape ``image.shape[:-1]``
        A single sentinel value (see `is_sentinel_value`) matches in any channel. Other values, and one value per
        channel, must match in all channels. With a value, a pixel that is NaN or infinite in any channel is nodata.

    Examples
    --------
    >>> compute_nodata_mask(np.array([[0, 0], [0, 7], [-9999, 7]]), 0)
    array([ True, False, False])
    >>> compute_nodata_mask(np.array([[0, 0], [0, 7], [-9999, 7]]), -9999)
    array([False, False,  True])
    """
    values, shape = to_numeric_array(nodata, "nodata"), image.shape[:-1]
    if values.dtype == bool and values.shape == shape:
        return values
    if values.dtype == bool or values.shape not in ((), image.shape[-1:]):
        raise InputError(
            f"nodata= must be one value, one value per channel, or a bool mask of shape {shape} that is True where "
            f"data is missing, but it is an array of {values.dtype} with shape {values.shape}.",
            parameter="nodata",
        )
    combine = np.logical_or if values.ndim == 0 and is_sentinel_value(float(values)) else np.logical_and
    # One channel at a time, because NumPy reductions are slow along a short last axis.
    channels = np.moveaxis(image, -1, 0)
    is_float = image.dtype.kind == "f"
    with np.errstate(over="ignore"):
        channel_values = np.broadcast_to(values.astype(image.dtype) if is_float else values, len(channels))
    mask = reduce(combine, map(np.equal, channels, channel_values))
    return mask | ~reduce(np.logical_and, map(np.isfinite, channels)) if is_float else mask
