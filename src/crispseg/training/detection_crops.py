"""Training crops together with the detections that they contain."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from crispseg.core.detections import Detections, Region
from crispseg.training.crops import CropBatch, CropLoader, CropTransform


class DetectionBatch(NamedTuple):
    crops: CropBatch
    detections: list[Detections]


class DetectionLoader:
    """Adds detections, in crop coordinates, to the batches of `crop_loader`.

    `load_detections` maps an image index to detections that have the image's `shape`. Its results are cached.
    """

    def __init__(
        self, crop_loader: CropLoader, load_detections: Callable[[int], Detections], min_visible_fraction: float = 0
    ) -> None:
        self.crop_loader, self.min_visible_fraction = crop_loader, min_visible_fraction
        self.load_detections = cache(load_detections)

    def load_batch(self, step: int) -> DetectionBatch:
        crops, batch_detections = self.crop_loader.load_batch(step), []
        for transform in map(CropTransform._make, crops.transforms.tolist()):
            detections = self.load_detections(int(transform.image_index))
            detections = transform_detections(detections, transform, self.min_visible_fraction)
            batch_detections.append(detections.with_regions(detections.regions, tuple(crops.labels.shape[1:])))
        return DetectionBatch(crops, batch_detections)


def transform_detections(
    detections: Detections, transform: CropTransform, min_visible_fraction: float = 0
) -> Detections:
    """Map an image's detections to a crop, and drop those with less than `min_visible_fraction` inside it."""
    assert detections.shape is not None
    start = np.multiply((transform.left, transform.top), detections.shape[::-1])
    size = np.array([transform.width, transform.height])
    scale = size / (np.multiply((transform.right, transform.bottom), detections.shape[::-1]) - start)
    unclipped_boxes = (detections.boxes.reshape(-1, 2, 2) - start) * scale
    boxes = unclipped_boxes.clip(0, size)
    sides = boxes[:, 1] - boxes[:, 0]
    is_visible = (sides >= 1).all(axis=1) & (
        sides.prod(axis=1) >= min_visible_fraction * (unclipped_boxes[:, 1] - unclipped_boxes[:, 0]).prod(axis=1)
    )
    columns, rows = (np.floor(start[axis] + (np.arange(size[axis]) + 0.5) / scale[axis]).astype(int) for axis in (0, 1))
    if transform.flipped:
        boxes[:, :, 0], columns = size[0] - boxes[:, ::-1, 0], columns[::-1]
    detections = detections[is_visible]
    regions = [region and _resample_region(region, rows, columns) for region in detections.regions]
    return Detections(boxes[is_visible].reshape(-1, 4), detections.class_ids, detections.scores).with_regions(
        regions, None
    )


def _resample_region(region: Region, *source_indices: np.ndarray) -> Region:
    """Resample `region` to the crop whose rows and columns have `source_indices` in the image."""
    indices, origin = [], []
    for source, side in zip(source_indices, region.window, strict=True):
        inside = np.flatnonzero((source >= side.start) & (source < side.stop))
        indices.append(source[inside] - side.start)
        origin.append(int(inside[0]) if len(inside) else 0)
    return Region.from_mask(region.mask[np.ix_(*indices)], origin)
