"""The search itself: Optuna's TPE sampler with median pruning, within a budget."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import TrialState

from crispseg.tuning.space import SearchSpace
from crispseg.tuning.study import Study, Trial
from crispseg.tuning.tuning_set import TuningSet
from crispseg.utils.types import ProgressCallback

_MAX_TRIALS_WITHOUT_IMPROVEMENT = 150
_MIN_TRIALS_BEFORE_PRUNING = 3
_SAVE_INTERVAL_SECONDS = 2.0


def run_search(
    tuning_set: TuningSet,
    space: SearchSpace,
    study: Study,
    study_path: Path | None,
    *,
    max_seconds: float,
    max_trial_count: int | None,
    seed: int,
    progress: ProgressCallback | None,
) -> None:
    """Add trials to `study` until it has used `max_seconds` or holds `max_trial_count`, including earlier runs."""
    start_time, saved_seconds = time.monotonic() - study.seconds, study.seconds
    distributions: dict[str, BaseDistribution] = {name: FloatDistribution(*ends) for name, ends in space.ranges.items()}
    with _suppress_optuna_logging():
        optimizer = _create_optimizer(study, distributions, seed + len(study.trials))
        for point in space.list_initial_points(seed)[len(study.trials) :]:
            optimizer.enqueue_trial(point)
        try:
            while not _is_finished(study, max_seconds, max_trial_count):
                study.trials.append(_run_trial(optimizer, optimizer.ask(distributions), tuning_set, space))
                if study.best_trial is not None:
                    tuning_set.retain_statistics([space.start, space.create_crf(study.best_trial.point)])
                study.seconds = time.monotonic() - start_time
                if study.seconds - saved_seconds > _SAVE_INTERVAL_SECONDS:
                    study.save(study_path)
                    saved_seconds = study.seconds
                if progress and np.isfinite(max_seconds):
                    progress(int(min(study.seconds, max_seconds)), int(max_seconds))
                elif progress and max_trial_count:
                    progress(len(study.trials), max_trial_count)
        finally:
            study.save(study_path)


def _is_finished(study: Study, max_seconds: float, max_trial_count: int | None) -> bool:
    if (best_trial := study.best_trial) is None:
        return False
    if best_trial.figures[-1] >= 1 or study.seconds >= max_seconds:
        return True
    if max_trial_count is not None:
        return len(study.trials) >= max_trial_count
    return len(study.trials) - study.trials.index(best_trial) > _MAX_TRIALS_WITHOUT_IMPROVEMENT


def _create_optimizer(study: Study, distributions: dict[str, BaseDistribution], seed: int) -> optuna.Study:
    optimizer = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=0, multivariate=True, seed=seed),
    )
    for trial in study.trials:
        optimizer.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if trial.complete else TrialState.PRUNED,
                value=trial.figures[-1],
                params=trial.point,
                distributions=distributions,
                intermediate_values=dict(enumerate(trial.figures)),
            )
        )
    return optimizer


def _run_trial(optimizer: optuna.Study, trial: optuna.Trial, tuning_set: TuningSet, space: SearchSpace) -> Trial:
    objectives = []
    for stage, objective in enumerate(tuning_set.iterate_objectives(space.create_crf(trial.params))):
        objectives.append(objective)
        trial.report(objective, stage)
        if stage + 1 < len(tuning_set.stage_sizes) and _should_prune(optimizer, stage, objective):
            optimizer.tell(trial, state=TrialState.PRUNED)
            return Trial(trial.params, objectives, complete=False)
    optimizer.tell(trial, objectives[-1])
    return Trial(trial.params, objectives, complete=True)


def _should_prune(optimizer: optuna.Study, stage: int, objective: float) -> bool:
    """Whether `objective` is below the median of the completed trials on the same images."""
    completed = optimizer.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    if len(completed) < _MIN_TRIALS_BEFORE_PRUNING:
        return False
    return bool(objective < np.median([trial.intermediate_values[stage] for trial in completed]))


@contextmanager
def _suppress_optuna_logging() -> Iterator[None]:
    """Stop Optuna from logging each trial, and restore the caller's verbosity afterward."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
