import json
from argparse import Namespace

import numpy as np
import pytest

from benchmarks.bokeh.variants import dim_image, split_folds
from benchmarks.experiments import collect_measurements, measure_once
from benchmarks.scoring import score_rows
from crispseg.bokeh import dim_background
from tests.training.helpers import create_dataset, create_sample


def test_dim_image_matches_bokeh_formula_and_accepts_probabilities():
    image, mask = create_sample(0)
    expected = dim_background(image, mask == 0, background_rate=0.75)
    np.testing.assert_allclose(dim_image(image, mask == 0, 0.75), expected, atol=1)
    assert (dim_image(np.full((2, 2, 3), 200, np.uint8), np.full((2, 2), 0.5), 0.8) == 160).all()


def test_folds_hold_out_each_sample_once_in_order():
    folds = split_folds(10)
    assert [index for _, held_out in folds for index in held_out] == list(range(10))
    assert all(sorted(training + held_out) == list(range(10)) for training, held_out in folds)


def test_mean_iou_interval_is_centered_on_mean_iou():
    row = score_rows(create_dataset(8), {"shifted": lambda sample: np.roll(sample.mask, 5, 1)})["shifted"]
    low, high = row["interval"]
    assert low < high
    assert (low + high) / 2 == pytest.approx(row["figures"]["mean_iou"])


def test_collect_measurements_retains_other_keys(tmp_path):
    results_path = tmp_path / "results.json"
    results_path.write_text(json.dumps({"environments": {"first": "CPU"}, "first": 1}))
    for value in (2, 3):
        measure_once(Namespace(out=tmp_path, environment="GPU"), "second", lambda value=value: value)
    collect_measurements(tmp_path, results_path)
    expected = {"environments": {"first": "CPU", "second": "GPU"}, "first": 1, "second": 2}
    assert json.loads(results_path.read_text()) == expected
