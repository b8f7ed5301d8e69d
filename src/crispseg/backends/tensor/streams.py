"""The state of a CUDA device: the current stream, whether it is being captured in a graph, and the memory size."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def bind_current_stream[A, R](function: Callable[[A], R], like: Tensor) -> Callable[[A], R]:
    """Make `function` queue its work, in any thread, on this thread's stream for the device of `like`."""
    if like.device.type != "cuda":
        return function
    stream = torch.cuda.current_stream(like.device)

    def run_on_stream(argument: A) -> R:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            return function(argument)

    return run_on_stream


def is_capturing(device: torch.device) -> bool:
    """Whether the work on `device` is being recorded in a CUDA graph, which forbids transfers from and to the host."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def get_stream_id(device: torch.device) -> int:
    return torch.cuda.current_stream(device).stream_id if device.type == "cuda" else 0


def get_total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
