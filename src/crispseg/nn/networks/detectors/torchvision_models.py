"""torchvision's detectors with their COCO weights: Faster R-CNN, Mask R-CNN, RetinaNet, FCOS and SSD."""

from typing import override

import torch
import torchvision
from torch import Tensor
from torchvision.models import WeightsEnum

from crispseg.nn.hub import wrap_download_errors
from crispseg.nn.networks.detectors.base import DetectorNetwork
from crispseg.utils.errors import InputError

MODEL_NAMES = tuple(torchvision.models.list_models(torchvision.models.detection, exclude=["keypoint*", "ssdlite*"]))


def get_pretrained_weights(name: str) -> WeightsEnum:
    if name not in MODEL_NAMES:
        raise InputError(f"torchvision has no detector {name!r}. It has: {', '.join(MODEL_NAMES)}.")
    return torchvision.models.get_model_weights(name)["COCO_V1"]


class TorchvisionDetector(DetectorNetwork):
    """`backbone` names the whole model, which normalizes and resizes images itself."""

    def __init__(self, num_labels: int, backbone: str, pretrained: bool, channels: int) -> None:
        super().__init__()
        weights = get_pretrained_weights(backbone)
        self.backbone = torchvision.models.get_model(backbone, num_classes=num_labels, weights_backbone=None)
        if pretrained:
            with wrap_download_errors(f"torchvision/{backbone}"):
                self.backbone.load_state_dict(weights.get_state_dict(check_hash=True, weights_only=True))
        # These weights were trained with eps=0, which torchvision also restores when it loads them.
        if backbone in ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn"):
            for layer in self.backbone.modules():
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.eps = 1e-12

    @override
    def get_weights_origin(self, backbone: str) -> dict[str, str]:
        return {"weights": f"torchvision/{backbone}"}

    @override
    def detect_objects(self, image: Tensor) -> dict[str, Tensor]:
        # Anchors inherit the features' dtype, and half precision cannot represent pixel coordinates.
        with torch.autocast(image.device.type, enabled=False):
            return self.backbone([image])[0]
