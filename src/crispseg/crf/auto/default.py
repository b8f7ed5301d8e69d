"""The automatic settings: the learned refiner where it applies, and the rule-based CRF elsewhere."""

from __future__ import annotations

import numpy as np

from crispseg.core.guide_image import GuideImage
from crispseg.crf.auto.boundary_error import estimate_boundary_error
from crispseg.crf.auto.sampling import PixelSampler
from crispseg.crf.auto.selection import round_setting, select_crf_from_statistics
from crispseg.crf.auto.statistics import (
    HardBoundaryStatistics,
    InputStatistics,
    compute_input_statistics,
    sample_valid_pixels,
)
from crispseg.crf.model import CRF
from crispseg.crf.terms import Refiner
from crispseg.refiner.inference import LEVEL_RANGE
from crispseg.refiner.network import ALIGNMENT
from crispseg.utils.errors import InputError

_MAX_RUNNER_UP_COUNT, _MIN_LEVEL_SPAN = 11, 12
_MAX_ISOLATED_FRACTION, _MAX_TIED_FRACTION = 0.01, 0.1
_MEAN_TO_MAX_ERROR = 0.5


def select_default_crf(sampler: PixelSampler, image: GuideImage) -> CRF:
    """Select the automatic settings, without terms for the auxiliary inputs of `image`, which may be any window."""
    statistics = compute_input_statistics(sampler)
    crf = select_crf_from_statistics(statistics, sampler.shape, sampler.spacing)
    is_hard = isinstance(statistics.boundaries, HardBoundaryStatistics)
    # The network is not trained on volumes, small crops, per-pixel noise or unlabeled regions, and its cost grows with
    # the number of competing labels. The terms of auxiliary inputs are calibrated against the rule-based CRF.
    if (
        len(sampler.shape) != 2
        or min(sampler.shape) < ALIGNMENT
        or getattr(statistics.boundaries, "runner_up_count", 0) > _MAX_RUNNER_UP_COUNT
        or statistics.isolated_pixel_fraction > _MAX_ISOLATED_FRACTION
        or statistics.unknown_fraction > (0 if is_hard else _MAX_TIED_FRACTION)
        or any(value is not None for value in (image.detections, image.segments, image.guide))
        or (image.colors.itemsize > 1 and not _has_ordinary_levels(sampler))
    ):
        return crf
    return resolve_refiner(crf.replace(terms=(Refiner(margin=_round_margin(statistics)),)), sampler)


def _has_ordinary_levels(sampler: PixelSampler) -> bool:
    """Whether the bulk of the colors fits the levels that the network expects, and spans enough of them."""
    colors = sample_valid_pixels(sampler)[1].colors
    if not colors.size:
        return False
    low, median, high = np.percentile(colors, [3, 50, 97])
    return bool(LEVEL_RANGE[0] < median and high < LEVEL_RANGE[1] and high - low >= _MIN_LEVEL_SPAN)


def apply_max_boundary_error(crf: CRF | None, max_boundary_error: float) -> CRF:
    """Return `crf`, or the refiner alone, set for boundaries that are up to `max_boundary_error` pixels off."""
    crf = crf or CRF((Refiner(),))
    if (term := find_refiner(crf)) is None:
        raise InputError(
            "max_boundary_error= was given, but the CRF has no Refiner term, so it would change nothing. "
            "Omit crf=, or add Refiner() to its terms.",
            parameter=("max_boundary_error", "crf"),
        )
    try:
        distance = Refiner(max_distance=max_boundary_error).max_distance or 0.0
    except InputError:
        raise InputError(
            f"max_boundary_error= must be a non-negative number of pixels, but it is {max_boundary_error!r}.",
            parameter="max_boundary_error",
        ) from None
    return _replace_term(
        crf, term, term.replace(boundary_error=_MEAN_TO_MAX_ERROR * distance, max_distance=distance, stride=None)
    )


def resolve_refiner(crf: CRF, sampler: PixelSampler) -> CRF:
    """Return `crf` with estimates for the `margin` and `boundary_error` of its `Refiner`, where they are None."""
    if (term := find_refiner(crf)) is None:
        return crf
    if len(sampler.shape) != 2:
        raise InputError(
            f"Refiner and max_boundary_error= need a 2-D image, but the input's spatial shape is {sampler.shape}. "
            "Omit them, or refine each slice by itself.",
            parameter="max_boundary_error",
        )
    if term.margin is not None and term.boundary_error is not None:
        return crf
    resolved = term.replace(margin=(margin := term.margin or _round_margin(compute_input_statistics(sampler))))
    if term.boundary_error is None:
        error, stride = estimate_boundary_error(sampler, term.load_weights(), margin)
        resolved = resolved.replace(boundary_error=round_setting(error), stride=term.stride or stride)
    return _replace_term(crf, term, resolved)


def _round_margin(statistics: InputStatistics) -> float:
    return round_setting(min(max(statistics.margin, 1e-6), 1e9))


def find_refiner(crf: CRF) -> Refiner | None:
    terms = [term for term in crf.terms if isinstance(term, Refiner)]
    if len(terms) > 1:
        raise InputError(f"A CRF can have one Refiner term, but this one has {len(terms)}. Remove the others.")
    return terms[0] if terms else None


def _replace_term(crf: CRF, old: Refiner, new: Refiner) -> CRF:
    return crf.replace(terms=[new if term is old else term for term in crf.terms])
