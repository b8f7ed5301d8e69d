"""Scoring masks for the papers' results pages, with 95% intervals over images."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from crispseg.data import Dataset, Sample
from crispseg.evaluation import Evaluation, compare_masks
from crispseg.evaluation.intervals import compute_differences
from crispseg.metrics.functional import compute_mean_iou

FOUR_METRICS = ("pixel_accuracy", "mean_accuracy", "mean_iou", "weighted_iou")
type Methods = Mapping[str, Callable[[Sample], np.ndarray]] | Callable[[Sample], Mapping[str, np.ndarray]]


def evaluate_methods(dataset: Dataset, methods: Methods) -> Evaluation:
    """Images count as independent, because a CamVid split has too few videos for an interval over videos."""
    return compare_masks(dataset, methods, groups="none", surface_metrics=False)


def score_rows(dataset: Dataset, methods: Methods) -> dict[str, Any]:
    return serialize_rows(evaluate_methods(dataset, methods))


def serialize_rows(evaluation: Evaluation) -> dict[str, Any]:
    """Return each row's metrics, the interval of its mean IoU, and its change in mean IoU from the first row."""
    return {
        name: {
            "figures": {metric: row.figures[metric] for metric in FOUR_METRICS},
            "interval": compute_mean_iou_interval(row.statistics["all"]),
            "iou": dict(zip(evaluation.labels.names, row.iou.tolist(), strict=True)),
            "change": asdict(evaluation.difference(name)),
        }
        for name, row in evaluation.rows.items()
    }


def compute_mean_iou_interval(statistics: np.ndarray) -> list[float] | None:
    """Jackknife (images, 3, L) `statistics` against those of exact masks, whose mean IoU is 1 in every replicate."""
    (difference,) = compute_differences(statistics[:, [1, 1, 1]], statistics, compute_mean_iou)
    return None if difference.low is None or difference.high is None else [1 + difference.low, 1 + difference.high]
