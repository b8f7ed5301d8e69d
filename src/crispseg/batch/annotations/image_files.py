"""The tasks of YOLO and labelme, which have one annotation file for each image."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from crispseg.batch.annotations.layout import normalize_path
from crispseg.batch.annotations.run import AnnotationRun, ShapeCounts
from crispseg.batch.annotations.shapes import ShapeRefiner, ShapeSettings
from crispseg.batch.output_paths import Task
from crispseg.data import Dataset
from crispseg.data.formats.labelme import edit_shapes, open_embedded_image
from crispseg.data.formats.yolo import edit_label_file
from crispseg.io.reading import open_raster
from crispseg.utils.atomic_write import write_atomically


def plan_file_tasks(
    dataset: Dataset, run: AnnotationRun, relocate: Callable[[Path], Path]
) -> tuple[FileWorker, list[Task]]:
    """Return a task for each annotation file of `dataset`, and the function that executes them."""
    tasks, image_names = {}, {}
    for entry in dataset.entries:
        path, image = entry.mask_path, entry.image_path
        if path == image and dataset.format != "labelme":
            continue  # A YOLO image without a label file.
        tasks[path] = Task(tuple(dict.fromkeys((path, image))), (relocate(path),))
        if path != image and dataset.format == "labelme":
            image_name = os.path.relpath(normalize_path(relocate(image)), normalize_path(relocate(path)).parent)
            image_names[path] = Path(image_name).as_posix()
    worker = FileWorker(run.settings, run.get_thread_count(len(tasks)), dataset.format == "labelme", image_names)
    return worker, list(tasks.values())


@dataclass(frozen=True)
class FileWorker:
    """A picklable task function. Its inputs are the annotation file, and the image unless that is embedded."""

    settings: ShapeSettings
    thread_count: int
    is_labelme: bool
    image_names: Mapping[Path, str]
    """For labelme, the path from each output to its image."""

    def __call__(self, task: Task) -> ShapeCounts:
        path, settings = task.inputs[0], self.settings
        image = open_raster(task.inputs[1]) if len(task.inputs) > 1 else open_embedded_image(path)
        refiner = ShapeRefiner(settings, self.thread_count, image, path, is_displayed=True)
        if self.is_labelme:
            text = edit_shapes(path, image, self.image_names.get(path), refiner, settings.tolerance)
        else:
            text = edit_label_file(path, image, settings.mask_orientation, refiner, settings.tolerance)
        with write_atomically(task.outputs[0]) as temporary:
            temporary.write_bytes(text.encode(errors="backslashreplace"))
        return ShapeCounts(1, refiner.shape_count, refiner.changed_count)
