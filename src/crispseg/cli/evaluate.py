"""The `evaluate` command."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag, list_changed_options, show_progress
from crispseg.cli.data_options import NO_DATA_OPTIONS, DataOptions, open_dataset_from_options
from crispseg.cli.detection_options import NO_DETECTIONS, DetectionOptions
from crispseg.cli.prediction_options import DEFAULT_RESULTS, NO_PREDICTIONS, PredictionOptions, ResultOptions
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.data import Dataset
    from crispseg.evaluation import Evaluation
    from crispseg.evaluation.instances.result import InstanceEvaluation

_INSTANCE_OPTIONS = (
    "--detection-index", "--detection-ids", "--alias", "--metric", "--groups", "--json", "--report", "--report-images"
)  # fmt: skip


def evaluate(
    data: Path,
    /,
    *,
    instances: Path | None = None,
    split: str | None = None,
    crf: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    threads: int | None = None,
    force: ForceFlag = False,
    predictions: PredictionOptions = NO_PREDICTIONS,
    objects: DetectionOptions = NO_DETECTIONS,
    results: ResultOptions = DEFAULT_RESULTS,
    data_options: DataOptions = NO_DATA_OPTIONS,
) -> None:
    """Score predictions against the ground truth, before and after refinement.

    Parameters
    ----------
    data
        The directory with the images and their true masks.
    instances
        Predicted instances, to score by mask AP and boundary AP: COCO JSON, or a COCO, YOLO or labelme data set. The
        Detections options say how the JSON's categories are matched.
    split
        Use only this split, such as val.
    crf
        auto (the default), none, a preset, or a settings file. Repeat it to compare several.
    threads
        The thread count. By default, one for each core.
    """
    from crispseg.cli.tables import print_evaluation
    from crispseg.evaluation import api
    from crispseg.utils.output_guard import protect_outputs

    if instances is None:
        predictions.check_source()
    elif unused := [
        each for each in list_changed_options(predictions, objects, results) if each not in _INSTANCE_OPTIONS
    ]:
        raise InputError(f"{unused[0]} does not apply to --instances.")
    results.check_suffixes()
    settings = api.parse_rows(*crf) if crf else None
    dataset = open_dataset_from_options(data, data_options, split)
    input_paths = [data, instances, *crf, objects.detections, objects.detection_index, *dataset.files]
    with protect_outputs(results.output_paths, input_paths, force=force):
        evaluate_dataset: Callable[..., Evaluation | InstanceEvaluation] = api.evaluate
        if instances is None:
            arguments = results.create_arguments() | predictions.create_arguments(dataset, objects)
        else:
            from crispseg.evaluation.instances.api import evaluate_instances

            evaluate_dataset = evaluate_instances
            arguments = _create_instance_arguments(dataset, instances, objects, results)
        with show_progress("Scoring") as progress:
            evaluation = evaluate_dataset(dataset, **arguments, crf=settings, threads=threads, progress=progress)
        results.write_outputs(evaluation)
    print_evaluation(evaluation)
    results.print_output_paths()


def _create_instance_arguments(
    dataset: "Dataset", instances: Path, objects: DetectionOptions, results: ResultOptions
) -> dict[str, Any]:
    from crispseg.evaluation.instances.sources import find_coco_index

    arguments = {"predictions": instances, "groups": results.create_arguments()["groups"]}
    if objects != NO_DETECTIONS or instances.suffix.lower() == ".json":
        labels = dataset.original_labels or dataset.labels
        options = replace(objects, detections=instances)
        arguments["predictions"] = options.open_detections(labels, lambda: find_coco_index(dataset))
    return arguments if results.metric == DEFAULT_RESULTS.metric else arguments | {"metric": results.metric}
