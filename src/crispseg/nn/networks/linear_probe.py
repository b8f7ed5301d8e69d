"""A frozen DINOv2 (Oquab et al. 2023) with a linear head."""

from typing import Any, Self, override

import torch
from torch import Tensor, nn
from transformers import AutoModel

from crispseg.nn.networks.huggingface import HuggingFaceNetwork, load_pretrained, read_config
from crispseg.utils.errors import InputError

DINOV2_SMALL = "facebook/dinov2-small"
_SMALL_CONFIG = {"model_type": "dinov2", "hidden_size": 384, "num_attention_heads": 6, "image_size": 518}

CELLS_PER_SIDE = 2
"""The head scores a grid of this size in each patch, since patch features encode the position of an edge."""


class LinearProbe(HuggingFaceNetwork):
    """Only `head` is trained, so `extract_features` can be computed once per image.

    `config` is the backbone's configuration. With it, or with the default backbone, construction needs no download.
    """

    def __init__(
        self, num_labels: int, backbone: str, pretrained: bool, channels: int, *, config: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        if channels != 3:
            raise InputError(
                f"dinov2-linear takes grayscale or RGB images, but these have {channels} channels. "
                "Use bisenet or fcn8s."
            )
        model_config = read_config(
            config or (_SMALL_CONFIG if backbone == DINOV2_SMALL and not pretrained else backbone)
        )
        if model_config.model_type not in ("dinov2", "dinov2_with_registers"):
            raise InputError(
                f"dinov2-linear needs a DINOv2, such as {DINOV2_SMALL}, but {backbone} is a {model_config.model_type}."
            )
        model = (
            load_pretrained(AutoModel, backbone, model_config) if pretrained else AutoModel.from_config(model_config)
        )
        self.backbone = model.eval().requires_grad_(False)
        self.size_multiple = model_config.patch_size
        self.layer_indices = (model_config.num_hidden_layers * 3 // 4, model_config.num_hidden_layers)
        width = len(self.layer_indices) * model_config.hidden_size
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, num_labels * CELLS_PER_SIDE**2))

    @override
    def get_weights_origin(self, backbone: str) -> dict[str, str]:
        return {"weights": backbone} | ({"license": "apache-2.0"} if backbone.startswith("facebook/dinov2") else {})

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def extract_features(self, images: Tensor) -> Tensor:
        """Extract (B, rows, columns, D) patch features from normalized, padded images."""
        row_count, column_count = (side // self.size_multiple for side in images.shape[-2:])
        hidden_states = self.backbone(pixel_values=images, output_hidden_states=True).hidden_states
        special_token_count = 1 + getattr(self.backbone.config, "num_register_tokens", 0)
        tokens = torch.cat(
            [self.backbone.layernorm(hidden_states[layer][:, special_token_count:]) for layer in self.layer_indices], -1
        )
        return tokens.unflatten(1, (row_count, column_count))

    def compute_cell_logits(self, features: Tensor) -> Tensor:
        """Map (N, D) features to (N, L, CELLS_PER_SIDE, CELLS_PER_SIDE) logits."""
        return self.head(features.float()).float().unflatten(1, (-1, CELLS_PER_SIDE, CELLS_PER_SIDE))

    @override
    def compute_score_maps(self, images: Tensor) -> list[Tensor]:
        features = self.extract_features(images)
        batch_size, row_count, column_count, _ = features.shape
        cells = self.compute_cell_logits(features.flatten(0, 2)).unflatten(0, (batch_size, row_count, column_count))
        shape = (batch_size, -1, row_count * CELLS_PER_SIDE, column_count * CELLS_PER_SIDE)
        return [cells.permute(0, 3, 1, 4, 2, 5).reshape(shape)]
