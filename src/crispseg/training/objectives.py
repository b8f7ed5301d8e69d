"""Training objectives: modules that map a batch to a loss. The loop optimizes all their parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import override

import torch
from torch import Tensor, nn

from crispseg.nn.devices import create_autocast, resolve_training_dtype
from crispseg.segmenter import Segmenter
from crispseg.training.config import TrainConfig
from crispseg.training.crops import PADDING, UNLABELED, CropBatch
from crispseg.training.losses import LOSSES, compute_cross_entropy


class CropObjective(nn.Module):
    """The loss of a network on crops, dimmed first if the segmenter uses bokeh."""

    def __init__(self, segmenter: Segmenter, config: TrainConfig) -> None:
        super().__init__()
        self.network, self.segmenter, self.config = segmenter.network, segmenter, config
        self.loss, self.dtype = LOSSES[config.loss], resolve_training_dtype(segmenter.precision, segmenter.device)
        # Auxiliary maps have too few pixels of a small class for a stable Dice loss.
        self.auxiliary_loss = compute_cross_entropy if config.loss == "dice" else self.loss

    @override
    def forward(self, crops: CropBatch) -> Tensor:
        return self.compute_total_loss(self.compute_score_maps(crops), crops.labels)

    def compute_score_maps(self, crops: CropBatch) -> list[tuple[Tensor, int]]:
        return self.run_network(partial(self.network.compute_all_logits, stride=self.config.loss_stride), crops)

    def run_network[Output](self, method: Callable[[Tensor], Output], crops: CropBatch) -> Output:
        """Apply a `method` of the network to the crops, under autocast."""
        with create_autocast(self.segmenter.device, self.dtype):
            images = apply_bokeh(crops, self.segmenter, self.config)
            with _run_depthwise_in_float32(self.network):
                return method(images)

    def compute_total_loss(self, score_maps: list[tuple[Tensor, int]], labels: Tensor) -> Tensor:
        main, *auxiliary = score_maps
        loss = self.loss(*_align_labels(*main, labels))
        return sum((self.auxiliary_loss(*_align_labels(*scores, labels)) for scores in auxiliary), loss)


def _align_labels(scores: Tensor, stride: int, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cells of `scores` that lie inside the crop, and the label at the center of each."""
    center_labels = labels[:, stride // 2 :: stride, stride // 2 :: stride][:, : scores.shape[2], : scores.shape[3]]
    return scores[..., : center_labels.shape[1], : center_labels.shape[2]], center_labels.contiguous()


@torch.no_grad()
def apply_bokeh(crops: CropBatch, segmenter: Segmenter, config: TrainConfig) -> Tensor:
    """Return the crops' images, with the background dimmed if `segmenter` uses bokeh."""
    bokeh, coarse = segmenter.bokeh, segmenter.coarse
    if bokeh is None or coarse is None:
        return crops.images
    ids = [UNLABELED if label == segmenter.labels.ignore else label for label in bokeh.background_ids]
    bokeh = replace(bokeh, background_ids=ids)
    masks = coarse.eval()(crops.images).max(1).indices if config.bokeh == "predicted-masks" else crops.labels
    factors = [
        bokeh.factors(mask, labels != PADDING, diagonal)
        for mask, labels, diagonal in zip(masks, crops.labels, crops.diagonals.tolist(), strict=True)
    ]
    return crops.images * torch.stack(factors)[:, None]


@contextmanager
def _run_depthwise_in_float32(network: nn.Module) -> Iterator[None]:
    """On the CPU, the bfloat16 gradient of a depthwise convolution is several times slower than the float32 one."""
    layers = []
    if torch.is_autocast_enabled("cpu"):
        layers = [
            module
            for module in network.modules()
            if isinstance(module, nn.Conv2d) and module.groups == module.in_channels
        ]
    for layer in layers:
        layer.forward = partial(_forward_in_float32, layer.forward)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward_in_float32(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return forward(features.float()).to(features.dtype)
