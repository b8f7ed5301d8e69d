"""`refine_annotations`: from a data set of shapes to a copy whose shapes follow the images' edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from crispseg.batch.annotations.coco_chunks import refine_coco_files
from crispseg.batch.annotations.image_files import plan_file_tasks
from crispseg.batch.annotations.layout import CopyWorker, OutputLayout, normalize_path
from crispseg.batch.annotations.run import AnnotationRefinement, AnnotationRun
from crispseg.batch.annotations.shapes import ShapeSettings
from crispseg.batch.discovery import SidecarIndex, find_input_files
from crispseg.batch.output_paths import Task
from crispseg.batch.runner import run_tasks
from crispseg.core.arrays import check_integer
from crispseg.crf.auto.default import apply_max_boundary_error
from crispseg.crf.parsing import CRFSpec, parse_crf
from crispseg.data import Dataset
from crispseg.data.formats.annotation_lookup import ImageFinder
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.yolo_config import relocate_configs
from crispseg.data.loader import AnnotationFormat, open_annotations
from crispseg.data.mask_alignment import MaskOrientation
from crispseg.io.filenames import get_suffix
from crispseg.io.pairing import is_image_path
from crispseg.io.polygons import check_tolerance
from crispseg.utils.errors import InputError
from crispseg.utils.output_guard import check_output_paths, protect_outputs
from crispseg.utils.types import FilePath, ProgressCallback


class NoAnnotationsError(InputError):
    """The input is not a data set of shapes."""


def refine_annotations(
    data: FilePath,
    out: FilePath | None = None,
    *,
    tolerance: float | None = None,
    crf: CRFSpec = None,
    max_boundary_error: float | None = None,
    value_range: Sequence[float] | None = None,
    format: AnnotationFormat = "auto",
    images: FilePath | None = None,
    mask_orientation: MaskOrientation = "auto",
    workers: int | None = None,
    threads: int | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> AnnotationRefinement:
    """Align the polygons and masks of a COCO, YOLO or labelme data set with its images, and write the same format.

    Only geometry changes. No annotation is dropped or emptied: those of an image that fails are copied, and the error
    is in the result's `errors`. A rerun skips the finished images. With more than four workers, a large data set is
    processed in worker processes, so the calling script needs the `if __name__ == "__main__":` guard.

    Parameters
    ----------
    data : path
        The data set's directory, a COCO or labelme file, or a YOLO `data.yaml`.
    out : path, optional
        The directory of the new data set, which gets a copy of the images. By default NAME-refined.
        If `data` has one annotation file, a path that ends in .json gets that file alone.
    tolerance : float, optional
        How far a pixel may lie on the wrong side of a polygon's edge, in pixels. A larger value gives fewer vertices.
        By default, the largest value up to 0.5 that keeps an IoU of 0.99 with the refined mask.
    crf, max_boundary_error, value_range
        As for `refine_instances`.
    format, images, mask_orientation
        As for `open_dataset`.
    workers : int, optional
        The number of images that are refined concurrently. The default is one per core.
    threads : int, optional
        The number of threads per image. By default, the cores are divided among the workers.
    force : bool
        Repeat finished images, and replace outputs that no earlier run wrote or that were modified since.
    progress : callable, optional
        Called with the completed and the total image count, of each annotation file for COCO.
    """
    check_tolerance(tolerance)
    if mask_orientation not in get_args(MaskOrientation):
        raise InputError(
            f"mask_orientation= must be auto, displayed or stored, but it is {mask_orientation!r}.",
            parameter="mask_orientation",
        )
    for name, count in (("workers", workers), ("threads", threads)):
        if count is not None:
            check_integer(count, name, 1)
    value_range = None if value_range is None else tuple(map(float, value_range))
    settings = ShapeSettings(parse_crf(crf), max_boundary_error, tolerance, value_range, mask_orientation)
    if max_boundary_error is not None:
        apply_max_boundary_error(settings.crf, max_boundary_error)  # An invalid value fails once, not for each image.
    run = AnnotationRun(settings, workers, threads, force, progress)

    output = None if out is None else Path(out).expanduser()
    is_single_file = output is not None and get_suffix(output) == ".json" and not output.is_dir()
    source, dataset = _open_input(Path(data).expanduser(), format, images, None if is_single_file else output)
    if source.masks is not None:
        dataset = _drop_unlisted_images(dataset)
    result = AnnotationRefinement(dataset.format, output or _get_default_output(source.root), dataset.problems)
    result.errors |= {problem.path: InputError(str(problem)) for problem in dataset.problems if problem.fatal}
    files = dataset.files
    if dataset.format == "COCO":
        dataset = replace(dataset, entries=())  # They hold every polygon, and the files are read again.
    if is_single_file:
        documents = _list_documents(dataset)
        if len(documents) != 1:
            raise InputError(
                f"out= is the single file {output}, but {data} has {len(documents):,} JSON annotation files. "
                "Pass a directory.",
                parameter="out",
            )
        check_output_paths([output], files)
        _refine_shapes(source, dataset, run, result, lambda path: result.out if path in documents else path, None)
        return result
    layout, sidecars = OutputLayout(source.root, files, result.out), SidecarIndex()
    files = tuple(dict.fromkeys(sidecars.list_task_inputs(*files)))
    outputs = {path: layout.relocate_path(path) for path in files}
    check_output_paths(outputs.values(), files)
    refined_paths = _refine_shapes(source, dataset, run, result, outputs.__getitem__, result.out)
    texts = relocate_configs(source, files, layout.relocate_path)
    tasks = [Task((path,), (outputs[path],)) for path in files if path not in refined_paths]
    copy_settings = {"texts": list(texts.values())}
    result.add_failures(run_tasks(CopyWorker(texts), tasks, result.out, copy_settings, workers=workers, force=force))
    return result


def _open_input(
    data: Path, format: AnnotationFormat, images: FilePath | None, output_directory: Path | None
) -> tuple[DatasetSource, Dataset]:
    """Open `data` without the files that earlier runs wrote below it."""
    output_directories = [] if output_directory is None else [output_directory]
    opened = open_annotations(data, format, images, lambda root: find_input_files(root, None, output_directories))
    if opened is None:
        formats = "COCO, YOLO or labelme" if format == "auto" else format
        raise NoAnnotationsError(f"{data} holds no {formats} annotations with their images.")
    return opened


def _drop_unlisted_images(dataset: Dataset) -> Dataset:
    """Remove the images that are beside those of one selected annotation file, but not in it."""
    unlisted = {problem.path for problem in dataset.problems if is_image_path(problem.path)}
    unlisted -= {entry.image_path for entry in dataset.entries}
    problems = tuple(problem for problem in dataset.problems if problem.path not in unlisted)
    return replace(dataset, problems=problems, files=tuple(path for path in dataset.files if path not in unlisted))


def _get_default_output(root: Path) -> Path:
    """Return NAME-refined in the working directory, or beside `root` if that would be inside it."""
    root = normalize_path(root)
    return (root.parent if Path.cwd().is_relative_to(root) else Path()) / f"{root.name}-refined"


def _list_documents(dataset: Dataset) -> list[Path]:
    """List the JSON files that hold the annotations of `dataset`."""
    paths = dataset.files if dataset.format == "COCO" else (entry.mask_path for entry in dataset.entries)
    return [path for path in paths if get_suffix(path) == ".json"]


def _refine_shapes(
    source: DatasetSource,
    dataset: Dataset,
    run: AnnotationRun,
    result: AnnotationRefinement,
    relocate: Callable[[Path], Path],
    journal_directory: Path | None,
) -> set[Path]:
    """Write each annotation file to `relocate(path)`, and return the paths that did not fail.

    Without a `journal_directory`, a labelme data set must have one file.
    """
    if dataset.format == "COCO":
        outputs = {path: relocate(path) for path in _list_documents(dataset)}
        refine_coco_files(outputs, ImageFinder(source), run, result)
        return set(outputs)
    worker, tasks = plan_file_tasks(dataset, run, relocate)
    if journal_directory is None:
        with protect_outputs(tasks[0].outputs, force=run.force):
            result.add_counts(worker(tasks[0]))
    else:
        outcome = run.run_refinement(worker, tasks, journal_directory, len(tasks))
        for counts in outcome.done.values():
            result.add_counts(counts)
        result.skipped_count += len(outcome.skipped)
        result.add_failures(outcome)
    return {task.inputs[0] for task in tasks} - result.errors.keys()
