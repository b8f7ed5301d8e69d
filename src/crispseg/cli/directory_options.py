"""The options, default outputs and summary that `refine` and `predict` share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter, validators

from crispseg.cli.common import print_message
from crispseg.cli.errors import DirectoryRunError

if TYPE_CHECKING:
    from crispseg.batch import Outcome


@Parameter(name="*", group=Group("Directories", sort_key=9))
@dataclass(frozen=True)
class DirectoryOptions:
    """How a directory is processed.

    Parameters
    ----------
    workers
        The number of images that are processed concurrently. The default is one per core.
    cluster
        Run on Ray: `local` starts it on this machine; otherwise a cluster's address, or `auto` for the running one.
    """

    workers: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None
    cluster: str | None = None


DEFAULT_DIRECTORY_OPTIONS = DirectoryOptions()


def is_image_directory(path: Path) -> bool:
    """Return whether `path` is a directory of images, as opposed to one image or DICOM series."""
    from crispseg.io.dicom import is_dicom_directory

    return path.is_dir() and not is_dicom_directory(path)


def get_default_output(image: Path) -> Path:
    """Return the mask file or the directory of masks that is written without --out."""
    from crispseg.io.filenames import get_stem
    from crispseg.io.writing import get_default_mask_suffix

    if is_image_directory(image):
        return Path(f"{image.resolve().name}-masks")
    return Path(f"{get_stem(image.absolute())}-mask{get_default_mask_suffix(image)}")


def resolve_output_file(path: Path, image: Path, suffix: str) -> Path:
    """Return `path`, or if it is a directory, the file in it with the name of `image` and with `suffix`."""
    from crispseg.io.filenames import get_stem

    return path / f"{get_stem(image.absolute())}{suffix}" if path.is_dir() else path


def report_outcome[T](outcome: "Outcome[T]", output_directory: Path, elapsed_seconds: float) -> None:
    """Print the summary of a directory run, or raise DirectoryRunError with it if any image failed."""
    errors = {str(task.inputs[0]): error for task, error in outcome.errors.items()}
    description = f"{len(outcome.done):,} done in {elapsed_seconds:.1f} s"
    report_summary(description, output_directory, outcome.modified, len(outcome.skipped), errors, "failed")


def report_summary(
    description: str,
    output_path: Path,
    modified_paths: Collection[Path],
    skipped_count: int,
    errors: Mapping[str, Exception],
    failure_description: str,
) -> None:
    """Print `description` with the counts of a run, or raise DirectoryRunError with it if there are `errors`."""
    if count := len(modified_paths):
        print_message(f"Note: kept {count:,} modified output{'s' * (count > 1)}, such as {min(modified_paths)}")
    counts = [description]
    if skipped_count:
        counts.append(f"{skipped_count:,} already finished")
    if errors:
        counts.append(f"{len(errors):,} {failure_description}")
    summary = f"{', '.join(counts)}. Results are in {output_path}"
    if errors:
        raise DirectoryRunError(summary, dict(errors))
    print(summary)
