"""Learned guide features, from a network small enough to be stored in a CRF's settings and to run without torch.

The network is a 3x3 convolution, a ReLU, and a 1x1 convolution with a skip connection from the pixel's color. The first
matrix has one row per patch value plus a bias row. The second has one row per hidden unit and per channel.
"""

from itertools import product
from typing import Any

import numpy as np

from crispseg.backends.base import Array, Backend
from crispseg.core.arrays import check_integer
from crispseg.crf.settings import Matrix
from crispseg.utils.errors import InputError

_COLOR_MEAN, _COLOR_SCALE = 128, 64
_INITIAL_SIGMA = 16


def initialize_guide_weights(features: int, channel_count: int, axes: int, hidden: int, seed: int) -> tuple[Any, Any]:
    """Return weights whose output is the color over a typical sigma, plus noise so that every weight has a gradient."""
    for name, value in {"features": features, "bands": channel_count, "axes": axes, "hidden": hidden}.items():
        check_integer(value, name, 1)
    rng, patch_size = np.random.default_rng(seed), 3**axes * channel_count
    hidden_weights = rng.normal(0, (2 / patch_size) ** 0.5, (patch_size + 1, hidden))
    output_weights = rng.normal(0, 0.25 / hidden**0.5, (hidden + channel_count, features))
    output_weights[hidden:] = np.eye(channel_count, features) * _COLOR_SCALE / _INITIAL_SIGMA
    return hidden_weights, output_weights


def check_guide(guide: tuple[Matrix, Matrix]) -> None:
    widths = [{len(row) for row in layer} for layer in guide]
    if any(len(width) != 1 or 0 in width for width in widths) or len(guide[1]) <= len(guide[0][0]):
        raise InputError(
            "guide must be the two matrices that Contrast.with_guide makes, but their shapes do not match."
        )


def estimate_guide_memory(guide: tuple[Matrix, Matrix]) -> float:
    """Return the bytes per pixel that `compute_guide_features` allocates."""
    hidden_weights, output_weights = guide
    return 4 * (len(hidden_weights) + 3 * len(output_weights) + 3 * len(output_weights[0]))


def compute_guide_features(backend: Backend, colors: Array, hidden_weights: Array, output_weights: Array) -> Array:
    """Return the (N, K) features of the (N, C) `colors`, with edge padding."""
    xp, shape, channel_count, hidden_count = backend.xp, backend.shape, colors.shape[1], hidden_weights.shape[1]
    if (len(hidden_weights) - 1, len(output_weights) - hidden_count) != (
        3 ** len(shape) * channel_count,
        channel_count,
    ):
        raise InputError(
            "The Contrast term's guide network was made for other images: it reads "
            f"{len(output_weights) - hidden_count} channels and {len(hidden_weights) - 1} values per patch, "
            f"but the input has {channel_count} channels and {len(shape)} axes. "
            "Pass images like its training images, or create a network with with_guide(bands=, axes=)."
        )
    planes = (colors.T - _COLOR_MEAN) / _COLOR_SCALE
    padded = xp.reshape(planes, (-1, *shape))
    for axis in range(1, padded.ndim):
        leading_slices = (slice(None),) * axis
        padded = xp.concat(
            [padded[(*leading_slices, slice(1))], padded, padded[(*leading_slices, slice(-1, None))]], axis=axis
        )
    windows = product(*([slice(offset, offset + size) for offset in range(3)] for size in shape))
    patches = xp.reshape(
        xp.stack([padded[(slice(None), *window)] for window in windows]), (len(hidden_weights) - 1, -1)
    )
    activations = hidden_weights[:-1].T @ patches + hidden_weights[-1][:, None]
    return (
        output_weights[:hidden_count].T @ (activations * (activations > 0)) + output_weights[hidden_count:].T @ planes
    ).T
