"""Losses on (B, L, H, W) logits and (B, H, W) int64 labels. Pixels with negative labels are ignored."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def _gather_target_log_probs(log_probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each pixel's log-probability of its target class, 0 if it is unlabeled, and the mask of labeled pixels."""
    is_labeled = labels >= 0
    return log_probs.gather(1, labels.clamp(min=0)[:, None])[:, 0] * is_labeled, is_labeled


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the mean cross-entropy of the labeled pixels, or 0 for a batch without any."""
    target_log_probs, is_labeled = _gather_target_log_probs(logits.log_softmax(1), labels)
    return -target_log_probs.sum() / is_labeled.sum().clamp(min=1)


def compute_summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the cross-entropy summed over each image, which the original FCN's learning rates assume."""
    return -_gather_target_log_probs(logits.log_softmax(1), labels)[0].sum() / len(labels)


def compute_ohem_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Online hard example mining: cross-entropy where the target probability is below 0.7, on 1/16 or more pixels."""
    target_log_probs, is_labeled = _gather_target_log_probs(logits.log_softmax(1), labels)
    target_log_probs = target_log_probs[is_labeled]
    hard_pixel_count = max(int((target_log_probs.exp() < 0.7).sum()), -(-len(target_log_probs) // 16))
    return -target_log_probs.topk(hard_pixel_count, largest=False, sorted=False).values.sum() / max(1, hard_pixel_count)


def compute_dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute cross-entropy plus soft Dice, which weights the classes in the batch equally, like mean IoU."""
    log_probs = logits.log_softmax(1)
    target_log_probs, is_labeled = _gather_target_log_probs(log_probs, labels)
    weights = is_labeled.to(logits.dtype)
    classes, zeros = labels.clamp(min=0).flatten(), logits.new_zeros(logits.shape[1])
    intersection = zeros.scatter_add(0, classes, (target_log_probs.exp() * weights).flatten())
    target_area = zeros.scatter_add(0, classes, weights.flatten())
    predicted_area = torch.einsum("blp,bp->bl", log_probs.exp().flatten(2), weights.flatten(1)).sum(0)
    is_present = target_area > 0
    dice_losses = (1 - 2 * intersection / (predicted_area + target_area).clamp(min=1)) * is_present
    return -target_log_probs.sum() / is_labeled.sum().clamp(min=1) + dice_losses.sum() / is_present.sum().clamp(min=1)


LOSSES: dict[str, Loss] = {
    "dice": compute_dice_loss,
    "cross-entropy": compute_cross_entropy,
    "ohem": compute_ohem_loss,
    "summed": compute_summed_loss,
}
