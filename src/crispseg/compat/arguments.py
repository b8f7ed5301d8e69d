"""Validation of pydensecrf's arguments, and their conversion to the engine's types."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Features
from crispseg.core.arrays import check_no_invalid_values, to_numeric_array
from crispseg.core.guide_image import prepare_image
from crispseg.core.limits import MAX_CHANNELS, MAX_FEATURE, check_limit
from crispseg.crf.terms.pairwise import check_feature_range, symmetrize_compatibility
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape

_MAX_COMPAT = 1e9
_WIDTH_FIRST_HINT = " DenseCRF2D takes the width first: DenseCRF2D(image.shape[1], image.shape[0], nlabels)."


def parse_count(value: ArrayInput, name: str, minimum: int | None = 1) -> int:
    """Truncate a number to an integer, as pydensecrf does."""
    number = to_numeric_array(value, name)
    if number.size != 1 or not np.isfinite(number) or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise InputError(f"{name} must be an integer{bound}, but it is {value!r:.80}.")
    return int(number.item())


def parse_sigmas(value: ArrayInput, size: int, name: str) -> NDArray[Any]:
    """Return `size` positive sigmas, given one or `size` of them."""
    array = to_numeric_array(value, name)
    if array.shape not in ((), (1,), (size,)) or not array.min() > 0:
        raise InputError(f"{name} must be one positive number or {size} of them, but it is {value!r:.80}.")
    return np.full(size, array)


def parse_compatibility(compat: ArrayInput, label_count: int) -> NDArray[np.float32]:
    """Return the negated label compatibility. A scalar `compat` is a reward, and an array is a cost."""
    array = to_numeric_array(compat, "compat").astype(float)
    if array.shape not in ((), (label_count,), (label_count, label_count)):
        raise InputError(
            f"With {label_count} labels, compat must be a number, a vector ({label_count},) "
            f"or a matrix ({label_count}, {label_count}), but its shape is {array.shape}."
        )
    if not np.abs(array).max() <= _MAX_COMPAT:
        raise InputError(f"compat must be finite and within ±{_MAX_COMPAT:.0e}, but it is {compat!r:.80}.")
    gains = (
        np.full(label_count, array)
        if array.ndim == 0
        else -array
        if array.ndim == 1
        else symmetrize_compatibility(array)
    )
    return gains.astype(np.float32)


def parse_unary(u: ArrayInput, label_count: int, shape: Shape) -> NDArray[np.float32]:
    """Return the negated (L, N) unary potentials as a new array."""
    with np.errstate(over="ignore"):
        logits = np.negative(_parse_pixel_matrix(u, "The unary", label_count, shape), dtype=np.float32, order="C")
    if not logits.max() < np.inf:
        fix = "Costs are -log(probabilities); the logarithm of a negative score is NaN."
        check_no_invalid_values(~(logits < np.inf), "The unary", "NaN or -inf", fix)
    return logits.reshape(label_count, -1)


def parse_marginals(Q: ArrayInput, label_count: int, shape: Shape) -> NDArray[Any]:
    array = to_numeric_array(Q, "Q")
    if array.shape != (label_count, prod(shape)):
        raise InputError(
            f"Q must have shape (labels, pixels) = {(label_count, prod(shape))}, but it has {array.shape}."
        )
    return array


def create_point_features(features: ArrayInput, shape: Shape) -> Features:
    array = to_numeric_array(features, "features")
    array = array[None] if array.ndim == 1 else array
    rows = _parse_pixel_matrix(array, "features", len(array) if array.ndim else 1, shape, "d").reshape(len(array), -1)
    check_limit(len(rows), MAX_CHANNELS, "features", "Reduce them first, for instance to their principal components.")
    if not (rows.min() >= -MAX_FEATURE and rows.max() <= MAX_FEATURE):
        check_no_invalid_values(
            ~np.isfinite(rows), "features", "NaN or infinite", "Check for a sigma of 0, or replace the values."
        )
        fix = "Features are in units of sigma: divide them by larger sigmas, or subtract their mean."
        check_no_invalid_values(
            (rows > MAX_FEATURE) | (rows < -MAX_FEATURE), "features", f"out-of-range (over {MAX_FEATURE:,})", fix
        )
    return Features(shape, (), rows.astype(np.float32, copy=False).T, np.ones(len(rows), np.float32))


def create_spatial_features(sxy: ArrayInput, shape: Shape) -> Features:
    """x precedes y, because the lattice depends on the order of its features."""
    positions = []
    for axis, sigma in zip((1, 0), parse_sigmas(sxy, 2, "sxy").tolist(), strict=True):
        check_feature_range(shape[axis] / sigma, "sxy")
        positions.append((axis, np.arange(shape[axis], dtype=np.float32) / np.float32(sigma)))
    return Features(shape, positions)


def create_bilateral_features(sxy: ArrayInput, srgb: ArrayInput, rgbim: ArrayInput, shape: Shape) -> Features:
    image = to_numeric_array(rgbim, "rgbim")
    if image.shape[:2] != shape or image.ndim > 3:
        hint = _WIDTH_FIRST_HINT if image.shape[1::-1] == shape else ""
        hint = " Move the channels last: rgbim.transpose(1, 2, 0)." if image.shape[1:] == shape else hint
        raise InputError(f"rgbim must have shape (h, w, 3) = {(*shape, 3)}, but it has {image.shape}.{hint}")
    guide_image = prepare_image(image, shape, -1 if image.ndim == 3 else None, name="rgbim")
    channel_count = guide_image.colors.shape[1]
    color_sigmas = parse_sigmas(
        srgb,
        channel_count + (guide_image.alpha_dropped and to_numeric_array(srgb, "srgb").size > channel_count),
        "srgb",
    )[:channel_count]
    check_feature_range(255 / color_sigmas.min(), "srgb")
    return replace(
        create_spatial_features(sxy, shape), values=guide_image.colors, sigmas=color_sigmas.astype(np.float32)
    )


def _parse_pixel_matrix(
    value: ArrayInput, name: str, row_count: int, shape: Shape, row_name: str = "labels"
) -> NDArray[Any]:
    """Validate an array of shape (`row_count`, N) or (`row_count`, *`shape`)."""
    array, pixel_count = to_numeric_array(value, name), prod(shape)
    unflattened = array.shape[1:] == shape or (len(shape) == 1 and prod(array.shape[1:]) == pixel_count)
    if array.shape[:1] == (row_count,) and (array.shape[1:] == (pixel_count,) or unflattened):
        return array
    hint = _WIDTH_FIRST_HINT if array.shape[:0:-1] == shape else ""
    if array.shape[:-1] in ((pixel_count,), shape):
        hint = " Move its last axis to the front with np.moveaxis(array, -1, 0); reshaping would scramble it."
    expected = f"({row_name}, pixels) = ({row_count if row_name == 'labels' else row_name}, {pixel_count})"
    raise InputError(f"{name} must have shape {expected}, but it has {array.shape}.{hint}")
