"""`crispseg video`."""

import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag, show_progress
from crispseg.cli.refine_options import DEFAULT_INPUT_OPTIONS, InputOptions


def video(
    frames: Path,
    /,
    *,
    logits: Path | None = None,
    probs: Path | None = None,
    labels: Path | None = None,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    overlay: Path | None = None,
    lookahead: int = 6,
    fps: float = 30,
    crf: str = "auto",
    max_boundary_error: float | None = None,
    threads: int | None = None,
    force: ForceFlag = False,
    input_options: InputOptions = DEFAULT_INPUT_OPTIONS,
) -> None:
    """Refine the masks of a video, and remove their flicker.

    Pass one of --logits, --probs and --labels: a directory with one file per frame, or one .npy, .npz or TIFF file
    whose first axis is time.

    Parameters
    ----------
    frames
        A video file, a directory of frames, or a .npy or TIFF stack.
    logits
        A network's raw outputs.
    probs
        Probabilities. For one object, they may also be a grayscale video.
    labels
        Coarse masks. They may also be a lossless video, or a black and white one.
    out
        A directory for one PNG per frame, or a lossless .mkv file. The default is the directory NAME-masks.
    overlay
        Also write a .mp4, .mov or .mkv video of the masks drawn over the frames.
    lookahead
        How many later frames vote on a frame.
    fps
        The frame rate of the written videos, if the input has no timestamps.
    crf
        auto selects settings for each frame. Otherwise a preset, a JSON file, or none to remove only the flicker.
    max_boundary_error
        How far the input's boundaries may be from the true ones, in pixels. By default it is estimated.
    threads
        The number of threads. The default is one per core.
    """
    from crispseg.batch.video import refine_video_file

    out = out or Path(f"{frames.resolve().name if frames.is_dir() else frames.stem}-masks")
    start_time = time.perf_counter()
    with show_progress("Frames") as progress:
        summary = refine_video_file(
            frames,
            out,
            logits=logits,
            probs=probs,
            labels=labels,
            overlay=overlay,
            lookahead=lookahead,
            fps=fps,
            crf=crf,
            max_boundary_error=max_boundary_error,
            threads=threads,
            progress=progress,
            force=force,
            **input_options.get_arguments(),
        )
    counts = [f"{summary.frame_count - summary.skipped_count:,} done in {time.perf_counter() - start_time:.1f} s"]
    if summary.skipped_count:
        counts.append(f"{summary.skipped_count:,} already finished")
    if cut_count := len(summary.scene_cuts):
        counts.append(f"{cut_count:,} scene cut{'s' * (cut_count > 1)}")
    print(f"{', '.join(counts)}. Results are in {out}" + (f" and {overlay}" if overlay else ""))
