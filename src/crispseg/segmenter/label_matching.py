"""Matching a segmentation model's classes to those of a data set."""

import re

import numpy as np
from numpy.typing import NDArray

from crispseg.core.class_matching import format_class_names, match_class_names, normalize_class_name
from crispseg.core.labels import LabelSet
from crispseg.utils.errors import InputError


def match_model_labels(model_labels: LabelSet, labels: LabelSet) -> NDArray[np.integer]:
    """Return the id in `labels` of each class of `model_labels`, or `labels.ignore` where there is no match."""
    matches = match_class_names(model_labels.names, labels.names)
    has_shared_object = any(
        index is not None and normalize_class_name(name) != "background"
        for name, index in zip(model_labels.names, matches, strict=True)
    )
    if has_shared_object:
        return np.array([labels.ignore if index is None else index for index in matches], labels.dtype)
    if len(model_labels) == len(labels) and (_is_numbered(model_labels) or _is_numbered(labels)):
        return np.arange(len(labels), dtype=labels.dtype)
    raise InputError(
        f"The model's classes ({format_class_names(model_labels.names)}) share no name with the data's "
        f"({format_class_names(labels.names)}). Open the data with the options that the model was trained with."
    )


def _is_numbered(labels: LabelSet) -> bool:
    return all(re.fullmatch(r"background|(class|label)?\d+", normalize_class_name(name)) for name in labels.names)
