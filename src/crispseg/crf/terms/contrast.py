"""The contrast-sensitive Potts term on a pixel's grid neighbors."""

from dataclasses import KW_ONLY, field
from math import inf
from typing import Annotated, Any, ClassVar, Self, override

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from crispseg.backends.base import Array
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.crf.factor import Factor
from crispseg.crf.settings import BoundedFloat, Matrix, Sigmas, define_settings
from crispseg.crf.terms.base import LearnableFields, TermContext
from crispseg.crf.terms.guide import (
    check_guide,
    compute_guide_features,
    estimate_guide_memory,
    initialize_guide_weights,
)
from crispseg.crf.terms.neighbors import NeighborTerm, create_neighbor_offsets
from crispseg.crf.terms.pairwise import PairwiseFactor, check_square_matrix, create_compatibility, get_color_sigmas
from crispseg.utils.errors import InputError


@define_settings
class Contrast(NeighborTerm):
    """The contrast-sensitive Potts term: adjacent pixels of similar color prefer the same label (eq. 6 of CRF-FCN).

    Each neighbor adds `weight * (floor + (1 - floor) * exp(-difference ** 2 / (2 * color_sigma ** 2)))` to its label.

    Parameters
    ----------
    weight : float
        The logit that one neighbor of the same color adds. It is not divided by the number of neighbors.
    color_sigma : float, or one per channel, optional
        In 8-bit levels. The default is the root mean square difference between neighbors in the image.
    connectivity : int
        The number of axes along which a neighbor may be offset. In 2-D, 1 gives 4 neighbors and 2 gives 8.
    radius : int
        The largest offset along each axis. In 2-D, 2 gives 24 neighbors. Time grows with the neighbor count.
    floor : float
        The fraction of `weight` that remains across the strongest edge.
    compatibility : (L, L) array, optional
        As for `Appearance`.
    guide : two matrices, optional
        The weights of a small network whose features replace the colors. See `with_guide`.
    """

    learned: ClassVar[LearnableFields] = {"weight": "number", "compatibility": "matrix", "guide": "matrices"}

    weight: BoundedFloat = 0.6
    color_sigma: Sigmas | None = None
    connectivity: Annotated[int, Field(ge=1, le=3)] = 2
    radius: Annotated[int, Field(ge=1, le=5)] = 1
    floor: Annotated[float, Field(ge=0, le=1)] = 1 / 6
    _: KW_ONLY
    compatibility: Matrix | None = None
    guide: tuple[Matrix, Matrix] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_square_matrix(self.compatibility)
        if self.guide is not None:
            check_guide(self.guide)

    def with_guide(self, features: int = 8, *, bands: int = 3, axes: int = 2, hidden: int = 16, seed: int = 0) -> Self:
        """Return a copy that compares learned features instead of colors. Train it in a `CRFLayer`.

        A network with `hidden` hidden units computes `features` values from each pixel's 3x3 neighborhood, for images
        with `bands` channels and `axes` spatial axes. Its initial output approximates the colors.
        """
        return self.replace(guide=initialize_guide_weights(features, bands, axes, hidden, seed))

    @property
    @override
    def halo(self) -> float:
        """In pixels, regardless of the spacing. A change propagates one radius per iteration."""
        return 5 * self.radius + (self.guide is not None)

    @override
    def compute_halo_pixels(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        return np.full(len(spacing), self.halo)

    @property
    @override
    def max_message_gain(self) -> float:
        return (
            self.weight * len(self.get_neighbor_offsets((1, 1, 1)))
            if self.weight >= 0 and self.compatibility is None
            else inf
        )

    @override
    def get_neighbor_offsets(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        return create_neighbor_offsets(self.radius, self.connectivity, len(spacing))

    @override
    def create_factor(self, context: TermContext) -> Factor:
        guide_image, backend = context.guide_image, context.backend
        self.check_input(guide_image)
        values, is_normalized = self._compute_features(context)
        neighborhood = self.compare_neighbors(backend, guide_image, values)
        precision = 0.5
        if not is_normalized:
            distance_sum, edge_count = neighborhood.sum_distances(backend)
            precision = backend.xp.reshape(0.5 * edge_count / (distance_sum + 1e-12), (-1, 1))
        weights = neighborhood.compute_similarity(backend, precision) * (1 - self.floor) + self.floor
        if len(set(guide_image.spacing)) > 1:
            # With anisotropic spacing, a neighbor's weight is inversely proportional to its physical distance.
            offsets = self.get_neighbor_offsets(guide_image.spacing)
            relative_distances = (
                np.linalg.norm(offsets * guide_image.spacing, axis=1)
                / np.linalg.norm(offsets, axis=1)
                / min(guide_image.spacing)
            )
            weights = weights / backend.asarray(relative_distances)
        operator = backend.create_symmetric_operator(neighborhood.indices, weights * neighborhood.is_connected)
        return PairwiseFactor(backend, operator, create_compatibility(context, self.weight, self.compatibility))

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        guide_bytes = 0 if self.guide is None else estimate_guide_memory(self.guide)
        table_bytes = 0 if self.compatibility is None else sizes.estimate_computed_table(1)
        return super().estimate_memory(sizes) + guide_bytes + table_bytes

    def _compute_features(self, context: TermContext) -> tuple[Array, bool]:
        """Return the features to compare, and whether they are already divided by their sigma."""
        guide_image, backend = context.guide_image, context.backend
        if guide_image.guide is not None:
            if self.guide is not None:
                raise InputError(
                    "guide= was passed, but the Contrast term has its own guide network. Remove one of them.",
                    parameter="guide",
                )
            return backend.asarray(guide_image.guide), True
        colors, sigma = backend.asarray(guide_image.colors), self.color_sigma
        if self.guide is not None:
            layers = [backend.asarray(layer) for layer in context.learned.get("guide", self.guide)]
            return compute_guide_features(backend, colors, *layers), True
        if sigma is None:
            return colors, False
        return colors / backend.asarray(get_color_sigmas(guide_image, sigma)), True
