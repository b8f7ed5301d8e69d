"""Validation of the arrays of `refine_instances`: their axes, and whether they are masks, probabilities or logits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import log, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, get_namespace, is_accelerator_tensor, split_mask, to_numeric_array
from crispseg.core.detections import MAX_DETECTIONS, Region
from crispseg.core.layout import MAX_PHOTO_CHANNELS
from crispseg.core.limits import check_limit
from crispseg.core.mattes import is_soft_mask
from crispseg.core.scores import MAX_OVERSHOOT, check_no_nan, select_one_argument
from crispseg.refinement.instances.planes import PlaneKind, is_bool_array
from crispseg.utils.errors import InputError
from crispseg.utils.types import Axis, Shape

MAX_MASK_HEAD_SIZE = 64
"""The side of the largest usual per-box mask."""
_MAX_SAMPLE_COUNT = 1 << 16


class CroppedMasks(list[Region]):
    """The regions of an image of `shape`, which is None for the refined image, with the `ids` that they had in it."""

    def __init__(self, regions: Iterable[Region], shape: Shape | None = None, ids: Sequence[int] | None = None) -> None:
        super().__init__(regions)
        self.shape, self.ids = shape, ids


type Stack = DeviceArray
"""One entry per instance: an array or tensor, a list of them, or `CroppedMasks`."""


def select_instance_argument[T](masks: T | None, logits: T | None, probs: T | None) -> tuple[PlaneKind, T]:
    """Return the name and the value of the one argument that is not None."""
    arguments: dict[PlaneKind, T | None] = {"masks": masks, "logits": logits, "probs": probs}
    return select_one_argument(arguments)


def prepare_stack(value: Any, name: str, image_shape: Shape, is_volume: bool) -> Stack:
    """Convert `value` to one entry per instance, without singleton axes. Arrays are not copied.

    `is_volume` says that the caller has declared the image, whose shape includes its channels, to be one.
    """
    if isinstance(value, CroppedMasks):
        return value
    if isinstance(value, list | tuple):
        if all(isinstance(entry, Region) for entry in value):
            return CroppedMasks(value)
        entries = [to_device_array(entry, name) for entry in value]
        entries = [entry[0] if entry.ndim == 3 and len(entry) == 1 else entry for entry in entries]
        if len(axis_counts := {entry.ndim for entry in entries}) > 1:
            raise InputError(
                f"The entries of {name}= need the same number of axes, but they have {sorted(axis_counts)}.",
                parameter=name,
            )
        if axis_counts.pop() > 1:
            return entries
    array = to_device_array(value, name)
    if array.ndim == 0 or (len(array) and (array.ndim < 2 or 0 in array.shape)):
        raise InputError(f"{name}= must be (N, H, W), but its shape is {tuple(array.shape)}.", parameter=name)
    if not len(array):
        return []
    may_be_volume = is_volume or len(image_shape) == 4 or _is_gray_volume(image_shape)
    while array.ndim > 3 + may_be_volume and 1 in array.shape[:2]:
        array = array[:, 0] if array.shape[1] == 1 else array[0]
    if array.ndim == 4 and not may_be_volume:
        raise InputError(
            f"{name}= must be (N, H, W) or (N, 1, H, W), but its shape is {tuple(array.shape)}. If it has several "
            "candidates for each instance, as SAM's multimask output does, select them with Instances.from_sam. If the "
            "image is a thin volume, pass channel_axis=None.",
            parameter=(name, "channel_axis"),
        )
    shape, rank = tuple(array.shape), array.ndim - 1
    if array.ndim == 2 or (may_be_volume and shape in (image_shape[-3:], image_shape[:3])):
        array = array[None]
    elif array.ndim == 4 and shape[1] == 1 and not is_volume and len(image_shape) == 3:
        array = array[:, 0]  # The image has many channels.
    elif shape[:-1] == max(image_shape[:rank], image_shape[-rank:], key=prod) != shape[1:]:
        array = get_namespace(array).moveaxis(array, -1, 0)
    check_limit(len(array), MAX_DETECTIONS, "instances", "Drop those with low scores.")
    if name == "masks" and len(array) == 1 and (ids := _find_instance_ids(array)) not in ([], [255]):
        return CroppedMasks(split_id_image(array[0], ids), tuple(array.shape[1:]), ids)
    return array


def to_device_array(value: Any, name: str) -> DeviceArray:
    """Convert `value` as `to_numeric_array` does, but keep empty arrays and tensors on an accelerator.

    Masked values become background.
    """
    if is_accelerator_tensor(value):
        return value.detach()
    if 0 in getattr(value, "shape", ()):
        return np.zeros(tuple(value.shape), bool)
    if split_mask(value)[1] is not None:
        value = value.filled(
            -np.inf if name == "logits" and value.dtype.kind == "f" else value.compressed().min(initial=0)
        )
    return to_numeric_array(value, name)


def split_id_image(id_image: DeviceArray, ids: Sequence[int]) -> CroppedMasks:
    """Create one region for each of `ids`, which is empty if `id_image` lacks that id."""
    from scipy.ndimage import find_objects

    values, order = to_numeric_array(id_image, "masks"), np.argsort(ids)
    indices = order[np.searchsorted(ids, values, sorter=order).clip(max=len(ids) - 1)]
    indices = np.where(np.take(ids, indices) == values, indices + 1, 0)
    windows = [window or (slice(0, 0),) * values.ndim for window in find_objects(indices, len(ids))]
    return CroppedMasks(
        (Region(window, values[window] == id_) for id_, window in zip(ids, windows, strict=True)), values.shape
    )


def get_cell_shape(stack: Stack) -> Shape | None:
    """Return the shape of the first instance's array, or None if there is no instance."""
    if isinstance(stack, CroppedMasks):
        return stack.shape or (stack[0].mask.shape if stack else None)
    return tuple(stack[0].shape) if len(stack) else None


