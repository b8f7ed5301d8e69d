"""The settings for an atlas of instances: the automatic ones, adjusted by what the form of the masks shows."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray
from crispseg.core.device_batching import upload_batched
from crispseg.core.guide_image import GuideImage
from crispseg.core.inputs import PreparedInputs
from crispseg.core.layout import Layout
from crispseg.core.scores import prepare_scores
from crispseg.crf.auto.default import find_refiner
from crispseg.crf.model import CRF
from crispseg.crf.resolution import resolve_crf
from crispseg.crf.terms import Refiner
from crispseg.refinement.instances.atlas import Atlas
from crispseg.refinement.instances.coverage import Form, measure_resolution
from crispseg.refinement.instances.offsets import correct_offset
from crispseg.refinement.instances.planes import Plane, is_bool_array

_ERRORS_PER_CELL = {"binary": 0.25, "fractions": 0.1, "resampled": 0.1}
"""The mean boundary error, in cells, that the resolution of each form causes."""
_MIN_CELL_SIZE, _MIN_ERROR, _ERROR_AFTER_OFFSET = 1.5, 0.4, 1.5
_MAX_RESOLUTION_ERROR, _MAX_RESOLUTION_ERROR_PER_CELL = 1.25, 0.3
"""An estimate beyond both, in pixels and in cells, shows that the cells themselves are wrong."""
_MAX_FINE_ERROR = 1.5
"""Up to this known error, in pixels, the network's coarsest level adds time and almost no accuracy."""
_MASK_MARGIN = log(0.7 / 0.3)
_SHARP_MARGIN, _CROP_MARGIN_FACTOR, _MAX_RAISED_MARGIN = 3.0, 1.6, 8.0


class Problem(NamedTuple):
    inputs: PreparedInputs
    crf: CRF
    are_cells_trusted: bool = False
    """Whether the cells' values are right, so that only their size causes an error."""
    indices: set[int] | None = None
    """The crops for which the solution is valid, or None for all."""


class ProblemSelector:
    """Selects the problems of a group of atlases, whose planes have this `form`. `crf` is the caller's."""

    def __init__(self, form: Form, crf: CRF | None, device: object) -> None:
        self.form, self._crf, self._device = form, crf, device
        self._shared_settings: CRF | None = None
        self._is_first = True

    def select_problem(self, atlas: Atlas, image: GuideImage, values: DeviceArray, planes: Sequence[Plane]) -> Problem:
        """Select the problem for the `values` of `planes` in `atlas`. Later calls reuse the first one's estimate."""
        is_first, self._is_first = self._is_first, False
        if is_bool_array(values) and len(image.shape) == 2 and (problem := self._remove_offset(atlas, image, values)):
            return problem
        inputs = self._prepare_inputs(image, values if self.form == "scores" else values > 0)
        settings = self._shared_settings or resolve_crf(inputs, self._crf)
        if self._crf is not None:
            return Problem(inputs, settings)
        if is_first:
            self._shared_settings = settings
        if (refiner := find_refiner(settings)) is None or refiner.margin is None:
            return Problem(inputs, settings)
        if self.form == "scores":
            # A crop lies near the boundary, so its median margin is below a whole image's, which the network expects.
            margin = max(refiner.margin, min(_CROP_MARGIN_FACTOR * refiner.margin, _MAX_RAISED_MARGIN))
            return Problem(inputs, _replace_refiner(settings, refiner.replace(margin=margin)))
        if (cell_size := float(np.median([measure_resolution(plane, self.form) for plane in planes]))) < _MIN_CELL_SIZE:
            return Problem(inputs, settings)
        estimate = refiner.boundary_error or 0.0
        max_error = max(_MAX_RESOLUTION_ERROR, _MAX_RESOLUTION_ERROR_PER_CELL * cell_size)
        are_cells_trusted = self.form != "binary" and estimate <= max_error
        error = max(_MIN_ERROR, _ERRORS_PER_CELL[self.form] * cell_size, 0 if are_cells_trusted else estimate)
        term = Refiner(boundary_error=error, margin=_SHARP_MARGIN)
        if error <= _MAX_FINE_ERROR:
            # With fractions, `match_coverage` does the work of the middle level.
            term = term.replace(levels=1 if self.form == "fractions" and are_cells_trusted else 2)
        return Problem(
            self._prepare_inputs(image, values.clip(-_SHARP_MARGIN, _SHARP_MARGIN)), CRF((term,)), are_cells_trusted
        )

    def _prepare_inputs(self, image: GuideImage, values: DeviceArray) -> PreparedInputs:
        return prepare_planes(image, values[None], 2, self._device)

    def _remove_offset(self, atlas: Atlas, image: GuideImage, mask: DeviceArray) -> Problem | None:
        """Correct a constant offset, under the automatic settings or within the caller's `max_boundary_error`."""
        settings = self._crf or CRF((Refiner(),))
        if (refiner := find_refiner(settings)) is None or (self._crf is not None and refiner.max_distance is None):
            return None
        max_distance = inf if refiner.max_distance is None else refiner.max_distance
        if (correction := correct_offset(image, mask, atlas, max_distance)) is None:
            return None
        term = refiner.replace(
            boundary_error=_ERROR_AFTER_OFFSET,
            max_distance=None if max_distance == inf else max_distance - abs(correction.offset),
            margin=_MASK_MARGIN,
            levels=2,
        )
        return Problem(
            self._prepare_inputs(image, correction.mask), _replace_refiner(settings, term), indices=correction.indices
        )


def _replace_refiner(crf: CRF, refiner: Refiner) -> CRF:
    return crf.replace(terms=[refiner if isinstance(term, Refiner) else term for term in crf.terms])


def prepare_planes(
    image: GuideImage, planes: NDArray[np.bool_ | np.integer | np.float32], label_count: int, device: object
) -> PreparedInputs:
    """Prepare one plane of labels, the logits of a sigmoid, or those of every label, for `device` or for the CPU."""
    kind = "logits" if planes.dtype.kind == "f" else "labels"
    if device is not None and kind == "labels":
        # As one-hot logits, with the margin of the default confidence, they select the device too.
        is_label = planes == np.arange(label_count).reshape(-1, *[1] * len(image.shape))
        kind, planes = "logits", is_label * np.float32(_MASK_MARGIN + log(label_count - 1))
    layout, scores = (
        Layout(image.shape, -1, 0, image.shape, False),
        planes if device is None else upload_batched(planes, device),
    )
    return PreparedInputs(image, prepare_scores(kind, scores, layout, num_labels=label_count))
