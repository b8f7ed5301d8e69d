"""Conversion of array arguments, and checks of their values."""

import os
import sys
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.device_batching import read_tensor
from crispseg.utils.errors import InputError

type DeviceArray = Any
"""A NumPy array or a torch tensor. torch is an optional dependency, so its type cannot be named."""


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor. It does not import torch."""
    return hasattr(value, "detach")


def is_accelerator_tensor(value: DeviceArray) -> bool:
    """Whether `value` is a torch tensor on a device other than the CPU."""
    return is_tensor(value) and value.device.type != "cpu"


def get_namespace(array: DeviceArray) -> ModuleType:
    """Return the module whose functions take `array`: torch or NumPy."""
    return sys.modules["torch"] if is_tensor(array) else np


def to_numeric_array(value: Any, name: str) -> NDArray[Any]:
    """Convert `value` to a non-empty NumPy array of real numbers, without a copy where possible."""
    if is_accelerator_tensor(value):
        value = read_tensor(value.detach())
    elif is_tensor(value):  # It may require grad or be bfloat16.
        value = value.detach()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers, but it cannot be converted to one: {error}") from error
    if array.dtype.kind not in "buif":
        is_path = isinstance(value, str | os.PathLike) and PurePath(value).suffix
        hint = " Read a file with crispseg.io first." if is_path else ""
        raise InputError(f"{name} must be an array of real numbers, but it is {_describe_type(value, array)}.{hint}")
    if array.size == 0:
        raise InputError(f"{name} must not be empty, but its shape is {array.shape}.")
    return array


def to_masked_array(value: Any, name: str) -> NDArray[Any]:
    """Convert as `to_numeric_array` does, but keep the mask of a masked array that masks any value."""
    array = to_numeric_array(value, name)
    return np.ma.array(array, mask=value.mask) if split_mask(value)[1] is not None else array


def to_image_array(value: Any, name: str) -> NDArray[Any]:
    """Convert as `to_masked_array` does, but read a Pillow palette image as colors instead of indices."""
    return to_masked_array(value.convert("RGB") if getattr(value, "mode", None) in ("P", "PA") else value, name)


def split_mask(array: DeviceArray) -> tuple[DeviceArray, NDArray[np.bool_] | None]:
    """Return the data of a possibly masked array, and its mask, or None if no value is masked."""
    # Testing for the attribute first avoids importing numpy.ma.
    if hasattr(array, "mask") and np.ma.isMaskedArray(array):
        return array.data, np.ma.getmaskarray(array) if array.mask.any() else None
    return array, None


def check_no_invalid_values(is_invalid: NDArray[np.bool_], name: str, description: str, fix: str) -> None:
    """Raise `InputError` with the count and the first index if any element of `is_invalid` is set."""
    if count := int(np.count_nonzero(is_invalid)):
        first_index = tuple(int(index) for index in np.unravel_index(is_invalid.argmax(), is_invalid.shape))
        raise InputError(
            f"{name} has {count:,} {description} value{'s' * (count > 1)}, the first at {first_index}. {fix}"
        )


def check_integer(value: object, name: str, minimum: int) -> int:
    """Return `value` as an int, or raise `InputError` if it is not an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name}= must be an integer of at least {minimum}, but it is {value!r}.", parameter=name)
    return int(value)


def _describe_type(value: object, array: NDArray[Any]) -> str:
    return f"an array of {array.dtype}" if array.ndim else "None" if value is None else f"a {type(value).__name__}"
