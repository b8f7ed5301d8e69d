"""What georeferencing says about the source of each image."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from crispseg.data import Dataset

_GEOREFERENCED_SUFFIXES = (".tif", ".tiff", ".jp2")


def find_adjacent_tiles(dataset: Dataset) -> Iterator[list[int]]:
    """Yield the sets of georeferenced images whose footprints touch or overlap.

    Equal footprints do not count, because tools often copy one transform to unrelated images.
    """
    boxes_by_crs: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for index, entry in enumerate(dataset.entries):
        raster = dataset.open_image(index) if entry.image_path.suffix.lower() in _GEOREFERENCED_SUFFIXES else None
        if raster is not None and (geometry := raster.geometry) is not None and geometry.crs is not None:
            corners = geometry.compute_corners(raster.shape[:2])[:, :2]
            margin = np.abs(geometry.affine[:2, :2]).max() / 2  # Half a pixel absorbs rounding in the transforms.
            boxes_by_crs[str(geometry.crs)][index] = np.concatenate([corners.min(0) - margin, corners.max(0) + margin])
    for boxes_by_index in boxes_by_crs.values():
        indices, boxes = np.array(list(boxes_by_index)), np.array(list(boxes_by_index.values()))
        for index, box in boxes_by_index.items():
            intersects = ((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(1)
            yield [index, *indices[intersects & (boxes != box).any(1)].tolist()]
