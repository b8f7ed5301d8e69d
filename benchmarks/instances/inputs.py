"""The benchmark's objects, and the forms in which models and annotators return them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.accuracy.sets import IGNORE_INDEX, Example

MIN_AREA = 400
LOOSENESS = 6


class Scene:
    """An image with its objects: the connected components of each foreground label, of at least `MIN_AREA` pixels."""

    def __init__(self, example: Example, *, split: bool = True) -> None:
        """Without `split`, all pixels of a label are one object."""
        self.example, self.image, self.is_labeled = example, example.image, example.truth != IGNORE_INDEX
        masks, self.labels = [], []
        for label in range(1, example.label_count):
            components = example.filled_truth == label
            components = ndimage.label(components, np.ones((3, 3)))[0] if split else components.astype(int)
            for index in np.flatnonzero(np.bincount(components.ravel())[1:] >= (MIN_AREA if split else 1)):
                masks.append(components == index + 1)
                self.labels.append(label)
        self.masks = np.array(masks, bool).reshape(-1, *example.truth.shape)
        self.windows = [ndimage.find_objects(mask.view(np.uint8))[0] for mask in self.masks]
        self.boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in self.windows]).reshape(-1, 4)

    def compute_ious(self, masks: np.ndarray) -> np.ndarray:
        intersection, union = (pixels & self.is_labeled for pixels in (masks & self.masks, masks | self.masks))
        return 100 * intersection.sum(axis=(1, 2)) / union.sum(axis=(1, 2))


def count_components(masks: np.ndarray) -> list[int]:
    return [ndimage.label(mask, np.ones((3, 3)))[1] for mask in masks]


def average_cells(plane: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Average `plane` over a grid of `size` (width, height)."""
    return np.array(Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BOX))


def create_box_masks(scene: Scene, size: int, is_binary: bool = False) -> dict[str, Any]:
    probs = np.array(
        [average_cells(mask[window], (size, size)) for mask, window in zip(scene.masks, scene.windows, strict=True)]
    )
    return {"masks": probs > 0.5, "boxes": scene.boxes} if is_binary else {"probs": probs, "boxes": scene.boxes}


def create_network_box_masks(scene: Scene, network: str) -> dict[str, Any]:
    """Crop a real network's probability of each object's label to its box, at 28x28."""
    logits = scene.example.upsample_logits(network)
    probs = np.exp(logits - logits.max(axis=0))
    probs /= probs.sum(axis=0)
    planes = [
        average_cells(probs[label][window], (28, 28)) for label, window in zip(scene.labels, scene.windows, strict=True)
    ]
    return {"probs": np.array(planes), "boxes": scene.boxes}


def create_pasted_masks(scene: Scene) -> dict[str, Any]:
    """Interpolate 28x28 probabilities into the image, as torchvision's Mask R-CNN does."""
    probs = np.zeros(scene.masks.shape, np.float32)
    for plane, cells, window in zip(probs, create_box_masks(scene, 28)["probs"], scene.windows, strict=True):
        plane[window] = cv2.resize(cells, plane[window].shape[::-1])
    return {"probs": probs}


def create_coarse_masks(scene: Scene, stride: int) -> dict[str, Any]:
    """Return full-size binary masks that were computed at a `stride`, as YOLO's are."""
    height, width = scene.masks.shape[1:]
    cells = [average_cells(mask, (width // stride, height // stride)) for mask in scene.masks]
    return {"masks": np.array([cv2.resize(plane, (width, height)) > 0.5 for plane in cells])}


def create_loose_polygons(scene: Scene) -> dict[str, Any]:
    """Rasterize polygons around the objects that are `LOOSENESS` pixels too large and have no holes."""
    masks = np.zeros(scene.masks.shape, np.uint8)
    for mask, truth in zip(masks, scene.masks, strict=True):
        grown = (ndimage.distance_transform_edt(~truth) <= LOOSENESS).view(np.uint8)
        contours = cv2.findContours(grown, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
        cv2.fillPoly(mask, [cv2.approxPolyDP(contour, 2, True) for contour in contours], 1)
    return {"masks": masks.view(bool)}


INPUTS: dict[str, Callable[[Scene], dict[str, Any]]] = {
    "14x14 probabilities": partial(create_box_masks, size=14),
    "14x14 binary masks": partial(create_box_masks, size=14, is_binary=True),
    "28x28 probabilities": partial(create_box_masks, size=28),
    "28x28 probabilities, pasted": create_pasted_masks,
    "28x28 from DINOv2": partial(create_network_box_masks, network="dinov2"),
    "28x28 from FPN": partial(create_network_box_masks, network="fpn"),
    "Masks of stride 8": partial(create_coarse_masks, stride=8),
    "Loose polygons": create_loose_polygons,
    "Exact masks": lambda scene: {"masks": scene.masks},
}
"""Each function returns keyword arguments of `refine_instances`."""


def run_grabcut(image: np.ndarray, masks: np.ndarray, padding: int = 16) -> np.ndarray:
    """Run 5 iterations of OpenCV's GrabCut in each padded box, free to change a band of twice `LOOSENESS`."""
    output = masks.copy()
    for mask in output:
        window = tuple(
            slice(max(s.start - padding, 0), s.stop + padding) for s in ndimage.find_objects(mask.view(np.uint8))[0]
        )
        depth = cv2.distanceTransform(mask[window].astype(np.uint8), cv2.DIST_L2, 5)
        trimap = np.select([depth > 2 * LOOSENESS, depth > 0], [cv2.GC_FGD, cv2.GC_PR_FGD], cv2.GC_BGD).astype(np.uint8)
        if (trimap == cv2.GC_BGD).any():
            cv2.setRNGSeed(0)
            cv2.grabCut(np.ascontiguousarray(image[window]), trimap, None, None, None, 5, cv2.GC_INIT_WITH_MASK)
            mask[window] = trimap & 1
    return output
