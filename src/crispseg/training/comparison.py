"""The bokeh paper's comparison: one network with and without bokeh, under the same training budget."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from crispseg.data import Dataset, Sample
from crispseg.evaluation import Evaluation, compare_masks
from crispseg.metrics.functional import compute_mean_iou
from crispseg.segmenter import Segmenter
from crispseg.segmenter.masks import compute_argmax_labels
from crispseg.training.config import TrainConfig
from crispseg.training.data_settings import create_bokeh
from crispseg.training.listener import Listener
from crispseg.training.run import run_segmenter_training
from crispseg.training.run_directory import FIRST_PASS_DIRECTORY
from crispseg.training.session import open_session
from crispseg.utils.errors import InputError

ORACLE = "oracle"


class Variant(NamedTuple):
    """One row of the comparison."""

    segmenter: Segmenter
    oracle: bool = False
    """Whether the background comes from the ground truth, which gives an upper bound that is unattainable in use."""

    def compute_logits(self, sample: Sample) -> np.ndarray:
        if self.oracle:
            return self.segmenter.oracle_logits(sample.image, sample.mask)
        return self.segmenter.logits(sample.image)

    def compute_probs(self, sample: Sample) -> np.ndarray:
        return torch.from_numpy(self.compute_logits(sample)).softmax(0).numpy()

    def predict(self, sample: Sample) -> np.ndarray:
        return compute_argmax_labels(torch.from_numpy(self.compute_logits(sample)), self.segmenter.labels.dtype)


class Comparison(NamedTuple):
    variants: dict[str, Variant]
    dataset: Dataset
    """The evaluation images, which no run used for training or for checkpoint selection."""

    def evaluate(self, progress: Callable[[int, int], None] | None = None) -> Evaluation:
        methods = {name: row.predict for name, row in self.variants.items()}
        evaluation = compare_masks(self.dataset, methods, progress=progress)
        # Dimming reveals the background, so a gain on that class alone is not informative.
        foreground_ious = ", ".join(
            f"{name} {100 * compute_foreground_iou(evaluation, name):.2f}" for name in evaluation.rows
        )
        notes = (
            f"mIoU without the background: {foreground_ious}.",
            f"The {ORACLE} row is dimmed by the ground truth, so it is only an upper bound.",
        )
        return replace(evaluation, notes=(*evaluation.notes, *notes))


def compute_foreground_iou(evaluation: Evaluation, row: str) -> float:
    """Compute the mean IoU of the classes that are not background."""
    foreground_ids = [label for label in range(len(evaluation.labels)) if label not in evaluation.labels.background]
    return float(compute_mean_iou(evaluation.rows[row].confusion.tally[:, foreground_ids]))


def train_variants(config: TrainConfig, *, restart: bool = False, listener: Listener | None = None) -> Comparison:
    """Train or resume four runs in subdirectories of `config.out`, with the same crops and initial weights."""
    if config.bokeh or config.crf:
        raise InputError("A comparison sets bokeh itself, and applies no CRF. Omit bokeh, its options and crf.")
    session = open_session(config, restart=restart, listener=listener)
    if (validation := session.data.validation) is None:
        raise InputError(
            "A comparison needs validation images. Set val_split=, or a val_share= above 0.",
            parameter=("val_split", "val_share"),
        )
    create_bokeh(session.data, config.replace(bokeh="true-masks"), Listener())  # Fails early without a background.
    # The runs get no validation data, so that the evaluation images do not select a checkpoint.
    session = session.replace(data=replace(session.data, validation=None, validation_survey=None))

    def train_variant(name: str, **settings: object) -> Segmenter:
        session.listener.note(f"Training {config.out / name}")
        return run_segmenter_training(session.replace(config=config.replace(out=config.out / name, **settings)))

    plain, first_pass = train_variant(FIRST_PASS_DIRECTORY), config.out / FIRST_PASS_DIRECTORY
    bokeh = train_variant("bokeh", bokeh="true-masks", coarse=first_pass)
    assert bokeh.bokeh is not None
    variants = {
        "plain": Variant(plain),
        "bokeh": Variant(bokeh),
        "Fusion": Variant(bokeh.replace(bokeh=replace(bokeh.bokeh, fusion=True))),
        "Shrink": Variant(train_variant("shrink", bokeh="true-masks", coarse=first_pass, shrink=True)),
        "trained on predicted masks": Variant(train_variant("predicted", bokeh="predicted-masks", coarse=first_pass)),
        ORACLE: Variant(bokeh, oracle=True),
    }
    return Comparison(variants, validation)
