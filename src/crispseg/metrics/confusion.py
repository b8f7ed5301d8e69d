"""The confusion matrix and the metrics derived from it."""

from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from crispseg.core.limits import check_limit
from crispseg.metrics import functional
from crispseg.metrics.counting import convert_mask_pair, iterate_runs
from crispseg.utils.errors import InputError

MAX_CLASSES = 1 << 13
"""A confusion matrix of this many classes takes 512 MiB."""


class PooledIoU:
    """Pixel counts accumulated over images, and the IoU derived from them."""

    def __init__(self, num_labels: int, ignore: int | None, shape: tuple[int, int]) -> None:
        if num_labels < 1:
            raise InputError(
                f"num_labels= must be at least 1, but is {num_labels}. Count the background as a class.",
                parameter="num_labels",
            )
        check_limit(num_labels, MAX_CLASSES, "classes to score", "If these are instance ids, map them to classes.")
        self.num_labels, self.ignore = num_labels, ignore
        self._totals = np.zeros(shape, np.int64)

    @property
    def tally(self) -> np.ndarray:
        """The `(3, L)` class counts: each class's true positives, true pixels and predicted pixels."""
        return self._totals.copy()

    @property
    def iou(self) -> np.ndarray:
        """The `(L,)` intersection over union. NaN for a class in neither the ground truth nor the prediction."""
        return functional.compute_iou(self.tally)

    @property
    def mean_iou(self) -> float:
        """The mean IoU of the classes that occur."""
        return float(functional.compute_mean_iou(self.tally))

    def reset(self) -> None:
        """Set all counts to zero."""
        self._totals[:] = 0

    def merge(self, other: Self) -> Self:
        """Add the counts of `other`, for example those of another process."""
        if type(other) is not type(self) or other._get_settings() != self._get_settings():
            raise InputError(
                f"Only metrics with equal settings can be merged, but got a {type(self).__name__} with "
                f"{self._get_settings()} and a {type(other).__name__} with {other._get_settings()}."
            )
        self._totals += other._totals
        return self

    def _get_settings(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


class ConfusionMatrix(PooledIoU):
    """Pixel counts by true and predicted class, accumulated over every `update`.

    Parameters
    ----------
    num_labels : int
        The classes are 0 to `num_labels - 1`.
    ignore : int or None
        The id of unlabeled pixels. They are skipped in the ground truth, and are false negatives in a prediction.

    Examples
    --------
    >>> matrix = ConfusionMatrix(3).update(truth=[0, 0, 1, 1, 255], prediction=[0, 1, 1, 1, 2])
    >>> matrix.iou.round(2).tolist(), matrix.pixel_accuracy
    ([0.5, 0.67, nan], 0.75)
    """

    def __init__(self, num_labels: int, ignore: int | None = 255) -> None:
        super().__init__(num_labels, ignore, (num_labels + 1, num_labels + 1))

    def update(self, truth: ArrayLike, prediction: ArrayLike) -> Self:
        """Accumulate one mask or a batch: ids of any shape, as arrays or tensors. An invalid pair changes no count."""
        self._accumulate_counts(*convert_mask_pair(truth, prediction))
        return self

    def _accumulate_counts(self, truth: np.ndarray, prediction: np.ndarray, *region_mask: np.ndarray) -> None:
        side = self.num_labels + 1
        # A separate buffer keeps the totals unchanged if a later chunk holds an invalid id.
        increments = np.zeros(side * side, np.int64)
        runs = iterate_runs(truth, prediction, self.num_labels, self.ignore, *region_mask)
        for true_ids, predicted_ids, flags, lengths in runs:
            np.add.at(increments, true_ids * side + predicted_ids, lengths * flags[0] if flags else lengths)
        self._totals += increments.reshape(side, side)

    @property
    def counts(self) -> np.ndarray:
        """The `(L, L)` int64 matrix: rows are true classes, and columns are predicted classes."""
        return self._totals[:-1, :-1].copy()

    @property
    @override
    def tally(self) -> np.ndarray:
        """The `(3, L)` class counts: each class's true positives, true pixels and predicted pixels."""
        labeled_rows = self._totals[:-1]
        return np.stack([labeled_rows.diagonal(), labeled_rows.sum(1), labeled_rows.sum(0)[:-1]])

    @property
    def pixel_accuracy(self) -> float:
        """The fraction of labeled pixels that are correct."""
        return float(functional.compute_pixel_accuracy(self.tally))

    @property
    def mean_accuracy(self) -> float:
        """The recall, averaged over the classes in the ground truth."""
        return float(functional.compute_mean_accuracy(self.tally))

    @property
    def weighted_iou(self) -> float:
        """The frequency-weighted IoU: each class is weighted by its true area."""
        return float(functional.compute_weighted_iou(self.tally))

    @property
    def mean_dice(self) -> float:
        """The Dice coefficient (F1) of the pooled pixels, averaged over the classes that occur, background included."""
        return float(functional.compute_mean_dice(self.tally))
