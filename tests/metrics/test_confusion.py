import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import InputError
from crispseg.metrics import BoundaryIoU, ConfusionMatrix, TrimapIoU
from tests.metrics.helpers import compute_reference_counts, create_block_mask


def test_confusion_matrix_matches_known_values():
    matrix = ConfusionMatrix(3).update([0, 0, 0, 0, 1, 1, 1, 1, 2, 2], [0, 0, 0, 1, 0, 1, 1, 2, 2, 2])
    assert matrix.counts.tolist() == [[3, 1, 0], [1, 2, 1], [0, 0, 2]]
    actual = matrix.pixel_accuracy, matrix.mean_accuracy, matrix.mean_iou, matrix.weighted_iou, matrix.mean_dice
    assert_allclose(actual, [0.7, 0.75, 5 / 9, 8 / 15, (6 / 8 + 4 / 7 + 4 / 5) / 3])


def test_mean_iou_skips_absent_class_unless_predicted():
    truth = np.repeat([0, 1, 2], 240)
    perfect = ConfusionMatrix(5).update(truth, truth)
    assert perfect.mean_iou == 1
    assert np.isnan(perfect.iou[3:]).all()

    prediction = truth.copy()
    prediction[0] = 4
    imperfect = ConfusionMatrix(5).update(truth, prediction)
    assert imperfect.iou[4] == 0
    assert imperfect.mean_iou == pytest.approx((239 / 240 + 2) / 4)


@pytest.mark.parametrize("metric_type", [ConfusionMatrix, TrimapIoU, BoundaryIoU])
def test_update_is_independent_of_batch_size(metric_type):
    shapes = [(24, 32)] * 4 + [(50, 17)] * 2 + [(9, 9)]
    pairs = [(create_block_mask(s, 6, seed), create_block_mask(s, 5, seed + 9)) for seed, s in enumerate(shapes)]
    class_counts = []
    for batch_size in (1, 2, 7):
        metric = metric_type(3)
        for shape in set(shapes):
            same_shape_pairs = [pair for pair in pairs if pair[0].shape == shape]
            for start in range(0, len(same_shape_pairs), batch_size):
                metric.update(*np.stack(same_shape_pairs[start : start + batch_size], 1))
        class_counts.append(metric.tally.tolist())
    assert class_counts[0] == class_counts[1] == class_counts[2]


def test_update_counts_every_chunk():
    truth, prediction = create_block_mask((700, 900), 50, 0), create_block_mask((700, 900), 1, 1)
    prediction[:400] = truth[:400]
    assert_array_equal(ConfusionMatrix(3).update(truth, prediction).tally, compute_reference_counts(truth, prediction))


@pytest.mark.parametrize("ignore", [255, -1, -100, 1])
def test_ignore_is_skipped_in_truth_and_false_negative_in_prediction(ignore):
    matrix = ConfusionMatrix(3, ignore).update([0, 0, ignore, 2], [0, ignore, 2, 2])
    assert_allclose(matrix.iou, [0.5, np.nan, 1])
    assert matrix.pixel_accuracy == 2 / 3


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.uint16, np.uint64, np.float32, ">i4"])
def test_update_accepts_integer_values_of_any_dtype(dtype):
    truth, prediction = np.array([[0, 1], [1, 1]], dtype), np.array([[0, 1], [0, 1]], dtype)
    assert ConfusionMatrix(2).update(truth.T, prediction.T).counts.tolist() == [[1, 0], [1, 2]]


def test_update_does_not_overflow_small_dtype():
    ids = np.arange(200, dtype=np.uint8)
    assert_array_equal(ConfusionMatrix(200).update(ids, ids).counts, np.eye(200))


@pytest.mark.parametrize(
    ("truth", "prediction", "message"),
    [
        ([0, 3], [0, 1], "truth holds the id 3"),
        ([0, 1], [0, -2], "prediction holds the id -2"),
        ([0, 1], [0.2, 0.9], "integer class ids"),
        ([0, 1], [0, np.nan], "integer class ids"),
        ([0, 1], [[0, 1], [1, 0]], "argmax"),
        (["a"], ["a"], "class ids"),
    ],
)
def test_update_rejects_invalid_masks(truth, prediction, message):
    with pytest.raises(InputError, match=message):
        ConfusionMatrix(3).update(truth, prediction)


def test_rejected_update_changes_no_count():
    truth = np.zeros(1 << 20, np.uint8)
    truth[-1] = 7
    matrix = ConfusionMatrix(2)
    with pytest.raises(InputError):
        matrix.update(truth, truth)
    assert matrix.counts.sum() == 0
    assert np.isnan(matrix.mean_iou)


def test_merge_adds_counts_and_reset_clears_them():
    matrix = TrimapIoU(3).update(create_block_mask((24, 32), 6, 0), create_block_mask((24, 32), 5, 1))
    merged = pickle.loads(pickle.dumps(matrix)).merge(matrix)
    assert_array_equal(merged.counts, 2 * matrix.counts)
    with pytest.raises(InputError, match="equal settings"):
        matrix.merge(TrimapIoU(3, width=2))
    merged.reset()
    assert not merged.counts.any()
