"""Network construction by architecture name."""

import inspect
from importlib import import_module
from typing import Any, NamedTuple

from crispseg.core.limits import MAX_CHANNELS, MAX_LABELS, check_limit
from crispseg.nn.networks.base import Network, NetworkSpec
from crispseg.utils.errors import InputError


class _Architecture(NamedTuple):
    module: str  # imported on first use: timm and transformers take seconds each
    class_name: str
    backbone: str | None
    options: dict[str, Any]


_ARCHITECTURES = {
    "fcn32s": _Architecture("fcn", "FCN", "resnet18", {"stride": 32}),
    "fcn16s": _Architecture("fcn", "FCN", "resnet18", {"stride": 16}),
    "fcn8s": _Architecture("fcn", "FCN", "resnet18", {"stride": 8}),
    "bisenet": _Architecture("bisenet", "BiSeNet", "resnet18", {}),
    "hyperseg-s": _Architecture("hyperseg", "HyperSeg", "efficientnet_b1", {"layout": "small"}),
    "hyperseg-l": _Architecture("hyperseg", "HyperSeg", "efficientnet_b1", {"layout": "large"}),
    "dinov2-linear": _Architecture("linear_probe", "LinearProbe", "facebook/dinov2-small", {}),
}
NETWORKS = tuple(_ARCHITECTURES)
"""The names that `create_network` takes."""

# Detectors and third-party models, which `crispseg.segmenter` creates and reloads.
_INTERNAL_ARCHITECTURES = {
    "fpn": _Architecture("detectors.fpn", "FPN", "resnet18", {}),
    "torchvision-detector": _Architecture("detectors.torchvision_models", "TorchvisionDetector", None, {}),
    "transformers-detector": _Architecture("detectors.transformers_models", "TransformersDetector", None, {}),
    "torchvision": _Architecture("torchvision_models", "TorchvisionNetwork", None, {}),
    "transformers": _Architecture("transformers_models", "TransformersNetwork", None, {}),
}


def create_network(
    name: str,
    num_labels: int,
    *,
    backbone: str | None = None,
    pretrained: bool = False,
    channels: int = 3,
    **options: Any,
) -> Network:
    """Create a network that maps (B, C, H, W) images in 0..1 to (B, L, H, W) logits.

    Parameters
    ----------
    name : str
        One of `NETWORKS`.
    num_labels : int
        The number of output channels, L.
    backbone : str, optional
        A timm model name or, for dinov2-linear, a DINOv2 model on the Hugging Face hub or in a directory.
        The default is resnet18 for FCN, and otherwise the backbone of the architecture's paper.
    pretrained : bool
        Download the backbone's weights. `.spec.origin` then records their name and license.
    channels : int
        The number of image channels, C.
    **options
        Architecture options: `head`, `upsampling`, `guide` and `decoder` for FCN, `auxiliary` for BiSeNet, `layout`
        for HyperSeg.

    Examples
    --------
    >>> import torch
    >>> network = create_network("fcn8s", 5, backbone="resnet18").eval()
    >>> network(torch.rand(1, 3, 37, 53)).shape
    torch.Size([1, 5, 37, 53])
    """
    network = _build_network(name, num_labels, backbone, pretrained, channels, options)
    network.check_backbone()
    return network


def _import_architecture(name: str) -> tuple[_Architecture, Any]:
    """Return the architecture called `name`, and its network class."""
    architecture = _ARCHITECTURES.get(name) or _INTERNAL_ARCHITECTURES.get(name)
    if architecture is None:
        raise InputError(f"There is no network {name!r}. Choose one of: {', '.join(NETWORKS)}.")
    return architecture, getattr(import_module(f"crispseg.nn.networks.{architecture.module}"), architecture.class_name)


def _build_network(
    name: str, num_labels: int, backbone: str | None, pretrained: bool, channels: int, options: dict[str, Any]
) -> Network:
    architecture, network_class = _import_architecture(name)
    if num_labels < 1 or channels < 1:
        raise InputError(f"num_labels={num_labels} and channels={channels} must both be at least 1.")
    check_limit(num_labels, MAX_LABELS, "labels", "Merge rare classes.")
    check_limit(channels, MAX_CHANNELS, "channels", "Select a subset of the channels.")
    valid_options = [
        key
        for key, parameter in inspect.signature(network_class).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    if unknown_options := sorted(set(options) - set(valid_options)):
        raise InputError(
            f"{name} has no option {unknown_options[0]!r}. Its options are: {', '.join(valid_options) or 'none'}."
        )

    options = architecture.options | options
    backbone = network_class.resolve_backbone_name(backbone or architecture.backbone)
    network: Network = network_class(num_labels, backbone, pretrained, channels, **options)
    network.spec = NetworkSpec(
        name=name,
        num_labels=num_labels,
        backbone=backbone,
        channels=channels,
        options=options | network.get_resolved_options(),
        origin=network.get_weights_origin(backbone) if pretrained else {},
    )
    return network


def rebuild_network(spec: NetworkSpec) -> Network:
    """Create the network that `spec` describes, with random weights and without a download."""
    options = {**_import_architecture(spec.name)[1].stored_option_defaults, **spec.options}
    network = _build_network(spec.name, spec.num_labels, spec.backbone, False, spec.channels, options)
    network.spec = spec
    return network
