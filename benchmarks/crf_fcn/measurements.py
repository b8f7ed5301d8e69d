"""The page's measurements. Each function returns plain data for the results file."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.crf_fcn.inputs import Split, load_detector
from benchmarks.crf_fcn.plan import DETECTED, LABEL_COUNT
from benchmarks.scoring import compute_mean_iou_interval, evaluate_methods
from crispseg import CRF, Segmenter, refine, train
from crispseg.crf.auxiliary_inputs import filter_model_arguments
from crispseg.data.boxes import read_ground_truth_boxes
from crispseg.evaluation.intervals import compute_differences
from crispseg.metrics import functional
from crispseg.metrics.average_precision import compute_average_precision
from crispseg.nn import create_network
from crispseg.training import TrainConfig

_TIMED_IMAGE_COUNT = 7


class Method(NamedTuple):
    model: Path
    crf: CRF | None = CRF(())
    """None selects the automatic settings."""
    detector: str | None = None


def score_methods(split: Split, methods: Mapping[str, Method]) -> dict[str, Any]:
    """The first method is the one that the others are compared with."""
    names = split.dataset.names
    masks = {name: dict(zip(names, split.predict_masks(*method), strict=True)) for name, method in methods.items()}
    evaluation = evaluate_methods(split.dataset, lambda sample: {name: masks[name][sample.name] for name in masks})
    baseline, detected = evaluation.before.statistics["all"], list(DETECTED.values())

    def compute_detected_iou(class_counts: np.ndarray) -> np.ndarray:
        return np.nanmean(functional.compute_iou(class_counts)[..., detected], axis=-1)

    rows = {
        name: {
            **{metric: row.figures[metric] for metric in ("mean_iou", "pixel_accuracy", "trimap_iou")},
            "iou": dict(zip(evaluation.labels.names, row.iou.tolist(), strict=True)),
            "interval": compute_mean_iou_interval(row.statistics["all"]),
            "detected": float(row.iou[detected].mean()),
            "change": asdict(evaluation.difference(name)),
            "detected_change": asdict(compute_differences(baseline, row.statistics["all"], compute_detected_iou)[0]),
        }
        for name, row in evaluation.rows.items()
    }
    if {"decoder", "mix"} <= rows.keys():
        rows["mix"]["decoder_change"] = asdict(evaluation.difference("mix", to="decoder"))
    if {"mix-no-crf", "mix-fallback"} <= rows.keys():
        rows["mix-fallback"]["network_change"] = asdict(evaluation.difference("mix-fallback", to="mix-no-crf"))
    return {"images": len(names), "rows": rows}


def score_detector(split: Split, name: str) -> dict[str, float]:
    pairs = [
        (read_ground_truth_boxes(split.dataset, index), detections)
        for index, detections in enumerate(split.load_boxes(name))
    ]
    precision = compute_average_precision(pairs, LABEL_COUNT)
    return {title: float(precision[label]) for title, label in DETECTED.items()}


def time_stages(split: Split, methods: Mapping[str, Method]) -> dict[str, Any]:
    """Median seconds for one image on one thread. A CRF's include its superpixels and box foregrounds."""
    torch.set_num_threads(1)
    indices = np.linspace(0, len(split.dataset) - 1, _TIMED_IMAGE_COUNT).astype(int).tolist()
    images = {index: split.dataset.read_image(index) for index in indices}

    def measure_median_time(job: Callable[[int], Any]) -> float:
        job(indices[0])
        times = []
        for index in indices:
            start_time = time.perf_counter()
            job(index)
            times.append(time.perf_counter() - start_time)
        return statistics.median(times)

    outputs: dict[tuple[Path, int], dict[str, Any]] = {}

    def run_network(model: Path, segmenter: Segmenter, index: int) -> None:
        outputs[model, index] = segmenter.refine_arguments(images[index])

    networks = {
        model: measure_median_time(partial(run_network, model, Segmenter.load(model).replace(detector=None)))
        for model in {method.model for method in methods.values()}
    }
    boxes = {name: split.load_boxes(name) for name in {method.detector for method in methods.values()} if name}

    def run_crf(method: Method, index: int) -> None:
        detections = boxes[method.detector][index] if method.detector else None
        refine(
            **filter_model_arguments(method.crf, outputs[method.model, index]),
            crf=method.crf,
            detections=detections,
            threads=1,
        )

    def run_detector(name: str, index: int) -> None:
        load_detector(name, split.out).detect(images[index], split.dataset.labels)

    detectors = {name: measure_median_time(partial(run_detector, name)) for name in boxes}
    rows = {
        name: {
            "network": networks[method.model],
            "detector": detectors.get(method.detector, 0),
            "crf": measure_median_time(partial(run_crf, method)) if method.crf != CRF(()) else 0,
        }
        for name, method in methods.items()
    }
    return {"networks": f"in float32 on the {'GPU' if torch.cuda.is_available() else 'same thread'}", "rows": rows}


def run_on_voc(data: Path, out: Path) -> dict[str, Any]:
    """The recipe at the paper's size, from an untrained VGG16 FCN-8s. It shows that it runs, no more."""
    from crispseg.data.formats.voc import LABELS as VOC

    if not (out / "voc-start").exists():
        torch.manual_seed(0)
        Segmenter(create_network("fcn8s", len(VOC), backbone="vgg16_bn"), VOC).save(out / "voc-start")
    budget = {"steps": 2, "detector_steps": 2, "batch_size": 2, "crop": 256, "max_side": 256}
    model = train(
        TrainConfig(data=data / "VOC2012", out=out / "voc", recipe="crf-fcn", init=out / "voc-start", **budget)
    )
    return {"validation": model.info["validation"], "steps": model.info["steps"]}
