"""The options and the result that all stages of `refine_annotations` share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from crispseg.batch.annotations.shapes import ShapeSettings
from crispseg.batch.output_paths import Task
from crispseg.batch.runner import Outcome, resolve_worker_count, run_tasks, should_use_processes
from crispseg.data import Problem
from crispseg.utils.errors import CrispsegError
from crispseg.utils.parallel import get_cpu_count
from crispseg.utils.types import ProgressCallback


class ShapeCounts(NamedTuple):
    """The value of a task."""

    image_count: int
    shape_count: int
    changed_count: int


@dataclass
class AnnotationRefinement:
    """What `refine_annotations` did."""

    format: str
    out: Path
    problems: tuple[Problem, ...]
    """What was found while opening the data set, such as annotations without an image. Those are copied unchanged."""
    image_count: int = 0
    """The images that this run refined."""
    shape_count: int = 0
    """Their polygons and masks."""
    changed_count: int = 0
    """The shapes that were rewritten."""
    skipped_count: int = 0
    """The images that an earlier run finished with the same inputs and settings."""
    errors: dict[Path, CrispsegError] = field(default_factory=dict)
    """The error of each file that failed. Its annotations are copied unchanged."""
    modified: list[Path] = field(default_factory=list)
    """The outputs that someone has modified since an earlier run. They were kept."""

    def add_counts(self, counts: ShapeCounts) -> None:
        self.image_count += counts.image_count
        self.shape_count += counts.shape_count
        self.changed_count += counts.changed_count

    def add_failures[T](self, outcome: Outcome[T]) -> None:
        self.errors = {task.inputs[0]: error for task, error in outcome.errors.items()} | self.errors
        self.modified += outcome.modified


@dataclass(frozen=True)
class AnnotationRun:
    """The arguments of `refine_annotations` that every stage needs."""

    settings: ShapeSettings
    workers: int | None
    threads: int | None
    force: bool
    progress: ProgressCallback | None

    def get_thread_count(self, task_count: int) -> int:
        return self.threads or max(1, get_cpu_count() // resolve_worker_count(self.workers, task_count))

    def run_refinement(
        self, worker: Callable[[Task], ShapeCounts], tasks: Sequence[Task], journal_directory: Path, image_count: int
    ) -> Outcome[ShapeCounts]:
        """Run the `tasks` that refine `image_count` images, and report the progress in images."""
        worker_count, progress = resolve_worker_count(self.workers, len(tasks)), self.progress
        return run_tasks(
            worker,
            tasks,
            journal_directory,
            {"shapes": repr(self.settings)},
            workers=worker_count,
            processes=should_use_processes(worker_count, image_count),
            force=self.force,
            progress=progress and (lambda count, total: progress(count * image_count // total, image_count)),
        )
