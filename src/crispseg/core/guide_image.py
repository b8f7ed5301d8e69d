"""The image that guides a refinement, validated and converted to 8-bit levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, check_no_invalid_values, is_tensor, split_mask, to_numeric_array
from crispseg.core.detections import Detections
from crispseg.core.limits import MAX_CHANNELS, MAX_PIXELS, check_limit
from crispseg.core.nodata import compute_nodata_mask
from crispseg.core.value_range import ValueRange, has_opaque_alpha, infer_value_range, parse_value_range
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape


@dataclass(frozen=True, eq=False)
class GuideImage:
    """The per-pixel inputs of the CRF's terms, with the N pixels in C order."""

    shape: Shape
    """The spatial shape, or (N,) for points."""
    colors: DeviceArray
    """(N, C) uint8 or float32 colors in 8-bit levels. It may be a view of the caller's image, on an accelerator too."""
    spacing: tuple[float, ...]
    origin: tuple[int, ...]
    """The offset of this image in the raster that it was cropped from."""
    valid: NDArray[np.float32] | None = None
    """(N,) weights: 0 at nodata pixels and 1 elsewhere, or None if there is no nodata pixel."""
    alpha_dropped: bool = False
    """Whether an opaque alpha channel was dropped from `colors`."""
    points: NDArray[np.float32] | None = None
    """(N, d) positions of points that lie on no grid."""
    detections: Detections | None = None
    segments: NDArray[np.int32] | None = None
    """(N,) superpixel ids from the caller, numbered from 0, with -1 for pixels in no superpixel."""
    guide: DeviceArray = None
    """(N, K) features that replace the colors in `Contrast` and `Affinity`. A tensor during training."""
    max_level: float | None = None
    """A bound of the magnitude of `colors`, which is set if they are a tensor."""

    def find_max_level(self) -> float:
        if self.max_level is not None:
            return self.max_level
        return 255.0 if self.colors.dtype == np.uint8 else float(max(-self.colors.min(), self.colors.max()))

    def copy_to_host(self) -> GuideImage:
        """Return the image with its `colors` as a NumPy array."""
        return replace(self, colors=to_numeric_array(self.colors, "image")) if is_tensor(self.colors) else self


def prepare_image(
    image: NDArray[Any],
    shape: Shape,
    channel_axis: int | None,
    *,
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | ValueRange | None = None,
    nodata: ArrayInput | None = None,
    origin: Sequence[int] | None = None,
    name: str = "image",
) -> GuideImage:
    """Validate an `image` of spatial `shape`, which may be a masked array. The keywords are those of `refine`."""
    channel_count = 1 if channel_axis is None else image.shape[channel_axis]
    check_image_size(shape, channel_count)
    if channel_axis != -1:
        image = image[..., None] if channel_axis is None else np.moveaxis(image, channel_axis, -1)
    pixels, channel_mask = split_mask(image.reshape(-1, channel_count))
    masks = [] if channel_mask is None else list(channel_mask.T)
    if nodata is not None:
        masks.append(compute_nodata_mask(pixels.reshape(*shape, -1), nodata).reshape(-1))
    nodata_mask = reduce(np.logical_or, masks) if masks and any(mask.any() for mask in masks) else None
    if nodata_mask is not None:
        # Nodata pixels take the value of a valid pixel, so that their own values have no effect.
        pixels = pixels.copy(order="K")
        pixels[np.flatnonzero(nodata_mask)] = 0 if nodata_mask.all() else pixels[nodata_mask.argmin()]
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        check_no_invalid_values(
            ~np.isfinite(pixels).all(axis=1).reshape(shape),
            name,
            "NaN or infinite",
            "Fill them in, or declare them with nodata=np.nan or a mask.",
        )
    if value_range is None:
        value_range = infer_value_range(
            pixels.reshape(*shape, -1), None if nodata_mask is None else nodata_mask.reshape(shape)
        )
    alpha_dropped = has_opaque_alpha(pixels)
    colors = parse_value_range(value_range).convert_to_levels(pixels[:, : channel_count - alpha_dropped])
    valid = None if nodata_mask is None else (~nodata_mask).astype(np.float32)
    return create_guide_image(shape, colors, spacing, origin, valid=valid, alpha_dropped=alpha_dropped)


def check_image_size(shape: Shape, channel_count: int) -> None:
    check_limit(prod(shape), MAX_PIXELS, "pixels", "Refine it in tiles with crispseg.tiling or the command line.")
    check_limit(
        channel_count, MAX_CHANNELS, "channels", "Reduce them first, for example to their principal components."
    )


def create_guide_image(
    shape: Shape,
    colors: DeviceArray,
    spacing: Sequence[float] | None,
    origin: Sequence[int] | None = None,
    **fields: Any,
) -> GuideImage:
    """Validate `spacing` and `origin`, and combine them with converted `colors` and other `fields`."""
    axis_spacing = _broadcast_to_axes(spacing, len(shape), "spacing", 1.0)
    if min(axis_spacing) <= 0:
        raise InputError(f"spacing= must be positive, but it is {spacing!r}.", parameter="spacing")
    offsets = tuple(map(int, _broadcast_to_axes(origin, len(shape), "origin", 0)))
    return GuideImage(shape, colors, axis_spacing, offsets, **fields)


def _broadcast_to_axes(values: Sequence[float] | None, rank: int, name: str, default: float) -> tuple[float, ...]:
    if values is None:
        return (default,) * rank
    array = to_numeric_array(values, name).astype(float)
    if array.shape not in ((), (rank,)) or not np.isfinite(array).all():
        raise InputError(
            f"{name}= needs one finite number for each of the {rank} spatial axes, but it is {values!r}.",
            parameter=name,
        )
    return tuple(np.broadcast_to(array, rank).tolist())
