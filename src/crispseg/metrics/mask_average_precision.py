"""COCO's mask AP, and Boundary AP (Cheng et al. 2021), which matches by the minimum of mask IoU and Boundary IoU."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from crispseg.core.run_lengths import InstanceMasks
from crispseg.kernels.instance_matching import compute_instance_ious, match_instances
from crispseg.metrics.average_precision import interpolate_precision
from crispseg.metrics.boundary import compute_band_width
from crispseg.metrics.functional import average_defined_values

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])
_MAX_PREDICTIONS = 100
"""Per image and class."""


class APMetric(NamedTuple):
    """One figure of COCO's summary."""

    name: str
    title: str
    selection: tuple[int, int, slice]
    """Its area range, kind of IoU and thresholds in the result of `MatchTable.compute_average_precisions`."""

    def compute_class_values(self, average_precisions: np.ndarray) -> np.ndarray:
        return average_precisions[self.selection].mean(0)

    def compute_value(self, average_precisions: np.ndarray) -> float:
        return float(average_defined_values(self.compute_class_values(average_precisions)))


_VARIANTS = [
    ("", "", 0, slice(None)),
    ("50", " at IoU 0.5", 0, slice(0, 1)),
    ("75", " at IoU 0.75", 0, slice(5, 6)),
    *(
        (f"_{size}", f", {size} objects", index, slice(None))
        for index, size in enumerate(("small", "medium", "large"), 1)
    ),
]
AP_METRICS = {
    f"{kind}_ap{suffix}": APMetric(f"{kind}_ap{suffix}", f"{kind} AP{title}", (size, kind_index, thresholds))
    for (kind_index, kind), (suffix, title, size, thresholds) in product(enumerate(("mask", "boundary")), _VARIANTS)
}


class ImageMatches(NamedTuple):
    """The outcome of one image's predictions, in order of decreasing score."""

    labels: np.ndarray
    scores: np.ndarray
    outcomes: np.ndarray
    """(area ranges, kinds of IoU, thresholds, predictions): 1 is a true positive, 0 a false one, and -1 is ignored."""
    true_labels: np.ndarray
    is_counted: np.ndarray
    """(objects, area ranges): whether the object is in the range and is no crowd region."""
    best_ious: np.ndarray
    """For each object that is no crowd region, the highest mask IoU of a prediction of its class."""
    best_predictions: np.ndarray
    """The indices of the predictions that have those IoUs, where they are positive."""


def match_image(truth: InstanceMasks, prediction: InstanceMasks) -> ImageMatches:
    """Match the predictions of one image to its objects, as pycocotools does."""
    scores = np.ones(len(prediction.labels)) if prediction.scores is None else prediction.scores
    order = np.argsort(-scores, kind="stable")
    if len(order) > _MAX_PREDICTIONS:
        labels = prediction.labels[order]
        for label in np.flatnonzero(np.bincount(labels) > _MAX_PREDICTIONS):
            order[np.flatnonzero(labels == label)[_MAX_PREDICTIONS:]] = -1
        order = order[order >= 0]
    runs, labels = [*truth.runs, *(prediction.runs[index] for index in order.tolist())], prediction.labels[order]
    object_count = len(truth.labels)
    is_crowd = np.zeros(object_count, bool) if truth.is_crowd is None else truth.is_crowd
    areas, ious = np.empty(len(runs)), np.zeros((2, len(order), object_count))
    compute_instance_ious(
        np.concatenate([np.empty(0, np.int64), *runs]),
        np.cumsum([0, *map(len, runs)]),
        np.concatenate([truth.labels, labels]),
        is_crowd,
        truth.shape[0],
        compute_band_width(truth.shape),
        _IOU_THRESHOLDS[0],
        areas,
        ious,
    )
    true_areas = areas[:object_count]
    if truth.areas is not None:
        true_areas = np.where(np.isnan(truth.areas), true_areas, truth.areas)
    outcomes = np.empty((len(_AREA_RANGES), 2, len(_IOU_THRESHOLDS), len(order)), np.int8)
    match_instances(ious, is_crowd, true_areas, areas[object_count:], _AREA_RANGES, _IOU_THRESHOLDS, outcomes)
    is_in_range = (_AREA_RANGES[:, 0] <= true_areas[:, None]) & (true_areas[:, None] <= _AREA_RANGES[:, 1])
    object_ious = ious[0][:, ~is_crowd]
    best_ious = object_ious.max(0, initial=0)
    best = order[object_ious.argmax(0)[best_ious > 0]] if len(order) else order
    return ImageMatches(
        labels, scores[order], outcomes, truth.labels, is_in_range & ~is_crowd[:, None], best_ious, best
    )


class MatchTable:
    """The matches of all images, sorted by class and score. Equal scores stay in the order of `matches`."""

    def __init__(self, matches: Sequence[ImageMatches], label_count: int) -> None:
        labels = np.concatenate([each.labels for each in matches])
        order = np.lexsort((-np.concatenate([each.scores for each in matches]), labels))
        image_indices = np.arange(len(matches))
        self._outcomes = np.concatenate([each.outcomes for each in matches], axis=-1).take(order, axis=-1)
        self._images = np.repeat(image_indices, [len(each.labels) for each in matches])[order]
        self._bounds = np.searchsorted(labels[order], np.arange(label_count + 1))
        self._true_labels = np.concatenate([each.true_labels for each in matches])
        self._true_images = np.repeat(image_indices, [len(each.true_labels) for each in matches])
        self._is_counted = np.concatenate([each.is_counted for each in matches])
        self._label_count = label_count

    def count_objects(self, is_included: np.ndarray | None = None) -> np.ndarray:
        """Return the (area ranges, L) number of true objects in the images that `is_included` marks, or in all."""
        is_counted = (
            self._is_counted if is_included is None else self._is_counted & is_included[self._true_images, None]
        )
        return np.array([np.bincount(self._true_labels[flags], minlength=self._label_count) for flags in is_counted.T])

    def compute_average_precisions(self, is_included: np.ndarray | None = None) -> np.ndarray:
        """Return the (area ranges, kinds of IoU, thresholds, L) AP, which is NaN without true objects."""
        object_counts = self.count_objects(is_included)
        average_precisions = np.full((*self._outcomes.shape[:-1], self._label_count), np.nan)
        for size, label in zip(*np.nonzero(object_counts), strict=True):
            window = slice(*self._bounds[label : label + 2])
            outcomes = self._outcomes[size, ..., window]
            if is_included is not None:
                outcomes = outcomes.compress(is_included[self._images[window]], axis=-1)
            precisions = interpolate_precision(outcomes, object_counts[size, label], _RECALLS)
            average_precisions[size, ..., label] = precisions.mean(-1)
        return average_precisions
