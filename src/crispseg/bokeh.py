"""Bokeh: dim an image's background before a second segmentation pass.

Despite its name, the method does not blur. The functions accept NumPy arrays and torch tensors.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

from array_api_compat import array_namespace, device

from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

SHRINK_FRACTION = 0.02
"""The Shrink variant does not dim background within this fraction of the image diagonal from an object."""


@dataclass(frozen=True)
class Bokeh:
    """How a `Segmenter` dims the image between its two passes.

    Parameters
    ----------
    background_rate : float
        The fraction of background pixels in the training set (0.748 for VOC). 0 disables dimming.
    background_ids : sequence of int
        The classes that are dimmed. They may include the ignore id.
    shrink : bool
        Dim only background that is far from any object. Training and prediction must use the same value.
    fusion : bool
        Average the probabilities of both passes. This needs no retraining.

    Examples
    --------
    >>> import numpy as np
    >>> labels = np.array([[0, 0, 0, 1]])
    >>> Bokeh(0.7481).factors(labels).round(4)
    array([[0.4389, 0.4389, 0.4389, 1.    ]], dtype=float32)
    """

    background_rate: float
    background_ids: Iterable[int] = (0,)
    shrink: bool = False
    fusion: bool = False

    def __post_init__(self) -> None:
        _check_rate(self.background_rate)
        object.__setattr__(self, "background_rate", float(self.background_rate))
        object.__setattr__(self, "background_ids", tuple(int(label) for label in self.background_ids))
        if not self.background_ids:
            raise InputError("background_ids is empty, so nothing would be dimmed. Pass at least one class id.")

    def factors[Array: (NDArray[Any], Tensor)](
        self, labels: Array, inside: Array | None = None, diagonal: float | None = None
    ) -> Array:
        """Compute the float32 dimming factor of each pixel of (..., H, W) label maps.

        For a crop, `inside` is False on the padding, and `diagonal` is the full image's diagonal in crop pixels.
        """
        first_id, *other_ids = self.background_ids
        background = labels == first_id
        for label in other_ids:
            background = background | (labels == label)
        radius = 0
        if self.shrink:
            radius = max(1, round(SHRINK_FRACTION * (diagonal or math.hypot(*labels.shape[-2:]))))
        return _compute_factors(background, self.background_rate, radius, inside)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings in the form that a model directory stores."""
        return asdict(self) | {"background_ids": list(self.background_ids)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Create the settings from the output of `to_dict`."""
        return cls(**data)


def dim_background[Array: (NDArray[Any], Tensor)](
    image: Array, background: Array, *, background_rate: float, margin: int = 0
) -> Array:
    """Dim the background in proportion to the fraction of the image that it covers.

    Background pixels are multiplied by `1 - background_rate * background.mean()`.

    Parameters
    ----------
    image : (H, W[, C]) array or tensor
        It is not modified. The result has the same shape and dtype, and integers are rounded.
    background : (H, W) bool array or tensor
        The pixels to dim. At prediction time they must be predicted, not taken from the ground truth.
    background_rate : float
        The fraction of background pixels in the training set (0.748 for VOC). 0 disables dimming.
    margin : int
        Do not dim background within this many pixels of an object, as in the Shrink variant.

    Examples
    --------
    >>> import numpy as np
    >>> dim_background(np.ones((1, 2)), np.array([[True, False]]), background_rate=0.8).round(2)
    array([[0.6, 1. ]])
    """
    _check_rate(background_rate)
    xp = array_namespace(image)
    background = xp.asarray(background, device=device(image))
    if image.ndim not in (2, 3) or tuple(background.shape) != tuple(image.shape[:2]):
        raise InputError(
            f"image must be (H, W) or (H, W, C) and background (H, W), but they are {tuple(image.shape)} "
            f"and {tuple(background.shape)}. Put the channels last."
        )
    if not xp.isdtype(background.dtype, "bool"):
        raise InputError(f"background must be a bool mask, but is {background.dtype}. Pass labels == 0, for example.")
    if margin < 0:
        raise InputError(f"margin must be 0 or more pixels, but is {margin}.")
    factors = _compute_factors(background, background_rate, margin, None)
    factors = factors[..., None] if image.ndim == 3 else factors
    dimmed = image * factors
    if not xp.isdtype(image.dtype, "real floating"):
        dimmed = xp.round(dimmed)
    return xp.astype(dimmed, image.dtype)


def _check_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise InputError(
            f"background_rate={rate} must be a fraction from 0 to 1. For 74.8%, pass 0.748.",
            parameter="background_rate",
        )


def _compute_factors[Array: (NDArray[Any], Tensor)](
    background: Array, rate: float, radius: int, inside: Array | None
) -> Array:
    xp = array_namespace(background)
    inside = xp.ones_like(background) if inside is None else inside
    background_area, area = (
        xp.count_nonzero(mask, axis=(-2, -1), keepdims=True) for mask in (background & inside, inside)
    )
    strength = xp.astype(rate * background_area / xp.clip(area, min=1), xp.float32)
    dimmed = _erode_mask(background | ~inside, radius) & inside
    return 1 - strength * xp.astype(dimmed, xp.float32)


def _erode_mask[Array: (NDArray[Any], Tensor)](mask: Array, radius: int) -> Array:
    """Erode with a square of size 2 * radius + 1, padding with True. Each pass doubles the eroded radius."""
    xp = array_namespace(mask)
    for _ in range(2):
        eroded_radius = 0
        while eroded_radius < min(radius, mask.shape[-1]):
            shift = min(eroded_radius + 1, radius - eroded_radius)
            outside = xp.ones_like(mask[..., :shift])
            shifted_left = xp.concat([mask[..., shift:], outside], axis=-1)
            shifted_right = xp.concat([outside, mask[..., :-shift]], axis=-1)
            mask = mask & shifted_left & shifted_right
            eroded_radius += shift
        mask = xp.matrix_transpose(mask)
    return mask
