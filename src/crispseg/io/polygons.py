"""Converting a binary mask to polygons with holes. Pixel (0, 0) covers the square from 0 to 1."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from crispseg.kernels.contours import find_bridges, simplify_ring, trace_rings
from crispseg.utils.errors import InputError

Convention = Literal["center", "coco", "opencv", "pillow"]
"""The rasterizer that will fill a polygon: by pixel centers, pycocotools, `cv2.fillPoly` or `ImageDraw.polygon`."""

# The `footprint` of `simplify_ring`. pycocotools rounds vertices and edges to fifths of a pixel. OpenCV also draws
# the outline. Pillow rounds the ends of each scanline, and draws horizontal edges.
_FOOTPRINTS = {
    "center": (0.0, 0.0, 0.0),
    "coco": (0.0, 0.0, 0.2),
    "opencv": (0.5, 0.5, 0.0),
    "pillow": (0.5, 1e-3, 0.0),
}
_AUTOMATIC_TOLERANCES = (0.5, 0.3, 0.15, 0.0)
_MAX_ERROR_FRACTION = 0.008
"""The wrong pixels that the automatic tolerance allows, per pixel of area. The count is an estimate, hence not 1%."""


class Polygon(NamedTuple):
    """One connected part of a mask. Each ring is an `(n, 2)` array of x and y, whose first vertex is not repeated."""

    exterior: np.ndarray
    holes: tuple[np.ndarray, ...] = ()

    def to_ring(self) -> np.ndarray:
        """Join the holes to the exterior by cuts of zero width, for formats that have no holes."""
        return join_rings([self.exterior, *self.holes])


def check_tolerance(tolerance: float | None) -> None:
    """Raise an `InputError` unless `tolerance` is None or a distance."""
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(
            f"tolerance= must be a number of pixels, 0 or more, but it is {tolerance!r}.", parameter="tolerance"
        )


def trace_polygons(
    mask: np.ndarray,
    *,
    tolerance: float | None = None,
    origin: tuple[int, int] = (0, 0),
    convention: Convention = "center",
) -> list[Polygon]:
    """Approximate each 8-connected part of `mask` by a polygon with holes. No part or hole is dropped.

    Parameters
    ----------
    mask : (H, W) bool array
    tolerance : float, optional
        How far a pixel may lie on the wrong side of an edge, in pixels. 0 reproduces `mask`. The default is the
        largest tolerance up to 0.5 that keeps an IoU of 0.99 with `mask`.
    origin : (left, top)
        The position of `mask` in its image, which is added to the vertices.
    convention : {"center", "coco", "opencv", "pillow"}
        The rasterizer that must reproduce `mask`. The last two truncate vertices, so theirs are pixel centers.

    Examples
    --------
    >>> trace_polygons(np.ones((2, 3), bool), origin=(10, 0))[0].exterior.tolist()
    [[10.0, 0.0], [13.0, 0.0], [13.0, 2.0], [10.0, 2.0]]
    """
    check_tolerance(tolerance)
    rings, parts = _trace_boundaries(mask)
    footprint = np.array(_FOOTPRINTS[convention])
    max_error_count = _MAX_ERROR_FRACTION * np.count_nonzero(mask)
    for attempt in _AUTOMATIC_TOLERANCES if tolerance is None else [float(tolerance)]:
        results = [_simplify_boundary(ring, attempt, footprint) for ring in rings]
        if sum(error_count for _, error_count in results) <= max_error_count:
            break
    rings_by_part = defaultdict(list)
    for part, (vertices, _) in zip(parts, results, strict=True):
        rings_by_part[part].append((vertices + np.subtract(origin, 1)).round(1))
    return [Polygon(exterior, tuple(holes)) for exterior, *holes in rings_by_part.values()]


def _trace_boundaries(mask: np.ndarray) -> tuple[list[np.ndarray], list[int]]:
    """Return the rings of pixel corners of `mask`, offset by 1, and the part that each belongs to."""
    padded = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), bool)
    padded[1:-1, 1:-1] = mask
    crack_count = np.count_nonzero(padded[1:] != padded[:-1]) + np.count_nonzero(padded[:, 1:] != padded[:, :-1])
    corners = np.empty((crack_count + crack_count // 4, 2), np.int32)
    ends, parts = np.empty((2, crack_count // 4), np.int64)
    ring_count = trace_rings(padded, corners, ends, parts)
    return np.split(corners, ends[:ring_count])[:-1], parts[:ring_count].tolist()


def _simplify_boundary(ring: np.ndarray, tolerance: float, footprint: np.ndarray) -> tuple[np.ndarray, int]:
    vertices = np.empty((2 * len(ring), 2))
    count, error_count = simplify_ring(ring, tolerance, footprint, vertices)
    # A line of pixel centers has fewer vertices than annotation formats require.
    return vertices[np.arange(max(count, 3)).clip(max=count - 1)], error_count


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Join `rings` into one by the shortest bridges, each traversed in both directions, so that it has no area.

    >>> join_rings([np.array([[0, 0], [1, 0], [0, 1]]), np.array([[3, 0], [4, 0], [4, 1]])]).astype(int).tolist()
    [[0, 0], [1, 0], [3, 0], [4, 0], [4, 1], [3, 0], [1, 0], [0, 1]]
    """
    if len(rings) == 1:
        return rings[0]
    vertices = np.ascontiguousarray(np.concatenate(rings), np.float64)
    starts = np.cumsum([0, *map(len, rings)])
    bridges = np.empty((len(rings) - 1, 2), np.int64)
    find_bridges(vertices, starts, bridges)
    # A circular linked list. Each bridge splices a ring in, with a copy of the vertex at each of its two ends.
    sources, successors = list(range(len(vertices))), list(range(1, len(vertices) + 1))
    for start, end in zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True):
        successors[end - 1] = start
    for connected, new in bridges.tolist():
        sources += [new, connected]
        successors += [successors[new], successors[connected]]
        successors[connected], successors[new] = len(sources) - 2, len(sources) - 1
    order, node = [], 0
    for _ in sources:
        order.append(sources[node])
        node = successors[node]
    return vertices[order]
