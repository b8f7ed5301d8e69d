"""`crispseg inspect`."""

import json as json_module
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators

from crispseg.cli.common import ForceFlag, escape_control_characters, print_message, show_progress
from crispseg.cli.data_options import NO_DATA_OPTIONS, DataOptions, format_note, open_dataset_from_options
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.formatting import format_error

if TYPE_CHECKING:
    from rich.console import Console

    from crispseg.data import Dataset, Survey

DEFAULT_SHEET = Path("contact-sheet.png")


def inspect(
    data: Path,
    *,
    split: str | None = None,
    sheet: Path = DEFAULT_SHEET,
    samples: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=400))] = 12,
    json: Path | None = None,
    force: ForceFlag = False,
    data_options: DataOptions = NO_DATA_OPTIONS,
) -> int:
    """Summarize a labeled data set, list its problems, and draw its masks over its images.

    The exit status is 1 if a sample cannot be read, and otherwise 0, even with warnings.

    Parameters
    ----------
    data
        The data set's root directory.
    split
        Inspect one split only, such as train or val.
    sheet
        The path of the contact sheet, a montage of samples.
    samples
        The number of samples on the contact sheet. 0 writes none.
    json
        Also write the summary to this JSON file.
    """
    from crispseg.data import survey
    from crispseg.data.montage import draw_montage
    from crispseg.io import write_image
    from crispseg.io.writing import check_image_suffix
    from crispseg.utils.output_guard import protect_outputs

    check_image_suffix(sheet)
    dataset = open_dataset_from_options(data, data_options, split, quiet=True)
    with protect_outputs([sheet if samples else None, json], dataset.files, force=force):
        with show_progress("Reading") as progress:
            survey_result = survey(dataset, progress=progress)
        if json:
            with write_atomically(json) as partial_path:
                partial_path.write_text(json_module.dumps(_serialize_survey(dataset, survey_result), indent=2) + "\n")
        _print_survey(dataset, survey_result)
        if samples and survey_result.usable_indices:
            try:
                write_image(sheet, draw_montage(dataset, survey_result, samples))
                print(f"\nContact sheet: {escape_control_characters(str(sheet))}")
            except OSError as error:
                if sheet != DEFAULT_SHEET:  # the default directory may be a read-only data set
                    raise
                print_message(f"Warning: no contact sheet was written ({format_error(error)}). Set --sheet.")
    return int(any(problem.fatal for problem in survey_result.problems))


def _print_survey(dataset: "Dataset", survey_result: "Survey") -> None:
    from rich.console import Console

    from crispseg.data.inspection import format_pixel_format

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    labels = dataset.labels
    background = ", ".join(
        "unlabeled" if label == labels.ignore else labels.names[label] for label in labels.background
    )
    summary = {
        "Format": dataset.format,
        "Pairs": f"{len(dataset):,}"
        + (f" ({_format_counts(Counter(dataset.splits), False)})" if dataset.splits else ""),
        "Sizes": _format_counts(
            Counter({_format_shape(shape): count for shape, count in survey_result.shape_counts.items()})
        ),
        "Images": _format_counts(
            Counter({format_pixel_format(key): count for key, count in survey_result.pixel_format_counts.items()})
        ),
        "Background rate": f"{survey_result.background_rate:.4f} ({background or 'no class is background'})",
    }
    console.print(escape_control_characters(dataset.description), style="bold")
    for name, value in summary.items():
        console.print(f"{name + ':':<17}{escape_control_characters(value)}")
    console.print()
    _print_classes(console, survey_result)
    if dataset.notes:
        console.print("\nHow it was read", style="bold")
        for note in dataset.notes:
            console.print(f"  {escape_control_characters(format_note(note))}")
    count = len(survey_result.problems)
    console.print(f"\n{count or 'No'} problem{'s' * (count != 1)}", style="bold")
    for problem in sorted(survey_result.problems, key=lambda problem: not problem.fatal):
        kind, style = ("error", "red") if problem.fatal else ("warning", "yellow")
        console.print(f"  {kind}: {escape_control_characters(format_note(str(problem)))}", style=style)


def _print_classes(console: "Console", survey_result: "Survey") -> None:
    from rich.table import Table
    from rich.text import Text

    labels, fractions, image_counts = survey_result.labels, survey_result.shares, survey_result.image_counts
    table = Table(box=None, pad_edge=False)
    for heading in ("Id", "Class", "Share", "Images"):
        table.add_column(heading, justify="left" if heading == "Class" else "right", overflow="fold")
    for label in image_counts.nonzero()[0].tolist():
        name = Text(escape_control_characters(labels.names[label]))
        if labels.colors and console.color_system:
            name = Text.assemble(("  ", "on rgb({},{},{})".format(*labels.colors[label])), " ", name)
        table.add_row(str(label), name, _format_fraction(fractions[label]), f"{image_counts[label]:,}")
    if survey_result.ignored_pixel_count:
        table.add_row(
            str(labels.ignore),
            "(unlabeled)",
            _format_fraction(survey_result.ignored_pixel_count / survey_result.total_pixel_count),
            "",
        )
    console.print(table, soft_wrap=False)
    if absent := [name for name, count in zip(labels.names, image_counts, strict=True) if not count]:
        listed = ", ".join(absent[:12]) + (f" and {len(absent) - 12:,} more" if len(absent) > 12 else "")
        console.print(f"In no mask: {escape_control_characters(listed)}")


def _format_fraction(fraction: float) -> str:
    return f"{fraction:.2%}" if fraction >= 0.00005 else "<0.01%"


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape[::-1] if len(shape) == 2 else shape))


def _format_counts(counts: Counter[str], in_parentheses: bool = True) -> str:
    items = counts.most_common(4) if in_parentheses else list(counts.items())
    listed = ", ".join(f"{name} ({count:,})" if in_parentheses else f"{name} {count:,}" for name, count in items)
    return (listed or "none") + (f" and {len(counts) - len(items):,} more" if len(counts) > len(items) else "")


def _serialize_survey(dataset: "Dataset", survey_result: "Survey") -> dict[str, Any]:
    rows = zip(
        dataset.labels.names,
        survey_result.pixel_counts.tolist(),
        survey_result.shares.tolist(),
        survey_result.image_counts.tolist(),
        strict=True,
    )
    return {
        "description": dataset.description,
        "format": dataset.format,
        "protocol": dataset.protocol,
        "pairs": len(dataset),
        "usable": len(survey_result.usable_indices),
        "splits": dataset.splits,
        "sizes": [{"shape": shape, "images": count} for shape, count in survey_result.shape_counts.most_common()],
        "classes": [
            {"id": label, "name": name, "pixels": pixel_count, "share": fraction, "images": image_count}
            for label, (name, pixel_count, fraction, image_count) in enumerate(rows)
        ],
        "unlabelled_pixels": survey_result.ignored_pixel_count,
        "background": dataset.labels.background,
        "background_rate": survey_result.background_rate,
        "notes": dataset.notes,
        "problems": [
            {"file": str(problem.path), "message": problem.message, "fatal": problem.fatal}
            for problem in survey_result.problems
        ],
    }
