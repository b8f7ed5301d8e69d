"""The page's measurements. Each function returns plain data for the results file."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.networks.plan import PAPER_TASK
from benchmarks.networks.training import get_budget
from benchmarks.scoring import score_rows
from crispseg.data import Dataset, open_dataset
from crispseg.segmenter import Segmenter
from crispseg.training import TrainConfig, train
from crispseg.utils.parallel import get_default_thread_count


def _score_segmenter(segmenter: Segmenter, dataset: Dataset) -> dict[str, Any]:
    row = score_rows(dataset, {"network": lambda sample: segmenter.predict(sample.image)})["network"]
    return {key: row[key] for key in ("figures", "interval", "iou")}


def score_network(config: TrainConfig) -> dict[str, Any]:
    segmenter, camvid = Segmenter.load(config.out / "last"), open_dataset(config.data, **PAPER_TASK)
    val, test = (_score_segmenter(segmenter, camvid.split(name)) for name in ("val", "test"))
    return val | {
        "backbone": segmenter.network.spec.backbone,
        "parameters": sum(parameter.numel() for parameter in segmenter.network.parameters()),
        "budget": get_budget(config),
        "cpu_seconds": segmenter.info["cpu_seconds"] if segmenter.device.type == "cpu" else None,
        "test": {"images": len(camvid.split("test")), "mean_iou": test["figures"]["mean_iou"]},
    }


def time_network(config: TrainConfig) -> dict[str, float]:
    """Median seconds from a decoded image to its mask, on one thread."""
    torch.set_num_threads(1)
    val, segmenter = open_dataset(config.data, "val", **PAPER_TASK), Segmenter.load(config.out / "last", device="cpu")
    images, medians = [val.read_image(index) for index in range(11)], {}
    for precision in ("bf16", "fp32"):
        model, times = segmenter.replace(precision=precision), []
        for image in images:
            start_time = time.perf_counter()
            model.predict(image)
            times.append(time.perf_counter() - start_time)
        medians[precision] = statistics.median(times[1:])
    return medians


def _time_command(*arguments: object) -> float:
    """Seconds that a whole `crispseg` process takes, on every core."""
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "crispseg", *map(str, arguments)], check=True, env=environment)
    return time.perf_counter() - start_time


def measure_quick_start(data: Path) -> dict[str, Any]:
    """dinov2-linear with its defaults: the command on all of CamVid, then `train` on 30 evenly spaced images."""
    camvid = open_dataset(data / "CamVid")
    subset = camvid.split("train").subset(np.linspace(0, 366, 30).astype(int).tolist())
    torch.set_num_threads(get_default_thread_count())
    with tempfile.TemporaryDirectory() as directory:
        seconds = _time_command("train", data / "CamVid", "--network", "dinov2-linear", "--out", f"{directory}/all")
        full_result = {"seconds": seconds, "mean_iou": Segmenter.load(f"{directory}/all/last").info["mean_iou"]}
        start_time = time.perf_counter()
        small = train(TrainConfig(out=f"{directory}/some", network="dinov2-linear", val_share=0), dataset=subset)
        seconds = time.perf_counter() - start_time
    return {
        "all": full_result,
        "some": {"seconds": seconds, "mean_iou": _score_segmenter(small, camvid.split("val"))["figures"]["mean_iou"]},
    }


def run_voc_recipe(data: Path, out: Path) -> dict[str, Any]:
    """The paper's VOC recipe at its real size, for one step of each pass. It shows that the recipe runs, no more."""
    settings = {"recipe": "bokeh-voc", "bokeh": "true-masks", "pretrained": False, "steps": 1}
    segmenter = train(TrainConfig(data=data / "VOC2012", out=out / "voc", **settings))
    return {"validation": segmenter.info["validation"], "background_rate": segmenter.bokeh.background_rate}
