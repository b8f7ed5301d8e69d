"""The options that `evaluate` and `tune` share: the predictions, how they are scored, and the output files."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from crispseg.cli.common import print_message
from crispseg.cli.detection_options import DetectionOptions
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.data import Dataset
    from crispseg.evaluation import Evaluation
    from crispseg.evaluation.instances.result import InstanceEvaluation
    from crispseg.tuning import Tuning


@Parameter(name="*", group="Predictions (give one of the first four)")
@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    """The source of each image's prediction.

    Parameters
    ----------
    logits
        A directory of the network's raw outputs, named like the images.
    probs
        A directory of probabilities.
    labels
        A directory of predicted masks.
    model
        A model's directory or name, as for `crispseg predict`.
    device
        The model's device, such as cpu or cuda:1.
    letterbox
        The image's position in padded scores: center, top-left, stretch (none), or x0,y0,x1,y1. By default, inferred.
    score_orientation
        Whether the model saw a photo as displayed, or as stored before its EXIF rotation. By default, inferred.
    check_alignment
        Refuse scores that seem flipped or rotated relative to their image.
    """

    logits: Path | None = None
    probs: Path | None = None
    labels: Path | None = None
    model: str | None = None
    device: str | None = None
    letterbox: str | None = None
    score_orientation: Literal["auto", "displayed", "stored"] = "auto"
    check_alignment: bool = True

    def check_source(self) -> None:
        from crispseg.evaluation.sources import select_prediction_kind

        select_prediction_kind({kind: getattr(self, kind) for kind in ("logits", "probs", "labels", "model")})

    def create_arguments(self, dataset: "Dataset", detection_options: DetectionOptions) -> dict[str, Any]:
        arguments: dict[str, Any] = {"logits": self.logits, "probs": self.probs, "labels": self.labels}
        labels = dataset.labels
        if self.model is not None:
            from crispseg.cli.predict import load_model

            arguments = {"model": load_model(self.model, device=self.device)}
            labels = arguments["model"].labels
        if self.letterbox is not None:
            arguments["letterbox"] = _parse_letterbox(self.letterbox)
        if not self.check_alignment:
            arguments["check_alignment"] = False
        detections = detection_options.open_detections(labels)
        return arguments | {
            "score_orientation": self.score_orientation,
            "detections": detections and detections.for_image,
        }


@Parameter(name="*", group="Results")
@dataclass(frozen=True, kw_only=True)
class ResultOptions:
    """The metrics and the output files.

    Parameters
    ----------
    metric
        mean_iou, case_dice, surface_dice, hd95, trimap_iou, boundary_iou, mean_dice, pixel_accuracy, mean_accuracy or
        weighted_iou. For evaluate --instances: mask_ap (the default), boundary_ap, or a variant such as mask_ap75.
    groups
        Which images depend on each other, such as the frames of a video: auto, none, directory, a regular expression
        whose match in an image's name is its group, or a CSV file with an image name and a group in each row.
    trimap_width
        The largest distance from a true boundary, in pixels, that trimap_iou covers.
    surface_metrics
        Compute hd95 and surface_dice. By default, for volumes and for images with few classes.
    surface_tolerance
        The largest distance that surface_dice accepts, in the units of the voxel spacing, or in pixels.
    json
        Write all results to this JSON file.
    report
        Write the verdict, the tables and before-and-after sliders to this HTML file.
    report_images
        Embed example images and their masks in the report.
    """

    metric: str = "mean_iou"
    groups: str = "auto"
    trimap_width: int = 5
    surface_metrics: Annotated[bool | None, Parameter(negative_none=())] = None
    surface_tolerance: float = 2.0
    json: Path | None = None
    report: Path | None = None
    report_images: bool = True

    @property
    def output_paths(self) -> list[Path]:
        return [path for path in (self.json, self.report) if path is not None]

    def check_suffixes(self) -> None:
        for option, path, suffixes in (("json", self.json, (".json",)), ("report", self.report, (".html", ".htm"))):
            if path is not None and path.suffix.lower() not in suffixes:
                raise InputError(f"--{option} must end in {suffixes[0]}, but is {path}.")

    def create_arguments(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "groups": _read_group_table(Path(self.groups)) if self.groups.lower().endswith(".csv") else self.groups,
            "trimap_width": self.trimap_width,
            "surface_metrics": self.surface_metrics,
            "surface_tolerance": self.surface_tolerance,
        }

    def write_outputs(self, result: "Evaluation | InstanceEvaluation | Tuning") -> None:
        if self.json is not None:
            result.save(self.json)
        if self.report is not None:
            from crispseg.report import write_report

            write_report(self.report, result, include_images=self.report_images)

    def print_output_paths(self) -> None:
        for path in self.output_paths:
            print_message(f"Wrote {path}")


def _parse_letterbox(text: str) -> str | tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        return text


def _read_group_table(path: Path) -> dict[str, str]:
    """Return the second column by the first, which holds image names with or without a suffix."""
    from crispseg.io.filenames import get_suffix
    from crispseg.io.text import read_text

    lines = read_text(path).splitlines()
    delimiter = ";" if lines and ";" in lines[0] and "," not in lines[0] else ","
    groups = {row[0].strip(): row[1].strip() for row in csv.reader(lines, delimiter=delimiter) if len(row) > 1}
    return {name[: len(name) - len(get_suffix(Path(name)))]: group for name, group in groups.items()} | groups


NO_PREDICTIONS = PredictionOptions()
DEFAULT_RESULTS = ResultOptions()
