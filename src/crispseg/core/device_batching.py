"""Operations on one image's tensors that the images of a batch share: one launch or one transfer serves all of them.

Each function may be called anywhere. Inside `map_lockstep`, it waits for the other images' calls.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.utils.lockstep import call_batched

type Tensor = Any
"""A torch tensor. torch is an optional dependency, so its type cannot be named."""


class Selection(NamedTuple):
    """The arguments of `read_elements`."""

    array: Any
    indices: Sequence[NDArray[np.integer]]
    first_axis: int = 0


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    tensor: Tensor
    arguments: tuple[Hashable, ...]
    operands: Sequence[NDArray[Any]]


class _Gather(NamedTuple):
    source: Tensor
    """A view of the whole storage, whose first axis has the stride 1."""
    offsets: NDArray[np.int64]


def apply_batched(
    function: Callable[..., Tensor], array: Any, *arguments: Hashable, operands: Sequence[NDArray[Any]] = ()
) -> Any:
    """Return `function(array[None], *arguments)[0]`. `function` must treat the entries of axis 0 independently.

    The images of one call have equal `arguments`. Their `operands` follow those, stacked and on the device of `array`.
    A NumPy array is processed at once.
    """
    if not hasattr(array, "detach"):
        return function(array[None], *arguments, *(operand[None] for operand in operands))[0]
    return call_batched(_apply_calls, _Call(function, array, arguments, operands))


def read_batched(
    function: Callable[..., Tensor], tensor: Tensor, *arguments: Hashable, operands: Sequence[NDArray[Any]] = ()
) -> NDArray[Any]:
    """Compute `apply_batched`, and copy its result to the host."""
    return call_batched(_read_request_lists, [_Call(function, tensor, arguments, operands)])[0]


def convert_tensor(tensor: Tensor, dtype: Any) -> Tensor:
    """Return a contiguous tensor of the torch `dtype`."""
    return tensor if tensor.dtype == dtype and tensor.is_contiguous() else apply_batched(_convert_batch, tensor, dtype)


def look_up_values(table: NDArray[Any], indices: Tensor) -> Tensor:
    """Return `table[indices]` on the device of `indices`, for a 1-D `table`."""
    # torch cannot gather the wider unsigned types.
    padded = np.zeros(_round_table_size(len(table)), np.int64 if table.dtype.char in "HILQ" else table.dtype)
    padded[: len(table)] = table
    return apply_batched(_gather_values, indices, operands=[padded])


def read_presence(indices: Tensor, count: int) -> NDArray[np.bool_]:
    """Return for each value below `count` whether it occurs in `indices`, which holds no other value."""
    return read_batched(_mark_values, indices, _round_table_size(count))[:count]


def upload_batched(array: NDArray[Any], device: Any) -> Tensor:
    """Copy `array` to `device`. On the CPU, the result shares its memory."""
    if device.type == "cpu":
        return sys.modules["torch"].as_tensor(array)
    return call_batched(_upload_arrays, (array, device), key=(array.dtype, device))


def upload_to_device(array: NDArray[Any], device: Any) -> Tensor:
    """Copy `array` to `device` in the calling thread. On CUDA the copy does not wait for queued work."""
    tensor = sys.modules["torch"].from_numpy(np.array(array, order="C"))
    return tensor.to(device, non_blocking=device.type == "cuda")


def read_tensor(tensor: Tensor) -> NDArray[Any]:
    """Copy `tensor` to the host. Half precision becomes float32."""
    return read_batched(_return_unchanged, tensor)


def read_extremes(array: Any) -> tuple[float, float]:
    """Return the minimum and the maximum of an array or a tensor. Both are NaN if any value is."""
    is_host = isinstance(array, np.ndarray)
    minimum, maximum = (array.min(), array.max()) if is_host else read_batched(_find_extremes, array)
    return float(minimum), float(maximum)


def read_elements(array: Any, indices: Sequence[NDArray[np.integer]], first_axis: int = 0) -> NDArray[Any]:
    """Return `array[:, ..., *indices]` on the host. The `indices` start at `first_axis`, and are non-negative."""
    return read_selections(Selection(array, indices, first_axis))[0]


def read_selections(*selections: Selection) -> list[NDArray[Any]]:
    """Compute `read_elements` for several arrays or tensors, with one transfer."""
    requests = [_create_request(selection) for selection in selections if not isinstance(selection.array, np.ndarray)]
    responses = zip(requests, call_batched(_read_request_lists, requests) if requests else [], strict=True)
    results = []
    for array, indices, first_axis in selections:
        request, values = (None, array) if isinstance(array, np.ndarray) else next(responses)
        if isinstance(request, _Gather):
            shape = *array.shape[:first_axis], *request.offsets.shape, *array.shape[first_axis + len(indices) :]
            results.append(np.moveaxis(values, 0, first_axis).reshape(shape))
        elif len(indices) == 1 and values.flags.c_contiguous:
            results.append(values.take(indices[0], first_axis))  # Several times faster than indexing.
        else:
            index: Any = (*[slice(None)] * first_axis, *indices)
            results.append(values[index])
    return results


def _create_request(selection: Selection) -> _Call | _Gather:
    """Request the selected elements, or the whole tensor if it is no larger."""
    tensor, indices, first_axis = selection
    index_axes = slice(first_axis, first_axis + len(indices))
    offsets = np.asarray(sum(map(np.multiply, indices, np.array(tensor.stride()[index_axes], np.int64))))
    sizes, strides = ((*parts[:first_axis], *parts[index_axes.stop :]) for parts in (tensor.shape, tensor.stride()))
    if offsets.size * prod(sizes) >= tensor.numel():
        return _Call(_return_unchanged, tensor, (), ())
    extent = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    length = tensor.untyped_storage().nbytes() // tensor.element_size() - extent
    return _Gather(tensor.as_strided((length, *sizes), (1, *strides), 0), offsets + tensor.storage_offset())


def stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors that need no gradient. The result is a view if they are evenly spaced views of one storage."""
    first = tensors[0]
    if len(tensors) == 1:
        return first[None]
    steps = set(np.diff([tensor.storage_offset() for tensor in tensors]).tolist())
    if len(steps) == 1 and min(steps) >= 0 and len({_describe_view(tensor) for tensor in tensors}) == 1:
        return first.as_strided((len(tensors), *first.shape), (*steps, *first.stride()), first.storage_offset())
    return sys.modules["torch"].stack(list(tensors))


