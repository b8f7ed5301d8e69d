"""Files of logits or probabilities: their scale, nodata and alpha channel."""

from dataclasses import replace

import numpy as np

from crispseg.io.lazy_array import LazyArray, read_optional_window, sample_indices
from crispseg.io.nodata import apply_scales, merge_masks, resolve_nodata
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster, read_full_array
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath

_SCORE_KEYS = {"logits": ("logits", "scores"), "probs": ("probs", "probabilities", "softmax", "scores")}
_SAMPLE_PIXEL_COUNT = 1 << 14
_SUM_TOLERANCE = 0.05
_SAMPLE_ROW_COUNT = 32


def read_scores(path: FilePath, key: str | None = None) -> np.ndarray:
    """Read logits or probabilities.

    NumPy arrays are returned as saved, and the channels of other files come first. A GeoTIFF's scale and offset are
    applied, and if it has nodata pixels the result is a masked array. A grayscale bitmap, or the alpha channel of a
    cutout, is the probability of the object, from 0 to 1.
    """
    raster = _convert_scores(open_raster(path, key=key))
    axis = raster.channel_axis
    values = read_full_array(raster, raster.pixels.moveaxis(axis, 0) if isinstance(axis, int) else raster.pixels)
    return mask_scores(values, read_optional_window(raster.nodata_mask))


def mask_scores(values: np.ndarray, nodata_mask: np.ndarray | None) -> np.ndarray:
    """Return label-first `values` as a masked array if the spatial `nodata_mask` has a True pixel."""
    if nodata_mask is None or not nodata_mask.any():
        return values
    return np.ma.masked_array(values, np.broadcast_to(nodata_mask, values.shape).copy())


def open_soft_scores(kind: str, path: FilePath, key: str | None = None) -> Raster:
    """Open a file of "logits" or "probs", with its nodata in `nodata_mask`. Raise InputError if it cannot hold them."""
    raster = open_raster(path, key=key, preferred_keys=_SCORE_KEYS[kind])
    if kind == "logits" and raster.format == "bitmap" and raster.scales is None:
        raise InputError(
            f"{path} is a bitmap, which cannot hold logits. Pass it as probs= or as labels=.",
            parameter=("probs", "labels"),
        )
    raster = _convert_scores(raster)
    if raster.palette is not None:
        raise InputError(f"{path} is a mask with a palette, not a score map. Pass it as labels=.", parameter="labels")
    return raster


def _convert_scores(raster: Raster) -> Raster:
    if raster.format == "bitmap":  # Decoded once, since the values decide how they are read.
        raster = replace(raster, pixels=LazyArray.from_array(read_full_array(raster, raster.pixels)))
    if raster.has_alpha:
        raster = _resolve_alpha(raster.move_channels_last())
    if _is_nodata_saturation(raster):
        raster = replace(raster, nodata=None)
    raster = resolve_nodata(raster, ignore_zero=raster.channel_count == 1)
    if raster.scales is not None and raster.palette is None:
        return apply_scales(raster)
    return _convert_bitmap(raster) if raster.format == "bitmap" else raster


def _is_nodata_saturation(raster: Raster) -> bool:
    """Whether one plane's nodata value is its full scale, and ends the ramps of its probabilities.

    Such a plane has inherited the declaration from its image. True nodata also borders on low probabilities.
    """
    pixels = raster.pixels
    if pixels.ndim != 2 or pixels.dtype.kind != "u" or raster.nodata != (full_scale := np.iinfo(pixels.dtype).max):
        return False
    height, width = pixels.shape
    rows = pixels.read_indices([sample_indices(height, min(height, _SAMPLE_ROW_COUNT)), np.arange(width)])
    is_boundary = np.diff(rows == full_scale, axis=1)
    neighbors = np.minimum(rows[:, 1:], rows[:, :-1])[is_boundary]
    return bool(len(neighbors) and np.mean(neighbors > full_scale / 2) > 0.9)


