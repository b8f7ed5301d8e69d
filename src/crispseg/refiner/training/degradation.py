"""Training samples: scenes whose masks are degraded as models and annotation tools degrade them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.refiner.features import MARGIN, MAX_MARGIN
from crispseg.refiner.training.photos import PhotoBank
from crispseg.refiner.training.random_fields import RandomFields
from crispseg.refiner.training.scenes import Scenes, sample_scenes
from crispseg.refiner.training.shapes import simplify_to_polygons


class Samples(NamedTuple):
    images: Tensor
    """(B, C, size, size) in 0..1, and 0 at pixels without data."""
    margins: Tensor
    """(B, 1, size, size), as are `masks` and `coverage`: the network's input."""
    masks: Tensor
    coverage: Tensor
    errors: Tensor
    """(B, 1, 1, 1): the mean boundary error in pixels, which is the wrong area divided by the boundary length."""


def generate_samples(random: RandomFields, photos: PhotoBank, photo_fraction: float) -> Samples:
    scenes = sample_scenes(random, photos, photo_fraction)
    masks, kind = scenes.masks, random.sample_uniform(0, 1)
    margins = _simulate_model(random, scenes)
    margins = torch.where(random.sample_flags(0.55), MARGIN * margins.sign(), margins)
    polygons = simplify_to_polygons(masks, random.sample_log_uniform(2, 6) * (kind < 0.09))
    for limit, degraded in [(0.4, _reduce_resolution(random, masks)), (0.29, _displace_masks(random, masks))]:
        margins = torch.where(kind < limit, degraded, margins)
    margins = torch.where(kind < 0.24, MARGIN * (2 * polygons - 1), margins)  # From 0.09 on, the masks are exact.
    images, margins, masks = _enlarge_samples(random, scenes.images, margins, masks, (kind >= 0.09) & (kind < 0.24))

    is_inverted = random.sample_flags(0.5)
    margins, masks = torch.where(is_inverted, -margins, margins), torch.where(is_inverted, 1 - masks, masks)
    coverage, predicted = _sample_coverage(random), (margins > 0).float()
    length = (_measure_boundary(masks) + _measure_boundary(predicted)) / 2
    errors = (predicted - masks).abs().sum((2, 3), keepdim=True) / (length + 20)
    is_unknown = (random.sample_noise(random.sample_log_uniform(2, 12)) > 1.4) & random.sample_flags(0.03)
    is_unknown |= ((random.blur(predicted, random.sample_uniform(1, 4)) - 0.5).abs() < 0.35) & random.sample_flags(0.02)
    margins = margins.clamp(-MAX_MARGIN, MAX_MARGIN) * ~(is_unknown & (errors > 0))
    return Samples((images * 255).round() / 255 * coverage, margins * coverage, masks, coverage, errors)


def _measure_boundary(masks: Tensor) -> Tensor:
    """Estimate the boundary length. The factor averages the staircase of the pixel grid over all directions."""
    return torch.pi / 4 * (masks.diff(dim=2).abs().sum((2, 3), True) + masks.diff(dim=3).abs().sum((2, 3), True))


