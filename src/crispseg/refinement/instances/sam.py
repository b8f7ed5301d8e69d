"""The SAM stage of `refine_instances`: each instance is corrected as one object."""

from __future__ import annotations

from collections.abc import Sequence

from crispseg.core.detections import Region
from crispseg.refinement.instances.planes import Plane
from crispseg.refinement.sam.corrector import SamCorrector
from crispseg.utils.types import Shape


def correct_planes(
    planes: Sequence[Plane], shape: Shape, corrector: SamCorrector
) -> tuple[list[Plane], dict[int, Region]]:
    """Return the instances after SAM, and by index the original mask of each that it has corrected."""
    corrected, originals = list(planes), {}
    for index, plane in enumerate(planes):
        if (window := plane.find_support(shape)) is None:
            continue
        mask = plane.read_window(window, shape) > 0
        region = Region.from_mask(mask, [side.start for side in window])
        if (correction := corrector.correct_region(region)) is not None:
            new_region = Region.from_mask(correction.logits > 0, [side.start for side in correction.window])
            corrected[index], originals[index] = Plane.from_region(new_region), region
    return corrected, originals
