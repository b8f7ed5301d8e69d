"""The result of `evaluate_instances`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, override

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.evaluation.examples import Example
from crispseg.evaluation.intervals import MIN_GROUP_COUNT, Difference, create_differences, format_value
from crispseg.evaluation.result import OUTCOME_PHRASES, replace_nan
from crispseg.evaluation.tables import TableRow
from crispseg.metrics.mask_average_precision import AP_METRICS, APMetric, MatchTable
from crispseg.utils.atomic_write import write_json
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath

FORMAT_VERSION = 1

_MAX_FOLD_COUNT = 20
"""AP is not a sum over images, so the jackknife recomputes it without each of at most this many sets of groups."""


def get_ap_metric(name: str) -> APMetric:
    """Return the metric `name`, or raise an error that lists the choices."""
    if name not in AP_METRICS:
        raise InputError(
            f"For instances, metric= must be one of {', '.join(AP_METRICS)}, but it is {name!r}.", parameter="metric"
        )
    return AP_METRICS[name]


@dataclass(frozen=True, eq=False, repr=False)
class InstanceRow:
    """The scores of one method, as fractions from 0 to 1. They are NaN where there is no true object."""

    name: str
    matches: MatchTable
    folds: np.ndarray
    """The jackknife's fold of each image of `matches`."""
    helped: tuple[Example, ...] = ()
    harmed: tuple[Example, ...] = ()

    @cached_property
    def figures(self) -> dict[str, float]:
        """The value of each metric, by name."""
        return {name: metric.compute_value(self._average_precisions) for name, metric in AP_METRICS.items()}

    def compute_class_values(self, metric: str = "mask_ap") -> np.ndarray:
        """Return `metric` for each class."""
        return get_ap_metric(metric).compute_class_values(self._average_precisions)

    @cached_property
    def _average_precisions(self) -> np.ndarray:
        return self.matches.compute_average_precisions()

    @cached_property
    def replicates(self) -> list[np.ndarray]:
        """The average precisions without each fold."""
        return [self.matches.compute_average_precisions(self.folds != fold) for fold in np.unique(self.folds)]

    @override
    def __repr__(self) -> str:
        return f"<InstanceRow {self.name!r}: mask AP {format_value(self.figures['mask_ap'])}>"


def assign_folds(groups: list[str]) -> np.ndarray:
    """Return the fold of each image. The images of a group share one."""
    indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
    return np.array([indices[group] % _MAX_FOLD_COUNT for group in groups])


@dataclass(frozen=True, eq=False, repr=False)
class InstanceEvaluation:
    """Several methods scored on the same images. The first row is the baseline, and the verdict is on the second."""

    description: str
    labels: LabelSet
    rows: Mapping[str, InstanceRow]
    metric: APMetric
    notes: tuple[str, ...] = ()

    @property
    def before(self) -> InstanceRow:
        """The baseline."""
        return next(iter(self.rows.values()))

    @property
    def after(self) -> InstanceRow:
        """The method that the verdict is on, or the baseline if it is the only row."""
        return list(self.rows.values())[:2][-1]

    def difference(self, row: str | None = None, metric: str | None = None) -> Difference:
        """Return `metric` (that of the verdict) of `row` (the second) minus that of the baseline."""
        return self._compute_differences(row, metric)[0]

    def _compute_differences(self, name: str | None, metric_name: str | None) -> list[Difference]:
        """Return the difference of the mean, and then that of each class."""
        if name is not None and name not in self.rows:
            raise InputError(f"There is no row {name!r}. The rows are: {', '.join(self.rows)}.")
        metric = self.metric if metric_name is None else get_ap_metric(metric_name)
        before, after = (
            np.array(
                [
                    [row.figures[metric.name], *row.compute_class_values(metric.name)],
                    *([metric.compute_value(each), *metric.compute_class_values(each)] for each in row.replicates),
                ]
            )
            for row in (self.before, self.after if name is None else self.rows[name])
        )
        values, replicates = (after - before)[0], (after - before)[1:]
        # Only the folds that hold objects of a class count as observations of it.
        counts = self._fold_object_counts[:, metric.selection[0]]
        fold_counts = np.count_nonzero(np.column_stack([counts.sum(1), counts]), axis=0)
        errors = np.sqrt((len(replicates) - 1) * np.square(replicates - values).mean(0))
        errors = np.where(fold_counts >= MIN_GROUP_COUNT, errors, np.nan)
        return create_differences(values, errors, np.maximum(fold_counts - 1, 1))

    @cached_property
    def _fold_object_counts(self) -> np.ndarray:
        row = self.before
        return np.array([row.matches.count_objects(row.folds == fold) for fold in np.unique(row.folds)])

    @property
    def verdict(self) -> str:
        """The result in a sentence or two."""
        title = self.metric.title
        old_value, new_value = (format_value(row.figures[self.metric.name]) for row in (self.before, self.after))
        if self.after is self.before:
            return f"{self.before.name}: {title} is {old_value}."
        difference = self.difference()
        change = f"from {old_value} to {new_value}, {difference} points."
        if difference.low is not None:
            return f"{self.after.name} {OUTCOME_PHRASES[difference.outcome]}: {title} went {change}"
        return (
            f"{self.after.name} took {title} {change} That may be chance: a verdict needs at least {MIN_GROUP_COUNT} "
            "independent images with objects."
        )

    def create_metric_rows(self) -> list[TableRow]:
        """Return a table row for each metric."""
        return [
            TableRow(
                metric.title,
                [format_value(row.figures[name]) for row in self.rows.values()],
                self.difference(metric=name) if len(self.rows) > 1 else None,
            )
            for name, metric in AP_METRICS.items()
        ]

    def create_class_rows(self) -> list[TableRow]:
        """Return a table row with the verdict's metric for each class that has true objects."""
        values = [row.compute_class_values(self.metric.name) for row in self.rows.values()]
        changes = self._compute_differences(None, None)[1:] if len(values) > 1 else [None] * len(self.labels)
        counts = self.before.matches.count_objects()[self.metric.selection[0]]
        return [
            TableRow(name, [format_value(each[label]) for each in values], changes[label], label, f"{counts[label]:,}")
            for label, name in enumerate(self.labels.names)
            if counts[label]
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable data, with None for undefined values."""
        rows = []
        for name, row in self.rows.items():
            by_class = {metric: row.compute_class_values(metric).tolist() for metric in ("mask_ap", "boundary_ap")}
            rows.append({"name": name, "figures": row.figures, **by_class})
            if row is not self.before:
                rows[-1]["differences"] = {metric: asdict(self.difference(name, metric)) for metric in AP_METRICS}
        return replace_nan(
            {
                "format": "crispseg-instance-evaluation",
                "version": FORMAT_VERSION,
                "data": self.description,
                "verdict": self.verdict,
                "metric": self.metric.name,
                "notes": list(self.notes),
                "classes": list(self.labels.names),
                "rows": rows,
            }
        )

    def save(self, path: FilePath) -> None:
        """Write `to_dict` as JSON."""
        write_json(path, self.to_dict())

    @override
    def __repr__(self) -> str:
        return f"<InstanceEvaluation on {self.description}. {self.verdict}>"
