"""The image pyramid that all labels share. This code runs unchanged on NumPy arrays and on tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from array_api_compat import array_namespace

type Array = Any
"""A NumPy array or a torch tensor, of float32 unless stated otherwise."""


class Guide(NamedTuple):
    """One pyramid level. The batch size is 1 if all labels share the image."""

    colors: Array
    """(B, C, H, W): the channels in 0..1, divided by `sqrt(color_count)`, then the texture channel if there is one."""
    color_count: int
    coverage: Array
    """(B, H, W): the fraction of each pixel that has data."""
    gradients: Array
    """(B, 2, H, W): the squared color distance to the pixel below and to the pixel on the right."""


def create_guide(colors: Array, coverage: Array) -> Guide:
    """Create a level from scaled `colors` (B, C, H, W), which are 0 wherever `coverage` (B, H, W) is."""
    xp = array_namespace(colors)
    gradients = xp.zeros((len(colors), 2, *colors.shape[2:]), dtype=colors.dtype, device=colors.device)
    for axis, (before, after) in enumerate(
        [((..., slice(-1), slice(None)), (..., slice(1, None), slice(None))), ((..., slice(-1)), (..., slice(1, None)))]
    ):
        distances = gradients[:, axis][before]
        for channel in range(colors.shape[1]):
            difference = colors[:, channel][after] - colors[:, channel][before]
            difference *= difference
            distances += difference
        distances *= coverage[before] * coverage[after]
    return Guide(colors, colors.shape[1], coverage, gradients)


def pool_planes(planes: Array) -> Array:
    """Average 2x2 blocks of the last two axes, whose sizes are even."""
    rows = planes[..., ::2, :] + planes[..., 1::2, :]
    pooled = rows[..., ::2] + rows[..., 1::2]
    pooled *= 0.25
    return pooled


def pool_valid(planes: Array, coverage: Array, pooled_coverage: Array) -> Array:
    """Average the pixels with data in each 2x2 block. A block without data gives 0."""
    return pool_planes(planes * coverage) / (pooled_coverage + 1e-12)


def downsample_guide(guide: Guide) -> Guide:
    """Halve a level. Its gradient energy becomes a texture channel, so fine texture and thin lines stay visible."""
    xp, coverage = array_namespace(guide.colors), pool_planes(guide.coverage)
    coarse = create_guide(
        pool_valid(guide.colors[:, : guide.color_count], guide.coverage[:, None], coverage[:, None]), coverage
    )
    texture = 0.5 * xp.sqrt(pool_planes(guide.gradients[:, :1] + guide.gradients[:, 1:]))
    return coarse._replace(colors=xp.concat([coarse.colors, texture], axis=1))


def remove_texture(guide: Guide) -> Guide:
    return guide._replace(colors=guide.colors[:, : guide.color_count])
