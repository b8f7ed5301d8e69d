"""The base class of detector networks."""

from typing import override

from torch import Tensor

from crispseg.nn.networks.base import Network


class DetectorNetwork(Network):
    """Detects objects in images with values in 0..1. `spec.num_labels` is the number of class ids."""

    def detect_objects(self, image: Tensor) -> dict[str, Tensor]:
        """Return `boxes` in pixels, `labels`, `scores` and optionally (n, H, W) `masks` for a (C, H, W) image."""
        raise NotImplementedError

    @override
    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:  # type: ignore[override]
        return [self.detect_objects(image) for image in images]
