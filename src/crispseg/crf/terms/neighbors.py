"""The base of terms on a fixed set of grid neighbors: their offsets and feature distances."""

from abc import abstractmethod
from itertools import product
from math import prod
from typing import Any, ClassVar, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Array, Backend
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core.guide_image import GuideImage
from crispseg.core.limits import MAX_SCORES, check_limit
from crispseg.crf.terms.base import Term, check_grid_input

_TEMPORARY_BYTES_PER_EDGE = 16
"""The distances, the mask and two intermediate results from which the weights are computed."""
_MAX_EXPONENT = 40.0
"""The largest magnitude of the similarity's exponent, which avoids denormals."""


class Neighborhood(NamedTuple):
    """Each field is (N, k)."""

    indices: Array
    distances: Array
    """Squared feature distances, undefined where `is_connected` is 0."""
    is_connected: Array
    """0 for an edge that leaves the image or touches a nodata pixel, and otherwise 1."""

    def sum_distances(self, backend: Backend) -> tuple[Array, Array]:
        """Return the sum of the edges' squared distances, and the edge count. In a batch, they are (B,) arrays."""
        xp, shape = backend.xp, (backend.batch_size, -1) if backend.batch_size > 1 else (-1,)
        distances, is_connected = xp.reshape(self.distances, shape), xp.reshape(self.is_connected, shape)
        return xp.sum(distances * is_connected, axis=-1), xp.sum(is_connected, axis=-1)

    def compute_similarity(self, backend: Backend, precision: Any = 0.5) -> Array:
        """`precision` is a scalar, or has the shape (batch size, 1)."""
        xp = backend.xp
        exponents = xp.reshape(self.distances, (backend.batch_size, -1)) * -precision
        return xp.reshape(xp.exp(xp.clip(exponents, -_MAX_EXPONENT, 0.0)), self.distances.shape)


def create_neighbor_offsets(radius: int, connectivity: int, axis_count: int) -> NDArray[Any]:
    """Return the (k, `axis_count`) offsets of up to `radius` pixels along up to `connectivity` axes."""
    offsets = product(range(-radius, radius + 1), repeat=axis_count)
    return np.array([offset for offset in offsets if 0 < axis_count - offset.count(0) <= connectivity])


class NeighborTerm(Term):
    auxiliary_input: ClassVar[str] = "guide"

    @abstractmethod
    def get_neighbor_offsets(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        """Return the (k, axis count) offsets of a pixel's neighbors, in pixels."""

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        neighbor_count = len(self.get_neighbor_offsets(sizes.spacing))
        # The features are converted to float32, scaled and transposed.
        feature_bytes = 12 * max(sizes.channel_count, sizes.guide_channel_count)
        return (
            sizes.estimate_sparse_operator(neighbor_count) + _TEMPORARY_BYTES_PER_EDGE * neighbor_count + feature_bytes
        )

    def check_input(self, guide_image: GuideImage) -> None:
        check_grid_input(guide_image, type(self).__name__)
        edge_count = prod(guide_image.shape) * len(self.get_neighbor_offsets(guide_image.spacing))
        check_limit(edge_count, MAX_SCORES, "pixels times neighbors", "Use fewer neighbors, or refine in tiles.")

    def compare_neighbors(self, backend: Backend, guide_image: GuideImage, values: Array) -> Neighborhood:
        """Return each pixel's neighbors and their squared distances in the (N, K) `values`."""
        indices, distances = backend.find_neighbors(self.get_neighbor_offsets(guide_image.spacing), values)
        is_connected = backend.asarray(distances >= 0)
        if guide_image.valid is not None:
            valid = backend.asarray(guide_image.valid)
            is_connected = is_connected * valid[indices] * valid[:, None]
        return Neighborhood(indices, distances, is_connected)
