"""The steps of `prepare_inputs` for tensors on an accelerator. The images of a batch share each step's launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from crispseg.core.arrays import get_namespace, to_numeric_array
from crispseg.core.device_batching import Tensor, apply_batched, describe_array, stack_tensors
from crispseg.core.device_images import prepare_device_images
from crispseg.core.guide_image import GuideImage, check_image_size, create_guide_image, prepare_image
from crispseg.core.interpretation import ScoreInterpretation, screen_batch
from crispseg.core.scores import ScoreKind
from crispseg.core.value_range import ValueRange, parse_value_range
from crispseg.utils.lockstep import call_batched
from crispseg.utils.types import Shape


def prepare_device_image(
    image: Tensor,
    shape: Shape,
    channel_axis: int | None,
    *,
    spacing: Sequence[float] | None,
    value_range: Sequence[float] | ValueRange | None,
    origin: Sequence[int] | None,
) -> GuideImage:
    """Compute `prepare_image` without nodata. The colors stay on the device if `prepare_device_images` can."""
    image = image[..., None] if channel_axis is None else get_namespace(image).moveaxis(image, channel_axis, -1)
    check_image_size(shape, image.shape[-1])
    value_range = None if value_range is None else parse_value_range(value_range)
    converted = call_batched(_convert_images, (image, value_range), key=(describe_array(image), value_range))
    if converted is None:
        pixels = to_numeric_array(image, "image")
        return prepare_image(pixels, shape, -1, spacing=spacing, value_range=value_range, origin=origin)
    colors, max_level = converted
    return create_guide_image(shape, colors, spacing, origin, max_level=max_level)


def _convert_images(requests: Sequence[tuple[Tensor, ValueRange | None]]) -> list[tuple[Tensor, float] | None]:
    images = prepare_device_images(stack_tensors([image for image, _ in requests]), requests[0][1])
    return [None] * len(requests) if images is None else list(zip(images.colors, images.max_levels, strict=True))


def is_ordinary_input(
    image: Tensor, planes: Tensor, kind: ScoreKind, check_alignment: bool, num_labels: int | None
) -> bool:
    """Compute `screen_batch` for a (*shape, C) `image` and its (L, *cells) `planes`."""
    options = kind, bool(check_alignment), num_labels
    key = describe_array(image), describe_array(planes), repr(options)
    return call_batched(_screen_requests, (image, planes, options), key=key)


def _screen_requests(requests: Sequence[tuple[Tensor, Tensor, Any]]) -> list[bool]:
    images, planes, ((kind, check_alignment, num_labels), *_) = zip(*requests, strict=True)
    stacks = stack_tensors(images), stack_tensors(planes)
    return screen_batch(*stacks, kind, check_alignment=check_alignment, num_labels=num_labels).tolist()


def transform_device_planes(interpretation: ScoreInterpretation, planes: Tensor, shape: Shape) -> Tensor:
    """Compute `interpretation.transform_planes`."""
    fits_image = all(cell_count <= size for cell_count, size in zip(planes.shape[1:], shape, strict=True))
    if fits_image and interpretation.content_box is None and interpretation.scale == 1:
        return planes
    return apply_batched(_transform_batch, planes, interpretation, shape)


def _transform_batch(planes: Tensor, interpretation: ScoreInterpretation, shape: Shape) -> Tensor:
    return interpretation.transform_planes(planes.flatten(0, 1), shape).unflatten(0, planes.shape[:2])
