"""`prepare_inputs`: the one validation of an image and its scores. Later stages do not validate them again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.alignment import ContentBox
from crispseg.core.arrays import (
    check_no_invalid_values,
    is_tensor,
    split_mask,
    to_image_array,
    to_masked_array,
    to_numeric_array,
)
from crispseg.core.auxiliary_inputs import attach_auxiliary_inputs
from crispseg.core.axes import drop_color_axis, has_batch_axis, infer_point_layout, resolve_layout
from crispseg.core.detections import Detections
from crispseg.core.device_inputs import is_ordinary_input, prepare_device_image, transform_device_planes
from crispseg.core.guide_image import GuideImage, prepare_image
from crispseg.core.hard_labels import HardLabels, UnknownLabel
from crispseg.core.interpretation import ScoreInterpretation, interpret_scores
from crispseg.core.layout import Layout
from crispseg.core.letterbox import Letterbox
from crispseg.core.scores import Scores, SoftScores, prepare_scores, select_scores
from crispseg.core.separable import Separable
from crispseg.core.value_range import ValueRange
from crispseg.utils.errors import InputError
from crispseg.utils.types import ArrayInput, Axis


class TensorFormat(NamedTuple):
    """How a result's arrays are returned to a caller who passed torch tensors."""

    device: Any
    label_dtype: Any
    """The torch dtype of the label arrays, or None to keep their own."""


@dataclass(frozen=True, eq=False)
class PreparedInputs:
    """A validated image and its scores, which `resolve_crf` and `run_inference` take any number of times."""

    guide_image: GuideImage
    scores: Scores
    tensor_format: TensorFormat | None = None
    """None if the result's arrays are NumPy arrays."""
    content_box: ContentBox | None = None
    """The cells of the provided scores that covered the image, if the others were padding."""
    masked_pixels: NDArray[np.bool_] | None = field(default=None, init=False)
    """The pixels whose soft scores were masked. They are nodata in `guide_image`."""

    def __post_init__(self) -> None:
        if (mask := self.scores.nodata_mask) is None:
            return
        interpolation = self.scores.resizing if isinstance(self.scores, SoftScores) else None
        interpolation = interpolation or Separable.create_resize(mask.shape, self.guide_image.shape)
        mask = mask[np.ix_(*(taps.nearest_indices for taps in interpolation.axes))]
        valid = (~mask).reshape(-1) * (np.float32(1) if self.guide_image.valid is None else self.guide_image.valid)
        object.__setattr__(self, "masked_pixels", mask)
        object.__setattr__(self, "guide_image", replace(self.guide_image, valid=valid))


