"""FCN-32s, FCN-16s and FCN-8s (Long et al. 2015), as published and in the variant of the bokeh paper."""

from types import MappingProxyType
from typing import Any, Literal, override

import torch
from torch import Tensor, nn

from crispseg.core.arrays import check_integer
from crispseg.nn.networks.backbones import VGG16, VGG16_BN, TimmNetwork
from crispseg.nn.networks.base import create_conv_block, resize_bilinear, upsample_and_crop
from crispseg.nn.networks.guide import GUIDE_STRIDES, GuideHead
from crispseg.nn.networks.vgg import VggPyramid, create_pyramid
from crispseg.utils.errors import InputError


class FCN(TimmNetwork):
    """Scores the stride-32 features, and adds skip connections from finer features down to `stride`.

    `head` is "classifier" (VGG16's fc6 and fc7, the default for that backbone) or "conv" (two 3 x 3 convolutions).
    `upsampling` is "learned" (transposed convolutions, the default for VGG16-BN) or "bilinear".
    All three variants use the same layer names, so each can be initialized from the previous one.
    `guide` is the number of guide features per pixel that `guided` returns.
    `decoder` adds a head of the guide's architecture whose output is added to the logits, and which needs no CRF.
    """

    stored_option_defaults = MappingProxyType({"head": "conv"})

    def __init__(
        self,
        num_labels: int,
        backbone: str,
        pretrained: bool,
        channels: int,
        *,
        stride: int,
        head: Literal["classifier", "conv"] | None = None,
        upsampling: Literal["learned", "bilinear"] | None = None,
        guide: int = 0,
        decoder: bool = False,
    ) -> None:
        super().__init__(backbone, channels)
        self.upsampling = upsampling or ("learned" if backbone == VGG16_BN else "bilinear")
        if self.upsampling not in ("learned", "bilinear"):
            raise InputError(f"upsampling must be 'learned' or 'bilinear', but is {upsampling!r}.")
        is_learned = self.upsampling == "learned"
        self.head_name = head or ("classifier" if backbone == VGG16 else "conv")
        if self.head_name != "conv" and (self.head_name, backbone) != ("classifier", VGG16):
            raise InputError(
                f"head must be 'conv', or 'classifier' for backbone='vgg16', but is {head!r} for {backbone!r}.",
                parameter="backbone",
            )
        strides = [level for level in (32, 16, 8) if level >= stride]
        guide_strides = GUIDE_STRIDES if check_integer(guide, "guide", 0) or decoder else ()
        if has_classifier := self.head_name == "classifier":
            self.max_backbone_lr = 1e-4
        self.backbone = (
            VggPyramid(backbone, [*strides, *guide_strides], pretrained=pretrained, channels=channels, classifier=True)
            if has_classifier
            else create_pyramid(backbone, strides, pretrained=pretrained, channels=channels, optional=guide_strides)
        )
        self.size_multiple = self.backbone.size_multiple
        top_width, *skip_widths = self.backbone.widths[: len(strides)]
        if has_classifier:
            self.head, self.score = nn.Sequential(), _create_zero_score_layer(top_width, num_labels)
        else:
            self.head = nn.Sequential(create_conv_block(top_width, 512, 3), create_conv_block(512, 512, 3))
            self.score = nn.Conv2d(512, num_labels, 1)
        self.skips = nn.ModuleList(_create_zero_score_layer(width, num_labels) for width in skip_widths)
        self.doublers = nn.ModuleList(
            _create_nearest_upsampler(num_labels, 2) if is_learned else nn.Upsample(scale_factor=2, mode="bilinear")
            for _ in skip_widths
        )
        self.upsampler = _create_nearest_upsampler(num_labels, stride) if is_learned else nn.Identity()
        fine_widths = self.backbone.widths[len(strides) :]
        self.guide = GuideHead(fine_widths, channels, guide) if guide else None
        self.decoder = GuideHead(fine_widths, channels, num_labels) if decoder else None
        for layer in self._get_decoder_outputs():
            _zero_parameters(layer)

    def _get_decoder_outputs(self) -> list[nn.Module]:
        return [] if self.decoder is None else [self.decoder.mix[-1], self.decoder.colors]

    @override
    def get_resolved_options(self) -> dict[str, Any]:
        return {"upsampling": self.upsampling, "head": self.head_name}

    @override
    def get_class_layers(self) -> list[nn.Module]:
        return [self.score, *self.skips, *self._get_decoder_outputs()]

    @override
    def compute_score_maps(self, images: Tensor) -> list[Tensor]:
        return [self._compute_scores(images, self.backbone(images))]

    @override
    def guided(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.guide is None:
            return super().guided(images)
        padded = self.normalize_and_pad(images)
        feature_maps = self.backbone(padded)
        outputs = self._compute_scores(padded, feature_maps), self.guide(padded, feature_maps[-len(self.guide.taps) :])
        logits, guide = (
            upsample_and_crop(maps.float().contiguous(), padded.shape[-2:], images.shape[-2:]) for maps in outputs
        )
        return logits, guide

    def _compute_scores(self, images: Tensor, feature_maps: list[Tensor]) -> Tensor:
        scores = self.score(self.head(feature_maps[0])).float()
        for features, skip, upsample in zip(feature_maps[1:], self.skips, self.doublers, strict=False):
            scores = upsample(scores) + skip(features)
        scores = self.upsampler(scores)
        if self.decoder is None:
            return scores
        residual = self.decoder(images, feature_maps[-len(self.decoder.taps) :])
        return resize_bilinear(scores, residual.shape[-2:]) + residual


def _create_zero_score_layer(width: int, num_labels: int) -> nn.Conv2d:
    """Create a zero-initialized score layer, so that a finer variant starts with the coarser one's predictions."""
    layer = nn.Conv2d(width, num_labels, 1)
    _zero_parameters(layer)
    return layer


def _zero_parameters(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def _create_nearest_upsampler(num_labels: int, factor: int) -> nn.ConvTranspose2d:
    """Create a transposed convolution that is initialized to nearest-neighbor upsampling."""
    layer = nn.ConvTranspose2d(num_labels, num_labels, factor, factor, bias=False)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(num_labels)[..., None, None])
    return layer
