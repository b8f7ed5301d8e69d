"""The constants of the input features, which the CPU kernel and the tensor code share.

A label's colors are modeled locally. Each cell of a grid holds a foreground and a background prototype: the mean and
variance of its colors, weighted by the label's squared probability or that of the rest. A pixel is compared with the
prototypes of the 3x3 cells around it. No feature depends on the number or the order of the image's channels.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels.refiner_features import MARGIN, MAX_MARGIN, MIN_VARIANCE, MIN_WEIGHT

__all__ = [
    "CELL_SIZES",
    "FEATURE_COUNT",
    "MARGIN",
    "MAX_MARGIN",
    "MIN_VARIANCE",
    "MIN_WEIGHT",
    "compute_spline_weights",
]

FEATURE_COUNT = 16
CELL_SIZES = (4, 16)
"""The two prototype grids, in pixels of a stage."""


@cache
def compute_spline_weights(cell_size: int) -> NDArray[np.float32]:
    """Compute the (cell_size, cell_size, 9) quadratic B-spline weights of the 3x3 cells around each pixel of a cell."""
    offset = (np.arange(cell_size) + 0.5) / cell_size - 0.5
    weights = np.stack([0.5 * (0.5 - offset) ** 2, 0.75 - offset**2, 0.5 * (0.5 + offset) ** 2], axis=1)
    return np.einsum("yi,xj->yxij", weights, weights).reshape(cell_size, cell_size, 9).astype(np.float32)
