"""Refining every image of a directory."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

from crispseg.batch.discovery import SidecarIndex, create_unpaired_error, pair_images_with_scores
from crispseg.batch.output_paths import Task, plan_outputs
from crispseg.batch.runner import Outcome, resolve_worker_count, run_tasks, should_use_processes
from crispseg.core.detections import Detections
from crispseg.core.scores import select_score_argument
from crispseg.crf.parsing import parse_crf
from crispseg.io import load_mask, open_raster
from crispseg.io.mask_decoding.decoder import MaskDecoder
from crispseg.io.rough_masks import infer_decoder
from crispseg.io.writing import get_default_probs_suffix
from crispseg.tiling import TiledRefinement, refine_file
from crispseg.tiling.memory_limit import DEFAULT_MEMORY, divide_memory_limit, parse_size
from crispseg.utils.errors import CrispsegError, InputError
from crispseg.utils.parallel import get_cpu_count
from crispseg.utils.scanning import sample_evenly
from crispseg.utils.types import FilePath, ProgressCallback

_MASK_SAMPLE_COUNT = 16
_ALWAYS_JOURNALED_OPTIONS = (
    "crf", "adjust", "exact", "unknown", "confidence", "key", "nodata", "spacing", "value_range", "channel_axis",
    "label_axis", "memory", "tile",
)  # fmt: skip
"""The other options count only if they differ from their defaults, so that a new option keeps journals valid."""


def refine_directory(
    images: FilePath,
    out: FilePath,
    *,
    probs: FilePath | None = None,
    logits: FilePath | None = None,
    labels: FilePath | None = None,
    overlay: FilePath | None = None,
    save_probs: FilePath | None = None,
    memory: int | str | None = None,
    threads: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Outcome[TiledRefinement]:
    """Refine every image below a directory, as `crispseg refine` does. A rerun skips the finished images.

    A failed image does not stop the others: see `Outcome.failed`. With more than four workers, a large directory is
    processed in worker processes, so the calling script needs the `if __name__ == "__main__":` guard.

    Parameters
    ----------
    images, out, overlay, save_probs : path
        Directories. The outputs mirror the subdirectories and names of the images.
    probs, logits, labels : path
        Exactly one: the directory of the scores, which are paired with the images by name.
    memory : int or str, optional
        The limit for all workers together, or on a cluster for each worker. The default is 2 GB per worker.
    threads : int, optional
        The number of threads per image. By default, the cores are divided among the workers.
    workers, cluster, force, progress
        As for `run_tasks`.
    **options
        Further arguments of `refine_file`, such as `crf`.

    Returns
    -------
    Outcome
        `done` has the result of `refine_file` for each refined image.
    """
    kind, scores = select_score_argument(probs, logits, labels)
    image_directory, score_directory = Path(images), Path(scores)
    for directory in (image_directory, score_directory):
        if not directory.is_dir():
            raise InputError(
                f"The images and {kind}= must both be directories, but {directory} is not one.", parameter=kind
            )
    signature(refine_file).bind_partial(**options)  # An unknown option fails once, not for each image.
    options["memory"] = DEFAULT_MEMORY if memory is None else memory
    options["crf"] = parse_crf(options.get("crf"))
    parse_size(options["memory"])
    outputs_by_name = {"out": out, "overlay": overlay, "save_probs": save_probs}
    output_directories = {name: Path(path) for name, path in outputs_by_name.items() if path is not None}
    pairing = pair_images_with_scores(image_directory, kind, score_directory, list(output_directories.values()))
    # Unpaired images count too, so that no output is renamed when their scores appear.
    image_paths = [*pairing.pairs, *pairing.left_only]
    sidecars = SidecarIndex()
    get_suffix: dict[str, Callable[[Path], str]] = {
        "out": sidecars.get_mask_suffix,
        "overlay": lambda _: ".jpg",
        "save_probs": lambda image: get_default_probs_suffix(sidecars.get_mask_suffix(image)),
    }
    output_paths = [
        plan_outputs(image_paths, image_directory, directory, get_suffix[name])
        for name, directory in output_directories.items()
    ]
    tasks = [
        Task(sidecars.list_task_inputs(image, path, *pairing.extra_channels.get(image, ())), tuple(outputs))
        for (image, path), *outputs in zip(pairing.pairs.items(), *output_paths, strict=False)
    ]
    if kind == "labels" and options.get("decoder") is None:
        options["decoder"] = infer_shared_decoder(list(pairing.pairs.values()))

    extra_channels = {
        image.absolute(): list(map(Path.absolute, paths)) for image, paths in pairing.extra_channels.items()
    }
    worker = _RefinementWorker(kind, tuple(output_directories), options, extra_channels)
    settings = {"files": ("image", kind, *output_directories), **_describe_options(options)}

    def run_workers(
        tasks: Sequence[Task], worker: _RefinementWorker, worker_count: int, progress: ProgressCallback | None
    ) -> Outcome[TiledRefinement]:
        thread_count = threads or (1 if cluster else max(1, get_cpu_count() // worker_count))
        return run_tasks(
            replace(worker, thread_count=thread_count),
            tasks,
            out,
            settings,
            workers=workers if cluster else worker_count,
            processes=should_use_processes(worker_count, len(tasks)),
            cluster=cluster,
            force=force,
            progress=progress,
        )

    worker_count = resolve_worker_count(workers, len(tasks))
    if memory is None or cluster or worker_count == 1:
        outcome = run_workers(tasks, worker, worker_count, progress)
    else:
        # An image that needs more than a worker's part of the limit is refined afterwards, alone. Its tiles, and so
        # its mask, do not depend on the number of workers.
        worker_count, worker_memory = _divide_memory(memory, worker_count, len(tasks))
        outcome = run_workers(tasks, replace(worker, partial_memory=worker_memory), worker_count, progress)
        if large_tasks := [
            task for task, error in outcome.errors.items() if getattr(error, "parameter", None) == "memory"
        ]:
            offset = len(tasks) - len(large_tasks)
            report_progress = progress and (lambda ended_count, _: progress(offset + ended_count, len(tasks)))
            large_outcome = run_workers(large_tasks, worker, 1, report_progress)
            outcome.done |= large_outcome.done
            outcome.errors = {
                task: error
                for task, error in (outcome.errors | large_outcome.errors).items()
                if task not in outcome.done
            }
    outcome.errors |= {
        Task((path,), ()): create_unpaired_error(path, pairing, score_directory) for path in pairing.left_only
    }
    return outcome


@dataclass(frozen=True)
class _RefinementWorker:
    """A picklable task function that calls `refine_file`."""

    kind: str
    output_names: tuple[str, ...]
    """The parameter of `refine_file` for each output of a task."""
    options: Mapping[str, Any]
    extra_channels: Mapping[Path, Sequence[Path]]
    """The further channel files of each image that has any, by absolute path."""
    thread_count: int | None = None
    partial_memory: int | None = None
    """A lower memory limit, within which the image must fit without automatic tiling."""

    def __call__(self, task: Task) -> TiledRefinement:
        arguments = {
            **self.options,
            self.kind: task.inputs[1],
            **dict(zip(self.output_names, task.outputs, strict=True)),
        }
        if channel_paths := self.extra_channels.get(task.inputs[0].absolute()):
            arguments["extra_channels"] = channel_paths
        if self.partial_memory is not None:
            arguments["memory"] = self.partial_memory
            if arguments.get("tile") is None:
                arguments["progress"] = _reject_tiling
        return refine_file(task.inputs[0], threads=self.thread_count, **arguments)


def _reject_tiling(completed_count: int, tile_count: int) -> None:
    raise InputError(f"The image needs {tile_count} tiles within a worker's part of memory=.", parameter="memory")


def _divide_memory(memory: int | str, max_worker_count: int, task_count: int) -> tuple[int, int | None]:
    """Return the largest number of workers that fit in `memory`, and the limit for each unless there is only one."""
    for worker_count in range(max_worker_count, 1, -1):
        if limit := divide_memory_limit(memory, worker_count, should_use_processes(worker_count, task_count)):
            return worker_count, limit
    return 1, None


def _describe_options(options: Mapping[str, Any]) -> dict[str, str]:
    """Return a string for each option that changes whenever its value does."""

    def describe_value(value: object) -> str:
        is_opaque = isinstance(value, Detections) or (callable(value) and not is_dataclass(value))
        # The repr of an opaque value does not show its contents, so no run with one counts as finished.
        return secrets.token_hex() if is_opaque else repr(value.tolist() if hasattr(value, "tolist") else value)

    defaults = {name: repr(parameter.default) for name, parameter in signature(refine_file).parameters.items()}
    descriptions = {name: describe_value(value) for name, value in options.items()}
    return {name: defaults[name] for name in _ALWAYS_JOURNALED_OPTIONS} | {
        name: text for name, text in descriptions.items() if text != defaults[name] or name == "decoder"
    }


def infer_shared_decoder(mask_paths: list[Path]) -> MaskDecoder | None:
    """Return one decoder for a directory of color masks, so that a color has the same id in every output."""
    for path in sample_evenly(mask_paths, _MASK_SAMPLE_COUNT):
        try:
            raster = open_raster(path)
            if raster.channel_count > 1 and raster.palette is None and load_mask(raster).is_color:
                break
        except CrispsegError:
            continue  # The file's own task reports the error.
    else:
        return None
    return infer_decoder(mask_paths)
