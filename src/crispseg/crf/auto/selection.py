"""Selection of a CRF from the statistics of an input. docs/default.md gives the reasons."""

from math import hypot

import numpy as np

from crispseg.core.guide_image import GuideImage
from crispseg.core.scores import Scores
from crispseg.crf.auto.sampling import ArraySampler
from crispseg.crf.auto.statistics import InputStatistics, SoftBoundaryStatistics, compute_input_statistics
from crispseg.crf.model import CRF
from crispseg.crf.terms import Appearance, Balance, LookAlikes, Smoothness, Term
from crispseg.utils.types import Shape

_TARGET_MARGIN = 6.0
"""The median logit margin after the temperature is applied, so that the scale of the scores has no effect."""
_ITERATIONS = 4
_MAX_UNKNOWN_FRACTION = 0.1


def select_crf(guide_image: GuideImage, scores: Scores) -> CRF:
    """Select the rule-based settings for an input in memory."""
    sampler = ArraySampler(guide_image, scores)
    return select_crf_from_statistics(compute_input_statistics(sampler), sampler.shape, sampler.spacing)


def select_crf_from_statistics(statistics: InputStatistics, shape: Shape, spacing: tuple[float, ...]) -> CRF:
    """Select the rule-based settings for an input of spatial `shape` with these `statistics`."""
    pixel_size, diagonal, boundaries = min(spacing), hypot(*sorted(shape)[-2:]), statistics.boundaries
    color_sigma = round_setting(0.35 * statistics.contrast) if statistics.contrast > 0.01 else 10.0
    if isinstance(boundaries, SoftBoundaryStatistics):
        # Color updates the odds by Bayes' rule. Sharper scores need less correction.
        sigma, weight = max(3.0, 2.6 * boundaries.blur), 1.8 * min(1.0, boundaries.blur / 3.5)
        # With many runner-up labels, a higher floor and a weaker Balance suppress false positives.
        floor, smoothness_weight = round_setting(0.025 * max(1.0, boundaries.runner_up_count / 8)), 1.0
        balance = float(np.interp(boundaries.runner_up_count, [11, 18], [1.0, 0.3]))
    else:
        # Color must outweigh the scores, unless their boundaries already lie on the strongest edges.
        sigma = max(min(max(6.0, diagonal / 100), 10.0), boundaries.block_size)
        weight = float(np.interp(boundaries.alignment, [0.32, 0.53], [30.0, 10.0]))
        floor, balance, smoothness_weight = 1.0, 0.8, 3.0
    smoothness_weight += 15 * min(1.0, statistics.isolated_pixel_fraction / 0.04)
    terms: list[Term] = [Smoothness(pixel_size, round_setting(smoothness_weight))]
    if statistics.unknown_fraction > _MAX_UNKNOWN_FRACTION:
        # Labels must propagate over short and long distances, which Balance would counteract.
        sigmas = (sigma, sigma + diagonal / 6)
        terms += [Appearance(round_setting(value * pixel_size), color_sigma, _TARGET_MARGIN) for value in sigmas]
    else:
        terms.append(LookAlikes(round_setting(sigma * pixel_size), color_sigma, round_setting(weight), floor))
        terms.append(Balance(round_setting(1.5 * sigma * pixel_size), round_setting(balance * weight), floor))
    return CRF(tuple(terms), _ITERATIONS, round_setting(max(statistics.margin / _TARGET_MARGIN, 1e-6)))


def round_setting(value: float) -> float:
    """Round to three significant digits, so that settings are readable and insensitive to rounding in the input."""
    return float(f"{value:.3g}")
