"""The memory that inference needs on the CPU, summed over the solver and the terms."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.base import get_operator
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.backends.cpu.memory import MemorySizes
from crispseg.core.guide_image import GuideImage
from crispseg.crf.terms.base import Term, TermContext

_DENSITY_SAFETY_FACTOR = 1.25


def estimate_inference_bytes(
    terms: Sequence[Term],
    *,
    spacing: Sequence[float],
    channel_count: int,
    label_count: int,
    guide_channel_count: int = 0,
    vertex_densities: Sequence[float] | None = None,
) -> float:
    """Return an upper bound of the bytes per pixel that inference allocates, excluding its inputs.

    `label_count` counts the labels left after pruning, plus the residual channel. `vertex_densities` is the result of
    `measure_vertex_densities`; None assumes the worst case.
    """
    sizes = MemorySizes(tuple(spacing), channel_count, label_count, guide_channel_count)
    densities = [None] * len(terms) if vertex_densities is None else vertex_densities
    return sizes.estimate_solver() + sum(
        term.estimate_memory(replace(sizes, vertex_density=density))
        for term, density in zip(terms, densities, strict=True)
    )


def measure_vertex_densities(
    terms: Sequence[Term], guide_images: Iterable[GuideImage], label_ids: NDArray[np.integer], exact: bool
) -> list[float]:
    """Return each term's largest number of table rows per pixel on sample patches, with a safety factor.

    Pass `exact=True` also if the raster has nodata, which disables the smoothness stencil wherever it occurs.
    """
    densities = [0.0] * len(terms)
    for guide_image in guide_images:
        context = TermContext(guide_image, CpuBackend(guide_image.shape, 1), label_ids, np.arange(1), exact)
        for index, term in enumerate(terms):
            if term.has_data_dependent_table and (target := term.create_factor(context).splat_target) is not None:
                density = _DENSITY_SAFETY_FACTOR * get_operator(target).row_count / prod(guide_image.shape)
                densities[index] = max(densities[index], density)
    return densities
