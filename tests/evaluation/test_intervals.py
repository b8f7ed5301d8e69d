import numpy as np
import pytest
from scipy import stats

from crispseg.evaluation.intervals import compute_differences
from crispseg.metrics import functional


def simulate_significance_rate(group_count, size_spread, *, gain=0.0, use_groups=True, run_count=600):
    """Compare two methods on groups of frames. The accuracy of each varies by group, and a little by frame."""
    generator, significant_count = np.random.default_rng(0), 0
    for _ in range(run_count):
        frame_counts = np.ceil(5 * generator.lognormal(0, size_spread, group_count)).astype(int)
        groups = np.repeat(np.arange(group_count), frame_counts)
        class_sizes = (generator.lognormal(0, 0.3, (group_count, 2)) * [5000, 500])[groups]
        accuracies = generator.normal(0.7, 0.05, (2, group_count, 1))[:, groups]
        accuracies += generator.normal(0, 0.01, accuracies.shape) + np.reshape([0, gain], (2, 1, 1))
        before, after = (np.stack([accuracy * class_sizes, class_sizes, class_sizes], 1) for accuracy in accuracies)
        (difference,) = compute_differences(before, after, functional.compute_mean_iou, groups if use_groups else None)
        significant_count += difference.outcome != "unclear"
    return significant_count / run_count


@pytest.mark.parametrize("size_spread", [0, 1], ids=["equal sizes", "unequal sizes"])
@pytest.mark.parametrize("group_count", [5, 8, 30])
def test_false_positive_rate_is_near_nominal(group_count, size_spread):
    # The simulation's standard error is 0.009.
    assert 0.015 < simulate_significance_rate(group_count, size_spread) < 0.07


def test_false_positive_rate_is_inflated_without_groups():
    assert simulate_significance_rate(8, 0, use_groups=False, run_count=100) > 0.3


def test_real_gain_is_detected():
    assert simulate_significance_rate(8, 0, gain=0.1, run_count=100) > 0.85


def test_interval_of_mean_matches_paired_t_test():
    values = np.random.default_rng(0).uniform(0.4, 0.6, (2, 9, 1))
    (actual,) = compute_differences(*functional.convert_to_case_sums(values), functional.compute_macro_case_mean)
    expected = stats.ttest_rel(values[1, :, 0], values[0, :, 0]).confidence_interval()
    assert (actual.low, actual.high) == pytest.approx(expected)


def test_class_in_fewer_than_five_groups_has_no_interval():
    after = np.full((8, 3, 2), 10)
    after[4:, :, 1] = 0
    before = after * np.reshape([0.5, 1, 1], (3, 1))
    common, rare = compute_differences(before, after, functional.compute_iou)
    assert (common.outcome, rare.outcome, rare.low) == ("better", "unclear", None)
