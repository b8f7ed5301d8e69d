"""Refining a few planes as one problem, in which each combination of them that occurs in the input is a class.

Nested regions stay nested and disjoint ones stay disjoint. Each class also has its own colors, whereas one plane
against all the rest would spread into an adjacent region that resembles it more than the background does.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np

from crispseg.core.arrays import DeviceArray
from crispseg.core.guide_image import GuideImage
from crispseg.crf.model import CRF
from crispseg.crf.resolution import resolve_crf
from crispseg.io.lazy_array import get_window_shape
from crispseg.refinement.instances.atlas import Atlas
from crispseg.refinement.instances.crops import Crop, RefinedInstance, create_instance, read_arrays
from crispseg.refinement.instances.settings import prepare_planes
from crispseg.refinement.solve import run_inference
from crispseg.utils.types import Window

_MAX_PLANE_COUNT, _MAX_CLASS_COUNT = 16, 32


def refine_jointly(
    image: GuideImage, crops: Sequence[Crop], crf: CRF | None, like: DeviceArray, thread_count: int
) -> list[RefinedInstance] | None:
    """Refine `crops` if they are few and nested or in a volume, as `refine_separately` does, or return None."""
    if (
        not 1 < len(crops) <= _MAX_PLANE_COUNT
        or len({(crop.plane.is_binary_mask, *np.round(crop.plane.cell_sizes, 6)) for crop in crops}) > 1
    ):
        return None
    is_volume, windows = len(image.shape) == 3, [crop.window for crop in crops]
    windows.sort(key=lambda window: prod(get_window_shape(window)))
    if not (is_volume or all(_is_inside(inner, outer) for inner, outer in pairwise(windows))):
        return None
    window = tuple(
        slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*windows, strict=True)
    )
    values = [crop.plane.read_window(window, image.shape) for crop in crops]
    codes = sum((plane > 0).astype(np.uint16) << bit for bit, plane in enumerate(values))
    combinations = np.union1d(np.flatnonzero(np.bincount(np.ravel(codes))), [0])
    is_nested = all(inner & outer == outer for outer, inner in pairwise(combinations))
    if len(combinations) > _MAX_CLASS_COUNT or not (is_volume or (is_nested and len(combinations) > 2)):
        return None
    is_member = (combinations >> np.arange(len(crops))[:, None] & 1).astype(bool)
    shape = get_window_shape(window)
    if crops[0].plane.is_binary_mask:
        scores = np.searchsorted(combinations, codes)[None]
    else:
        # The logit of a combination of independent sigmoids is the sum of its members' logits.
        scores = np.tensordot(is_member.T.astype(np.float32), values, 1)
    guide_image = Atlas.from_crop(0, shape).paste_image(image, [window])
    inputs = prepare_planes(guide_image, scores, len(combinations), getattr(like, "device", None))
    result = run_inference(inputs, resolve_crf(inputs, crf), threads=thread_count)
    labels, probs = read_arrays(result.labels, result.probs)
    masks = [members[labels] for members in is_member]
    # Restoring only the plane that vanished would break the nesting.
    if not all(mask.any() for mask in masks):
        masks = [mask | (plane > 0) for mask, plane in zip(masks, values, strict=True)]
    return [
        create_instance(window, plane, mask, probs[members].sum(axis=0))
        for plane, mask, members in zip(values, masks, is_member, strict=True)
    ]


def _is_inside(inner: Window, outer: Window) -> bool:
    return all(b.start <= a.start and a.stop <= b.stop for a, b in zip(inner, outer, strict=True))
