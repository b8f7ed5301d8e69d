"""The layer's images, validated and divided into the groups that are solved as one problem."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from crispseg.backends.tensor import streams
from crispseg.backends.tensor.uploads import upload_array
from crispseg.core.arrays import is_tensor, to_numeric_array
from crispseg.core.device_batching import group_indices
from crispseg.core.device_images import concatenate_guide_images, describe_guide_image, prepare_device_images
from crispseg.core.guide_image import GuideImage, check_image_size, create_guide_image, prepare_image
from crispseg.core.value_range import ValueRange
from crispseg.utils.errors import InputError

type ValueRangeSpec = Sequence[float] | ValueRange | None


class ImageGroup(NamedTuple):
    indices: list[int]
    guide_image: GuideImage
    """The pixels of all images of the group."""


def prepare_host_images(
    image: Tensor, nodata: Any, spacing: Sequence[float] | None, value_range: ValueRangeSpec
) -> list[GuideImage]:
    """Prepare each of the (B, C, *shape) images on the host."""
    nodata = to_numeric_array(nodata, "nodata") if is_tensor(nodata) else nodata
    entries = nodata if getattr(nodata, "ndim", 0) else [nodata] * len(image)
    return [
        prepare_image(pixels, pixels.shape[1:], 0, spacing=spacing, value_range=value_range, nodata=entry)
        for pixels, entry in zip(to_numeric_array(image, "image"), entries, strict=True)
    ]


def prepare_image_groups(
    image: Tensor, nodata: Any, spacing: Sequence[float] | None, value_range: ValueRangeSpec, device: torch.device
) -> list[ImageGroup]:
    """Prepare (B, C, *shape) images on `device`. Those with nodata form a group, because they use no stencil."""
    shape, is_capturing, images = tuple(image.shape[2:]), streams.is_capturing(device), None
    check_image_size(shape, image.shape[1])
    is_mask = getattr(nodata, "shape", None) == (len(image), *shape) and nodata.dtype in (torch.bool, np.bool_)
    if nodata is None or is_mask:
        mask = upload_array(nodata, device) if is_mask else None
        images = prepare_device_images(image.to(device).movedim(1, -1), value_range, mask, can_read=not is_capturing)
    if images is None:
        if is_capturing:
            raise InputError(
                "A CUDA graph cannot inspect the image's values. Pass a uint8 image, or a floating-point image to a "
                "layer with value_range=, and pass nodata= as a bool tensor.",
                parameter=("image", "value_range", "nodata"),
            )
        host_images = prepare_host_images(image, nodata, spacing, value_range)
        return [
            ImageGroup(indices, concatenate_guide_images([host_images[index] for index in indices]))
            for indices in group_indices(map(describe_guide_image, host_images))
        ]
    groups = []
    for indices in group_indices(images.has_nodata):
        colors, max_level = select_entries(images.colors, indices), max(images.max_levels[index] for index in indices)
        valid = select_entries(images.valid, indices).flatten() if images.has_nodata[indices[0]] else None
        guide_image = create_guide_image(shape, colors.flatten(0, 1), spacing, valid=valid, max_level=max_level)
        groups.append(ImageGroup(indices, guide_image))
    return groups


def select_entries(batch: Tensor, indices: list[int]) -> Tensor:
    """Select ascending `indices` of the first axis, without a copy if they are consecutive."""
    if indices[-1] - indices[0] + 1 == len(indices):
        return batch if len(indices) == len(batch) else batch[indices[0] : indices[-1] + 1]
    return batch.index_select(0, upload_array(indices, batch.device))
