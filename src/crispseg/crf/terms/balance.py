"""A term that cancels the bias toward the locally most frequent class."""

from typing import Any, ClassVar, override

from crispseg.backends.base import Array, LinearOperator, Message
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.crf.factor import Factor
from crispseg.crf.settings import PositiveFloat, define_settings
from crispseg.crf.terms.base import LearnableFields, Term, TermContext
from crispseg.crf.terms.grid import CoarseGrid, estimate_grid_memory
from crispseg.crf.terms.look_alikes import DEFAULT_FLOOR


@define_settings
class Balance(Term):
    """A local class-prior correction: subtracts `weight * log(1 + fraction / floor)` from each label's logit.

    `fraction` is the label's mean marginal among all nearby pixels. `LookAlikes` alone favors a large class even where
    color is uninformative, so thin classes erode. With a `Balance` of the same weight and floor, the two terms add the
    log-ratio of a class's frequency among similar pixels to that among all nearby pixels, which is the log-likelihood
    of the pixel's color under that class.

    Parameters
    ----------
    reach : float
        The neighborhood's standard deviation, in pixels or in the units of `spacing`. Use 1 to 2 times the `sigma` of
        `LookAlikes`.
    weight : float
        Below the weight of `LookAlikes`, some smoothing remains. Above it, small classes grow everywhere.
    floor : float
        Fractions far below it have no effect.
    """

    reach: PositiveFloat
    weight: PositiveFloat
    floor: PositiveFloat = DEFAULT_FLOOR

    learned: ClassVar[LearnableFields] = {"weight": "positive"}

    @property
    @override
    def halo(self) -> float:
        return 3 * self.reach

    @property
    @override
    def max_message_gain(self) -> float:
        # An improbable label gains the dominant label's penalty, regardless of its own probability.
        return (1 + 1 / self.floor) ** min(self.weight, 1) / 4

    @override
    def create_factor(self, context: TermContext) -> Factor:
        return BalanceFactor(context, self)

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        return estimate_grid_memory(sizes, self.reach, state_table_count=0)


class BalanceFactor(Factor):
    splat_target: LinearOperator

    def __init__(self, context: TermContext, term: Balance) -> None:
        self._backend, self._floor = context.backend, term.floor
        self._grid = CoarseGrid(context, term.reach, "Balance")
        self._gain = -context.get_gain("weight", term.weight)
        self.splat_target = self._grid.operator

    @override
    def compute_message(self, splatted_marginals: Array, state: Any) -> tuple[Message, Any]:
        log_ratios = self._backend.compute_log_ratio(self._grid.blur_cells(splatted_marginals), self._floor)
        return Message(self.splat_target, log_ratios, self._gain), None
