"""Replacing one object's rough mask with SAM's, if the two agree well enough."""

from __future__ import annotations

import os
from functools import cached_property
from math import ceil, prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.detections import Region
from crispseg.core.guide_image import GuideImage
from crispseg.core.inputs import prepare_inputs
from crispseg.core.rgb import convert_to_rgb_levels
from crispseg.crf.auto import ArraySampler
from crispseg.crf.auto.default import find_refiner, resolve_refiner
from crispseg.crf.model import CRF
from crispseg.crf.terms import Refiner
from crispseg.refinement.unary import upsample_scores
from crispseg.utils.errors import InputError, require_extra
from crispseg.utils.types import Shape, Window

if TYPE_CHECKING:
    from transformers import Sam2Model

    from crispseg.nn.sam import SamPredictor

type SamSpec = bool | str | os.PathLike[str] | Sam2Model | None
"""True for the default model, a model's name or directory, a loaded model, or None or False for no SAM stage."""

_MIN_AREA_FRACTION = 6e-4
"""A smaller object covers fewer than 40 cells of SAM's output."""
_POINT_COUNT, _MIN_POINT_DEPTH, _MAX_PROMPT_SIDE = 5, 0.4, 256
_BOUNDARY_ERRORS, _MIN_IOUS, _INPUT_LOGITS = (1.5, 3.0), (0.85, 0.5), (1.0, 0.1)
"""For an accurate and for a rough mask: its mean boundary error in pixels, the IoU that a candidate must have with it,
and the logit with which it votes."""
_CONTEXT_SIZE = 48


class Correction(NamedTuple):
    """An object's new mask: where `logits`, which cover `window`, are positive."""

    window: Window
    logits: NDArray[np.float32]


class SamCorrector:
    """Corrects the objects of one image, which is encoded when the first of them needs it.

    `crf` is the settings of the following refinement, or None if they are automatic.
    """

    def __init__(self, image: GuideImage, sam: SamSpec, crf: CRF | None) -> None:
        if len(image.shape) != 2:
            raise InputError(f"sam= needs a 2-D image, but its spatial shape is {image.shape}.", parameter="sam")
        if crf is not None and (refiner := find_refiner(crf)) and refiner.max_distance is not None:
            raise InputError(
                "sam= can move a boundary by any distance, so it cannot respect max_boundary_error=. Omit one of them.",
                parameter=("sam", "max_boundary_error"),
            )
        with require_extra("torch", "The SAM stage"):
            from crispseg.nn.sam import load_sam

        self._image, self._model = image, load_sam(sam)

    @cached_property
    def _predictor(self) -> SamPredictor:
        from crispseg.nn.sam import SamPredictor

        return SamPredictor(self._model, convert_to_rgb_levels(self._image))

    def correct_region(self, region: Region, boundary_error: float | None = None) -> Correction | None:
        """Return the mean of SAM's answers to two prompts, or None if `region` is tiny or no answer resembles it.

        The smaller its mean `boundary_error` in pixels, which by default is estimated, the closer an answer must be.
        """
        shape = self._image.shape
        if np.count_nonzero(region.mask) < _MIN_AREA_FRACTION * prod(shape):
            return None
        error = self._estimate_boundary_error(region) if boundary_error is None else boundary_error
        min_iou, input_logit = (np.interp(error, _BOUNDARY_ERRORS, values) for values in (_MIN_IOUS, _INPUT_LOGITS))
        # A mask prompt is not used, because SAM then returns nearly that mask.
        points, answers = _select_points(region) / shape[::-1], []
        for box in (np.reshape(region.box, (2, 2)) / shape[::-1], None):
            candidates = self._predictor.predict_candidates(points, box)
            mask, masks = _sample_cells(region, shape, candidates.shape[1:]), candidates > 0
            ious = (masks & mask).sum(axis=(1, 2)) / np.maximum((masks | mask).sum(axis=(1, 2)), 1)
            if ious.max() > min_iou:
                answers.append(candidates[ious.argmax()])
        if not answers:
            return None
        cells = np.mean(answers, axis=0)
        window = _find_window(cells > 0, region, shape)
        mask = paste_region(region, window)
        logits = upsample_scores(cells[None], shape, window)[0] + np.float32(input_logit) * np.where(mask, 1, -1)
        return _keep_connected_parts(Correction(window, logits.astype(np.float32)), mask)

    def _estimate_boundary_error(self, region: Region) -> float:
        image, window = self._image, _grow_window(region.window, _CONTEXT_SIZE, self._image.shape)
        inputs = prepare_inputs(
            image.colors.reshape(*image.shape, -1)[window],
            nodata=None if image.valid is None else image.valid.reshape(image.shape)[window] == 0,
            labels=paste_region(region, window),
            channel_axis=-1,
            label_axis=None,
            value_range=(0, 255),
            check_alignment=False,
        )
        refiner = find_refiner(resolve_refiner(CRF((Refiner(),)), ArraySampler(inputs.guide_image, inputs.scores)))
        return (refiner and refiner.boundary_error) or 0.0


