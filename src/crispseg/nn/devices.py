"""Device and precision selection."""

import ctypes
import platform
from typing import Literal

import torch

from crispseg.utils.errors import InputError

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Validate `device`. None and "auto" select the accelerator if there is one, and otherwise the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device == "auto":
        return accelerator or torch.device("cpu")
    try:
        requested = torch.device(device)
    except RuntimeError as error:
        raise InputError(
            f"device={device!r} is not a device. Use auto, cpu, cuda, cuda:1 or mps.", parameter="device"
        ) from error
    if requested.type != "cpu" and (accelerator is None or accelerator.type != requested.type):
        raise InputError(f"device={device!r} is not available on this machine. Use auto or cpu.", parameter="device")
    if requested.type != "cpu" and (requested.index or 0) >= (device_count := torch.accelerator.device_count()):
        raise InputError(f"device={device!r} does not exist. Use an index below {device_count}.", parameter="device")
    return requested


def resolve_dtype(precision: Precision) -> torch.dtype:
    """Return the autocast dtype for prediction. "auto" is float32, so that labels do not depend on the hardware."""
    if precision != "auto" and precision not in _DTYPES:
        raise InputError(f"precision={precision!r} is invalid. Use auto, fp32, bf16 or fp16.", parameter="precision")
    return _DTYPES.get(precision, torch.float32)


def resolve_training_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the autocast dtype for training steps. "auto" is bfloat16 if `device` supports it natively."""
    if precision != "auto":
        return resolve_dtype(precision)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def disable_malloc_trimming() -> None:
    """Make glibc reuse freed feature maps for the rest of the process. Only command-line programs may call this.

    By default glibc returns large blocks to the kernel, and the page faults take a tenth of a CPU forward pass.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_mixed_precision = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed_precision else None, enabled=is_mixed_precision)
