"""Estimating once per raster the parameters that terms would otherwise estimate on each tile."""

import numpy as np

from crispseg.backends.cpu.backend import CpuBackend
from crispseg.crf.model import CRF
from crispseg.crf.terms import Contrast
from crispseg.tiling.source import RasterSource
from crispseg.tiling.tile_grid import sample_windows

_PATCH_PIXEL_COUNT, _PATCH_COUNT = 1 << 14, 64


def resolve_global_parameters(crf: CRF, source: RasterSource) -> CRF:
    """Return `crf` with a `color_sigma` for each `Contrast` that has none."""
    terms = [
        term.replace(color_sigma=_estimate_color_sigma(term, source))
        if isinstance(term, Contrast) and term.color_sigma is None and term.guide is None
        else term
        for term in crf.terms
    ]
    return crf.replace(terms=terms)


def _estimate_color_sigma(term: Contrast, source: RasterSource) -> float:
    """Return the root mean square color difference between neighbors, on patches sampled across the raster."""
    sums = []
    for guide_image in map(source.read_guide_image, sample_windows(source.shape, _PATCH_PIXEL_COUNT, _PATCH_COUNT)):
        backend = CpuBackend(guide_image.shape, 1)
        sums.append(
            term.compare_neighbors(backend, guide_image, backend.asarray(guide_image.colors)).sum_distances(backend)
        )
    total, count = np.array(sums, np.float64).sum(axis=0)
    return max(0.01, float(np.sqrt(total / max(count, 1))))
