"""Scenes and weights for the refiner's tests."""

import numpy as np
from scipy import ndimage

from crispseg.refiner.network import list_layers


def create_regions(shape=(128, 160), label_count=4, seed=0):
    """Create an image of noisy flat regions, and its true mask."""
    random = np.random.default_rng(seed)
    truth = ndimage.gaussian_filter(random.normal(size=(label_count, *shape)), (0, 9, 9)).argmax(0)
    colors = random.permutation(np.linspace(30, 220, 3 * label_count)).reshape(label_count, 3)
    return (colors[truth] + random.normal(0, 5, (*shape, 3))).clip(0, 255).astype(np.uint8), truth.astype(np.uint8)


def create_disc(scale=1):
    """Create a (200 * scale, 300 * scale) image of a disc, and its true mask."""
    rows, columns = np.ogrid[: 200 * scale, : 300 * scale]
    truth = (np.hypot(rows - 100 * scale, columns - 140 * scale) < 50 * scale).astype(np.uint8)
    noise = np.random.default_rng(0).integers(9, size=(*truth.shape, 3), dtype=np.uint8)
    return np.array([[40, 60, 200], [220, 50, 40]], np.uint8)[truth] + noise, truth


def create_coarse_logits(truth, stride, label_count=4, noise=0.4):
    """Compute the noisy log fraction of each label in each cell."""
    planes = np.arange(label_count)[:, None, None] == truth
    fractions = planes.reshape(label_count, len(truth) // stride, stride, -1, stride).mean((2, 4))
    return (np.log(fractions + 0.01) + np.random.default_rng(1).normal(0, noise, fractions.shape)).astype(np.float32)


def create_random_weights():
    random = np.random.default_rng(0)
    return {
        name: random.normal(0, fan_in**-0.5, (fan_in + 1, output_count)).astype(np.float32)
        for name, fan_in, output_count in list_layers()
    }


def compute_iou(actual, expected):
    return np.count_nonzero(actual & expected) / np.count_nonzero(actual | expected)
