"""A split's images with their scores and detections, each computed once."""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.crf_fcn.plan import DETR, DETR_ALIASES, LABEL_COUNT, VALIDATION_STRIDE
from crispseg import CRF, Detections, Detector, Segmenter, box_foregrounds, refine
from crispseg.crf.auxiliary_inputs import filter_model_arguments
from crispseg.data import Sample, open_dataset
from crispseg.utils.atomic_write import write_atomically

_MIN_SCORE = 0.1


@cache
def load_detector(name: str, out: Path) -> Detector:
    return Detector.load(DETR, aliases=DETR_ALIASES) if name == "detr" else Detector.load(out / name / "last")


class Split:
    def __init__(self, data: Path, out: Path, name: str) -> None:
        dataset = open_dataset(data / "CamVid", name)
        self.dataset = dataset.subset(range(0, len(dataset), VALIDATION_STRIDE)) if name == "val" else dataset
        self.name, self.out = name, out
        self._outputs: dict[Path, list[dict[str, Any]]] = {}
        self._masked: dict[str, list[Detections]] = {}

    @cached_property
    def samples(self) -> list[Sample]:
        return list(self.dataset)

    def compute_outputs(self, model: Path) -> list[dict[str, Any]]:
        """The network's arguments for `refine`, less the plane for Unlabelled that a model of 12 classes has."""
        if model not in self._outputs:
            segmenter = Segmenter.load(model).replace(detector=None)
            arguments = (segmenter.refine_arguments(sample.image) for sample in self.samples)
            self._outputs = {model: [item | {"logits": item["logits"][:LABEL_COUNT]} for item in arguments]}
        return self._outputs[model]

    def load_boxes(self, detector: str) -> list[Detections]:
        path = self.out / "detections" / f"{detector}-{self.name}.json"
        if not path.exists():
            detections = (load_detector(detector, self.out).detect(s.image, self.dataset.labels) for s in self.samples)
            rows = [[part.tolist() for part in (item.boxes, item.class_ids, item.scores)] for item in detections]
            with write_atomically(path) as partial:
                partial.write_text(json.dumps(rows), encoding="utf-8")
        return [Detections(*row) for row in json.loads(path.read_bytes())]

    def compute_foregrounds(self, detector: str) -> list[Detections]:
        if detector not in self._masked:
            pairs = zip(self.samples, self.load_boxes(detector), strict=True)
            self._masked[detector] = [box_foregrounds(s.image, item[item.scores >= _MIN_SCORE]) for s, item in pairs]
        return self._masked[detector]

    def predict_masks(self, model: Path, crf: CRF | None, detector: str | None = None) -> list[np.ndarray]:
        objects = self.compute_foregrounds(detector) if detector else [None] * len(self.samples)
        return [
            refine(**filter_model_arguments(crf, arguments), crf=crf, detections=detections, threads=1).labels
            for arguments, detections in zip(self.compute_outputs(model), objects, strict=True)
        ]
