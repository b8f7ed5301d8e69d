"""The model-specific parts of the training loop: objective, batches and validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, override

from accelerate.utils import gather_object
from torch import nn

from crispseg.data import Dataset
from crispseg.metrics import ConfusionMatrix
from crispseg.segmenter import Detector, Segmenter
from crispseg.training.preparation import read_sample
from crispseg.training.session import TrainingSession

_MIN_VALIDATION_INTERVAL = 100


@dataclass
class TrainingJob[Model: Segmenter | Detector]:
    session: TrainingSession
    model: Model
    """The model that is validated and saved. It shares its modules with `objective`."""
    objective: nn.Module
    load_batch: Callable[[int], object]
    """Maps a step to this process's part of its batch."""
    validation_count: int = 10
    """The default number of validations in a run."""
    uses_workers: bool = True

    metric: ClassVar[str]
    """The metric that selects the best model. `validate` returns it under the key val/METRIC."""
    metric_title: ClassVar[str]

    @property
    def validation_interval(self) -> int:
        default = max(_MIN_VALIDATION_INTERVAL, math.ceil(self.session.step_count / self.validation_count))
        return self.session.config.validate_every or default

    def update_model(self) -> None:
        """Copy the trained parameters that `model` does not share with `objective`."""

    def validate(self, dataset: Dataset) -> dict[str, float]:
        """Score the model on `dataset`, and return the scalars to log."""
        raise NotImplementedError

    def map_samples[Result](self, function: Callable[[int], Result], dataset: Dataset) -> list[Result]:
        """Apply `function` to this process's subset of the sample indices, and report progress."""
        accelerator, results = self.session.accelerator, []
        indices = range(accelerator.process_index, len(dataset), accelerator.num_processes)
        for index in indices:
            results.append(function(index))
            self.session.listener.advance("Validating", len(results), len(indices))
        return results


class SegmenterJob(TrainingJob[Segmenter]):
    metric, metric_title = "mean_iou", "mean IoU"

    def get_validation_model(self) -> Segmenter:
        return self.model.replace(crf=None)

    @override
    def validate(self, dataset: Dataset) -> dict[str, float]:
        segmenter = self.get_validation_model()
        local_matrix = ConfusionMatrix(len(dataset.labels), dataset.labels.ignore)

        def score_sample(index: int) -> None:
            sample = read_sample(dataset, index)
            local_matrix.update(sample.mask, segmenter.predict(sample.image))

        self.map_samples(score_sample, dataset)
        matrix = reduce(ConfusionMatrix.merge, gather_object([local_matrix]))
        scalars = {"val/mean_iou": matrix.mean_iou, "val/pixel_accuracy": matrix.pixel_accuracy}
        ious = zip(dataset.labels.names, matrix.iou, strict=True)
        return scalars | {f"val_iou/{name}": float(iou) for name, iou in ious if not math.isnan(iou)}
