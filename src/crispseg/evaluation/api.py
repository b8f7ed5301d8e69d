"""`evaluate`: scoring predictions before and after refinement."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from crispseg.crf.model import CRF
from crispseg.crf.parsing import NO_CRF, CRFSpec, parse_crf
from crispseg.data import Dataset
from crispseg.evaluation.class_mapping import check_label_offset
from crispseg.evaluation.grouping import Groups
from crispseg.evaluation.options import ScoringOptions
from crispseg.evaluation.predicted_sample import PredictedSample
from crispseg.evaluation.readers import Predictions
from crispseg.evaluation.result import Evaluation
from crispseg.evaluation.scoring import ScoringJob, score_jobs
from crispseg.evaluation.sources import Detector, Model, PredictionSource, get_model_crf, open_source
from crispseg.metrics.boundary import TRIMAP_WIDTH
from crispseg.metrics.registry import get_metric
from crispseg.metrics.surface_distance import SURFACE_TOLERANCE
from crispseg.utils.errors import InputError
from crispseg.utils.types import ProgressCallback

BASELINE_ROW = "No CRF"
DEFAULT_ROW = "Default CRF"


def evaluate(
    dataset: Dataset,
    *,
    logits: Predictions | None = None,
    probs: Predictions | None = None,
    labels: Predictions | None = None,
    model: Model | None = None,
    detections: Detector | None = None,
    crf: CRFSpec | Mapping[str, CRFSpec] = None,
    metric: str = "mean_iou",
    groups: Groups = "auto",
    trimap_width: int = TRIMAP_WIDTH,
    surface_metrics: bool | None = None,
    surface_tolerance: float = SURFACE_TOLERANCE,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Evaluation:
    """Score predictions against the ground truth, before and after refinement.

    Parameters
    ----------
    dataset : Dataset
        The images and their ground truth.
    logits, probs, labels
        One of these, or `model`, gives the predictions, as for `refine`. Each may be a directory of files named like
        the images, a list of arrays in the data set's order, `{name: array}`, or a function of the image.
    model : Segmenter
        Its classes are matched to those of the data set by name. A class that it lacks is not scored.
    detections : function, optional
        Takes an image's path and shape, and returns its `Detections`, as `CocoDetections.for_image` does. Only
        settings with an `ObjectCues` term use them.
    crf : CRF, "auto", "none", preset name, path, or {row name: any of these}
        By default, the model's own settings if it has any, otherwise the automatic ones. `{}` refines nothing.
    metric : str
        The metric of the verdict: `mean_iou`, `case_dice`, `surface_dice`, `hd95`, `trimap_iou`, `boundary_iou`,
        `mean_dice`, `pixel_accuracy`, `mean_accuracy` or `weighted_iou`.
    groups : str, {image name: group}, or function of the image name
        Which images depend on each other, such as the frames of a video. A group counts as one observation. "auto"
        detects groups from paths and content, "none" treats every image as independent, "directory" groups by
        directory, and any other string is a regular expression whose match in an image's name is its group.
    trimap_width : int
        The largest distance from a true boundary, in pixels, that `trimap_iou` covers.
    surface_metrics : bool, optional
        Whether to compute `hd95` and `surface_dice`. By default, for volumes, and for images below 2 megapixels with
        at most three foreground classes.
    surface_tolerance : float
        The largest distance that `surface_dice` accepts, in the units of the spacing, or in pixels without one.
    threads : int, optional
        By default, one for each core.
    progress : function, optional
        Called with the completed and the total image count.
    **options
        Further arguments for `refine`, such as `letterbox`, `spacing` or `confidence`. With a directory of predictions,
        also `score_orientation`, as for `refine_file`.
    """
    scoring = ScoringOptions(
        get_metric(metric), trimap_width, surface_metrics, surface_tolerance, options.get("spacing")
    )
    if crf is None and (model_crf := get_model_crf(model)) is not None:
        crf = {"The model's CRF": model_crf}
    settings = parse_settings(crf)
    source = open_source(
        dataset, logits=logits, probs=probs, labels=labels, model=model, detections=detections, options=options
    )
    evaluation = evaluate_source(source, settings, scoring, groups, threads=threads, progress=progress)
    check_label_offset(evaluation.before.confusion)
    return evaluation


def parse_settings(crf: CRFSpec | Mapping[str, CRFSpec]) -> dict[str, CRF | None]:
    """Return the settings of each row after the baseline."""
    if not isinstance(crf, Mapping):
        return parse_rows(crf)
    if BASELINE_ROW in crf:
        raise InputError(f"The row name {BASELINE_ROW!r} is reserved. Give those settings another name.")
    return {name: parse_crf(spec) for name, spec in crf.items()}


def parse_rows(*specs: CRFSpec) -> dict[str, CRF | None]:
    """Return the settings of each spec by row name. "none" adds no row, because it is the baseline."""
    return {
        DEFAULT_ROW if settings is None else "CRF" if isinstance(spec, CRF) else f"CRF {spec}": settings
        for spec in specs
        if (settings := parse_crf(spec)) is not NO_CRF
    }


def evaluate_source(
    source: PredictionSource,
    settings: Mapping[str, CRF | None],
    scoring: ScoringOptions,
    groups: Groups,
    *,
    threads: int | None,
    progress: ProgressCallback | None,
) -> Evaluation:
    """Score one row without a CRF, and one for each of `settings`."""

    def create_masks(predicted: PredictedSample, thread_count: int) -> dict[str, np.ndarray]:
        masks: dict[str, np.ndarray] = {}
        refine_cached = lru_cache(maxsize=1)(predicted.refine)  # Consecutive rows may have equal settings.
        for name, crf in (settings or {BASELINE_ROW: NO_CRF}).items():
            refinement = refine_cached(crf, thread_count)
            if not masks:
                masks[BASELINE_ROW] = predicted.get_unrefined_mask(refinement)
            if name != BASELINE_ROW:
                masks[name] = predicted.get_refined_mask(refinement)
        return masks

    jobs = (ScoringJob(predicted.sample, partial(create_masks, predicted)) for predicted in source)
    return score_jobs(source.dataset, jobs, scoring, groups, notes=source.notes, threads=threads, progress=progress)
