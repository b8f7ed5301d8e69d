"""The smoothness (spatial) kernel of Krähenbühl and Koltun, which removes small isolated regions."""

from functools import lru_cache
from math import prod
from typing import override

from crispseg.backends.cpu.factory import MIN_APPROXIMATION_PIXELS
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core.separable import Separable, Taps
from crispseg.crf.factor import Factor
from crispseg.crf.settings import BoundedFloat, Sigmas, define_settings
from crispseg.crf.terms.base import TermContext, broadcast_sigmas
from crispseg.crf.terms.pairwise import (
    GaussianPairwiseTerm,
    Normalization,
    PairwiseFactor,
    compute_normalization_factors,
    create_compatibility,
    create_features,
    create_lattice_factor,
)

_MAX_STENCIL_SIGMA = 4 / 3


@define_settings
class Smoothness(GaussianPairwiseTerm):
    """The smoothness (spatial) kernel: nearby pixels prefer the same label, regardless of their colors.

    Parameters
    ----------
    sigma : float, or one per spatial axis
        The standard deviation, in pixels or in the units of `spacing`. Large values round corners and erase thin parts.
    weight : float
        Approximately the maximum that the term adds to a logit.
    compatibility, normalization
        As for `Appearance`.
    """

    sigma: Sigmas
    weight: BoundedFloat

    @override
    def create_factor(self, context: TermContext) -> Factor:
        guide_image, compatibility = context.guide_image, create_compatibility(context, self.weight, self.compatibility)
        on_full_grid = guide_image.points is None and guide_image.valid is None
        if on_full_grid and not context.exact and self.normalization != "none":
            sigmas = broadcast_sigmas(self.sigma, len(guide_image.shape), "sigma", "spatial axes")
            sigmas = tuple(sigma / step for sigma, step in zip(sigmas, guide_image.spacing, strict=True))
            # At such small sigmas the lattice has more vertices than the image has pixels.
            if max(sigmas) <= _MAX_STENCIL_SIGMA and prod(guide_image.shape) >= MIN_APPROXIMATION_PIXELS:
                return PairwiseFactor(
                    context.backend, _create_stencil(guide_image.shape, sigmas, self.normalization), compatibility
                )
        return create_lattice_factor(
            context.backend,
            create_features(guide_image, self.sigma),
            compatibility,
            self.normalization,
            guide_image.valid,
        )

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        has_matrix = self.compatibility is not None
        if sizes.vertex_density == 0:  # The stencil slices the marginals themselves.
            return has_matrix * sizes.estimate_computed_table(1)
        return sizes.estimate_lattice(sizes.axis_count, has_computed_table=has_matrix)


@lru_cache(8)
def _create_stencil(shape: tuple[int, ...], sigmas: tuple[float, ...], normalization: Normalization) -> Separable:
    """Return the lattice's kernel averaged over positions: slightly wider than the Gaussian, and truncated."""
    axes = [
        Taps.create_gaussian(size, 1.055 * sigma, max(1, int(2.5 * sigma)))
        for size, sigma in zip(shape, sigmas, strict=True)
    ]
    return Separable(
        tuple(taps.scale_weights(*compute_normalization_factors(taps.weight.sum(1), normalization)) for taps in axes)
    )
