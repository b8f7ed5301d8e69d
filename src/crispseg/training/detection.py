"""Training of the FPN detector on PASCAL VOC boxes, or on the bounding boxes of mask regions."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import override

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from crispseg.core.detections import Detections
from crispseg.data import Dataset
from crispseg.data.boxes import open_box_dataset, read_ground_truth_boxes
from crispseg.metrics.average_precision import compute_average_precision
from crispseg.nn.devices import create_autocast, resolve_training_dtype
from crispseg.segmenter import Detector
from crispseg.training.config import DETECTOR, TrainConfig
from crispseg.training.detection_crops import DetectionBatch, DetectionLoader
from crispseg.training.job import TrainingJob
from crispseg.training.listener import Listener
from crispseg.training.loop import start_or_resume_run
from crispseg.training.preparation import TrainingData, open_training_dataset
from crispseg.training.session import ConfigSource, TrainingSession, load_config, open_session
from crispseg.utils.errors import InputError

_MIN_VISIBLE_FRACTION = 0.2
"""An object is a target in a crop that contains at least this fraction of its box."""


def train_detector(
    config: ConfigSource,
    *,
    dataset: Dataset | None = None,
    validation: Dataset | None = None,
    restart: bool = False,
    listener: Listener | None = None,
) -> Detector:
    """Train a detector with the recipe "fpn", or resume the run in `config.out`. See `train` for the parameters."""
    config = load_config(config)
    if config.network != DETECTOR:
        raise InputError(f"train_detector needs the recipe {DETECTOR!r}, but the network is {config.network!r}.")
    session = open_session(
        config, dataset=dataset, validation=validation, restart=restart, listener=listener, open_dataset=_open_dataset
    )
    return run_detector_training(session)


def _open_dataset(config: TrainConfig, listener: Listener) -> Dataset:
    """Open the masks of `config.data` or, if it has none, its PASCAL VOC boxes."""
    try:
        return open_training_dataset(config, listener)
    except InputError as error:
        if config.data is None or config.data_options or not any(config.data.rglob("*.[xX][mM][lL]")):
            raise
        if (dataset := open_box_dataset(config.data)) is None:
            raise
        listener.note(f"Training on the boxes alone, since no masks could be read: {error}")
        return dataset


@torch.random.fork_rng(devices=[])
def run_detector_training(session: TrainingSession) -> Detector:
    channels, preprocessing = session.infer_preprocessing()
    session = session.replace(data=_ignore_undetected_classes(session.data, session.config))
    classes = session.data.training.labels.names
    session.listener.note(f"Training a detector for: {', '.join(classes)}.")
    detector = Detector(
        session.create_network(channels), classes, preprocessing=preprocessing, **session.get_model_options()
    )
    boxes = _read_training_boxes(session)
    loader = DetectionLoader(session.create_crop_loader(detector), boxes.__getitem__, _MIN_VISIBLE_FRACTION)
    create_job = partial(
        _DetectorJob, session, detector, _DetectorObjective(detector), loader.load_batch, validation_count=5
    )
    resume_signature = session.create_resume_signature(detector) | {"boxes_digest": _compute_box_digest(boxes)}
    with session.lock_directory():
        start_or_resume_run(session, create_job, resume_signature)
    return Detector.load(session.config.out, device=session.accelerator.device)


def _ignore_undetected_classes(data: TrainingData, config: TrainConfig) -> TrainingData:
    """Mark the other classes as unlabeled, so that class-balanced crops contain an object."""
    labels = data.training.labels
    detected_ids = set(map(labels.id_of, config.detect)) or set(range(len(labels))) - set(labels.background)
    ignored_names = [name for label, name in enumerate(labels.names) if label not in detected_ids]
    validation = None if data.validation is None else data.validation.regroup(ignore=ignored_names)
    return replace(data, training=data.training.regroup(ignore=ignored_names), validation=validation)


def _read_training_boxes(session: TrainingSession) -> list[Detections]:
    """Read the boxes of every training image, so that an invalid annotation file fails before training starts."""
    dataset, boxes = session.data.training, []
    for index in range(len(dataset)):
        boxes.append(read_ground_truth_boxes(dataset, index))
        session.listener.advance("Reading the boxes", index + 1, len(dataset))
    if not (box_count := sum(map(len, boxes))):
        raise InputError(
            f"The training images contain no {' or '.join(dataset.labels.names)}. Choose other classes with detect=.",
            parameter="detect",
        )
    session.listener.note(f"The training images contain {box_count:,} boxes.")
    return boxes


def _compute_box_digest(boxes: list[Detections]) -> str:
    contents = [(image_boxes.boxes.tolist(), image_boxes.class_ids.tolist()) for image_boxes in boxes]
    return hashlib.sha256(repr(contents).encode()).hexdigest()


class _DetectorObjective(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.network, self.device = detector.network, detector.device
        self.dtype = resolve_training_dtype(detector.precision, detector.device)

    @override
    def forward(self, batch: DetectionBatch) -> Tensor:
        targets = [
            {
                "boxes": torch.tensor(detections.boxes, dtype=torch.float32, device=self.device),
                "labels": torch.tensor(detections.class_ids, device=self.device),
            }
            for detections in batch.detections
        ]
        with create_autocast(self.device, self.dtype):
            losses = self.network.compute_losses(batch.crops.images, targets)  # type: ignore[operator]
        return torch.stack(list(losses.values())).sum()


class _DetectorJob(TrainingJob[Detector]):
    metric, metric_title = "average_precision", "AP50"

    @override
    def validate(self, dataset: Dataset) -> dict[str, float]:
        def detect_sample(index: int) -> tuple[Detections, Detections]:
            return read_ground_truth_boxes(dataset, index), self.model.detect(dataset.read_image(index), dataset.labels)

        pairs = gather_object(self.map_samples(detect_sample, dataset))
        precision = compute_average_precision(pairs, len(dataset.labels))
        scalars = {
            f"val_ap/{dataset.labels.names[label]}": float(precision[label]) for label in np.flatnonzero(precision >= 0)
        }
        return scalars | {f"val/{self.metric}": sum(scalars.values()) / max(1, len(scalars))}
