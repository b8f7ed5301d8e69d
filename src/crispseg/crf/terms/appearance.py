"""The appearance (bilateral) kernel of Krähenbühl and Koltun, which aligns label boundaries with image edges."""

from typing import override

from crispseg.backends.cpu.memory import MemorySizes
from crispseg.crf.factor import Factor
from crispseg.crf.settings import BoundedFloat, Sigmas, define_settings
from crispseg.crf.terms.base import TermContext
from crispseg.crf.terms.pairwise import (
    GaussianPairwiseTerm,
    create_compatibility,
    create_features,
    create_lattice_factor,
)


@define_settings
class Appearance(GaussianPairwiseTerm):
    """The appearance (bilateral) kernel: nearby pixels of similar color prefer the same label.

    Parameters
    ----------
    sigma : float, or one per spatial axis
        The spatial standard deviation, in pixels or in the units of `spacing`. Large values let large classes absorb
        small ones.
    color_sigma : float, or one per channel
        The color standard deviation, in 8-bit levels. Smaller values are more selective and slower.
    weight : float
        Approximately the maximum that the term adds to a logit.
    compatibility : (L, L) array, optional
        The label compatibility: the cost of each pair of labels. It is symmetrized and multiplied by `weight`. The
        default is the Potts model, `1 - I`.
    normalization : "symmetric", "before", "after" or "none"
        Whether the kernel is divided by its sum before or after message passing, or by its square root on both sides.
    """

    sigma: Sigmas
    color_sigma: Sigmas
    weight: BoundedFloat

    @override
    def create_factor(self, context: TermContext) -> Factor:
        features = create_features(context.guide_image, self.sigma, self.color_sigma)
        compatibility = create_compatibility(context, self.weight, self.compatibility)
        return create_lattice_factor(
            context.backend, features, compatibility, self.normalization, context.guide_image.valid
        )

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        dimension_count = sizes.axis_count + sizes.channel_count
        return sizes.estimate_lattice(dimension_count, has_computed_table=self.compatibility is not None)
