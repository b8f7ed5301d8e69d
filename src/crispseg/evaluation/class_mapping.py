"""Mapping predicted labels to the classes of a data set."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from crispseg.core.class_matching import format_class_names
from crispseg.core.labels import LabelSet
from crispseg.data import Dataset
from crispseg.metrics import ConfusionMatrix
from crispseg.utils.errors import InputError

_MAX_DIAGONAL_FRACTION = 0.1
_MIN_SHIFTED_FRACTION = 0.5


class ClassMapping(NamedTuple):
    dataset: Dataset
    """The data set, in which the classes that the model cannot predict are unlabeled."""
    class_ids: np.ndarray
    """The data set's id for each of the model's classes."""
    notes: tuple[str, ...]


def map_model_classes(dataset: Dataset, model_labels: LabelSet, matched_ids: np.ndarray) -> ClassMapping:
    """Handle the classes that `Segmenter.match_labels` left without a partner, so that none counts as an error."""
    labels, class_ids, notes = dataset.labels, matched_ids.copy(), []
    is_unmatched = matched_ids == labels.ignore
    if is_unmatched.any():
        background = [label for label, name in enumerate(labels.names) if name.casefold() == "background"]
        class_ids[is_unmatched] = background[0] if background else labels.ignore
        names = format_class_names([model_labels.names[label] for label in np.flatnonzero(is_unmatched)])
        notes.append(
            f"The model's classes that the data set lacks count as {'background' if background else 'no prediction'}: "
            f"{names}."
        )
    if unscored_labels := sorted(set(range(len(labels))) - set(class_ids.tolist())):
        lookup = np.full(labels.ignore + 1, labels.ignore, labels.dtype)
        lookup[class_ids] = class_ids
        dataset = replace(
            dataset, label_lookup=lookup if dataset.label_lookup is None else lookup[dataset.label_lookup]
        )
        notes.append(
            "Not scored, because the model has no class of that name: "
            f"{', '.join(labels.names[label] for label in unscored_labels)}. "
            "To score a class that the model names differently, give it the model's name."
        )
    return ClassMapping(dataset, class_ids, tuple(notes))


def map_score_channels(dataset: Dataset, channel_count: int) -> np.ndarray:
    """Return the data set's id for each of `channel_count` unnamed labels."""
    labels, lookup = dataset.labels, dataset.label_lookup
    if channel_count == len(labels):
        return np.arange(channel_count, dtype=labels.dtype)
    if (
        lookup is not None
        and len(labels) < channel_count < len(lookup)
        and (lookup[channel_count:] == labels.ignore).all()
    ):
        return lookup[:channel_count]
    if dataset.format == "CamVid" and (channel_count, len(labels)) == (12, 11):
        return np.array([*range(11), labels.ignore], labels.dtype)
    advice = "List all of the model's classes, in its order, in classes=."
    if channel_count == len(labels) - 1:
        advice = (
            "If 0 marks unlabeled pixels in the true masks, as in ADE20K, pass mask_values=one-based. If the model "
            "does not predict one of the classes, name it in ignore=."
        )
    raise InputError(
        f"The scores have {channel_count} classes, but the data has {len(labels)} ({dataset.description}). {advice}",
        parameter=("classes", "mask_values", "ignore"),
    )


def check_label_offset(confusion: ConfusionMatrix) -> None:
    """Raise if the pixels of two or more classes lie on a diagonal next to the main one, and few on the main one."""
    counts, class_sizes = confusion.counts, confusion.tally[1]
    if np.trace(counts) >= _MAX_DIAGONAL_FRACTION * class_sizes.sum():
        return
    for offset, row_sizes in ((-1, class_sizes[1:]), (1, class_sizes[:-1])):
        shifted_counts = np.diagonal(counts, offset)
        shifted_class_count = np.count_nonzero(shifted_counts > _MIN_SHIFTED_FRACTION * row_sizes)
        if shifted_class_count >= 2 and shifted_counts.sum() > _MIN_SHIFTED_FRACTION * row_sizes.sum():
            advice = (
                "If 0 marks unlabeled pixels in the true masks, as in ADE20K, open them with mask_values=one-based."
                if offset < 0
                else "If the model has a class 0 that the true masks lack, remove it from the predictions."
            )
            raise InputError(
                f"The predicted class ids are {'lower' if offset < 0 else 'higher'} by 1 than the true ones: "
                f"{np.trace(counts) / class_sizes.sum():.0%} of the pixels agree, and "
                f"{shifted_counts.sum() / class_sizes.sum():.0%} agree after a shift. {advice} Otherwise, list the "
                "classes in the model's order in classes=.",
                parameter=("mask_values", "classes"),
            )
