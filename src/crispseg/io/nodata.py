"""The pixels that a file declares to be nodata, and the scale and offset of the others."""

from dataclasses import replace
from functools import reduce

import numpy as np

from crispseg.core.grid_sampling import create_grid_indices, read_grid
from crispseg.core.nodata import compute_nodata_mask
from crispseg.io.lazy_array import LazyArray
from crispseg.io.raster import Raster


def open_nodata_mask(raster: Raster, channel_axis: int | None = None, nodata: float | None = None) -> LazyArray | None:
    """Return the nodata pixels of `raster`, or None if it declares none.

    These are the pixels that hold the nodata value, that GDAL masks, or that are transparent in a GeoTIFF.

    Parameters
    ----------
    channel_axis : int, optional
        The channel axis, if `raster.channel_axis` is "auto".
    nodata : float, optional
        Replaces the value that the file declares.
    """
    axis = raster.channel_axis if isinstance(raster.channel_axis, int) else channel_axis
    masks, has_alpha = [], raster.has_alpha and (raster.format != "geotiff" or _is_transparency(raster.pixels))
    if raster.nodata_mask is not None and (nodata is None or raster.nodata is None):
        masks.append(raster.nodata_mask)
    value = raster.nodata if nodata is None and not masks else nodata
    if value is None and not masks and raster.is_medical and raster.pixels.dtype.kind == "f":
        value = np.nan  # These formats cannot declare nodata, so tools such as SPM write NaN.
    if value is not None and raster.indices is not None:
        masks.append(raster.indices.map(lambda indices: compute_nodata_mask(indices[..., None], value), bool))
    elif value is not None:
        channels = (..., None) if axis is None else (..., slice(-1 if has_alpha else None))
        masks.append(raster.pixels.map_pixels(lambda pixels: compute_nodata_mask(pixels[channels], value), axis))
    if has_alpha and raster.format == "geotiff":
        masks.append(raster.pixels.map_pixels(lambda pixels: pixels[..., -1] == 0, axis))
    return merge_masks(*masks)


def _is_transparency(pixels: LazyArray) -> bool:
    """Whether the last channel is mostly 0 or its maximum. GDAL also tags an 8-bit near-infrared channel as alpha."""
    values = read_grid(pixels, create_grid_indices(pixels.shape[:-1], 8))[..., -1]
    return bool(np.mean((values == 0) | (values == values.max())) > 0.5)


def merge_masks(*masks: LazyArray | None) -> LazyArray | None:
    """Return the union of the boolean arrays among `masks`, or None if there is none."""
    arrays = [mask for mask in masks if mask is not None]
    if len(arrays) < 2:
        return arrays[0] if arrays else None
    return replace(arrays[0], fetch=lambda window: reduce(np.logical_or, (array[window] for array in arrays)))


def resolve_nodata(raster: Raster, *, ignore_zero: bool) -> Raster:
    """Move every form of nodata into `nodata_mask`, so that `pixels` can be converted.

    With `ignore_zero`, a declared value of 0 marks nothing. Masks and probabilities often inherit that declaration from
    their image, and in them 0 is the background.
    """
    if raster.is_medical:
        return raster
    declared = replace(raster, nodata=None) if ignore_zero and raster.nodata == 0 else raster
    if raster.pixels.dtype.kind == "f" and raster.nodata is not None and not np.isinf(raster.nodata):
        # In an image, infinity is nodata. In scores, it is the logit of a probability of 0 or 1.
        declared = replace(declared, pixels=raster.pixels.map(lambda values: np.where(np.isinf(values), 0.5, values)))
    return replace(raster, nodata_mask=open_nodata_mask(declared))


def apply_scales(raster: Raster) -> Raster:
    """Convert stored values to `stored * scale + offset`. Call `resolve_nodata` first."""
    if raster.scales is None or raster.palette is not None:
        return raster
    scales, offsets = np.array(raster.scales).T

    def scale_pixels(stored: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # Nodata values can overflow.
            return (stored * scales + offsets).astype(np.float32)

    axis = raster.channel_axis if isinstance(raster.channel_axis, int) else None
    pixels = raster.pixels.map_pixels(scale_pixels, axis)
    return replace(raster, pixels=pixels, channel_axis=None if axis is None else -1, scales=None, nodata=None)
