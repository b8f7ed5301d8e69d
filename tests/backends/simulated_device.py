"""An accelerator for tests: tensors report the meta device, and keep their values in a hidden CPU tensor.

As on CUDA, they cannot be converted to NumPy arrays or combined with host tensors. `record_activity` counts launches
and transfers, here and on CUDA. With TRITON_INTERPRET=1, the device runs the Triton kernels in their interpreter.
"""

import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map

from crispseg.backends.tensor import streams, triton_launch, uploads

aten = torch.ops.aten
DEVICE = torch.device("meta")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONIZING_OPS = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.bincount, aten.equal}
ALLOCATING_OPS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view}


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_on_host = values
        return tensor

    def untyped_storage(self):
        return self.values_on_host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"SimulatedTensor({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _simulate_op(function, args, kwargs or {})


def unwrap_tensors(tree):
    return tree_map(lambda leaf: leaf.values_on_host if isinstance(leaf, SimulatedTensor) else leaf, tree)


def _simulate_op(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    wrappers = {id(tensor.values_on_host): tensor for tensor in tensors if isinstance(tensor, SimulatedTensor)}
    target = kwargs.get("device") or (DEVICE if wrappers else None)
    if wrappers and function.overloadpacket not in {aten.copy_, *INDEXING_OPS}:
        assert all(isinstance(tensor, SimulatedTensor) or not tensor.ndim for tensor in tensors), f"{function} on host"
    if wrappers and function.overloadpacket in INDEXING_OPS:
        assert isinstance(args[0], SimulatedTensor), "A host tensor is indexed with a device tensor."
    host_kwargs = unwrap_tensors(kwargs) | ({"device": "cpu"} if "device" in kwargs else {})
    result = function(*unwrap_tensors(args), **host_kwargs)
    if target != DEVICE or (function.overloadpacket is aten.copy_ and not isinstance(args[0], SimulatedTensor)):
        return result
    if function.overloadpacket in ALLOCATING_OPS - {aten._unsafe_view}:  # Exposes reads of uninitialized memory.
        result.fill_(torch.nan if result.is_floating_point() else torch.iinfo(torch.int8).max)

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        return wrappers[id(value)] if function._schema.is_mutable and id(value) in wrappers else SimulatedTensor(value)

    return tree_map(wrap, result)


class _SimulationMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _simulate_op(function, args, kwargs or {})


class _ConstructorMode(TorchFunctionMode):
    """torch discards the data of a tensor that is constructed on the meta device, so this constructs it on the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        is_constructor = function in (torch.tensor, torch.as_tensor, torch.asarray)
        if is_constructor and kwargs.get("device") == DEVICE and not isinstance(args[0], torch.Tensor):
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(np.array(part) if isinstance(part, list) else part for part in parts), *args[2:]
        return function(*args, **kwargs)


@contextmanager
def _enter_dispatch_mode(mode):
    """Unlike `with mode`, this changes no global variable, so that several threads can use it."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


@contextmanager
def _enter_in_all_threads(create_context):
    """Enter a thread-local context here, and in the threads of `map_images`."""
    bind_current_stream = streams.bind_current_stream

    def bind_context(function, like):
        def run_in_context(argument):
            with create_context():
                return function(argument)

        return bind_current_stream(run_in_context, like)

    with create_context(), mock.patch.object(streams, "bind_current_stream", bind_context):
        yield


@contextmanager
def _enter_simulation_modes():
    with _ConstructorMode(), _enter_dispatch_mode(_SimulationMode()):
        yield


def _interpret_kernel(device, kernel, grid, arguments, options):
    assert all(isinstance(leaf, SimulatedTensor) for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    with torch.utils._python_dispatch._disable_current_modes(), np.errstate(all="ignore"):
        kernel[grid](*unwrap_tensors(arguments), **options)


@contextmanager
def simulate_device(run_kernel=_interpret_kernel if IS_INTERPRETED else None):
    """Yield the simulated device. It uses Triton if there is a `run_kernel`, and torch operations otherwise."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(streams, "get_total_memory", return_value=1 << 33))
        if run_kernel is not None:
            stack.enter_context(mock.patch.object(triton_launch, "can_run_triton", lambda device: device == DEVICE))
            stack.enter_context(mock.patch.object(triton_launch, "_run_kernel", run_kernel))
        stack.enter_context(_enter_in_all_threads(_enter_simulation_modes))
        stack.callback(uploads._get_copies.cache_clear)
        yield DEVICE


@dataclass
class Activity:
    launches: Counter = field(default_factory=Counter)
    """By the name of the torch operation or the Triton kernel."""
    uploads: list = field(default_factory=list)
    downloads: list = field(default_factory=list)
    """The size in bytes of each transfer. A download is any operation for which the host waits."""

    def get_counts(self):
        return dict(self.launches), len(self.uploads), len(self.downloads)


class _ActivityMode(TorchDispatchMode):
    def __init__(self, activity):
        super().__init__()
        self.activity = activity

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, operation = function(*args, **kwargs or {}), function.overloadpacket
        inputs, outputs = ([x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)] for tree in (args, result))
        if function.is_view or operation in ALLOCATING_OPS or all(x.is_cpu for x in inputs + outputs):
            return result
        is_masked = operation is aten.index and any(x.dtype == torch.bool for x in inputs[1:])
        if operation in SYNCHRONIZING_OPS or is_masked:
            self.activity.downloads.append(8)
        elif any(x.is_cpu for x in outputs):
            self.activity.downloads.append(outputs[0].nbytes)
        elif host_inputs := [x for x in inputs if x.is_cpu and (x.ndim or operation is aten._to_copy)]:
            self.activity.uploads.append(host_inputs[0].nbytes)
        else:
            self.activity.launches[operation.__name__] += 1
        return result


@contextmanager
def record_activity():
    """Yield the `Activity` of the device, which grows until the context ends."""
    activity, run_kernel = Activity(), triton_launch._run_kernel

    def count_kernel(device, kernel, *arguments):
        activity.launches[kernel.__name__] += 1
        run_kernel(device, kernel, *arguments)

    with (
        mock.patch.object(triton_launch, "_run_kernel", count_kernel),
        _enter_in_all_threads(lambda: _enter_dispatch_mode(_ActivityMode(activity))),
    ):
        yield activity
