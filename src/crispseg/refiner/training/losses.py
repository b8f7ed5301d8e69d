"""The losses of the refiner and of the error estimator."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from crispseg.refiner import network
from crispseg.refiner.guide import Guide, create_guide, pool_planes
from crispseg.refiner.tensor_ops import TensorOps
from crispseg.refiner.training.degradation import Samples

_PATCH_COUNT = 3
NOISE_COUNT = 3 + _PATCH_COUNT
"""How many uniform random values the losses need for each sample."""
_DICE_WEIGHT, _LENGTH_WEIGHT = 0.45, 0.8


def prepare_samples(samples: Samples, noise: Tensor) -> tuple[list[Guide], list[Tensor], Tensor]:
    """Create the arguments of `run_stages`.

    The error is perturbed, as the estimator's is, and exact masks are presented as slightly wrong.
    """
    errors = samples.errors.flatten()
    log_errors = errors.clamp(0.25, 10).log() + 1.1 * (noise[:, 0] - noise[:, 1])
    guides = network.build_pyramid(_create_guide(samples.images, samples.coverage))
    inputs = network.pool_margins(samples.margins[:, 0], guides)
    return guides, inputs, torch.where(errors > 0, log_errors, 1.9 * noise[:, 0] - 1.4)


def compute_refiner_loss(ops: TensorOps, weights: network.Weights, samples: Samples, noise: Tensor) -> Tensor:
    """Sum the losses of the stages. The last one costs the most and needs the least context, so it gets a crop."""
    guides, inputs, log_errors = prepare_samples(samples, noise)
    coarse, middle = network.run_stages(ops, weights, guides, inputs, log_errors, network.STAGES[:-1])
    local_mean = F.avg_pool2d(
        F.avg_pool2d(samples.masks, (9, 1), 1, (4, 0), False, False), (1, 9), 1, (0, 4), False, False
    )
    targets = torch.cat([samples.masks, samples.coverage, (local_mean * (1 - local_mean) > 1e-3).float()], 1)
    half_targets = pool_planes(targets)
    losses = 0.4 * _compute_mask_loss(coarse, pool_planes(half_targets)) + 0.7 * _compute_mask_loss(
        middle, half_targets
    )

    uncertainty = (-middle.detach().abs()).exp() * guides[1].coverage
    planes = torch.cat([targets, ops.upsample(middle)[:, None], samples.margins, samples.images], 1)
    crops = _sample_patches(planes, uncertainty, noise[:, 2:3], planes.shape[-1] // 2)
    targets, guide = crops[:, :3].detach(), _create_guide(crops[:, 5:].detach(), crops[:, 1:2].detach())
    fine = network.run_stage(ops, weights, network.STAGES[-1], guide, crops[:, 3], crops[:, 4].detach(), log_errors)
    losses = losses + 0.5 * (_compute_mask_loss(fine, targets) + _LENGTH_WEIGHT * _compute_length_loss(fine, targets))
    # Without these weights, the samples whose errors cannot be corrected would dominate the gradient.
    return (losses * 2 * (samples.errors.flatten() + 1).rsqrt()).mean()


def compute_estimator_loss(ops: TensorOps, weights: network.Weights, samples: Samples, noise: Tensor) -> Tensor:
    """Classify masks as exact and regress the log error of the others, from patches on their boundaries."""
    margins, errors = samples.margins, samples.errors.flatten()
    is_boundary = F.max_pool2d(margins, 4, 2, 1).minimum(F.max_pool2d(-margins, 4, 2, 1)) > 0
    # The least certain cells serve where there is no boundary.
    density = (is_boundary + 1e-4 * (-pool_planes(margins).abs()).exp()) * (pool_planes(samples.coverage) == 1)
    quantiles = (torch.arange(_PATCH_COUNT, device=noise.device) + noise[:, 3:]) / _PATCH_COUNT
    planes = torch.cat([margins, samples.coverage, samples.images], 1)
    patches = _sample_patches(planes, density, quantiles, network.PATCH_SIZE)
    descriptors = network.describe_patches(ops, weights, _create_guide(patches[:, 2:], patches[:, 1:2]), patches[:, 0])
    exact_logits, log_errors = network.predict_error(weights, descriptors.unflatten(0, (-1, _PATCH_COUNT)).mean(1)).T
    regression = F.smooth_l1_loss(log_errors, errors.clamp(0.25, 10).log(), reduction="none", beta=0.3) * (errors > 0)
    return 0.5 * regression.mean() + F.binary_cross_entropy_with_logits(exact_logits, (errors == 0).float())


def _create_guide(images: Tensor, coverage: Tensor) -> Guide:
    return create_guide(images / images.shape[1] ** 0.5, coverage[:, 0])


def _sample_patches(planes: Tensor, density: Tensor, quantiles: Tensor, patch_size: int) -> Tensor:
    """Cut (B * n, C, patch_size, patch_size) patches at the (B, n) `quantiles` of a half-resolution `density`."""
    size, cumulative = planes.shape[-1], (density + 1e-12).flatten(1).cumsum(1)
    cells = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])
    offsets = torch.arange(patch_size, device=planes.device)
    rows, columns = (
        (2 * center - patch_size // 2).clamp(0, size - patch_size)[..., None] + offsets
        for center in (cells // (size // 2), cells % (size // 2))
    )
    pixels = (rows[..., None] * size + columns[..., None, :]).flatten(1)
    patches = planes.flatten(2).gather(2, pixels[:, None].expand(-1, planes.shape[1], -1))
    return patches.unflatten(2, (-1, patch_size, patch_size)).transpose(1, 2).flatten(0, 1)


def _compute_mask_loss(margins: Tensor, targets: Tensor) -> Tensor:
    """Compute each sample's cross-entropy, weighted toward the true boundary, plus the Dice loss of both sides."""
    masks, coverage, trimap = targets.unbind(1)
    cross_entropy = F.binary_cross_entropy_with_logits(margins, masks, reduction="none") * coverage * (0.5 + 2 * trimap)
    probability = margins.sigmoid()
    overlap, area, total = (
        (values * coverage).mean((1, 2)) for values in (probability * masks, probability + masks, 2)
    )
    wrong = area - 2 * overlap
    return cross_entropy.mean((1, 2)) + _DICE_WEIGHT * (wrong / (area + 0.004) + wrong / (total - area + 0.004))


def _compute_length_loss(margins: Tensor, targets: Tensor) -> Tensor:
    """Penalize specks, holes and ragged outlines. Length costs less near the true boundary, so thin parts survive."""
    _, coverage, trimap = targets.unbind(1)
    masks, costs = (4 * margins).sigmoid(), coverage * (1 - 0.7 * trimap)
    vertical = masks.diff(dim=1).abs() * costs[:, 1:] * coverage[:, :-1]
    horizontal = masks.diff(dim=2).abs() * costs[:, :, 1:] * coverage[:, :, :-1]
    return vertical.mean((1, 2)) + horizontal.mean((1, 2))
