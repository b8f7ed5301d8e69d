"""Conversion of an image to a network's input tensor, for both training and prediction."""

from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from crispseg.core.limits import MAX_PIXELS, check_limit
from crispseg.core.value_range import ValueRange
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput

_STANDARD_MAXIMA = (255, 1023, 4095, 16383, 65535)
_MIN_INPUT, _MAX_INPUT = -1, 4
"""Scaled values are clipped to these limits, so that a hot pixel or a -9999 cannot dominate its receptive field."""


class Preprocessing(BaseModel):
    """The value scaling and resizing of a model's input. Results are always returned at the image's own size."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    value_range: tuple[float, float] | None = None
    """The values that map to 0 and 1 in images that are not 8-bit. Training infers them from the data."""

    max_side: PositiveInt | None = None
    """Downscale images so that their longer side is at most this."""

    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """Resize every image to this (height, width), or to this shorter side."""

    zoom: PositiveFloat = 1.0
    """Upscale every image by this factor."""

    resample: Literal["bilinear", "bicubic"] = "bilinear"

    window: int = Field(default=1024, ge=32)
    """Images with more than twice the area of a square of this size are processed in overlapping windows."""

    def compute_input_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Compute the network's input size for an image of this (height, width)."""
        height, width = self.size if isinstance(self.size, tuple) else shape
        scale = self.zoom * (self.size / min(height, width) if isinstance(self.size, int) else 1)
        if self.max_side:
            scale = min(scale, self.max_side / max(height, width))
        return max(1, int(height * scale + 1e-6)), max(1, int(width * scale + 1e-6))

    def get_value_range(self, image: np.ndarray) -> tuple[float, float]:
        """Return the values of `image` that map to 0 and 1: the model's range, or else that of the bit depth."""
        if image.dtype == np.uint8:
            return 0, 255
        if self.value_range is not None:
            return self.value_range
        finite = np.isfinite(image)
        low, high = (float(extreme(image, where=finite, initial=0)) for extreme in (np.min, np.max))
        if image.dtype.kind == "f" and low >= -0.1 and high <= _MAX_INPUT:  # Reflectances and highlights exceed 1.
            return 0, 1
        # Resampling can leave floats slightly outside their range.
        maxima = [maximum for maximum in (1, *_STANDARD_MAXIMA) if -0.1 * maximum <= low and high <= 1.1 * maximum]
        if not maxima or (low < -0.1 and high < 10):
            raise InputError(
                f"The image's values range from {low:.4g} to {high:.4g}, but this model was trained on 8-bit "
                "images. Pass 8-bit values, or floats from 0 to 1 that are not standardized."
            )
        return 0, maxima[0]

    def to_tensor(self, image: ArrayInput, channels: int) -> Tensor:
        """Convert `image` to a float32 (C, h, w) tensor in 0..1, at the input size. NaN becomes 0."""
        image = as_channels_last(image, channels)
        low, high = self.get_value_range(image)
        shape = self.compute_input_shape(image.shape[:2])
        if image.dtype == np.uint8 and shape != image.shape[:2]:  # Resizing uint8 is much faster than resizing floats.
            image = self._resize_pixels(torch.from_numpy(np.require(image, requirements=("C", "W"))), shape).numpy()
        with np.errstate(over="ignore"):
            values = image.astype(np.float32, order="C")
            if low:
                values -= low
            values /= high - low
        if image.dtype.kind == "f":
            np.nan_to_num(values, copy=False, nan=0, posinf=1, neginf=0)
        if image.dtype != np.uint8:
            values.clip(_MIN_INPUT, _MAX_INPUT, out=values)
        return self._resize_pixels(torch.from_numpy(values), shape).permute(2, 0, 1).expand(channels, -1, -1)

    def _resize_pixels(self, pixels: Tensor, shape: tuple[int, int]) -> Tensor:
        """Resize (H, W, C) `pixels` with antialiasing."""
        if pixels.shape[:2] == shape:
            return pixels
        batch = F.interpolate(pixels[None].permute(0, 3, 1, 2), shape, mode=self.resample, antialias=True)
        return batch[0].permute(1, 2, 0)


def create_guide_range(low: float, high: float) -> ValueRange:
    """Create the value range of a model's CRF, which clips its guide image where the network's input is clipped."""
    return ValueRange(low, high, (low + _MIN_INPUT * (high - low), low + _MAX_INPUT * (high - low)))


def as_channels_last(image: ArrayInput, channels: int) -> np.ndarray:
    """Return `image` as (H, W, channels), or as (H, W, 1) if it is grayscale and `channels` is 3. Alpha is dropped."""
    if isinstance(image, Tensor):
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
    elif getattr(image, "mode", None) in ("P", "PA", "CMYK", "YCbCr", "HSV"):  # Pillow modes that are not RGB values.
        image = image.convert("RGB")  # type: ignore[union-attr]
    array = np.asarray(image)
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or not array.size:
        raise InputError(
            f"image must be an (H, W) or (H, W, C) array of numbers, but is a {type(image).__name__} of shape "
            f"{array.shape} and type {array.dtype}. Read files with crispseg.io.read_image."
        )
    check_limit(array.shape[0] * array.shape[1], MAX_PIXELS, "pixels", "Split the image into tiles.")
    array = array[..., None] if array.ndim == 2 else array
    channel_count = array.shape[2]
    if channel_count == channels:
        return array
    if channels == 3 and channel_count <= 4:
        return array[..., : 3 if channel_count == 4 else 1]
    hint = "Put the channels last." if array.shape[0] in (1, channels) else "Use the channels that it was trained on."
    raise InputError(
        f"The image has shape {array.shape}, so {channel_count} channels, but the model takes {channels}. {hint}"
    )
