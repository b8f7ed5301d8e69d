"""The report's table with one row for each image."""

from typing import NamedTuple

import numpy as np

from crispseg.evaluation import Evaluation
from crispseg.evaluation.intervals import format_value
from crispseg.metrics.ground_truth import list_foreground_labels


class Column(NamedTuple):
    title: str
    cells: list[str]
    is_numeric: bool = True


def create_image_columns(evaluation: Evaluation) -> list[Column]:
    """Return the columns, sorted by the change in the verdict's metric, or else by its value, worst first."""
    metric, before, after = evaluation.metric, evaluation.before, evaluation.after
    columns = [Column("Image", list(evaluation.names), is_numeric=False)]
    if evaluation.group_count < len(evaluation.names):
        columns.append(Column("Group", list(evaluation.groups), is_numeric=False))

    def add_column(title: str, values: np.ndarray, *, is_distance: bool, signed: bool = False) -> None:
        columns.append(Column(title, [format_value(value, is_distance=is_distance, signed=signed) for value in values]))

    for row in evaluation.rows.values():
        add_column(f"{metric.title}, {row.name}", row.compute_image_values(metric), is_distance=metric.is_distance)
    sort_values = after.compute_image_values(metric)
    if after is not before:
        sort_values = sort_values - before.compute_image_values(metric)
        add_column("Change", sort_values, is_distance=metric.is_distance, signed=True)
    for case_metric in evaluation.metrics[1:]:
        if case_metric.is_per_case:
            values = after.compute_image_values(case_metric)
            add_column(f"{case_metric.title}, {after.name}", values, is_distance=case_metric.is_distance)
    foreground = np.array(list_foreground_labels(evaluation.labels))
    missed_names = [
        ", ".join(evaluation.labels.names[label] for label in foreground[is_missed])
        for is_missed in after.case_outcomes.missed[:, foreground]
    ]
    columns.append(Column(f"Missed by {after.name}", missed_names, is_numeric=False))
    order = np.argsort(-sort_values if metric.is_distance else sort_values, kind="stable").tolist()
    return [column._replace(cells=[column.cells[index] for index in order]) for column in columns]
