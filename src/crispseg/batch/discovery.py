"""Finding the input files of a directory run, and pairing images with their scores."""

import os
import warnings
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from crispseg.io.filenames import (
    ARRAY_SUFFIXES,
    JPEG_SUFFIXES,
    MASK_WORDS,
    OUTPUT_WORDS,
    SCORE_SUFFIXES,
    get_stem,
    get_suffix,
    split_words,
)
from crispseg.io.pairing import Pairing, is_image_path, list_files, pair_predictions
from crispseg.io.sidecars import list_sidecar_files
from crispseg.io.writing import get_default_mask_suffix
from crispseg.utils.errors import InputError
from crispseg.utils.output_log import JOURNAL_NAME


def find_input_files(
    root: Path,
    suffixes: Collection[str] | None,
    output_directories: Sequence[Path],
    excluded_directories: Sequence[Path] = (),
) -> list[Path]:
    """List the files below `root`, except those in `excluded_directories` or in any run's output directory."""
    resolved_root = root.resolve()
    for directory in output_directories:
        if directory.resolve() == resolved_root or directory.is_file():
            problem = "a file" if directory.is_file() else "an input directory"
            raise InputError(f"The outputs for a directory need a separate directory, but {directory} is {problem}.")
    resolved_paths = (directory.resolve() for directory in (*output_directories, *excluded_directories))
    skipped_roots = {
        root / path.relative_to(resolved_root) for path in resolved_paths if path.is_relative_to(resolved_root)
    }
    files = list_files(root, suffixes)
    directories = {ancestor for parent in {path.parent for path in files} for ancestor in (parent, *parent.parents)}
    skipped_roots |= {path for path in directories - {root, *root.parents} if (path / JOURNAL_NAME).exists()}
    skipped_directories = {path for path in directories if not skipped_roots.isdisjoint((path, *path.parents))}
    return [path for path in files if path.parent not in skipped_directories]


def pair_images_with_scores(
    image_directory: Path, kind: str, score_directory: Path, output_directories: Sequence[Path]
) -> Pairing:
    """Pair images with score files of `kind` by name. The two directories may be the same."""
    if image_directory.resolve() == score_directory.resolve():
        files = find_input_files(image_directory, SCORE_SUFFIXES, output_directories)
        score_directory = image_directory
        image_paths = [path for path in files if not _is_prediction(path)]
        score_paths = [path for path in files if _is_prediction(path)]
    else:
        image_paths = find_input_files(image_directory, SCORE_SUFFIXES, output_directories, [score_directory])
        score_paths = find_input_files(score_directory, SCORE_SUFFIXES, output_directories, [image_directory])
    # Arrays count as images only if there are no image files.
    image_paths = [path for path in image_paths if is_image_path(path)] or image_paths
    pairing = pair_predictions(image_paths, score_paths, kind, left_root=image_directory, right_root=score_directory)
    if not pairing.pairs:
        examples = " and ".join(paths[0].name if paths else "(none)" for paths in (image_paths, score_paths))
        raise InputError(
            f"No image in {image_directory} has a file with a matching name in {score_directory}: the first files are "
            f"{examples}. Expected names such as a.jpg and a.npy, or a.jpg and a_mask.png."
        )
    if count := len(pairing.right_only):
        warnings.warn(
            f"No image matches {count:,} file{'s' * (count > 1)}, such as {pairing.right_only[0]}", stacklevel=3
        )
    return pairing


class SidecarIndex:
    """Looks up what depends on sidecar files, without probing for them in a directory that has only images."""

    def __init__(self) -> None:
        self._has_other_files = cache(_has_other_files)

    def list_task_inputs(self, *paths: Path) -> tuple[Path, ...]:
        """Return `paths` followed by their sidecar files, so that a rerun notices a change in any of them."""
        candidates = (path for path in paths if self._has_other_files(path.parent) and not path.is_dir())
        return (*paths, *(sidecar for path in candidates for sidecar in list_sidecar_files(path)))

    def get_mask_suffix(self, image: Path) -> str:
        """Return the result of `get_default_mask_suffix`."""
        is_plain_photo = image.suffix.lower() in (".png", *JPEG_SUFFIXES) and not self._has_other_files(image.parent)
        return ".png" if is_plain_photo else get_default_mask_suffix(image)


def _has_other_files(directory: Path) -> bool:
    with os.scandir(directory) as entries:
        return any(
            not entry.name.lower().endswith((".png", ".npy", *JPEG_SUFFIXES)) and entry.is_file() for entry in entries
        )


def create_unpaired_error(image: Path, pairing: Pairing, score_directory: Path) -> InputError:
    """Return the error for an image that has no score file, or several."""
    if candidates := pairing.ambiguous.get(image):
        return InputError(
            f"{image} and {', '.join(map(str, candidates))} do not pair one to one. Rename or remove one."
        )
    return InputError(f"{image} has no file with a matching name in {score_directory}.")


def _is_prediction(path: Path) -> bool:
    return get_suffix(path) in ARRAY_SUFFIXES or not (MASK_WORDS | OUTPUT_WORDS).isdisjoint(split_words(get_stem(path)))
