"""Label palettes and overlays."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache

import numpy as np

from crispseg.utils.errors import InputError

Colors = np.ndarray | Sequence[Sequence[int]] | Mapping[int, Sequence[int]]

_BASE_COLORS = (
    "000000 f2542d 2d9bf0 3fc25b ffd02f a259ff 19d3c5 ff6fb5 ff9a1f 9bd62b 4456e0 "
    "b5651d 8fd3ff c21f5b 0f8a6a f5e6a8 6b2fa0 808a20 ffb3a0 5c7a99 d9b8ff"
)


def create_default_palette(count: int = 256) -> np.ndarray:
    """Return a distinct RGB color for each of the ids 0 to `count` - 1. Id 0 is black and id 255 is white.

    >>> create_default_palette(2).tolist()
    [[0, 0, 0], [242, 84, 45]]
    """
    return _build_default_palette(max(count, 256))[:count].copy()


@cache
def _build_default_palette(count: int) -> np.ndarray:
    # A low-discrepancy sequence gives consecutive ids distant colors.
    table = (48 + 200 * (np.arange(count)[:, None] * [0.8191725134, 0.6710436067, 0.5497004779] % 1)).astype(np.uint8)
    base_colors = np.frombuffer(bytes.fromhex(_BASE_COLORS), np.uint8).reshape(-1, 3)
    table[: len(base_colors)] = base_colors
    table[255] = 255
    return table


def create_palette(colors: Colors | None, count: int) -> np.ndarray:
    """Return `count` colors by id: those in `colors`, and the default palette for the other ids."""
    table = create_default_palette(count)
    if isinstance(colors, Mapping):
        for label, color in colors.items():
            if 0 <= label < count:
                table[label] = color
    elif colors is not None and len(colors):
        table[: len(colors)] = np.asarray(colors)[:count]
    return table


def colorize_labels(labels: np.ndarray, colors: Colors | None = None) -> np.ndarray:
    """Map each id to its color, as 8-bit RGB along a new last axis."""
    labels = np.asarray(labels)
    return create_palette(colors, 256 if labels.itemsize == 1 else 1 << 16).take(labels, axis=0, mode="wrap")


def convert_to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert an (H, W[, C]) image of any dtype to 8-bit RGB for display.

    The first three channels are used, or the first one if there are fewer. Floats within 0..1 are scaled to 0..255,
    and other values are stretched between their 0.5th and 99.5th percentiles.
    """
    image = np.asarray(image)
    if image.ndim not in (2, 3):
        raise InputError(f"image must have the shape (H, W) or (H, W, C), but it has {image.shape}.")
    channels = np.atleast_3d(image)
    channels = channels[..., : 3 if channels.shape[-1] >= 3 else 1]
    if channels.dtype != np.uint8:
        channels = channels.astype(np.float32)
        step = max(1, round((channels.size / 1e6) ** 0.5))
        sample = channels[::step, ::step][np.isfinite(channels[::step, ::step])]
        is_unit_range = not sample.size or (sample.min() >= 0 and sample.max() <= 1)
        low, high = (0, 1) if is_unit_range else np.percentile(sample, [0.5, 99.5])
        if low == high:
            low, high = min(sample.min(), 0), max(sample.max(), 1)
        channels = (np.nan_to_num((channels - low) / (high - low)).clip(0, 1) * 255).round().astype(np.uint8)
    return np.array(np.broadcast_to(channels, (*channels.shape[:2], 3)), order="C")


def overlay(
    image: np.ndarray,
    labels: np.ndarray,
    colors: Colors | None = None,
    *,
    opacity: float = 0.5,
    clear: Collection[int] = (),
) -> np.ndarray:
    """Tint an image with its labels, and outline each region in its full color.

    Parameters
    ----------
    image : (H, W[, C]) array
    labels : (H, W) integer array
    colors : sequence or mapping of (r, g, b), optional
        Colors by id; the default palette fills in the rest.
    opacity : float
        0 shows the image and 1 the colors.
    clear : collection of int
        Ids to leave untinted, such as the background.

    Returns
    -------
    (H, W, 3) uint8 array
    """
    rgb, labels = convert_to_rgb(image), np.asarray(labels)
    if labels.shape != rgb.shape[:2]:
        raise InputError(f"labels has the shape {labels.shape}, but the image is {rgb.shape[:2]}. They must match.")
    weight = np.full(labels.shape, round(opacity * 256), np.uint16)
    for axis_weight, axis_labels in ((weight, labels), (weight.T, labels.T)):
        edge = axis_labels[1:] != axis_labels[:-1]
        axis_weight[1:][edge] = axis_weight[:-1][edge] = 256
    weight[np.isin(labels, list(clear))] = 0
    weight = weight[..., None]
    return ((rgb * (256 - weight) + colorize_labels(labels, colors) * weight) >> 8).astype(np.uint8)
