"""Our box foregrounds beside GrabCut's and the inscribed ellipse, on true boxes."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from crispseg import Detections, box_foregrounds
from crispseg.data import open_dataset
from crispseg.data.boxes import read_ground_truth_boxes

_MIN_BOX_AREA = 300


def estimate_with_crispseg(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    return box_foregrounds(image, Detections([box], [0])).regions[0].mask


def draw_inscribed_ellipse(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    width, height = box[2:] - box[:2]
    y, x = np.ogrid[:height, :width]
    return ((2 * x + 1) / width - 1) ** 2 + ((2 * y + 1) / height - 1) ** 2 <= 1


def estimate_with_grabcut(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Five iterations on the box and crispseg's margin. Falls back to the ellipse below 10% coverage."""
    size = box[2:] - box[:2]
    left, top = np.maximum(box[:2] - np.maximum(size // 3, 2), 0)
    right, bottom = box[2:] + np.maximum(size // 3, 2)
    crop = np.ascontiguousarray(image[top:bottom, left:right])
    if crop.shape[:2] == tuple(size[::-1]):
        return draw_inscribed_ellipse(image, box)
    x, y = box[:2] - (left, top)
    grabcut_labels = np.zeros(crop.shape[:2], np.uint8)
    cv2.setRNGSeed(0)
    cv2.grabCut(crop, grabcut_labels, (int(x), int(y), *size.tolist()), None, None, 5, cv2.GC_INIT_WITH_RECT)
    mask = grabcut_labels[y : y + size[1], x : x + size[0]] & 1 > 0
    return mask if mask.mean() >= 0.1 else draw_inscribed_ellipse(image, box)


def compare_foregrounds(data: Path, name: str, split: str, classes: Any) -> dict[str, Any]:
    cv2.setNumThreads(1)
    dataset, methods = (
        open_dataset(data / name, split),
        (draw_inscribed_ellipse, estimate_with_grabcut, estimate_with_crispseg),
    )
    ious = {method: [] for method in methods}
    for index, (_, image, mask) in enumerate(dataset):
        objects = read_ground_truth_boxes(dataset, index)
        for box, label in zip(objects.boxes.astype(int), objects.class_ids, strict=True):
            truth = mask[box[1] : box[3], box[0] : box[2]]
            if label not in classes or truth.size <= _MIN_BOX_AREA:
                continue
            for method in methods:
                predicted, expected = method(image, box) & (truth != dataset.labels.ignore), truth == label
                ious[method].append((predicted & expected).sum() / max(1, (predicted | expected).sum()))
    return {"boxes": len(ious[estimate_with_crispseg])} | {
        key: float(np.mean(ious[method])) for key, method in zip(("ellipse", "grabcut", "ours"), methods, strict=True)
    }
