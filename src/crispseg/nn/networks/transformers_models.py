"""The semantic segmentation models of transformers: SegFormer, UPerNet, DPT, BEiT, MobileViT and others."""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING, AutoModelForSemanticSegmentation

from crispseg.nn.networks.base import IMAGENET_MEAN, IMAGENET_STD, resize_bilinear
from crispseg.nn.networks.huggingface import HuggingFaceNetwork, load_pretrained, read_config
from crispseg.utils.errors import InputError


class TransformersNetwork(HuggingFaceNetwork):
    """`backbone` names the whole model. A single output channel is a sigmoid logit, and yields two labels.

    The other options reproduce its image processor. `size` is the model's fixed (height, width), if it has one.
    """

    min_batch_size = 2

    def __init__(
        self,
        num_labels: int,
        backbone: str,
        pretrained: bool,
        channels: int,
        *,
        config: dict[str, Any] | None = None,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        bgr: bool = False,
        size: Sequence[int] | None = None,
    ) -> None:
        super().__init__(channels, mean, std)
        model_config = read_config(config or backbone)
        if type(model_config) not in MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING:
            raise InputError(
                f"{backbone} is a {model_config.model_type} model, which AutoModelForSemanticSegmentation "
                "does not load. Use a SegFormer, UPerNet, DPT, BEiT or MobileViT for semantic segmentation."
            )
        if num_labels != max(2, model_config.num_labels or 0):
            model_config.num_labels = num_labels
        model_class = AutoModelForSemanticSegmentation
        self.backbone = (
            load_pretrained(model_class, backbone, model_config)
            if pretrained
            else model_class.from_config(model_config)
        )
        self.bgr, self.size = bgr, size
        if size:
            self.size_multiple = 1

    @override
    def compute_score_maps(self, images: Tensor) -> list[Tensor]:
        images = resize_bilinear(images, self.size) if self.size else images
        logits = self.backbone(pixel_values=images.flip(1) if self.bgr else images).logits
        return [torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits]
