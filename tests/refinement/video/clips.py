"""Synthetic clips: a textured disk that moves over a textured background."""

import numpy as np
from scipy.ndimage import gaussian_filter


def create_texture(shape, seed, mean=128):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(*shape, 3)), (1.5, 1.5, 0))
    return (mean + 25 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def create_clip(frame_count=12, speed=3, seed=0, radius=14, shape=(64, 96), background_mean=80):
    """Return the (T, H, W, 3) frames and their (T, H, W) true masks."""
    rows, columns = np.indices(shape)
    disk = (rows - shape[0] // 2) ** 2 + (columns - 20) ** 2 < radius**2
    background, foreground = create_texture(shape, seed, background_mean), create_texture(shape, seed + 100, 180)
    masks = np.stack([np.roll(disk, speed * index, 1) for index in range(frame_count)])
    objects = np.stack([np.roll(foreground, speed * index, 1) for index in range(frame_count)])
    return np.where(masks[..., None], objects, background), masks


def jitter_masks(masks, seed=0):
    """Shift each mask by up to 3 pixels."""
    shifts = np.random.default_rng(seed).integers(-3, 4, (len(masks), 2))
    return np.stack([np.roll(mask, shift, (0, 1)) for mask, shift in zip(masks, shifts, strict=True)])
