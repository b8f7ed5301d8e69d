"""A guide image as 8-bit RGB, for the stages that take nothing else."""

import numpy as np
from numpy.typing import NDArray

from crispseg.core.guide_image import GuideImage


def convert_to_rgb_levels(image: GuideImage) -> NDArray[np.uint8]:
    """Return the first three channels as (*shape, 3), or the first one repeated. The result may be a view."""
    colors = image.colors[:, : 3 if image.colors.shape[1] >= 3 else 1]
    if colors.dtype != np.uint8:
        colors = np.rint(colors.clip(0, 255)).astype(np.uint8)
    return np.broadcast_to(colors, (len(colors), 3)).reshape(*image.shape, 3)
