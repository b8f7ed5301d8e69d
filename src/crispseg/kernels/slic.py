"""SLIC superpixels (Achanta et al., 2012) for images and volumes with any number of channels.

Each cell of a regular grid seeds one cluster center. A cell's pixels are compared with the centers of the adjacent
cells, so the search vectorizes across pixels and parallelizes across cells.
"""

from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels import simd
from crispseg.kernels.jit import helper, kernel
from crispseg.kernels.simd import get_pointer
from crispseg.utils.parallel import map_parallel

ITERATION_COUNT = 5
_CHUNK_SIZE = 256
_LANES = (0,) * 64
_PIXELS_PER_PART = 1 << 16
_MIN_SIZE_FRACTION = 0.25
"""Connected components below this fraction of the mean size are merged into a neighbor."""


def compute_slic(
    colors: NDArray[Any],
    shape: tuple[int, ...],
    spacing: tuple[float, ...],
    origin: tuple[int, ...],
    size: float,
    compactness: float,
    thread_count: int,
) -> NDArray[np.int32]:
    """Return the (N,) indices of connected regions of about `size` pixels, numbered from 0 in raster order."""
    shape, spacing, origin = (1, 1, *shape)[-3:], (1.0, 1.0, *spacing)[-3:], (0, 0, *origin)[-3:]
    colors = _to_read_only(colors)
    edges, scales = create_seed_grid(shape, spacing, origin, size, compactness)
    labels = cluster_pixels(colors, shape, edges, scales, thread_count)
    _enforce_connectivity[colors.dtype.name](colors, shape, _MIN_SIZE_FRACTION * size, labels)
    return labels


