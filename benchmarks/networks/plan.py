"""What the results page trains. Every budget is in steps, and every run reports its last model."""

from pathlib import Path

from benchmarks.experiments import scale_steps
from crispseg.training import TrainConfig

PAPER_TASK = {"protocol": "12"}
HYPERSEG = {"network": "hyperseg-s", "backbone": "efficientnet_b0", "lr": 3e-3, "backbone_lr": 0.3}

NETWORKS = {
    "fcn32s": "FCN-32s",
    "fcn16s": "FCN-16s",
    "fcn8s": "FCN-8s",
    "vgg16-fcn32s": "FCN-32s on VGG16",
    "vgg16-fcn16s": "FCN-16s on VGG16",
    "vgg16-fcn8s": "FCN-8s on VGG16",
    "bisenet": "BiSeNet",
    "hyperseg-s": "HyperSeg-S",
    "hyperseg-s-equal": "HyperSeg-S with BiSeNet's budget",
    "hyperseg-s-equal-shared": "HyperSeg-S with BiSeNet's budget, shared signal",
    "bisenet-paper": "BiSeNet, the paper's recipe",
    "hyperseg-s-paper": "HyperSeg-S, the paper's recipe",
    "hyperseg-s-half": "HyperSeg-S at half resolution",
}
FCN_STAGES = {"resnet18": ("fcn32s", "fcn16s", "fcn8s"), "vgg16": ("vgg16-fcn32s", "vgg16-fcn16s", "vgg16-fcn8s")}
"""Each backbone's runs. Each run is initialized from the previous one."""
_PAPER_STEPS = 4600
"""100 epochs. The paper does not state its training length."""


def create_run_configs(data: Path, out: Path, factor: float) -> dict[str, TrainConfig]:
    """Return the runs of `NETWORKS` in training order, with every budget multiplied by `factor`."""

    def create_config(name: str, steps: int, init: str | None = None, **settings: object) -> tuple[str, TrainConfig]:
        steps = scale_steps(steps, factor)
        common = {"data": data / "CamVid", "data_options": PAPER_TASK, "crop": 224, "validate_every": steps}
        return name, TrainConfig(**common | settings, out=out / name, steps=steps, init=init and out / init / "last")

    wide = {"crop": 256, "batch_size": 6}
    paper = {"recipe": "bokeh-camvid", "crop": (360, 480)}
    half = {"max_side": 240, "crop": 128}
    return dict(
        [
            create_config("fcn32s", 1500, network="fcn32s", backbone="resnet18", **wide),
            create_config("fcn16s", 700, "fcn32s", network="fcn16s", lr=1e-3, seed=1, **wide),
            create_config("fcn8s", 1100, "fcn16s", network="fcn8s", lr=1e-3, seed=2, **wide),
            create_config("vgg16-fcn32s", 1500, network="fcn32s", backbone="vgg16", **wide),
            create_config("vgg16-fcn16s", 700, "vgg16-fcn32s", network="fcn16s", lr=1e-3, seed=1, **wide),
            create_config("vgg16-fcn8s", 1100, "vgg16-fcn16s", network="fcn8s", lr=1e-3, seed=2, **wide),
            create_config("bisenet", 3400, network="bisenet"),
            create_config("hyperseg-s", 1300, **HYPERSEG, **wide),
            create_config("hyperseg-s-equal", 3400, **HYPERSEG),
            create_config("hyperseg-s-equal-shared", 3400, **HYPERSEG),
            create_config("bisenet-paper", _PAPER_STEPS, **paper),
            create_config("hyperseg-s-paper", _PAPER_STEPS, network="hyperseg-s", backbone="efficientnet_b0", **paper),
            create_config("hyperseg-s-half", 600, **HYPERSEG, **half),
        ]
    )
