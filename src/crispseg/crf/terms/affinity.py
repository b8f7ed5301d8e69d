"""A term that propagates marginals from similar pixels on dilated rings."""

from typing import Any, ClassVar, override

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import Array, Message
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.crf.factor import Factor
from crispseg.crf.settings import PositiveFloat, Sigmas, define_settings
from crispseg.crf.terms.base import LearnableFields, TermContext
from crispseg.crf.terms.look_alikes import DEFAULT_FLOOR
from crispseg.crf.terms.neighbors import NeighborTerm, create_neighbor_offsets
from crispseg.crf.terms.pairwise import get_color_sigmas


@define_settings
class Affinity(NeighborTerm):
    """Adds `weight * log(1 + marginal / floor)` to each label, averaged over the pixels on a few dilated rings.

    The average is weighted by similarity in color, or in the `guide=` features if they are provided. The rings extend
    past a network's blurred boundaries to pixels where it is confident. Combine it with `Balance`, like `LookAlikes`.

    Parameters
    ----------
    distances : float or sequence of floats
        Each ring's dilation, in pixels or in the units of `spacing`. A ring has 8 pixels, or 18 in a volume.
    weight, floor : float
        As for `LookAlikes`.
    color_sigma : float, or one per channel
        The standard deviation of the similarity in 8-bit levels. It is unused if there is a guide.
    """

    learned: ClassVar[LearnableFields] = {"weight": "positive"}

    distances: Sigmas = (4.0, 12.0)
    weight: PositiveFloat = 1.0
    color_sigma: Sigmas = 12.0
    floor: PositiveFloat = DEFAULT_FLOOR

    @property
    @override
    def halo(self) -> float:
        return 3 * float(np.max(self.distances))

    @override
    def compute_halo_pixels(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        return 3 * self.get_neighbor_offsets(spacing).max(axis=0)

    @property
    @override
    def max_message_gain(self) -> float:
        return self.weight / self.floor

    @override
    def get_neighbor_offsets(self, spacing: tuple[float, ...]) -> NDArray[Any]:
        pixel_distances = np.rint(np.reshape(self.distances, (-1, 1, 1)) / spacing).clip(1, 1 << 30).astype(np.int64)
        return (pixel_distances * create_neighbor_offsets(1, 2, len(spacing))).reshape(-1, len(spacing))

    @override
    def create_factor(self, context: TermContext) -> Factor:
        self.check_input(context.guide_image)
        return AffinityFactor(context, self)

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        return super().estimate_memory(sizes) + sizes.estimate_computed_table(1)


class AffinityFactor(Factor):
    def __init__(self, context: TermContext, term: Affinity) -> None:
        guide_image, backend = context.guide_image, context.backend
        if guide_image.guide is None:
            values = backend.asarray(guide_image.colors) / backend.asarray(
                get_color_sigmas(guide_image, term.color_sigma)
            )
        else:
            values = backend.asarray(guide_image.guide)
        neighborhood = term.compare_neighbors(backend, guide_image, values)
        weights = neighborhood.compute_similarity(backend) * neighborhood.is_connected
        weight_sums = weights @ backend.asarray(np.ones((weights.shape[1], 1)))
        self._operator = backend.create_sparse_operator(
            neighborhood.indices, weights / (weight_sums + 1e-20), len(values)
        )
        self._backend, self._floor, self._gain = backend, term.floor, context.get_gain("weight", term.weight)

    @override
    def compute_message(self, marginals: Array, state: Any) -> tuple[Message, Any]:
        return Message(self._operator, self._backend.compute_log_ratio(marginals, self._floor), self._gain), None
