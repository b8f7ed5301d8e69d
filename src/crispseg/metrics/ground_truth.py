"""One image's ground truth, prepared for scoring many predictions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.metrics.boundary import TRIMAP_WIDTH, compute_boundary_band, compute_trimap
from crispseg.metrics.counting import convert_mask_pair, count_class_pixels
from crispseg.metrics.functional import compute_dice, convert_to_case_sums
from crispseg.metrics.registry import REGIONS, SURFACE_STATISTICS, Statistic
from crispseg.metrics.surface_distance import SURFACE_TOLERANCE, compute_surface_metrics


def list_foreground_labels(labels: LabelSet) -> list[int]:
    """Return the classes that per-case metrics cover: all but the one named background, or `labels.background`."""
    background = [label for label, name in enumerate(labels.names) if name.casefold() == "background"]
    foreground = [label for label in range(len(labels)) if label not in (background or labels.background)]
    return foreground or list(range(len(labels)))


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """Class ids with the metrics' settings. The boundary regions are computed once, on first use."""

    ids: np.ndarray
    labels: LabelSet
    trimap_width: int = TRIMAP_WIDTH
    surface_tolerance: float = SURFACE_TOLERANCE
    spacing: Sequence[float] | None = None

    @cached_property
    def _trimap(self) -> np.ndarray:
        return compute_trimap(self.ids, self.trimap_width, self.ids.ndim)

    @cached_property
    def _boundary_band(self) -> np.ndarray:
        return compute_boundary_band(self.ids, None, self.ids.ndim)

    def compute_region_masks(self, prediction: np.ndarray, statistic: Statistic) -> tuple[np.ndarray, ...]:
        """Return the `region_masks` argument of `count_class_pixels` for `statistic`."""
        if statistic == "boundary":
            return self._boundary_band, compute_boundary_band(prediction, None, prediction.ndim)
        return (self._trimap,) if statistic == "trimap" else ()

    def compute_statistics(self, prediction: np.ndarray, names: Collection[Statistic]) -> dict[Statistic, np.ndarray]:
        """Return the statistics in `names`, and any that are computed along with them."""
        masks = convert_mask_pair(self.ids, prediction)
        statistics = {
            region: count_class_pixels(
                *masks, len(self.labels), self.labels.ignore, *self.compute_region_masks(masks[1], region)
            )
            for region in REGIONS
            if region in names or (region == "all" and "case_dice" in names)
        }
        foreground = list_foreground_labels(self.labels)
        case_values: dict[Statistic, np.ndarray] = {}
        if "case_dice" in names:
            case_values["case_dice"] = compute_dice(statistics["all"])[foreground]
        if any(name in names for name in SURFACE_STATISTICS):
            case_values["hd95"], case_values["surface_dice"] = compute_surface_metrics(
                *masks, foreground, spacing=self.spacing, tolerance=self.surface_tolerance, ignore=self.labels.ignore
            )
        for name, values in case_values.items():
            statistics[name] = np.zeros((2, len(self.labels)))
            statistics[name][:, foreground] = convert_to_case_sums(values)
        return statistics
