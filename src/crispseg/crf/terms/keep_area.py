"""A term that prevents the erosion of small and thin classes."""

from math import inf
from typing import Any, ClassVar, override

from crispseg.backends.base import Array, LinearOperator, Message
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.crf.factor import Factor
from crispseg.crf.settings import PositiveFloat, define_settings
from crispseg.crf.terms.base import LearnableFields, Term, TermContext
from crispseg.crf.terms.grid import CoarseGrid, estimate_grid_memory

_MIN_FRACTION = 1e-3


@define_settings
class KeepArea(Term):
    """A local area constraint: each neighborhood keeps the class fractions of the input scores.

    Each iteration updates a Lagrange multiplier for each label and location. The other terms decide which pixels
    receive a label.

    Parameters
    ----------
    reach : float
        The neighborhood's standard deviation, in pixels or in the units of `spacing`.
    rate : float
        The step size: the multiplier grows by `rate * log(target_fraction / current_fraction)` per iteration.
    """

    reach: PositiveFloat
    rate: PositiveFloat = 1.0

    learned: ClassVar[LearnableFields] = {"rate": "positive"}

    @property
    @override
    def halo(self) -> float:
        return 3 * self.reach

    @property
    @override
    def max_message_gain(self) -> float:
        return inf

    @override
    def create_factor(self, context: TermContext) -> Factor:
        return KeepAreaFactor(context, self)

    @override
    def estimate_memory(self, sizes: MemorySizes) -> float:
        return estimate_grid_memory(sizes, self.reach, state_table_count=3)


class KeepAreaFactor(Factor):
    splat_target: LinearOperator

    def __init__(self, context: TermContext, term: KeepArea) -> None:
        self._xp, self._grid = context.backend.xp, CoarseGrid(context, term.reach, "KeepArea")
        self._rate, self._normalization = context.get_gain("rate", term.rate), self._grid.compute_normalization()
        self.splat_target = self._grid.operator

    @override
    def compute_message(self, splatted_marginals: Array, state: Any) -> tuple[Message, Any]:
        log_fraction = self._xp.log(self._grid.blur_cells(splatted_marginals) * self._normalization + _MIN_FRACTION)
        target_log_fraction, multiplier = (log_fraction, 0) if state is None else state
        multiplier = multiplier + target_log_fraction - log_fraction
        return Message(self.splat_target, multiplier, self._rate), (target_log_fraction, multiplier)
