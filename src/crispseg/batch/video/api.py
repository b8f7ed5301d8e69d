"""`refine_video_file`: from a video and its scores to a directory of masks or a lossless mask video."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from inspect import signature
from itertools import islice
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from crispseg.batch.journal import compute_settings_digest
from crispseg.batch.refinement import infer_shared_decoder
from crispseg.batch.video.mask_directory import MaskDirectory
from crispseg.batch.video.sources import VideoSource, create_constant_timing, open_video_source
from crispseg.core.labels import Color
from crispseg.core.scores import select_score_argument
from crispseg.crf.parsing import CRFSpec
from crispseg.io import overlay as draw_overlay
from crispseg.io import read_mask
from crispseg.io.filenames import get_suffix
from crispseg.io.inputs import open_inputs
from crispseg.refinement.video.api import DEFAULT_LOOKAHEAD, VideoRefiner, pair_frames
from crispseg.refinement.video.frame_reader import FrameArguments
from crispseg.refinement.video.temporal_filter import HISTORY
from crispseg.utils.errors import InputError
from crispseg.utils.fingerprint import read_file_status
from crispseg.utils.output_guard import check_output_paths, protect_outputs
from crispseg.utils.partial_files import clean_partial_files
from crispseg.utils.types import FilePath, ProgressCallback

if TYPE_CHECKING:
    from crispseg.io.video import Timing, VideoWriter

_OVERLAY_SUFFIXES = (".mp4", ".mov", ".mkv")
_UNSUPPORTED_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".webm", ".gif", ".png", ".tif", ".tiff", ".npy", ".npz")
_MAX_ORIENTATION_FRAMES = 300


class VideoSummary(NamedTuple):
    """The result of `refine_video_file`."""

    frame_count: int
    skipped_count: int
    """The number of leading frames that an earlier run had finished."""
    scene_cuts: list[int]
    """The index of each refined frame that follows a scene cut."""


def refine_video_file(
    video: FilePath,
    out: FilePath,
    *,
    probs: FilePath | None = None,
    logits: FilePath | None = None,
    labels: FilePath | None = None,
    overlay: FilePath | None = None,
    lookahead: int = DEFAULT_LOOKAHEAD,
    fps: float = 30,
    crf: CRFSpec = None,
    max_boundary_error: float | None = None,
    exact: bool = False,
    confidence: float = 0.7,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    force: bool = False,
    **options: Any,
) -> VideoSummary:
    """Run `refine_video` on files, as `crispseg video` does.

    Parameters
    ----------
    video : path
        A video file, a directory of frames, or a .npy or TIFF stack.
    out : path
        A directory for one PNG per frame, in which an interrupted run resumes, or a lossless .mkv file.
    probs, logits, labels : path
        Exactly one: a directory with a file per frame, a .npy, .npz or TIFF stack, or a video of masks or mattes.
    overlay : path, optional
        A .mp4, .mov or .mkv file that shows the masks over the frames.
    fps : float
        The frame rate of the written videos, if `video` has no timestamps.
    **options
        The arguments of `refine_file` that say how to read the files, such as `letterbox` or `unknown`.

    The other arguments are those of `refine_video` and `refine_file`.
    """
    kind, score_path = select_score_argument(probs, logits, labels)
    signature(open_inputs).bind_partial(**options)
    out, overlay = Path(out), None if overlay is None else Path(overlay)
    is_video_output = _check_output_formats(out, overlay, fps)
    refiner = VideoRefiner.create(lookahead, crf, max_boundary_error, exact, threads)
    source = open_video_source(Path(video), kind, Path(score_path), options.get("key"))
    if any(out.resolve() == Path(path).resolve() for path in (video, score_path)):
        raise InputError(f"Writing to {out} would overwrite the inputs. Choose another output path.")
    with ExitStack() as stack:
        stack.enter_context(protect_outputs([out if is_video_output else None, overlay], source.paths, force=force))
        directory, start = None, 0
        if not is_video_output:
            settings = {
                "options": options,
                "video": (kind, refiner.crf, lookahead, max_boundary_error, exact, confidence),
                "inputs": list(map(read_file_status, source.paths)),
            }
            directory, start = _open_directory(out, source, compute_settings_digest(settings), force, overlay is None)
            stack.enter_context(clean_partial_files(directory.paths))
        summary = VideoSummary(source.frame_count, start, [])
        if start == source.frame_count:
            return summary
        # The mask of frame `start` depends on the frames before it, and on the last finished mask.
        first_index = max(0, start - HISTORY)
        known_labels = {start - 1: read_mask(directory.paths[start - 1])} if directory and start else {}
        reader = _InputReader(source, options, confidence)
        results = refiner.refine_frames(reader.read_arguments(first_index), first_index, known_labels)
        writers: dict[Path, VideoWriter] = {}

        def write_video_frame(path: Path, pixels: np.ndarray, timing: Timing) -> None:
            from crispseg.io.video import write_video

            if path not in writers:
                dtype = np.dtype(np.uint8 if pixels.itemsize == 1 else np.uint16) if path is out else None
                writers[path] = stack.enter_context(write_video(path, dtype))
            writers[path].write_frame(pixels, timing)

        for index, result in enumerate(results, first_index):
            image, timing = reader.pending_frames.popleft()
            if index < start:
                continue
            if is_video_output or overlay:
                timing = timing or create_constant_timing(index, fps)
                if is_video_output:
                    write_video_frame(out, result.labels, timing)
                if overlay:
                    write_video_frame(overlay, draw_overlay(image, result.labels, reader.colors, clear=[0]), timing)
            if directory:
                directory.write_frame(index, result.labels, reader.colors)
            if result.is_scene_cut:
                summary.scene_cuts.append(index)
            if progress:
                progress(index + 1, source.frame_count)
    return summary


def _check_output_formats(out: Path, overlay: Path | None, fps: float) -> bool:
    """Validate the output arguments, and return whether `out` is a video file."""
    if overlay is not None and get_suffix(overlay) not in _OVERLAY_SUFFIXES:
        raise InputError(
            f"overlay= must end in one of {', '.join(_OVERLAY_SUFFIXES)}, but it is {overlay}.", parameter="overlay"
        )
    is_video = get_suffix(out) == ".mkv" and not out.is_dir()
    if not (is_video or out.is_dir()) and (out.exists() or get_suffix(out) in _UNSUPPORTED_SUFFIXES):
        raise InputError(
            f"out= must be a directory or a .mkv file, which keep the ids exactly, but it is {out}. For a video to "
            "watch, pass overlay=.",
            parameter=("out", "overlay"),
        )
    if not 0.01 <= fps < inf:
        raise InputError(f"fps= must be a frame rate of at least 0.01, but it is {fps!r}.", parameter="fps")
    return is_video


def _open_directory(
    out: Path, source: VideoSource, settings_digest: str, force: bool, can_resume: bool
) -> tuple[MaskDirectory, int]:
    """Check every mask's path before any is written. Also return the index of the first frame to write."""
    paths = [out / f"{name}.png" for name in source.list_frame_names()]
    check_output_paths(paths, source.paths)
    directory = MaskDirectory(out, paths, settings_digest, force)
    start = directory.count_finished_frames() if can_resume else 0
    for index in range(start, len(paths)):
        directory.check_replaceable(index)
    return directory, start


