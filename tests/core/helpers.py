"""Synthetic images and model outputs."""

import numpy as np
from scipy.ndimage import gaussian_filter

from crispseg.refinement import upsample_scores

COLORS = np.array([[40, 60, 200], [220, 50, 40], [60, 180, 70], [230, 220, 60]])


def create_disc(shape, center, radius):
    """Return the mask of a disc, or of a ball if `shape` has three axes."""
    axes = np.ogrid[tuple(slice(size) for size in shape)]
    return sum((axis - position) ** 2 for axis, position in zip(axes, center, strict=True)) < radius**2


def create_image(truth):
    """Return a noisy uint8 RGB image with one color per label."""
    noise = np.random.default_rng(0).integers(-4, 5, (*truth.shape, 3))
    return (COLORS[truth.astype(np.uint8)] + noise).astype(np.uint8)


def create_logits(mask, sigma=1.5):
    """Return sigmoid logits in -6..6 that cross 0 at the boundary of `mask`."""
    return 12 * gaussian_filter(mask.astype(np.float32), sigma) - 6


def create_probabilities(mask, sigma=1.5):
    return 1 / (1 + np.exp(-create_logits(mask, sigma)))


def create_disc_scene(shape=(72, 128)):
    """Return an image of four discs that no flip maps onto each other, and its mask."""
    centers = np.array([(0.18, 0.14), (0.8, 0.33), (0.2, 0.62), (0.55, 0.9)]) * shape
    truth = np.any([create_disc(shape, center, min(shape) / 8) for center in centers], axis=0)
    return create_image(truth), truth


def create_instance_scene():
    """Return an image of three discs, its instance ids with 0 for the background, and the three masks."""
    masks = np.stack([create_disc((60, 96), center, 11) for center in ((16, 18), (42, 46), (20, 76))])
    truth = np.where(masks.any(0), masks.argmax(0) + 1, 0)
    return create_image(truth), truth, masks


def create_padded_logits(truth, content_shape, padding=((0, 0), (0, 0))):
    """Return noisy two-class logits for `truth`, resized to `content_shape` and padded with background."""
    plane = create_logits(np.pad(upsample_scores(truth[None], content_shape)[0], padding), sigma=0.7)
    plane += gaussian_filter(np.random.default_rng(1).normal(size=plane.shape), 2)
    return np.stack([-plane / 2, plane / 2])


def compute_iou(prediction, truth):
    return (prediction & truth).sum() / (prediction | truth).sum()
