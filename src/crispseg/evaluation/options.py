"""The validated scoring arguments that `evaluate`, `compare_masks` and `tune` share."""

from collections.abc import Sequence
from dataclasses import dataclass

from crispseg.core.labels import LabelSet
from crispseg.data import Sample
from crispseg.metrics.boundary import check_width
from crispseg.metrics.ground_truth import GroundTruth, list_foreground_labels
from crispseg.metrics.registry import REGIONS, SURFACE_STATISTICS, Metric, Statistic
from crispseg.metrics.surface_distance import check_tolerance

_LARGE_PIXEL_COUNT = 1 << 21
_MAX_OBJECT_CLASS_COUNT = 3


def is_large(sample: Sample) -> bool:
    """Whether all threads should share this image, so that memory does not grow with the thread count."""
    return sample.mask.size >= _LARGE_PIXEL_COUNT


@dataclass(frozen=True)
class ScoringOptions:
    """See `evaluate` for the fields."""

    metric: Metric
    trimap_width: int
    surface_metrics: bool | None
    surface_tolerance: float
    spacing: Sequence[float] | None = None
    """Overrides the spacing of the samples."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "trimap_width", check_width(self.trimap_width, "trimap_width"))
        check_tolerance(self.surface_tolerance, "surface_tolerance")

    def create_ground_truth(self, sample: Sample, labels: LabelSet) -> GroundTruth:
        spacing = sample.spacing if self.spacing is None else self.spacing
        return GroundTruth(sample.mask, labels, self.trimap_width, self.surface_tolerance, spacing)

    def list_statistics(self, first_sample: Sample, labels: LabelSet) -> tuple[Statistic, ...]:
        """Return the statistics to compute for every sample of a data set."""
        include_surfaces = self.surface_metrics
        if include_surfaces is None:
            has_few_objects = len(list_foreground_labels(labels)) <= _MAX_OBJECT_CLASS_COUNT
            include_surfaces = first_sample.mask.ndim > 2 or (has_few_objects and not is_large(first_sample))
        include_surfaces |= self.metric.statistic in SURFACE_STATISTICS
        return (*REGIONS, "case_dice", *(SURFACE_STATISTICS if include_surfaces else ()))
