"""A term that scores each class by its frequency among nearby pixels of similar color."""

from typing import Any, ClassVar, override

import numpy as np

from crispseg.backends.base import Array, Message
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.crf.factor import Factor
from crispseg.crf.settings import PositiveFloat, Sigmas, define_settings
from crispseg.crf.terms.base import LearnableFields, Term, TermContext
from crispseg.crf.terms.pairwise import build_masked_lattice, create_features

DEFAULT_FLOOR = 0.02


@define_settings
class LookAlikes(Term):
    """A bilateral kernel in the log domain: adds `weight * log(1 + fraction / floor)` to each label's logit.

    `fraction` is the label's mean marginal among nearby pixels of similar color. `Appearance` is linear in that
    fraction, whereas this term responds to its ratios: a rise from 1% to 5% is comparable to one from 20% to 100%.
    Combine it with `Balance`.

    Parameters
    ----------
    sigma : float, or one per spatial axis
        The spatial standard deviation, in pixels or in the units of `spacing`.
    color_sigma : float, or one per channel
        The color standard deviation, in 8-bit levels.
    weight : float
        1 corresponds to Bayes' rule. Above about 3, noise produces false positives of improbable classes.
    floor : float
        Fractions far below it have no effect.
    """

    sigma: Sigmas
    color_sigma: Sigmas
    weight: PositiveFloat
    floor: PositiveFloat = DEFAULT_FLOOR

    learned: ClassVar[LearnableFields] = {"weight": "positive"}
    has_data_dependent_table: ClassVar[bool] = True

    @property
    @override
    def halo(self) -> float:
        return 3 * float(np.max(self.sigma))

    @property
    @override
    def max_message_gain(self) -> float:
        return self.weight / self.floor

    @override
    def create_factor(self, context: TermContext) -> Factor:
        return LookAlikesFactor(context, self)

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        return sizes.estimate_lattice(sizes.axis_count + sizes.channel_count, has_computed_table=True)


class LookAlikesFactor(Factor):
    def __init__(self, context: TermContext, term: LookAlikes) -> None:
        backend = self._backend = context.backend
        lattice = build_masked_lattice(
            backend, create_features(context.guide_image, term.sigma, term.color_sigma), context.guide_image.valid
        )
        self.splat_target, self._operator = lattice, lattice.operator
        self._floor = term.floor
        self._gain = context.get_gain("weight", term.weight)

    @override
    def compute_message(self, splatted_marginals: Array, state: Any) -> tuple[Message, Any]:
        # Marginals sum to 1, so each vertex's row sums to its mass and no normalization pass is needed.
        return Message(
            self._operator, self._backend.compute_log_ratio(splatted_marginals, self._floor), self._gain
        ), None
