"""The metrics against torchmetrics and SciPy."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy import ndimage
from torchmetrics.classification import MulticlassConfusionMatrix

from benchmarks.suite.case import Case
from crispseg.metrics import BoundaryIoU, ConfusionMatrix, TrimapIoU


def create_masks(
    shape: tuple[int, ...], num_labels: int, block_size: int, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    """A truth of blocks `block_size` pixels wide, 4% of them unlabelled, and a prediction that is off by 3 pixels."""
    rng = np.random.default_rng(0)
    cells = np.ix_(*[np.arange(side) // block_size for side in shape])
    coarse = rng.integers(num_labels, size=[-(-side // block_size) for side in shape])
    truth = np.where(rng.random(coarse.shape) < 0.04, 255, coarse)[cells]
    return truth.astype(dtype), np.roll(coarse[cells], (3, 3), (-2, -1)).astype(dtype)


def count_trimap_with_scipy(truth: np.ndarray, prediction: np.ndarray, num_labels: int) -> np.ndarray:
    band = (ndimage.maximum_filter(truth, 11) != ndimage.minimum_filter(truth, 11)) & (truth != 255)
    return np.bincount(truth[band].astype(int) * num_labels + prediction[band], minlength=num_labels**2)


def count_boundary_with_scipy(truth: np.ndarray, prediction: np.ndarray, num_labels: int) -> list[tuple[int, int]]:
    side, counts = 2 * round(0.02 * np.hypot(*truth.shape)) + 1, []
    for label in range(num_labels):
        true, predicted = (
            region & ~ndimage.minimum_filter(region, side, mode="constant") & (truth != 255)
            for region in (truth == label, prediction == label)
        )
        counts.append(((true & predicted).sum(), (true | predicted).sum()))
    return counts


def generate_cases() -> Iterator[Case]:
    torch.set_num_threads(1)
    for name, shape, num_labels, block_size, dtype in [
        ("32x128, 2 classes", (32, 128), 2, 16, np.int64),
        ("360x480, 11 classes", (360, 480), 11, 24, np.uint8),
        ("8x512x512, 150 classes", (8, 512, 512), 150, 24, np.int64),
        ("3000x4000, 21 classes", (3000, 4000), 21, 100, np.uint8),
        ("512x512 of pure noise, 21 classes", (512, 512), 21, 1, np.int64),
    ]:
        truth, prediction = create_masks(shape, num_labels, block_size, dtype)
        baseline_metric = MulticlassConfusionMatrix(num_labels, ignore_index=255, validate_args=False)
        run_baseline = partial(baseline_metric.update, torch.from_numpy(prediction), torch.from_numpy(truth))
        run = partial(ConfusionMatrix(num_labels).update, truth, prediction)
        yield Case("Confusion matrix", name, run, "torchmetrics", run_baseline)
    for shape, block_size in [((360, 480), 24), ((1024, 2048), 60)]:
        pair, name = create_masks(shape, 11, block_size, np.uint8), f"{shape[0]}x{shape[1]}, 11 classes"
        for feature, baseline, metric in [
            ("Trimap IoU", count_trimap_with_scipy, TrimapIoU),
            ("Boundary IoU", count_boundary_with_scipy, BoundaryIoU),
        ]:
            yield Case(feature, name, partial(metric(11).update, *pair), "SciPy", partial(baseline, *pair, 11))
