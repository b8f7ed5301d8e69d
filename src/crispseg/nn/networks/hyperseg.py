"""HyperSeg (Nirkin et al. 2021): the encoder predicts the decoder's weights, a set for each 32 x 32 patch."""

from typing import Literal, NamedTuple, override

import torch
from timm.models import EfficientNet
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.nn.networks.backbones import TimmNetwork, create_timm_model
from crispseg.nn.networks.base import compute_global_mean, create_conv_block, resize_bilinear
from crispseg.nn.networks.patchwise import convolve_depthwise, convolve_pointwise, extract_patches, merge_patches
from crispseg.utils.errors import InputError


class DecoderLevel(NamedTuple):
    """One level of the decoder. Levels are ordered from stride 32 to stride 2 or 1."""

    kernel_size: int
    out_channels: int | None  # None at the last level, which outputs the logits
    signal_channels: int  # the width of this level's slice of the context signal
    groups: int  # the groups of the convolution that maps that slice to weights


_COARSE_LEVELS = (DecoderLevel(1, 32, 256, 32), DecoderLevel(1, 16, 256, 32), DecoderLevel(3, 16, 192, 16))
LAYOUTS = {
    "small": (DecoderLevel(1, 64, 448, 64), *_COARSE_LEVELS, DecoderLevel(3, None, 128, 8)),
    "large": (
        DecoderLevel(1, 64, 384, 64),
        DecoderLevel(1, 32, 192, 32),
        *_COARSE_LEVELS[1:],
        DecoderLevel(3, 16, 128, 8),
        DecoderLevel(3, None, 128, 8),
    ),
    "voc": (
        DecoderLevel(1, 96, 592, 16),
        DecoderLevel(1, 34, 272, 16),
        DecoderLevel(3, 12, 416, 16),
        DecoderLevel(3, 8, 96, 16),
        DecoderLevel(3, 6, 48, 16),
        DecoderLevel(3, None, 112, 16),
    ),
}


def _upsample_nearest(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=2.0, mode="nearest")