def create_seed_grid(shape: Any, spacing: Any, origin: Any, size: float, compactness: float) -> tuple[Any, Any]:
    """Return each axis's cell edges, and the weight of one pixel of distance along it relative to color distance.

    Cells are as close to cubes as the shape allows. They are aligned to raster coordinates, so overlapping tiles share
    them.
    """
    low, high = 0.0, 1.01 * size * max(spacing)
    for _ in range(60):
        width = (low + high) / 2
        steps = [min(max(width / unit, 1), length) for unit, length in zip(spacing, shape, strict=True)]
        low, high = (width, high) if prod(steps) < min(size, prod(shape)) else (low, width)
    edges = []
    for step, length, first in zip(steps, shape, origin, strict=True):
        inner = np.rint(np.arange(first // step, (first + length) // step + 1) * step).astype(np.int64) - first
        edges.append(np.concatenate([[0], inner[(inner > step / 4) & (inner < length - step / 4)], [length]]))
    return tuple(edges), np.array([compactness * unit / width for unit in spacing], np.float32)


def cluster_pixels(colors: Any, shape: Any, edges: Any, scales: Any, thread_count: int) -> NDArray[np.int32]:
    """Return each pixel's cluster after k-means, initialized with the cell means."""
    cell_count, feature_count = prod(len(axis_edges) - 1 for axis_edges in edges), colors.shape[1] + 3
    part_count = min(cell_count, len(colors) // _PIXELS_PER_PART + 1)
    labels, centers = np.empty(len(colors), np.int32), np.zeros((cell_count, feature_count), np.float32)
    assign, cell_counts = _assign_pixels[colors.dtype.name], [len(axis_edges) - 1 for axis_edges in edges]
    max_cell_offset = sum(prod(cell_counts[axis + 1 :]) for axis in range(3) if cell_counts[axis] > 1)

    def sum_part(part: int, search: bool) -> tuple[int, Any]:
        """Sum the features of the centers that one part can reach. Parts are added in order, for any thread count."""
        first, last = cell_count * part // part_count, cell_count * (part + 1) // part_count
        first_center = max(0, first - max_cell_offset)
        sums = np.zeros((min(cell_count, last + max_cell_offset) - first_center, feature_count + 1))
        float_scratch = np.zeros((feature_count + 2, _CHUNK_SIZE), np.float32)
        int_scratch = np.zeros((2, _CHUNK_SIZE), np.int32)
        assign(
            colors,
            shape,
            edges,
            scales,
            centers,
            (first, last, first_center, int(search)),
            float_scratch,
            int_scratch,
            labels,
            sums,
        )
        return first_center, sums

    for iteration in range(ITERATION_COUNT + 1):
        totals = np.zeros((cell_count, feature_count + 1))
        for first_center, sums in map_parallel(partial(sum_part, search=iteration > 0), part_count, thread_count):
            totals[first_center : first_center + len(sums)] += sums
        np.divide(totals[:, :-1], totals[:, -1:], out=centers, where=totals[:, -1:] > 0, casting="same_kind")
    return labels


def compute_region_moments(colors: NDArray[Any], index: NDArray[np.int32]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each region's pixel count and per-channel variance."""
    sizes, sums = np.zeros(index.max() + 1), np.zeros((index.max() + 1, 2, colors.shape[1]))
    colors = _to_read_only(colors)
    _add_moments[colors.dtype.name](colors, index, sizes, sums)
    means = sums / np.maximum(sizes, 1)[:, None, None]
    return sizes, np.maximum(means[:, 1] - means[:, 0] ** 2, 0)


def _to_read_only(colors: NDArray[Any]) -> NDArray[Any]:
    view = np.require(colors, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


@kernel
def _add_moments(colors: Any, index: Any, sizes: Any, sums: Any) -> None:
    for pixel in range(len(index)):
        region = np.uint32(index[pixel])
        sizes[region] += 1
        for channel in range(colors.shape[1]):
            value = np.float64(colors[pixel, channel])
            sums[region, 0, channel] += value
            sums[region, 1, channel] += value * value


@kernel
def _assign_pixels(
    colors: Any,
    shape: Any,
    edges: Any,
    scales: Any,
    centers: Any,
    cell_range: Any,
    float_scratch: Any,
    int_scratch: Any,
    labels: Any,
    sums: Any,
) -> None:
    """Assign the pixels of a range of cells to their nearest centers, or to their own cell's if `search` is 0."""
    first, last, first_center, search = cell_range
    channel_count, source = colors.shape[1], get_pointer(colors)
    rows, pixels = get_pointer(float_scratch), get_pointer(int_scratch)
    depth, height, width = len(edges[0]) - 1, len(edges[1]) - 1, len(edges[2]) - 1
    for cell in range(first, last):
        cell_coordinates = cell // (height * width), cell // width % height, cell % width
        item_count = 0
        for z in range(edges[0][cell_coordinates[0]], edges[0][cell_coordinates[0] + 1]):
            for y in range(edges[1][cell_coordinates[1]], edges[1][cell_coordinates[1] + 1]):
                x, end = edges[2][cell_coordinates[2]], edges[2][cell_coordinates[2] + 1]
                while x < end:
                    run_length, pixel = min(end - x, _CHUNK_SIZE - item_count), (z * shape[1] + y) * shape[2] + x
                    for i in range(run_length):
                        offset = item_count + i
                        pixels[offset] = pixel + i
                        rows[offset], rows[_CHUNK_SIZE + offset] = np.float32(z) * scales[0], np.float32(y) * scales[1]
                        rows[2 * _CHUNK_SIZE + offset] = np.float32(x + i) * scales[2]
                        for channel in range(channel_count):
                            rows[(3 + channel) * _CHUNK_SIZE + offset] = source[(pixel + i) * channel_count + channel]
                    x, item_count = x + run_length, item_count + run_length
                    if item_count == _CHUNK_SIZE:
                        _find_nearest_centers(
                            rows, pixels, item_count, centers, cell_coordinates, (depth, height, width), search
                        )
                        _accumulate_centers(rows, pixels, item_count, labels, sums, first_center)
                        item_count = 0
        _find_nearest_centers(rows, pixels, item_count, centers, cell_coordinates, (depth, height, width), search)
        _accumulate_centers(rows, pixels, item_count, labels, sums, first_center)


@helper
def _find_nearest_centers(
    rows: Any, pixels: Any, item_count: int, centers: Any, cell_coordinates: Any, grid: Any, search: int
) -> None:
    """Write each pixel's nearest center to the second row of `pixels`. `rows` holds the pixels' features."""
    feature_count, item_count = centers.shape[1], (item_count + 63) & -64
    distance = simd.offset_pointer(rows, feature_count * _CHUNK_SIZE)
    min_distance = simd.offset_pointer(rows, (feature_count + 1) * _CHUNK_SIZE)
    nearest = simd.offset_pointer(pixels, _CHUNK_SIZE)
    for i in range(item_count):
        min_distance[i] = np.inf
        nearest[i] = (cell_coordinates[0] * grid[1] + cell_coordinates[1]) * grid[2] + cell_coordinates[2]
    if not search:
        return
    for z in range(max(0, cell_coordinates[0] - 1), min(grid[0], cell_coordinates[0] + 2)):
        for y in range(max(0, cell_coordinates[1] - 1), min(grid[1], cell_coordinates[1] + 2)):
            for x in range(max(0, cell_coordinates[2] - 1), min(grid[2], cell_coordinates[2] + 2)):
                center = np.int32((z * grid[1] + y) * grid[2] + x)
                center_features = simd.offset_pointer(get_pointer(centers), center * feature_count)
                for i in range(0, item_count, 64):
                    total = simd.zeros(_LANES)
                    for feature in range(feature_count):
                        difference = center_features[feature] - simd.load(rows, feature * _CHUNK_SIZE + i, _LANES)
                        total = total + difference * difference
                    simd.store(distance, i, total)
                for i in range(item_count):
                    is_nearer = distance[i] < min_distance[i]
                    # All loads precede both stores: two separate statements make this kernel 60% slower.
                    min_distance[i], nearest[i] = (
                        distance[i] if is_nearer else min_distance[i],
                        center if is_nearer else nearest[i],
                    )


@helper
def _accumulate_centers(rows: Any, pixels: Any, item_count: int, labels: Any, sums: Any, first_center: int) -> None:
    feature_count = sums.shape[1] - 1
    for i in range(item_count):
        center = pixels[_CHUNK_SIZE + i]
        get_pointer(labels)[pixels[i]] = center
        total = simd.offset_pointer(get_pointer(sums), (center - first_center) * (feature_count + 1))
        for feature in range(feature_count):
            total[feature] += rows[feature * _CHUNK_SIZE + i]
        total[feature_count] += 1


@helper
def _find_root(parents: Any, item: int) -> int:
    while parents[item] != item:
        parents[item] = parents[parents[item]]
        item = parents[item]
    return item


@helper
def _union_sets(parents: Any, one: int, other: int) -> None:
    one, other = _find_root(parents, one), _find_root(parents, other)
    parents[max(one, other)] = min(one, other)


@kernel
def _enforce_connectivity(colors: Any, shape: Any, min_size: float, labels: Any) -> None:
    """Split clusters into connected components, merge each small one into its most similar neighbor, and renumber."""
    height, width, channel_count = shape[1], shape[2], colors.shape[1]
    line_count = len(labels) // width
    # All stages operate on runs: maximal intervals of a line with one label.
    run_starts, line_runs, run_count = np.empty(len(labels) + 1, np.int32), np.empty(line_count + 1, np.int64), 0
    for line in range(line_count):
        line_runs[line], previous_label = run_count, np.int32(-1)
        for pixel in range(line * width, (line + 1) * width):
            get_pointer(run_starts)[run_count] = pixel
            run_count += get_pointer(labels)[pixel] != previous_label
            previous_label = get_pointer(labels)[pixel]
    line_runs[line_count], run_starts[run_count] = run_count, len(labels)

    parents, borders, border_count = np.arange(run_count).astype(np.int32), np.empty((5 * run_count, 2), np.int32), 0
    for line in range(line_count):
        for run in range(line_runs[line] + 1, line_runs[line + 1]):
            borders[border_count, 0], borders[border_count, 1], border_count = run - 1, run, border_count + 1
        for line_offset, exists in ((1, line % height > 0), (height, line >= height)):
            run, other = line_runs[line], line_runs[line - line_offset if exists else line]
            while exists and run < line_runs[line + 1]:
                if labels[run_starts[run]] == labels[run_starts[other]]:
                    _union_sets(parents, run, other)
                else:
                    borders[border_count, 0], borders[border_count, 1], border_count = other, run, border_count + 1
                end_difference = run_starts[run + 1] - run_starts[other + 1] - line_offset * width
                run, other = run + (end_difference <= 0), other + (end_difference >= 0)

    component_count = _renumber_sets(parents)
    sums, owners = np.zeros((component_count, channel_count + 1)), np.arange(component_count).astype(np.int32)
    for run in range(run_count):
        sums[parents[run], channel_count] += run_starts[run + 1] - run_starts[run]
        for channel in range(channel_count):
            total = 0.0
            for pixel in range(run_starts[run], run_starts[run + 1]):
                total += get_pointer(colors)[pixel * channel_count + channel]
            sums[parents[run], channel] += total
    for border in range(border_count):
        borders[border, 0], borders[border, 1] = parents[borders[border, 0]], parents[borders[border, 1]]
    _merge_small_components(borders[:border_count], sums, min_size, owners)
    _renumber_sets(owners)
    for run in range(run_count):
        labels[run_starts[run] : run_starts[run + 1]] = owners[parents[run]]


@helper
def _renumber_sets(parents: Any) -> int:
    """Replace each item's parent, whose index is never larger, with the index of its set. Returns the set count."""
    item_count = 0
    for item in range(len(parents)):
        if parents[item] == item:
            parents[item], item_count = item_count, item_count + 1
        else:
            parents[item] = parents[parents[item]]
    return item_count


@helper
def _merge_small_components(borders: Any, sums: Any, min_size: float, owners: Any) -> None:
    """Merge components smaller than `min_size`.

    Two large ones never merge, and each round at least halves the number of small ones.
    """
    channel_count, remaining_count = sums.shape[1] - 1, len(borders)
    min_distance, merge_target = np.empty(len(sums)), np.empty(len(sums), np.int32)
    while remaining_count:
        min_distance[:], merge_target[:], item_count, remaining_count = np.inf, -1, remaining_count, 0
        for border in range(item_count):
            one, other = _find_root(owners, borders[border, 0]), _find_root(owners, borders[border, 1])
            if one == other or min(sums[one, channel_count], sums[other, channel_count]) >= min_size:
                continue
            borders[remaining_count, 0], borders[remaining_count, 1], remaining_count = one, other, remaining_count + 1
            distance = 0.0
            for channel in range(channel_count):
                distance += (
                    sums[one, channel] / sums[one, channel_count] - sums[other, channel] / sums[other, channel_count]
                ) ** 2
            for component, target in ((one, other), (other, one)):
                if distance < min_distance[component]:
                    min_distance[component], merge_target[component] = distance, target
        for component in range(len(sums)):
            if merge_target[component] >= 0:
                one, other = _find_root(owners, component), _find_root(owners, merge_target[component])
                if one != other and sums[one, channel_count] < min_size:
                    for channel in range(channel_count + 1):
                        sums[min(one, other), channel] += sums[max(one, other), channel]
                    owners[max(one, other)] = min(one, other)
