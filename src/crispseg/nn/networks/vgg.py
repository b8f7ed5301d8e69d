"""VGG16 as a backbone of FCN."""

from collections.abc import Sequence
from typing import override

from torch import Tensor, nn

from crispseg.nn.networks.backbones import VGG16_BN, Pyramid, create_timm_model
from crispseg.nn.networks.base import Network

_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
"""The width and the convolution count of each block."""
_CLASSIFIER_WIDTH = 4096


class VggPyramid(nn.Module):
    """Extracts VGG16's feature maps after each pooling layer, as FCN requires. timm extracts them before it.

    With `classifier`, the map at stride 32 is that of fc7: fc6 and fc7 are applied as convolutions (Long et al. 2015).
    fc6 is padded, so each cell holds the classifier's features of the 7 x 7 cells centered on it.
    """

    size_multiple = Network.size_multiple

    def __init__(
        self, name: str, strides: Sequence[int], *, pretrained: bool, channels: int, classifier: bool = False
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        in_channels = channels
        for width, depth in _BLOCKS:
            for _ in range(depth):
                norms = [nn.BatchNorm2d(width)] if name == VGG16_BN else []
                layers += [nn.Conv2d(in_channels, width, 3, padding=1), *norms, nn.ReLU(inplace=True)]
                in_channels = width
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers)
        self.classifier = ConvolutionalClassifier(in_channels) if classifier else nn.Identity()
        widths = [*(width for width, _ in _BLOCKS[:-1]), _CLASSIFIER_WIDTH if classifier else in_channels]
        self.feature_indices = [stride.bit_length() - 2 for stride in strides]
        self.widths = [widths[index] for index in self.feature_indices]
        if pretrained:
            source = create_timm_model(name, pretrained=True, channels=channels)
            self.features.load_state_dict(source.features.state_dict())
            if classifier:
                self.classifier.load_state_dict(source.pre_logits.state_dict())
        elif name != VGG16_BN:
            self.apply(_initialize_convolution)

    @override
    def forward(self, images: Tensor) -> list[Tensor]:
        pooled = []
        for layer in self.features:
            images = layer(images)
            if isinstance(layer, nn.MaxPool2d):
                pooled.append(images)
        pooled[-1] = self.classifier(pooled[-1])
        return [pooled[index] for index in self.feature_indices]


class ConvolutionalClassifier(nn.Module):
    """VGG16's fc6 and fc7, under timm's names for them."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(in_channels, _CLASSIFIER_WIDTH, 7, padding=3)
        self.fc2 = nn.Conv2d(_CLASSIFIER_WIDTH, _CLASSIFIER_WIDTH, 1)
        self.dropout = nn.Dropout(0.5)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return self.dropout(self.fc2(self.dropout(self.fc1(features).relu())).relu())


def _initialize_convolution(layer: nn.Module) -> None:
    """Apply He initialization. With torch's default, the signal vanishes in 15 layers without normalization."""
    if isinstance(layer, nn.Conv2d) and layer.bias is not None:
        layer.weight.data.mul_(6**0.5)  # The default is uniform with a variance of 1 / (3 * fan_in).
        nn.init.zeros_(layer.bias)


def create_pyramid(
    name: str, strides: Sequence[int], *, pretrained: bool, channels: int, optional: Sequence[int] = ()
) -> Pyramid | VggPyramid:
    if name == VGG16_BN:
        return VggPyramid(name, [*strides, *optional], pretrained=pretrained, channels=channels)
    return Pyramid(name, strides, pretrained=pretrained, channels=channels, optional=optional)
