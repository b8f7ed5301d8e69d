"""`InstanceRefinement`: the result of `refine_instances`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, to_numeric_array
from crispseg.core.detections import Region
from crispseg.core.limits import MAX_SCORES, check_limit
from crispseg.io.polygons import Convention, Polygon, check_tolerance, trace_polygons
from crispseg.refinement.instances.crops import RefinedInstance
from crispseg.refinement.instances.overlaps import resolve_overlaps
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape


class InstanceRefinement:
    """The refined instances, in the input's order. Only their bounding boxes are stored.

    If the input was a torch tensor, so are `masks`, `before`, `boxes` and the label image, on the same device.

    Attributes
    ----------
    regions : tuple of (window, mask)
        For each instance, the slices of its bounding box and the NumPy bool mask of `image[window]`.
    shape : tuple
        The image's spatial shape.
    class_ids, scores : (N,) arrays or None
        Those of the `Instances` that were refined.
    """

    def __init__(
        self,
        instances: Sequence[RefinedInstance],
        shape: Shape,
        class_ids: NDArray[np.int64] | None,
        scores: NDArray[np.float64] | None,
        device: object,
        *,
        ids: Sequence[int] | None,
        is_exclusive: bool,
    ) -> None:
        self._instances, self._device, self._ids = instances, device, ids
        self.shape, self.class_ids, self.scores = shape, class_ids, scores
        self.regions = self._exclusive_regions if is_exclusive else tuple(instance.region for instance in instances)

    def __len__(self) -> int:
        return len(self.regions)

    @cached_property
    def masks(self) -> DeviceArray:
        """The (N, H, W) bool masks, built on first use."""
        return self._stack_regions(self.regions)

    @cached_property
    def before(self) -> DeviceArray:
        """The (N, H, W) bool masks without refinement, built on first use."""
        return self._stack_regions([instance.before for instance in self._instances])

    @cached_property
    def boxes(self) -> DeviceArray:
        """The (N, 4) bounding boxes x0, y0, x1, y1 of `masks`, with x1 and y1 exclusive. An empty mask has zeros."""
        boxes = np.array([region.box for region in self.regions], np.int64)
        return self._convert_array(boxes.reshape(len(self), 2 * len(self.shape)))

    def to_label_image(self, ids: ArrayInput | None = None, background: int = 0) -> DeviceArray:
        """Paint the instances into one (H, W) image. Shared pixels are assigned as by `overlap="resolve"`.

        Parameters
        ----------
        ids : (N,) ints, optional
            The value of each instance, such as its class id. By default 1 to N, or the ids of an id image.
        background : int
            The value of all other pixels.
        """
        ids = self._ids if ids is None else ids
        values = np.arange(1, len(self) + 1) if ids is None or not len(self) else to_numeric_array(ids, "ids")
        if values.shape != (len(self),) or (values % 1).any():
            raise InputError(
                f"ids= needs one integer for each of the {len(self)} instances, but it is {ids!r}.", parameter="ids"
            )
        values = np.append(values, background).astype(np.int64)
        dtype = np.int64 if self._device is not None else np.result_type(*map(np.min_scalar_type, np.unique(values)))
        labels = np.full(self.shape, background, dtype)
        for region, value in zip(self._exclusive_regions, values[:-1], strict=True):
            labels[region.window][region.mask] = value
        return self._convert_array(labels)

    def to_polygons(self, tolerance: float | None = None, convention: Convention = "center") -> list[list[Polygon]]:
        """Trace each instance as one polygon per connected part, with `.exterior` and `.holes` in (x, y) pixels.

        Parameters
        ----------
        tolerance : float, optional
            How far a pixel may lie on the wrong side of an edge. The default keeps an IoU of 0.99 with the mask.
        convention : "center", "coco", "opencv" or "pillow"
            The rasterizer that will fill the polygons: by pixel centers, or that of a library.
        """
        check_tolerance(tolerance)
        if len(self.shape) != 2:
            raise InputError(f"Polygons need a 2-D image, but the instances are in a volume of shape {self.shape}.")
        return [
            trace_polygons(mask, tolerance=tolerance, origin=(columns.start, rows.start), convention=convention)
            for (rows, columns), mask in self.regions
        ]

    def to_coco(self, file_name: str = "", tolerance: float | None = None) -> dict[str, Any]:
        """Create a COCO data set of one image, with one annotation per instance and `tolerance` as in `to_polygons`."""
        class_ids = [1] * len(self) if self.class_ids is None else self.class_ids.tolist()
        annotations = []
        for index, polygons in enumerate(self.to_polygons(tolerance, "coco")):
            left, top, right, bottom = self.regions[index].box
            rings = [polygon.to_ring().ravel().tolist() for polygon in polygons]
            annotations.append(
                {
                    "id": index + 1,
                    "image_id": 1,
                    "category_id": class_ids[index],
                    # pycocotools cannot read an empty list of polygons.
                    "segmentation": rings or {"size": list(self.shape), "counts": [prod(self.shape)]},
                    "area": int(np.count_nonzero(self.regions[index].mask)),
                    "bbox": [left, top, right - left, bottom - top],
                    "iscrowd": 0,
                }
                | ({} if self.scores is None else {"score": float(self.scores[index])})
            )
        return {
            "images": [{"id": 1, "file_name": file_name, "height": self.shape[0], "width": self.shape[1]}],
            "annotations": annotations,
            "categories": [{"id": class_id, "name": f"class {class_id}"} for class_id in sorted(set(class_ids))],
        }

    @cached_property
    def _exclusive_regions(self) -> tuple[Region, ...]:
        return tuple(resolve_overlaps(self._instances, self.scores))

    def _stack_regions(self, regions: Sequence[Region]) -> DeviceArray:
        check_limit(len(self) * prod(self.shape), 4 * MAX_SCORES, "mask pixels", "Use .regions or .to_label_image().")
        xp = np if self._device is None else sys.modules["torch"]
        masks = xp.zeros((len(self), *self.shape), dtype=xp.bool, device=self._device)
        for index, region in enumerate(regions):
            masks[index, *region.window] = self._convert_array(region.mask)
        return masks

    def _convert_array(self, array: NDArray[np.generic]) -> DeviceArray:
        return array if self._device is None else sys.modules["torch"].as_tensor(array, device=self._device)

    @override
    def __repr__(self) -> str:
        return f"InstanceRefinement(instance_count={len(self)}, shape={self.shape})"
