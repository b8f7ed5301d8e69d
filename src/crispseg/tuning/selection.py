"""Selecting among the candidate settings on the tuning images, so that the held-out scores stay unbiased."""

from collections.abc import Mapping, Sequence

import numpy as np

from crispseg.crf.model import CRF
from crispseg.evaluation.intervals import MIN_GROUP_COUNT, run_jackknife
from crispseg.tuning.tuning_set import TuningSet

_MIN_IMPROVEMENT = 0.0005


def select_candidate(tuning_set: TuningSet, candidates: Mapping[str, CRF], groups: Sequence[str]) -> str:
    """Return the name of the candidate to use. `candidates` are ordered from the simplest to the most complex.

    A candidate replaces a simpler one only if it leads by more than the standard error of the difference (the
    one-standard-error rule), because the search has fitted some of the noise in these images.
    """
    statistics = {name: tuning_set.compute_statistics(crf, range(len(tuning_set))) for name, crf in candidates.items()}
    resampling_groups = groups if len(set(groups)) >= MIN_GROUP_COUNT else None
    best_name, *other_names = candidates
    for name in other_names:
        (gain,), (standard_error,), _ = run_jackknife(
            statistics[best_name], statistics[name], tuning_set.metric.compute_objective, resampling_groups
        )
        if gain > max(_MIN_IMPROVEMENT, np.nan_to_num(standard_error)):
            best_name = name
    return best_name
