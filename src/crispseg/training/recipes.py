"""Named sets of training settings. Omitted settings have the defaults of `TrainConfig`."""

from typing import Any

_PAPER_DEFAULTS = {
    "loss": "cross-entropy",
    "loss_stride": 1,
    "scale": (1, 1),
    "flip": False,
    "jitter": 0,
    "rare_crops": 0,
    "backbone_lr": 1,
    "warmup": 0,
    "steps": None,
}
_SCALE_AND_FLIP = {"scale": (0.5, 2), "flip": True}
_JOINT_TRAINING = {"joint": True, "steps": 1000, "batch_size": 4, "lr": 2e-4}

PAPER_CRF_RECIPE = "crf-fcn-paper"
"""The recipe whose CRF has the terms of the CRF-FCN paper."""
FCN_BACKBONES = {
    "fcn32s": "vgg16",
    "fcn16s": "vgg16",
    "fcn8s": "vgg16",
    "bokeh-camvid": "vgg16_bn",
    "bokeh-voc": "vgg16_bn",
}
"""The default backbone of an FCN in each paper's recipe."""


def _create_fcn_recipe(network: str, lr: float) -> dict[str, Any]:
    return _PAPER_DEFAULTS | {
        "network": network,
        "optimizer": "sgd",
        "loss": "summed",
        "lr": lr,
        "bias_lr": 2,
        "momentum": 0.99,
        "weight_decay": 5e-4,
        "poly_power": 0,
        "batch_size": 1,
        "crop": 512,
        "steps": 100_000,
    }


# Training lengths, and the crop and batch sizes that a paper omits, were chosen for this project.
RECIPES: dict[str, dict[str, Any]] = {
    "modern": {},
    "dinov2-linear": {"network": "dinov2-linear", "steps": 600, "lr": 3e-3, "flip": False},
    "fpn": {"network": "fpn", "batch_size": 4, "lr": 1e-3, "rare_crops": 0.8, "scale": (0.75, 1.5)},
    "crf-fcn": _JOINT_TRAINING,
    PAPER_CRF_RECIPE: _JOINT_TRAINING,
    "bokeh-camvid": _PAPER_DEFAULTS
    | {"network": "bisenet", "optimizer": "adam", "lr": 1e-4, "weight_decay": 1e-4, "crop": (360, 480), "epochs": 300},
    "bokeh-voc": _PAPER_DEFAULTS
    | {
        "network": "fcn8s",
        "optimizer": "adam",
        "lr": 1e-4,
        "weight_decay": 2e-4,
        "poly_power": 0,
        "halve_every": 50,
        "batch_size": 12,
        "crop": 512,
        "epochs": 200,
    },
    "fcn32s": _create_fcn_recipe("fcn32s", 1e-10),
    "fcn16s": _create_fcn_recipe("fcn16s", 1e-12),
    "fcn8s": _create_fcn_recipe("fcn8s", 1e-14),
    "bisenet": _PAPER_DEFAULTS
    | _SCALE_AND_FLIP
    | {
        "network": "bisenet",
        "optimizer": "sgd",
        "loss": "ohem",
        "lr": 0.1,
        "backbone_lr": 0.1,
        "weight_decay": 5e-4,
        "batch_size": 16,
        "crop": 512,
        "epochs": 300,
    },
    "hyperseg-camvid": _PAPER_DEFAULTS
    | _SCALE_AND_FLIP
    | {
        "network": "hyperseg-s",
        "optimizer": "adam",
        "lr": 1e-3,
        "momentum": 0.5,
        "weight_decay": 0,
        "poly_power": 2,
        "batch_size": 16,
        "crop": 576,
        "epochs": 300,
    },
    "hyperseg-voc": _PAPER_DEFAULTS
    | {
        "network": "hyperseg-l",
        "backbone": "efficientnet_b3",
        "network_options": {"layout": "voc"},
        "optimizer": "adam",
        "lr": 1e-4,
        "momentum": 0.5,
        "weight_decay": 0,
        "poly_power": 3,
        "batch_size": 32,
        "crop": 512,
        "epochs": 200,
    },
}
