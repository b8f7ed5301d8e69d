import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

from crispseg import LabelSet
from crispseg.metrics import BoundaryIoU, ConfusionMatrix, TrimapIoU
from crispseg.metrics.boundary import compute_trimap
from crispseg.metrics.ground_truth import GroundTruth
from crispseg.metrics.registry import REGIONS
from tests.metrics.helpers import compute_reference_counts, create_block_mask

SHAPES = st.lists(st.integers(1, 40), min_size=1, max_size=3).map(tuple)


def compute_reference_trimap(mask, width):
    side = 2 * width + 1
    return ndimage.maximum_filter(mask, side, mode="nearest") != ndimage.minimum_filter(mask, side, mode="nearest")


def compute_reference_band(region, width):
    return ~ndimage.minimum_filter(region, 2 * width + 1, mode="constant", cval=False)


@given(SHAPES, st.integers(1, 16), st.integers(1, 14), st.integers(0, 99))
def test_class_counts_match_reference(shape, block_size, width, seed):
    truth, prediction = create_block_mask(shape, block_size, seed), create_block_mask(shape, block_size + 1, seed + 1)
    trimap, options = compute_reference_trimap(truth, width), {"width": width, "spatial_dims": len(shape)}
    all_counts = compute_reference_counts(truth, prediction)
    trimap_counts = compute_reference_counts(truth, prediction, lambda _: trimap, lambda _: trimap)
    boundary_counts = compute_reference_counts(
        truth,
        prediction,
        lambda label: compute_reference_band(truth == label, width),
        lambda label: compute_reference_band(prediction == label, width),
    )
    assert_array_equal(ConfusionMatrix(3).update(truth, prediction).tally, all_counts)
    assert_array_equal(TrimapIoU(3, **options).update(truth, prediction).tally, trimap_counts)
    assert_array_equal(BoundaryIoU(3, **options).update(truth, prediction).tally, boundary_counts)

    statistics = GroundTruth(truth, LabelSet.numbered(3), width).compute_statistics(prediction, REGIONS)
    assert_array_equal(statistics["all"], all_counts)
    assert_array_equal(statistics["trimap"], trimap_counts)
    assert_array_equal(statistics["boundary"], BoundaryIoU(3, spatial_dims=len(shape)).update(truth, prediction).tally)


@pytest.mark.parametrize("width", range(1, 20))
def test_compute_trimap_covers_isolated_pixel_at_border(width):
    for coordinates in [(0, 0), (1, 29), (14, 15)]:
        mask = np.zeros((30, 31), np.uint8)
        mask[coordinates] = 1
        assert_array_equal(compute_trimap(mask, width, 2), compute_reference_trimap(mask, width))
