"""The frames of a video and their scores, as two sequences of equal length."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from crispseg.core.labels import Color
from crispseg.core.scores import ScoreKind
from crispseg.io.filenames import (
    ARRAY_SUFFIXES,
    IMAGE_SUFFIXES,
    JPEG_SUFFIXES,
    MASK_WORDS,
    OUTPUT_WORDS,
    SCORE_SUFFIXES,
    get_stem,
    get_suffix,
    split_words,
)
from crispseg.io.pairing import list_files, pair_predictions
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    from crispseg.io.video import Timing

_STACK_SUFFIXES = (*ARRAY_SUFFIXES, ".tif", ".tiff")

type Source = list[Path] | Raster | Path
"""One file per frame, an array whose first axis is time, or a video file."""


@dataclass(frozen=True)
class VideoSource:
    """The frames and the scores of one video."""

    frames: Source
    kind: ScoreKind
    scores: Source
    frame_count: int

    @property
    def paths(self) -> list[Path]:
        """Every file that is read."""
        sources = [source.path if isinstance(source, Raster) else source for source in (self.frames, self.scores)]
        return [path for source in sources for path in (source if isinstance(source, list) else [source])]

    def list_frame_names(self) -> list[str]:
        """Return the stems of the frame files, or zero-padded indices."""
        if isinstance(self.frames, list):
            return list(map(get_stem, self.frames))
        return [f"{index:06d}" for index in range(self.frame_count)]

    def read_frames(self, start: int) -> Iterator[tuple[Raster, Timing | None]]:
        """Yield the frames from index `start` on. Only those of a video file have a timing."""
        if isinstance(self.frames, Path):
            from crispseg.io.video import read_frames

            return islice(read_frames(self.frames), start, None)
        if isinstance(self.frames, Raster):
            return ((frame, None) for frame in _split_stack(self.frames, start))
        return ((open_raster(path, with_position=False), None) for path in self.frames[start:])

    def read_scores(self, start: int, colors: dict[int, Color]) -> Iterator[Raster | Path]:
        """Yield the scores from index `start` on. A color video adds the color of each id to `colors`."""
        if isinstance(self.scores, Path):
            from crispseg.io.mask_video import read_mask_frames

            return islice(read_mask_frames(self.scores, self.kind, colors), start, None)
        return _split_stack(self.scores, start) if isinstance(self.scores, Raster) else iter(self.scores[start:])


def open_video_source(frame_path: Path, kind: ScoreKind, score_path: Path, key: str | None) -> VideoSource:
    """Find the frames and their scores, and raise `InputError` unless every frame has exactly one entry."""
    for path in (frame_path, score_path):
        if not path.exists():
            raise InputError(f"{path} does not exist.")
    frames: Source = _list_frames(frame_path) if frame_path.is_dir() else _open_file(frame_path, None, "frames")
    scores: Source = (
        _list_scores(score_path, kind, frames) if score_path.is_dir() else _open_file(score_path, key, kind)
    )
    for decode in (False, True):
        frame_count, score_count = (_count_entries(source, decode) for source in (frames, scores))
        if frame_count == score_count > 0:
            return VideoSource(frames, kind, scores, frame_count)
    if not frame_count:
        raise InputError(f"{frame_path} has no frames. It may be truncated.")
    hint = "The first axis of an array must be time. " * isinstance(scores, Raster)
    if isinstance(frames if frame_count < score_count else scores, Path):
        hint = "The shorter video may be truncated. "
    raise InputError(
        f"{frame_path} has {frame_count:,} frames, but {score_path} has {kind} for {score_count:,}. {hint}"
        "Pass one entry per frame: a tool that converts the frame rate duplicates or drops frames."
    )


def create_constant_timing(index: int, frames_per_second: float) -> Timing:
    """Return the timing of frame `index` of a source that has none."""
    from crispseg.io.video import Timing

    frame_rate = Fraction(frames_per_second).limit_denominator(1001)
    return Timing(index, 1, 1 / frame_rate, frame_rate)


def sort_naturally(paths: list[Path]) -> list[Path]:
    """Sort by name, with numbers in the order of their values.

    >>> [path.name for path in sort_naturally([Path("f10.png"), Path("F9.png"), Path("f08.png")])]
    ['f08.png', 'F9.png', 'f10.png']
    """

    def get_key(path: Path) -> list[str | int]:
        parts = re.split(r"(\d+)", get_stem(path).casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(paths, key=get_key)


def _list_directory(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    all_paths = list_files(directory, suffixes)
    if not (paths := [path for path in all_paths if path.parent == directory]):
        hint = f" Pass the directory of one video, such as {all_paths[0].parent}." if all_paths else ""
        raise InputError(f"{directory} has no file per frame.{hint}")
    return sort_naturally(paths)


def _list_frames(directory: Path) -> list[Path]:
    """List the frames, without the masks and scores that are stored beside them."""
    paths = _list_directory(directory, SCORE_SUFFIXES)
    paths = [path for path in paths if get_suffix(path) in IMAGE_SUFFIXES] or paths
    jpeg_stems = {get_stem(path) for path in paths if get_suffix(path) in JPEG_SUFFIXES}
    paths = [path for path in paths if get_suffix(path) in JPEG_SUFFIXES or get_stem(path) not in jpeg_stems]
    paths = [path for path in paths if (MASK_WORDS | OUTPUT_WORDS).isdisjoint(split_words(get_stem(path)))] or paths
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        if (other := paths_by_stem.setdefault(get_stem(path).casefold(), path)) != path:
            raise InputError(f"{other} and {path} have the same name, so their order is unknown. Remove one.")
    return paths


def _list_scores(directory: Path, kind: ScoreKind, frames: Source) -> list[Path]:
    """List the score files in the order of the frames: by their names if those match, and otherwise by number."""
    frame_paths = frames if isinstance(frames, list) else []
    excluded = {path.resolve() for path in frame_paths if path.parent.samefile(directory)}
    paths = [
        path for path in _list_directory(directory, SCORE_SUFFIXES) if not excluded or path.resolve() not in excluded
    ]
    pairing = pair_predictions(frame_paths, paths, kind)
    if pairing.pairs and len(pairing.pairs) < len(frame_paths):
        unpaired = [path for path in frame_paths if path not in pairing.pairs]
        raise InputError(
            f"{len(unpaired):,} of {len(frame_paths):,} frames, such as {unpaired[0]}, have no file with a matching "
            f"name in {directory}. Add the files, or number the frames and the {kind} alike."
        )
    if pairing.pairs:
        return [pairing.pairs[path] for path in frame_paths]
    return [path for path in paths if (get_suffix(path) in ARRAY_SUFFIXES) == (kind != "labels")] or paths


def _open_file(path: Path, key: str | None, name: str) -> Raster | Path:
    if get_suffix(path) not in _STACK_SUFFIXES:
        return path
    stack = open_raster(path, key=key, preferred_keys=(name, "scores", "masks", "mask"))
    if len(stack.shape) == 2 and stack.channel_axis == 0:  # The pages of a TIFF without metadata.
        stack = replace(stack, channel_axis=None)
    if len(stack.shape) < 3:
        raise InputError(f"{path} has the shape {stack.shape}, but the {name} of a video need a time axis first.")
    return stack.move_channels_last()


def _split_stack(stack: Raster, start: int) -> Iterator[Raster]:
    for index in range(start, stack.shape[0]):
        frame = Raster.from_array(stack.pixels[index], stack.path)
        yield replace(frame, channel_axis=stack.channel_axis if frame.pixels.ndim > 2 else None)


def _count_entries(source: Source, decode: bool) -> int:
    if isinstance(source, Path):
        from crispseg.io.video import count_frames

        return count_frames(source, decode=decode)
    return source.shape[0] if isinstance(source, Raster) else len(source)
