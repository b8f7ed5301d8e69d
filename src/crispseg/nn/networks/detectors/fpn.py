"""torchvision's Faster R-CNN with a feature pyramid network (Lin et al. 2017), on a hierarchical timm backbone."""

from collections import OrderedDict
from typing import override

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RPNHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool
from torchvision.ops.poolers import LevelMapper

from crispseg.core.limits import check_limit
from crispseg.nn.networks.backbones import TimmNetwork
from crispseg.nn.networks.detectors.base import DetectorNetwork
from crispseg.nn.networks.vgg import create_pyramid

_STRIDES = (4, 8, 16, 32)
_ASPECT_RATIOS = (0.5, 1.0, 2.5)  # Height / width. 2.5 fits a standing person.
_ROI_SIZE = 7
_MAX_PIXELS = 1 << 26


class FPN(TimmNetwork, DetectorNetwork):
    """`width` is the pyramid's channel count, `anchor` the smallest anchor size, and `proposals` the number of
    region proposals per image. The paper uses 256, 32 and 1000; the defaults are small enough to train on a CPU.
    """

    def __init__(
        self,
        num_labels: int,
        backbone: str,
        pretrained: bool,
        channels: int,
        *,
        width: int = 64,
        anchor: int = 16,
        proposals: int = 200,
    ) -> None:
        super().__init__(backbone, channels)
        self.options = {"width": width, "anchor": anchor, "proposals": proposals}
        self.backbone = create_pyramid(backbone, _STRIDES, pretrained=pretrained, channels=channels)
        self.size_multiple = self.backbone.size_multiple
        self.pyramid = FeaturePyramidNetwork(self.backbone.widths, width, LastLevelMaxPool(), nn.BatchNorm2d)
        level_count, hidden_size = len(_STRIDES) + 1, min(1024, 8 * width)
        # Only the RPN and the ROI heads are used: `Network` normalizes and pads, and images are not resized.
        features = nn.Identity()
        features.out_channels = width  # type: ignore[assignment]
        model = FasterRCNN(
            features,
            rpn_anchor_generator=AnchorGenerator(
                [(anchor << level,) for level in range(level_count)], [_ASPECT_RATIOS] * level_count
            ),
            rpn_head=_ProposalHead(width, len(_ASPECT_RATIOS)),
            rpn_pre_nms_top_n_train=proposals,
            rpn_pre_nms_top_n_test=proposals,
            rpn_post_nms_top_n_train=proposals,
            rpn_post_nms_top_n_test=proposals,
            box_roi_pool=_create_roi_pooler(anchor),
            box_head=TwoMLPHead(width * _ROI_SIZE**2, hidden_size),
            box_predictor=_Predictor(hidden_size, num_labels + 1),
            box_batch_size_per_image=max(16, proposals // 4),
        )
        self.rpn, self.roi_heads = model.rpn, model.roi_heads

    @override
    def get_resolved_options(self) -> dict[str, int]:
        return self.options

    def compute_losses(self, images: Tensor, targets: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Compute the four losses of a batch, in training mode. Each target contains `boxes` and `labels`."""
        return self._run_stages(images, [target | {"labels": target["labels"] + 1} for target in targets])[1]

    @override
    def detect_objects(self, image: Tensor) -> dict[str, Tensor]:
        check_limit(image[0].numel(), _MAX_PIXELS, "pixels to detect in", "Split the image, or set max_side.")
        detections = self._run_stages(image[None], None)[0][0]
        return detections | {"labels": detections["labels"] - 1}

    def _run_stages(
        self, images: Tensor, targets: list[dict[str, Tensor]] | None
    ) -> tuple[list[dict[str, Tensor]], dict[str, Tensor]]:
        padded = self.normalize_and_pad(images).contiguous(memory_format=torch.channels_last)
        feature_maps = self.pyramid(
            OrderedDict((str(level), tensor) for level, tensor in enumerate(self.backbone(padded)))
        )
        # Anchors inherit the features' dtype, and half precision cannot represent pixel coordinates.
        feature_maps = {level: tensor.float() for level, tensor in feature_maps.items()}
        sizes = [(images.shape[2], images.shape[3])] * len(images)
        proposals, rpn_losses = self.rpn(ImageList(padded, sizes), feature_maps, targets)
        detections, roi_losses = self.roi_heads(feature_maps, proposals, sizes, targets)
        return detections, rpn_losses | roi_losses


def _create_roi_pooler(anchor: int) -> MultiScaleRoIAlign:
    pooler = MultiScaleRoIAlign([*map(str, range(len(_STRIDES)))], _ROI_SIZE, sampling_ratio=2)
    # By default the pooler infers the strides from the first image, incorrectly if that is mostly padding.
    pooler.scales = [1 / stride for stride in _STRIDES]
    pooler.map_levels = LevelMapper(2, 5, canonical_scale=7 * anchor)
    return pooler


class _ProposalHead(RPNHead):
    @override
    def forward(self, feature_maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, box_deltas = super().forward(feature_maps)
        return [tensor.float() for tensor in logits], [tensor.float() for tensor in box_deltas]


class _Predictor(FastRCNNPredictor):
    @override
    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        logits, box_deltas = super().forward(features)
        return logits.float(), box_deltas.float()
