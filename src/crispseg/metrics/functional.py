"""Metric formulas on class counts: `(..., 3, L)` true positives, true pixels and predicted pixels of each class.

Class counts are additive over images, and leading axes are preserved, so one call scores many resampled sets.
"""

import numpy as np


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with NaN where `denominator` is 0."""
    return np.divide(numerator, denominator, out=np.full(np.shape(denominator), np.nan), where=denominator > 0)


def average_defined_values(values: np.ndarray) -> np.ndarray:
    """Return the mean along the last axis, without NaN values."""
    return divide_or_nan(np.nansum(values, -1), np.isfinite(values).sum(-1))


def compute_iou(class_counts: np.ndarray) -> np.ndarray:
    true_positives, true_counts, predicted_counts = np.moveaxis(class_counts, -2, 0)
    return divide_or_nan(true_positives, true_counts + predicted_counts - true_positives)


def compute_dice(class_counts: np.ndarray) -> np.ndarray:
    true_positives, true_counts, predicted_counts = np.moveaxis(class_counts, -2, 0)
    return divide_or_nan(2 * true_positives, true_counts + predicted_counts)


def compute_mean_iou(class_counts: np.ndarray) -> np.ndarray:
    return average_defined_values(compute_iou(class_counts))


def compute_mean_dice(class_counts: np.ndarray) -> np.ndarray:
    return average_defined_values(compute_dice(class_counts))


def compute_pixel_accuracy(class_counts: np.ndarray) -> np.ndarray:
    return divide_or_nan(class_counts[..., 0, :].sum(-1), class_counts[..., 1, :].sum(-1))


def compute_mean_accuracy(class_counts: np.ndarray) -> np.ndarray:
    return average_defined_values(divide_or_nan(class_counts[..., 0, :], class_counts[..., 1, :]))


def compute_weighted_iou(class_counts: np.ndarray) -> np.ndarray:
    true_counts = class_counts[..., 1, :]
    return divide_or_nan(np.nansum(true_counts * compute_iou(class_counts), -1), true_counts.sum(-1))


def convert_to_case_sums(values: np.ndarray) -> np.ndarray:
    """Convert `(..., L)` per-case values, NaN where undefined, to additive `(..., 2, L)` sums and case counts."""
    return np.stack([np.nan_to_num(values), np.isfinite(values)], -2)


def compute_case_means(case_sums: np.ndarray) -> np.ndarray:
    """Return each class's mean over its cases."""
    return divide_or_nan(case_sums[..., 0, :], case_sums[..., 1, :])


def compute_macro_case_mean(case_sums: np.ndarray) -> np.ndarray:
    """Return the mean over cases, then over classes, as nnU-Net's `foreground_mean` does."""
    return average_defined_values(compute_case_means(case_sums))
