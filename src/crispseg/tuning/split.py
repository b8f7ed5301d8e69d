"""Splitting a data set into tuning images and held-out images, without dividing a group."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from crispseg.evaluation.intervals import MIN_GROUP_COUNT
from crispseg.utils.errors import InputError


class Split(NamedTuple):
    tuning_indices: list[int]
    """In random order, so that any prefix is a random sample."""
    holdout_indices: list[int]


def check_holdout(holdout: float | Collection[str]) -> None:
    if isinstance(holdout, str) or (isinstance(holdout, int | float) and not 0 < holdout < 1):
        raise InputError(
            f"holdout= must be a fraction between 0 and 1, or a list of image names, but is {holdout!r}.",
            parameter="holdout",
        )


def split_images(names: Sequence[str], groups: Sequence[str], holdout: float | Collection[str], seed: int) -> Split:
    """Hold out a fraction of the groups, or the named images."""
    if isinstance(holdout, int | float):
        holdout_indices = _sample_holdout(groups, holdout, seed)
    else:
        holdout_names = set(holdout)
        holdout_indices = {index for index, name in enumerate(names) if name in holdout_names}
    if not 0 < len(holdout_indices) < len(names):
        raise InputError(
            f"Tuning needs both tuning images and held-out images, but holdout= selects {len(holdout_indices)} of the "
            f"{len(names)} images with predictions.",
            parameter="holdout",
        )
    order = np.random.default_rng(seed).permutation(len(names)).tolist()
    remaining_indices = [index for index in order if index not in holdout_indices]
    return Split(
        select_unrelated(remaining_indices, holdout_indices, groups) or remaining_indices, sorted(holdout_indices)
    )


def select_unrelated(indices: Sequence[int], other_indices: Collection[int], groups: Sequence[str]) -> list[int]:
    """Return those of `indices` whose group has no image in `other_indices`."""
    other_groups = {groups[index] for index in other_indices}
    return [index for index in indices if groups[index] not in other_groups]


def _sample_holdout(groups: Sequence[str], fraction: float, seed: int) -> set[int]:
    sizes = Counter(groups)
    if len(sizes) == 1:
        # The end of a sequence is less related to the rest than a random sample is.
        return set(range(len(groups) - _count_holdout(len(groups), fraction), len(groups)))
    distinct_groups = list(sizes)
    order = [distinct_groups[index] for index in np.random.default_rng(seed).permutation(len(sizes))]
    # Holding out a dominant group would leave too few tuning images.
    order.sort(key=lambda group: sizes[group] > 1.5 * fraction * len(groups))
    holdout_groups = set(order[: _count_holdout(len(order), fraction)])
    return {index for index, group in enumerate(groups) if group in holdout_groups}


def _count_holdout(total_count: int, fraction: float) -> int:
    """Hold out enough for a confidence interval, if that leaves at least as many for tuning."""
    return min(max(round(fraction * total_count), min(MIN_GROUP_COUNT, total_count // 2)), total_count - 1)
