"""`Instances`: a model's instances with their classes and scores, converted without importing the model's library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from crispseg.core.arrays import get_namespace, to_numeric_array
from crispseg.core.detections import Region
from crispseg.core.letterbox import Letterbox
from crispseg.refinement.instances.inputs import MAX_MASK_HEAD_SIZE, CroppedMasks, split_id_image, to_device_array
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput

type InstanceInput = ArrayInput | Sequence[ArrayInput] | Sequence[Region]
"""An array or tensor whose first axis is the instance, or a list with one entry per instance."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Instances:
    """The instances of one image, for `refine_instances`. Every converter keeps the model's order.

    Parameters
    ----------
    masks, logits, probs, boxes, letterbox
        As for `refine_instances`, which validates them.
    class_ids, scores : (N,) arrays, optional
        The result keeps both. `scores`, from 0 to 1, also decide between overlapping instances.
    """

    masks: InstanceInput | None = None
    logits: InstanceInput | None = None
    probs: InstanceInput | None = None
    boxes: ArrayInput | None = None
    letterbox: Letterbox = None
    class_ids: ArrayInput | None = None
    scores: ArrayInput | None = None

    @classmethod
    def from_ultralytics(cls, result: Any) -> Self:
        """Convert the `Results` of a segmentation model for one image, with or without `retina_masks`."""
        result = _select_single_image(result)
        _check_attributes(result, ("masks", "boxes", "orig_shape"), "an Ultralytics Results")
        boxes = result.boxes
        if result.masks is None:
            if boxes is None or len(boxes):
                raise InputError("The result has no masks. Use a segmentation model, whose name ends in -seg.")
            return cls(masks=[], class_ids=[], scores=[])
        masks = result.masks.data
        # The masks span the network's input: the image, scaled to whole pixels and centered with the odd pixel last.
        frame, shape = np.array(masks.shape[-2:]), np.array(result.orig_shape)
        content = np.rint(shape * (frame / shape).min()).clip(1)
        (top, left), (bottom, right) = (frame - content) // 2, (frame - content) // 2 + content
        class_ids, scores = (None, None) if boxes is None else (boxes.cls, boxes.conf)
        return cls(masks=masks, letterbox=(left, top, right, bottom), class_ids=class_ids, scores=scores)

    @classmethod
    def from_sam(cls, output: Any, scores: ArrayInput | None = None) -> Self:
        """Convert an output of SAM or SAM 2. Of several candidates for a prompt, the highest score is selected.

        Parameters
        ----------
        output : tuple, list or array
            The tuple from a predictor's `predict`, the list from an automatic mask generator, or the (N, 3, H, W)
            masks or logits of one image from transformers' `post_process_masks`.
        scores : array, optional
            With transformers, the model's `iou_scores`.
        """
        if isinstance(output, list) and all(isinstance(item, Mapping) for item in output):
            masks = [_get_field(item, "segmentation") for item in output]
            if any(isinstance(mask, Mapping) for mask in masks):
                raise InputError('The masks are run-length encoded. Generate them with output_mode="binary_mask".')
            return cls(masks=masks, scores=np.clip([_get_field(item, "predicted_iou") for item in output], 0, 1))
        if isinstance(output, tuple) and len(output) == 3:
            output, scores, _ = output
        candidates = to_device_array(_select_single_image(output), "output")
        candidates = candidates[None] if candidates.ndim == 3 else candidates
        if candidates.ndim != 4:
            raise InputError(f"SAM's masks must be (N, 3, H, W) or (3, H, W), but they are {tuple(candidates.shape)}.")
        count, candidate_count = candidates.shape[:2]
        if not count or (scores is None and candidate_count == 1):
            return cls(masks=candidates)
        ious = np.empty(0) if scores is None else to_numeric_array(scores, "scores")
        if ious.size != count * candidate_count:
            raise InputError(
                f"The masks have {candidate_count} candidates for each of {count} prompts, so scores= needs the "
                f"{count * candidate_count} predicted IoUs, but it has {ious.size}.",
                parameter="scores",
            )
        ious = ious.reshape(count, candidate_count)
        masks = [candidates[index, best] for index, best in enumerate(ious.argmax(axis=1).tolist())]
        return cls(masks=masks, scores=ious.max(axis=1).clip(0, 1))

    @classmethod
    def from_torchvision(cls, output: Any) -> Self:
        """Convert Mask R-CNN's output for one image, with its masks pasted into the image or still 28x28."""
        output = _select_single_image(output)
        masks = _get_field(output, "masks")
        boxes = _get_field(output, "boxes") if max(masks.shape[-2:]) <= MAX_MASK_HEAD_SIZE else None
        return cls(probs=masks, boxes=boxes, class_ids=output.get("labels"), scores=output.get("scores"))

    @classmethod
    def from_transformers(cls, output: Any) -> Self:
        """Convert one image's result of `post_process_instance_segmentation` or `post_process_panoptic_segmentation`.

        The results of the pipelines "image-segmentation" and "mask-generation" work too. They have no class ids.
        """
        if isinstance(output, list) and all(isinstance(item, Mapping) and "mask" in item for item in output):
            scores = [1 if item.get("score") is None else item["score"] for item in output]
            return cls(masks=[item["mask"] for item in output], scores=scores)
        output = _select_single_image(output)
        if isinstance(output, Mapping) and "masks" in output:
            masks = output["masks"]
            ious = to_numeric_array(_get_field(output, "scores"), "scores").clip(0, 1) if len(masks) else np.empty(0)
            return cls(masks=masks, letterbox="stretch", class_ids=output.get("labels"), scores=ious)
        segments, masks = _get_field(output, "segments_info"), output["segmentation"]
        if isinstance(masks, list):
            raise InputError("The segmentation is run-length encoded. Post-process it without return_coco_annotation.")
        if not segments:
            masks = []
        elif masks.ndim == 2:
            masks = split_id_image(masks, [segment["id"] for segment in segments])
        class_ids, scores = ([segment[key] for segment in segments] for key in ("label_id", "score"))
        return cls(masks=masks, letterbox="stretch", class_ids=class_ids, scores=scores)

    @classmethod
    def from_supervision(cls, detections: Any) -> Self:
        """Convert a `supervision.Detections`. A `CompactMask` stays cropped."""
        _check_attributes(detections, ("mask", "class_id", "confidence"), "a supervision Detections")
        masks = detections.mask
        if masks is None and len(detections):
            raise InputError("The detections have boxes but no masks. Use a segmentation model.")
        if hasattr(masks, "offsets"):
            regions = (
                Region.from_mask(masks.crop(index), [y, x]) for index, (x, y) in enumerate(masks.offsets.tolist())
            )
            masks = CroppedMasks(regions, tuple(masks.image_shape))
        return cls(masks=[] if masks is None else masks, class_ids=detections.class_id, scores=detections.confidence)

    @classmethod
    def from_cams(cls, cams: ArrayInput, class_ids: ArrayInput | None = None) -> Self:
        """Convert (N, h, w) class activation maps: clip negative values, and scale each map to a maximum of 1.

        Pass the background threshold to `refine_instances` as `threshold`.
        """
        maps = to_device_array(cams, "cams")
        if maps.ndim < 2:
            raise InputError(f"cams= must be (N, h, w), but its shape is {tuple(maps.shape)}.", parameter="cams")
        xp = get_namespace(maps)
        maps = xp.asarray(maps, dtype=xp.float32).clip(min=0)
        maxima = xp.amax(maps, (-2, -1))[..., None, None]
        return cls(probs=maps / maxima.clip(min=1e-30), letterbox="stretch", class_ids=class_ids)


def _select_single_image(output: Any) -> Any:
    if not isinstance(output, list):
        return output
    if len(output) != 1:
        raise InputError(f"Expected the output for one image, but got a list of {len(output)}. Pass output[0].")
    return output[0]


def _get_field(output: Any, key: str) -> Any:
    if not isinstance(output, Mapping) or key not in output:
        description = (
            f"has only {', '.join(output)}" if isinstance(output, Mapping) else f"is a {type(output).__name__}"
        )
        raise InputError(
            f"Expected a dict with the key {key!r}, but the output {description}. Run a segmentation model in eval "
            "mode and, with transformers, post-process its output."
        )
    return output[key]


def _check_attributes(value: object, names: Sequence[str], description: str) -> None:
    if not all(hasattr(value, name) for name in names):
        raise InputError(f"Expected {description}, but got a {type(value).__name__}.")