def _normalize_margins(random: RandomFields, margins: Tensor) -> Tensor:
    """Scale the median to about `MARGIN`. A label of many is often much less certain than the image's median."""
    median = margins[:, :, ::3, ::3].abs().flatten(1).sort().values[:, (random.size // 3) ** 2 // 2].view(-1, 1, 1, 1)
    gain = torch.where(random.sample_flags(0.25), random.sample_uniform(0.3, 0.8), random.sample_uniform(0.75, 1.25))
    return margins * gain * MARGIN / median.clamp(min=0.3)


def _simulate_model(random: RandomFields, scenes: Scenes) -> Tensor:
    """Simulate a segmentation network's logits: strided, blurred, biased, noisy, and wrong about some objects."""
    stride = torch.where(random.sample_flags(0.5), random.sample_uniform(8, 20), random.sample_log_uniform(2, 8))
    pooling, linear, nearest = random.create_resampling(stride)
    context = (stride * random.sample_log_uniform(0.3, 1.2)).maximum(random.sample_log_uniform(1.5, 12))
    offsets = (
        random.sample_noise(random.sample_log_uniform(5, 20), 2) * (stride + context) * random.sample_uniform(0, 0.27)
    )
    masks = random.warp(scenes.masks, offsets + random.sample_normal(2) * random.sample_uniform(0, 0.08) * stride)
    masks = masks.lerp(random.blur(masks, context), random.sample_uniform(0, 0.9))
    fraction = (pooling @ masks @ pooling.mT).clamp(0, 1)
    # An exponent below 1 imitates class-balanced losses, which dilate small objects.
    fraction = fraction ** torch.where(random.sample_flags(0.4), random.sample_uniform(0.35, 1), 1)
    epsilon = random.sample_log_uniform(0.002, 0.08)
    logits = (fraction * (1 - 2 * epsilon) + epsilon).logit()
    logits = logits.lerp(-epsilon.logit() * (2 * fraction - 1), random.sample_uniform(-0.5, 0.8).clamp(min=0))

    images = scenes.images - scenes.images.mean((2, 3), keepdim=True)
    appearance = (images * random.sample_normal(images.shape[1])).sum(1, keepdim=True)
    appearance = appearance / (appearance.std((2, 3), keepdim=True) + 0.02)
    mistakes = scenes.confusion * random.sample_uniform(0, 1) ** 2 + 0.5 * appearance * random.sample_uniform(0, 1) ** 2
    mistakes = random.blur(mistakes, 0.7 * context)
    mistakes = mistakes + 0.8 * random.sample_noise(random.sample_log_uniform(5, 30)) * random.sample_uniform(0, 1)
    noise = random.sample_normal(1, random.size) * random.sample_uniform(0, 0.6) * (stride / 12).clamp(max=1)
    severity = -epsilon.logit() * random.sample_uniform(0.25, 1.2)
    logits = logits + severity * (pooling @ mistakes @ pooling.mT + noise + 0.25 * random.sample_normal())
    upsampling = torch.where(random.sample_flags(0.05), nearest, linear)
    margins = upsampling @ logits @ upsampling.mT
    # Upsampled probabilities, as opposed to logits.
    from_probabilities = (upsampling @ logits.sigmoid() @ upsampling.mT).logit(1e-6)
    return _normalize_margins(random, torch.where(random.sample_flags(0.1), from_probabilities, margins))


def _reduce_resolution(random: RandomFields, masks: Tensor) -> Tensor:
    """Simulate a correct mask that was stored at a low resolution."""
    pooling, linear, nearest = random.create_resampling(random.sample_log_uniform(2.5, 16))
    fraction = pooling @ masks @ pooling.mT
    upsampling = torch.where(random.sample_flags(0.2), nearest, linear)
    fraction = upsampling @ torch.where(random.sample_flags(0.2), fraction.round(), fraction) @ upsampling.mT
    soft = _normalize_margins(random, (0.99 * fraction + 0.005).logit())
    return torch.where(random.sample_flags(0.8), MARGIN * (2 * (fraction > 0.5) - 1), soft)


def _displace_masks(random: RandomFields, masks: Tensor) -> Tensor:
    """Simulate hard masks that are shifted, dilated, eroded or loosely drawn."""
    amplitude = random.sample_log_uniform(1.5, 7)
    offsets = random.sample_normal(2) * random.sample_flags(0.6) + random.sample_noise(20, 2) * random.sample_flags(0.4)
    masks = random.warp(masks, offsets * amplitude * 0.8)
    is_resized = random.sample_flags(0.4) | (offsets.abs().amax((1, 2, 3), keepdim=True) == 0)
    threshold = torch.where(
        random.sample_flags(0.65), random.sample_uniform(0.05, 0.25), random.sample_uniform(0.7, 0.9)
    )
    return MARGIN * (2 * torch.where(is_resized, random.blur(masks, amplitude) > threshold, masks > 0.5) - 1)


def _enlarge_samples(
    random: RandomFields, images: Tensor, margins: Tensor, masks: Tensor, is_exact: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Enlarge the center of some samples, so that the network tolerates a working scale that is too fine."""
    zoom = torch.where(random.sample_flags(0.12), random.sample_uniform(1.2, 3), 1)
    offsets = torch.cat(torch.broadcast_tensors(random.x * (1 / zoom - 1), random.y * (1 / zoom - 1)), 1)
    is_hard = (margins.abs() == MARGIN).all(2, keepdim=True).all(3, keepdim=True)
    planes = random.warp(torch.cat([margins, masks, images], 1), offsets)
    masks = (planes[:, 1:2] > 0.5).float()
    hard = MARGIN * (2 * torch.where(is_exact, masks, planes[:, :1] > 0) - 1)
    return planes[:, 2:], torch.where(is_hard, hard, planes[:, :1]), masks


def _sample_coverage(random: RandomFields) -> Tensor:
    """Sample padding at the image's sides, and nodata regions."""
    limits = random.size / 2 - F.relu(random.sample_uniform(-5, 1, 4)) * random.size / 4
    is_inside = (random.x < limits[:, :1]) & (-random.x < limits[:, 1:2])
    is_inside = is_inside & (random.y < limits[:, 2:3]) & (-random.y < limits[:, 3:])
    return (is_inside & ~((random.sample_noise(10) > 1.2) & random.sample_flags(0.04))).float()
