"""The rules that find the mask in a color image: the alpha channel of a cutout, or one channel of a gray image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.grid_sampling import SliceableArray, create_axis_indices, read_grid

_SAMPLED_ROW_COUNT, _MAX_SAMPLED_COLUMNS = 32, 512
_MAX_FLAT_FRACTION = 0.5
"""In a photo, fewer than this fraction of the pixels equal their neighbor."""
_MIN_PHOTO_COLORS = 8
_MAX_COLOR_ERROR = 0.1
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


def has_varying_alpha(pixels: NDArray[Any]) -> bool:
    """Whether (..., C) `pixels` have 2 or 4 channels, and the last is transparent in some places and not in others."""
    return pixels.shape[-1] in (2, 4) and bool(0 <= pixels[..., -1].min() < pixels[..., -1].max() / 2 < np.inf)


def is_gray(pixels: NDArray[Any]) -> bool:
    """Whether all channels of (..., C) `pixels` are equal."""
    # The sample rules out most colors without a full scan.
    return all(
        np.array_equal(rows[..., 0], rows[..., channel])
        for rows in (pixels[::64], pixels)
        for channel in range(1, pixels.shape[-1])
    )


def select_gray_channel(pixels: NDArray[Any]) -> NDArray[Any] | None:
    """Return one channel of (H, W, C) `pixels` if they are gray RGB, or gray with an opaque alpha channel."""
    is_8_bit, first_alpha = pixels.dtype == np.uint8, pixels[0, 0, -1]
    may_have_alpha = pixels.shape[-1] == 4 or (pixels.shape[-1] == 2 and is_8_bit)
    is_opaque = float(first_alpha) in ((255,) if is_8_bit else (1, 255, 65535))
    has_alpha = may_have_alpha and is_opaque and bool((pixels[..., -1] == first_alpha).all())
    colors = pixels[..., :-1] if has_alpha else pixels
    return pixels[..., 0] if (has_alpha or colors.shape[-1] > 2) and is_gray(colors) else None


def is_cutout(pixels: NDArray[Any], image: SliceableArray | None = None, *, has_palette: bool = False) -> bool:
    """Whether only the alpha channel of (..., 4 or 2) `pixels` holds the mask: the colors are a photo, or one color.

    Pass the (H, W, C) `image` unless `pixels` are known to be colors. They may then be score planes, so the photo must
    be that image.
    """
    if not has_varying_alpha(pixels):
        return False
    rows = pixels.reshape(-1, *pixels.shape[-2:])
    row_maxima = rows[..., -1].max(axis=1)
    row_indices = np.flatnonzero(row_maxima > (max_alpha := row_maxima.max()) / 2)
    if image is not None and float(max_alpha) < 0.8 * _find_full_scale(max_alpha):
        return False
    row_indices = row_indices[:: len(row_indices) // _SAMPLED_ROW_COUNT + 1]
    sample = rows[row_indices]
    # The sample rules out a single color without a full scan.
    if not has_palette and all(_has_one_color(values, may_be_planes=image is not None) for values in (sample, rows)):
        return True
    if image is not None:
        return _matches_image(sample, (2 * row_indices + 1) * image.shape[0] // (2 * len(rows)), image)
    colors, is_opaque = sample[..., :-1], sample[..., -1] > max_alpha / 2
    is_pair = is_opaque[:, 1:] & is_opaque[:, :-1]
    left, right = colors[:, :-1][is_pair], colors[:, 1:][is_pair]
    is_textured = int(np.count_nonzero((left == right).all(axis=-1))) < _MAX_FLAT_FRACTION * len(left)
    return is_textured and len(np.unique(left[:: len(left) // 4096 + 1], axis=0)) >= _MIN_PHOTO_COLORS


def _has_one_color(rows: NDArray[Any], *, may_be_planes: bool) -> bool:
    """Whether (H, W, C) `rows` with alpha have one color everywhere, or where they are visible."""
    colors, alpha = rows[..., :-1], rows[..., -1]
    if (colors == colors[0, 0]).all():
        # In two score planes, any other constant is the threshold of a background class.
        return not may_be_planes or colors.shape[-1] > 1 or colors[0, 0, 0] in (0, _find_full_scale(alpha))
    # Disjoint planes are 0 wherever the last one is not.
    return is_gray(rows) or not (may_be_planes or colors[alpha > 0].any())


def _matches_image(rows: NDArray[Any], image_rows: NDArray[np.intp], image: SliceableArray) -> bool:
    """Whether the opaque pixels of (n, W, C) `rows` with alpha show the rows of `image` at `image_rows`."""
    column_count = min(rows.shape[1], _MAX_SAMPLED_COLUMNS)
    rows = rows[:, create_axis_indices(0, rows.shape[1], column_count)]
    is_opaque = rows[..., -1] > 0.8 * rows[..., -1].max()
    pixels = read_grid(image, [image_rows, create_axis_indices(0, image.shape[1], column_count)])
    pixels = pixels[is_opaque][:, : 3 if image.shape[2] > 2 else 1] / _find_full_scale(pixels)
    colors = rows[is_opaque][:, :-1] / _find_full_scale(rows[..., -1])
    orders = [pixels, pixels[:, ::-1]]  # RGB or BGR.
    if pixels.shape[1] == 3 and is_gray(colors):
        orders = [(ordered @ _LUMA_WEIGHTS)[:, None] for ordered in orders]
    # In a dark image, class probabilities near 0 would match by chance.
    max_error = min(_MAX_COLOR_ERROR, colors.mean() / 4) if len(colors) else 0
    return any(max_error and np.abs(colors - ordered).mean() < max_error for ordered in orders)


def _find_full_scale(values: NDArray[Any]) -> float:
    return next((scale for scale in (1, 255) if float(np.fmax.reduce(values, axis=None)) <= scale), 65535)
