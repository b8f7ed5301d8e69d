"""`Detections`: the objects that a detector found in one image."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import check_no_invalid_values, to_numeric_array
from crispseg.core.class_matching import ClassAliases, ClassNames, LabelNames, match_classes
from crispseg.core.limits import check_limit
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Shape, Window

MAX_DETECTIONS = 1 << 20
"""The limit for one image or raster."""


class Region(NamedTuple):
    """The pixels of `image[window]` where `mask` is set."""

    window: Window
    mask: NDArray[np.bool_]

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_], origin: Sequence[int] | None = None) -> "Region":
        """Crop a `mask` that starts at `origin` to the bounding box of its set pixels."""
        bounds: list[slice] = []
        for axis in range(mask.ndim):
            indices = np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
            bounds.append(slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0))
            mask = mask[(slice(None),) * axis + (bounds[-1],)]
        starts = origin or (0,) * mask.ndim
        return cls(
            tuple(slice(s.start + offset, s.stop + offset) for s, offset in zip(bounds, starts, strict=True)),
            mask.copy(),
        )

    @property
    def box(self) -> list[int]:
        return [side.start for side in self.window[::-1]] + [side.stop for side in self.window[::-1]]

    def crop(self, window: Window) -> "Region":
        """Return the part inside `window`, in coordinates relative to it."""
        starts = [
            max(own_side.start, other_side.start) for own_side, other_side in zip(self.window, window, strict=True)
        ]
        overlap = tuple(
            slice(start - own_side.start, max(0, other_side.stop - own_side.start))
            for start, own_side, other_side in zip(starts, self.window, window, strict=True)
        )
        return Region.from_mask(
            self.mask[overlap], [offset - side.start for offset, side in zip(starts, window, strict=True)]
        )


class Detections:
    """The objects in one image, for `ObjectCues`. The arguments are copied.

    Parameters
    ----------
    boxes : (n, 4) array, or None to take them from the masks
        x0, y0, x1, y1 in pixels, with x1 and y1 exclusive. In a volume: x0, y0, z0, x1, y1, z1.
    class_ids : (n,) array
        The label id of each object in the segmentation. The `from_*` methods match them by name.
    scores : (n,) array, optional
        The probability that each detection is correct. By default 1.
    masks : (n, H, W) array, or a list with a mask or None for each object, optional
        Booleans or probabilities. Without a mask, an object's pixels are estimated from the image.

    Examples
    --------
    >>> detections = Detections([[10, 20, 50, 80], [0, 0, 8, 8]], class_ids=[2, 1], scores=[0.9, 0.3])
    >>> detections[detections.scores > 0.5]
    <Detections: 1 object, 0 masks>
    """

    boxes: NDArray[np.float64]
    class_ids: NDArray[np.int64]
    scores: NDArray[np.float64]
    regions: tuple[Region | None, ...]
    """Each object's mask, cropped to its bounding box."""
    shape: Shape | None
    """The image's spatial shape, if it is known from the masks."""

    def __init__(
        self,
        boxes: ArrayInput | None,
        class_ids: ArrayInput,
        scores: ArrayInput | None = None,
        masks: ArrayInput | Sequence[ArrayInput | None] | None = None,
    ) -> None:
        self.class_ids = _prepare_class_ids(class_ids)
        count = len(self.class_ids)
        check_limit(count, MAX_DETECTIONS, "detections", "Drop those with low scores.")
        self.scores = np.ones(count) if scores is None else _prepare_scores(scores, count)
        self.regions, self.shape = _create_regions(masks, count)
        if boxes is None:
            if any(region is None for region in self.regions):
                raise InputError("Each detection needs a box or a mask, but boxes is None and masks are missing.")
            boxes = [region.box for region in self.regions if region is not None]
        self.boxes = _prepare_boxes(boxes, count)
        if self.shape is not None and self.boxes.shape[1] != 2 * len(self.shape):
            raise InputError(f"The masks have shape {self.shape}, but a box has {self.boxes.shape[1] // 2} axes.")

    def __len__(self) -> int:
        return len(self.class_ids)

    @override
    def __repr__(self) -> str:
        masks = sum(region is not None for region in self.regions)
        return f"<Detections: {len(self)} object{'s' * (len(self) != 1)}, {masks} mask{'s' * (masks != 1)}>"

    def __getitem__(self, key: int | slice | Sequence[int] | NDArray[np.bool_ | np.integer]) -> Self:
        """Select detections with a NumPy index."""
        indices = np.arange(len(self))[key].reshape(-1)
        columns = {name: getattr(self, name)[indices] for name in ("boxes", "class_ids", "scores")}
        return self._replace(**columns, regions=tuple(self.regions[index] for index in indices))

    @property
    def masks(self) -> NDArray[np.bool_] | None:
        """The (n, H, W) masks, built on each access and empty for objects without one, or None if no object has one."""
        if self.shape is None:
            return None
        masks = np.zeros((len(self), *self.shape), bool)
        for mask, region in zip(masks, self.regions, strict=True):
            if region is not None:
                mask[region.window] = region.mask
        return masks

    def _replace(self, **changes: Any) -> Self:
        updated = copy.copy(self)
        vars(updated).update(changes)
        return updated

    def with_regions(self, regions: Sequence[Region | None], shape: Shape | None) -> Self:
        """Return the same objects with other masks, in an image of `shape`."""
        return self._replace(regions=tuple(regions), shape=shape)

    def match(self, classes: ClassNames, labels: LabelNames, aliases: ClassAliases | None = None) -> Self:
        """Map a detector's class ids to label ids by name, and drop the objects whose class has no label.

        Parameters
        ----------
        classes : list or dict
            The name of each of the detector's ids.
        labels : LabelSet or list of names
            The segmentation's classes.
        aliases : {class: label or None}, optional
            Pairs whose names differ, such as `{"truck": "Car"}`. None drops a class.
        """
        label_ids = match_classes(classes, labels, aliases)
        known_ids = set(map(int, classes)) if isinstance(classes, Mapping) else set(range(len(classes)))
        if unknown_ids := set(self.class_ids.tolist()) - known_ids:
            raise InputError(
                f"A detection has the id {min(unknown_ids)}, but none of the {len(known_ids)} classes has that id."
            )
        ids = np.array([label_ids.get(class_id, -1) for class_id in self.class_ids.tolist()], np.int64)
        return self._replace(class_ids=ids)[ids >= 0]

    def crop(self, window: Window) -> Self:
        """Return the objects that overlap `window`, in its coordinates. Each slice needs a start and a stop."""
        if not len(self):
            return self._replace(shape=None)
        self.check_axes(len(window))
        starts, stops = np.array([(side.start, side.stop) for side in window[::-1]]).T
        overlapping = self[
            ((self.boxes[:, : len(window)] < stops) & (self.boxes[:, len(window) :] > starts)).all(axis=1)
        ]
        return overlapping._replace(
            boxes=overlapping.boxes - np.tile(starts, 2),
            regions=tuple(region and region.crop(window) for region in overlapping.regions),
            shape=None if self.shape is None else tuple((stops - starts)[::-1].tolist()),
        )

    def check_axes(self, count: int) -> None:
        if len(self) and self.boxes.shape[1] != 2 * count:
            raise InputError(
                f"The input has {count} spatial axes, so a box needs {2 * count} numbers, not {self.boxes.shape[1]}."
            )

    def check_image(self, shape: Shape) -> None:
        """Raise `InputError` if the detections belong to an image of another `shape`, or are not in pixels."""
        self.check_axes(len(shape))
        if self.shape not in (None, shape):
            raise InputError(f"The detections' masks have shape {self.shape}, but the image has {shape}. Resize them.")
        if len(self) and self.shape is None and min(shape) > 2 and np.abs(self.boxes - 0.5).max() < 0.55:
            raise InputError(
                "The detections' boxes lie within 0 to 1, but must be in pixels. Multiply them by the image's width "
                "and height; with transformers, pass target_sizes when post-processing."
            )

    @classmethod
    def from_torchvision(
        cls, output: Any, *, classes: ClassNames, labels: LabelNames, aliases: ClassAliases | None = None
    ) -> "Detections":
        """Convert a torchvision detector's output for one image, with its masks if it has any.

        `classes` is `weights.meta["categories"]`. The keywords are those of `match`.
        """
        output = _select_single_output(output)
        masks = output.get("masks")
        masks = masks[:, 0] if masks is not None and len(masks.shape) == 4 else masks
        return cls(*_extract_detection_arrays(output), masks).match(classes, labels, aliases)

    @classmethod
    def from_transformers(
        cls, output: Any, *, classes: ClassNames, labels: LabelNames, aliases: ClassAliases | None = None
    ) -> "Detections":
        """Convert one image's result of an image processor's `post_process_*` method, or of a pipeline.

        The task is object detection, or instance or panoptic segmentation. `classes` is `model.config.id2label`.
        The keywords are those of `match`.
        """
        if isinstance(output, list) and all(isinstance(item, Mapping) and "label" in item for item in output):
            return _convert_pipeline_output(output, classes).match(classes, labels, aliases)
        output = _select_single_output(output)
        if "segments_info" not in output:
            return cls(*_extract_detection_arrays(output)).match(classes, labels, aliases)
        segments = output["segments_info"]
        ids = to_numeric_array(output["segmentation"], "segmentation") if segments else np.empty((0, 0, 0))
        masks = ids if ids.ndim == 3 else [ids == segment["id"] for segment in segments]
        class_ids, scores = ([segment[key] for segment in segments] for key in ("label_id", "score"))
        return cls(None, class_ids, scores, masks).match(classes, labels, aliases)


