"""BiSeNet (Yu et al. 2018): a shallow spatial path and a deep context path."""

from typing import override

import torch
from torch import Tensor, nn

from crispseg.nn.networks.backbones import TimmNetwork
from crispseg.nn.networks.base import compute_global_mean, create_conv_block, resize_bilinear
from crispseg.nn.networks.vgg import create_pyramid


class AttentionRefinement(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = create_conv_block(in_channels, out_channels, 3)
        self.gate = create_conv_block(out_channels, out_channels, relu=False)

    @override
    def forward(self, features: Tensor) -> Tensor:
        features = self.conv(features)
        return features * self.gate(compute_global_mean(features)).sigmoid()


class FeatureFusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = create_conv_block(width, width)
        self.gate = nn.Sequential(
            nn.Conv2d(width, width, 1, bias=False), nn.ReLU(inplace=True), nn.Conv2d(width, width, 1, bias=False)
        )

    @override
    def forward(self, spatial: Tensor, context: Tensor) -> Tensor:
        features = self.conv(torch.cat([spatial, context], 1))
        return features * (1 + self.gate(compute_global_mean(features)).sigmoid())


def _create_head(in_channels: int, hidden_channels: int, num_labels: int) -> nn.Sequential:
    return nn.Sequential(create_conv_block(in_channels, hidden_channels, 3), nn.Conv2d(hidden_channels, num_labels, 1))


class BiSeNet(TimmNetwork):
    """`auxiliary` adds the two auxiliary heads of the context path, which only the training loss uses.

    Upsampling uses half-pixel centers. The authors use `align_corners=True`, which shifts the scores by up to half a
    cell. That shift depends on the position in the image, so it cannot be learned from crops.
    """

    min_batch_size = 2

    def __init__(
        self, num_labels: int, backbone: str, pretrained: bool, channels: int, *, auxiliary: bool = True
    ) -> None:
        super().__init__(backbone, channels)
        self.spatial = nn.Sequential(
            create_conv_block(channels, 64, 7, 2),
            create_conv_block(64, 64, 3, 2),
            create_conv_block(64, 64, 3, 2),
            create_conv_block(64, 128),
        )
        self.backbone = create_pyramid(backbone, (32, 16), pretrained=pretrained, channels=channels)
        self.size_multiple = self.backbone.size_multiple
        self.global_context = create_conv_block(self.backbone.widths[0], 128)
        self.attention = nn.ModuleList(AttentionRefinement(width, 128) for width in self.backbone.widths)
        self.refine = nn.ModuleList(create_conv_block(128, 128, 3) for _ in range(2))
        self.fusion = FeatureFusion(256)
        self.head = _create_head(256, 64, num_labels)
        self.auxiliary_heads = nn.ModuleList(_create_head(128, 256, num_labels) for _ in range(2 if auxiliary else 0))

    @override
    def get_class_layers(self) -> list[nn.Module]:
        return [head.get_submodule("1") for head in (self.head, *self.auxiliary_heads)]

    @override
    def compute_score_maps(self, images: Tensor) -> list[Tensor]:
        spatial = self.spatial(images)
        stride32_features, stride16_features = self.backbone(images)
        context = self.global_context(compute_global_mean(stride32_features))
        stages = []
        for features, finer, attention, refine in zip(
            (stride32_features, stride16_features),
            (stride16_features, spatial),
            self.attention,
            self.refine,
            strict=True,
        ):
            context = refine(resize_bilinear(attention(features) + context, finer.shape[-2:]))
            stages.append(context)
        score_maps = [self.head(self.fusion(spatial, context))]
        if self.training:
            score_maps += [head(stage) for head, stage in zip(self.auxiliary_heads, stages, strict=False)]
        return score_maps
