from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from skimage.measure import label
from skimage.segmentation import slic as skimage_slic

from crispseg import InputError, superpixels
from crispseg.kernels import slic

shapes = st.lists(st.integers(1, 24), min_size=2, max_size=3).map(tuple)


def run_reference_kmeans(colors, shape, edges, scales):
    coordinates = np.indices(shape).reshape(3, -1).T
    points = np.hstack([coordinates * scales, colors])
    cells = np.stack(
        [
            np.searchsorted(axis_edges, axis_coordinates, "right") - 1
            for axis_edges, axis_coordinates in zip(edges, coordinates.T, strict=True)
        ],
        1,
    )
    seeds = np.array(list(product(*(range(len(axis_edges) - 1) for axis_edges in edges))))
    cell_distances, centers = np.abs(cells[:, None] - seeds).max(2), np.zeros((len(seeds), points.shape[1]))
    labels = cell_distances.argmin(1)
    for _ in range(slic.ITERATION_COUNT):
        for center in np.unique(labels):
            centers[center] = points[labels == center].mean(0)
        labels = np.where(cell_distances <= 1, ((points[:, None] - centers) ** 2).sum(2), np.inf).argmin(1)
    return labels


@pytest.mark.parametrize(
    ("shape", "size", "channel_count"), [((1, 30, 41), 40, 3), ((9, 12, 11), 30, 1), ((1, 40, 70), 700, 5)]
)
def test_cluster_pixels_matches_reference_kmeans(shape, size, channel_count):
    colors = np.random.default_rng(0).random((np.prod(shape), channel_count), np.float32) * 80
    colors.flags.writeable = False
    grid = slic.create_seed_grid(shape, (1, 1, 1), (0, 0, 0), size, 30)
    assert np.mean(slic.cluster_pixels(colors, shape, *grid, 1) == run_reference_kmeans(colors, shape, *grid)) > 0.999


@given(shape=shapes, size=st.floats(1, 500), noise=st.integers(1, 256), channel_count=st.integers(1, 5))
def test_superpixels_are_connected_consecutive_and_large_enough(shape, size, noise, channel_count):
    image = np.random.default_rng(0).integers(0, noise, (*shape, channel_count), np.uint8)
    regions = superpixels(image, size, channel_axis=-1)
    sizes = np.bincount(regions.ravel())
    assert label(regions + 1, connectivity=1).max() == len(sizes)
    assert sizes.min() >= min(size / 4, regions.size)


def test_superpixels_respect_size_and_spacing():
    assert superpixels(np.zeros((100, 200)), 400).max() + 1 == 50
    assert superpixels(np.zeros((2, 1000)), 200).max() + 1 == 10
    volume = superpixels(np.zeros((8, 32, 32)), 128, spacing=(4, 1, 1))
    assert np.ptp(np.argwhere(volume == 0), axis=0).tolist() == [1, 7, 7]


def test_superpixels_follow_edges_in_any_layout(scene):
    regions = superpixels(scene.image, 40)
    assert all(len(set(scene.truth[regions == region])) == 1 for region in np.unique(regions))
    assert_array_equal(superpixels(np.moveaxis(scene.image, -1, 0) / 255, 40), regions)
    assert_array_equal(superpixels(scene.image, 40, nodata=scene.truth == 2) == -1, scene.truth == 2)
    with pytest.raises(InputError, match="must be"):
        superpixels(np.zeros(5))


def test_superpixels_are_as_pure_as_skimage_slic(real_data):
    def count_majority_pixels(regions, truth):
        return (
            np.bincount((regions * 12 + truth).ravel(), minlength=12 * regions.max() + 12).reshape(-1, 12).max(1).sum()
        )

    actual = baseline = 0
    for path in sorted((real_data / "CamVid" / "test").iterdir())[::80]:
        image = np.asarray(Image.open(path))
        truth = np.asarray(Image.open(next((real_data / "CamVid" / "testannot").glob(f"{path.stem}.*"))))
        regions = superpixels(image)
        actual = actual + count_majority_pixels(regions, truth)
        baseline = baseline + count_majority_pixels(skimage_slic(image, regions.max() + 1), truth)
    assert actual >= baseline
