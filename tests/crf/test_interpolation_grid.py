"""Detecting upsampled hard masks."""

import numpy as np
import pytest
from scipy import ndimage

from crispseg.crf.auto.interpolation_grid import find_interpolation_grid, measure_block_size
from crispseg.refinement import upsample_scores


def create_upsampled_mask(cell_shape, shape, label_count=2):
    logits = np.random.default_rng(0).normal(size=(label_count, *cell_shape)).astype(np.float32)
    return upsample_scores(logits, shape).argmax(axis=0)


def create_smooth_mask(sigma, seed=0):
    return (ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(240, 320)), sigma) > 0).astype(np.int32)


@pytest.mark.parametrize(
    ("cell_shape", "label_count"), [((60, 80), 2), ((17, 23), 2), ((17, 23), 6), ((32, 32), 2), ((8, 11), 2)]
)
def test_find_interpolation_grid_finds_the_period(cell_shape, label_count):
    mask = create_upsampled_mask(cell_shape, (240, 320), label_count)
    assert find_interpolation_grid(mask).period == pytest.approx(320 / cell_shape[1], rel=0.02)


def test_find_interpolation_grid_accepts_a_crop():
    assert find_interpolation_grid(create_upsampled_mask((32, 32), (256, 256))[19:, 5:200]).period == pytest.approx(
        8, 0.02
    )


@pytest.mark.parametrize("sigma", [1.5, 4, 12])
def test_find_interpolation_grid_rejects_full_resolution_masks(sigma):
    assert all(find_interpolation_grid(create_smooth_mask(sigma, seed)) is None for seed in range(5))


def test_find_interpolation_grid_rejects_stripes():
    rows, columns = np.ogrid[:240, :320]
    assert find_interpolation_grid(((rows - 6 * np.sin(columns / 4)) % 30 < 9).astype(np.int32)) is None


def test_find_interpolation_grid_ignores_nodata():
    assert find_interpolation_grid(create_upsampled_mask((30, 40), (240, 320)) - 1) is None


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (2, 2), (50, 1), (3, 3), (3, 700)])
def test_tiny_masks_have_no_grid(shape):
    mask = np.random.default_rng(0).integers(2, size=shape)
    assert (find_interpolation_grid(mask), measure_block_size(mask)) == (None, 1)


@pytest.mark.parametrize(("factor", "expected"), [(1, 1), (2, 1), (3.5, 3.5), (8, 8)])
def test_measure_block_size(factor, expected):
    rows, columns = ((np.arange(size) / factor).astype(int) for size in (240, 320))
    assert measure_block_size(create_smooth_mask(3)[np.ix_(rows, columns)]) == pytest.approx(expected, rel=0.02)


def test_measure_block_size_ignores_rectangles():
    mask = np.zeros((100, 100), np.int32)
    mask[10:30, 20:40] = mask[50:70, 60:80] = 1
    assert measure_block_size(mask) == 1
