"""`estimate_alpha`, `create_cutout` and `blur_background`: from a rough mask to a soft matte and its composites."""

from __future__ import annotations

from math import ceil, inf, sqrt
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import to_image_array, to_numeric_array
from crispseg.core.inputs import prepare_inputs
from crispseg.core.layout import MAX_PHOTO_CHANNELS
from crispseg.core.letterbox import Letterbox
from crispseg.core.mask_images import has_varying_alpha, select_gray_channel
from crispseg.core.scores import MAX_OVERSHOOT, SoftScores
from crispseg.refinement.matting import Plane, compute_distances, estimate_layers, resize_plane, solve_alpha
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput

_OBJECT_SIZE_PER_BAND_WIDTH = 22
_MIN_BAND_WIDTH = 3.0
_MAX_CLASS_COUNT = 16
"""An integer mask with this few distinct values holds class ids rather than opacities."""
_BLUR_WORKING_RADIUS = 8
_GAMMA = 2.2


class Matte(NamedTuple):
    image: NDArray[np.uint8]
    alpha: Plane
    image_opacity: Plane | None
    """The input image's own alpha channel, in 0..1."""


def estimate_alpha(
    image: ArrayInput,
    mask: ArrayInput,
    *,
    max_boundary_error: float | None = None,
    letterbox: Letterbox = None,
    check_alignment: bool = True,
) -> Plane:
    """Estimate a soft alpha matte from a rough mask, by closed-form matting in a band around its boundary.

    Parameters
    ----------
    image : (H, W), (H, W, C) or (C, H, W) array
        A grayscale or color photo, with or without an alpha channel.
    mask : (h, w) array
        A binary mask, opacities or probabilities (0..1 or 0..255), or a trimap (black, mid-gray and white).
        It may be smaller than the image.
    max_boundary_error : float, optional
        How far the true edge, with its blur and hair, may lie from the mask's boundary, in pixels.
        The default is 1/22 of the square root of the object's area. A trimap does not need it.
    letterbox, check_alignment
        As for `refine`.

    Returns
    -------
    (H, W) float32 NumPy array, from 0 (background) to 1 (foreground)

    Examples
    --------
    >>> opacity = np.clip((np.arange(32) - 12) / 8, 0, 1) * np.ones((32, 1))
    >>> alpha = estimate_alpha(np.uint8(40 + 200 * opacity), opacity > 0.5, max_boundary_error=10)
    >>> bool(np.abs(alpha - opacity).max() < 0.1)
    True
    """
    return estimate_matte(image, mask, max_boundary_error, letterbox, check_alignment).alpha


def create_cutout(
    image: ArrayInput,
    mask: ArrayInput,
    *,
    max_boundary_error: float | None = None,
    letterbox: Letterbox = None,
    check_alignment: bool = True,
) -> NDArray[np.uint8]:
    """Cut the masked object out as an (H, W, 4) uint8 RGBA image with straight (not premultiplied) alpha.

    Semi-transparent pixels get the estimated foreground color, so no halo of the old background remains.
    Fully transparent pixels are black, so the file does not reveal the background.
    The arguments are those of `estimate_alpha`.
    """
    return render_cutout(estimate_matte(image, mask, max_boundary_error, letterbox, check_alignment))


def render_cutout(matte: Matte) -> NDArray[np.uint8]:
    """Compute the result of `create_cutout` from an estimated matte."""
    rgb, alpha, image_opacity = matte
    cutout = np.empty((*alpha.shape, 4), np.uint8)
    foreground = estimate_layers(rgb, alpha)[:, :, 0]
    cutout[..., :3] = np.rint(foreground, out=foreground)
    cutout[..., 3] = np.rint(255 * (alpha if image_opacity is None else alpha * image_opacity))
    cutout.view(np.uint32)[cutout[..., 3] == 0] = 0
    return cutout


def blur_background(
    image: ArrayInput,
    mask: ArrayInput,
    *,
    radius: float | None = None,
    max_boundary_error: float | None = None,
    letterbox: Letterbox = None,
    check_alignment: bool = True,
) -> NDArray[np.uint8]:
    """Defocus the background as a lens would, and return an (H, W, 3) uint8 RGB image.

    The background is convolved with a disk of `radius` pixels (by default 1.5% of the longer side) in linear light.
    The object is excluded from the convolution, so its colors do not bleed outward.
    The other arguments are those of `estimate_alpha`.
    """
    return render_blurred_background(
        estimate_matte(image, mask, max_boundary_error, letterbox, check_alignment), radius
    )


def render_blurred_background(matte: Matte, radius: float | None) -> NDArray[np.uint8]:
    """Compute the result of `blur_background` from an estimated matte."""
    _check_pixel_distance(radius, "radius")
    rgb, alpha, _ = matte
    layers = estimate_layers(rgb, alpha)
    radius = min(radius or 0.015 * max(alpha.shape), max(alpha.shape))
    output = np.empty_like(rgb)
    for channel in range(3):
        background = _convolve_with_disk(layers[:, :, 1, channel], 1 - alpha, radius)
        output[..., channel] = np.rint(background + alpha * (layers[:, :, 0, channel] - background))
    return output


