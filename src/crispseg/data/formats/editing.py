"""What the writers of annotation formats share: the function that edits an image's regions, and tracing them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from crispseg.core.detections import Region

if TYPE_CHECKING:
    from crispseg.io.polygons import Convention

type RegionEditor = Callable[[Sequence[Region], tuple[int, int]], Sequence[Region | None]]
"""Takes the regions of one image and its annotated shape. Returns a replacement for each, or None to keep it."""

_VERTEX_OFFSET = 0.1
"""Moves a vertex off its pixel's center, so that tools that round and tools that truncate get the same pixel."""


def trace_rings(region: Region, convention: Convention, tolerance: float | None) -> list[np.ndarray]:
    """Return one ring of (x, y) for each part of `region`, with its holes joined to it."""
    from crispseg.io.polygons import trace_polygons  # Imports Numba, which reading does not need.

    left, top = region.box[:2]
    polygons = trace_polygons(region.mask, tolerance=tolerance, origin=(left, top), convention=convention)
    return [polygon.to_ring() for polygon in polygons]


def trace_single_ring(region: Region, convention: Convention, tolerance: float | None) -> np.ndarray:
    """Return one ring for all parts of `region`, for a format with one polygon per object that truncates vertices."""
    from crispseg.io.polygons import join_rings

    return (join_rings(trace_rings(region, convention, tolerance)) - _VERTEX_OFFSET).round(1)