def _resolve_alpha(raster: Raster) -> Raster:
    """Tell a cutout, whose alpha is the probability, from a nodata channel and from the fourth of four planes."""
    pixels, rank = raster.pixels, len(raster.shape)
    sample = pixels.read_thumbnail(rank, _SAMPLE_PIXEL_COUNT).reshape(-1, raster.channel_count)
    raster = replace(raster, has_alpha=False)
    # TIFF writers declare the last of any four channels to be alpha.
    if raster.channel_count == 4 and _are_score_planes(sample):
        return raster
    alpha = pixels.map_pixels(lambda channels: channels[..., -1], -1)
    is_opaque = raster.format != "geotiff" and sample[:, -1].all() and np.ptp(alpha[()]) == 0
    if raster.format != "geotiff" and not is_opaque:
        return replace(raster, pixels=alpha, channel_axis=None, indices=None, palette=None, scales=None)
    return replace(
        raster,
        pixels=pixels.crop((*[slice(None)] * rank, slice(-1))),
        nodata_mask=merge_masks(raster.nodata_mask, None if is_opaque else alpha.map(np.logical_not, bool)),
        scales=raster.scales and raster.scales[:-1],
    )


def _are_score_planes(sample: np.ndarray) -> bool:
    """Whether the last channel of (N, 4) `sample` is a score and not opacity."""
    if sample.dtype.kind != "u":
        return not (np.isin(sample[:, -1], (0, 255)).all() and sample[:, -1].any())
    # Probabilities sum to at most full scale, which the opacity of a visible pixel reaches alone.
    sums = sample.sum(axis=1, dtype=float)
    sums = sums[sample.min(axis=1) < sample.max(axis=1)]  # Nodata fills all channels alike.
    return bool(len(sums) and np.ptp(sums) <= _SUM_TOLERANCE * sums.max() and sample[:, -1].min() < sample.max())


def _check_full_scale(levels: np.ndarray, full_scale: int, raster: Raster) -> None:
    """Raise InputError if gray `levels` saturate at 1, 100 or 255 below `full_scale`, and so are all background."""
    if (maximum := int(levels.max())) == full_scale or maximum not in (1, 100, 255):
        return
    # The peak of a weak prediction is rarer than the next lower level. A saturated value is a plateau.
    if maximum == 1 or np.count_nonzero(levels == maximum) > 2 * np.count_nonzero(levels == maximum - 1):
        raise InputError(
            f"{raster.path} has gray levels up to {maximum}, but a probability of 1 is {full_scale} in this format. "
            f"If it is a mask, pass it as labels=. Otherwise scale it to 0..{full_scale}, or save floats as .npy.",
            parameter="labels",
        )


def _convert_bitmap(raster: Raster) -> Raster:
    """Scale levels to 0..1, and reduce grayscale that was saved as RGB to one channel."""
    values = raster.pixels[()]
    full_scale = np.float32(1 if values.dtype.kind == "f" else 255 if values.dtype == np.uint8 else 65535)
    if values.ndim == 3 and (values == values[..., :1]).all():
        values = values[..., 0]
        raster = replace(raster, palette=None) if len(np.unique(values)) > 2 else raster
    elif values.ndim == 3:
        sums = values[::7, ::7].sum(axis=-1, dtype=float) / full_scale
        if raster.palette is not None or raster.lossy or np.abs(sums - 1).max() > _SUM_TOLERANCE:
            raise InputError(
                f"{raster.path} is a color image, not a score map: its channels are neither equal nor sum to full "
                "scale. If it is a mask, pass it as labels=.",
                parameter="labels",
            )
    if values.ndim == 2 and values.dtype.kind == "u":
        _check_full_scale(values, int(full_scale), raster)
    pixels = LazyArray.from_array(values).map(lambda levels: levels.astype(np.float32) / full_scale, np.float32)
    return replace(raster, pixels=pixels, channel_axis=-1 if values.ndim == 3 else None, indices=None, nodata=None)
