import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

from crispseg import InputError
from crispseg.metrics import compute_surface_metrics
from tests.metrics.helpers import create_block_mask

# (shape, spacing, HD95, surface Dice) of labels 1 and 2, from MONAI 1.6.2: compute_hausdorff_distance(percentile=95)
# and compute_surface_dice(class_thresholds=[2, 2]).
MONAI_CASES = [
    ((40, 48), None, [21.763857, 3.0], [0.568182, 0.783333]),
    ((40, 48), (0.6, 1.3), [19.255898, 1.8], [0.681818, 0.983333]),
    ((28, 30, 26), None, [12.768981, 2.733692], [0.650794, 0.876993]),
    ((28, 30, 26), (0.8, 0.8, 2.5), [13.282829, 2.529822], [0.55754, 0.881549]),
]


def create_mask_pair(shape):
    """Return two balls, one of them cut by the border, and a shifted prediction with a distant false positive."""
    squared_radii = [
        sum((axis - fraction * side) ** 2 for axis, side in zip(np.indices(shape), shape, strict=True))
        for fraction in (0.4, 0.9)
    ]
    truth = np.select([squared_radii[0] < 60, squared_radii[1] < 30], [1, 2])
    prediction = np.roll(np.select([squared_radii[0] < 40, squared_radii[1] < 40], [1, 2]), -2, axis=0)
    prediction[(slice(-4, None), *[slice(4)] * (len(shape) - 1))] = 1
    return truth, prediction


def compute_reference_metrics(is_true, is_predicted, spacing):
    surfaces = [mask ^ ndimage.binary_erosion(mask) for mask in (is_true, is_predicted)]
    distances = [
        ndimage.distance_transform_edt(~second, spacing)[first] for first, second in (surfaces, surfaces[::-1])
    ]
    return max(np.percentile(values, 95) for values in distances), np.mean(np.concatenate(distances) <= 2)


@pytest.mark.parametrize(("shape", "spacing", "hd95", "surface_dice"), MONAI_CASES)
def test_surface_metrics_match_monai(shape, spacing, hd95, surface_dice):
    assert_allclose(
        compute_surface_metrics(*create_mask_pair(shape), [1, 2], spacing=spacing), [hd95, surface_dice], 1e-5
    )


@given(st.lists(st.integers(6, 20), min_size=2, max_size=3), st.integers(1, 3), st.integers(0, 99))
def test_surface_metrics_match_distance_transform(shape, block_size, seed):
    truth, prediction = create_block_mask(shape, block_size, seed), create_block_mask(shape, 2, seed + 1)
    truth.flat[0] = prediction.flat[0] = 1
    spacing = (0.75, 1.5, 3)[: len(shape)]
    expected = compute_reference_metrics(truth == 1, (prediction == 1) & (truth != 255), spacing)
    assert_allclose(np.ravel(compute_surface_metrics(truth, prediction, spacing=spacing)), expected)


def test_label_in_one_mask_gets_worst_values_and_in_neither_gets_nan():
    truth, prediction = np.zeros((2, 30, 20), int)
    truth[5, 5], prediction[9, 9] = 1, 2
    actual = compute_surface_metrics(truth, prediction, [1, 2, 3], spacing=(1, 2))
    assert_allclose(actual, [[50, 50, np.nan], [0, 0, np.nan]])


@pytest.mark.parametrize("arguments", [{"spacing": (1,)}, {"spacing": (1, 0)}, {"tolerance": -1}])
def test_surface_metrics_reject_invalid_arguments(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        compute_surface_metrics(np.ones((3, 3), int), np.ones((3, 3), int), **arguments)
