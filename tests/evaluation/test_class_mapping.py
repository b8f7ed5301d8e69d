from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from crispseg import InputError, LabelSet, evaluate, tune
from crispseg.data import Dataset
from tests.evaluation.helpers import COLORS, create_scenes


@dataclass
class ColorModel:
    """Predicts the regions of `create_scenes` exactly."""

    labels: LabelSet
    crf = None

    def refine_arguments(self, image):
        return {"image": image, "logits": -np.abs(image - COLORS[:, None, None]).sum(-1) / 50}

    def match_labels(self, labels):
        ids = [labels.names.index(name) if name in labels.names else labels.ignore for name in self.labels.names]
        return np.array(ids, labels.dtype)


def test_class_that_model_names_differently_is_unscored():
    evaluation = evaluate(create_scenes(2)[0], model=ColorModel(LabelSet(["sea", "land", "star"])), crf={})
    assert_array_equal(evaluation.before.iou, [1, 1, np.nan])
    assert "star" in evaluation.notes[0]
    assert "Not scored, because the model has no class of that name: sun." in evaluation.notes[1]


def test_extra_model_classes_count_as_background():
    dataset = create_scenes(2)[0].regroup({"sun": "sun"}, rest="background")
    evaluation = evaluate(dataset, model=ColorModel(LabelSet(["sea", "land", "sun"])), crf={})
    assert_array_equal(evaluation.before.iou, [1, 1])


@pytest.mark.parametrize("function", [evaluate, tune])
@pytest.mark.parametrize(("true_offset", "message"), [(1, "lower by 1.*one-based"), (0, "higher by 1")])
def test_label_offset_is_rejected(function, true_offset, message):
    scenes, _ = create_scenes(3)
    dataset = Dataset.from_samples([(s.name, s.image, s.mask + true_offset) for s in scenes], LabelSet.numbered(4))
    with pytest.raises(InputError, match=message):
        function(dataset, labels=[sample.mask + 1 - true_offset for sample in scenes])


def test_poor_prediction_is_not_taken_for_label_offset():
    dataset, _ = create_scenes(2)
    assert evaluate(dataset, labels=[0 * sample.mask for sample in dataset], crf={}).before.figures["mean_iou"] < 0.2
