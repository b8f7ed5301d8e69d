"""torchvision's segmentation models."""

from typing import override

import torchvision
from torch import Tensor
from torchvision.models import WeightsEnum

from crispseg.nn.hub import wrap_download_errors
from crispseg.nn.networks.base import Network
from crispseg.utils.errors import InputError

MODEL_NAMES = tuple(torchvision.models.list_models(torchvision.models.segmentation))


def get_pretrained_weights(name: str) -> WeightsEnum:
    """Return torchvision's metadata of a model's weights, with their preprocessing and class names."""
    if name not in MODEL_NAMES:
        raise InputError(f"torchvision has no segmentation model {name!r}. It has: {', '.join(MODEL_NAMES)}.")
    return torchvision.models.get_model_weights(name)["COCO_WITH_VOC_LABELS_V1"]


class TorchvisionNetwork(Network):
    """`backbone` names the whole model. Its auxiliary head is omitted."""

    size_multiple = 1
    min_batch_size = 2

    def __init__(self, num_labels: int, backbone: str, pretrained: bool, channels: int) -> None:
        weights = get_pretrained_weights(backbone)
        super().__init__(3, weights.transforms().mean, weights.transforms().std)
        if channels != 3:
            raise InputError(f"torchvision's models take grayscale or RGB images, but these have {channels} channels.")
        self.backbone = torchvision.models.get_model(backbone, num_classes=num_labels, weights_backbone=None)
        if pretrained:
            with wrap_download_errors(f"torchvision/{backbone}"):
                self.load_torchvision_weights(weights.get_state_dict(check_hash=True, weights_only=True))

    def load_torchvision_weights(self, weights: dict[str, Tensor]) -> None:
        """Load a state dict of torchvision's own model."""
        self.backbone.load_state_dict({key: weights[key] for key in weights if not key.startswith("aux_classifier.")})

    @override
    def get_weights_origin(self, backbone: str) -> dict[str, str]:
        return {"weights": f"torchvision/{backbone}"}

    @override
    def compute_score_maps(self, images: Tensor) -> list[Tensor]:
        return [self.backbone(images)["out"]]
