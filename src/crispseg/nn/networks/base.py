"""The base class of all networks, and their shared building blocks."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, override

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn
from torch.nn import functional as F

from crispseg.utils.errors import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class NetworkSpec(BaseModel):
    """The arguments that rebuild a network without a download. Model directories store these fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    num_labels: int
    backbone: str | None = None
    channels: int = 3
    options: dict[str, Any] = {}
    origin: dict[str, str] = {}
    """The source and the license of the pretrained weights."""


class Network(nn.Module):
    """Maps (B, C, H, W) images with values in 0..1 to (B, L, H, W) float32 logits, for any H and W.

    Subclasses implement `compute_score_maps`. This class normalizes and pads the input, and upsamples the output.
    """

    spec: NetworkSpec
    mean: Tensor
    std: Tensor

    size_multiple = 32
    """Inputs are padded at the bottom and right until their height and width are multiples of this."""

    min_batch_size = 1
    """The minimum training batch size: batch normalization after global pooling needs two images."""

    max_backbone_lr: float | None = None
    """The limit of the backbone's default learning rate, for a deep backbone without normalization layers."""

    stored_option_defaults: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """The values of the options that the spec of an earlier release omits."""

    def __init__(
        self, channels: int = 3, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            per_channel = torch.tensor(values, dtype=torch.float32)
            if len(per_channel) != channels:
                per_channel = per_channel.mean().repeat(channels)
            self.register_buffer(name, per_channel.view(1, -1, 1, 1))

    @staticmethod
    def resolve_backbone_name(backbone: str) -> str:
        """Return the backbone name that the spec stores."""
        return backbone

    def get_weights_origin(self, backbone: str) -> dict[str, str]:
        return {"weights": backbone}

    def get_resolved_options(self) -> dict[str, Any]:
        """Return the options that the constructor resolved and that `rebuild_network` needs."""
        return {}

    def check_backbone(self) -> None:
        """Raise an `InputError` if this architecture cannot run with the requested backbone."""

    def compute_score_maps(self, images: Tensor) -> list[Tensor]:
        """Compute the main logits, at any stride, and any auxiliary logits for normalized, padded images."""
        raise NotImplementedError

    def get_backbone_parameters(self) -> list[nn.Parameter]:
        """Return the parameters whose learning rate `backbone_lr` scales."""
        return list(self.get_submodule("backbone").parameters())

    def get_class_layers(self) -> list[nn.Module]:
        """Return the layers whose weights have one row per class."""
        return []

    def get_stored_weights(self) -> dict[str, Tensor]:
        """Return the weights under keys that are stable across library versions."""
        return self.state_dict()

    def load_stored_weights(self, weights: dict[str, Tensor]) -> None:
        self.load_state_dict(weights)

    def normalize_and_pad(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        multiple = self.size_multiple
        # A product lets the ONNX exporter prove that the padded size is divisible by `multiple`.
        row_count, column_count = (height + multiple - 1) // multiple, (width + multiple - 1) // multiple
        padding = (0, column_count * multiple - width, 0, row_count * multiple - height)
        return F.pad((images - self.mean) / self.std, padding, mode="replicate")

    def compute_all_logits(self, images: Tensor, stride: int = 1) -> list[tuple[Tensor, int]]:
        """Compute `(logits, stride)` for the main output, followed by the auxiliary outputs.

        With an odd `stride` above 1, the main logits are those of the center pixel of each complete cell of that size.
        """
        padded = self.normalize_and_pad(images)
        # The softmax over labels is fastest on contiguous channels-first float32.
        main, *auxiliary = (scores.float().contiguous() for scores in self.compute_score_maps(padded))
        logits = upsample_and_crop(main, padded.shape[-2:], images.shape[-2:], stride)
        return [(logits, stride), *((scores, padded.shape[-1] // scores.shape[-1]) for scores in auxiliary)]

    @property
    def has_guide(self) -> bool:
        return bool(self.spec.options.get("guide"))

    def guided(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the logits, and the (B, K, H, W) features for the `guide` argument of a CRF."""
        raise InputError(f"This {self.spec.name} has no guide features. Create an FCN with guide= above 0.")

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.compute_all_logits(images)[0][0]


def upsample_and_crop(maps: Tensor, padded_shape: Sequence[int], shape: Sequence[int], stride: int = 1) -> Tensor:
    """Resample `maps`, which cover a padded image, to every `stride`-th pixel of the unpadded image of `shape`."""
    if stride == 1:
        return resize_bilinear(maps, padded_shape)[..., : shape[0], : shape[1]]
    scale = [padded / size / stride for padded, size in zip(padded_shape, maps.shape[-2:], strict=True)]
    return F.interpolate(maps, scale_factor=scale, mode="bilinear")[..., : shape[0] // stride, : shape[1] // stride]


def resize_bilinear(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (B, C, h, w) `maps` bilinearly, with half-pixel centers."""
    return F.interpolate(maps, size=tuple(size), mode="bilinear", align_corners=False)


def create_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, *, relu: bool = True
) -> nn.Sequential:
    """Create a convolution without bias, followed by batch normalization and, if `relu`, a ReLU."""
    padding = kernel_size // 2 if kernel_size % 2 else 0
    layers = [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
    ]
    return nn.Sequential(*layers, nn.ReLU(inplace=True)) if relu else nn.Sequential(*layers)


def compute_global_mean(maps: Tensor) -> Tensor:
    return maps.mean((2, 3), keepdim=True)