def _convolve_with_disk(plane: Plane, weights: Plane, radius: float) -> Plane:
    """Compute the weighted mean of a gamma-encoded `plane` over a disk, at a resolution that suits `radius`."""
    from scipy.signal import fftconvolve

    step = max(1.0, radius / _BLUR_WORKING_RADIUS)
    working_shape = tuple(ceil(size / step) for size in plane.shape)
    offsets = np.arange(-ceil(radius / step), ceil(radius / step) + 1)
    disk = (radius / step + 0.5 - np.hypot(offsets, offsets[:, None])).clip(0, 1)
    weights = weights + np.float32(1e-3)
    light, total_weight = (
        fftconvolve(resize_plane(np.asarray(values, np.float32), working_shape), disk, mode="same")
        for values in (weights * (plane / 255) ** np.float32(_GAMMA), weights)
    )
    return resize_plane((255 * (light / total_weight).clip(0, 1) ** (1 / _GAMMA)).astype(np.float32), plane.shape)


def _check_pixel_distance(value: float | None, name: str) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < value < inf):
        raise InputError(f"{name}= must be a positive number of pixels, but it is {value!r}.", parameter=name)


def _normalize_mask(mask: ArrayInput) -> tuple[Plane, bool]:
    """Scale `mask` to opacities in 0..1. Also return whether it is a trimap."""
    values = to_numeric_array(mask, "mask")
    if values.ndim == 3 and 1 < values.shape[-1] <= MAX_PHOTO_CHANNELS:
        # There is one object, so a varying alpha channel is its mask whatever the colors show.
        has_alpha = has_varying_alpha(values) and (values.shape[-1] == 4 or values.dtype == np.uint8)
        channel = values[..., -1] if has_alpha else select_gray_channel(values)
        values = values if channel is None else channel
    values = values.reshape(values.shape[-2:]) if values.ndim > 2 and set(values.shape[:-2]) == {1} else values
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.ndim != 2:
        raise InputError(f"mask must have the shape (H, W), but it has {values.shape}. Select one object's plane.")
    minimum, maximum = float(values.min()), float(values.max())
    levels = np.unique(values[(values > 0) & (values < maximum)])
    is_integer = values.dtype.kind != "f" or (maximum > 1 + MAX_OVERSHOOT and bool((levels == np.rint(levels)).all()))
    if not (minimum >= -MAX_OVERSHOOT and maximum < inf) or (not is_integer and 1 + MAX_OVERSHOOT < maximum < 128):
        raise InputError(
            f"mask must hold opacities in 0..1 or 0..255, but its values span {minimum:.3g}..{maximum:.3g}. "
            "Apply a sigmoid to logits."
        )
    is_trimap = len(levels) == 1 and maximum in (1, 255) and 0.3 < levels[0] / maximum < 0.7
    if is_integer and not is_trimap and len(levels) and (len(levels) < _MAX_CLASS_COUNT or maximum < 128):
        raise InputError(
            f"mask holds {len(levels) + 1} nonzero class ids, but a matte needs one object. "
            "Select it first, for example with mask == 1 or mask > 0."
        )
    full_scale = (
        maximum if is_integer and not len(levels) else next(x for x in (1, 255, 65535, inf) if maximum < 1.3 * x)
    )
    return (values.astype(np.float32) / np.float32(full_scale or 1)).clip(0, 1), bool(is_trimap)


def estimate_matte(
    image: ArrayInput, mask: ArrayInput, max_boundary_error: float | None, letterbox: Letterbox, check_alignment: bool
) -> Matte:
    _check_pixel_distance(max_boundary_error, "max_boundary_error")
    pixels, (opacity, is_trimap) = to_image_array(image, "image"), _normalize_mask(mask)
    options: dict[str, Any] = {"value_range": (0, 65535)} if pixels.dtype == np.uint16 else {}
    options |= {"letterbox": letterbox, "check_alignment": check_alignment}
    try:
        inputs = prepare_inputs(pixels, probs=opacity, label_axis=None, one_hot=False, **options)
    except InputError as error:
        raise InputError(str(error).replace("probs=", "mask="), parameter=("mask", *options)) from None
    assert isinstance(inputs.scores, SoftScores)
    shape, colors = inputs.guide_image.shape, inputs.guide_image.colors
    if (channel_count := colors.shape[1]) > 4:
        raise InputError(f"image must be grayscale or RGB, but it has {channel_count} channels. Select three of them.")
    colors = (colors if colors.dtype == np.uint8 else np.rint(colors.clip(0, 255)).astype(np.uint8)).reshape(*shape, -1)
    rgb = np.array(np.broadcast_to(colors[..., : 3 if channel_count > 2 else 1], (*shape, 3)), order="C")
    image_opacity = np.divide(colors[..., -1], 255, dtype=np.float32) if channel_count in (2, 4) else None

    opacity = inputs.scores.planes[1]
    cell_size = shape[0] / opacity.shape[0]
    opacity = opacity if opacity.shape == shape else resize_plane(opacity, shape)
    if is_trimap:
        return Matte(rgb, _solve_trimap(rgb, opacity), image_opacity)
    object_size = sqrt(np.count_nonzero(opacity > 0.5))
    band_width = max_boundary_error or max(object_size / _OBJECT_SIZE_PER_BAND_WIDTH, 1.5 * cell_size, _MIN_BAND_WIDTH)
    return Matte(rgb, solve_alpha(rgb, opacity, np.zeros(shape, bool), float(band_width)), image_opacity)


def _solve_trimap(image: NDArray[np.uint8], trimap: Plane) -> Plane:
    """Solve for the gray pixels of `trimap`, starting from the value of the nearest known pixel."""
    unknown = (trimap > 0) & (trimap < 1)
    to_foreground, to_background = compute_distances(trimap == 1), compute_distances(trimap == 0)
    band_width = float(np.minimum(to_foreground, to_background).max())
    alpha = solve_alpha(image, (to_foreground < to_background).astype(np.float32), unknown, band_width)
    return np.where(unknown, alpha, trimap)
