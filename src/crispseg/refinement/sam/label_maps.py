"""The SAM stage of `refine`: every large component of a label map is corrected as one object."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import to_numeric_array
from crispseg.core.detections import Region
from crispseg.core.hard_labels import HardLabels
from crispseg.core.inputs import PreparedInputs
from crispseg.crf.auto.default import find_refiner
from crispseg.crf.model import CRF
from crispseg.crf.parsing import NO_CRF
from crispseg.crf.resolution import resolve_crf
from crispseg.refinement.result import Refinement
from crispseg.refinement.sam.corrector import Correction, SamCorrector, SamSpec, paste_region
from crispseg.refinement.solve import run_inference

_MAX_COMPONENT_COUNT = 32
_CONFIDENCE = 0.7


def refine_with_sam(
    inputs: PreparedInputs, sam: SamSpec, select_crf: Callable[[PreparedInputs], CRF], exact: bool, threads: int | None
) -> Refinement:
    """Refine the labels that SAM has corrected, or `inputs` if it corrects none, with the result of `select_crf`."""
    scores, image, crf = inputs.scores, inputs.guide_image, select_crf(inputs)
    corrector = SamCorrector(image, sam, crf)
    # SAM's prompts are hard masks, so whatever else the scores hold is used first.
    is_label_map = (
        isinstance(scores, HardLabels) and scores.cell_shape == image.shape and scores.index.max() < len(scores.ids)
    )
    initial = run_inference(inputs, NO_CRF if is_label_map else resolve_crf(inputs), threads=threads)
    labels = to_numeric_array(initial.labels, "labels")
    index = np.where(np.isin(labels, scores.ids), np.searchsorted(scores.ids, labels), len(scores.ids)).astype(np.int32)
    is_valid = np.ones(image.shape, bool) if image.valid is None else image.valid.reshape(image.shape) > 0
    # Refined boundaries lie on edges even where they are wrong, so the error of the scores is the better estimate.
    error = None if (refiner := find_refiner(initial.crf)) is None else refiner.boundary_error
    corrected = _correct_components(
        index, is_valid, labels == 0, lambda region: corrector.correct_region(region, error)
    )
    if np.array_equal(corrected, index):
        return run_inference(inputs, crf, exact=exact, threads=threads)
    confidence, unknown = (scores.confidence, scores.unknown) if isinstance(scores, HardLabels) else (_CONFIDENCE, None)
    inputs = replace(inputs, scores=HardLabels(corrected, scores.ids, confidence, unknown))
    result = run_inference(inputs, select_crf(inputs), exact=exact, threads=threads)
    result.before = initial.before
    return result


def _correct_components(
    index: NDArray[np.int32],
    is_valid: NDArray[np.bool_],
    is_background: NDArray[np.bool_],
    correct_region: Callable[[Region], Correction | None],
) -> NDArray[np.int32]:
    """Correct the objects of a map of label indices.

    An object takes only background and the pixels that another object gives up. Those that none takes become
    background if that is the nearest other label. So an object that SAM does not correct keeps every pixel.
    """
    from scipy.ndimage import distance_transform_edt

    corrected, is_free, claims = index.copy(), is_background.copy(), []
    for label, region in _list_components(index, is_valid & ~is_background):
        if (correction := correct_region(region)) is None:
            continue
        window, is_object = correction.window, correction.logits > 0
        is_released = paste_region(region, window) & ~is_object
        is_free[window] |= is_released
        if (is_other := index[window] != label).any():
            nearest = tuple(distance_transform_edt(~is_other, return_distances=False, return_indices=True))
            is_cleared = is_released & is_background[window][nearest]
            corrected[window][is_cleared] = index[window][nearest][is_cleared]
        claims.append((label, correction))
    best_logits = np.zeros(index.shape, np.float32)
    for label, (window, logits) in claims:
        is_taken = (logits > best_logits[window]) & is_free[window] & is_valid[window]
        corrected[window][is_taken], best_logits[window][is_taken] = label, logits[is_taken]
    return corrected


def _list_components(index: NDArray[np.int32], is_object: NDArray[np.bool_]) -> list[tuple[int, Region]]:
    """List the largest 8-connected components, each with its label index."""
    from scipy import ndimage

    found: list[tuple[int, int, Region]] = []
    for label, window in enumerate(ndimage.find_objects((index + 1) * is_object)):
        if window is None:
            continue
        components, _ = ndimage.label((index[window] == label) & is_object[window], np.ones((3, 3)))
        areas, origin = np.bincount(components.ravel())[1:], [side.start for side in window]
        found += (
            (int(areas[number]), label, Region.from_mask(components == number + 1, origin))
            for number in np.argsort(-areas, kind="stable")[:_MAX_COMPONENT_COUNT]
        )
        found = sorted(found, key=lambda entry: -entry[0])[:_MAX_COMPONENT_COUNT]
    return [(label, region) for _, label, region in found]
