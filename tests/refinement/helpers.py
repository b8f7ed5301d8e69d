import numpy as np
import torch

from tests.refiner.helpers import create_coarse_logits, create_regions


def create_region_batch(image_count, shape=(64, 80), label_count=5):
    """Return (B, 3, H, W) images of regions, coarse logits, and their hard labels. Fewer labels occur in the first."""
    scenes = [create_regions(shape, min(3 + seed, label_count), seed) for seed in range(image_count)]
    images = torch.tensor(np.stack([image for image, _ in scenes])).permute(0, 3, 1, 2).contiguous()
    logits = 4 + torch.tensor(np.stack([create_coarse_logits(truth, 8, label_count) for _, truth in scenes]))
    return images, logits, torch.nn.functional.interpolate(logits, shape, mode="bilinear").argmax(1)
