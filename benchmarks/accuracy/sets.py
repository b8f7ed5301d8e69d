"""The benchmark's labeled images, and the kinds of input that are refined on them."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import distance_transform_edt, gaussian_filter

from crispseg import LabelSet
from crispseg.data import Dataset
from crispseg.refinement import upsample_scores

IGNORE_INDEX = 255
DESIGN_SETS = ("GrabCut", "CrackForest", "PH2", "Clothing")
"""The sets on which the refiner was designed. docs/accuracy.md states the exceptions."""
SETS = (*DESIGN_SETS, "ECSSD", "DAVIS2016", "CropWeed", "NerveUltrasound")


def get_data_path(relative_path: str) -> Path:
    return Path(os.environ["CRISPSEG_DATA"]) / relative_path


class Example:
    """An image, its true mask, and the paths of each network's logits for it."""

    def __init__(self, image_path: Path, truth: np.ndarray, logits_paths: dict[str, Path]) -> None:
        self.name, self.image, self.truth = image_path.stem, np.array(Image.open(image_path).convert("RGB")), truth
        self._logits_paths = logits_paths
        self.label_count = len(self.read_logits("dinov2"))

    def read_logits(self, network: str) -> np.ndarray:
        return np.load(self._logits_paths[network]).astype(np.float32)

    def upsample_logits(self, network: str) -> np.ndarray:
        return upsample_scores(self.read_logits(network), self.truth.shape)

    @cached_property
    def filled_truth(self) -> np.ndarray:
        """The true mask with each ignored pixel set to the nearest label."""
        is_ignored = self.truth == IGNORE_INDEX
        return self.truth[tuple(distance_transform_edt(is_ignored, return_distances=False, return_indices=True))]


def load_examples(set_name: str) -> list[Example]:
    """Load one of `SETS`, or the images of CamVid's test split under the 11-class protocol."""
    if set_name == "CamVid":
        masks = {path: np.array(Image.open(path)) for path in sorted(get_data_path("CamVid/testannot").iterdir())}
        return [
            Example(
                get_data_path("CamVid/test") / path.name,
                np.where(mask < 11, mask, IGNORE_INDEX).astype(np.uint8),
                {"dinov2": get_data_path(f"scores/CamVid/test/{path.stem}.npy")},
            )
            for path, mask in masks.items()
        ]
    scores_directory = get_data_path(f"benchmark/scores/{set_name}")
    return [
        Example(
            path,
            np.array(Image.open(path.with_suffix(".png"))),
            {network: scores_directory / network / f"{path.stem}.npy" for network in ("dinov2", "fpn")},
        )
        for path in sorted(get_data_path(f"benchmark/sets/{set_name}/test").glob("*.jpg"))
    ]


def load_scored_dataset(set_name: str) -> tuple[Dataset, dict[str, Any]]:
    """Load a set and its DINOv2 logits as arguments of `crispseg.evaluate`."""
    examples = load_examples(set_name)
    labels = LabelSet([f"class {label}" for label in range(examples[0].label_count)])
    dataset = Dataset.from_samples([(example.name, example.image, example.truth) for example in examples], labels)
    return dataset, {"logits": [example.read_logits("dinov2") for example in examples]}


def _reduce_resolution(example: Example) -> np.ndarray:
    """Average each label over cells of about 8x8 pixels, and take the argmax of the upsampled fractions."""
    fractions = (example.filled_truth == np.arange(example.label_count)[:, None, None]).astype(np.float32)
    for axis, size in enumerate(example.truth.shape, 1):
        edges = np.arange(size // 8 + 1) * size / (size // 8)
        cells = zip(np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int), strict=True)
        fractions = np.stack([fractions.take(range(start, stop), axis).mean(axis) for start, stop in cells], axis)
    return upsample_scores(fractions, example.truth.shape).argmax(axis=0)


def _simplify_to_polygons(example: Example) -> np.ndarray:
    """Draw each label's outlines as polygons within 3 pixels of them, from the largest label to the smallest."""
    largest, *others = np.argsort(-np.bincount(example.filled_truth.ravel()))
    labels = np.full(example.truth.shape, largest, np.uint8)
    for label in others:
        mask = (example.filled_truth == label).astype(np.uint8)
        if contours := cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]:
            cv2.fillPoly(labels, [cv2.approxPolyDP(contour, 3, True) for contour in contours], int(label))
    return labels


def _loosen_outlines(example: Example) -> np.ndarray:
    """Give each pixel of label 0 the nearest other label, if that is within 4 pixels."""
    truth = example.filled_truth
    distances, indices = distance_transform_edt(truth == 0, return_indices=True)
    return np.where(distances <= 4, truth[tuple(indices)], truth)


def _smooth_logits(example: Example, network: str, sigma: float) -> np.ndarray:
    """Take the argmax of blurred logits, whose contours do not show the network's grid."""
    return gaussian_filter(example.upsample_logits(network), (0, sigma, sigma)).argmax(axis=0)


def _add_pixel_noise(example: Example) -> np.ndarray:
    logits = example.upsample_logits("dinov2")
    generator = np.random.default_rng(int(example.image.sum()))
    return logits + 3 * generator.standard_normal(logits.shape, np.float32)


INPUTS: dict[str, Callable[[Example], np.ndarray]] = {
    "DINOv2 logits": lambda example: example.upsample_logits("dinov2"),
    "FPN logits": lambda example: example.upsample_logits("fpn"),
    "DINOv2 mask": lambda example: example.upsample_logits("dinov2").argmax(axis=0),
    "FPN mask": lambda example: example.upsample_logits("fpn").argmax(axis=0),
    "Low-resolution mask": _reduce_resolution,
    "Polygon mask": _simplify_to_polygons,
    "Exact mask": lambda example: example.filled_truth,
}
"""Each function returns (L, H, W) logits or an (H, W) mask."""
GRIDLESS_INPUTS: dict[str, Callable[[Example], np.ndarray]] = {
    "Smoothed DINOv2 mask": lambda example: _smooth_logits(example, "dinov2", 7),
    "Smoothed FPN mask": lambda example: _smooth_logits(example, "fpn", 2.5),
    "Loose mask": _loosen_outlines,
}
"""Wrong masks that were not bilinearly upsampled, so that only the image shows their error."""
PERTURBED_INPUTS: dict[str, Callable[[Example], np.ndarray]] = {
    "DINOv2 logits": INPUTS["DINOv2 logits"],
    "Logits x 4": lambda example: 4 * example.upsample_logits("dinov2"),
    "Logits x 0.4": lambda example: 0.4 * example.upsample_logits("dinov2"),
    "Logits with pixel noise": _add_pixel_noise,
    "DINOv2 mask": INPUTS["DINOv2 mask"],
}
