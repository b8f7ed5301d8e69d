"""Reading each image's predicted instances from a COCO file, another data set or a function."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crispseg.core.class_matching import match_classes
from crispseg.core.detections import Detections
from crispseg.core.labels import LabelSet
from crispseg.core.run_lengths import InstanceMasks
from crispseg.data import CocoDetections, Dataset, open_dataset
from crispseg.data.dataset import Entry
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath

type InstancePredictions = FilePath | CocoDetections | Dataset | Callable[[Path, tuple[int, int]], Detections]


class InstanceSource(NamedTuple):
    read_masks: Callable[[Entry, tuple[int, int]], InstanceMasks]
    """Returns an image's predictions, whose labels are those of the data set before `regroup`."""
    order: list[int]
    """The indices of the images, in the order that breaks ties between equal scores."""
    files: tuple[Path, ...] = ()
    record_count: int | None = None
    """The number of predictions for all images of a COCO file, which may have more than the data set."""


def read_entry_instances(dataset: Dataset, entry: Entry) -> InstanceMasks:
    """Return the annotated objects of `entry`."""
    if entry.read_instances is None:
        raise InputError(
            f"{dataset.description} has class masks, not instances. Mask AP needs COCO, YOLO or labelme annotations. "
            "If the directory has both, select them with format=.",
            parameter="format",
        )
    return entry.read_instances(entry.open_grid or entry.open_image)


def find_coco_index(dataset: Dataset) -> Path | None:
    """Return the COCO file that a list of results for `dataset` refers to, or None for another format."""
    paths = list(dict.fromkeys(entry.mask_path for entry in dataset.entries)) if dataset.format == "COCO" else []
    if len(paths) > 1:
        raise InputError(
            f"The image ids of the predictions may refer to {paths[0]} or to {paths[1]}. Select one with split=, or "
            "pass that file as the data set.",
            parameter="split",
        )
    return paths[0] if paths else None


def open_instance_source(dataset: Dataset, predictions: InstancePredictions) -> InstanceSource:
    """Open `predictions` for the images of `dataset`. See `evaluate_instances`."""
    labels, order = dataset.original_labels or dataset.labels, list(range(len(dataset)))
    if isinstance(predictions, str | os.PathLike):
        path = Path(predictions).expanduser()
        if path.is_dir() or path.suffix.lower() in (".yaml", ".yml"):
            predictions = open_dataset(path)
        else:
            predictions = CocoDetections(path, labels=labels, default_index=lambda: find_coco_index(dataset))
    if isinstance(predictions, CocoDetections):
        read_masks = predictions.read_masks
        # pycocotools visits the images in the order of their ids.
        ids = [predictions.find_image_id(entry.image_path) or "" for entry in dataset.entries]
        order.sort(key=lambda index: (len(ids[index]) * ids[index].isdecimal(), ids[index]))
        return InstanceSource(
            lambda entry, shape: read_masks(entry.image_path, shape),
            order,
            predictions.files,
            predictions.detection_count,
        )
    if isinstance(predictions, Dataset):
        return InstanceSource(_create_dataset_reader(predictions, labels), order, predictions.files)
    if not callable(predictions):
        raise InputError(
            "predictions= must be a COCO JSON file, a CocoDetections, a data set, or a function of an image's path and "
            f"shape, but it is a {type(predictions).__name__}.",
            parameter="predictions",
        )
    detect = predictions
    return InstanceSource(lambda entry, shape: _convert_detections(detect(entry.image_path, shape), shape), order)


def _create_dataset_reader(predicted: Dataset, labels: LabelSet) -> Callable[[Entry, tuple[int, int]], InstanceMasks]:
    entries = {entry.name: entry for entry in predicted.entries}
    matches = match_classes((predicted.original_labels or predicted.labels).names, labels)

    def read_masks(entry: Entry, shape: tuple[int, int]) -> InstanceMasks:
        if entry.name not in entries:
            raise InputError(f"{predicted.description} has no image with this name.")
        masks = read_entry_instances(predicted, entries[entry.name])
        if masks.shape != shape:
            raise InputError(f"The predictions have the shape {masks.shape}, but the ground truth has {shape}.")
        ids = np.array([matches.get(label, -1) for label in masks.labels.tolist()], np.int64)
        is_object = ids >= 0 if masks.is_crowd is None else (ids >= 0) & ~masks.is_crowd
        return replace(masks, labels=ids).select_instances(np.flatnonzero(is_object))

    return read_masks


def _convert_detections(detections: object, shape: tuple[int, int]) -> InstanceMasks:
    if not isinstance(detections, Detections):
        raise InputError(f"The function returned a {type(detections).__name__}. Expected Detections.")
    regions = [region for region in detections.regions if region is not None]
    if len(regions) < len(detections):
        raise InputError(f"Mask AP needs masks, but {len(detections) - len(regions)} detections have only a box.")
    detections.check_image(shape)
    return replace(InstanceMasks.from_regions(shape, regions, detections.class_ids), scores=detections.scores)
