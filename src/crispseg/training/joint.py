"""CRF-FCN: joint training of a network and its CRF."""

from functools import partial
from typing import override

from torch import Tensor

from crispseg.core.detections import Detections
from crispseg.crf.model import CRF
from crispseg.crf.terms import ObjectCues
from crispseg.data import Dataset
from crispseg.nn import CRFLayer
from crispseg.refinement import box_foregrounds
from crispseg.segmenter import Detector, Segmenter
from crispseg.segmenter.inputs import create_guide_range
from crispseg.training.config import DETECTOR, TrainConfig
from crispseg.training.crops import PADDING, CropBatch
from crispseg.training.detection import run_detector_training
from crispseg.training.detection_crops import DetectionBatch, DetectionLoader
from crispseg.training.job import SegmenterJob
from crispseg.training.objectives import CropObjective
from crispseg.training.run_directory import DETECTOR_DIRECTORY, check_source_models
from crispseg.training.session import TrainingSession
from crispseg.utils.errors import InputError

_INHERITED_DETECTOR_SETTINGS = {"detect", "pretrained", "max_side", "flip", "seed", "precision", "device", "workers"}
_UNARY_LOSS_STRIDE = 3


def attach_detector(session: TrainingSession, segmenter: Segmenter, init: Segmenter | None) -> Segmenter:
    """Return `segmenter` with the detector that its CRF needs: `config.detector`, that of `init`, or a new one."""
    config, crf = session.config, segmenter.crf
    is_requested = config.detector not in (None, "none")
    segmenter = segmenter.replace(crf="auto" if crf is None and is_requested else crf)
    if isinstance(crf, CRF) and (has_cues := bool(_get_object_cues(crf))) != is_requested:
        if config.detector is not None:
            raise InputError(
                f"The CRF has {'an' if has_cues else 'no'} ObjectCues term, but detector={config.detector!r}. "
                "Use both or neither.",
                parameter="detector",
            )
        if init is not None and init.detector is not None:
            return segmenter.replace(detector=init.detector.replace(aliases=init.detector.aliases | config.aliases))
        return segmenter.replace(detector=_train_nested_detector(session))
    if not is_requested:
        return segmenter
    with session.accelerator.local_main_process_first():
        return segmenter.replace(detector=Detector.load(str(config.detector), aliases=config.aliases, device="cpu"))


def _train_nested_detector(session: TrainingSession) -> Detector:
    config = session.config
    directory = config.out / DETECTOR_DIRECTORY
    check_source_models(directory, config.init, config.coarse)
    session.listener.note(f"Training a detector for ObjectCues in {directory}.")
    inherited = config.model_dump(include=_INHERITED_DETECTOR_SETTINGS)
    detector_config = TrainConfig(**inherited, recipe=DETECTOR, out=directory, steps=config.detector_steps)
    return run_detector_training(session.replace(config=detector_config))


def _get_object_cues(crf: CRF) -> list[ObjectCues]:
    return [term for term in crf.terms if isinstance(term, ObjectCues)]


class JointObjective(CropObjective):
    """The loss of the CRF's output, plus the loss of the network's logits (the unary).

    A detector is rarely wrong on its training images. Without the unary loss, the network relies on the detector for
    the detected classes, and fails on every object that the detector misses.
    """

    def __init__(self, segmenter: Segmenter, config: TrainConfig) -> None:
        super().__init__(segmenter, config.replace(loss_stride=1))
        assert segmenter.crf is not None
        self.crf = CRFLayer(segmenter.crf, len(segmenter.labels), value_range=create_guide_range(0, 1))

    @override
    def forward(self, batch: CropBatch | DetectionBatch) -> Tensor:
        crops, detections = batch if isinstance(batch, DetectionBatch) else (batch, None)
        self.clamp_validity_weights()
        guide, auxiliary = None, list[tuple[Tensor, int]]()
        if self.network.has_guide:
            logits, guide = self.run_network(self.network.guided, crops)
        else:
            (logits, _), *auxiliary = self.compute_score_maps(crops)
        refined = self.crf(crops.images, logits, detections, nodata=crops.labels == PADDING, guide=guide)
        centers = slice(_UNARY_LOSS_STRIDE // 2, None, _UNARY_LOSS_STRIDE)
        unary_logits = logits[..., centers, centers].contiguous()
        unary_loss = self.compute_total_loss([(unary_logits, _UNARY_LOSS_STRIDE)], crops.labels)
        return self.compute_total_loss([(refined, 1), *auxiliary], crops.labels) + unary_loss

    def clamp_validity_weights(self) -> None:
        """Keep `validity_weight` non-negative: below 0, disagreeing pixels would raise a detection's validity."""
        for name, parameter in self.crf.named_parameters():
            if name.endswith("validity_weight"):
                parameter.data.clamp_(min=0)


class _JointJob(SegmenterJob):
    objective: JointObjective

    @override
    def update_model(self) -> None:
        self.objective.clamp_validity_weights()
        self.model.crf = self.objective.crf.to_crf()

    @override
    def get_validation_model(self) -> Segmenter:
        return self.model


def create_joint_job(session: TrainingSession, segmenter: Segmenter) -> SegmenterJob:
    objective, crop_loader = JointObjective(segmenter, session.config), session.create_crop_loader(segmenter)
    if segmenter.detector is None:
        return _JointJob(session, segmenter, objective, crop_loader.load_batch)
    # The detector runs once on each full image while batches load, so loading stays on the main thread.
    loader = DetectionLoader(crop_loader, partial(_detect_objects, session.data.training, segmenter))
    return _JointJob(session, segmenter, objective, loader.load_batch, uses_workers=False)


def _detect_objects(dataset: Dataset, segmenter: Segmenter, index: int) -> Detections:
    assert segmenter.detector is not None
    assert isinstance(segmenter.crf, CRF)
    arguments = segmenter.image_arguments(dataset.read_image(index))
    image = arguments["image"]
    detections = segmenter.detector.detect(image, segmenter.labels)
    detections = detections[detections.scores >= min(term.min_score for term in _get_object_cues(segmenter.crf))]
    detections = box_foregrounds(
        image, detections, value_range=arguments.get("value_range"), nodata=arguments.get("nodata")
    )
    return detections.with_regions(detections.regions, image.shape[:2])
