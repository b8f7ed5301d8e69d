"""`refine_instances` against a two-label `refine`, a pydensecrf loop and GrabCut. Needs CRISPSEG_DATA."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import cv2
import numpy as np

from benchmarks.accuracy.sets import load_examples
from benchmarks.instances.inputs import Scene, average_cells, create_loose_polygons, run_grabcut
from benchmarks.suite.case import Case
from crispseg import refine, refine_instances
from crispseg.core.detections import Region


def create_mosaic(set_name: str = "DAVIS2016") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Create a 1080p image of 10x10 photos, and the (100, 28, 28) mask and the box of the object in each."""
    image, probs, boxes = np.empty((1080, 1920, 3), np.uint8), [], []
    for index, example in enumerate(islice(cycle(load_examples(set_name)), 100)):
        top, left = 108 * (index // 10), 192 * (index % 10)
        image[top : top + 108, left : left + 192] = cv2.resize(example.image, (192, 108), interpolation=cv2.INTER_AREA)
        region = Region.from_mask(average_cells(example.filled_truth > 0, (192, 108)) > 0.3, (top, left))
        probs.append(average_cells(region.mask, (28, 28)))
        boxes.append(region.box)
    return image, np.array(probs), np.array(boxes)


def refine_with_pydensecrf(image: np.ndarray, probs: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """Paste each mask into its padded box, and run DeepLab's settings there."""
    from pydensecrf import densecrf

    masks = []
    for plane, (left, top, right, bottom) in zip(probs, boxes.tolist(), strict=True):
        crop = image[max(top - 16, 0) : bottom + 16, max(left - 16, 0) : right + 16].copy()
        pasted = np.zeros(crop.shape[:2], np.float32)
        pasted[min(top, 16) :, min(left, 16) :][: bottom - top, : right - left] = cv2.resize(
            plane, (right - left, bottom - top)
        )
        field = densecrf.DenseCRF2D(crop.shape[1], crop.shape[0], 2)
        field.setUnaryEnergy(-np.log(np.stack([1 - pasted, pasted]).clip(1e-3)).reshape(2, -1))
        field.addPairwiseGaussian(1, 3)
        field.addPairwiseBilateral(67, 3, crop, 4)
        masks.append(np.argmax(field.inference(5), axis=0).reshape(pasted.shape))
    return masks


def run_on_scenes(method: Any, inputs: list[tuple[np.ndarray, np.ndarray]]) -> None:
    for image, masks in inputs:
        method(image, masks=masks)


def generate_cases() -> Iterator[Case]:
    image, probs, boxes = create_mosaic()
    refine_image = partial(refine_instances, image, threads=1)
    pasted = refine_image(probs=probs, boxes=boxes, crf="none")
    union = pasted.to_label_image() > 0
    logits = 8 * average_cells(union, (480, 270)) - 4
    for description, arguments, baseline, scores in (
        ("100 masks of 28x28", {"probs": probs, "boxes": boxes}, "logits", {"logits": logits}),
        ("100 full-size masks", {"masks": pasted.masks}, "mask", {"labels": union}),
    ):
        run, run_baseline = partial(refine_image, **arguments), partial(refine, image, **scores, threads=1)
        yield Case(
            "refine_instances", f"{description}, 1080p", run, f"`refine` of their union's {baseline}", run_baseline
        )
    for count in (1, 100):
        run = partial(refine_image, probs=probs[:count], boxes=boxes[:count])
        run_baseline = partial(refine_with_pydensecrf, image, probs[:count], boxes[:count])
        description = f"{count} mask{'s' * (count > 1)} of 28x28, 1080p"
        yield Case("refine_instances", description, run, "pydensecrf on each padded box", run_baseline)
    scenes = map(Scene, load_examples("ECSSD")[::3])
    inputs = [(scene.image, create_loose_polygons(scene)["masks"]) for scene in scenes]
    run, run_baseline = (partial(run_on_scenes, m, inputs) for m in (partial(refine_instances, threads=1), run_grabcut))
    yield Case(
        "refine_instances",
        "Loose polygons, 8 photos",
        run,
        "OpenCV's GrabCut on each padded box",
        run_baseline,
        warm_up=False,
    )
    run_baseline = partial(run_on_scenes, partial(run_grabcut, padding=1 << 16), inputs)
    yield Case(
        "refine_instances",
        "Loose polygons, 8 photos",
        run,
        "OpenCV's GrabCut on the whole photo",
        run_baseline,
        warm_up=False,
    )
