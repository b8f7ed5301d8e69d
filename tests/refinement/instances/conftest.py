from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage


class Objects(NamedTuple):
    """A 120x200 photo of a disk, a star and a rectangle, with their true masks and boxes."""

    image: np.ndarray
    masks: np.ndarray
    boxes: np.ndarray

    @property
    def rough_masks(self):
        return np.roll(self.masks, (2, 3), (1, 2))

    def compute_ious(self, masks):
        masks = np.asarray(masks)
        return (masks & self.masks).sum(axis=(1, 2)) / (masks | self.masks).sum(axis=(1, 2))

    def create_box_probs(self, size):
        crops = [mask[y0:y1, x0:x1] for mask, (x0, y0, x1, y1) in zip(self.masks, self.boxes, strict=True)]
        return np.array([resize_plane(crop, (size, size)) for crop in crops])

    def create_letterboxed_probs(self, top):
        """Return 50x50 planes, in which the image's 30x50 cells start at row `top`."""
        cells = np.array([resize_plane(mask, (50, 30)) for mask in self.masks])
        return np.pad(cells, ((0, 0), (top, 20 - top), (0, 0)))


def resize_plane(plane, size):
    return np.array(Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BOX))


@pytest.fixture(scope="session")
def objects():
    y, x = np.mgrid[:120, :200]
    star = np.hypot(y - 62, x - 112) < 34 + 9 * np.cos(7 * np.arctan2(y - 62, x - 112))
    masks = np.array([np.hypot(y - 38, x - 34) < 25, star, (abs(y - 88) < 22) & (abs(x - 177) < 14)])
    colors = np.array([[90, 110, 100], [230, 60, 50], [240, 220, 70], [40, 50, 220]])
    image = colors[(masks * np.arange(1, 4)[:, None, None]).sum(axis=0)]
    image = (image + np.random.default_rng(0).integers(-6, 7, image.shape)).astype(np.uint8)
    windows = [ndimage.find_objects(mask.view(np.uint8))[0] for mask in masks]
    boxes = np.array([[columns.start, rows.start, columns.stop, rows.stop] for rows, columns in windows])
    for array in (image, masks, boxes):
        array.flags.writeable = False
    return Objects(image, masks, boxes)
