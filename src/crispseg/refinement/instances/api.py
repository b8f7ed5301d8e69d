"""`refine_instances`: masks that are independent of each other, each refined inside its padded box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from crispseg.core.arrays import DeviceArray, check_integer, is_accelerator_tensor, is_tensor, to_image_array
from crispseg.core.detections import Detections, Region
from crispseg.core.guide_image import GuideImage, prepare_image
from crispseg.core.letterbox import Letterbox
from crispseg.crf.auto.default import apply_max_boundary_error
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec, parse_crf
from crispseg.refinement.instances.converters import InstanceInput, Instances
from crispseg.refinement.instances.crops import RefinedInstance, create_crop, refine_separately
from crispseg.refinement.instances.devices import copy_crops, copy_small_stack
from crispseg.refinement.instances.inputs import (
    find_image_axes,
    get_cell_shape,
    prepare_stack,
    select_instance_argument,
    to_device_array,
)
from crispseg.refinement.instances.joint import refine_jointly
from crispseg.refinement.instances.placement import place_planes
from crispseg.refinement.instances.planes import Plane
from crispseg.refinement.instances.result import InstanceRefinement
from crispseg.refinement.instances.sam import correct_planes
from crispseg.refinement.sam.corrector import SamCorrector, SamSpec
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import get_default_thread_count
from crispseg.utils.types import ArrayInput, Axis, Shape


def refine_instances(
    image: ArrayInput,
    instances: Instances | None = None,
    *,
    masks: InstanceInput | None = None,
    logits: InstanceInput | None = None,
    probs: InstanceInput | None = None,
    boxes: ArrayInput | None = None,
    overlap: Literal["keep", "resolve"] = "keep",
    letterbox: Letterbox = None,
    threshold: float = 0.5,
    crf: CRFSpec = None,
    max_boundary_error: float | None = None,
    sam: SamSpec = None,
    channel_axis: Axis = "auto",
    check_alignment: bool = True,
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: ArrayInput | None = None,
    threads: int | None = None,
) -> InstanceRefinement:
    """Align independent masks with the edges of their image: instances, multi-label sigmoids, nested regions or CAMs.

    Each is refined against its surroundings inside its padded box, so time and memory follow the instances' area.
    No argument is modified, and no instance vanishes.

    Parameters
    ----------
    image : (H, W[, C]) or (D, H, W[, C]) array
        As for `refine`.
    instances : Instances, optional
        A model's output from a converter such as `Instances.from_ultralytics`, in place of the next four arguments.
    masks, logits, probs : (N, h, w) or (N, 1, h, w) array, or a list of N arrays
        Exactly one: binary masks, the logits of sigmoids, or probabilities. They are resized to the image.
        `masks` may also be one (H, W) image of instance ids, in which 0 is the background. The label image keeps them.
    boxes : (N, 4) array, optional
        x0, y0, x1, y1 in pixels of the image. Per-box masks, such as Mask R-CNN's 28x28, are pasted into their boxes.
        Masks that span the image are cropped to them.
    overlap : "keep" or "resolve"
        Whether instances may share pixels, or each pixel goes to one instance.
    letterbox : "center", "top-left", "stretch" or (x0, y0, x1, y1), optional
        As for `refine`. It declares that the masks span the image.
    threshold : float
        The probability above which a pixel starts as foreground. For CAMs, this is the background threshold.

    The other arguments are those of `refine`.

    Examples
    --------
    >>> image = np.zeros((64, 64), np.uint8)
    >>> image[16:40, 20:50] = 255
    >>> refine_instances(image, masks=np.ones((1, 14, 14)), boxes=[[18, 14, 52, 42]]).masks.shape
    (1, 64, 64)
    """
    instances = _merge_arguments(instances, masks, logits, probs, boxes, letterbox)
    name, value = select_instance_argument(instances.masks, instances.logits, instances.probs)
    if overlap not in ("keep", "resolve"):
        raise InputError(f"overlap= must be keep or resolve, but it is {overlap!r}.", parameter="overlap")
    if not (isinstance(threshold, float | np.floating) and 0 < threshold < 1):
        raise InputError(
            f"threshold= must lie between 0 and 1, both excluded, but it is {threshold!r}.", parameter="threshold"
        )
    settings = parse_crf(crf)
    if max_boundary_error is not None:
        settings = apply_max_boundary_error(settings, max_boundary_error)
    thread_count = get_default_thread_count() if threads is None else check_integer(threads, "threads", 1)
    pixels = to_image_array(image, "image")
    is_volume = (spacing is not None and np.size(spacing) == 3) or (channel_axis is None and pixels.ndim == 3)
    if channel_axis == "auto" and len(pixels) == 1 and pixels.ndim >= 4 + is_volume:
        pixels = pixels[0]  # A batch of one, or the only channel of a volume.
    stack = copy_small_stack(prepare_stack(value, name, pixels.shape, is_volume))
    shape, axis = find_image_axes(pixels.shape, get_cell_shape(stack), channel_axis)
    detections = _prepare_detections(instances, name, len(stack), shape)
    guide_image = prepare_image(pixels, shape, axis, spacing=spacing, value_range=value_range, nodata=nodata)
    box_array = None if instances.boxes is None else detections.boxes
    planes = place_planes(stack, name, guide_image, box_array, instances.letterbox, float(threshold), check_alignment)
    planes = copy_crops(planes, shape, settings)
    originals: dict[int, Region] = {}
    if sam:
        planes, originals = correct_planes(planes, shape, SamCorrector(guide_image, sam, settings))
    tensor = next(filter(is_tensor, (value[0] if isinstance(value, list | tuple) and value else value, image)), None)
    refined = _refine_planes(
        guide_image, planes, settings, tensor if is_accelerator_tensor(tensor) else None, thread_count
    )
    for index, region in originals.items():
        refined[index] = refined[index]._replace(before=region)
    return InstanceRefinement(
        refined,
        shape,
        None if instances.class_ids is None else detections.class_ids,
        None if instances.scores is None else detections.scores,
        getattr(tensor, "device", None),
        ids=getattr(stack, "ids", None),
        is_exclusive=overlap == "resolve",
    )


def _refine_planes(
    image: GuideImage, planes: list[Plane], crf: CRF | None, like: DeviceArray, thread_count: int
) -> list[RefinedInstance]:
    crops = [create_crop(plane, image.shape, crf) for plane in planes]
    empty = Region.from_mask(np.zeros((0,) * len(image.shape), bool))
    arguments = image, [crop for crop in crops if crop is not None], crf, like, thread_count
    results = iter(refine_jointly(*arguments) or refine_separately(*arguments) if any(crops) else [])
    return [next(results) if crop else RefinedInstance(empty, empty, empty.mask.astype(np.float32)) for crop in crops]


def _merge_arguments(
    instances: object,
    masks: InstanceInput | None,
    logits: InstanceInput | None,
    probs: InstanceInput | None,
    boxes: ArrayInput | None,
    letterbox: Letterbox,
) -> Instances:
    if instances is None:
        return Instances(masks=masks, logits=logits, probs=probs, boxes=boxes, letterbox=letterbox)
    if not isinstance(instances, Instances):
        raise InputError(
            f"instances= must be an Instances, but it is a {type(instances).__name__}. Pass arrays as masks=, logits= "
            "or probs=, and a library's output through a converter such as Instances.from_ultralytics.",
            parameter=("instances", "masks", "logits", "probs"),
        )
    if any(value is not None for value in (masks, logits, probs, boxes)):
        raise InputError(
            "instances= holds the masks and their boxes, so masks=, logits=, probs= and boxes= must be omitted.",
            parameter=("instances", "masks", "logits", "probs", "boxes"),
        )
    return instances if letterbox is None else replace(instances, letterbox=letterbox)


def _get_shape(value: ArrayInput, name: str) -> Shape:
    return (0,) if isinstance(value, list | tuple) and not value else tuple(to_device_array(value, name).shape)


def _prepare_detections(instances: Instances, name: str, count: int, shape: Shape) -> Detections:
    """Validate the boxes, class ids and scores of `count` instances, with placeholders for those that are missing."""
    for field in ("boxes", "class_ids", "scores"):
        if (value := getattr(instances, field)) is None:
            continue
        field_shape = _get_shape(value, field)
        expected = (count, 2 * len(shape)) if field == "boxes" else (count,)
        is_valid = (1,) * (len(expected) - len(field_shape)) + field_shape == expected or (
            not count and 0 in field_shape
        )
        if not is_valid:
            raise InputError(
                f"{name}= has {count} instances, so {field}= needs shape {expected}, but it has {field_shape}.",
                parameter=(name, field),
            )
    boxes = np.tile([0] * len(shape) + [*shape[::-1]], (count, 1)) if instances.boxes is None else instances.boxes
    detections = Detections(
        boxes, np.zeros(count) if instances.class_ids is None else instances.class_ids, instances.scores
    )
    detections.check_image(shape)
    return detections
