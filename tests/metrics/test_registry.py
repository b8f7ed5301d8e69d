import pytest

from crispseg import InputError
from crispseg.metrics.registry import get_metric


def test_get_metric_ignores_case_and_punctuation():
    assert {get_metric(name).name for name in ("mIoU", "mean-iou", "mean_iou")} == {"mean_iou"}
    assert get_metric("mean Dice").name == "mean_dice"


def test_get_metric_lists_choices_for_unknown_name():
    with pytest.raises(InputError, match="trimap_iou"):
        get_metric("f2")
