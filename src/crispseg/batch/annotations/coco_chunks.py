"""The tasks of COCO, which has one file for many images.

The file is split into chunks of images, which a hidden directory stores together with their results. Workers need
not hold the whole file, and a rerun refines only the chunks that are unfinished or have changed.
"""

from __future__ import annotations

import heapq
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from crispseg.batch.annotations.run import AnnotationRefinement, AnnotationRun, ShapeCounts
from crispseg.batch.annotations.shapes import ShapeRefiner, ShapeSettings
from crispseg.batch.output_paths import Task
from crispseg.data.formats.annotation_lookup import ImageFinder
from crispseg.data.formats.coco_records import Record
from crispseg.data.formats.coco_writing import (
    ImageSegmentations,
    edit_segmentations,
    encode_document,
    group_segmentations,
)
from crispseg.io.reading import open_raster
from crispseg.io.text import read_json
from crispseg.utils.atomic_write import compute_name_digest, write_atomically
from crispseg.utils.errors import InputError
from crispseg.utils.fingerprint import compute_file_digest
from crispseg.utils.output_guard import protect_outputs

_MAX_CHUNK_SIZE = 16
_MIN_CHUNK_COUNT = 256
"""A smaller data set gets smaller chunks, so that every core has work."""


def refine_coco_files(
    outputs: Mapping[Path, Path], finder: ImageFinder, run: AnnotationRun, result: AnnotationRefinement
) -> None:
    """Refine each COCO file into its path in `outputs`, and record the outcome in `result`."""
    with protect_outputs(outputs.values(), outputs, force=run.force):
        for path, output in outputs.items():
            directory = output.with_name(f".crispseg-chunks-{compute_name_digest(output)}")
            initial_digest = compute_file_digest(path)
            tasks = _write_chunks(path, finder, directory)
            worker = _ChunkWorker(run.settings, run.get_thread_count(len(tasks)), path)
            outcome = run.run_refinement(worker, tasks, directory, sum(len(task.inputs) - 1 for task in tasks))
            for counts in outcome.done.values():
                result.add_counts(counts)
            result.errors |= {image: error for task, error in outcome.errors.items() for image in task.inputs[1:]}
            skipped_tasks, lines = set(outcome.skipped), []
            for task in (task for task in tasks if task not in outcome.errors):
                errors, *changes = task.outputs[0].read_text("ascii").splitlines()
                failures = json.loads(errors)
                result.errors |= {
                    task.inputs[index]: InputError(text, parameter=name) for index, text, name in failures
                }
                result.skipped_count += len(task.inputs) - 1 - len(failures) if task in skipped_tasks else 0
                lines.append(changes)
            if compute_file_digest(path) != initial_digest:
                raise InputError(f"{path} changed during the run. Run it again to refine the changed images.")
            _merge_changes(path, lines, output)


def _write_chunks(path: Path, finder: ImageFinder, directory: Path) -> list[Task]:
    """Return a task for each chunk. Its inputs are the chunk's file and its images."""
    images = group_segmentations(finder, path, read_json(path))
    chunk_size = min(max(len(images) // _MIN_CHUNK_COUNT, 1), _MAX_CHUNK_SIZE)
    tasks = []
    for index, chunk in enumerate(batched(images, chunk_size)):
        chunk_path = directory / f"{index}-input"
        content = json.dumps([image[1:] for image in chunk], separators=(",", ":")).encode()
        if not chunk_path.is_file() or chunk_path.read_bytes() != content:
            with write_atomically(chunk_path, is_durable=False) as temporary:
                temporary.write_bytes(content)
        tasks.append(Task((chunk_path, *(image.image_path for image in chunk)), (directory / f"{index}-output",)))
    return tasks


def _merge_changes(path: Path, lines: Sequence[Sequence[str]], output: Path) -> None:
    """Write `path` to `output` with the changes in `lines`. They stay text until needed, which takes less memory."""
    changes: Iterator[tuple[int, Record]] = heapq.merge(*(map(json.loads, each) for each in lines), key=lambda x: x[0])
    with write_atomically(output) as temporary, temporary.open("w", encoding="ascii", newline="") as file:
        file.writelines(encode_document(read_json(path, normalize=False), changes))


@dataclass(frozen=True)
class _ChunkWorker:
    """A picklable task function. It writes a line of errors, and then a line for each changed annotation, in order."""

    settings: ShapeSettings
    thread_count: int
    path: Path

    def __call__(self, task: Task) -> ShapeCounts:
        changes: dict[int, Record] = {}
        errors, shape_count = [], 0
        for index, fields in enumerate(json.loads(task.inputs[0].read_bytes()), 1):
            image = ImageSegmentations(task.inputs[index], *fields)
            try:
                raster = open_raster(image.image_path)
                refiner = ShapeRefiner(self.settings, self.thread_count, raster, self.path, is_displayed=False)
                changes |= edit_segmentations(self.path, image, raster, refiner, self.settings.tolerance)
                shape_count += refiner.shape_count
            except InputError as error:
                errors.append((index, str(error), error.parameter))
        with write_atomically(task.outputs[0]) as temporary:
            lines = (json.dumps(value, separators=(",", ":")) for value in (errors, *sorted(changes.items())))
            temporary.write_text("\n".join(lines), "ascii")
        return ShapeCounts(len(task.inputs) - 1 - len(errors), shape_count, len(changes))
