"""The `tune` command."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag, print_message, show_progress
from crispseg.cli.data_options import NO_DATA_OPTIONS, DataOptions, open_dataset_from_options
from crispseg.cli.detection_options import NO_DETECTIONS, DetectionOptions
from crispseg.cli.prediction_options import DEFAULT_RESULTS, NO_PREDICTIONS, PredictionOptions, ResultOptions
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.data import Dataset


def tune(
    data: Path,
    /,
    *,
    out: Annotated[Path, Parameter(alias="-o")],
    split: str | None = None,
    seconds: float | None = None,
    trials: int | None = None,
    holdout: str | None = None,
    crf: str | None = None,
    add: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    study: Path | None = None,
    seed: int = 0,
    threads: int | None = None,
    force: ForceFlag = False,
    predictions: PredictionOptions = NO_PREDICTIONS,
    objects: DetectionOptions = NO_DETECTIONS,
    results: ResultOptions = DEFAULT_RESULTS,
    data_options: DataOptions = NO_DATA_OPTIONS,
) -> None:
    """Search for the CRF settings that suit your data, and evaluate them on held-out images.

    Parameters
    ----------
    data
        The directory with the images and their true masks.
    out
        The JSON file for the settings, which `crispseg refine --crf` reads.
    split
        Use only this split, such as val. Leave out the images that the network was trained on.
    seconds
        The duration of the search, including earlier runs. 60 unless --trials is given.
    trials
        The number of settings to try, including earlier runs.
    holdout
        The fraction to hold out for evaluation (a third by default), or the name of another split.
    crf
        A preset or a settings file to start from. By default, the automatic settings.
    add
        An optional term to try: contrast, superpixels, appearance or keep_area. Repeat it for more.
    study
        The file that stores the trials, so that the same command resumes the search. By default, beside --out.
    seed
        Seeds the split and the trials.
    threads
        The thread count. By default, one for each core.
    """
    from crispseg import tuning
    from crispseg.cli.tables import print_evaluation
    from crispseg.tuning.resume import is_output_of_study
    from crispseg.tuning.study import read_studies
    from crispseg.utils.output_guard import check_output_paths, protect_outputs

    predictions.check_source()
    results.check_suffixes()
    if out.suffix.lower() != ".json":
        raise InputError(f"--out must end in .json, but is {out}.")
    study, output_paths = study or out.with_suffix(".study.json"), [out, *results.output_paths]
    dataset, holdout_argument = _select_images(open_dataset_from_options(data, data_options), split, holdout)
    check_output_paths([*output_paths, study], [data, crf, objects.detections, objects.detection_index, *dataset.files])
    # Version 0.2 did not record its outputs, so they can be recognized only after its study has been resumed.
    is_check_deferred = any(stored.start is None for stored in read_studies(study).values())
    with protect_outputs([] if is_check_deferred else output_paths, force=force):
        arguments = results.create_arguments() | predictions.create_arguments(dataset, objects) | holdout_argument
        arguments |= {"crf": crf, "add": add, "seconds": seconds, "trials": trials, "study": study, "seed": seed}
        with _show_stage_progress() as progress:
            result = tuning.tune(dataset, **arguments, threads=threads, progress=progress)
        with ExitStack() as stack:
            for path in output_paths if is_check_deferred else ():
                stack.enter_context(protect_outputs([path], force=force or is_output_of_study(path, result)))
            result.crf.save(out)
            results.write_outputs(result)
    print_evaluation(result.evaluation, result.verdict, result.remarks)
    print_message(f"Wrote {out}" + ("" if result.crf.terms else ", with no CRF terms in it"))
    results.print_output_paths()


def _select_images(dataset: "Dataset", split: str | None, holdout: str | None) -> tuple["Dataset", dict[str, Any]]:
    """Return the images to use, and the `holdout` argument of `tune`, if the option is given."""
    if holdout is None:
        return dataset if split is None else dataset.split(split), {}
    try:
        fraction = float(holdout.removesuffix("%")) / (100 if holdout.endswith("%") else 1)
    except ValueError:
        return dataset if split is None else dataset.split(f"{split}+{holdout}"), {
            "holdout": dataset.split(holdout).names
        }
    return dataset if split is None else dataset.split(split), {"holdout": fraction}


@contextmanager
def _show_stage_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that shows one progress bar for each stage, in turn."""
    callbacks: dict[str, Callable[[int, int], None]] = {}
    with ExitStack() as stack:

        def report_progress(stage: str, completed_count: int, total_count: int) -> None:
            if stage not in callbacks:
                stack.close()
                callbacks[stage] = stack.enter_context(show_progress(stage))
            callbacks[stage](completed_count, total_count)

        yield report_progress
