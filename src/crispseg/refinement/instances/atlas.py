"""Packing many small crops into a few images, so that the fixed cost of a refinement is paid once for each image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from crispseg.core.arrays import DeviceArray
from crispseg.core.guide_image import GuideImage
from crispseg.refiner.network import ALIGNMENT
from crispseg.utils.types import Shape, Window

_MAX_SIDE = 11 * ALIGNMENT
_GAP = 4
"""The nodata pixels between two crops, and the multiple to which their positions are rounded."""


class Atlas(NamedTuple):
    """The layout of an image that holds crops, with nodata between them."""

    shape: Shape
    tiles: dict[int, Window]
    """The window of each crop, by the crop's index."""

    @classmethod
    def from_crop(cls, index: int, shape: Shape) -> Atlas:
        return cls(shape, {index: tuple(slice(0, size) for size in shape)})

    def paste_crops(self, crops: Sequence[DeviceArray]) -> DeviceArray:
        """Paste one crop for each tile into a new array. Trailing axes are kept."""
        first = crops[0]
        shape = (*self.shape, *first.shape[len(self.shape) :])
        output = np.zeros(shape, first.dtype)
        for tile, crop in zip(self.tiles.values(), crops, strict=True):
            output[tile] = crop
        return output

    def paste_image(self, image: GuideImage, windows: Sequence[Window]) -> GuideImage:
        """Create the atlas's image from one window of `image` for each tile."""
        colors = image.colors.reshape(*image.shape, -1)
        valid = np.broadcast_to(np.float32(1), image.shape) if image.valid is None else image.valid.reshape(image.shape)
        atlas_valid = self.paste_crops([valid[window] for window in windows]).ravel()
        atlas_colors = self.paste_crops([colors[window] for window in windows]).reshape(prod(self.shape), -1)
        return replace(image, shape=self.shape, colors=atlas_colors, valid=None if atlas_valid.all() else atlas_valid)


def pack_crops(shapes: dict[int, Shape]) -> Iterator[Atlas]:
    """Pack 2-D crops of these `shapes` in rows of decreasing height. Crops of equal shape keep their order."""
    sizes = {index: [size + _GAP + -size % _GAP for size in shape] for index, shape in shapes.items()}
    pending = sorted(shapes, key=shapes.__getitem__)
    while pending:
        area, widest = sum(prod(sizes[index]) for index in pending), max(sizes[index][1] for index in pending)
        max_width = max(widest, min(_MAX_SIDE, _round_up(int(sqrt(area)))) + _GAP)
        tiles: dict[int, Window] = {}
        top = bottom = left = 0
        while pending:
            height, width = sizes[pending[-1]]
            if left + width > max_width:
                top, left = bottom, 0
            if tiles and not left and top + height > _MAX_SIDE + _GAP:
                break
            index = pending.pop()
            tiles[index] = (slice(top, top + shapes[index][0]), slice(left, left + shapes[index][1]))
            bottom, left = max(bottom, top + height), left + width
        yield Atlas(tuple(_round_up(max(tile[axis].stop for tile in tiles.values())) for axis in (0, 1)), tiles)


def _round_up(size: int) -> int:
    return size + -size % ALIGNMENT