def describe_array(array: Any) -> Hashable:
    """Return what arrays or tensors must have in common to be stacked."""
    return tuple(array.shape), str(array.dtype), array.device


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices at which each distinct key occurs."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def _describe_view(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage(), tensor.stride(), describe_array(tensor)


def _describe_request(request: _Call | _Gather) -> Hashable:
    if isinstance(request, _Gather):
        return _describe_view(request.source)
    return request.function, request.arguments, *map(describe_array, (request.tensor, *request.operands))


def _execute_group(requests: Sequence[Any]) -> Tensor:
    if isinstance(first := requests[0], _Call):
        stacks = map(np.stack, zip(*(request.operands for request in requests), strict=True))
        operands = [upload_to_device(stack, first.tensor.device) for stack in stacks]
        return first.function(stack_tensors([request.tensor for request in requests]), *first.arguments, *operands)
    dtype = np.int32 if first.source.untyped_storage().nbytes() < 2**31 else np.int64
    offsets = np.concatenate([request.offsets for request in requests], axis=None, dtype=dtype)
    return first.source[upload_to_device(offsets, first.source.device)]


def _apply_calls(calls: Sequence[_Call]) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    for indices in group_indices(map(_describe_request, calls)):
        results.update(zip(indices, _execute_group([calls[index] for index in indices]), strict=True))
    return [results[index] for index in range(len(calls))]


def _read_request_lists(request_lists: Sequence[Sequence[_Call | _Gather]]) -> list[list[NDArray[Any]]]:
    results = iter(_read_requests([*chain(*request_lists)]))
    return [[*islice(results, len(requests))] for requests in request_lists]


def _read_requests(requests: Sequence[Any]) -> list[NDArray[Any]]:
    groups = group_indices(map(_describe_request, requests))
    arrays = copy_to_host([_execute_group([requests[index] for index in indices]) for indices in groups])
    results: dict[int, NDArray[Any]] = {}
    for indices, array in zip(groups, arrays, strict=True):
        if isinstance(requests[indices[0]], _Gather):
            parts = np.split(array, np.cumsum([requests[index].offsets.size for index in indices[:-1]], dtype=np.intp))
        else:
            parts = [array[row, ...] for row in range(len(array))]
        results.update(zip(indices, parts, strict=True))
    return [results[index] for index in range(len(requests))]


def copy_to_host(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """Copy `tensors` to the host, with one transfer for each device. Half precision becomes float32."""
    xp, arrays = sys.modules["torch"], dict[int, NDArray[Any]]()
    for indices in group_indices(tensor.device for tensor in tensors):
        # With the widest elements first, every part of the buffer is aligned.
        indices.sort(key=lambda index: -tensors[index].element_size())
        parts = [tensors[index].detach().contiguous().view(-1) for index in indices]
        # A single element counts as contiguous with any stride.
        parts = [part.as_strided(part.shape, (1,)).view(xp.uint8) for part in parts]
        buffer = (parts[0] if len(parts) == 1 else xp.cat(parts)).cpu()
        for index, part in zip(indices, buffer.split([len(part) for part in parts]), strict=True):
            values = part.view(tensors[index].dtype).view(tensors[index].shape)
            arrays[index] = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    return [arrays[index] for index in range(len(tensors))]


def _return_unchanged(batch: Tensor) -> Tensor:
    return batch


def _find_extremes(batch: Tensor) -> Tensor:
    axes = tuple(range(1, batch.ndim))
    return sys.modules["torch"].stack([batch.amin(axes), batch.amax(axes)], 1)


def _convert_batch(batch: Tensor, dtype: Any) -> Tensor:
    return batch.to(dtype).contiguous()


def _round_table_size(size: int) -> int:
    """Round up coarsely, so that the images of a batch mostly agree."""
    return max(512, 1 << (size - 1).bit_length())


def _gather_values(indices: Tensor, tables: Tensor) -> Tensor:
    return tables.gather(1, indices.flatten(1).long()).view(indices.shape)


def _mark_values(indices: Tensor, size: int) -> Tensor:
    flags = indices.new_zeros(len(indices), size, dtype=sys.modules["torch"].bool)
    return flags.scatter_(1, indices.flatten(1).long(), True)


def _upload_arrays(requests: Sequence[tuple[NDArray[Any], Any]]) -> list[Tensor]:
    arrays = [array for array, _ in requests]
    parts = upload_to_device(np.concatenate(arrays, axis=None), requests[0][1]).split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
