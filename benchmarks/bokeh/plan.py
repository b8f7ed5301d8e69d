"""The experiments of the bokeh paper's page. Budgets are in steps, and every run reports its last model."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.experiments import scale_steps
from benchmarks.networks.plan import PAPER_TASK
from crispseg import LabelSet
from crispseg.data import Dataset, open_dataset
from crispseg.training import TrainConfig

OBJECTS_TASK = PAPER_TASK | {
    "merge": {name: [name] for name in ("Car", "Pedestrian", "Bicyclist")},
    "rest": "background",
}
FOLD_COUNT = 3


class VariantExperiment(NamedTuple):
    """A data set with a large background, and the settings of every FCN-8s that is trained on it."""

    title: str
    source: str
    scored_splits: tuple[str, ...]
    settings: dict[str, Any]

    def open_split(self, data: Path, split: str) -> Dataset:
        if self.source == "CamVid":
            return open_dataset(data / "CamVid", split, **OBJECTS_TASK)
        samples = [
            (path.stem, np.array(Image.open(path).convert("RGB")), np.array(Image.open(path.with_suffix(".png"))))
            for path in sorted((data / "benchmark" / "sets" / self.source / split).glob("*.jpg"))
        ]
        return Dataset.from_samples(samples, LabelSet(["background", "object"]))

    def create_config(self, out: Path, factor: float) -> TrainConfig:
        settings = self.settings | {"steps": scale_steps(self.settings["steps"], factor)}
        return TrainConfig(out=out, network="fcn8s", backbone="resnet18", val_share=0, **settings)


VARIANT_EXPERIMENTS = {
    "ecssd-small": VariantExperiment(
        "ECSSD, downscaled", "ECSSD", ("test",), {"steps": 150, "batch_size": 4, "crop": 128, "max_side": 160}
    ),
    "ecssd": VariantExperiment("ECSSD", "ECSSD", ("test",), {"steps": 600, "crop": 288}),
    "camvid-objects": VariantExperiment("CamVid objects", "CamVid", ("val", "test"), {"steps": 1000, "crop": 256}),
}
COMPARISONS = ("bokeh-objects", "bokeh-paper")
"""The experiments that run `crispseg compare` on fine-tunings of the FCN-8s of benchmarks.networks."""


def create_comparison_configs(data: Path, out: Path, fcn: Path, factor: float) -> dict[str, TrainConfig]:
    """Return the runs of `COMPARISONS`, and "objects", which adapts the model `fcn` to `OBJECTS_TASK`."""

    def create_config(name: str, steps: int, **settings: Any) -> tuple[str, TrainConfig]:
        common = {"data": data / "CamVid", "out": out / name, "crop": 256, "batch_size": 4}
        return name, TrainConfig(steps=scale_steps(steps, factor), **common, **settings)

    objects = {"data_options": OBJECTS_TASK}
    return dict(
        [
            create_config("objects", 100, init=fcn, lr=1e-3, backbone_lr=0.2, **objects),
            create_config("bokeh-objects", 250, init=out / "objects" / "last", lr=4e-4, seed=3, **objects),
            create_config("bokeh-paper", 120, init=fcn, lr=1e-4, seed=3, data_options=PAPER_TASK),
        ]
    )
