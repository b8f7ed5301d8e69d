"""The options of every command that reads a labeled data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from crispseg.cli.common import print_message, show_progress
from crispseg.cli.errors import replace_parameters
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.data import Dataset, Problem

_MAX_PRINTED_PROBLEMS = 5


@Parameter(name="*", group="Data set")
@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read the data set. Most data sets need none of these.

    Parameters
    ----------
    protocol
        For CamVid: 11 ignores Unlabelled, as is standard, and 12 makes it a class.
    data_format
        The format, if the directory holds several.
    images
        The directory or glob pattern of the images, if the layout is ambiguous.
    true_masks
        The directory, glob pattern or annotation file of the ground truth, if the layout is ambiguous.
    classes
        A class table, comma-separated names, or `none`. By default a table is searched for in the data set.
    mask_values
        What mask files store: class ids, one-based ids with 0 for unlabeled pixels, gray levels, colors, a binary
        mask, or instance ids.
    mask_orientation
        Whether the masks were drawn after (displayed) or before (stored) the images' EXIF rotation.
    ignore
        Classes to exclude from training and scoring, by name or id.
    merge
        Merge classes, as in vehicle=car,bus. Repeat it for more groups.
    rest
        Merge every class that --merge does not name into a background class with this name.
    background
        The classes that count as background, by name or id.
    """

    protocol: str | None = None
    data_format: Literal["auto", "camvid", "cityscapes", "coco", "cvat", "folder", "labelme", "voc", "yolo"] = "auto"
    images: str | None = None
    true_masks: str | None = None
    classes: str | None = None
    mask_values: Literal["auto", "ids", "one-based", "levels", "colors", "binary", "instances"] = "auto"
    mask_orientation: Literal["auto", "displayed", "stored"] = "auto"
    ignore: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    merge: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    rest: str | None = None
    background: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()

    def to_arguments(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, as keyword arguments for `open_dataset`."""
        groups: dict[str, list[str]] = {}
        for text in self.merge:
            name, _, members = text.partition("=")
            if not (name.strip() and members.strip()):
                raise InputError(f"--merge got {text!r}. Expected a new name and its classes, as in vehicle=car,bus.")
            groups.setdefault(name.strip(), []).extend(_split_names([members]))
        if self.rest and not groups:
            raise InputError("--rest needs at least one --merge group. Add one, as in --merge car=car.")
        arguments = {
            "protocol": self.protocol,
            "format": self.data_format != "auto" and self.data_format,
            "images": self.images,
            "masks": self.true_masks,
            "classes": self.classes,
            "mask_values": self.mask_values != "auto" and self.mask_values,
            "mask_orientation": self.mask_orientation != "auto" and self.mask_orientation,
            "ignore": _split_names(self.ignore),
            "merge": groups,
            "rest": self.rest,
            "background": _split_names(self.background),
        }
        return {name: value for name, value in arguments.items() if value}


NO_DATA_OPTIONS = DataOptions()


def _split_names(texts: tuple[str, ...] | list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def format_note(text: str) -> str:
    """Spell the parameters in a data set's note or problem as command-line options."""
    from crispseg.data.dataset import NOTE_PARAMETERS

    return replace_parameters(text, NOTE_PARAMETERS)


def open_dataset_from_options(
    path: Path, options: DataOptions, split: str | None = None, *, quiet: bool = False
) -> "Dataset":
    """Open a data set, and print its notes and problems unless `quiet` is set."""
    from crispseg.data import open_dataset

    with show_progress("Finding the classes") as progress:
        dataset = open_dataset(path, split, progress=progress, **options.to_arguments())
    if not quiet:
        for note in dataset.notes:
            print_message(f"Note: {format_note(note)}")
        print_problems(dataset.problems)
    return dataset


def print_problems(problems: "Sequence[Problem]") -> None:
    """Print the first of a data set's problems as warnings."""
    for problem in problems[:_MAX_PRINTED_PROBLEMS]:
        print_message(f"Warning: {format_note(str(problem))}")
    if (remaining_count := len(problems) - _MAX_PRINTED_PROBLEMS) > 0:
        print_message(f"Warning: {remaining_count:,} more. `crispseg inspect` lists them all.")