def _select_points(region: Region) -> NDArray[np.float64]:
    """Select (x, y) points deep inside `region`: its innermost point, and then each farthest from the earlier ones."""
    from scipy.ndimage import distance_transform_edt

    step = ceil(max(region.mask.shape) / _MAX_PROMPT_SIDE)
    step = step if region.mask[::step, ::step].any() else 1
    depths = distance_transform_edt(np.pad(region.mask[::step, ::step], 1))[1:-1, 1:-1]
    candidates = np.argwhere(depths >= _MIN_POINT_DEPTH * depths.max())
    points, distances = [candidates[depths[*candidates.T].argmax()]], np.full(len(candidates), np.inf)
    for _ in range(_POINT_COUNT - 1):
        distances = np.minimum(distances, np.square(candidates - points[-1]).sum(axis=1))
        points.append(candidates[distances.argmax()])
    return step * np.array(points)[:, ::-1] + region.box[:2] + 0.5


def _sample_cells(region: Region, shape: Shape, cell_shape: Shape) -> NDArray[np.bool_]:
    """Sample `region` at the centers of cells that span an image of `shape`."""
    indices = [
        (((np.arange(count) + 0.5) * size / count).astype(np.intp) - side.start + 1).clip(0, side.stop - side.start + 1)
        for count, size, side in zip(cell_shape, shape, region.window, strict=True)
    ]
    return np.pad(region.mask, 1)[np.ix_(*indices)]


def _find_window(cells: NDArray[np.bool_], region: Region, shape: Shape) -> Window:
    """Find the pixels around both `region` and the set `cells`, with a margin of one cell."""
    sides = zip(Region.from_mask(cells).window, region.window, np.divide(shape, cells.shape), strict=True)
    window = tuple(
        slice(min(int(side.start * scale), own.start), max(ceil(side.stop * scale), own.stop))
        for side, own, scale in sides
    )
    return _grow_window(window, ceil(max(shape) / min(cells.shape)), shape)


def _grow_window(window: Window, margin: int, shape: Shape) -> Window:
    return tuple(
        slice(max(0, side.start - margin), min(size, side.stop + margin))
        for side, size in zip(window, shape, strict=True)
    )


def paste_region(region: Region, window: Window) -> NDArray[np.bool_]:
    """Return the mask of `region` in a `window` that contains it."""
    sides = zip(region.window, window, strict=True)
    return np.pad(region.mask, [(own.start - outer.start, outer.stop - own.stop) for own, outer in sides])


def _keep_connected_parts(correction: Correction, mask: NDArray[np.bool_]) -> Correction | None:
    """Drop the components of `correction` that do not overlap `mask`. Return None if that leaves none."""
    from scipy.ndimage import label

    components, count = label(correction.logits > 0, np.ones((3, 3)))
    is_dropped = np.bincount(components[mask], minlength=count + 1) == 0
    if is_dropped[1:].all():
        return None
    correction.logits[is_dropped[components] & (components > 0)] *= -1
    return correction
