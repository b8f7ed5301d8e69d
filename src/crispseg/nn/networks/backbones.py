"""Feature extractors from timm."""

from collections.abc import Sequence
from typing import Any, override

import timm
import torch
from timm.models import PretrainedCfg
from torch import Tensor, nn

from crispseg.nn.hub import wrap_download_errors
from crispseg.nn.networks.base import Network
from crispseg.nn.networks.patchwise import extract_patches, merge_patches
from crispseg.utils.errors import InputError

VGG16, VGG16_BN = "vgg16.tv_in1k", "vgg16_bn.tv_in1k"

# timm's default tag for a name can change, and some tags are for non-commercial use only.
PINNED_TAGS = {
    "vgg16": VGG16,
    "vgg16_bn": VGG16_BN,
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "efficientnet_b1": "efficientnet_b1.ft_in1k",
    "efficientnet_b3": "efficientnet_b3.ra2_in1k",
}

_PROBE_SHAPE = (160, 416)
"""The (height, width) of the image that tests a backbone: multiples of 32, below and above the usual input sizes."""


def create_timm_model(name: str, *, pretrained: bool, channels: int, **options: Any) -> Any:
    if not timm.is_model(name):
        raise InputError(
            f"backbone={name!r} is not a timm model. Use a name from timm.list_models(), such as resnet18, resnet50 "
            "or efficientnet_b0.",
            parameter="backbone",
        )
    try:
        with wrap_download_errors(name):
            return timm.create_model(name, pretrained=pretrained, in_chans=channels, **options)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"timm could not create backbone={name!r}: {error}", parameter="backbone") from error


def _find_forward_error(module: nn.Module, channels: int, shape: tuple[int, int]) -> Exception | None:
    """Run `module` in evaluation mode on one image of `shape`, and return the error that it raises, if any."""
    was_training = module.training
    try:
        with torch.no_grad():
            module.eval()(torch.zeros(1, channels, *shape).contiguous(memory_format=torch.channels_last))
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        return error
    finally:
        module.train(was_training)
    return None


class TimmNetwork(Network):
    """A network with a timm backbone. Inputs are normalized with the statistics of that backbone's weights."""

    def __init__(self, backbone: str, channels: int) -> None:
        config = _get_pretrained_config(backbone)
        super().__init__(channels, *((config.mean, config.std) if config else ()))

    @staticmethod
    @override
    def resolve_backbone_name(backbone: str) -> str:
        return PINNED_TAGS.get(backbone, backbone)

    @override
    def get_weights_origin(self, backbone: str) -> dict[str, str]:
        config = _get_pretrained_config(backbone)
        return {"weights": f"timm/{backbone}", "license": (config and config.license) or "not stated"}

    @override
    def check_backbone(self) -> None:
        spec = self.spec
        if spec.backbone in PINNED_TAGS.values():
            return
        if error := _find_forward_error(self, spec.channels, _PROBE_SHAPE):
            raise InputError(
                f"backbone={spec.backbone!r} is incompatible with {spec.name}: a forward pass on an image of shape "
                f"{_PROBE_SHAPE} raised {error!r:.300}. Use another backbone, such as resnet18.",
                parameter="backbone",
            ) from error


def _get_pretrained_config(name: str) -> PretrainedCfg | None:
    try:
        return timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*"))
        raise InputError(
            f"backbone={name!r} has an unknown pretrained tag. Use one of: {tags}.", parameter="backbone"
        ) from error


class Pyramid(nn.Module):
    """Extracts a timm model's (B, C, h, w) feature maps at `strides`, followed by those available of `optional`.

    For a model with a fixed input size, `size_multiple` is that size. If the model does not accept multiples of
    it either, it runs on each tile of that size separately.
    """

    def __init__(
        self, name: str, strides: Sequence[int], *, pretrained: bool, channels: int, optional: Sequence[int] = ()
    ) -> None:
        super().__init__()
        # With this option, Swin pads its attention windows and accepts any input size.
        options = {"strict_img_size": False} if name.startswith("swin") else {}
        self.model = create_timm_model(name, pretrained=pretrained, channels=channels, features_only=True, **options)
        available_strides = self.model.feature_info.reduction()
        if not set(strides) <= set(available_strides):
            raise InputError(
                f"backbone={name!r} has feature maps at strides {available_strides}, but this network needs "
                f"{list(strides)}. Use a hierarchical backbone, such as resnet18.",
                parameter="backbone",
            )
        index_by_stride = {stride: index for index, stride in enumerate(available_strides)}
        self.feature_indices = [
            index_by_stride[stride] for stride in (*strides, *optional) if stride in index_by_stride
        ]
        self.widths: list[int] = [self.model.feature_info.channels()[index] for index in self.feature_indices]
        self.channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        self.size_multiple, self.is_tiled = Network.size_multiple, False
        config = _get_pretrained_config(name)
        if (
            config
            and (config.fixed_input_size or config.min_input_size)
            and _find_forward_error(self, channels, _PROBE_SHAPE)
        ):
            size = self.size_multiple = config.input_size[-1]
            self.is_tiled = _find_forward_error(self, channels, (size, 2 * size)) is not None

    @override
    def forward(self, images: Tensor) -> list[Tensor]:
        if not self.is_tiled:
            return self._extract_features(images)
        grid_shape = [length // self.size_multiple for length in images.shape[-2:]]
        tiles = extract_patches(images, self.size_multiple)
        return [merge_patches(features, *grid_shape) for features in self._extract_features(tiles)]

    def _extract_features(self, images: Tensor) -> list[Tensor]:
        feature_maps = self.model(images)
        return [
            feature_maps[index].permute(0, 3, 1, 2) if self.channels_last else feature_maps[index]
            for index in self.feature_indices
        ]
