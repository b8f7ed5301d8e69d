"""The choice between the two CPU backends."""

from math import prod

from crispseg.backends.cpu.active_set import ActiveSetBackend
from crispseg.backends.cpu.backend import CpuBackend

MIN_APPROXIMATION_PIXELS = 1 << 14
"""The pixel count below which the active set and the smoothness stencil save no time."""
_MIN_ACTIVE_SET_ITERATIONS = 3


def create_cpu_backend(
    shape: tuple[int, ...],
    label_count: int,
    *,
    residual_channel_count: int = 0,
    thread_count: int = 1,
    iterations: int = 0,
    tolerance: float | None = None,
) -> CpuBackend:
    """Return the faster backend for `iterations` iterations. `tolerance=None` requires exact marginals."""
    options = {"residual_channel_count": residual_channel_count, "thread_count": thread_count}
    if tolerance is None or iterations < _MIN_ACTIVE_SET_ITERATIONS or prod(shape) < MIN_APPROXIMATION_PIXELS:
        return CpuBackend(shape, label_count, **options)
    return ActiveSetBackend(shape, label_count, tolerance=tolerance, iterations=iterations, **options)
