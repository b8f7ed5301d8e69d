"""`prepare_image` for a batch of tensors, on their device. Only a few values per image are copied to the host."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import get_namespace, is_tensor
from crispseg.core.device_batching import Tensor, copy_to_host, describe_array, stack_tensors
from crispseg.core.guide_image import GuideImage
from crispseg.core.value_range import (
    ValueRange,
    create_sample_coordinates,
    has_opaque_alpha,
    infer_value_range_from_summary,
    parse_value_range,
)

_SUPPORTED_DTYPES = ("uint8", "int16", "float16", "bfloat16", "float32", "float64")


class DeviceImages(NamedTuple):
    colors: Tensor
    """(B, N, C) uint8 or float32 colors in 8-bit levels."""
    valid: Tensor
    """(B, N) float32 weights that are 0 at nodata pixels, or None."""
    has_nodata: list[bool]
    max_levels: list[float]
    """For each image, a bound of the magnitude of its `colors`."""


def prepare_device_images(
    images: Tensor,
    value_range: Sequence[float] | ValueRange | None = None,
    nodata_mask: Tensor = None,
    *,
    can_read: bool = True,
) -> DeviceImages | None:
    """Convert (B, *shape, C) `images` to 8-bit levels, each as `prepare_image` would.

    Return None if one of them needs `prepare_image` itself: it is invalid, or has an alpha channel or a rare dtype.

    Without `can_read`, nothing is copied to the host. The images are then assumed to be finite, to have no alpha
    channel, and to have nodata if there is a (B, *shape) `nodata_mask`. All but uint8 images need a `value_range`.
    """
    xp, dtype_name = get_namespace(images), str(images.dtype).removeprefix("torch.")
    is_8_bit, (image_count, *shape, channel_count) = dtype_name == "uint8", images.shape
    if (
        dtype_name not in _SUPPORTED_DTYPES
        or not images.numel()
        or not (can_read or is_8_bit or value_range is not None)
    ):
        return None
    pixels, valid = images.detach().flatten(1, -2), None
    pixels = pixels if is_8_bit or dtype_name == "float64" else pixels.float()
    if nodata_mask is not None:
        # Nodata pixels take the value of a valid pixel, so that their own values have no effect.
        valid = (~nodata_mask.flatten(1)).float()
        has_data, first_valid = valid.max(1)
        fill = xp.where(has_data[:, None, None] > 0, pixels.take_along_dim(first_valid[:, None, None], 1), 0)
        pixels = xp.where(valid[..., None] > 0, pixels, fill)
    ranges: list[Any] = [parse_value_range((0, 255) if value_range is None else value_range)] * image_count
    extremes = [(0.0, 255.0) if is_8_bit else (ranges[0].low, ranges[0].high)] * image_count
    has_nodata = [valid is not None] * image_count
    if can_read and (valid is not None or not is_8_bit or channel_count in (2, 4)):
        minima, maxima, is_integer, has_nodata = _read_summary(pixels, valid)
        # Two pixels with each channel's extremes have an opaque alpha channel only if all pixels do.
        if not np.isfinite([minima, maxima]).all() or any(map(has_opaque_alpha, np.stack([minima, maxima], 1))):
            return None
        extremes = list(zip(minima.min(1).tolist(), maxima.max(1).tolist(), strict=True))
        if value_range is None and not is_8_bit:
            read_samples = cache(partial(_read_samples, pixels, valid, tuple(shape)))

            def read_sample(index: int) -> NDArray[np.float64]:
                return read_samples()[index]

            ranges = [
                infer_value_range_from_summary(minimum, maximum, is_integer[index], partial(read_sample, index))
                for index, (minimum, maximum) in enumerate(extremes)
            ]
    if is_8_bit and (ranges[0].low, ranges[0].high) == (0, 255):
        return DeviceImages(pixels, valid, has_nodata, [255.0] * image_count)
    transforms = np.array(
        [item.compute_transform(minimum) for item, (minimum, _) in zip(ranges, extremes, strict=True)]
    )
    offsets, scales, lows, highs = transforms.T[..., None]
    max_levels = np.abs(np.clip((extremes - offsets) * scales, lows, highs)).max(1)
    return DeviceImages(_apply_transforms(pixels, transforms), valid, has_nodata, max_levels.tolist())


def describe_guide_image(image: GuideImage) -> Hashable:
    """Return what images must have in common for `concatenate_guide_images`."""
    if any(value is not None for value in (image.points, image.detections, image.segments, image.guide)):
        return image
    layout = image.shape, image.spacing, image.origin, describe_array(image.colors)
    return *layout, image.valid is None, image.alpha_dropped


def concatenate_guide_images(images: Sequence[Any]) -> GuideImage:
    """Return one `GuideImage` with the pixels of all `images`."""
    first, colors = images[0], [image.colors for image in images]
    if len(images) == 1:
        return first
    return replace(
        first,
        colors=stack_tensors(colors).flatten(0, 1) if is_tensor(first.colors) else np.concatenate(colors),
        valid=None if first.valid is None else np.concatenate([image.valid for image in images]),
        max_level=max(image.find_max_level() for image in images),
    )


def _read_summary(pixels: Tensor, valid: Tensor) -> tuple[NDArray[Any], NDArray[Any], list[bool], list[bool]]:
    """Return the (B, C) minima and maxima, and for each image whether its values are integers and it has nodata."""
    xp, channel_count = get_namespace(pixels), pixels.shape[2]
    is_integer = (pixels == (pixels.round() if pixels.is_floating_point() else pixels)).all(dim=(1, 2))
    flags = xp.stack([is_integer, xp.zeros_like(is_integer) if valid is None else valid.amin(1) == 0], 1)
    (summary,) = copy_to_host([xp.cat([pixels.amin(1), pixels.amax(1), flags.to(pixels.dtype)], 1)])
    minima, maxima, flags = np.split(summary.astype(np.float64), [channel_count, 2 * channel_count], 1)
    return minima, maxima, (flags[:, 0] > 0).tolist(), (flags[:, 1] > 0).tolist()


def _read_samples(pixels: Tensor, valid: Tensor, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return the (B, 3, n, C) pixels at `create_sample_coordinates`, with NaN at nodata."""
    xp, coordinates = get_namespace(pixels), create_sample_coordinates(shape)
    indices = xp.asarray(np.ravel_multi_index(tuple(np.moveaxis(coordinates, -1, 0)), shape), device=pixels.device)
    samples = pixels[:, indices] if valid is None else xp.where(valid[:, indices, None] > 0, pixels[:, indices], np.nan)
    return copy_to_host([samples])[0].astype(np.float64)


def _apply_transforms(pixels: Tensor, transforms: NDArray[np.float64]) -> Tensor:
    pixels = pixels if pixels.is_floating_point() else pixels.float()
    is_uniform = (transforms == transforms[0]).all()  # Scalars need no upload, which a CUDA graph could not capture.
    offset, scale, low, high = (
        transforms[0].tolist() if is_uniform else pixels.new_tensor(transforms.T[..., None, None])
    )
    return (pixels - offset).mul_(scale).clamp_(low, high).float()
