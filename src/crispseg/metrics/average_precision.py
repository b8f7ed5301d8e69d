"""Interpolated precision, and the average precision of boxes as in PASCAL VOC 2010 and later."""

from collections.abc import Sequence
from math import prod

import numpy as np

from crispseg.core.detections import Detections


def compute_box_iou(first_boxes: np.ndarray, second_boxes: np.ndarray) -> np.ndarray:
    """Return the `(n, m)` pairwise IoU of `(n, 4)` and `(m, 4)` boxes."""
    lower_corners = np.maximum(first_boxes[:, None, :2], second_boxes[:, :2])
    upper_corners = np.minimum(first_boxes[:, None, 2:], second_boxes[:, 2:])
    intersections = (upper_corners - lower_corners).clip(min=0).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first_boxes, second_boxes)]
    return intersections / np.maximum(areas[0][:, None] + areas[1] - intersections, 1e-12)


def compute_average_precision(
    pairs: Sequence[tuple[Detections, Detections]], num_labels: int, min_iou: float = 0.5
) -> np.ndarray:
    """Return the area under each class's precision-recall curve, or NaN for a class without ground truth.

    `pairs` holds the ground truth and the prediction of each image.

    >>> truth = Detections([[0, 0, 9, 9], [20, 0, 29, 9]], [0, 0])
    >>> compute_average_precision([(truth, truth[:1])], 2)
    array([0.5, nan])
    """
    average_precisions = np.full(num_labels, np.nan)
    for label in range(num_labels):
        scores, true_positives, object_count = [], [], 0
        for truth, prediction in pairs:
            truth, prediction = truth[truth.class_ids == label], prediction[prediction.class_ids == label]
            prediction = prediction[np.argsort(-prediction.scores, kind="stable")]
            object_count += len(truth)
            scores.append(prediction.scores)
            true_positives.append(_match_true_positives(compute_box_iou(prediction.boxes, truth.boxes), min_iou))
        if object_count:
            is_correct = np.concatenate(true_positives)[np.argsort(-np.concatenate(scores), kind="stable")]
            recalls = np.arange(1, object_count + 1) / object_count
            average_precisions[label] = interpolate_precision(is_correct, object_count, recalls).mean()
    return average_precisions


def interpolate_precision(outcomes: np.ndarray, object_count: int, recalls: np.ndarray) -> np.ndarray:
    """Return the highest precision at each of `recalls` or above, which is 0 for a recall that is not reached.

    The last axis of `outcomes` has the predictions by decreasing score: 1 is a true positive, 0 a false one, and -1
    is ignored.

    >>> interpolate_precision(np.array([1, 0, -1, 0, 1]), 4, np.array([0.25, 0.5, 0.75])).tolist()
    [1.0, 0.5, 0.0]
    """
    shape, length = outcomes.shape[:-1], max(outcomes.shape[-1], 1)
    # Precision peaks at true positives, so only they are ranked, among themselves and among the counted predictions.
    hits, counted = np.flatnonzero(outcomes > 0), np.flatnonzero(outcomes >= 0)
    rows = hits // length
    hit_ranks = np.arange(1, len(hits) + 1) - np.searchsorted(hits, rows * length)
    ranks = np.searchsorted(counted, hits, "right") - np.searchsorted(counted, rows * length)
    precisions = np.zeros((prod(shape), object_count + 1))
    precisions[rows, hit_ranks] = hit_ranks / ranks
    envelope = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    return envelope[:, np.searchsorted(np.arange(object_count + 1) / object_count, recalls)].reshape(*shape, -1)


def _match_true_positives(ious: np.ndarray, min_iou: float) -> np.ndarray:
    """Mark the first detection (row) that overlaps each true object (column) by at least `min_iou`."""
    true_positives = np.zeros(len(ious), bool)
    if ious.size:
        candidates = np.flatnonzero(ious.max(axis=1) >= min_iou)
        true_positives[candidates[np.unique(ious[candidates].argmax(axis=1), return_index=True)[1]]] = True
    return true_positives
