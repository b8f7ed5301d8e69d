"""Printing an evaluation to the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crispseg.cli.common import escape_control_characters
from crispseg.evaluation import Evaluation
from crispseg.evaluation.tables import TableRow, create_case_rows, create_class_rows, create_metric_rows, list_remarks

if TYPE_CHECKING:
    from crispseg.evaluation.instances.result import InstanceEvaluation

_OUTCOME_STYLES = {"better": "green", "worse": "red", "unclear": ""}


def print_evaluation(
    evaluation: "Evaluation | InstanceEvaluation", verdict: str | None = None, extra_remarks: Sequence[str] = ()
) -> None:
    """Print the tables and then the verdict, so that the verdict stays visible with any number of classes."""
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    if isinstance(evaluation, Evaluation):
        title, remarks = "IoU", list_remarks(evaluation)
        sections = [
            create_rows(evaluation) for create_rows in (create_class_rows, create_case_rows, create_metric_rows)
        ]
    else:
        title, remarks = evaluation.metric.title, list(evaluation.notes)
        sections = [evaluation.create_class_rows(), evaluation.create_metric_rows()]
    table.add_column(f"{title} by class", overflow="fold")
    for name in evaluation.rows:
        table.add_column(Text(escape_control_characters(name)), justify="right", min_width=6, overflow="fold")
    if len(evaluation.rows) > 1:
        subject = f" with {evaluation.after.name}" if len(evaluation.rows) > 2 else ""
        heading = Text(escape_control_characters(f"Change{subject} (95% interval)"))
        table.add_column(heading, justify="right", min_width=24, max_width=30)
    for rows in sections:
        for row in rows:
            table.add_row(*_create_cells(row))
        table.add_section()
    console.print(escape_control_characters(evaluation.description), soft_wrap=True)
    console.print(table)
    console.print(escape_control_characters(verdict or evaluation.verdict), style="bold", soft_wrap=True)
    for remark in [*extra_remarks, *remarks]:
        console.print(escape_control_characters(remark), soft_wrap=True)


def _create_cells(row: TableRow) -> list[Text]:
    title = Text(escape_control_characters(row.title), "bold" if row.label is None else "")
    change = [] if row.change is None else [Text(str(row.change), _OUTCOME_STYLES[row.change.outcome])]
    return [title, *map(Text, row.values), *change]
