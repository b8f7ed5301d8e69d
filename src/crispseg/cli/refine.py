"""The `refine` command."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from crispseg.cli.annotation_options import (
    DEFAULT_ANNOTATION_OPTIONS,
    AnnotationOptions,
    is_annotation_path,
    run_annotation_refinement,
)
from crispseg.cli.common import ForceFlag, list_changed_options, print_message, show_progress
from crispseg.cli.detection_options import NO_DETECTIONS, DetectionOptions, parse_label_names
from crispseg.cli.directory_options import (
    DEFAULT_DIRECTORY_OPTIONS,
    DirectoryOptions,
    get_default_output,
    is_image_directory,
    report_outcome,
    resolve_output_file,
)
from crispseg.cli.refine_options import (
    DEFAULT_INPUT_OPTIONS,
    DEFAULT_RESOURCES,
    DEFAULT_SETTINGS,
    InputOptions,
    ResourceOptions,
    SettingOptions,
)
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.tiling import TiledRefinement

_ANNOTATION_OPTIONS = (
    "--crf",
    "--max-boundary-error",
    "--add",
    "--iterations",
    "--value-range",
    "--threads",
    "--workers",
)


def refine(
    image: Path,
    /,
    *,
    logits: Path | None = None,
    probs: Path | None = None,
    labels: Path | None = None,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    overlay: Path | None = None,
    save_probs: Path | None = None,
    save_crf: Path | None = None,
    force: ForceFlag = False,
    settings: SettingOptions = DEFAULT_SETTINGS,
    classes: Annotated[str | None, Parameter(group="Detections")] = None,
    detection_options: DetectionOptions = NO_DETECTIONS,
    input_options: InputOptions = DEFAULT_INPUT_OPTIONS,
    resources: ResourceOptions = DEFAULT_RESOURCES,
    annotation_options: AnnotationOptions = DEFAULT_ANNOTATION_OPTIONS,
    directory_options: DirectoryOptions = DEFAULT_DIRECTORY_OPTIONS,
) -> None:
    """Refine the scores or the coarse mask of an image, a volume or a directory, or a data set's annotations.

    Pass one of --logits, --probs and --labels. It may have another resolution than the image. Without them, the
    input is a COCO, YOLO or labelme data set, whose polygons and masks are refined into a copy of it.

    Parameters
    ----------
    image
        An image, a volume or a DICOM series, or a directory of them. For a directory, the other
        paths are directories too. Or a data set's directory, JSON file or data.yaml.
    logits
        A network's raw outputs: .npy, .npz, TIFF or NIfTI.
    probs
        Probabilities, in those formats or, for one object, as a grayscale image.
    labels
        A coarse mask of ids or colors.
    out
        The mask to write: .png, .tif, .nii.gz, .nrrd, .mha or .npy. The default is NAME-mask.png, or the directory
        NAME-masks. For annotations, the directory of the new data set (NAME-refined), or one .json file.
    overlay
        Also write an image of the mask drawn over the input.
    save_probs
        Also write the refined probabilities, one plane per label: .npy, .tif or .nii.gz.
    save_crf
        Also write the CRF settings that were used to this JSON file, for --crf.
    classes
        The label names, for --detections: a class table, or comma-separated names in the order of their ids.
    """
    score_paths = {kind: path for kind, path in (("logits", logits), ("probs", probs), ("labels", labels)) if path}
    if not score_paths and is_annotation_path(image):
        other_options = {"overlay": overlay, "save-probs": save_probs, "save-crf": save_crf, "classes": classes}
        unused = [f"--{name}" for name, value in other_options.items() if value]
        unused += list_changed_options(settings, detection_options, input_options, resources, directory_options)
        _refine_annotations(
            image,
            out,
            annotation_options,
            unused,
            settings,
            input_options,
            resources.threads,
            directory_options.workers,
            force,
        )
        return
    if score_paths and (unused := list_changed_options(annotation_options)):
        raise InputError(f"{unused[0]} is for a data set's annotations, but --{next(iter(score_paths))} was given.")
    if len(score_paths) != 1:
        provided = " and ".join(f"--{kind}" for kind in score_paths) or "none"
        raise InputError(f"Expected one of --logits, --probs and --labels, but got {provided}.")
    for path in (image, *score_paths.values()):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
    options: dict[str, Any] = settings.get_arguments() | input_options.get_arguments() | resources.get_arguments()
    options.update(score_paths, force=force)
    setting_paths = [path for path in [Path(settings.crf).expanduser()] if path.is_file()]
    if detections := detection_options.open_detections(parse_label_names(classes) if classes else None):
        options["detections"] = detections
        setting_paths += detections.files
    elif classes:
        raise InputError("--classes names the labels for --detections, which is missing.")
    out = out or get_default_output(image)
    if is_image_directory(image):
        if save_crf:
            raise InputError("--save-crf needs a single image: the images of a directory may get different settings.")
        _refine_directory(
            image, out, options | {"overlay": overlay, "save_probs": save_probs} | vars(directory_options)
        )
        return
    if directory_options.cluster:
        raise InputError(f"--cluster distributes the images of a directory, but {image} is a single image.")
    for kind, path in score_paths.items():
        if is_image_directory(path):
            raise InputError(
                f"--{kind} is the directory {path}, but {image} is a single image. Pass two files or two directories."
            )

    from crispseg.io.writing import get_default_mask_suffix, get_default_probs_suffix
    from crispseg.tiling import refine_file
    from crispseg.utils.output_guard import protect_outputs

    out = resolve_output_file(out, image, get_default_mask_suffix(image))
    overlay = overlay and resolve_output_file(overlay, image, "-overlay.jpg")
    probs_suffix = get_default_probs_suffix(get_default_mask_suffix(image))
    save_probs = save_probs and resolve_output_file(save_probs, image, f"-probs{probs_suffix}")
    outputs = [path for path in (out, overlay, save_probs, save_crf) if path]
    with protect_outputs(outputs, [image, *score_paths.values(), *setting_paths], force=force):
        with show_progress("Tiles") as progress:
            result = refine_file(image, out, overlay=overlay, save_probs=save_probs, progress=progress, **options)
        if save_crf:
            result.crf.save(save_crf)
    _print_notes(result, input_options.unknown)
    print(f"Changed {result.changed:.2%} of the pixels. Wrote {', '.join(map(str, outputs))}")


def _refine_annotations(
    data: Path,
    out: Path | None,
    options: AnnotationOptions,
    provided_options: list[str],
    settings: SettingOptions,
    input_options: InputOptions,
    threads: int | None,
    workers: int | None,
    force: bool,
) -> None:
    from crispseg.batch.annotations.api import NoAnnotationsError

    hint = "To refine images, pass one of --logits, --probs and --labels."
    if unused := [option for option in provided_options if option not in _ANNOTATION_OPTIONS]:
        raise InputError(f"{unused[0]} does not apply to a data set's annotations. {hint}")
    arguments = settings.get_arguments()
    if arguments["adjust"]:
        raise InputError("For annotations, --add and --iterations need a preset or a settings file as --crf.")
    try:
        run_annotation_refinement(
            data,
            out,
            options,
            crf=arguments["crf"],
            max_boundary_error=settings.max_boundary_error,
            value_range=input_options.get_arguments()["value_range"],
            threads=threads,
            workers=workers,
            force=force,
        )
    except NoAnnotationsError as error:
        raise InputError(f"{error} {hint}") from error


def _refine_directory(images: Path, out: Path, options: dict[str, Any]) -> None:
    from crispseg.batch import refine_directory

    start_time = time.perf_counter()
    with show_progress("Images") as progress:
        outcome = refine_directory(images, out, progress=progress, **options)
    if paths := sorted(task.inputs[0] for task, result in outcome.done.items() if result.vanished):
        print_message(f"Note: a class vanished in {len(paths):,} of {len(outcome.done):,} images, such as {paths[0]}")
    report_outcome(outcome, out, time.perf_counter() - start_time)


def _print_notes(result: "TiledRefinement", unknown: str) -> None:
    if unknown == "auto" and result.unknown is not None:
        print_message(
            f"Note: id {result.unknown} was read as unlabeled and filled in. If it is a class, add --unknown none."
        )
    if unknown not in ("auto", "none") and result.unknown is None:
        print_message(f"Warning: --unknown is {unknown}, but no pixel of the mask has that value.")
    if result.vanished:
        print_message(f"Warning: no pixel is left of class {', '.join(map(str, result.vanished))}.")