def find_image_axes(image_shape: Shape, cell_shape: Shape | None, channel_axis: Axis) -> tuple[Shape, int | None]:
    """Return the image's spatial shape and channel axis. `cell_shape` is that of an instance, if there is one."""
    axis_count = len(image_shape)
    rank = 2 + (axis_count == 4 or _is_gray_volume(image_shape)) if cell_shape is None else len(cell_shape)
    axes: list[Any] = [channel_axis] if channel_axis != "auto" else [None] if axis_count == rank else [-1, 0]
    shapes = {
        axis: image_shape if axis is None else tuple(np.delete(image_shape, axis).tolist())
        for axis in axes
        if axis is None or axis in range(-axis_count, axis_count)
    }
    ranks = {2, 3} if cell_shape is None else {rank} & {2, 3}
    if not (shapes := {axis: shape for axis, shape in shapes.items() if len(shape) in ranks}):
        instances = "" if cell_shape is None else f", and an instance has shape {cell_shape}"
        raise InputError(
            "Expected an image (H, W[, C]) with instances (N, H, W), or the same with a depth axis, but the image has "
            f"shape {image_shape} with channel_axis={channel_axis!r}{instances}.",
            parameter="channel_axis",
        )
    axis = max(shapes, key=lambda axis: (shapes[axis] == cell_shape, prod(shapes[axis])))
    return shapes[axis], axis


def infer_kind(stack: Stack, name: PlaneKind, threshold: float) -> tuple[PlaneKind, float, float]:
    """Return what the values of `stack` are, `threshold` in their unit, and the value of a probability of 1."""
    arrays = [cells for cells in (stack if isinstance(stack, list) else [stack]) if 0 not in cells.shape]
    if all(map(is_bool_array, arrays)):
        return "masks", 0.5, 1.0
    maximum = float(np.max([float(cells.max()) for cells in arrays]))
    if not maximum < np.inf:
        for cells in arrays:
            check_no_nan(cells, name)
    sample = np.concatenate([_sample_values(cells, len(arrays)) for cells in arrays])
    minimum, is_integer = float(sample.min()), bool((sample == np.rint(sample)).all())
    is_binary = minimum >= 0 and maximum % 1 == 0 and bool(np.isin(sample, (0, maximum)).all())
    if is_binary and (name == "masks" or maximum in (0, 1, 255)) and not _has_intermediate_values(arrays, maximum):
        return "masks", 0.5 * max(maximum, 1), max(maximum, 1)
    if minimum >= (0 if name == "logits" else -MAX_OVERSHOOT) and maximum <= 1 + MAX_OVERSHOOT:
        return "probs", threshold, 1.0
    if (name == "logits" and minimum != 0) or (name == "masks" and minimum < 0):
        return "logits", log(threshold / (1 - threshold)), 1.0
    if minimum < 0:
        raise InputError(
            f"probs= must not be negative, but it holds {minimum:.3g}. Pass a network's raw outputs as logits=.",
            parameter=("probs", "logits"),
        )
    if name == "masks" and is_integer and not _has_intermediate_values(arrays, None):
        return "masks", 0.5, 1.0  # Each mask holds its own id.
    if is_integer and 100 < maximum <= 255:
        return "probs", 255 * threshold, 255.0
    raise InputError(
        f"{name}= has values from 0 to {maximum:.3g}, which are neither probabilities nor logits. Divide them by the "
        "value that stands for a probability of 1, or pass class activation maps through Instances.from_cams.",
        parameter=name,
    )


def _is_gray_volume(image_shape: Shape) -> bool:
    return len(image_shape) == 3 and min(image_shape[::2]) > MAX_PHOTO_CHANNELS


def _find_instance_ids(plane: DeviceArray) -> list[int]:
    """Return the positive ids in a (1, ...) `plane`, or none if it holds scores or a mask with soft edges."""
    if is_bool_array(plane) or not plane.max() > 1 or plane.min() < -1:
        return []
    values = to_numeric_array(plane, "masks")
    ids = np.unique(values[values > 0])
    return [] if (ids % 1).any() or is_soft_mask(values) else ids.astype(np.int64).tolist()


def _sample_values(cells: DeviceArray, array_count: int) -> NDArray[np.float64]:
    """Read a regular grid over the last two axes, with a bounded number of values over `array_count` arrays."""
    step = int((prod(cells.shape) * array_count / _MAX_SAMPLE_COUNT) ** 0.5) + 1
    return to_numeric_array(cells[..., ::step, ::step], "masks").astype(np.float64).ravel()


def _has_intermediate_values(arrays: list[DeviceArray], maximum: float | None) -> bool:
    """Whether an instance has values between 0 and `maximum`, or its own maximum. A few instances are examined."""
    entries = arrays[0] if len(arrays) == 1 and arrays[0].ndim > 2 else arrays
    return any(
        bool(((cells > 0) & (cells < (maximum or cells.max()))).any()) for cells in entries[:: len(entries) // 4 + 1]
    )