class ContextHead(nn.Module):
    """Computes the context signal of the CamVid models from local, downsampled and global features."""

    size_multiple = 64

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.reduce = create_conv_block(in_channels, out_channels // 2)
        self.down = create_conv_block(out_channels // 2, out_channels // 2, 2, 2)
        self.mix = create_conv_block(out_channels, out_channels // 2)

    @override
    def forward(self, features: Tensor) -> Tensor:
        local = self.reduce(features)
        coarse = self.down(local)
        mixed = self.mix(torch.cat([coarse, compute_global_mean(coarse).expand_as(coarse)], 1))
        return torch.cat([local, _upsample_nearest(mixed)], 1)


class DeepContextHead(nn.Module):
    """Computes the context signal of the VOC model, which has one more level."""

    size_multiple = 128

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.down = create_conv_block(in_channels, out_channels, 2, 2)
        self.bottom = create_conv_block(out_channels, out_channels, 2, 2)
        self.mix = create_conv_block(2 * out_channels, out_channels)
        self.out = create_conv_block(in_channels + out_channels, out_channels, relu=False)

    @override
    def forward(self, features: Tensor) -> Tensor:
        coarse = self.down(features)
        mixed = self.mix(torch.cat([coarse, compute_global_mean(self.bottom(coarse)).expand_as(coarse)], 1))
        return self.out(torch.cat([features, _upsample_nearest(mixed)], 1))


class MetaBlock(nn.Module):
    """A dynamic 1x1 convolution, or a dynamic inverted residual block, and the mapper that predicts its weights.

    With `expand_halo`, a patch applies its own expansion weights to its halo instead of reading its neighbors' output.
    """

    def __init__(
        self, in_channels: int, out_channels: int, level: DecoderLevel, patch_size: int, *, expand_halo: bool
    ) -> None:
        super().__init__()
        self.patch_size, self.expand_halo = patch_size, expand_halo
        hidden_channels = 2 * in_channels
        if level.kernel_size == 1:
            self.weight_counts, widths = [in_channels * out_channels], [out_channels]
        else:
            self.weight_counts, widths = (
                [in_channels * hidden_channels, 9 * hidden_channels, hidden_channels * out_channels],
                [hidden_channels, hidden_channels, out_channels],
            )
        weight_count = -(-sum(self.weight_counts) // level.groups) * level.groups
        self.mapper = nn.Conv2d(level.signal_channels, weight_count, 1, groups=level.groups, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)

    @override
    def forward(self, features: Tensor, signal: Tensor) -> Tensor:
        grid = signal.shape[-2:]
        weights = self.mapper(signal)[:, : sum(self.weight_counts)].permute(0, 2, 3, 1).flatten(0, 2)
        if len(self.weight_counts) == 1:
            patches = convolve_pointwise(extract_patches(features, self.patch_size), weights)
            return F.relu(self.norms[0](merge_patches(patches, *grid)))
        expand, spatial, project = weights.split(self.weight_counts, 1)
        patches = extract_patches(features, self.patch_size, int(self.expand_halo))
        patches = F.relu6(self.norms[0](convolve_pointwise(patches, expand)))
        if not self.expand_halo:
            patches = extract_patches(merge_patches(patches, *grid), self.patch_size, 1)
        patches = F.relu6(self.norms[1](convolve_depthwise(patches, spatial)))
        return merge_patches(self.norms[2](convolve_pointwise(patches, project)), *grid)


def _create_position_encoding(features: Tensor) -> Tensor:
    """Create two channels of x and y coordinates that span -1 to 1."""
    batch_size, _, height, width = features.shape
    x, y = (torch.arange(size, device=features.device) * 2 / (size - 1) - 1 for size in (width, height))
    planes = torch.stack([x.expand(height, width), y[:, None].expand(height, width)])
    return planes.to(features.dtype).expand(batch_size, -1, -1, -1)


class HyperSeg(TimmNetwork):
    """`layout` is "small" or "large" (the authors' CamVid models) or "voc" (their large VOC model)."""

    min_batch_size = 2

    def __init__(
        self,
        num_labels: int,
        backbone: str,
        pretrained: bool,
        channels: int,
        *,
        layout: Literal["small", "large", "voc"],
    ) -> None:
        super().__init__(backbone, channels)
        if layout not in LAYOUTS:
            raise InputError(f"layout must be one of {', '.join(LAYOUTS)}, but is {layout!r}.")
        self.backbone = create_timm_model(backbone, pretrained=pretrained, channels=channels, num_classes=0)
        if not isinstance(self.backbone, EfficientNet):
            raise InputError(
                f"HyperSeg needs an EfficientNet, such as efficientnet_b0, but got backbone={backbone!r}.",
                parameter="backbone",
            )
        levels = LAYOUTS[layout]
        self.signal_widths = [level.signal_channels for level in levels]
        self.dropout = nn.Dropout(0.3 if layout == "voc" else 0.2)
        head_class = DeepContextHead if layout == "voc" else ContextHead
        self.context = head_class(self.backbone.num_features, sum(self.signal_widths))
        self.size_multiple = head_class.size_multiple

        tap_widths = [info["num_chs"] for info in reversed(self.backbone.feature_info)]
        self.taps = nn.ModuleList(create_conv_block(width, width // 4, relu=False) for width in tap_widths)
        skip_widths = [*(width // 4 for width in tap_widths), channels]
        self.blocks = nn.ModuleList()
        previous_channels = 0
        for depth, (level, skip) in enumerate(zip(levels, skip_widths, strict=False)):
            out_channels = level.out_channels or num_labels
            self.blocks.append(
                MetaBlock(2 + skip + previous_channels, out_channels, level, 2**depth, expand_halo=layout != "voc")
            )
            previous_channels = out_channels

    @override
    def compute_score_maps(self, images: Tensor) -> list[Tensor]:
        top_features, pyramid = self.backbone.forward_intermediates(images)
        signals = self.context(self.dropout(top_features)).split(self.signal_widths, 1)
        skips = [*(tap(features) for tap, features in zip(self.taps, reversed(pyramid), strict=True)), images]
        decoded: list[Tensor] = []
        for block, skip, signal in zip(self.blocks, skips, signals, strict=False):
            coarser = [resize_bilinear(maps, skip.shape[-2:]).to(skip.dtype) for maps in decoded]
            decoded = [block(torch.cat([_create_position_encoding(skip), skip, *coarser], 1), signal)]
        return decoded
