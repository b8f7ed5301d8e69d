"""Tracing a binary mask's boundaries, and approximating them by polygons.

A crack is the unit edge between a foreground pixel and a background pixel. A ring of cracks is stored as its pixel
corners (x, y), with the first repeated at the end. The foreground lies on its right, with y pointing down.
"""

import math
from typing import Any

import numpy as np

from crispseg.kernels.jit import helper, kernel

_LOOKAHEAD = 12
"""How many candidate vertices are tried past the last valid one, and on each side of a vertex that is moved."""
_TIE_MARGIN = 1e-6
"""Makes an edge through a pixel center count as wrong, because rasterizers break such ties differently."""
_DEVIATION_WEIGHT = 0.05
"""The cost of a crack's squared distance from its edge, relative to the cost of one wrong pixel."""


@kernel
def trace_rings(mask: Any, corners: Any, ring_ends: Any, ring_parts: Any) -> int:
    """Write the rings of `mask`, whose border is background, and the 8-connected part of each. Return their count.

    A part's exterior precedes its holes, and the index of the exterior identifies the part.
    """
    height, width = mask.shape
    parts = np.zeros((height, width), np.int32)  # 1 + the part of the crack to the left of each pixel, once traced
    ring_count = corner_count = part = 0
    for row in range(1, height - 1):
        for column in range(1, width):
            if mask[row, column] == mask[row, column - 1]:
                continue
            if parts[row, column]:
                part = parts[row, column] - 1
                continue
            part, dx, dy = (ring_count, 1, 0) if mask[row, column] else (part, 0, 1)
            x, y, first_dx, first_dy = column, row, dx, dy
            while True:
                corners[corner_count, 0], corners[corner_count, 1] = x, y
                corner_count += 1
                if dy:
                    parts[min(y, y + dy), x] = part + 1
                x, y = x + dx, y + dy
                if mask[y + (dy - dx - 1) // 2, x + (dx + dy - 1) // 2]:
                    dx, dy = dy, -dx
                elif not mask[y + (dy + dx - 1) // 2, x + (dx - dy - 1) // 2]:
                    dx, dy = -dy, dx
                if x == column and y == row and dx == first_dx and dy == first_dy:
                    break
            corners[corner_count, 0], corners[corner_count, 1] = x, y
            corner_count += 1
            ring_ends[ring_count], ring_parts[ring_count] = corner_count, part
            ring_count += 1
    return ring_count


@kernel
def simplify_ring(ring: Any, tolerance: float, footprint: Any, vertices: Any) -> tuple[int, int]:
    """Write the `vertices` of a polygon that approximates `ring`. Return their count and the number of wrong pixels.

    `footprint` is (half width, half height, grid step): the rasterizer fills a pixel if the diamond of that size around
    its center touches the polygon, after rounding to its subpixel grid. A rasterizer with a nonzero diamond takes only
    pixel centers as vertices. No pixel lies more than `tolerance` on the wrong side of an edge.

    Edges are extended greedily. Then each vertex moves to where its two edges cost least, or is removed.
    """
    crack_count = len(ring) - 1
    area = 0.0
    for crack in range(crack_count):
        area += ring[crack, 0] * (ring[crack + 1, 1] - ring[crack, 1])
    # A tolerance near the ring's thickness would collapse it.
    tolerance = min(tolerance, max(abs(area) / crack_count - 0.5, 0.0) / 3)
    cracks, candidates = np.empty((crack_count, 4)), np.empty((3 * crack_count + 1, 3))
    _list_cracks(ring, cracks)
    last = _list_candidates(cracks, footprint[0] > 0, footprint[2], candidates) - 1

    selected = np.zeros(last + 2, np.int64)
    count = 0
    while selected[count] < last:
        start = selected[count]
        best = end = start + 1
        while end < min(best + _LOOKAHEAD, last):
            end += 1
            if _compute_edge_cost(cracks, candidates, start, end, tolerance, footprint)[0] < math.inf:
                best = end
        count += 1
        selected[count] = best

    for _ in range(2):
        kept_count = 1
        for index in range(1, count):
            start, current, end = selected[kept_count - 1], selected[index], selected[index + 1]
            if _compute_edge_cost(cracks, candidates, start, end, tolerance, footprint)[0] < math.inf:
                continue
            min_cost = math.inf
            for middle in range(max(current - _LOOKAHEAD, start + 1), min(current + _LOOKAHEAD + 1, end)):
                cost = _compute_edge_cost(cracks, candidates, middle, end, tolerance, footprint)[0]
                if cost < min_cost:
                    cost += _compute_edge_cost(cracks, candidates, start, middle, tolerance, footprint)[0]
                    if cost < min_cost:
                        min_cost, selected[kept_count] = cost, middle
            kept_count += 1
        selected[kept_count], count = last, kept_count

    error_count = 0
    for index in range(count):
        start, end = selected[index], selected[index + 1]
        vertices[index, 0], vertices[index, 1] = candidates[start, 0], candidates[start, 1]
        error_count += _compute_edge_cost(cracks, candidates, start, end, tolerance, footprint)[1]
    return count, error_count


@helper
def _list_cracks(ring: Any, cracks: Any) -> None:
    """Write each crack's foreground pixel center and direction, from the corner farthest from the centroid on."""
    count = len(cracks)
    mean_x = mean_y = max_distance = 0.0
    for index in range(count):
        mean_x, mean_y = mean_x + ring[index, 0] / count, mean_y + ring[index, 1] / count
    first = 0
    for index in range(count):
        distance = (ring[index, 0] - mean_x) ** 2 + (ring[index, 1] - mean_y) ** 2
        if distance > max_distance:
            first, max_distance = index, distance
    for crack in range(count):
        index = (first + crack) % count
        dx, dy = ring[index + 1, 0] - ring[index, 0], ring[index + 1, 1] - ring[index, 1]
        cracks[crack, 0], cracks[crack, 1] = ring[index, 0] + (dx - dy) / 2, ring[index, 1] + (dy + dx) / 2
        cracks[crack, 2], cracks[crack, 3] = dx, dy


@helper
def _list_candidates(cracks: Any, on_centers: bool, grid_step: float, candidates: Any) -> int:
    """Write (x, y, next crack) for the ends and the middle of each straight run, and close the ring."""
    count = first = 0
    while first < len(cracks):
        x, y, dx, dy = cracks[first, 0], cracks[first, 1], cracks[first, 2], cracks[first, 3]
        length = 1
        while first + length < len(cracks) and cracks[first + length, 2] == dx and cracks[first + length, 3] == dy:
            length += 1
        if not on_centers:
            x, y = x - (dx - dy) / 2, y - (dy + dx) / 2
        for half in range(3 if on_centers else 2):
            offset = float(half * (length - 1) // 2) if on_centers else half * length / 2
            # A grid with an odd number of steps per pixel has no point in the middle of a crack.
            distance = offset + (offset % 1) * grid_step
            next_x, next_y = x + distance * dx, y + distance * dy
            if not count or next_x != candidates[count - 1, 0] or next_y != candidates[count - 1, 1]:
                candidates[count, 0], candidates[count, 1], candidates[count, 2] = next_x, next_y, first + int(offset)
                count += 1
        first += length
    if count > 1 and candidates[count - 1, 0] == candidates[0, 0] and candidates[count - 1, 1] == candidates[0, 1]:
        count -= 1
    candidates[count, 0], candidates[count, 1], candidates[count, 2] = candidates[0, 0], candidates[0, 1], first
    return count + 1


@helper
def _compute_edge_cost(
    cracks: Any, candidates: Any, start: int, end: int, tolerance: float, footprint: Any
) -> tuple[float, int]:
    """Return the cost of the edge between two candidates, infinite beyond `tolerance`, and its wrong pixels."""
    if end == start + 1:
        return 0.0, 0
    x, y = candidates[start, 0], candidates[start, 1]
    edge_x, edge_y = candidates[end, 0] - x, candidates[end, 1] - y
    length = math.sqrt(edge_x * edge_x + edge_y * edge_y)
    if length == 0:
        return math.inf, 0
    unit_x, unit_y = edge_x / length, edge_y / length
    support = max(footprint[0] * abs(unit_y), footprint[1] * abs(unit_x))
    is_shallow, pixel_pitch = abs(unit_x) >= abs(unit_y), max(abs(unit_x), abs(unit_y))
    # pycocotools takes the upper of the two grid points beside a crossing, which raises a slanted edge.
    support += math.copysign(footprint[2] / 2 * min(abs(unit_x), abs(unit_y)), unit_x)
    squared_deviation, error_count = 0.0, 0
    # Backward, because an edge that was just extended fails near its end.
    for crack in range(int(candidates[end, 2]) - 1, int(candidates[start, 2]) - 1, -1):
        inner_x, inner_y = cracks[crack, 0] - x, cracks[crack, 1] - y
        if (inner_x == 0 and inner_y == 0) or (inner_x == edge_x and inner_y == edge_y):
            continue
        inner_depth = unit_x * inner_y - unit_y * inner_x + support
        outer_depth = inner_depth - unit_x * cracks[crack, 2] - unit_y * cracks[crack, 3]
        violation = max(-inner_depth, outer_depth) + _TIE_MARGIN
        overshoot = abs(unit_x * inner_x + unit_y * inner_y - length / 2) - length / 2
        if violation > tolerance or overshoot > tolerance + 0.5:
            return math.inf, 0
        squared_deviation += (inner_depth + outer_depth) ** 2 / 4
        if violation > 0 and (is_shallow == (cracks[crack, 3] == 0) or outer_depth > inner_depth):
            error_count += math.ceil(violation / pixel_pitch)
    return error_count + _DEVIATION_WEIGHT * squared_deviation, error_count


@kernel
def find_bridges(vertices: Any, ring_starts: Any, bridges: Any) -> None:
    """Write the vertex pairs (connected, new) of the minimum spanning tree of the rings, by Prim's algorithm.

    `ring_starts` ends with the number of vertices.
    """
    distances, nearest = np.full(len(vertices), math.inf), np.zeros(len(vertices), np.int64)
    ring = 0
    for bridge in range(len(bridges)):
        for vertex in range(ring_starts[ring], ring_starts[ring + 1]):
            distances[vertex] = -1.0
        min_distance = math.inf
        for vertex in range(len(vertices)):
            if distances[vertex] < 0:
                continue
            for other in range(ring_starts[ring], ring_starts[ring + 1]):
                dx, dy = vertices[vertex, 0] - vertices[other, 0], vertices[vertex, 1] - vertices[other, 1]
                if dx * dx + dy * dy < distances[vertex]:
                    distances[vertex], nearest[vertex] = dx * dx + dy * dy, other
            if distances[vertex] < min_distance:
                min_distance, bridges[bridge, 0], bridges[bridge, 1] = distances[vertex], nearest[vertex], vertex
        ring = 0
        while ring_starts[ring + 1] <= bridges[bridge, 1]:
            ring += 1
