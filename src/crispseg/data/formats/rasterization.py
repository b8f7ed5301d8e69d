"""Polygon rasterization. Unless stated otherwise, pixel (0, 0) covers the square from 0 to 1."""

from pathlib import Path

import numpy as np

from crispseg.core.detections import Region
from crispseg.core.labels import LabelSet
from crispseg.core.limits import MAX_PIXELS, check_limit
from crispseg.utils.errors import InputError

_MAX_COORDINATE = 1 << 20
"""The largest absolute coordinate that is accepted, in pixels."""


def create_background_mask(path: Path, height: int, width: int, labels: LabelSet) -> np.ndarray:
    """Create an all-background mask of the size that the annotation file `path` specifies."""
    return np.full(check_image_size(path, height, width), labels.background[0], labels.dtype)


def check_image_size(path: Path, height: int, width: int) -> tuple[int, int]:
    """Return the image size that the annotation file `path` specifies, if it is valid."""
    if min(height, width) < 1:
        raise InputError(f"{path} gives an image the size {width} x {height}. Expected its size in pixels.")
    check_limit(height * width, MAX_PIXELS, f"pixels in one image of {path}", "Cut the image into tiles.")
    return height, width


def parse_points(coordinates: object) -> np.ndarray:
    """Convert (x, y) pairs, or a flat list of coordinates, to an `(n, 2)` array."""
    points = np.asarray(coordinates, np.float64).reshape(-1, 2)
    if not (np.abs(points) <= _MAX_COORDINATE).all():
        raise ValueError("a polygon has a coordinate that is not a number, or is far outside its image")
    return points


def create_box_polygon(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return parse_points([left, top, right, top, right, bottom, left, bottom])


def fill_polygon(mask: np.ndarray, points: np.ndarray, label: int) -> None:
    """Set the pixels whose centers are inside the polygon `points` to `label`, by the even-odd rule.

    >>> mask = np.zeros((2, 4), np.uint8)
    >>> fill_polygon(mask, create_box_polygon(1, 0, 3, 1), 7)
    >>> mask.tolist()
    [[0, 7, 7, 0], [0, 0, 0, 0]]
    """
    height, width = mask.shape
    start, end = points, np.roll(points, -1, axis=0)
    first, last = np.sort(np.ceil(np.stack([start[:, 1], end[:, 1]]) - 0.5).clip(0, height).astype(np.intp), axis=0)
    spans = last - first
    edge = np.repeat(np.arange(len(points)), spans)
    if not edge.size:
        return
    rows = np.arange(edge.size) - np.repeat(np.cumsum(spans) - last, spans)
    (x0, y0), (x1, y1) = start[edge].T, end[edge].T
    columns = np.ceil(x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0) - 0.5).clip(0, width).astype(np.intp)
    top, left = rows.min(), columns.min()
    crossings = np.zeros((rows.max() + 1 - top, columns.max() + 1 - left), np.uint8)
    np.bitwise_xor.at(crossings, (rows - top, columns - left), 1)
    inside = np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].view(bool)
    mask[top : top + inside.shape[0], left : left + inside.shape[1]][inside] = label


def rasterize_contour(vertices: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Fill a polygon with integer pixel `vertices`, including its 8-connected outline, as `cv2.fillPoly` does.

    Returns the boolean patch of its bounding box, and the left and top coordinates of that box.

    >>> patch, left, top = rasterize_contour(np.array([[5, 1], [7, 1], [5, 2]]))
    >>> patch.astype(int).tolist(), left, top
    ([[1, 1, 1], [1, 1, 0]], 5, 1)
    """
    origin = vertices.min(0)
    vertices = vertices - origin
    patch = np.zeros(vertices.max(0)[::-1] + 1, bool)
    fill_polygon(patch, vertices + 0.5, True)
    # Bresenham's algorithm for all edges at once. Each runs from left to right, and ties round toward its start.
    following = np.roll(vertices, -1, axis=0)
    is_reversed = following[:, :1] < vertices[:, :1]
    starts, deltas = np.where(is_reversed, following, vertices), (following - vertices) * np.where(is_reversed, -1, 1)
    step_counts = np.abs(deltas).max(1)
    edges = np.repeat(np.arange(len(vertices)), step_counts)
    steps = np.arange(len(edges)) - np.repeat(np.cumsum(step_counts) - step_counts, step_counts)
    deltas, step_counts = deltas[edges], step_counts[edges, None]
    offsets = np.sign(deltas) * ((2 * np.abs(deltas) * steps[:, None] + step_counts - 1) // (2 * step_counts))
    columns, rows = np.concatenate([vertices, starts[edges] + offsets]).T
    patch[rows, columns] = True
    return patch, int(origin[0]), int(origin[1])


def paste_patch(mask: np.ndarray, patch: np.ndarray, left: int, top: int, label: int) -> None:
    """Set `label` where `patch`, placed at (left, top), is true. The patch may extend beyond `mask`."""
    patch = patch[max(-top, 0) :, max(-left, 0) :]
    window = mask[max(top, 0) :, max(left, 0) :][: patch.shape[0], : patch.shape[1]]
    window[patch[: window.shape[0], : window.shape[1]]] = label


def clip_patch(patch: np.ndarray, left: int, top: int, shape: tuple[int, int]) -> Region:
    """Return the pixels of `patch`, placed at (left, top), that lie inside an image of `shape`."""
    window = slice(top, top + patch.shape[0]), slice(left, left + patch.shape[1])
    return Region(window, patch).crop((slice(0, shape[0]), slice(0, shape[1])))
