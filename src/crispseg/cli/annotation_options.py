"""The options and the run of `crispseg refine` on a data set of shapes."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter, validators

from crispseg.cli.common import show_progress
from crispseg.cli.data_options import print_problems
from crispseg.cli.directory_options import report_summary


@Parameter(name="*", group=Group("Annotations (COCO, YOLO or labelme)", sort_key=4))
@dataclass(frozen=True, kw_only=True)
class AnnotationOptions:
    """How a data set's shapes are read and written.

    Parameters
    ----------
    tolerance
        How far a pixel may lie on the wrong side of a polygon's edge, in pixels. A larger value gives fewer vertices.
        By default, the largest value up to 0.5 that keeps an IoU of 0.99.
    data_format
        The format, if the directory holds several.
    images
        The directory or glob pattern of the images, if they are not below the data set's directory.
    mask_orientation
        Whether the shapes were drawn after (displayed) or before (stored) the images' EXIF rotation.
    """

    tolerance: Annotated[float | None, Parameter(validator=validators.Number(gte=0))] = None
    data_format: Literal["auto", "coco", "labelme", "yolo"] = "auto"
    images: str | None = None
    mask_orientation: Literal["auto", "displayed", "stored"] = "auto"


DEFAULT_ANNOTATION_OPTIONS = AnnotationOptions()


def is_annotation_path(path: Path) -> bool:
    """Test whether `path` can be a data set of shapes."""
    return path.is_dir() or path.suffix.lower() in (".json", ".yaml", ".yml")


def run_annotation_refinement(data: Path, out: Path | None, options: AnnotationOptions, **arguments: Any) -> None:
    """Call `refine_annotations` with `arguments`, and print its summary."""
    from crispseg.batch import refine_annotations

    start_time = time.perf_counter()
    with show_progress("Images") as progress:
        result = refine_annotations(
            data,
            out,
            tolerance=options.tolerance,
            format=options.data_format,
            images=options.images,
            mask_orientation=options.mask_orientation,
            progress=progress,
            **arguments,
        )
    problems = [problem for problem in result.problems if not problem.fatal]
    print_problems(problems)
    description = (
        f"{result.format}: changed {result.changed_count:,} of {result.shape_count:,} shapes in "
        f"{result.image_count:,} image{'s' * (result.image_count != 1)} in {time.perf_counter() - start_time:.1f} s"
    )
    errors = {str(path): error for path, error in result.errors.items()}
    report_summary(description, result.out, result.modified, result.skipped_count, errors, "failed and not refined")
