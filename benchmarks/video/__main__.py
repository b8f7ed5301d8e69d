"""Print the accuracy table of docs/video.md. Needs CRISPSEG_DATA and the torch extra."""

import argparse
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from benchmarks.video.clips import CLIPS, load_logits, read_clip
from crispseg import refine, refine_video
from crispseg.refinement import upsample_scores


def take_majority(masks: np.ndarray) -> np.ndarray:
    """Take each pixel's majority over 5 frames, without motion compensation."""
    padded = np.pad(masks, [(2, 2), (0, 0), (0, 0)], "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, 5, axis=0).sum(axis=-1) > 2


def run_methods(frames: np.ndarray, kind: str, scores: np.ndarray) -> dict[str, np.ndarray]:
    results = [refine(frame, **{kind: entry}) for frame, entry in zip(frames, scores, strict=True)]
    masks = {"None": [result.before for result in results], "`refine`": [result.labels for result in results]}
    masks["`refine`, majority of 5 frames"] = take_majority(np.array(masks["`refine`"], bool))
    for name, options in (("`refine_video`, `lookahead=0`", {"lookahead": 0}), ("`refine_video`", {})):
        masks[name] = [result.labels for result in refine_video(frames, **{kind: scores}, **options)]
    return {name: np.array(values, bool) for name, values in masks.items()}


def measure_iou(masks: np.ndarray, truth: np.ndarray) -> float:
    """Return the object's IoU in percent, averaged over the frames."""
    return 100 * float(np.mean((masks & truth).sum(axis=(1, 2)) / (masks | truth).sum(axis=(1, 2))))


def measure_flicker(masks: np.ndarray, truth: np.ndarray) -> float:
    """Return the number of pixels per frame whose label changes while their true label does not."""
    return np.count_nonzero((masks[1:] != masks[:-1]) & (truth[1:] == truth[:-1])) / (len(masks) - 1)


def print_rows(input_name: str, kind: str, clip_scores: list[np.ndarray]) -> None:
    outputs = [run_methods(read_clip(clip)[0], kind, scores) for clip, scores in zip(CLIPS, clip_scores, strict=True)]

    def format_cell(method: str, measure: Callable[[np.ndarray, np.ndarray], float], style: str) -> str:
        values = [measure(masks[method], read_clip(clip)[1]) for clip, masks in zip(CLIPS, outputs, strict=True)]
        return f"{np.mean(values):{style}} ({'; '.join(format(value, style) for value in values)})"

    for method in outputs[0]:
        cells = format_cell(method, measure_iou, ".1f"), format_cell(method, measure_flicker, ",.0f")
        print(f"| {input_name} | {method} | {' | '.join(cells)} |", flush=True)


def print_memory() -> None:
    """Print the resident memory while a clip is played forward and backward for 1,000 frames."""
    frames, masks = (cycle([*values, *values[::-1]]) for values in read_clip(CLIPS[0]))
    for count, _ in enumerate(islice(refine_video(frames, labels=(mask[::8, ::8] for mask in masks)), 1000), 1):
        if count in (100, 500, 1000):
            print(f"After {count:,} frames: {psutil.Process().memory_info().rss / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scores", type=Path, default=Path("runs/video"), help="where the networks' logits are kept")
    parser.add_argument("--memory", action="store_true", help="print the memory over 1,000 frames instead")
    options = parser.parse_args()
    if options.memory:
        print_memory()
        return
    print("| Input | Method | IoU | Flicker |\n|---|---|--:|--:|")
    logits = {network: load_logits(options.scores, network) for network in ("dinov2", "fpn")}
    print_rows("DINOv2 logits", "logits", logits["dinov2"])
    print_rows("FPN logits", "logits", logits["fpn"])
    shape = read_clip(CLIPS[0])[1].shape[1:]
    masks = [np.stack([upsample_scores(entry, shape).argmax(axis=0) for entry in clip]) for clip in logits["dinov2"]]
    print_rows("DINOv2 masks", "labels", masks)
    print_rows("Exact masks", "labels", [read_clip(clip)[1] for clip in CLIPS])


if __name__ == "__main__":
    main()