def prepare_inputs(
    image: ArrayInput,
    *,
    probs: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    labels: ArrayInput | None = None,
    detections: Detections | None = None,
    segments: ArrayInput | None = None,
    guide: ArrayInput | None = None,
    channel_axis: Axis = "auto",
    label_axis: Axis = "auto",
    letterbox: Letterbox = None,
    check_alignment: bool = True,
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | ValueRange | None = None,
    nodata: ArrayInput | None = None,
    unknown: UnknownLabel = "auto",
    num_labels: int | None = None,
    confidence: float = 0.7,
    one_hot: bool = True,
    origin: Sequence[int] | None = None,
    keep_on_device: bool = False,
) -> PreparedInputs:
    """Validate an image and its scores, and convert them to the engine's form. The arguments are those of `refine`.

    Soft scores on an accelerator always stay there. With `keep_on_device`, so do the image and hard labels.
    """
    keep_on_device = keep_on_device and nodata is None and detections is None
    kind, array = select_scores(probs, logits, labels, keep_labels_on_device=keep_on_device)
    pixels: Any = image
    is_device_image = keep_on_device and is_tensor(array) and is_tensor(image) and pixels.device == array.device
    pixels = pixels.detach() if is_device_image and pixels.numel() else to_image_array(image, "image")
    spacing_count = 0 if spacing is None else to_numeric_array(spacing, "spacing").size
    rank = spacing_count if spacing_count in (2, 3) else None
    if channel_axis == "auto" and has_batch_axis(tuple(pixels.shape), tuple(array.shape), kind, rank):
        pixels = pixels[0]
    if label_axis == "auto" and channel_axis is not None and rank != 3:
        array = drop_color_axis(array, kind, pixels)
    layout = resolve_layout(
        pixels,
        kind,
        array,
        channel_axis=channel_axis,
        label_axis=label_axis,
        rank=rank,
        any_aspect_ratio=letterbox is not None,
    )
    shape = layout.shape
    image_options: dict[str, Any] = {"spacing": spacing, "value_range": value_range, "origin": origin}
    if is_device_image:
        guide_image = prepare_device_image(pixels, shape, layout.channel_axis, **image_options)
    else:
        guide_image = prepare_image(pixels, shape, layout.channel_axis, nodata=nodata, **image_options)
    colors, planes = guide_image.colors.reshape(*shape, -1), layout.extract_planes(array)
    if is_tensor(colors) and letterbox is None and is_ordinary_input(colors, planes, kind, check_alignment, num_labels):
        interpretation = ScoreInterpretation(kind)
    else:
        interpretation = interpret_scores(
            colors,
            planes,
            kind,
            letterbox=letterbox,
            check_alignment=check_alignment,
            num_labels=num_labels,
            nodata=None if guide_image.valid is None else guide_image.valid.reshape(shape) == 0,
        )
    if is_tensor(planes):
        planes = transform_device_planes(interpretation, planes, shape)
    else:
        planes = interpretation.transform_planes(planes, shape)
    scores = prepare_scores(
        interpretation.kind,
        planes,
        Layout(shape, layout.channel_axis, 0, tuple(planes.shape[1:]), batched=False),
        valid=guide_image.valid,
        unknown=unknown,
        num_labels=num_labels,
        confidence=confidence,
        one_hot=one_hot,
        keep_labels_on_device=keep_on_device,
    )
    guide_image = attach_auxiliary_inputs(guide_image, detections=detections, segments=segments, guide=guide)
    if detections is not None and labels is not None and num_labels is None and isinstance(scores, HardLabels):
        scores = scores.with_ids(detections.class_ids)  # The detector may have found a class that the mask lacks.
    tensor_format = _find_tensor_format(labels, (probs, logits, labels, image))
    return PreparedInputs(guide_image, scores, tensor_format, interpretation.content_box)


def prepare_point_inputs(
    positions: ArrayInput,
    colors: ArrayInput | None,
    *,
    probs: ArrayInput | None,
    logits: ArrayInput | None,
    labels: ArrayInput | None,
    label_axis: Axis,
    value_range: Sequence[float] | None,
    unknown: UnknownLabel,
    num_labels: int | None,
    confidence: float,
) -> PreparedInputs:
    """Validate points and their scores. The arguments are those of `refine_points`."""
    kind, array = select_scores(probs, logits, labels)
    array = to_masked_array(array, kind)
    points, position_mask = split_mask(to_masked_array(positions, "positions"))
    point_count = len(points) if points.ndim else 0
    color_array = np.zeros((point_count, 1), np.uint8) if colors is None else to_masked_array(colors, "colors")
    if points.ndim not in (1, 2) or color_array.ndim not in (1, 2) or len(color_array) != point_count:
        raise InputError(
            f"Expected positions (N, d) and colors (N, C), but got {points.shape} and {color_array.shape}."
        )
    check_no_invalid_values(~np.isfinite(points), "positions", "NaN or infinite", "Remove those points.")
    if position_mask is not None:
        check_no_invalid_values(position_mask, "positions", "masked", "Remove those points.")
    layout = infer_point_layout(point_count, kind, array.shape, label_axis)
    scores = prepare_scores(kind, array, layout, unknown=unknown, num_labels=num_labels, confidence=confidence)
    color_array = color_array.reshape(point_count, -1)
    guide_image = prepare_image(color_array, layout.shape, -1, value_range=value_range, name="colors")
    return PreparedInputs(replace(guide_image, points=_shift_to_origin(points.reshape(point_count, -1))), scores)


def _find_tensor_format(labels: Any, arguments: Sequence[Any]) -> TensorFormat | None:
    tensor = next(filter(is_tensor, arguments), None)
    if tensor is None:
        return None
    import torch

    is_float_labels = is_tensor(labels) and labels.is_floating_point()
    return TensorFormat(tensor.device, torch.int64 if labels is None else labels.dtype if is_float_labels else None)


def _shift_to_origin(points: NDArray[Any]) -> NDArray[np.float32]:
    """Convert (N, d) `points` to float32. Columns far from 0 are shifted toward it first, to keep their precision."""
    minimum, maximum = points.min(axis=0).astype(np.float64), points.max(axis=0).astype(np.float64)
    return (points - np.where(np.abs(minimum) > 4 * (maximum - minimum), minimum, 0)).astype(np.float32)
