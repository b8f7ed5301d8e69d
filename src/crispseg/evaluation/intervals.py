"""Confidence intervals for the difference between two methods, from a leave-one-group-out jackknife."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, override

import numpy as np

from crispseg.metrics.functional import average_defined_values, divide_or_nan

MIN_GROUP_COUNT = 5
"""Two equal methods rank the same way in all of four groups with probability 1/8, so fewer groups get no interval."""


@dataclass(frozen=True)
class Difference:
    """One method's value minus another's, with a 95% confidence interval unless there are too few groups."""

    value: float
    low: float | None = None
    high: float | None = None

    is_distance: ClassVar[bool] = False

    @property
    def outcome(self) -> Literal["better", "worse", "unclear"]:
        """`better` or `worse` if the interval excludes zero."""
        if self.low is None or self.high is None or self.low <= 0 <= self.high:
            return "unclear"
        return "better" if (self.low > 0) != self.is_distance else "worse"

    def format_change(self) -> str:
        return format_value(self.value, is_distance=self.is_distance, signed=True)

    def format_interval(self) -> str:
        if self.low is None or self.high is None:
            return ""
        return " to ".join(
            format_value(end, is_distance=self.is_distance, signed=True) for end in (self.low, self.high)
        )

    @override
    def __str__(self) -> str:
        """For example `+1.50 (+0.90 to +2.10)`, in percentage points unless it is a distance."""
        return self.format_change() + (f" ({interval})" if (interval := self.format_interval()) else "")


class DistanceDifference(Difference):
    """A difference of two distances, for which a decrease is better."""

    is_distance = True


class JackknifeEstimate(NamedTuple):
    """One entry for each value of a formula. The standard error is NaN if there are too few groups."""

    differences: np.ndarray
    standard_errors: np.ndarray
    degrees_of_freedom: np.ndarray


def format_value(value: float, *, is_distance: bool = False, signed: bool = False) -> str:
    """Format a fraction as a percentage, and a distance as it is."""
    return "n/a" if np.isnan(value) else f"{value if is_distance else 100 * value:{'+' * signed}.2f}"


def compute_differences(
    before: np.ndarray,
    after: np.ndarray,
    formula: Callable[[np.ndarray], np.ndarray],
    groups: Sequence[Hashable] | None = None,
    *,
    is_distance: bool = False,
) -> list[Difference]:
    """Return one `Difference` for each value of `formula`, with a Student's t interval. See `run_jackknife`."""
    return create_differences(*run_jackknife(before, after, formula, groups), is_distance=is_distance)


def create_differences(
    values: np.ndarray, standard_errors: np.ndarray, degrees_of_freedom: np.ndarray, *, is_distance: bool = False
) -> list[Difference]:
    """Return each of `values` with its Student's t interval, or without one where the standard error is NaN."""
    from scipy.special import stdtrit  # Slow to import.

    margins = stdtrit(degrees_of_freedom, 0.975) * standard_errors
    difference_type, limit = (DistanceDifference, np.inf) if is_distance else (Difference, 1.0)
    return [
        difference_type(value)
        if np.isnan(margin + value)
        else difference_type(value, max(value - margin, -limit), min(value + margin, limit))
        for value, margin in zip(values.tolist(), margins.tolist(), strict=True)
    ]


def run_jackknife(
    before: np.ndarray,
    after: np.ndarray,
    formula: Callable[[np.ndarray], np.ndarray],
    groups: Sequence[Hashable] | None = None,
) -> JackknifeEstimate:
    """Estimate `formula(after) - formula(before)` and its standard error by leaving out one group at a time.

    Parameters
    ----------
    before, after : (images, k, L) arrays
        Two methods' additive statistics of the same images. Rows 1 and up count pixels or cases.
    formula : function
        Maps summed statistics to one value, or to one for each class, and preserves leading axes.
    groups : one id for each image, optional
        By default each image is its own group.
    """
    before, after = (_sum_by_group(statistics, groups) for statistics in (before, after))
    differences = formula(after.sum(0)) - formula(before.sum(0))
    replicates = formula(after.sum(0) - after) - formula(before.sum(0) - before)
    group_count = len(before)
    variances = (group_count - 1) / group_count * np.square(replicates - differences).sum(0)

    sizes = (before + after)[:, 1:].sum(1)
    weights = divide_or_nan(sizes, np.broadcast_to(sizes.sum(0), sizes.shape))
    weights = np.nan_to_num(weights if np.ndim(differences) else average_defined_values(weights))
    # A few large groups determine a pooled metric. Kish's effective sample size keeps the error rate at 5% for them.
    effective_counts = 1 / np.maximum(np.square(weights).sum(0), 1 / group_count)
    standard_errors = np.where(np.count_nonzero(weights, axis=0) >= MIN_GROUP_COUNT, np.sqrt(variances), np.nan)
    return JackknifeEstimate(*map(np.ravel, (differences, standard_errors, np.maximum(effective_counts - 1, 1))))


def _sum_by_group(statistics: np.ndarray, groups: Sequence[Hashable] | None) -> np.ndarray:
    if groups is None:
        return statistics
    indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    sums = np.zeros((len(indices), *statistics.shape[1:]), statistics.dtype)
    np.add.at(sums, [indices[group] for group in groups], statistics)
    return sums
