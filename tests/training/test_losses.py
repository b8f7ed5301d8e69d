import torch
from torch.nn import functional as F

from crispseg.training.crops import UNLABELED
from crispseg.training.losses import LOSSES


def test_losses_match_reference_definitions():
    torch.manual_seed(0)
    logits, labels = 3 * torch.randn(2, 4, 9, 7), torch.randint(-2, 3, (2, 9, 7))
    logits += 6 * F.one_hot(labels.clamp(min=0), 4).movedim(-1, 1)
    rows, truth = logits.movedim(1, -1)[labels >= 0], labels[labels >= 0]
    pixel_losses, probs = F.cross_entropy(rows, truth, reduction="none"), rows.softmax(1)
    dice = [2 * probs[truth == c, c].sum() / (probs[:, c].sum() + (truth == c).sum()) for c in range(3)]
    expected = {
        "cross-entropy": pixel_losses.mean(),
        "summed": pixel_losses.sum() / 2,
        "ohem": pixel_losses[(-pixel_losses).exp() < 0.7].mean(),
        "dice": pixel_losses.mean() + 1 - sum(dice) / 3,
    }
    torch.testing.assert_close({name: loss(logits, labels) for name, loss in LOSSES.items()}, expected)
    assert all(loss(logits, torch.full_like(labels, UNLABELED)) == 0 for loss in LOSSES.values())
