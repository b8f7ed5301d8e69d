"""Guide features for a CRF, computed from a backbone's high-resolution feature maps."""

from collections.abc import Sequence
from typing import override

from torch import Tensor, nn

from crispseg.nn.networks.base import create_conv_block, resize_bilinear

GUIDE_STRIDES = (8, 4, 2)
_HIDDEN_CHANNELS = 32


class GuideHead(nn.Module):
    """Computes a per-pixel embedding of `feature_count` values, which joint training makes similar within objects."""

    def __init__(self, widths: Sequence[int], channels: int, feature_count: int) -> None:
        super().__init__()
        self.taps = nn.ModuleList(nn.Conv2d(width, _HIDDEN_CHANNELS, 1) for width in widths)
        self.mix = nn.Sequential(
            nn.BatchNorm2d(_HIDDEN_CHANNELS),
            nn.ReLU(inplace=True),
            create_conv_block(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS, 3),
            nn.Conv2d(_HIDDEN_CHANNELS, feature_count, 1),
        )
        self.colors = nn.Conv2d(channels, feature_count, 1, bias=False)

    @override
    def forward(self, images: Tensor, feature_maps: Sequence[Tensor]) -> Tensor:
        """`feature_maps` are ordered from coarse to fine. A projection of `images` adds full-resolution edges."""
        merged, *finer = (tap(features) for tap, features in zip(self.taps, feature_maps, strict=True))
        for features in finer:
            merged = resize_bilinear(merged, features.shape[-2:]) + features
        return resize_bilinear(self.mix(merged).float().contiguous(), images.shape[-2:]) + self.colors(images)
