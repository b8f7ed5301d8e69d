"""`tune`: split the images, search and select on one part, and evaluate on the other."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from crispseg.crf.model import CRF
from crispseg.crf.parsing import NO_CRF, CRFSpec, parse_crf
from crispseg.crf.terms import Refiner
from crispseg.data import Dataset
from crispseg.evaluation.api import BASELINE_ROW, DEFAULT_ROW, evaluate_source
from crispseg.evaluation.grouping import Groups, find_groups
from crispseg.evaluation.options import ScoringOptions
from crispseg.evaluation.readers import Predictions
from crispseg.evaluation.scoring import resolve_thread_count
from crispseg.evaluation.sources import Detector, Model, get_model_crf, open_source
from crispseg.metrics.boundary import TRIMAP_WIDTH
from crispseg.metrics.registry import get_metric
from crispseg.metrics.surface_distance import SURFACE_TOLERANCE
from crispseg.tuning.result import BIASES_ROW, START_ROW, TUNED_ROW, Tuning
from crispseg.tuning.resume import compute_fingerprint, find_study_by_replay
from crispseg.tuning.selection import select_candidate
from crispseg.tuning.space import SearchSpace, create_optional_terms
from crispseg.tuning.split import Split, check_holdout, select_unrelated, split_images
from crispseg.tuning.start import list_optional_terms, select_start
from crispseg.tuning.study import Study, read_studies
from crispseg.tuning.tuning_set import TuningSet
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath, ProgressCallback

DEFAULT_SECONDS = 60


def tune(
    dataset: Dataset,
    *,
    logits: Predictions | None = None,
    probs: Predictions | None = None,
    labels: Predictions | None = None,
    model: Model | None = None,
    detections: Detector | None = None,
    crf: CRFSpec = None,
    add: Collection[str] = (),
    metric: str = "mean_iou",
    seconds: float | None = None,
    trials: int | None = None,
    holdout: float | Collection[str] = 1 / 3,
    groups: Groups = "auto",
    study: FilePath | None = None,
    seed: int = 0,
    trimap_width: int = TRIMAP_WIDTH,
    surface_metrics: bool | None = None,
    surface_tolerance: float = SURFACE_TOLERANCE,
    threads: int | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    **options: Any,
) -> Tuning:
    """Search for the best CRF settings, temperature and class biases, and evaluate them on held-out images.

    Parameters
    ----------
    dataset, logits, probs, labels, model, detections
        As for `evaluate`. Use images that the network was not trained on, since its scores are too good on those.
    crf : CRF, preset name or path, optional
        The starting point, which also determines the terms. By default, the model's own settings if it has any,
        otherwise the better of `Refiner` and the rule-based settings of a typical image. With detections,
        `ObjectCues` is added.
    add : names of terms
        Optional terms, which the search keeps only if they help: `contrast`, `superpixels`, `appearance`, `keep_area`.
    metric : str
        The objective, as for `evaluate`.
    seconds, trials
        The search's budget, including earlier runs of the same study. With neither, 60 seconds.
    holdout : float or names
        The fraction of the groups to hold out at random, or the names of the held-out images.
    groups
        As for `evaluate`. No group has both tuning images and held-out images, unless that is unavoidable.
    study : path, optional
        A JSON file that stores the trials. The same call resumes the search, and a larger budget extends it.
    seed : int
        Seeds the split and the trials.
    progress : function, optional
        Called with the name of the stage, its completed count and its total count.
    trimap_width, surface_metrics, surface_tolerance, threads, **options
        As for `evaluate`.
    """
    _check_budget(seconds, trials, seed)
    check_holdout(holdout)
    added_terms = sorted(type(term).__name__ for term in create_optional_terms(add, NO_CRF))
    scoring = ScoringOptions(
        get_metric(metric), trimap_width, surface_metrics, surface_tolerance, options.get("spacing")
    )
    requested_crf, thread_count = get_model_crf(model) if crf is None else parse_crf(crf), resolve_thread_count(threads)
    if requested_crf is None and options.get("max_boundary_error") is not None:
        requested_crf = CRF((Refiner(),))
    study_path = None if study is None else Path(study).expanduser()
    stored_studies = read_studies(study_path)
    source = open_source(
        dataset, logits=logits, probs=probs, labels=labels, model=model, detections=detections, options=options
    )
    names, group_names = source.dataset.names, find_groups(source.dataset, groups, thread_count)

    def bind_progress(stage: str) -> ProgressCallback | None:
        return partial(progress, stage) if progress else None

    def load_tuning_set(split: Split) -> TuningSet:
        return TuningSet(source.select_samples(split.tuning_indices), scoring, thread_count, bind_progress("Reading"))

    def create_space(tuning_set: TuningSet, start: CRF) -> SearchSpace:
        return SearchSpace(
            start,
            tuning_set.fit_class_biases(start.replace(terms=())),
            list_optional_terms(add, requested_crf, start, tuning_set),
        )

    def open_search() -> tuple[Split, TuningSet, SearchSpace, Study]:
        split = split_images(names, group_names, holdout, seed)
        tuning_set = load_tuning_set(split)
        fingerprint = compute_fingerprint(
            tuning_set,
            metric=[scoring.metric.name, scoring.trimap_width, float(surface_tolerance)],
            seed=int(seed),
            crf=requested_crf and requested_crf.to_dict(),
            add=added_terms,
        )
        if (stored := stored_studies.get(fingerprint)) and stored.start:
            return split, tuning_set, create_space(tuning_set, stored.start), stored
        # Version 0.2 split by image, had no Refiner, and did not store its starting settings.
        image_split = split_images(names, names, holdout, seed)
        unkeyed_studies = [stored for stored in stored_studies.values() if stored.start is None]
        if unkeyed_studies and (groups == "auto" or image_split == split):
            image_set = tuning_set if image_split == split else load_tuning_set(image_split)
            space = create_space(image_set, select_start(requested_crf, image_set, allow_refiner=False))
            if stored := find_study_by_replay(unkeyed_studies, image_set, space):
                return image_split, image_set, space, stored
        start = select_start(requested_crf, tuning_set)
        return split, tuning_set, create_space(tuning_set, start), Study(fingerprint, start)

    from crispseg.tuning.search import run_search  # Optuna is slow to import.

    split, tuning_set, space, current_study = open_search()
    run_search(
        tuning_set,
        space,
        current_study,
        study_path,
        max_seconds=seconds or (inf if trials else DEFAULT_SECONDS),
        max_trial_count=trials,
        seed=seed,
        progress=bind_progress("Searching"),
    )
    assert current_study.best_trial is not None
    candidates = {
        BASELINE_ROW: NO_CRF,
        BIASES_ROW: space.create_crf(space.origin | {"bias": 1.0}).replace(terms=()),
        START_ROW: space.start,
        TUNED_ROW: space.create_crf(current_study.best_trial.point),
    }
    tuned_indices = split.tuning_indices[: len(tuning_set)]
    best_row = select_candidate(tuning_set, candidates, [group_names[index] for index in tuned_indices])

    unused_indices = split.tuning_indices[len(tuning_set) :] if isinstance(holdout, float) else []
    independent_indices = select_unrelated(sorted(split.holdout_indices + unused_indices), tuned_indices, group_names)
    evaluation = evaluate_source(
        source.select_samples(independent_indices or split.holdout_indices),
        {row: candidates[row] for row in (TUNED_ROW, START_ROW, BIASES_ROW)} | {DEFAULT_ROW: None},
        scoring,
        dict(zip(names, group_names, strict=True)),
        threads=threads,
        progress=bind_progress("Checking"),
    )
    if stored_studies and current_study.fingerprint not in stored_studies:
        note = "The study file holds searches with other data or arguments, so a new search was added to it."
        evaluation = replace(evaluation, notes=(*evaluation.notes, note))
    return Tuning(
        best=best_row,
        candidates=candidates,
        evaluation=evaluation.select_row(TUNED_ROW if best_row == BASELINE_ROW else best_row),
        tuned_on=tuple(names[index] for index in tuned_indices),
        trials=len(current_study.trials),
        seconds=current_study.seconds,
        is_holdout_independent=bool(independent_indices),
        explored=frozenset([*candidates.values(), *(space.create_crf(trial.point) for trial in current_study.trials)]),
    )


def _check_budget(seconds: float | None, trials: int | None, seed: int) -> None:
    for name, budget in (("seconds", seconds), ("trials", trials)):
        if budget is not None and not budget > 0:
            raise InputError(f"{name}= must be above 0, but is {budget}.", parameter=name)
    if seed < 0:
        raise InputError(f"seed= must be at least 0, but is {seed}.", parameter="seed")
