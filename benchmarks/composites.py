"""Composites with a known alpha matte, from pairs of photos."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

_SUPERSAMPLING = 3


class Composite(NamedTuple):
    image: np.ndarray
    alpha: np.ndarray
    foreground: np.ndarray


def create_alpha(shape: tuple[int, int], edge: str, rng: np.random.Generator) -> np.ndarray:
    """Draw a star-shaped object whose `edge` is "sharp", "blurred" or "hair". Lengths scale with `shape`."""
    scale, center = max(shape) / 480, np.array(shape[::-1]) / 2
    angles = np.linspace(0, 2 * np.pi, 720, endpoint=False)
    harmonics = sum(rng.normal(0, 0.12 / k) * np.cos(k * angles + rng.uniform(0, 7)) for k in range(2, 12))
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outline = center + 0.6 * center * (1 + harmonics[:, None]) * directions
    canvas = Image.new("L", (_SUPERSAMPLING * shape[1], _SUPERSAMPLING * shape[0]))
    draw = ImageDraw.Draw(canvas)
    draw.polygon((_SUPERSAMPLING * outline).ravel().tolist(), 255)
    for index in rng.integers(len(outline), size=900 if edge == "hair" else 0):
        headings = angles[index] + np.cumsum(rng.normal(0, 0.3, 6))
        steps = rng.uniform(0.5, 2.2) * scale * np.stack([np.cos(headings), np.sin(headings)], axis=1)
        strand = outline[index] - 2 * steps[0] + np.cumsum(steps, axis=0)
        draw.line((_SUPERSAMPLING * strand).ravel().tolist(), 255, round(2 * scale))
    alpha = np.asarray(canvas.reduce(_SUPERSAMPLING), np.float32) / 255
    return ndimage.gaussian_filter(alpha, scale * (rng.uniform(1.5, 4) if edge == "blurred" else 0.6)).clip(0, 1)


def create_composite(photos: Sequence[Image.Image], shape: tuple[int, int], edge: str, seed: int) -> Composite:
    """Blend two of `photos` through a random matte, and add sensor noise."""
    rng = np.random.default_rng(seed)
    foreground, background = (
        np.asarray(photos[index].convert("RGB").resize(shape[::-1], Image.Resampling.BICUBIC), np.float32)
        for index in rng.choice(len(photos), 2, replace=False)
    )
    alpha = create_alpha(shape, edge, rng)
    image = background + alpha[..., None] * (foreground - background) + rng.standard_normal((*shape, 3), np.float32)
    return Composite(image.round().clip(0, 255).astype(np.uint8), alpha, foreground)


def create_rough_mask(alpha: np.ndarray, stride: int) -> np.ndarray:
    """Threshold `alpha` at 1 / `stride` of its resolution, and upsample it with nearest-neighbor interpolation."""
    coarse = Image.fromarray(alpha).reduce(stride).resize(alpha.shape[::-1], Image.Resampling.NEAREST)
    return np.asarray(coarse) > 0.5
