"""Refining the shapes of one image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crispseg.core.detections import Region
from crispseg.crf.model import CRF
from crispseg.data.mask_alignment import MaskOrientation, read_annotated_image
from crispseg.io.raster import Raster
from crispseg.refinement.instances import refine_instances


@dataclass(frozen=True)
class ShapeSettings:
    """The arguments of `refine_annotations` that determine its shapes. Their `repr` identifies a run."""

    crf: CRF | None
    max_boundary_error: float | None
    tolerance: float | None
    value_range: tuple[float, ...] | None
    mask_orientation: MaskOrientation


@dataclass
class ShapeRefiner:
    """The `RegionEditor` of one image. It counts the shapes that it gets and that it replaces."""

    settings: ShapeSettings
    thread_count: int
    image: Raster
    annotation_path: Path
    is_displayed: bool
    shape_count: int = 0
    changed_count: int = 0

    def __call__(self, regions: Sequence[Region], shape: tuple[int, int]) -> list[Region | None]:
        settings = self.settings
        if not any(region.mask.size for region in regions):
            return [None] * len(regions)
        pixels, nodata_mask = read_annotated_image(
            self.image, regions, shape, self.annotation_path, settings.mask_orientation, is_displayed=self.is_displayed
        )
        result = refine_instances(
            pixels,
            masks=list(regions),
            crf=settings.crf,
            max_boundary_error=settings.max_boundary_error,
            channel_axis=-1 if pixels.ndim > 2 else None,
            value_range=settings.value_range,
            nodata=nodata_mask,
            threads=self.thread_count,
        )
        # An unchanged polygon keeps its subpixel vertices, unless the caller asks for a tolerance.
        replacements = [
            after if after.mask.size and (settings.tolerance is not None or not _is_equal(before, after)) else None
            for before, after in zip(regions, result.regions, strict=True)
        ]
        self.shape_count += len(regions)
        self.changed_count += sum(region is not None for region in replacements)
        return replacements


def _is_equal(first: Region, second: Region) -> bool:
    return first.window == second.window and np.array_equal(first.mask, second.mask)
