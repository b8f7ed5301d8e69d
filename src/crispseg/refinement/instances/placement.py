"""Placing each instance's cells on the image: over all of it, letterboxed, or inside the instance's box."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from math import prod

import numpy as np
from numpy.typing import NDArray

from crispseg.core.alignment import AlignmentScorer, ContentBox, ScoreSampler
from crispseg.core.arrays import get_namespace, to_numeric_array
from crispseg.core.guide_image import GuideImage
from crispseg.core.layout import infer_layout
from crispseg.core.letterbox import Letterbox, detect_letterbox, parse_letterbox
from crispseg.core.orientation import check_orientation
from crispseg.refinement.instances.inputs import MAX_MASK_HEAD_SIZE, CroppedMasks, Stack, infer_kind
from crispseg.refinement.instances.planes import Extent, Plane, PlaneKind, paste_window
from crispseg.utils.errors import InputError
from crispseg.utils.types import Shape

_MIN_BOX_IOU, _MIN_PER_BOX_FIT = 0.5, 0.7
_MAX_COMPARED_BOXES = 12


def place_planes(
    stack: Stack,
    name: PlaneKind,
    image: GuideImage,
    boxes: NDArray[np.float64] | None,
    letterbox: Letterbox,
    threshold: float,
    check_alignment: bool,
) -> list[Plane]:
    """Return a `Plane` for each entry of `stack`, the argument `name`. The rest are those of `refine_instances`."""
    shape = image.shape
    if not len(stack):
        return []
    if isinstance(stack, CroppedMasks):
        if stack.shape in (None, shape) and boxes is None and (letterbox is None or isinstance(letterbox, str)):
            return list(map(Plane.from_region, stack))
        frame = tuple(slice(0, size) for size in stack.shape or shape)
        stack = [paste_window(region.mask, region.window, frame) for region in stack]
    kind, cell_threshold, scale = infer_kind(stack, name, threshold)
    planes = [Plane(cells, kind, tuple((0, size) for size in shape), cell_threshold, scale) for cells in stack]
    cell_shapes = {tuple(cells.shape) for cells in stack}
    extents = [] if boxes is None else [tuple(map(tuple, box.reshape(2, -1).T[::-1].tolist())) for box in boxes]
    if len(cell_shapes) > 1:
        if boxes is None or letterbox is not None:
            raise InputError(
                f"The entries of {name}= have different shapes, such as {min(cell_shapes)} and {max(cell_shapes)}. "
                "If each covers its own box, pass boxes= and no letterbox=.",
                parameter=(name, "boxes", "letterbox"),
            )
        return list(map(_place_in_box, planes, extents))
    cell_shape = cell_shapes.pop()
    may_be_per_box = letterbox is None and boxes is not None and cell_shape != shape
    if may_be_per_box and (letterbox := _match_boxes(planes, extents, shape)) is None:
        return list(map(_place_in_box, planes, extents))
    box = None if letterbox is None else parse_letterbox(letterbox, shape, cell_shape)
    if letterbox is None and cell_shape != shape:
        infer_layout(shape, cell_shape, channel_axis=None, label_axis=None)  # It refuses an implausible aspect ratio.
        _check_not_per_box(planes, name, shape)
    planes = [_place_on_image(plane, box, shape) for plane in planes]
    if boxes is not None:
        return [plane.crop(plane.find_cells(extent)) for plane, extent in zip(planes, extents, strict=True)]
    if (letterbox is None and cell_shape != shape) or check_alignment:
        box = _examine_union(planes, name, image, box, letterbox is None, check_alignment)
    return [_place_on_image(plane, box, shape) for plane in planes]


def _check_not_per_box(planes: list[Plane], name: str, shape: Shape) -> None:
    """Raise `InputError` if small square `planes`, stretched over the image, all have a foreground that spans them."""
    cell_shape = tuple(planes[0].cells.shape)
    if max(cell_shape) > MAX_MASK_HEAD_SIZE or len(set(cell_shape)) > 1:
        return
    fits = [_compute_box_fit(plane, plane.extent, shape) for plane in planes[:_MAX_COMPARED_BOXES]]
    if np.median(fits) > _MIN_PER_BOX_FIT:
        raise InputError(
            f"{name}= has planes of size {cell_shape} whose foregrounds reach their edges, as per-box masks do. Pass "
            "their boxes=, or letterbox=stretch if each covers the whole image.",
            parameter=(name, "boxes", "letterbox"),
        )


def _place_on_image(plane: Plane, box: ContentBox | None, shape: Shape) -> Plane:
    """Stretch the cells inside `box`, or all cells, over an image of `shape`."""
    cell_shape = plane.cells.shape
    extent = tuple(
        (-start * size / (stop - start), (count - start) * size / (stop - start))
        for (start, stop), count, size in zip(box or [(0, n) for n in cell_shape], cell_shape, shape, strict=True)
    )
    return replace(plane, extent=extent)


def _place_in_box(plane: Plane, extent: Extent) -> Plane:
    if plane.kind != "logits":
        return replace(plane, extent=extent)
    # Mask heads apply the sigmoid before they paste, so that the border of zeros is a probability.
    xp = get_namespace(plane.cells)
    probs = 0.5 + 0.5 * xp.tanh(0.5 * xp.asarray(plane.cells, dtype=xp.float32))
    return Plane(probs, "probs", extent, 0.5 + 0.5 * float(np.tanh(0.5 * plane.threshold)))


def _match_boxes(planes: list[Plane], extents: list[Extent], shape: Shape) -> Letterbox:
    """Return the placement on the image that puts the foregrounds in their boxes, or None for per-box masks."""
    cell_shape = tuple(planes[0].cells.shape)
    step = len(planes) // _MAX_COMPARED_BOXES + 1
    pairs = list(zip(planes[::step], extents[::step], strict=True))
    placements: list[Letterbox] = [None, "stretch", "center", "top-left"]
    fits = np.zeros((len(placements), len(pairs)))
    for row, placement in enumerate(placements):
        box = None if placement is None else parse_letterbox(placement, shape, cell_shape)
        for column, (plane, extent) in enumerate(pairs):
            placed = replace(plane, extent=extent) if placement is None else _place_on_image(plane, box, shape)
            # Prototype masks, as YOLO's, may have foreground outside their box, which is cropped.
            fits[row, column] = _compute_box_fit(placed, extent, shape)
    mean_fits = fits.mean(axis=1)
    best = int(mean_fits[1:].argmax()) + 1
    if max(cell_shape) <= MAX_MASK_HEAD_SIZE:
        is_whole_image = mean_fits[best] > max(mean_fits[0], _MIN_BOX_IOU) and mean_fits[0] < _MIN_BOX_IOU
    else:
        is_whole_image = mean_fits[best] > mean_fits[0]
    return placements[best] if is_whole_image else None


def _compute_box_fit(plane: Plane, extent: Extent, shape: Shape) -> float:
    """Compute the IoU of the box `extent` and the bounding box of the foreground in and around it."""
    if 0 in plane.cell_sizes:
        return 0.0
    surroundings = tuple((1.5 * start - 0.5 * stop, 1.5 * stop - 0.5 * start) for start, stop in extent)
    if (support := plane.crop(plane.find_cells(surroundings)).find_support(shape)) is None:
        return 0.0
    sides = [(side.start, side.stop) for side in support], np.clip(extent, 0, np.array(shape)[:, None]).tolist()
    intersection = prod(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a, b in zip(*sides, strict=True))
    return intersection / (sum(prod(stop - start for start, stop in box) for box in sides) - intersection)


def _examine_union(
    planes: list[Plane], name: str, image: GuideImage, box: ContentBox | None, detect: bool, check_alignment: bool
) -> ContentBox | None:
    """Detect the content box of whole-image `planes` if `detect` is set, and check their orientation."""
    first = planes[0]
    # The checks read coarse grids, so a subsample of large planes is enough.
    steps = [max(1, count // 128) if first.is_pixel_aligned else 1 for count in first.cells.shape]
    grid = tuple(slice(step // 2, None, step) for step in steps)
    union = to_numeric_array(reduce(get_namespace(first.cells).maximum, (plane.cells[grid] for plane in planes)), name)
    if first.kind == "masks":
        sampler = ScoreSampler((union > first.threshold).view(np.uint8)[None], "labels")
    elif first.kind == "probs":
        sampler = ScoreSampler(union[None], "probs", 2 * first.threshold)
    else:
        sampler = ScoreSampler(union[None] - np.float32(first.threshold), "logits")
    nodata = None if image.valid is None else image.valid.reshape(image.shape) == 0
    scorer = AlignmentScorer(image.colors.reshape(*image.shape, -1), nodata)
    try:
        if detect and not first.is_pixel_aligned and (union > first.threshold).any():
            box = detect_letterbox(scorer, sampler)
        if check_alignment:
            check_orientation(scorer, sampler, None if max(steps) > 1 else box)
    except InputError as error:
        message = str(error).replace(f"{sampler.kind}=", f"{name}=")
        raise InputError(message, parameter=(name, "letterbox", "check_alignment")) from None
    return box