def check_detections(value: object) -> Detections | None:
    """Return `value`, or raise `InputError` if it is neither a `Detections` nor None."""
    if value is None or isinstance(value, Detections):
        return value
    raise InputError(
        f"detections must be a Detections, but it is a {type(value).__name__}. Create one from arrays, or with "
        "Detections.from_torchvision, Detections.from_transformers or crispseg.data.CocoDetections."
    )


def _select_single_output(output: Any) -> Mapping[str, Any]:
    output = output[0] if isinstance(output, list | tuple) and len(output) == 1 else output
    if not isinstance(output, Mapping):
        raise InputError(f"Expected the dict for one image, but got a {type(output).__name__}. Pass output[0].")
    return output


def _extract_detection_arrays(output: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    if not {"boxes", "labels", "scores"} <= output.keys():
        raise InputError(
            f"A detector's output needs boxes, labels and scores, but this has {', '.join(output)}. "
            "Run the model in eval mode and, with transformers, post-process its output."
        )
    return output["boxes"], output["labels"], output["scores"]


def _convert_pipeline_output(items: list[Any], classes: ClassNames) -> Detections:
    pairs = classes.items() if isinstance(classes, Mapping) else enumerate(classes)
    ids = {name: int(class_id) for class_id, name in pairs}
    if unknown_names := [item["label"] for item in items if item["label"] not in ids]:
        raise InputError(f"A detection has the class {unknown_names[0]!r}, which is not in classes.")
    boxes = [[item["box"][key] for key in ("xmin", "ymin", "xmax", "ymax")] for item in items if "box" in item]
    scores = [1 if item.get("score") is None else item["score"] for item in items]
    return Detections(boxes or None, [ids[item["label"]] for item in items], scores, [i.get("mask") for i in items])


def _to_finite_array(value: Any, name: str) -> NDArray[np.float64]:
    """Convert `value` to float64. Unlike other inputs, it may be empty."""
    if 0 in getattr(value, "shape", ()) or (isinstance(value, list | tuple) and not value):
        return np.empty(0)
    numbers = to_numeric_array(value, name).astype(np.float64)
    check_no_invalid_values(~np.isfinite(numbers), name, "NaN or infinite", "Drop those detections.")
    return numbers


def _prepare_class_ids(value: Any) -> NDArray[np.int64]:
    ids = np.atleast_1d(_to_finite_array(value, "class_ids"))
    if ids.ndim != 1:
        raise InputError(f"class_ids needs one id for each detection, but its shape is {ids.shape}.")
    is_invalid = (ids % 1 != 0) | (ids < 0) | (ids > 2**53)
    check_no_invalid_values(is_invalid, "class_ids", "fractional or negative", "The order is boxes, class_ids, scores.")
    return ids.astype(np.int64)


def _prepare_scores(value: Any, count: int) -> NDArray[np.float64]:
    scores = np.atleast_1d(_to_finite_array(value, "scores"))
    if scores.shape != (count,):
        raise InputError(f"There are {count} class_ids, but scores has shape {scores.shape}. Pass one per detection.")
    check_no_invalid_values((scores < 0) | (scores > 1), "scores", "out-of-range", "Pass probabilities from 0 to 1.")
    return scores


def _prepare_boxes(value: Any, count: int) -> NDArray[np.float64]:
    boxes = _to_finite_array(value, "boxes")
    boxes = np.atleast_2d(boxes) if boxes.size else np.empty((0, 4))
    if boxes.shape not in ((count, 4), (count, 6)):
        raise InputError(f"There are {count} class_ids, so boxes needs shape ({count}, 4), but it has {boxes.shape}.")
    starts, stops = np.split(boxes, 2, axis=1)
    fix = "A box is x0, y0, x1, y1. If these are x, y, width, height, add the first two to the last two."
    check_no_invalid_values((stops < starts).any(axis=1), "boxes", "inverted", fix)
    return boxes


def _create_regions(masks: Any, count: int) -> tuple[tuple[Region | None, ...], Shape | None]:
    if masks is None:
        return (None,) * count, None
    if len(masks) != count:
        raise InputError(f"There are {count} class_ids, but {len(masks)} masks. Pass (n, H, W), one per detection.")
    regions: list[Region | None] = []
    shapes = set()
    for mask in masks:
        if mask is not None:
            mask = to_numeric_array(mask, "masks")
            shapes.add(mask.shape)
            if mask.dtype.kind == "f":
                check_no_invalid_values(
                    ~(mask >= 0), "A mask", "negative or NaN", "Pass booleans or probabilities, not logits."
                )
        regions.append(None if mask is None else Region.from_mask(mask if mask.dtype == bool else mask > 0.5))
    if len(shapes) > 1:
        raise InputError(f"All masks need the image's shape, but they have {sorted(shapes)}.")
    return tuple(regions), next(iter(shapes), None)
