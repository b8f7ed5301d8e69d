"""The options that pass a detector's objects to a CRF."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from crispseg.core.limits import MAX_LABELS, check_limit
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.core.class_matching import LabelNames
    from crispseg.data import CocoDetections


@Parameter(name="*", group="Detections")
@dataclass(frozen=True, kw_only=True)
class DetectionOptions:
    """A detector's objects, which bias their pixels toward their classes.

    Parameters
    ----------
    detections
        COCO JSON with boxes or masks: a list of results, or a file with images and categories too.
    detection_index
        The COCO file that lists the categories and images of a list of results.
    detection_ids
        The category ids are the labels' ids. Otherwise categories are matched to labels by name.
    alias
        CATEGORY=LABEL maps a category to a label with another name, as in truck=Car. Repeatable.
    """

    detections: Path | None = None
    detection_index: Path | None = None
    detection_ids: Annotated[bool, Parameter(negative=(), show_default=False)] = False
    alias: Annotated[tuple[str, ...], Parameter(show_default=False, negative=())] = ()

    def open_detections(
        self, labels: "LabelNames | None", default_index: Callable[[], Path | None] | None = None
    ) -> "CocoDetections | None":
        if self.detections is None:
            if self != NO_DETECTIONS:
                raise InputError("--detection-index, --detection-ids and --alias need --detections.")
            return None
        if self.detection_ids and self.alias:
            raise InputError("--alias maps names, but --detection-ids ignores names. Remove one of the two.")
        if labels is None and not self.detection_ids:
            raise InputError(
                "The detections' categories must be matched to the labels. Name the labels with --classes, or add "
                "--detection-ids if the category ids are the label ids."
            )
        from crispseg.data import CocoDetections

        labels = None if self.detection_ids else labels
        try:
            return CocoDetections(
                self.detections,
                labels=labels,
                index=self.detection_index,
                aliases=parse_aliases(self.alias),
                default_index=default_index,
            )
        except InputError as error:
            if error.parameter != "index":
                raise
            raise InputError(f"{error} The options are --detection-index and --detection-ids.") from error


NO_DETECTIONS = DetectionOptions()


def parse_aliases(aliases: Sequence[str]) -> dict[str, str | None]:
    """Parse aliases such as `truck=Car`. An empty label drops the class."""
    if invalid_aliases := [alias for alias in aliases if "=" not in alias]:
        raise InputError(f"An alias is CLASS=LABEL, such as truck=Car, but got {invalid_aliases[0]!r}.")
    return {name.strip(): label.strip() or None for name, _, label in (alias.partition("=") for alias in aliases)}


def parse_label_names(classes: str) -> list[str]:
    """Return the name of each label id, from a class table or from comma-separated names."""
    from crispseg.data.class_tables import load_class_table

    rows = [row for row in load_class_table(classes).rows if not row.is_ignore]
    names = {index if row.value is None else row.value: row.name for index, row in enumerate(rows)}
    check_limit(max(names, default=0), MAX_LABELS, "as the largest id of --classes", "Number them from 0.")
    return [names.get(label, f"(no class {label})") for label in range(max(names, default=0) + 1)]
