import numpy as np

from crispseg.metrics.counting import count_class_pixels
from crispseg.metrics.functional import compute_mean_iou
from crispseg.tuning.biases import fit_biases


def test_fit_biases_matches_grid_search():
    generator = np.random.default_rng(0)
    truth = generator.choice(3, 4000, p=[0.8, 0.15, 0.05])
    logits = 2 * np.eye(3)[truth] + generator.normal(size=(4000, 3)) + [0.5, -1, 1]

    def score_biases(biases):
        return compute_mean_iou(count_class_pixels(truth, (logits + biases).argmax(1), 3, None))

    grid = np.arange(-3, 3, 0.25)
    expected = max(score_biases([0, second, third]) for second in grid for third in grid)
    actual = score_biases(fit_biases(logits, truth, np.arange(3), 3, compute_mean_iou))
    assert actual > expected - 0.01 > score_biases(0) + 0.1
