"""The stored values of a mask file: ids, palette indices or colors."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crispseg.core.mask_images import is_cutout, is_gray
from crispseg.io.lazy_array import LazyArray
from crispseg.io.nodata import apply_scales, resolve_nodata
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster, read_full_array
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath, Window

MASK_KEYS = ("labels", "label", "mask", "segmentation", "seg", "pred", "prediction")


@dataclass(frozen=True, eq=False)
class StoredMask:
    """A mask's values before they are decoded to class ids."""

    path: Path
    values: np.ndarray
    """Integers, or 8-bit RGB colors along a last axis if `is_color`. They are 0 in `nodata_mask`."""
    is_color: bool = False
    palette: np.ndarray | None = None
    transparent: np.ndarray | None = None
    """The fully transparent pixels, or None if there are none."""
    lossy: bool = False
    nodata_mask: np.ndarray | None = None
    """The nodata pixels, or None if there are none. A declared nodata value of 0 marks no pixel."""
    nodata: float | None = None
    """The declared nodata value."""

    def fill_nodata(self) -> np.ndarray:
        """Return scalar `values` with the result of `get_nodata_id` at the nodata pixels."""
        if self.nodata_mask is None:
            return self.values
        nodata_id = get_nodata_id(self.nodata)
        return np.where(self.nodata_mask, np.min_scalar_type(nodata_id).type(nodata_id), self.values)


def load_mask(source: FilePath | bytes | Raster) -> StoredMask:
    """Read the stored values of a mask. The mask of a cutout or of a one-color layer is its alpha channel."""
    raster = source if isinstance(source, Raster) else open_raster(source, preferred_keys=MASK_KEYS)
    if raster.nodata is None and raster.nodata_mask is None and not raster.has_alpha:
        return _load_values(apply_scales(raster), None)
    raster = resolve_nodata(raster, ignore_zero=True)
    nodata_mask = None if raster.nodata_mask is None else read_full_array(raster, raster.nodata_mask)
    nodata_mask = nodata_mask if nodata_mask is not None and nodata_mask.any() else None
    mask = _load_values(apply_scales(raster), nodata_mask)
    return replace(mask, nodata_mask=nodata_mask, nodata=raster.nodata)


def _load_values(raster: Raster, nodata_mask: np.ndarray | None) -> StoredMask:
    def read_values(array: LazyArray) -> np.ndarray:
        values = read_full_array(raster, array)
        if nodata_mask is not None:
            values = values.copy()
            values[nodata_mask] = 0
        return values

    channels = read_values(raster.move_channels_last().pixels) if raster.has_alpha else None
    has_palette = raster.palette is not None
    if channels is not None and raster.format != "geotiff" and is_cutout(channels, has_palette=has_palette):
        alpha = channels[..., -1]
        return StoredMask(raster.path, (alpha > alpha.max() / 2) * np.uint8(255))
    if (stored := _get_single_channel(raster)) is not None:
        values, palette = convert_to_ids(read_values(stored), raster), raster.palette
        if palette is not None and _is_packed_grayscale(palette):
            values, palette = palette[:, 0].take(values), None
        return StoredMask(raster.path, values, palette=palette, lossy=raster.lossy)
    if raster.channel_count - raster.has_alpha not in (1, 3):
        raise _create_channel_error(raster, f"{raster.channel_count} channels")
    transparent = None
    if channels is None:
        values = read_values(raster.move_channels_last().pixels)
    else:
        values, alpha = channels[..., :-1], channels[..., -1]
        if not alpha.all():
            transparent = alpha == 0
            if values.shape[-1] == 3:  # Editors leave arbitrary colors under transparent pixels.
                values = np.where(transparent[..., None], 0, values)
    if is_gray(values):
        return StoredMask(raster.path, convert_to_ids(values[..., 0], raster), False, None, transparent, raster.lossy)
    if values.dtype not in (np.uint8, np.uint16):
        raise _create_channel_error(raster, f"three channels of {values.dtype}")
    maximum = values.max()
    if maximum == 1 and raster.format != "bitmap":
        raise _create_channel_error(raster, "three channels of 0 and 1")
    colors = values if maximum < 256 else values >> 8
    return StoredMask(raster.path, colors.astype(np.uint8), True, None, transparent, raster.lossy)


def _create_channel_error(raster: Raster, description: str) -> InputError:
    message = f"{raster.path} has {description}, but a mask has ids or RGB colors. Pass one-hot planes as probs=."
    if raster.format == "tiff":
        message += ' If these are the slices of a volume, save its TIFF files with the axes "ZYX".'
    return InputError(message, parameter="probs")


def open_stored_ids(raster: Raster) -> LazyArray | None:
    """Return the ids of a mask without reading them, or None if it has several channels.

    Nodata pixels hold the result of `get_nodata_id`.
    """
    is_marked_by_value = raster.nodata_mask is None and raster.scales is None and raster.pixels.dtype.kind != "f"
    nodata_id = get_nodata_id(raster.nodata)
    raster = raster if is_marked_by_value else apply_scales(resolve_nodata(raster, ignore_zero=True))
    stored, nodata_mask = _get_single_channel(raster), raster.nodata_mask
    if stored is None or (stored.dtype.kind in "iu" and nodata_mask is None):
        return stored
    if nodata_mask is None:
        return stored.map(lambda values: convert_to_ids(values, raster), np.uint8 if stored.dtype == bool else np.int32)
    dtype = np.promote_types(stored.dtype if stored.dtype.kind in "iu" else np.int32, np.int32)

    def read_window(window: Window) -> np.ndarray:
        is_nodata = nodata_mask[window]
        ids = convert_to_ids(np.where(is_nodata, 0, stored[window]), raster).astype(dtype)
        ids[is_nodata] = nodata_id
        return ids

    return replace(stored, dtype=dtype, fetch=read_window)


def get_nodata_id(nodata: float | None) -> int:
    """Return the id for nodata pixels: the declared value if it is a nonzero 32-bit integer, and otherwise -1."""
    return int(nodata) if nodata and abs(nodata) < 1 << 31 and nodata % 1 == 0 else -1


def _get_single_channel(raster: Raster) -> LazyArray | None:
    if raster.indices is not None:
        return raster.indices
    if raster.channel_count > 1:
        return None
    return raster.pixels.drop_axis(raster.channel_axis) if isinstance(raster.channel_axis, int) else raster.pixels


def convert_to_ids(values: np.ndarray, raster: Raster) -> np.ndarray:
    """Convert ids that are stored as floats or booleans to integers."""
    if values.dtype.kind != "f":
        return values.astype(np.uint8) if values.dtype == bool else values
    with np.errstate(invalid="ignore"):
        ids = values.round().astype(np.int32)
    # NIfTI's integer scaling leaves small rounding errors.
    if (is_invalid := ~(np.abs(values - ids) < 0.01)).any():
        raise InputError(
            f"{raster.path} holds values such as {values[is_invalid][0]:g}, but a mask holds integers. "
            "If these are scores, pass them as probs= or logits=.",
            parameter=("probs", "logits"),
        )
    return ids


def _is_packed_grayscale(palette: np.ndarray) -> bool:
    """Whether a PNG optimizer has packed grayscale ids into a palette. Display palettes have no such dark grays."""
    levels = palette[:, 0]
    is_grayscale = (palette == levels[:, None]).all() and len(set(levels)) == len(levels)
    return bool(is_grayscale and ((levels > 0) & (levels < 32)).any())
