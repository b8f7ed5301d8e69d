"""The result of an evaluation."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, override

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.evaluation.examples import Example
from crispseg.evaluation.intervals import MIN_GROUP_COUNT, Difference, compute_differences, format_value
from crispseg.metrics import ConfusionMatrix, functional
from crispseg.metrics.ground_truth import list_foreground_labels
from crispseg.metrics.registry import METRICS, Metric, Statistic, get_metric
from crispseg.utils.atomic_write import write_json
from crispseg.utils.errors import InputError

FORMAT_VERSION = 1

_CLASS_IOU = Metric("class_iou", "IoU", "all", functional.compute_iou)
OUTCOME_PHRASES = {"better": "helped", "worse": "did harm", "unclear": "made no clear difference"}
_MAX_LISTED_CLASSES = 3


class CaseOutcomes(NamedTuple):
    """`(images, L)` flags for each image and class."""

    present: np.ndarray
    """The class is in the ground truth."""
    missed: np.ndarray
    """It is in the ground truth, and none of its pixels is predicted correctly."""
    spurious: np.ndarray
    """It is predicted, but is not in the ground truth."""


@dataclass(frozen=True, eq=False, repr=False)
class Row:
    """The scores of one method. They are fractions from 0 to 1, except for `hd95`."""

    name: str
    confusion: ConfusionMatrix
    statistics: Mapping[Statistic, np.ndarray]
    """Each statistic that was computed, with the images along the first axis."""
    changed: float
    """The fraction of pixels that differ from the baseline."""
    helped: tuple[Example, ...] = ()
    harmed: tuple[Example, ...] = ()

    @cached_property
    def figures(self) -> dict[str, float]:
        """The value of each computed metric, by name."""
        return {
            name: float(metric.formula(self.statistics[metric.statistic].sum(0)))
            for name, metric in METRICS.items()
            if metric.statistic in self.statistics
        }

    @cached_property
    def case_values(self) -> dict[str, np.ndarray]:
        """The `(images, L)` values of each per-case metric. NaN for the background, and for a class in neither mask."""
        return {
            name: functional.compute_case_means(self.statistics[METRICS[name].statistic])
            for name in self.figures
            if METRICS[name].is_per_case
        }

    @cached_property
    def case_outcomes(self) -> CaseOutcomes:
        true_positives, true_pixels, predicted_pixels = np.moveaxis(self.statistics["all"] > 0, 1, 0)
        return CaseOutcomes(true_pixels, true_pixels & ~true_positives, predicted_pixels & ~true_pixels)

    @property
    def iou(self) -> np.ndarray:
        """Each class's IoU, or NaN for a class in neither the ground truth nor the prediction."""
        return self.confusion.iou

    def compute_image_values(self, metric: Metric) -> np.ndarray:
        """Return `metric` for each image."""
        return metric.compute_image_values(self.statistics[metric.statistic])

    def format_metric(self, metric: Metric) -> str:
        return format_value(self.figures[metric.name], is_distance=metric.is_distance)

    @override
    def __repr__(self) -> str:
        return f"<Row {self.name!r}: mIoU {self.format_metric(METRICS['mean_iou'])}>"


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Several methods scored on the same images. The first row is the baseline, and the verdict is on the second."""

    description: str
    labels: LabelSet
    names: tuple[str, ...]
    groups: tuple[str, ...]
    """The group of each image. Groups are the independent units of the confidence intervals."""
    rows: Mapping[str, Row]
    metric: Metric
    trimap_width: int
    surface_tolerance: float
    has_spacing: bool
    """Whether distances are in the units of a pixel spacing, instead of in pixels."""
    notes: tuple[str, ...] = ()
    _difference_cache: dict[tuple[str, ...], list[Difference]] = field(default_factory=dict, init=False)

    @property
    def before(self) -> Row:
        """The baseline."""
        return next(iter(self.rows.values()))

    @property
    def after(self) -> Row:
        """The method that the verdict is on, or the baseline if it is the only row."""
        return list(self.rows.values())[:2][-1]

    @property
    def group_count(self) -> int:
        return len(set(self.groups))

    @property
    def metrics(self) -> list[Metric]:
        """The computed metrics, starting with that of the verdict."""
        return sorted((METRICS[name] for name in self.before.figures), key=lambda metric: metric != self.metric)

    @property
    def has_surface_metrics(self) -> bool:
        return "hd95" in self.before.statistics

    def select_row(self, row: str) -> "Evaluation":
        """Return the same evaluation with `row` second, so that the verdict and the report are on it."""
        leading_rows = {leading.name: leading for leading in (self.before, self._get_row(row, self.after))}
        return replace(self, rows=leading_rows | dict(self.rows))

    def difference(self, row: str | None = None, metric: str | None = None, *, to: str | None = None) -> Difference:
        """Return `metric` (that of the verdict) of `row` (the second) minus that of the row `to` (the baseline)."""
        selected_metric = self.metric if metric is None else get_metric(metric)
        return self._compute_differences(
            self._get_row(row, self.after), self._get_row(to, self.before), selected_metric
        )[0]

    def compute_class_differences(self, row: str | None = None, metric: Metric | None = None) -> list[Difference]:
        """Return each class's change from the baseline to `row` (the second), in IoU or in a per-case `metric`."""
        class_metric = _CLASS_IOU
        if metric is not None:
            class_metric = metric._replace(name=f"class_{metric.name}", formula=functional.compute_case_means)
        return self._compute_differences(self._get_row(row, self.after), self.before, class_metric)

    def _get_row(self, name: str | None, default: Row) -> Row:
        if name is not None and name not in self.rows:
            raise InputError(f"There is no row {name!r}. The rows are: {', '.join(self.rows)}.")
        return default if name is None else self.rows[name]

    def _compute_differences(self, row: Row, reference: Row, metric: Metric) -> list[Difference]:
        if metric.statistic not in row.statistics:
            raise InputError(
                f"{metric.title} was not computed. Evaluate with surface_metrics=True.", parameter="surface_metrics"
            )
        key = row.name, reference.name, metric.name
        if key not in self._difference_cache:
            before, after = reference.statistics[metric.statistic], row.statistics[metric.statistic]
            self._difference_cache[key] = compute_differences(
                before, after, metric.formula, self.groups, is_distance=metric.is_distance
            )
        return self._difference_cache[key]

    def format_title(self, metric: Metric) -> str:
        """Return the title of `metric` with its parameter or unit."""
        unit = "spacing units" if self.has_spacing else "px"
        details = {
            "trimap": f"{self.trimap_width} px",
            "hd95": unit,
            "surface_dice": f"{self.surface_tolerance:g} {unit}",
        }
        return f"{metric.title} ({details[metric.statistic]})" if metric.statistic in details else metric.title

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        missed_cases = self.describe_missed_cases() if self.has_missed_cases_in_verdict else ""
        return f"{self._describe_change()} {missed_cases}".rstrip()

    @property
    def has_missed_cases_in_verdict(self) -> bool:
        """True for lesions, organs and other objects, where a pooled metric hides the cases that were missed."""
        return self.has_surface_metrics or self.metric.name in ("mean_dice", "case_dice")

    def _describe_change(self) -> str:
        before, after, title = self.before, self.after, self.format_title(self.metric)
        old_value, new_value = (row.format_metric(self.metric) for row in (before, after))
        if after is before:
            return f"{before.name}: {title} is {old_value}."
        if not after.changed:
            return f"{after.name} changed no pixel: {title} stays {old_value}."
        difference = self.difference()
        change = f"from {old_value} to {new_value}, {difference}{'' if self.metric.is_distance else ' points'}."
        if difference.low is not None:
            return f"{after.name} {OUTCOME_PHRASES[difference.outcome]}: {title} went {change}"
        requirement = "images"
        if self.group_count >= MIN_GROUP_COUNT:
            requirement = "independent images to which the metric applies"
        elif self.group_count < len(self.names):
            requirement = f"independent groups, and these {len(self.names):,} images form {self.group_count}"
        return (
            f"{after.name} took {title} {change} "
            f"That may be chance: a verdict needs at least {MIN_GROUP_COUNT} {requirement}."
        )

    def describe_missed_cases(self) -> str:
        """Return a sentence on the foreground classes that the second row misses most often, if it misses any."""
        present_counts, missed_counts, _ = (flags.sum(0) for flags in self.after.case_outcomes)
        labels = [label for label in list_foreground_labels(self.labels) if missed_counts[label]]
        labels.sort(key=lambda label: -missed_counts[label] / present_counts[label])
        clauses = [
            f"{self.labels.names[label]} is missed in {missed_counts[label]:,} of {present_counts[label]:,} cases"
            for label in labels[:_MAX_LISTED_CLASSES]
        ]
        if len(labels) > _MAX_LISTED_CLASSES:
            clauses.append(f"other classes in {missed_counts[labels[_MAX_LISTED_CLASSES:]].sum():,}")
        dice = self.after.format_metric(METRICS["case_dice"])
        return f"Per-case Dice is {dice}: {', '.join(clauses)}." if clauses else ""

    @property
    def lost_classes(self) -> list[str]:
        """The classes with true positives in the baseline, and none in the second row."""
        detected_before, detected_after = (row.confusion.tally[0] > 0 for row in (self.before, self.after))
        return [self.labels.names[label] for label in np.flatnonzero(detected_before & ~detected_after)]

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable data, with None for undefined values."""
        return replace_nan(
            {
                "format": "crispseg-evaluation",
                "version": FORMAT_VERSION,
                "data": self.description,
                "verdict": self.verdict,
                "metric": self.metric.name,
                "trimap_width": self.trimap_width,
                "surface_tolerance": self.surface_tolerance,
                "notes": list(self.notes),
                "classes": list(self.labels.names),
                "lost_classes": self.lost_classes,
                "images": list(self.names),
                "groups": list(self.groups),
                "rows": [self._serialize_row(row) for row in self.rows.values()],
            }
        )

    def _serialize_row(self, row: Row) -> dict[str, Any]:
        data: dict[str, Any] = {"name": row.name, "figures": row.figures, "iou": row.iou.tolist()}
        if row is not self.before:
            data["changed"] = row.changed
            data["differences"] = {name: asdict(self.difference(row.name, name)) for name in row.figures}
            data["iou_differences"] = [asdict(difference) for difference in self.compute_class_differences(row.name)]
        data["cases"] = {outcome: flags.sum(0).tolist() for outcome, flags in row.case_outcomes._asdict().items()}
        if self.has_surface_metrics:
            data["per_case"] = {name: values.tolist() for name, values in row.case_values.items()}
        data["per_image"] = row.compute_image_values(self.metric).tolist()
        return data | {"confusion": row.confusion.counts.tolist()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict` as JSON."""
        write_json(path, self.to_dict())

    @override
    def __repr__(self) -> str:
        return f"<Evaluation on {self.description}. {self.verdict}>"


def replace_nan(data: Any) -> Any:
    """Replace NaN with None in nested dictionaries and lists."""
    if isinstance(data, dict):
        return {key: replace_nan(value) for key, value in data.items()}
    if isinstance(data, list):
        return [replace_nan(value) for value in data]
    return None if isinstance(data, float) and np.isnan(data) else data
