"""An image whose channels are in separate files, as in nnU-Net's CASE_0000, CASE_0001 and so on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from crispseg.io.alignment import align_raster
from crispseg.io.lazy_array import LazyArray
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath, Window


def stack_channels(
    image: Raster, paths: Sequence[FilePath], cache: Callable[[LazyArray, bool], LazyArray] | None = None
) -> Raster:
    """Return `image` with the channels of the files in `paths` appended. `cache` is that of `open_inputs`."""
    if not paths:
        return image
    arrays = []
    for raster in (image, *(align_raster(open_raster(path), image) for path in paths)):
        if raster.shape != image.shape:
            raise InputError(
                f"{raster.path} has the shape {raster.shape}, but its channel {image.path} has {image.shape}."
            )
        pixels = raster.move_channels_last().pixels
        pixels = pixels if cache is None else cache(pixels, len(image.shape) == 3)
        arrays.append(pixels if pixels.ndim > len(image.shape) else pixels.append_axis())

    def read_window(window: Window) -> np.ndarray:
        return np.concatenate([array[window[:-1]] for array in arrays], axis=-1)[..., window[-1]]

    shape = (*image.shape, sum(array.shape[-1] for array in arrays))
    stacked = LazyArray(shape, np.result_type(*(array.dtype for array in arrays)), read_window)
    return replace(image, pixels=stacked, channel_axis=-1, indices=None, palette=None, has_alpha=False, scales=None)
