"""`refine_video` against the usual script, and `sam=` against prompting SAM directly. Needs CRISPSEG_DATA."""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np

from benchmarks.suite.case import Case
from benchmarks.suite.engine import refine_with_pydensecrf
from benchmarks.video.clips import read_clip
from crispseg import CRF, refine, refine_video

SIZES = {(270, 480): 12, (1080, 1920): 3}
"""The number of frames for each size."""


def create_clip(shape: tuple[int, int], frame_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Resize a clip, and derive logits with a stride of 16 from its true masks."""
    frames, masks = (values[:frame_count] for values in read_clip("horsejump-high"))
    cell_counts = shape[1] // 16, shape[0] // 16
    margins = np.stack(
        [cv2.resize(6 * np.float32(mask) - 3, cell_counts, interpolation=cv2.INTER_AREA) for mask in masks]
    )
    frames = np.stack([cv2.resize(frame, shape[::-1], interpolation=cv2.INTER_CUBIC) for frame in frames])
    return frames, np.stack([-margins, margins], axis=1)


def smooth_with_opencv(frames: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
    """Run pydensecrf on each frame, and average the masks along OpenCV's DIS flow."""
    cv2.setNumThreads(1)
    estimator, crf = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_FAST), CRF.preset("deeplab")
    grid = np.dstack(np.indices(frames.shape[1:3], np.float32)[::-1])
    masks, previous, average = [], None, None
    for frame, scores in zip(frames, logits, strict=True):
        gray, mask = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), np.float32(refine_with_pydensecrf(frame, scores, crf))
        if previous is not None:
            flow = estimator.calc(gray, previous, None)
            mask = 0.3 * mask + 0.7 * cv2.remap(average, grid + flow, None, cv2.INTER_LINEAR)
        previous, average = gray, mask
        masks.append(average > 0.5)
    return masks


def run_refine_video(frames: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
    return [result.labels for result in refine_video(frames, logits=logits, threads=1)]


def run_sam(shape: tuple[int, int], is_baseline: bool) -> np.ndarray:
    from benchmarks.sam import prompt_sam
    from crispseg.nn.sam import load_sam

    (frame,), (logits,) = create_clip(shape, 1)
    mask = cv2.resize(logits[1], shape[::-1]) > 0
    return (
        prompt_sam(load_sam(True), frame, mask)
        if is_baseline
        else refine(frame, labels=mask, sam=True, threads=1).labels
    )


def generate_cases() -> Iterator[Case]:
    from crispseg.nn.sam import load_sam

    for shape, frame_count in SIZES.items():
        clip = create_clip(shape, frame_count)
        run_refine_video(*(values[:2] for values in clip))  # Loads the kernels.
        run, run_baseline = (partial(function, *clip) for function in (run_refine_video, smooth_with_opencv))
        name = f"{frame_count} frames of {shape[0]}x{shape[1]}"
        yield Case("refine_video", name, run, "pydensecrf and DIS flow", run_baseline, warm_up=False)
    load_sam(True).cpu()
    for shape in SIZES:
        run, run_baseline = (partial(run_sam, shape, is_baseline) for is_baseline in (False, True))
        yield Case("refine(sam=True)", f"{shape[0]}x{shape[1]}", run, "prompted SAM", run_baseline, warm_up=False)
