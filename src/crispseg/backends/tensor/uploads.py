"""Host-to-device copies. Small arrays are cached by content, so that a repeated call uploads nothing."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crispseg.backends.tensor import streams
from crispseg.core.device_batching import upload_to_device
from crispseg.utils.errors import InputError

_MAX_CACHED_BYTES = 1 << 18

_captured_tensors: dict[int, Tensor] = {}
"""A CUDA graph holds only the addresses of its inputs, so these must outlive the cache's entries."""


def upload_array(array: Any, device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting for queued work. The result may be shared, and must not be modified."""
    if isinstance(array, Tensor):
        return array.to(device)
    array = np.asarray(array)
    is_cached = device.type != "cpu" and array.nbytes <= _MAX_CACHED_BYTES
    copies = _get_copies((array.tobytes(), array.dtype, array.shape, device)) if is_cached else {}
    if streams.is_capturing(device):
        if not copies:
            raise InputError(
                "A CUDA graph cannot upload host data. Run the same calls once, on inputs of the same shapes, before "
                "the capture, and pass every input as a CUDA tensor."
            )
        tensor = next(iter(copies.values()))
        return _captured_tensors.setdefault(id(tensor), tensor)
    # A copy is ordered only on its own stream.
    if (stream_id := streams.get_stream_id(device)) not in copies:
        with torch.inference_mode(False):  # A later call may save the tensor for a backward pass.
            copies[stream_id] = upload_to_device(array, device)
    return copies[stream_id]


@lru_cache(256)
def _get_copies(key: Hashable) -> dict[int, Tensor]:
    """Return the mutable map from stream ids to the copies of one array."""
    return {}
