"""The optimizer and the learning rate schedule."""

import torch
from torch import nn

from crispseg.training.config import TrainConfig

_CRF_PREFIXES = ("crf.", "network.guide.", "network.decoder.")
"""The parameters that use `crf_lr`. The guide and decoder heads are included, because they are added untrained."""


def create_optimizer(
    objective: nn.Module, backbone_parameters: list[nn.Parameter], config: TrainConfig
) -> torch.optim.Optimizer:
    backbone_ids = {id(parameter) for parameter in backbone_parameters}
    parameter_groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    crf_parameters = [parameter for name, parameter in objective.named_parameters() if name.startswith(_CRF_PREFIXES)]
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad and not name.startswith(_CRF_PREFIXES):
            parameter_groups.setdefault((id(parameter) in backbone_ids, parameter.ndim <= 1), []).append(parameter)
    groups = [
        {
            "params": parameters,
            "peak_lr": config.lr * (config.backbone_lr if is_backbone else 1) * (config.bias_lr if is_bias else 1),
            "weight_decay": 0 if is_bias else config.weight_decay,
        }
        for (is_backbone, is_bias), parameters in parameter_groups.items()
    ]
    if crf_parameters:
        groups.append({"params": crf_parameters, "peak_lr": config.crf_lr, "weight_decay": 0})
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum)
    optimizer_class = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(groups, betas=(config.momentum, 0.999), fused=True)


def compute_lr_factor(config: TrainConfig, step: int, step_count: int, image_count: int) -> float:
    """Compute the fraction of the peak learning rate for the zero-based `step`."""
    factor = min(1, (step + 1) / max(1, config.warmup * step_count)) * (1 - step / step_count) ** config.poly_power
    if config.halve_every:
        factor *= 0.5 ** (step * config.batch_size / image_count // config.halve_every)
    return factor
