"""Pixels that several instances share: assigning each to one of them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from crispseg.core.detections import Region
from crispseg.refinement.instances.crops import RefinedInstance
from crispseg.refinement.instances.planes import create_region, find_overlap

_MIN_PART_COVERAGE, _MAX_PART_AREA = 0.8, 0.6
"""An instance is a part of another that covers this fraction of it, if it has at most this fraction of its area."""


def _are_nested(regions: Sequence[Region], areas: NDArray[np.intp]) -> bool:
    """Whether each of `regions` lies inside the next larger one."""
    order = np.argsort(areas).tolist()
    return all(_count_shared(regions[inner], regions[outer]) == areas[inner] for inner, outer in pairwise(order))


def resolve_overlaps(instances: Sequence[RefinedInstance], scores: NDArray[np.float64] | None) -> list[Region]:
    """Give each shared pixel to one instance.

    A part wins over the instance that contains it. Otherwise the highest product of the pixel's probability and the
    instance's score wins, and then the lowest index.
    """
    weights = np.ones(len(instances), np.float32) if scores is None else scores.astype(np.float32) + 1e-6
    regions = [instance.region for instance in instances]
    areas = np.array([np.count_nonzero(region.mask) for region in regions])
    boxes, is_nested = np.array([region.box for region in regions]), _are_nested(regions, areas)
    # Each pixel of an instance is either unclaimed or owned by the best instance so far, so the owner is unique.
    masks = [region.mask.copy() for region in regions]
    for index, region in enumerate(regions):
        rank = len(region.window)
        is_near = ((boxes[:index, :rank] < boxes[index, rank:]) & (boxes[:index, rank:] > boxes[index, :rank])).all(1)
        for other in np.flatnonzero(is_near).tolist():
            in_own, in_other = find_overlap(region.window, regions[other].window)
            is_shared = masks[index][in_own] & masks[other][in_other]
            if not is_shared.any():
                continue
            smaller, larger = sorted((areas[index], areas[other]))
            is_part = _count_shared(region, regions[other]) >= _MIN_PART_COVERAGE * smaller
            if is_part and (smaller <= _MAX_PART_AREA * larger or (is_nested and scores is None and smaller < larger)):
                is_winner = np.asarray(areas[index] == smaller)
            else:
                own_priority = weights[index] * instances[index].confidence[in_own]
                is_winner = own_priority > weights[other] * instances[other].confidence[in_other]
            masks[other][in_other] &= ~(is_shared & is_winner)
            masks[index][in_own] &= ~(is_shared & ~is_winner)
    return [create_region(mask, region.window) for mask, region in zip(masks, regions, strict=True)]


def _count_shared(first: Region, second: Region) -> int:
    in_first, in_second = find_overlap(first.window, second.window)
    return int(np.count_nonzero(first.mask[in_first] & second.mask[in_second]))
