"""Mask IoU and Boundary IoU of run-length encoded masks, and COCO's matching of predictions to true objects.

A mask is a sorted array of bounds: the start and the stop of each run, as indices in column-major order.
"""

from typing import Any

import numpy as np

from crispseg.kernels.jit import helper, kernel

_TRUE_POSITIVE, _FALSE_POSITIVE, _IGNORED = 1, 0, -1


@kernel
def compute_instance_ious(
    runs: Any, offsets: Any, labels: Any, is_crowd: Any, height: int, radius: int, min_iou: float, areas: Any, ious: Any
) -> None:
    """Write each mask's area, and the (2, predictions, objects) mask IoU and its minimum with Boundary IoU.

    `runs` holds the run lengths of the true objects and then of the predictions, each from its entry of `offsets` on,
    and is overwritten. The IoU of a crowd region is relative to the prediction's area. Boundary IoU, with bands of
    `radius` pixels, is computed only where mask IoU reaches `min_iou`. `ious` must be zero.
    """
    stops = np.empty(len(labels), np.int64)
    for mask in range(len(labels)):
        start, stop = offsets[mask], offsets[mask + 1]
        stops[mask], areas[mask] = stop - (stop - start) % 2, 0
        for index in range(start + 1, stop):
            areas[mask] += runs[index] * ((index - start) % 2)
            runs[index] += runs[index - 1]
    object_count, no_output = len(is_crowd), runs[:0]
    for truth in range(object_count):
        first = runs[offsets[truth] : stops[truth]]
        for mask in range(object_count, len(labels)):
            if labels[mask] != labels[truth]:
                continue
            second = runs[offsets[mask] : stops[mask]]
            overlap = _intersect_runs(first, second, 0, no_output)[0]
            if not overlap:
                continue
            iou = overlap / (areas[mask] if is_crowd[truth] else areas[mask] + areas[truth] - overlap)
            ious[0, mask - object_count, truth] = ious[1, mask - object_count, truth] = iou
            if iou < min_iou or is_crowd[truth]:
                continue
            # A band is a mask minus its interior, so inclusion and exclusion give the overlap of two bands.
            first_interior, first_area = _erode_runs(first, height, radius)
            second_interior, second_area = _erode_runs(second, height, radius)
            overlap += _intersect_runs(first_interior, second_interior, 0, no_output)[0]
            overlap -= _intersect_runs(first, second_interior, 0, no_output)[0]
            overlap -= _intersect_runs(first_interior, second, 0, no_output)[0]
            union = areas[truth] - first_area + areas[mask] - second_area - overlap
            ious[1, mask - object_count, truth] = min(iou, overlap / union)


@helper
def _intersect_runs(first: Any, second: Any, shift: int, output: Any) -> tuple[int, int]:
    """Intersect `first` with `second` moved by `shift`. Return the area, and how many bounds `output` got, if any."""
    first_index = second_index = area = count = 0
    while first_index < len(first) and second_index < len(second):
        first_stop, second_stop = first[first_index + 1], second[second_index + 1] + shift
        start, stop = max(first[first_index], second[second_index] + shift), min(first_stop, second_stop)
        if start < stop:
            area += stop - start
            if len(output):
                output[count], output[count + 1] = start, stop
                count += 2
        first_index += 2 * (first_stop <= second_stop)
        second_index += 2 * (second_stop <= first_stop)
    return area, count


@helper
def _erode_runs(bounds: Any, height: int, radius: int) -> tuple[Any, int]:
    """Erode a mask by a square of side 2 * `radius` + 1, with background outside the image. Return it and its area."""
    eroded = np.empty(len(bounds) + 2 * (bounds[-1] // height - bounds[0] // height + 1), np.int64)
    index = count = area = 0
    while index < len(bounds):
        start, stop = bounds[index], bounds[index + 1]
        index += 2
        while index < len(bounds) and bounds[index] == stop:  # Uncompressed RLE may have runs of length 0.
            stop, index = bounds[index + 1], index + 2
        while start < stop:
            column_stop = min(stop, (start // height + 1) * height)
            if column_stop - start > 2 * radius:
                eroded[count], eroded[count + 1] = start + radius, column_stop - radius
                count += 2
            start = column_stop
    # Each intersection with a shifted copy doubles the number of columns that a pixel needs on its left.
    width = 1
    while width <= 2 * radius:
        step, current = min(width, 2 * radius + 1 - width), eroded[:count]
        eroded = np.empty(2 * count + 2, np.int64)
        area, count = _intersect_runs(current, current, step * height, eroded)
        width += step
    for index in range(count):
        eroded[index] -= radius * height
    return eroded[:count], area


@kernel
def match_instances(
    ious: Any, is_crowd: Any, true_areas: Any, predicted_areas: Any, area_ranges: Any, thresholds: Any, outcomes: Any
) -> None:
    """Write the outcome of each prediction, as (area ranges, kinds of IoU, thresholds, predictions): 1, 0 or -1.

    In order, each prediction takes the free object with the highest IoU. It takes a crowd region or an object outside
    the area range only if there is no other, and is then ignored.
    """
    kind_count, prediction_count, object_count = ious.shape
    is_taken = np.empty((len(thresholds), object_count), np.bool_)
    for size in range(len(area_ranges)):
        min_area, max_area = area_ranges[size, 0], area_ranges[size, 1]
        for kind in range(kind_count):
            is_taken[:] = False
            for prediction in range(prediction_count):
                unmatched = _FALSE_POSITIVE if min_area <= predicted_areas[prediction] <= max_area else _IGNORED
                max_iou = 0.0
                for truth in range(object_count):
                    max_iou = max(max_iou, ious[kind, prediction, truth])
                for level in range(len(thresholds)):
                    best, best_rank, best_iou = -1, -1, 0.0
                    for truth in range(object_count if max_iou >= thresholds[level] else 0):
                        iou = ious[kind, prediction, truth]
                        if iou < thresholds[level] or (is_taken[level, truth] and not is_crowd[truth]):
                            continue
                        rank = 1 if min_area <= true_areas[truth] <= max_area and not is_crowd[truth] else 0
                        if rank > best_rank or (rank == best_rank and iou >= best_iou):
                            best, best_rank, best_iou = truth, rank, iou
                    outcome = unmatched
                    if best >= 0:
                        is_taken[level, best] = True
                        outcome = _TRUE_POSITIVE if best_rank else _IGNORED
                    outcomes[size, kind, level, prediction] = outcome
