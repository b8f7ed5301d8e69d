"""Per-class logit biases, fitted by coordinate ascent, because a black-box search fails with 150 dimensions."""

from collections.abc import Callable

import numpy as np

_CANDIDATE_BIASES = np.arange(-60, 61) * 0.1
_SWEEP_COUNT = 2
_L2_PENALTY = 0.004
"""The gain in its own class's metric that a bias of 1 must achieve. It keeps classes with little evidence near 0."""


def fit_biases(
    logits: np.ndarray,
    truth: np.ndarray,
    class_ids: np.ndarray,
    class_count: int,
    formula: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the biases that maximize `formula` of the class counts, optimizing one label at a time.

    `logits` has shape `(pixels, labels)`, `truth` holds the class of each pixel, and `class_ids` holds the class of
    each label, or `class_count` for a label without one.
    """
    logits, biases = logits.copy(), np.zeros(logits.shape[1])
    true_counts = np.bincount(truth, minlength=class_count)
    for label in list(range(len(biases))) * _SWEEP_COUNT if len(biases) > 1 else ():
        label_logits = logits[:, label] - biases[label]
        logits[:, label] = -np.inf
        runner_ups = logits.argmax(1)
        margins = np.take_along_axis(logits, runner_ups[:, None], 1)[:, 0] - label_logits
        switch_indices = np.searchsorted(_CANDIDATE_BIASES, margins, "right")
        class_counts = _count_by_candidate(switch_indices, truth, class_ids[label], class_ids[runner_ups], true_counts)
        objectives = formula(class_counts) - _L2_PENALTY * _CANDIDATE_BIASES**2 / np.count_nonzero(true_counts)
        biases[label] = _CANDIDATE_BIASES[np.argmax(objectives)]
        logits[:, label] = label_logits + biases[label]
    return biases.round(2)


def _count_by_candidate(
    switch_indices: np.ndarray, truth: np.ndarray, class_id: int, runner_up_ids: np.ndarray, true_counts: np.ndarray
) -> np.ndarray:
    """Return the class counts for every candidate bias.

    `switch_indices` holds the first candidate at which each pixel changes from its runner-up class to `class_id`.
    """
    row_count, column_count = len(_CANDIDATE_BIASES) + 1, len(true_counts) + 1

    def sum_weights(class_weights: np.ndarray | None, runner_up_weights: np.ndarray | None) -> np.ndarray:
        histogram = np.bincount(
            switch_indices * column_count + runner_up_ids, runner_up_weights, row_count * column_count
        )
        switched_sums = histogram.reshape(row_count, column_count).cumsum(0)
        sums = (switched_sums[-1] - switched_sums).astype(np.float64)
        sums[:, class_id] += np.bincount(switch_indices, class_weights, row_count).cumsum()
        return sums[:-1, :-1]

    true_positives, predicted_counts = sum_weights(truth == class_id, truth == runner_up_ids), sum_weights(None, None)
    return np.stack([true_positives, np.broadcast_to(true_counts, true_positives.shape), predicted_counts], 1)
