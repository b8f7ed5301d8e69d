"""Instances on an accelerator. The number of transfers does not grow with the number of instances.

Full-size planes are scanned on their device, and only their crops are copied. Crops are packed on the host, where many
small operations are cheap, and the packed scores are refined on the device.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from crispseg.core.arrays import DeviceArray, get_namespace, is_accelerator_tensor
from crispseg.core.device_batching import copy_to_host
from crispseg.crf.model import CRF
from crispseg.refinement.batches import map_images
from crispseg.refinement.instances.crops import create_crop
from crispseg.refinement.instances.inputs import Stack
from crispseg.refinement.instances.planes import Plane
from crispseg.utils.types import Shape

_MAX_COPIED_CELLS = 1 << 22


def copy_small_stack(stack: Stack) -> Stack:
    """Copy a `stack` on an accelerator to the host if that costs less than scanning it there."""
    tensors = stack if isinstance(stack, list) else [stack]
    if not (tensors and all(map(is_accelerator_tensor, tensors))):
        return stack
    if sum(tensor.numel() for tensor in tensors) <= _MAX_COPIED_CELLS:
        return copy_to_host(tensors) if isinstance(stack, list) else copy_to_host(tensors)[0]
    is_uniform = isinstance(stack, list) and len({tensor.shape for tensor in tensors}) == 1
    return get_namespace(tensors[0]).stack(tensors) if is_uniform else stack


def copy_crops(planes: Sequence[Plane], shape: Shape, crf: CRF | None) -> list[Plane]:
    """Replace `planes` on an accelerator with the parts that `create_crop` selects, on the host."""
    if not (planes and is_accelerator_tensor(planes[0].cells)):
        return list(planes)
    crops = map_images(lambda index, _: create_crop(planes[index], shape, crf), len(planes), like=planes[0].cells)
    tensors: list[DeviceArray] = [crop.plane.cells for crop in crops if crop]
    arrays, empty_cells = iter(copy_to_host(tensors)), np.zeros((0,) * len(shape), bool)
    return [
        replace(crop.plane, cells=next(arrays)) if crop else replace(plane, cells=empty_cells)
        for crop, plane in zip(crops, planes, strict=True)
    ]
