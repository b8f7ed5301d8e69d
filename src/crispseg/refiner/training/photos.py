"""Random crops of photos and of their segmentations."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from skimage.segmentation import felzenszwalb
from torch import Tensor
from torch.nn import functional as F

from crispseg.refiner.training.random_fields import RandomFields


def segment_photos(photos: Sequence[NDArray[np.float32]]) -> list[NDArray[np.int64]]:
    """Segment unlabeled (H, W, C) photos into regions that follow their real edges (Felzenszwalb and Huttenlocher)."""
    with ThreadPoolExecutor() as executor:
        return list(executor.map(lambda photo: felzenszwalb(photo, 250, 0.7, 120), photos))


class PhotoBank:
    """Photos of any sizes, (H, W, C) in 0..1, with a non-negative (H, W) segment id for each pixel."""

    def __init__(
        self, photos: Sequence[NDArray[np.float32]], segments: Sequence[NDArray[np.integer]], device: torch.device
    ) -> None:
        self._colors = torch.from_numpy(np.concatenate([photo.reshape(-1, photo.shape[2]) for photo in photos]))
        self._segments = torch.from_numpy(np.concatenate([ids.ravel() for ids in segments]).astype(np.int32))
        self._colors, self._segments = self._colors.to(device), self._segments.to(device)
        self._shapes = torch.tensor([photo.shape[:2] for photo in photos], device=device)
        self._starts = F.pad(self._shapes.prod(1).cumsum(0), (1, -1))
        self.channel_count, self.segment_count = photos[0].shape[2], int(self._segments.max()) + 1

    def sample_crops(self, random: RandomFields, step: Tensor) -> tuple[Tensor, Tensor]:
        """Sample rotated crops at `step` photo pixels for each pixel, and their segment ids. Photos are mirrored."""
        index = (random.sample_uniform(0, len(self._shapes)).long()).clamp(max=len(self._shapes) - 1)
        height, width = self._shapes[index].unbind(-1)
        x, y = (
            (size - 1) - ((axis * step + random.sample_uniform(0.2, 0.8) * size) % (2 * size - 2) - (size - 1)).abs()
            for axis, size in zip(random.sample_coordinates(0.6, 0), (width, height), strict=True)
        )
        left, top = x.long().minimum(width - 2), y.long().minimum(height - 2)
        corner = self._starts[index] + top * width + left

        def interpolate_row(pixels: Tensor) -> Tensor:
            return self._colors[pixels].lerp(self._colors[pixels + 1], (x - left)[..., None])

        colors = interpolate_row(corner).lerp(interpolate_row(corner + width), (y - top)[..., None])
        nearest = corner + (y - top).round().long() * width + (x - left).round().long()
        return colors[:, 0].permute(0, 3, 1, 2).contiguous(), self._segments[nearest].long()
