"""pydensecrf's helpers, which create (L, N) unary potentials and (d, N) features."""

import logging
import warnings
from math import log
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crispseg.backends.cpu.unary import compute_costs
from crispseg.compat import arguments
from crispseg.core.arrays import check_no_invalid_values, to_numeric_array
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput

__all__ = [
    "compute_unary",
    "create_pairwise_bilateral",
    "create_pairwise_gaussian",
    "softmax_to_unary",
    "unary_from_labels",
    "unary_from_softmax",
]

_SAMPLE_SIZE = 61
_MAX_OVERSHOOT = 0.5
"""How far outside 0..1 a probability may lie, for example after bicubic resizing."""
_logger = logging.getLogger(__name__)


def unary_from_labels(
    labels: ArrayInput, n_labels: int, gt_prob: float, zero_unsure: bool = True
) -> NDArray[np.float32]:
    """Return unary potentials that give each pixel's label the probability `gt_prob`, and the others equal parts.

    With `zero_unsure`, 0 marks an unknown pixel, the value v selects row v - 1, and `n_labels` does not count the 0.

    >>> unary_from_labels([0, 1, 3], 3, 0.7).round(2).T
    array([[1.1 , 1.1 , 1.1 ],
           [0.36, 1.9 , 1.9 ],
           [1.9 , 1.9 , 0.36]], dtype=float32)
    """
    label_array = to_numeric_array(labels, "labels")
    label_count = arguments.parse_count(n_labels, "n_labels")
    first_label = int(bool(zero_unsure))
    if not 0 < gt_prob < 1:
        raise InputError(f"gt_prob must lie between 0 and 1, both excluded, but it is {gt_prob!r}.")
    if label_array.dtype.kind == "f":
        check_no_invalid_values(
            label_array != np.rint(label_array), "labels", "fractional or NaN", "For scores, use unary_from_softmax."
        )
    if label_array.min() < 0 or label_array.max() >= label_count + first_label:
        raise InputError(
            f"With n_labels={label_count} and zero_unsure={bool(zero_unsure)}, "
            f"labels must lie in 0..{label_count + first_label - 1}, "
            f"but they span {label_array.min()}..{label_array.max()}. "
            "Renumber them with np.unique(labels, return_inverse=True)."
        )
    # With zero_unsure, an extra first row absorbs the writes of the unknown pixels.
    costs = np.empty((label_count + first_label, label_array.size), np.float32)
    other_cost = np.float32(-log((1 - gt_prob) / max(label_count - 1, 1)))
    costs[first_label:] = (
        np.where(label_array.reshape(-1) == 0, np.float32(log(label_count)), other_cost) if first_label else other_cost
    )
    flat_indices = label_array.astype(np.intp, order="C").reshape(-1)
    flat_indices *= label_array.size
    flat_indices += np.arange(label_array.size)
    costs.reshape(-1)[flat_indices] = -log(gt_prob)
    return costs[first_label:]


