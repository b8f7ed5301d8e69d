"""Reading each image's scores or predicted mask from a directory, from memory or from a function."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crispseg.core.arrays import is_tensor
from crispseg.core.scores import ScoreKind
from crispseg.data import Dataset, Sample
from crispseg.data.predicted_masks import create_mask_reader
from crispseg.io.inputs import read_refine_arguments
from crispseg.io.lazy_array import LazyArray
from crispseg.metrics.counting import convert_to_ids
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, FilePath

Predictions = (
    FilePath | Sequence[ArrayInput] | Mapping[str, ArrayInput] | np.ndarray | Callable[[np.ndarray], ArrayInput]
)
"""A directory of files named like the images, arrays in the data set's order or by name, or a function of the image."""

_FILE_OPTION_NAMES = ("label_axis", "letterbox", "check_alignment", "score_orientation")
"""The options that apply while a score file is read, and whose values the reader may convert."""


class PredictionReader(NamedTuple):
    dataset: Dataset
    """The samples that have a prediction."""
    read_arguments: Callable[[int, Sample], dict[str, Any]]
    """Takes an index into `dataset` and its sample, and returns the arguments for `refine`."""
    notes: tuple[str, ...] = ()
    applied_options: tuple[str, ...] = ()
    """The names of the caller's options that `read_arguments` has taken into account."""


def create_prediction_reader(
    dataset: Dataset, kind: ScoreKind, predictions: Predictions, options: Mapping[str, Any]
) -> PredictionReader:
    """Return the reader of `predictions`, which are logits, probs or labels, as `kind` says."""
    if isinstance(predictions, str | os.PathLike):
        directory = Path(predictions).expanduser()
        match = dataset.match_files(directory, kind)
        skipped_notes = _describe_skipped(match.missing, f"no file in {directory.resolve().name}")
        if kind == "labels":
            return _create_mask_file_reader(match.dataset, match.files, options, skipped_notes)
        return _create_score_file_reader(match.dataset, kind, match.files, options, skipped_notes)
    notes: tuple[str, ...] = ()
    if isinstance(predictions, Mapping):
        indices = [index for index, name in enumerate(dataset.names) if name in predictions]
        if not indices:
            raise InputError(f"No key of {kind}= is an image name, such as {dataset.names[:3]}.", parameter=kind)
        notes = _describe_skipped([name for name in dataset.names if name not in predictions], f"no entry in {kind}")
        dataset = dataset.subset(indices)
    elif not callable(predictions) and len(predictions) != len(dataset):
        raise InputError(
            f"{kind}= has {len(predictions)} entries for {len(dataset)} images. Give one for each.", parameter=kind
        )

    def read_arguments(index: int, sample: Sample) -> dict[str, Any]:
        values: Any
        if callable(predictions):
            # A function may reuse its output buffer while this image is still being refined.
            values = predictions(sample.image)
            values = values.detach().clone() if is_tensor(values) else np.array(values, subok=True)
        else:
            values = predictions[sample.name] if isinstance(predictions, Mapping) else predictions[index]
        if kind != "labels":
            return _get_image_arguments(sample) | {kind: values}
        ids, label_count = convert_to_ids(values, "The predicted mask"), len(dataset.labels)
        if label_count == 2 and ids.max(initial=0) == 255 and np.isin(ids, (0, 255)).all():
            ids = (ids > 0).astype(np.uint8)  # With two classes, white is the object, as it is in mask files.
        if np.ma.is_masked(values):
            ids = np.where(np.ma.getmaskarray(values), np.array(dataset.labels.ignore), ids)
        return _get_image_arguments(sample) | _get_label_arguments(ids, label_count, dataset)

    return PredictionReader(dataset, read_arguments, notes)


def _create_score_file_reader(
    dataset: Dataset, kind: ScoreKind, files: Sequence[Path], options: Mapping[str, Any], notes: tuple[str, ...]
) -> PredictionReader:
    file_options = {name: options[name] for name in _FILE_OPTION_NAMES if name in options}

    def read_arguments(index: int, sample: Sample) -> dict[str, Any]:
        header = dataset.entries[index].open_image()
        image = replace(header, pixels=LazyArray.from_array(sample.image), channel_axis=_get_channel_axis(sample))
        return read_refine_arguments(image, kind, files[index], **file_options)

    return PredictionReader(dataset, read_arguments, notes, _FILE_OPTION_NAMES)


def _create_mask_file_reader(
    dataset: Dataset, files: Sequence[Path], options: Mapping[str, Any], notes: tuple[str, ...]
) -> PredictionReader:
    read_mask, label_count, encoding_notes = create_mask_reader(
        dataset, files, options.get("score_orientation", "auto")
    )

    def read_arguments(index: int, sample: Sample) -> dict[str, Any]:
        return _get_image_arguments(sample) | _get_label_arguments(read_mask(index), label_count, dataset)

    return PredictionReader(dataset, read_arguments, notes + encoding_notes, ("score_orientation",))


def _get_channel_axis(sample: Sample) -> int | None:
    return -1 if sample.image.ndim > sample.mask.ndim else None


def _get_image_arguments(sample: Sample) -> dict[str, Any]:
    channel_axis = _get_channel_axis(sample)
    return {
        "image": sample.image,
        "channel_axis": channel_axis,
        "spacing": sample.spacing,
        "nodata": sample.nodata_mask,
    }


def _get_label_arguments(ids: np.ndarray, label_count: int, dataset: Dataset) -> dict[str, Any]:
    ignore = (
        dataset.labels if label_count == len(dataset.labels) else dataset.original_labels or dataset.labels
    ).ignore
    return {"labels": ids, "num_labels": label_count, "unknown": ignore if (ids == ignore).any() else None}


def _describe_skipped(names: Sequence[str], reason: str) -> tuple[str, ...]:
    if not names:
        return ()
    examples = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    return (f"Left out {len(names):,} image{'s' * (len(names) > 1)} with {reason}: {examples}",)
