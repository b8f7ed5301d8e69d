"""Scoring methods on one set."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import cv2
import numpy as np

from benchmarks.accuracy.methods import METHODS, convert_to_mask
from benchmarks.accuracy.sets import IGNORE_INDEX, Example

type Figures = dict[str, float]

_TRIMAP_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (9, 9))


def measure_method(
    examples: Sequence[Example], method_name: str, inputs: Mapping[str, Callable[[Example], np.ndarray]]
) -> dict[str, Figures]:
    """Measure, for each input, both mIoUs, the images that lose over 1 mIoU, and the mean count of components."""
    records = defaultdict(list)
    for example in examples:
        method, regions = METHODS[method_name](example.image), find_scored_regions(example.truth)
        for input_name, create_input in inputs.items():
            scores = create_input(example)
            labels = convert_to_mask(method(scores))
            before = count_confusions(example, convert_to_mask(scores), regions[0])
            after = np.stack([count_confusions(example, labels, region) for region in regions])
            is_worse = compute_mean_iou(after[0]) < compute_mean_iou(before) - 1
            records[input_name].append((after, is_worse, _count_components(labels)))
    figures = {}
    for input_name, rows in records.items():
        confusions, worse_count, component_count = map(sum, zip(*rows, strict=True))
        figures[input_name] = {
            "mean_iou": round(compute_mean_iou(confusions[0]), 2),
            "trimap_iou": round(compute_mean_iou(confusions[1]), 2),
            "worse_fraction": round(worse_count / len(rows), 4),
            "components": round(component_count / len(rows), 2),
        }
    return figures


def find_scored_regions(truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the labeled pixels, and those of them within 4 pixels of a true boundary."""
    is_valid = truth != IGNORE_INDEX
    return is_valid, is_valid & (cv2.dilate(truth, _TRIMAP_KERNEL) != cv2.erode(truth, _TRIMAP_KERNEL))


def count_confusions(example: Example, labels: np.ndarray, region: np.ndarray) -> np.ndarray:
    codes = example.truth[region].astype(np.intp) * example.label_count + labels[region]
    return np.bincount(codes, minlength=example.label_count**2).reshape(example.label_count, -1)


def compute_mean_iou(confusions: np.ndarray) -> float:
    """Compute the mean IoU in percent, over the classes that the true masks contain."""
    true_positives, true_areas = confusions.diagonal(), confusions.sum(axis=1)
    unions = true_areas + confusions.sum(axis=0) - true_positives
    return 100 * float(np.mean(true_positives[true_areas > 0] / unions[true_areas > 0]))


def _count_components(labels: np.ndarray) -> int:
    """Count the 8-connected components of all labels but 0."""
    ids = np.flatnonzero(np.bincount(labels.ravel()))
    return sum(cv2.connectedComponents((labels == label).view(np.uint8))[0] - 1 for label in ids if label)
