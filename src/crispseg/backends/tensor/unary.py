"""Operations on label-first logits that stay on the tensors' device."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from crispseg.core.device_batching import read_batched
from crispseg.kernels.unary import MIN_LOGIT


def compute_min_logit_margins(
    logits: Tensor, inverse_temperature: float, bias: NDArray[np.float32], thread_count: int = 1
) -> NDArray[np.float32] | None:
    """The tensor version of `backends.cpu.unary.compute_min_logit_margins`, with one transfer for a batch."""
    operands = np.full((1, 1), inverse_temperature, np.float32), bias[:, None]
    min_margins = read_batched(_find_min_margins, logits, operands=operands)
    # A NaN propagates through the maximum, and +inf yields inf - inf.
    return None if np.isnan(min_margins).any() else min_margins


def _find_min_margins(logits: Tensor, inverse_temperature: Tensor, bias: Tensor) -> Tensor:
    adjusted = bias.addcmul(logits, inverse_temperature).clamp_(min=float(MIN_LOGIT))
    return adjusted.sub_(adjusted.amax(1, keepdim=True)).amax(2).abs_()


def resize_planes(planes: Tensor, shape: tuple[int, ...], min_value: float) -> Tensor:
    """Resize the last axes of (K, B, *cells) `planes` linearly. `min_value` keeps 0 times -inf from becoming NaN."""
    return F.interpolate(planes.clamp(min=min_value), shape, mode="bilinear" if len(shape) == 2 else "trilinear")
