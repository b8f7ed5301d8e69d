"""Random crops. A batch depends only on the seed and the step, so resuming needs no sampler state."""

import math
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.data import Dataset
from crispseg.segmenter.inputs import Preprocessing, as_channels_last
from crispseg.segmenter.masks import resize_labels
from crispseg.training.config import TrainConfig
from crispseg.training.preparation import read_sample

UNLABELED, PADDING = -1, -2


class CropTransform(NamedTuple):
    """The source of a crop. `top`, `left`, `bottom` and `right` are fractions of the image's size."""

    image_index: float
    top: float
    left: float
    bottom: float
    right: float
    height: float  # the crop's size without padding
    width: float
    flipped: float


class CropBatch(NamedTuple):
    """One crop, or a batch of crops stacked along a first axis."""

    images: Tensor  # (C, h, w) in 0..1
    labels: Tensor  # (h, w) int64: a class id, UNLABELED or PADDING
    diagonals: Tensor  # the diagonal of the full image, in crop pixels
    transforms: Tensor  # the fields of a CropTransform


def prepare_mask(mask: np.ndarray, ignore: int, shape: tuple[int, ...]) -> np.ndarray:
    """Resize `mask` to `shape`, convert it to a signed dtype, and replace `ignore` with UNLABELED."""
    mask = resize_labels(mask, shape)
    signed = mask.astype(np.int16 if ignore < 2**15 else np.int32)
    signed[mask == ignore] = UNLABELED
    return signed


@lru_cache(maxsize=4)
def _get_epoch_order(seed: int, epoch: int, image_count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(image_count)


class CropLoader:
    """Samples augmented crops from a data set, and caches the decoded images. It is thread-safe."""

    def __init__(
        self,
        dataset: Dataset,
        config: TrainConfig,
        preprocessing: Preprocessing,
        channels: int,
        rank: int = 0,
        process_count: int = 1,
    ) -> None:
        self.dataset, self.config, self.preprocessing, self.channels = dataset, config, preprocessing, channels
        self.batch_indices = range(rank, config.batch_size, process_count)
        self.cache: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.cached_bytes, self.cache_lock = 0, Lock()

    def load_batch(self, step: int) -> CropBatch:
        """Return this process's part of the batch of `step`."""
        crops = [self._sample_crop(step * self.config.batch_size + batch_index) for batch_index in self.batch_indices]
        images, *others = (torch.stack(tensors) for tensors in zip(*crops, strict=True))
        return CropBatch(images.contiguous(memory_format=torch.channels_last), *others)

    def _load_sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the image at the network's input scale, as uint8 or as floats in 0..1, and its mask."""
        if index in self.cache:
            return self.cache[index]
        sample = read_sample(self.dataset, index)
        image = as_channels_last(sample.image, self.channels)
        if image.dtype != np.uint8 or self.preprocessing.compute_input_shape(image.shape[:2]) != image.shape[:2]:
            values = self.preprocessing.to_tensor(image, self.channels).permute(1, 2, 0).numpy()
            image = (values * 255).round().clip(0, 255).astype(np.uint8) if image.dtype == np.uint8 else values
        mask = prepare_mask(sample.mask, self.dataset.labels.ignore, image.shape[:2])
        with self.cache_lock:
            cached_bytes = self.cached_bytes + image.nbytes + mask.nbytes
            if index not in self.cache and cached_bytes <= self.config.cache_gb * 2**30:
                self.cache[index], self.cached_bytes = (image, mask), cached_bytes
        return image, mask

    def _sample_crop(self, crop_index: int) -> CropBatch:
        config = self.config
        epoch, offset = divmod(crop_index, len(self.dataset))
        index = int(_get_epoch_order(config.seed, epoch, len(self.dataset))[offset])
        image, mask = self._load_sample(index)
        rng = np.random.default_rng([config.seed, 1, crop_index])
        zoom = math.exp(rng.uniform(*np.log(config.scale)))
        box_shape = [
            min(length, max(1, round(side / zoom))) for side, length in zip(config.crop, mask.shape, strict=True)
        ]
        box = _sample_box(mask, box_shape, rng, is_class_balanced=rng.random() < config.rare_crops)
        # An image that is smaller than the crop keeps its zoom factor, and is padded.
        shape = tuple(
            min(crop_size, max(1, round(side * zoom))) if side == length else crop_size
            for side, crop_size, length in zip(box_shape, config.crop, mask.shape, strict=True)
        )

        # Resizing and flipping are several times faster on uint8 than on floats.
        pixels = torch.from_numpy(image[box].copy())[None].permute(0, 3, 1, 2)
        pixels = F.interpolate(pixels, shape, mode="bilinear")[0].contiguous()
        labels = torch.from_numpy(resize_labels(mask[box], shape))
        if flipped := config.flip and rng.random() < 0.5:
            pixels, labels = pixels.flip(-1), labels.flip(-1)
        pixels = pixels.float().div_(255) if image.dtype == np.uint8 else pixels
        if config.jitter:
            limits = (0, 1) if image.dtype == np.uint8 else (min(0, pixels.min().item()), max(1, pixels.max().item()))
            pixels = _jitter_colors(pixels, config.jitter, rng).clamp_(*limits)
        if shape != config.crop:
            padding = (0, config.crop[1] - shape[1], 0, config.crop[0] - shape[0])
            pixels, labels = F.pad(pixels, padding, mode="replicate"), F.pad(labels, padding, value=PADDING)
        edges = np.divide([[side.start for side in box], [side.stop for side in box]], mask.shape)
        return CropBatch(
            pixels.expand(self.channels, -1, -1),
            labels.long(),
            torch.tensor(zoom * math.hypot(*mask.shape)),
            torch.tensor([index, *edges.flat, *shape, flipped], dtype=torch.float32),
        )


def _sample_box(
    mask: np.ndarray, box_shape: list[int], rng: np.random.Generator, *, is_class_balanced: bool
) -> tuple[slice, ...]:
    """Sample a box of `box_shape` that contains a random pixel, which keeps image borders from being undersampled."""
    points = rng.integers(mask.shape, size=(4096 if is_class_balanced else 1, 2))
    point_labels = mask[points[:, 0], points[:, 1]]
    classes = np.unique(point_labels[point_labels >= 0])
    point = points[np.argmax(point_labels == rng.choice(classes))] if len(classes) else points[0]
    starts = np.clip(point - rng.integers(box_shape), 0, np.subtract(mask.shape, box_shape))
    return tuple(slice(start, start + side) for start, side in zip(starts, box_shape, strict=True))


def _jitter_colors(pixels: Tensor, amount: float, rng: np.random.Generator) -> Tensor:
    """Randomize brightness, contrast and saturation, for any number of channels."""
    brightness, contrast, saturation = rng.uniform(1 - amount, 1 + amount, 3).tolist()
    gray, gain = pixels.mean(0), brightness * contrast
    offset = (brightness - gain) * gray.mean().item()
    return gray.mul_(gain * (1 - saturation)).add_(offset).add(pixels, alpha=gain * saturation)
