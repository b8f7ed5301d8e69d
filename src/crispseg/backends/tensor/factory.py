"""The choice of tensor primitives for a device."""

import torch

from crispseg.backends.tensor import triton_launch
from crispseg.backends.tensor.autograd import TorchBackend
from crispseg.backends.tensor.numba_ops import NumbaOps
from crispseg.backends.tensor.torch_ops import TorchOps
from crispseg.backends.tensor.triton_ops import TritonOps


def can_batch(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether several images can be one problem. The Numba kernels take one at a time, which fits the CPU's cache."""
    return dtype != torch.float32 or device.type != "cpu"


def create_tensor_ops(
    shape: tuple[int, ...],
    label_count: int,
    device: torch.device,
    dtype: torch.dtype,
    thread_count: int,
    *,
    residual_channel_count: int = 0,
    batch_size: int = 1,
) -> TorchOps:
    """Return the fastest primitives that support `device` and `dtype`."""
    if not can_batch(device, dtype) and batch_size == 1:
        return NumbaOps(shape, label_count, thread_count, residual_channel_count=residual_channel_count)
    ops_type = TritonOps if dtype == torch.float32 and triton_launch.can_run_triton(device) else TorchOps
    return ops_type(
        shape, label_count, device, dtype, residual_channel_count=residual_channel_count, batch_size=batch_size
    )


def create_torch_backend(
    shape: tuple[int, ...],
    label_count: int,
    device: torch.device,
    *,
    residual_channel_count: int = 0,
    batch_size: int = 1,
    dtype: torch.dtype = torch.float32,
    thread_count: int = 1,
) -> TorchBackend:
    """Return the differentiable backend on the fastest primitives for `device`."""
    return TorchBackend(
        create_tensor_ops(
            shape,
            label_count,
            device,
            dtype,
            thread_count,
            residual_channel_count=residual_channel_count,
            batch_size=batch_size,
        )
    )