class _InputReader:
    """Reads the arguments of each frame, and keeps what the outputs need."""

    def __init__(self, source: VideoSource, options: dict[str, Any], confidence: float) -> None:
        self.colors: dict[int, Color] = {}
        """The display colors that the masks read so far define."""
        self.pending_frames: deque[tuple[np.ndarray, Timing | None]] = deque()
        self._source, self._options, self._confidence = source, dict(options), confidence
        if source.kind == "labels" and isinstance(source.scores, list) and options.get("decoder") is None:
            self._options["decoder"] = infer_shared_decoder(source.scores)
        if options.get("score_orientation", "auto") == "auto":
            self._options["score_orientation"] = self._infer_orientation()

    def read_arguments(self, start: int) -> Iterator[FrameArguments]:
        for (frame, timing), scores in self._read_pairs(start):
            files = open_inputs(frame, self._source.kind, scores, **self._options)
            arguments = files.arrays.read_refine_arguments()
            self.colors.update(files.colors)
            self.pending_frames.append((arguments["image"], timing))
            yield arguments | {"confidence": self._confidence}

    def _read_pairs(self, start: int) -> Iterator[Any]:
        source = self._source
        return pair_frames(source.read_frames(start), source.read_scores(start, self.colors), source.kind)

    def _infer_orientation(self) -> str:
        """Decide once, on the first frame that shows it, whether the scores of a rotated video are rotated too."""
        if not isinstance(self._source.frames, Path):
            return "auto"  # Each image file has its own orientation.
        for (frame, _), scores in islice(self._read_pairs(0), _MAX_ORIENTATION_FRAMES):
            if frame.orientation == 1:
                break
            candidates = {}
            for orientation in ("auto", "displayed", "stored"):
                with suppress(InputError):
                    options: dict[str, Any] = self._options | {"score_orientation": orientation}
                    candidates[orientation] = open_inputs(frame, self._source.kind, scores, **options).arrays.scores[()]
            if (selected := candidates.pop("auto", None)) is not None:
                matches = [name for name, values in candidates.items() if np.array_equal(values, selected)]
                if len(matches) == 1:
                    return matches[0]
        return "auto"
