import json

import numpy as np
import pytest

from crispseg.core.labels import LabelSet
from crispseg.utils.errors import InputError

STREET_LABELS = LabelSet(
    ["road", "car", "sky", "bus"], [(1, 1, 1), (2, 2, 2), (3, 3, 3), (4, 4, 4)], background=(0, 2, 255)
)


def test_label_set_json_round_trip():
    assert LabelSet.from_dict(json.loads(json.dumps(STREET_LABELS.to_dict()))) == STREET_LABELS


@pytest.mark.parametrize(("count", "ignore", "dtype"), [(255, 255, np.uint8), (256, 65535, np.uint16)])
def test_default_ignore_is_not_a_class(count, ignore, dtype):
    labels = LabelSet.numbered(count)
    assert (labels.ignore, labels.dtype) == (ignore, dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": []}, "at least one"),
        ({"names": "road"}, "the string"),
        ({"names": ["a", "a"]}, "more than once"),
        ({"names": ["a", "b"], "ignore": 1}, "2 or more"),
        ({"names": ["a"], "background": [3]}, "background holds 3"),
        ({"names": ["a"], "colors": [(0, 0, 300)]}, "0 to 255"),
        ({"names": ["a", "b"], "colors": [(0, 0, 0)]}, "1 colors for 2"),
    ],
)
def test_label_set_refuses_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        LabelSet(**arguments)


def test_id_of_prefers_name_over_id():
    assert [LabelSet(["2", "b", "c"]).id_of(label) for label in ("2", 2, " B", "1")] == [0, 2, 1, 1]
    with pytest.raises(InputError, match="Did you mean 'car'"):
        STREET_LABELS.id_of("cars")


def test_regroup_keeps_order_of_other_classes():
    labels, table = STREET_LABELS.regroup({"vehicle": ["bus", "car"]}, ignore=["road"])
    assert (labels.names, labels.colors) == (("vehicle", "sky"), ((2, 2, 2), (3, 3, 3)))
    assert table[[0, 1, 2, 3, 255]].tolist() == [255, 0, 1, 0, 255]
    assert labels.background == (1, 255)


def test_regroup_makes_rest_the_background():
    labels, table = STREET_LABELS.regroup({"sky": "sky"}, rest="other")
    assert (labels.names, labels.background, table[:4].tolist()) == (("other", "sky"), (0, 255), [0, 0, 1, 0])


def test_regroup_refuses_class_in_two_groups():
    with pytest.raises(InputError, match="listed twice"):
        STREET_LABELS.regroup({"a": ["car"], "b": ["CAR"]})
