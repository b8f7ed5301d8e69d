"""The source of each image's prediction: a directory, arrays in memory, a function or a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from crispseg.core.detections import Detections
from crispseg.core.labels import LabelSet
from crispseg.core.scores import ScoreKind
from crispseg.crf.model import CRF
from crispseg.crf.parsing import NO_CRF, parse_crf
from crispseg.data import Dataset, Sample
from crispseg.evaluation.class_mapping import map_model_classes, map_score_channels
from crispseg.evaluation.predicted_sample import PredictedSample
from crispseg.evaluation.readers import Predictions, create_prediction_reader
from crispseg.evaluation.scoring import name_sample_in_errors
from crispseg.utils.errors import InputError

Detector = Callable[[Path, tuple[int, ...]], Detections | None]
"""Takes an image's path and spatial shape, and returns its detections, as `CocoDetections.for_image` does."""


class Model(Protocol):
    """The members of `Segmenter` that an evaluation uses."""

    labels: LabelSet
    crf: CRF | str | None

    def refine_arguments(self, image: np.ndarray) -> dict[str, Any]: ...

    def match_labels(self, labels: LabelSet) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class PredictionSource:
    """The samples that have predictions."""

    dataset: Dataset
    load_sample: Callable[[int], PredictedSample]
    notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[PredictedSample]:
        return map(self.load_sample, range(len(self.dataset)))

    def select_samples(self, indices: Sequence[int]) -> "PredictionSource":
        return PredictionSource(
            self.dataset.subset(indices), lambda index: self.load_sample(indices[index]), self.notes
        )


def get_model_crf(model: Model | None) -> CRF | None:
    """Return the model's own settings, if it has any."""
    settings = None if model is None else parse_crf(model.crf)
    return None if settings is NO_CRF else settings


def open_source(
    dataset: Dataset,
    *,
    logits: Predictions | None,
    probs: Predictions | None,
    labels: Predictions | None,
    model: Model | None,
    detections: Detector | None,
    options: Mapping[str, Any],
) -> PredictionSource:
    """Open the one of `logits`, `probs`, `labels` and `model` that is given. `options` are passed to `refine`."""
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"dataset must be a Dataset, but is a {type(dataset).__name__}. "
            "Create one with crispseg.data.open_dataset(directory) or Dataset.from_samples(...)."
        )
    candidates: dict[str, Any] = {"logits": logits, "probs": probs, "labels": labels, "model": model}
    kind = select_prediction_kind(candidates)
    read_arguments: Callable[[int, Sample], dict[str, Any]]
    map_class_ids: Callable[[int], np.ndarray]
    if model is not None:
        dataset, class_ids, notes = map_model_classes(dataset, model.labels, model.match_labels(dataset.labels))

        def run_model(index: int, sample: Sample) -> dict[str, Any]:
            nodata = {} if sample.nodata_mask is None else {"nodata": sample.nodata_mask}
            return model.refine_arguments(sample.image) | nodata

        read_arguments, map_class_ids = run_model, lambda _: class_ids
    else:
        reader = create_prediction_reader(dataset, cast(ScoreKind, kind), candidates[kind], options)
        dataset, read_arguments, notes, applied_options = reader
        options = {name: value for name, value in options.items() if name not in applied_options}
        map_class_ids = partial(map_score_channels, dataset)

    if options.get("score_orientation", "auto") != "auto":
        raise InputError(
            "score_orientation= applies only to a directory of predictions.", parameter="score_orientation"
        )
    options = {name: value for name, value in options.items() if name != "score_orientation"}

    def load_sample(index: int) -> PredictedSample:
        sample = dataset[index]
        with name_sample_in_errors(sample.name):
            arguments = read_arguments(index, sample)
        if detections is not None:
            arguments["detections"] = detections(dataset.entries[index].image_path, sample.mask.shape)
        return PredictedSample(sample, arguments, options, map_class_ids, dataset.labels.ignore)

    return PredictionSource(dataset, load_sample, notes)


def select_prediction_kind(candidates: Mapping[str, object]) -> str:
    """Return the one key of `candidates` whose value is not None."""
    kinds = [kind for kind, value in candidates.items() if value is not None]
    if len(kinds) != 1:
        raise InputError(
            f"Give exactly one of {', '.join(f'{kind}=' for kind in candidates)}, but got "
            f"{' and '.join(f'{kind}=' for kind in kinds) or 'none of them'}.",
            parameter=tuple(candidates),
        )
    return kinds[0]
