import pytest

from crispseg.core.unknown_label import infer_unknown_label


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([0, 15, 255], {}, 255),
        ([0, 300, 65535], {}, 65535),
        ([0, 255], {}, None),
        ([0, 128, 255], {}, None),
        (list(range(256)), {}, None),
        ([0, 1, 255, 300], {}, None),
        ([0, 255], {"num_labels": 21}, 255),
        ([0, 255], {"num_labels": 2}, None),
        ([0, 1, 255], {"num_labels": 256}, None),
        ([-1, 0, 1], {}, None),
        ([-1, 0, 1], {"negative": True}, -1),
        ([0, 1, 15], {"nodata": 15}, 15),
        ([0, 1, 2], {"nodata": 0}, None),
    ],
)
def test_infer_unknown_label_distinguishes_markers_from_classes(values, options, expected):
    assert infer_unknown_label(values, **options) == expected
