"""Launching the Triton kernels."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch
from torch import Tensor


@cache
def can_run_triton(device: torch.device) -> bool:
    """Triton ships with torch only on Linux, and needs CUDA with compute capability 8.0 and a C compiler."""
    if device.type != "cuda" or find_spec("triton") is None:
        return False
    has_compiler = any(map(which, (os.environ.get("CC", "gcc"), "clang")))
    return has_compiler and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def import_kernel(name: str) -> Any:
    """Return the kernel "module.function" of `triton_kernels`."""
    module_name, function_name = name.split(".")
    return getattr(import_module(f"crispseg.backends.tensor.triton_kernels.{module_name}"), function_name)


def launch_kernel(device: torch.device, name: str, grid: tuple[int, ...], *operands: Any, **options: Any) -> None:
    """Launch a kernel. Its output tensors, and those in tuples, must be contiguous."""
    arguments = [operand.contiguous() if isinstance(operand, Tensor) else operand for operand in operands]
    _run_kernel(device, import_kernel(name), grid, arguments, {"enable_fp_fusion": True} | options)


def _run_kernel(
    device: torch.device, kernel: Any, grid: tuple[int, ...], arguments: list[Any], options: dict[str, Any]
) -> None:
    # Triton launches on the current device, regardless of the tensors' device.
    with torch.cuda.device(device):
        kernel[grid](*arguments, **options)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def count_blocks(size: int, block_size: int) -> int:
    return -(-size // block_size)
