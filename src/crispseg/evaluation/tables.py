"""An evaluation as tables of text, shared by the terminal output and the HTML report."""

from typing import NamedTuple

import numpy as np

from crispseg.evaluation.intervals import Difference, format_value
from crispseg.evaluation.result import Evaluation
from crispseg.metrics.functional import compute_case_means
from crispseg.metrics.ground_truth import list_foreground_labels


class TableRow(NamedTuple):
    """A title, one value for each method, and the change from the first method to the second."""

    title: str
    values: list[str]
    change: Difference | None = None
    label: int | None = None
    area: str = ""
    """The class's fraction of the labeled pixels, or its number of objects."""


def create_metric_rows(evaluation: Evaluation) -> list[TableRow]:
    """Return one row for each metric, starting with that of the verdict."""
    return [
        TableRow(
            evaluation.format_title(metric),
            [row.format_metric(metric) for row in evaluation.rows.values()],
            evaluation.difference(metric=metric.name) if len(evaluation.rows) > 1 else None,
        )
        for metric in evaluation.metrics
    ]


def create_class_rows(evaluation: Evaluation) -> list[TableRow]:
    """Return one row for each class's IoU."""
    ious, true_counts = [row.iou for row in evaluation.rows.values()], evaluation.before.confusion.tally[1]
    changes = evaluation.compute_class_differences() if len(ious) > 1 else [None] * len(true_counts)
    areas = true_counts / true_counts.sum()
    return [
        TableRow(name, [format_value(iou[label]) for iou in ious], changes[label], label, f"{areas[label]:.1%}")
        for label, name in enumerate(evaluation.labels.names)
    ]


def create_case_rows(evaluation: Evaluation) -> list[TableRow]:
    """Return the per-case metrics and outcomes of each foreground class that occurs, if surfaces were measured."""
    if not evaluation.has_surface_metrics:
        return []
    methods, table_rows = list(evaluation.rows.values()), []
    for label in list_foreground_labels(evaluation.labels):
        if all(np.isnan(method.iou[label]) for method in methods):
            continue
        name = evaluation.labels.names[label]
        for metric in (metric for metric in evaluation.metrics if metric.is_per_case):
            means = (compute_case_means(method.statistics[metric.statistic].sum(0))[label] for method in methods)
            values = [format_value(mean, is_distance=metric.is_distance) for mean in means]
            change = evaluation.compute_class_differences(metric=metric)[label] if len(methods) > 1 else None
            table_rows.append(TableRow(f"{name}: {evaluation.format_title(metric)}", values, change, label))
        present_count = int(evaluation.before.case_outcomes.present[:, label].sum())
        absent_count = len(evaluation.names) - present_count
        missed = [f"{method.case_outcomes.missed[:, label].sum()} of {present_count}" for method in methods]
        spurious = [f"{method.case_outcomes.spurious[:, label].sum()} of {absent_count}" for method in methods]
        if present_count:
            table_rows.append(TableRow(f"{name}: missed cases", missed, label=label))
        if absent_count:
            table_rows.append(TableRow(f"{name}: predicted in cases without it", spurious, label=label))
    return table_rows


def list_remarks(evaluation: Evaluation) -> list[str]:
    """Return the sentences that accompany the verdict."""
    remarks, after = [], evaluation.after
    if after is not evaluation.before and after.changed:
        remarks.append(f"{after.changed:.2%} of the pixels changed.")
        class_changes = zip(evaluation.labels.names, evaluation.compute_class_differences(), strict=True)
        if worse_classes := [name for name, change in class_changes if change.outcome == "worse"]:
            remarks.append(f"Significantly worse: {', '.join(worse_classes)}.")
    if evaluation.lost_classes:
        remarks.append(f"No longer found anywhere: {', '.join(evaluation.lost_classes)}.")
    if not evaluation.has_missed_cases_in_verdict and (missed_cases := evaluation.describe_missed_cases()):
        remarks.append(missed_cases)
    if (group_count := evaluation.group_count) < len(evaluation.names):
        remarks.append(
            f"The {len(evaluation.names):,} images count as {group_count:,} independent group{'s' * (group_count > 1)} "
            "of related images, such as frames, slices, tiles or near-duplicates. The groups option overrides this."
        )
    return [*remarks, *evaluation.notes]
