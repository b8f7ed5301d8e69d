"""The metrics that an evaluation offers, by name."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from crispseg.metrics import functional
from crispseg.utils.errors import InputError

Statistic = Literal["all", "boundary", "trimap", "case_dice", "hd95", "surface_dice"]
"""An array that is additive over images: `(3, L)` class counts in a region, or `(2, L)` sums of a per-case value."""

REGIONS: tuple[Statistic, ...] = ("all", "boundary", "trimap")
SURFACE_STATISTICS: tuple[Statistic, ...] = ("hd95", "surface_dice")


class Metric(NamedTuple):
    """A formula, and the statistic that it reads."""

    name: str
    title: str
    statistic: Statistic
    formula: Callable[[np.ndarray], np.ndarray]

    @property
    def is_per_case(self) -> bool:
        """Whether it is computed for each image and foreground class, instead of from pooled pixel counts."""
        return self.statistic not in REGIONS

    @property
    def is_distance(self) -> bool:
        """Whether it is a length, for which lower is better, instead of a fraction."""
        return self.statistic == "hd95"

    def compute_objective(self, statistic: np.ndarray) -> np.ndarray:
        """Return the metric on a scale where higher is better and 1 is perfect."""
        values = self.formula(statistic)
        return 1 - values if self.is_distance else values

    def compute_image_values(self, statistics: np.ndarray) -> np.ndarray:
        """Return the metric of single images.

        Pooled metrics cover the classes in the image's ground truth, so one wrong pixel adds no class with IoU 0.
        """
        return self.formula(statistics if self.is_per_case else statistics * (statistics[..., 1:2, :] > 0))


METRICS = {
    metric.name: metric
    for metric in [
        Metric("mean_iou", "mIoU", "all", functional.compute_mean_iou),
        Metric("case_dice", "per-case Dice", "case_dice", functional.compute_macro_case_mean),
        Metric("surface_dice", "surface Dice", "surface_dice", functional.compute_macro_case_mean),
        Metric("hd95", "HD95", "hd95", functional.compute_macro_case_mean),
        Metric("trimap_iou", "trimap mIoU", "trimap", functional.compute_mean_iou),
        Metric("boundary_iou", "boundary IoU", "boundary", functional.compute_mean_iou),
        Metric("mean_dice", "pooled Dice", "all", functional.compute_mean_dice),
        Metric("pixel_accuracy", "pixel accuracy", "all", functional.compute_pixel_accuracy),
        Metric("mean_accuracy", "mean accuracy", "all", functional.compute_mean_accuracy),
        Metric("weighted_iou", "weighted IoU", "all", functional.compute_weighted_iou),
    ]
}


def get_metric(name: str) -> Metric:
    """Return the metric with this name or title, ignoring case and punctuation."""
    for metric in METRICS.values():
        if _normalize_name(str(name)) in (_normalize_name(metric.name), _normalize_name(metric.title)):
            return metric
    raise InputError(f"There is no metric {name!r}. metric= must be one of: {', '.join(METRICS)}.", parameter="metric")


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
