"""Refining the margins of an image, at a working scale that follows its boundary error."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, log2, prod
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from crispseg.core.arrays import get_namespace, is_tensor
from crispseg.core.device_batching import upload_to_device
from crispseg.refiner import network
from crispseg.refiner.features import MAX_MARGIN
from crispseg.refiner.guide import Array, Guide, create_guide, remove_texture

HALO = 3 * network.ALIGNMENT
"""The distance, in pixels of the working scale, beyond which the input has practically no influence on a pixel."""

BINARY_STAGES = network.create_stages(coarse=4.5, middle=2.5, fine=2.0)
_MULTILABEL_STAGES = [
    *network.create_stages(coarse=1.5, middle=1.5),
    network.STAGES[-1]._replace(threshold=2.5, radius=0),
]
"""Among many labels, most are plausible almost everywhere. Skipping those that are far behind costs no accuracy."""

LEVEL_RANGE = (-64.0, 320.0)
"""Colors are clipped to these 8-bit levels, so that a hot pixel cannot dominate the color models."""
ERROR_RANGE = (0.25, 10.0)
"""The mean boundary errors that the network is trained on."""
_UPSAMPLING_ERROR = 1.0
"""The mean boundary error that remains after a refined level is doubled in size."""
_INPUT_WEIGHTS = ((1.2, 3.0), (0.11, 0.0))
"""For these errors, the multiple of the input that is added to the output, so that doubtful changes are not made."""
_MIN_EVIDENCE, _AGREEMENT_WEIGHT = 200.0, 6.0
"""The evidence that a component needs at the working scale, and the weight of the pixels that it had in the input."""


def select_stride(boundary_error: float) -> int:
    """Select the power of 2, up to 32, that reduces `boundary_error` to the middle of the trained range."""
    return min(32, 1 << ceil(log2(max(2 * boundary_error / ERROR_RANGE[1], 1))))


def scale_colors(colors: Array, out: Array) -> None:
    """Write (..., C, H, W) `colors` in 8-bit levels to `out`, in the units of `Guide.colors`."""
    xp = get_namespace(out)
    if colors.dtype != xp.uint8:
        colors = xp.clip(colors, *LEVEL_RANGE, out=out)
    xp.multiply(colors, np.float32(1 / (255 * colors.shape[-3] ** 0.5)), out=out)


def refine_margins(
    ops: network.Ops[Any, Any],
    weights: network.Weights,
    colors: Array,
    valid: Array,
    margins: Array,
    boundary_error: float | Sequence[float],
    stride: int = 1,
    origin: tuple[int, ...] = (0, 0),
    level_count: int = network.LEVEL_COUNT,
) -> Array:
    """Refine one-vs-rest margins.

    Parameters
    ----------
    colors : (C, H, W) array, or (B, C, H, W) for a batch of tensors
        In 8-bit levels.
    valid : (H, W) array, optional
        0 at nodata pixels, and 1 elsewhere.
    margins : (K, H, W) array or tensor, or (K, B, H, W) tensor
        For each label, its logit minus the largest other one, scaled so that `MARGIN` is typical.
    boundary_error : float, or one for each image
        The mean boundary error in pixels.
    stride : int
        The power of 2 by which the image is reduced for the network.
    origin : (row, column)
        The position of the image in a larger raster. The network's grids are aligned to the raster.
    level_count : int
        How many of the network's pyramid levels are used, finest first.
    """
    xp, level = array_namespace(margins), stride.bit_length() - 1
    alignment = network.ALIGNMENT << level
    window = tuple(
        slice(start % alignment, start % alignment + size)
        for start, size in zip(origin, colors.shape[-2:], strict=True)
    )
    shape = tuple(side.stop + -side.stop % alignment for side in window)
    guides = network.build_pyramid(_pad_image(colors, valid, window, shape, margins), level + level_count)
    plane_shape = margins.shape[:-2]
    padded = xp.zeros((prod(plane_shape), *shape), dtype=xp.float32, device=margins.device)
    padded[:, *window] = margins.clip(-MAX_MARGIN, MAX_MARGIN).reshape(-1, *margins.shape[-2:])
    if valid is not None:
        padded *= guides[0].coverage
    inputs = network.pool_margins(padded, guides)[level:]
    del padded

    def fill_planes(values: float | NDArray[np.float64]) -> Array:
        return _move_to_device(np.full(plane_shape, values, np.float32).ravel(), margins)

    errors = np.divide(boundary_error, stride)
    stages = [
        stage for stage in (BINARY_STAGES if len(margins) == 1 else _MULTILABEL_STAGES) if stage.level < level_count
    ]
    working_guides = [remove_texture(guides[level]), *guides[level + 1 :]]
    refined = network.run_stages(
        ops, weights, working_guides, inputs, fill_planes(np.log(np.clip(errors, *ERROR_RANGE))), stages
    )[-1]
    inputs[0] *= fill_planes(np.interp(errors, *_INPUT_WEIGHTS))[:, None, None]
    refined += inputs[0]
    for guide in map(remove_texture, guides[:level][::-1]):
        refined = ops.upsample(refined)
        clipped, log_errors = refined.clip(-MAX_MARGIN, MAX_MARGIN), fill_planes(np.log(_UPSAMPLING_ERROR))
        refined = network.run_stage(ops, weights, stages[-1], guide, refined, clipped, log_errors)
    return refined.reshape(*plane_shape, *shape)[..., *window]


def select_labels(
    ops: network.Ops[Any, Any], margins: Array, initial_labels: Array, valid: Array, stride: int
) -> Array:
    """Select each pixel's label from refined `margins`, without specks and holes that have little evidence.

    One plane of `margins` stands for the second of two labels. Pixels without data get -1.
    """
    xp = array_namespace(margins)
    if len(margins) == 1:
        labels, best = margins[0] > 0, abs(margins[0])
    else:
        labels, best = ops.find_argmax(margins), xp.max(margins, axis=0)
    labels, initial = (xp.astype(array, xp.int32, copy=False) for array in (labels, initial_labels))
    if valid is not None:
        labels[_move_to_device(valid == 0, margins).reshape(labels.shape)] = -1
    min_evidence = _MIN_EVIDENCE * stride**2
    return ops.remove_weak_components(labels, best, initial, max(2, len(margins)), min_evidence, _AGREEMENT_WEIGHT)


def _move_to_device(array: Array, like: Array) -> Array:
    return upload_to_device(array, like.device) if is_tensor(like) and not is_tensor(array) else array


def _pad_image(
    colors: Array,
    valid: Array,
    window: tuple[slice, ...],
    shape: tuple[int, ...],
    like: Array,
) -> Guide:
    """Create the finest level on the device of `like`. The padding around `window` has no data."""
    xp, colors = get_namespace(like), _move_to_device(colors.reshape(-1, *colors.shape[-3:]), like)
    padded, coverage = (
        xp.zeros((*leading, *shape), dtype=xp.float32, device=like.device) for leading in (colors.shape[:2], (1,))
    )
    scale_colors(colors, padded[..., *window])
    coverage[0, *window] = 1 if valid is None else _move_to_device(valid, like)
    if valid is not None:
        padded *= coverage
    return create_guide(padded, coverage)
