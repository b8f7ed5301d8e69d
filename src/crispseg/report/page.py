"""Rendering the report's template."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from crispseg import __version__
from crispseg.evaluation import Evaluation, Row
from crispseg.evaluation.instances.result import InstanceEvaluation
from crispseg.evaluation.intervals import format_value
from crispseg.evaluation.tables import create_case_rows, create_class_rows, create_metric_rows, list_remarks
from crispseg.io.colors import create_palette
from crispseg.metrics.functional import divide_or_nan
from crispseg.report.image_table import create_image_columns
from crispseg.report.images import CORRECTED_COLOR, REGRESSED_COLOR, ScoreMaps, draw_example, draw_score_maps
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.types import FilePath

if TYPE_CHECKING:
    from crispseg.tuning import Tuning

_MAX_MATRIX_CLASS_COUNT = 30


def write_report(
    path: FilePath,
    result: "Evaluation | InstanceEvaluation | Tuning",
    *,
    title: str | None = None,
    score_maps: Iterable[ScoreMaps] = (),
    include_images: bool = True,
) -> None:
    """Write one HTML page that needs no other file and no network.

    It holds the verdict, the tables by metric, class and image, and the confusion matrices. For instances, it
    has no table by image and no matrices.

    Parameters
    ----------
    path : path
    result : Evaluation, InstanceEvaluation or Tuning
    title : str, optional
    score_maps : ScoreMaps, optional
        Probability maps to show.
    include_images : bool
        Whether to embed the most helped and most harmed images with their masks, and `score_maps`. With False, the
        page holds no pixel data, but it still lists the image names.
    """
    evaluation, tuning = (
        (result, None) if isinstance(result, Evaluation | InstanceEvaluation) else (result.evaluation, result)
    )
    labels, is_comparison = evaluation.labels, evaluation.after is not evaluation.before
    environment = Environment(
        loader=PackageLoader("crispseg.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("report.html").render(
        title=title or ("Tuning" if tuning else "Evaluation"),
        version=__version__,
        evaluation=evaluation,
        verdict=result.verdict,
        outcome=evaluation.difference().outcome if is_comparison else "unclear",
        is_comparison=is_comparison,
        extra_remarks=tuning.remarks if tuning else [],
        settings=tuning and json.dumps(tuning.crf.to_dict(), indent=2),
        **_create_tables(evaluation),
        colors=create_palette(labels.colors, len(labels)).tolist(),
        include_images=include_images,
        helped=[draw_example(example, labels) for example in evaluation.after.helped if include_images],
        harmed=[draw_example(example, labels) for example in evaluation.after.harmed if include_images],
        score_maps=[draw_score_maps(maps, labels) for maps in score_maps] if include_images else [],
        corrected_color=CORRECTED_COLOR,
        regressed_color=REGRESSED_COLOR,
        format_value=format_value,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")  # File names may be invalid Unicode.


def _create_tables(evaluation: Evaluation | InstanceEvaluation) -> dict[str, object]:
    """Return the template's variables that depend on the kind of evaluation."""
    if isinstance(evaluation, InstanceEvaluation):
        return {
            "has_instances": True,
            "remarks": evaluation.notes,
            "metric_rows": evaluation.create_metric_rows(),
            "class_rows": evaluation.create_class_rows(),
            "gain_title": "mean IoU of the objects",
            "is_distance": False,
        }
    return {
        "has_instances": False,
        "remarks": list_remarks(evaluation),
        "metric_rows": create_metric_rows(evaluation),
        "case_rows": create_case_rows(evaluation),
        "class_rows": create_class_rows(evaluation),
        "image_columns": create_image_columns(evaluation),
        "matrices": [_create_matrix_view(evaluation, row) for row in list(evaluation.rows.values())[:2]],
        "gain_title": evaluation.metric.title,
        "is_distance": evaluation.metric.is_distance,
    }


def _create_matrix_view(evaluation: Evaluation, row: Row) -> dict[str, object]:
    """Return the row-normalized confusion matrix of the largest classes that occur."""
    _, true_counts, predicted_counts = evaluation.before.confusion.tally + evaluation.after.confusion.tally
    present_labels = np.flatnonzero(true_counts + predicted_counts)
    largest_first = np.argsort(-true_counts[present_labels], kind="stable")
    shown_labels = np.sort(present_labels[largest_first[:_MAX_MATRIX_CLASS_COUNT]])
    counts = row.confusion.counts[np.ix_(shown_labels, shown_labels)]
    row_totals = np.broadcast_to(row.confusion.tally[1][shown_labels, None], counts.shape)
    fractions = np.nan_to_num(divide_or_nan(counts, row_totals))
    return {
        "name": row.name,
        "classes": [evaluation.labels.names[label] for label in shown_labels],
        "cells": [list(zip(*pair, strict=True)) for pair in zip(fractions.tolist(), counts.tolist(), strict=True)],
        "omitted_count": len(present_labels) - len(shown_labels),
    }
