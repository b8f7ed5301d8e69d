import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

from crispseg import refine
from crispseg.core.value_range import infer_value_range, infer_value_range_from_blocks, parse_value_range
from tests.core.helpers import compute_iou, create_disc, create_logits

SHAPE = (192, 192)
LESION = create_disc(SHAPE, (90, 104), 16)
CT_SLICE = np.where(create_disc(SHAPE, (96, 96), 72), 40, -1000) + 60 * LESION
CT_SLICE = (CT_SLICE + np.random.default_rng(0).normal(0, 10, SHAPE)).astype(np.int16)
IS_SCANNED = create_disc(SHAPE, (96, 96), 96)
NUCLEI = np.any([create_disc(SHAPE, (row, column), 14) for row in (36, 96, 156) for column in (36, 96, 156)], axis=0)
MICROGRAPH = (400 + 600 * NUCLEI + np.random.default_rng(0).normal(0, 50, SHAPE)).astype(np.uint16)
IS_HOT = np.random.default_rng(1).random(SHAPE) < 0.01
HOT_VALUES = np.random.default_rng(2).integers(20000, 65536, SHAPE).astype(np.uint16)

CONTAMINATED_IMAGES = {
    "padding -3024": (CT_SLICE, np.where(IS_SCANNED, CT_SLICE, -3024), LESION),
    "padding -2000": (CT_SLICE, np.where(IS_SCANNED, CT_SLICE, -2000), LESION),
    "padding, scaled to 0..1": (CT_SLICE, (np.where(IS_SCANNED, CT_SLICE, -3024) + 3024) / 3200, LESION),
    "saturated pixels": (MICROGRAPH, np.where(IS_HOT, 65535, MICROGRAPH), NUCLEI),
    "varying hot pixels": (MICROGRAPH, np.where(IS_HOT, HOT_VALUES, MICROGRAPH), NUCLEI),
    "hot pixels, scaled to 0..1": (MICROGRAPH, np.where(IS_HOT, HOT_VALUES, MICROGRAPH) / 65535, NUCLEI),
}


@pytest.mark.parametrize("name", CONTAMINATED_IMAGES)
def test_outliers_do_not_reduce_the_gain(name):
    *images, truth = CONTAMINATED_IMAGES[name]
    logits = create_logits(np.roll(truth, 4, axis=1), sigma=4)
    clean_iou, contaminated_iou = (compute_iou(refine(image, logits=logits).labels == 1, truth) for image in images)
    assert clean_iou > compute_iou(logits > 0, truth) + 0.05
    assert contaminated_iou > clean_iou - 0.04


def test_infer_value_range_ignores_resampled_padding():
    image = gaussian_filter(np.where(IS_SCANNED, CT_SLICE, -3024.0), 0.4, truncate=2)
    assert infer_value_range(image[..., None]).low == pytest.approx(-1000, abs=0.1 * (3024 - 1000))


def test_infer_value_range_keeps_small_bright_objects():
    image = np.where(create_disc(SHAPE, (50, 50), 10), HOT_VALUES, MICROGRAPH)
    assert infer_value_range(image[..., None]).high == image.max()


@pytest.mark.parametrize("name", CONTAMINATED_IMAGES)
def test_blocks_give_the_range_of_the_whole_image(name):
    image, nodata_mask = CONTAMINATED_IMAGES[name][1][..., None], create_disc(SHAPE, (20, 30), 25)
    windows = [np.s_[top : top + 48, left : left + 64] for top in range(0, 192, 48) for left in range(0, 192, 64)]
    blocks = [(window, image[window], nodata_mask[window]) for window in windows]
    assert infer_value_range_from_blocks(SHAPE, blocks) == infer_value_range(image, nodata_mask)


def test_explicit_range_clips():
    assert_allclose(parse_value_range((-160, 240)).convert_to_levels(np.array([-3024, 40, 3000])), [0, 127.5, 255])


def test_range_0_to_255_keeps_raw_values():
    assert_array_equal(parse_value_range((0, 255)).convert_to_levels(np.array([-1000, 40, 3000])), [-1000, 40, 3000])
