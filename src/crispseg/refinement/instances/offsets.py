"""Masks that are too large or too small by a constant distance, as loosely drawn polygons and dilated masks are.

The image's mean gradient, as a function of the signed distance from the boundary, then has a narrow peak away from 0.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import to_numeric_array
from crispseg.core.guide_image import GuideImage
from crispseg.refinement.instances.atlas import Atlas
from crispseg.refinement.matting import compute_distances

_MIN_OFFSET, _MAX_OFFSET, _PEAK_RADIUS = 3, 16, 3
_BIN_COUNT = _MAX_OFFSET + _PEAK_RADIUS + 1
"""The one-pixel bins on each side of the boundary."""
_MAX_SAMPLE_COUNT, _MIN_BIN_COUNT = 1 << 15, 40
_MIN_PEAK_RATIOS = ((7, _MAX_OFFSET), (1.6, 3.0))
"""For these offsets, how much stronger than the boundary the peak must be. A large correction needs more evidence."""
_MIN_PROMINENCE, _MAX_OWN_PROMINENCE = 1.15, 1.2
_MAX_MIRRORED_FRACTION = 0.4


class OffsetCorrection(NamedTuple):
    offset: float
    """How many pixels the boundary moved inward."""
    mask: NDArray[np.bool_]
    indices: set[int]
    """The crops that have this offset."""


def correct_offset(
    image: GuideImage, mask: NDArray[np.bool_], atlas: Atlas, max_offset: float
) -> OffsetCorrection | None:
    """Erode or dilate the 2-D `mask` of `atlas` onto the edges of `image`, or return None if no distance stands out.

    The crops that have no edge on their own boundary measure the distance together.
    """
    valid = np.ones(mask.shape, bool) if image.valid is None else image.valid.reshape(mask.shape) > 0
    is_sampled = np.zeros(mask.shape, bool)
    is_sampled[1:-1, 1:-1] = valid[:-2, 1:-1] & valid[2:, 1:-1] & valid[1:-1, :-2] & valid[1:-1, 2:]
    if not (mask & is_sampled).any() or not (~mask & is_sampled).any():
        return None
    # The pixels beside the boundary have the depths 0.5 and -0.5.
    depths = compute_distances(~mask & valid) - compute_distances(mask & valid) + (np.float32(0.5) - mask)
    pixels = np.flatnonzero(is_sampled & (np.abs(depths) < _BIN_COUNT))
    pixels = pixels[:: len(pixels) // _MAX_SAMPLE_COUNT | 1]
    if not len(pixels):
        return None
    magnitudes, pixel_depths = _compute_gradient_magnitudes(image, pixels), depths.take(pixels)
    rows, columns = np.divmod(pixels, mask.shape[1])
    distances, members = np.abs(pixel_depths), {}
    for index, (vertical, horizontal) in atlas.tiles.items():
        is_member = (vertical.start <= rows) & (rows < vertical.stop)
        is_member &= (horizontal.start <= columns) & (columns < horizontal.stop)
        own, nearby = (magnitudes[is_member & (np.abs(distances - depth) < 0.5)] for depth in (0.5, 2.5))
        if len(own) and len(nearby) and own.mean() <= _MAX_OWN_PROMINENCE * nearby.mean():
            members[index] = is_member
    if not members:
        return None
    is_pooled = np.any(list(members.values()), axis=0)
    offset = _find_peak(magnitudes[is_pooled], pixel_depths[is_pooled])
    if offset is None or not _MIN_OFFSET - 0.5 <= abs(offset) <= max_offset:
        return None
    is_own, is_peak = distances <= 1, np.abs(pixel_depths - offset) <= 1
    indices = {
        index
        for index, is_member in members.items()
        if (is_member & is_peak).any()
        and magnitudes[is_member & is_peak].mean() > magnitudes[is_member & is_own].mean()
    }
    return OffsetCorrection(offset, np.where(valid, depths > offset, mask), indices) if indices else None


def _compute_gradient_magnitudes(image: GuideImage, pixels: NDArray[np.intp]) -> NDArray[np.float32]:
    width = image.shape[1]
    colors = to_numeric_array(image.colors[pixels + np.array([[-1], [-width], [1], [width]])], "image")
    differences = np.subtract(colors[2:], colors[:2], dtype=np.float32)
    return np.asarray(np.sqrt(np.einsum("apc,apc->p", differences, differences)))


def _find_peak(magnitudes: NDArray[np.float32], depths: NDArray[np.float32]) -> float | None:
    """Find the depth at which the mean of `magnitudes` has its only narrow peak, if there is one."""
    bins = np.floor(depths).astype(np.intp) + _BIN_COUNT
    sums, counts = (np.bincount(bins, weights, 2 * _BIN_COUNT) for weights in (magnitudes, None))
    # Sparse bins tend toward the mean of all.
    prior_counts = np.maximum(max(_MIN_BIN_COUNT, counts[_BIN_COUNT] / 4) - counts, 0)
    profile = (sums + prior_counts * magnitudes.mean()) / (counts + prior_counts)
    peak = _PEAK_RADIUS + int(profile[_PEAK_RADIUS:-_PEAK_RADIUS].argmax())
    own_strength = profile[_BIN_COUNT - 1 : _BIN_COUNT + 1].mean()
    # A mask that is shifted has a second peak, on the other side.
    mirrored_strength = profile[::-1][peak - _PEAK_RADIUS : peak + _PEAK_RADIUS + 1].max()
    if (
        mirrored_strength - own_strength > _MAX_MIRRORED_FRACTION * (profile[peak] - own_strength)
        or profile[peak] <= np.interp(abs(peak - _BIN_COUNT + 0.5), *_MIN_PEAK_RATIOS) * own_strength
        or profile[peak] < _MIN_PROMINENCE * profile[[peak - _PEAK_RADIUS, peak + _PEAK_RADIUS]].max()
    ):
        return None
    before, center, after = profile[peak - 1 : peak + 2].tolist()
    curvature = max(2 * center - before - after, abs(after - before), 1e-9)
    return float(peak - _BIN_COUNT + 0.5 + 0.5 * (after - before) / curvature)