def unary_from_softmax(sm: ArrayInput, scale: float | None = None, clip: float | None = 1e-5) -> NDArray[np.float32]:
    """Return `-log(scale * sm + (1 - scale) / L)` for (L, ...) probabilities, clipped to `clip`..1 first."""
    probs = np.atleast_1d(to_numeric_array(sm, "sm"))
    if scale is not None and not 0 < scale <= 1:
        raise InputError(f"scale must be None, or above 0 and at most 1, but it is {scale!r}.")
    flat = probs.reshape(len(probs), -1)
    _check_probabilities(flat[:, :: flat.shape[1] // _SAMPLE_SIZE + 1], is_clipped=clip is not None)
    # float16 rounding would be visible in Q, and float32 cannot represent every unclipped probability.
    if flat.dtype != np.float16 and clip and 1e-30 <= clip <= 1:
        return compute_costs(flat, scale or 1, clip)
    mixed = flat if scale is None else (flat * scale).astype(np.float64) + (1 - scale) / len(flat)
    with np.errstate(divide="ignore"):
        logarithms = np.log(mixed if clip is None else mixed.clip(clip, 1.0), dtype=np.result_type(mixed, 1.0))
    return np.negative(logarithms, dtype=np.float32, order="C")


def compute_unary(labels: ArrayInput, M: int, GT_PROB: float = 0.5) -> NDArray[np.float32]:
    """Deprecated alias of `unary_from_labels`."""
    _logger.warning("compute_unary is deprecated: call unary_from_labels.")
    return unary_from_labels(labels, M, GT_PROB)


def softmax_to_unary(sm: ArrayInput, GT_PROB: float = 1) -> NDArray[np.float32]:
    """Deprecated alias of `unary_from_softmax`, without clipping."""
    _logger.warning("softmax_to_unary is deprecated: call unary_from_softmax.")
    return unary_from_softmax(sm, None if GT_PROB == 1 else GT_PROB, clip=None)


def create_pairwise_gaussian(sdims: ArrayLike, shape: ArrayLike) -> NDArray[np.float32]:
    """Return the positions on a grid of any rank, divided by `sdims`. Both are in array order, unlike `sxy`."""
    sizes = [arguments.parse_count(size, "Each size in shape") for size in np.atleast_1d(shape).tolist()]
    features = np.empty((len(sizes), *sizes), np.float32)
    _write_positions(features, _parse_divisors(sdims, len(sizes), "sdims"))
    return features.reshape(len(features), -1)


def create_pairwise_bilateral(
    sdims: ArrayLike, schan: ArrayLike, img: ArrayInput, chdim: int = -1
) -> NDArray[np.float32]:
    """Return the positions divided by `sdims`, then the channels of `img` divided by `schan`.

    `chdim` is the channel axis. -1 means that there is none, not that it is the last.
    """
    image = to_numeric_array(img, "img")
    if chdim not in range(-image.ndim, image.ndim):
        raise InputError(f"chdim must be an axis of img, whose shape is {image.shape}, or -1, but it is {chdim!r}.")
    channels = image[None] if chdim == -1 else np.moveaxis(image, chdim, 0)
    rank = channels.ndim - 1
    if chdim == -1 and np.size(schan) > 1:
        raise InputError(
            f"schan has {np.size(schan)} values, but chdim=-1 means that img {image.shape} has no channel axis. "
            f"If channels come last, pass chdim={image.ndim - 1}."
        )
    features = np.empty((rank + len(channels), *channels.shape[1:]), np.float32)
    _write_positions(features[:rank], _parse_divisors(_pad_sigmas(sdims, rank, "sdims", "axes"), rank, "sdims"))
    sigmas = _parse_divisors(_pad_sigmas(schan, len(channels), "schan", "channels"), len(channels), "schan")
    for plane, channel, sigma in zip(features[rank:], channels, sigmas, strict=True):
        plane[...] = channel
        plane /= sigma
    return features.reshape(len(features), -1)


def _check_probabilities(sample: NDArray[Any], *, is_clipped: bool) -> None:
    """Reject an (L, n) `sample` of scores whose order clipping would destroy."""
    if (minimum := sample.min()) < -_MAX_OVERSHOOT:
        raise InputError(
            f"sm= must hold probabilities, but it contains {minimum:.3g}. For logits, the unary is -logits.",
            parameter="sm",
        )
    if is_clipped and np.count_nonzero(sample > 1 + _MAX_OVERSHOOT, axis=0).max() > 1:
        raise InputError(
            f"sm= must hold probabilities, but it reaches {sample.max():.3g}, so clipping at 1 would give several "
            "labels the same cost. Divide it by its sum over axis 0. For logits, the unary is -logits.",
            parameter="sm",
        )


def _write_positions(planes: NDArray[np.float32], sigmas: list[Any]) -> None:
    for axis, (plane, sigma) in enumerate(zip(planes, sigmas, strict=True)):
        axis_positions = np.arange(plane.shape[axis], dtype=np.float32)
        axis_positions /= sigma
        plane[...] = axis_positions.reshape(-1, *(1,) * (plane.ndim - axis - 1))


def _parse_divisors(sigmas: Any, size: int, name: str) -> list[Any]:
    """Validate sigmas but keep their types, which determine how NumPy rounds a quotient."""
    checked = arguments.parse_sigmas(sigmas, size, name)
    if isinstance(sigmas, list | tuple) and len(sigmas) == size and all(isinstance(item, Real) for item in sigmas):
        return list(sigmas)
    return [sigmas] * size if isinstance(sigmas, Real) else list(checked)


def _pad_sigmas(sigmas: Any, size: int, name: str, unit: str) -> Any:
    """Pad a short list of sigmas with 1, as pydensecrf implicitly does. Published scripts rely on this."""
    if np.ndim(sigmas) != 1 or not 0 < len(sigmas) < size:
        return sigmas
    warnings.warn(
        f"{name} covers {len(sigmas)} of {size} {unit}, so the others get a sigma of 1, as in pydensecrf. "
        "Pass one sigma for each.",
        stacklevel=3,
    )
    return [*sigmas, *[1] * (size - len(sigmas))]
