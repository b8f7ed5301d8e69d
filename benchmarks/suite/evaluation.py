"""The automatic default, evaluating, tuning and the report, beside scripts around pydensecrf. They need real data."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pydensecrf.densecrf as densecrf
import torch
from matplotlib.figure import Figure
from PIL import Image
from torchmetrics.functional.classification import multiclass_confusion_matrix

from benchmarks.accuracy.sets import load_scored_dataset
from benchmarks.suite.case import Case
from crispseg import evaluate, refine, tune
from crispseg.evaluation import Evaluation
from crispseg.refinement import upsample_scores
from crispseg.report import write_report

GRID = list(product((20, 67), (3, 13), (2, 4)))


def refine_with_deeplab(image: np.ndarray, logits: np.ndarray, setting: tuple[int, ...] = (67, 3, 4)) -> np.ndarray:
    """pydensecrf with DeepLab's settings, on logits of the image's size."""
    dense_crf = densecrf.DenseCRF2D(image.shape[1], image.shape[0], len(logits))
    dense_crf.setUnaryEnergy(-logits.reshape(len(logits), -1))
    dense_crf.addPairwiseGaussian(sxy=1, compat=3)
    dense_crf.addPairwiseBilateral(sxy=setting[0], srgb=setting[1], rgbim=image, compat=setting[2])
    return np.argmax(dense_crf.inference(10), axis=0).reshape(image.shape[:2])


def evaluate_with_script(
    samples: list[Any], logits: list[np.ndarray], settings: list[tuple[int, ...]]
) -> list[torch.Tensor]:
    """One confusion matrix for each setting."""

    def compute_confusion(sample: Any, scores: np.ndarray, setting: tuple[int, ...]) -> torch.Tensor:
        masks = torch.from_numpy(refine_with_deeplab(sample.image, scores, setting)), torch.from_numpy(sample.mask)
        return multiclass_confusion_matrix(*masks, len(scores), ignore_index=255, validate_args=False)

    full_size_logits = [upsample_scores(item, sample.mask.shape) for sample, item in zip(samples, logits, strict=True)]
    return [
        sum(compute_confusion(*pair, setting) for pair in zip(samples, full_size_logits, strict=True))
        for setting in settings
    ]


def plot_report(path: Path, evaluation: Evaluation) -> None:
    """The report's pictures and its confusion matrix, as one figure."""
    examples = [*evaluation.after.helped, *evaluation.after.harmed]
    figure = Figure(figsize=(19, 3.6 * (len(examples) + 1)))
    rows = figure.subplots(len(examples) + 1, 4)
    rows[-1, 0].imshow(evaluation.after.confusion.counts)
    for row, item in zip(rows, examples, strict=False):
        for axes, mask in zip(row, (item.before, item.after, item.truth, item.before != item.after), strict=True):
            axes.imshow(item.image)
            axes.imshow(mask, alpha=0.5)
    figure.savefig(path)


def generate_default_cases(street: Any, street_logits: np.ndarray) -> Iterator[Case]:
    cracks, crack_scores = load_scored_dataset("CrackForest")
    full_size_logits = upsample_scores(street_logits, street.shape[:2])
    noise = np.random.default_rng(0).normal(size=(171, *street_logits.shape[1:]))
    inputs = {
        "CamVid, 360x480, 11 labels": (street, street_logits),
        "CrackForest, 320x480, 2 labels": (cracks[0].image, crack_scores["logits"][0]),
        "a 32x128 crop, 11 labels": (street[170:202, 200:328].copy(), full_size_logits[:, 170:202, 200:328].copy()),
        "720x960, 11 labels": (np.array(Image.fromarray(street).resize((960, 720))), street_logits),
        "180x240, 182 labels": (street[::2, ::2].copy(), np.concatenate([street_logits, street_logits.min(0) + noise])),
    }
    baseline = "pydensecrf, DeepLab preset"
    for name, (image, logits) in inputs.items():
        run_baseline = partial(refine_with_deeplab, image, upsample_scores(logits, image.shape[:2]))
        run = partial(refine, image, logits=logits.astype(np.float32), threads=1)
        yield Case("Automatic default", name, run, baseline, run_baseline)
    run = partial(refine, street, labels=full_size_logits.argmax(0).astype(np.uint8), threads=1)
    run_baseline = partial(
        refine_with_deeplab, street, (full_size_logits == full_size_logits.max(0)) * np.float32(3.15)
    )
    yield Case("Automatic default", "CamVid, hard labels", run, baseline, run_baseline)


def generate_cases() -> Iterator[Case]:
    torch.set_num_threads(1)
    camvid, scores = load_scored_dataset("CamVid")
    yield from generate_default_cases(camvid[0].image, scores["logits"][0])

    subset, logits = camvid.subset(range(0, 47, 8)), scores["logits"][::8]
    run = partial(evaluate, subset, logits=logits, threads=1)
    run_baseline = partial(evaluate_with_script, list(subset), logits, [(67, 3, 4)])
    yield Case("evaluate", "6 CamVid images", run, "pydensecrf and torchmetrics", run_baseline, warm_up=False)

    with tempfile.TemporaryDirectory() as directory:
        evaluation = run()
        page, figure = (
            partial(write_report, Path(directory, "a.html"), evaluation),
            partial(plot_report, Path(directory, "a.png"), evaluation),
        )
        yield Case("The report", "6 CamVid images", page, "a Matplotlib figure", figure)

    run = partial(
        tune,
        subset.subset(range(3)),
        logits=logits[:3],
        trials=len(GRID),
        holdout=subset.names[:1],
        groups="none",
        threads=1,
    )
    run_baseline = partial(evaluate_with_script, list(subset)[1:3], logits[1:3], GRID)
    name = f"{len(GRID)} settings on 2 CamVid images"
    yield Case("tune, with holdout evaluation", name, run, "pydensecrf in a grid search", run_baseline, warm_up=False)
