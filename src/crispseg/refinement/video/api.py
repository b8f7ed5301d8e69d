"""`refine_video`: each frame is refined as by `refine`, and the results pass through the temporal filter."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from inspect import signature
from itertools import count
from math import prod
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, check_integer, get_namespace, is_tensor, to_numeric_array
from crispseg.core.inputs import prepare_inputs
from crispseg.core.limits import check_limit
from crispseg.core.rgb import convert_to_rgb_levels
from crispseg.core.scores import select_score_argument
from crispseg.crf.auto.default import find_refiner
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec, parse_crf
from crispseg.crf.resolution import resolve_crf
from crispseg.kernels.temporal_vote import NO_DATA
from crispseg.refinement.solve import run_inference
from crispseg.refinement.video.frame_reader import FrameArguments, FrameReader
from crispseg.refinement.video.temporal_filter import TemporalFilter
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import get_default_thread_count
from crispseg.utils.types import ArrayInput

DEFAULT_LOOKAHEAD, _MAX_LOOKAHEAD = 6, 30
_CODE_OFFSET = 1 << 30
"""Added to a label id, so that negative ids have non-negative codes."""
_EXACT_FRAME_WEIGHT = 3.0
"""The weight of a frame's own labels if the refiner finds its boundaries exact, and so better than the flow."""


@dataclass(frozen=True, eq=False, repr=False)
class FrameRefinement:
    """The result for one frame. The arrays are tensors if the frame or its scores were.

    Attributes
    ----------
    labels : (H, W) array
        The refined and filtered labels.
    before : (H, W) array
        The labels of the frame's scores.
    crf : CRF
        The settings that were used for this frame.
    is_scene_cut : bool
        Whether a scene cut precedes the frame, so that no earlier frame affects it.
    """

    labels: DeviceArray
    before: DeviceArray
    crf: CRF
    is_scene_cut: bool

    @property
    def changed(self) -> float:
        """The fraction of pixels whose label changed, from 0 to 1."""
        return int(get_namespace(self.labels).count_nonzero(self.labels != self.before)) / prod(self.labels.shape)

    @override
    def __repr__(self) -> str:
        return f"FrameRefinement(shape={tuple(self.labels.shape)}, changed={self.changed:.2%})"


def refine_video(
    frames: Iterable[ArrayInput],
    *,
    probs: Iterable[ArrayInput] | None = None,
    logits: Iterable[ArrayInput] | None = None,
    labels: Iterable[ArrayInput] | None = None,
    lookahead: int = DEFAULT_LOOKAHEAD,
    crf: CRFSpec = None,
    max_boundary_error: float | None = None,
    exact: bool = False,
    threads: int | None = None,
    **options: Any,
) -> Iterator[FrameRefinement]:
    """Refine each frame, remove flicker, and yield one result per frame. Memory does not grow with the video's length.

    Parameters
    ----------
    frames : iterable of (H, W[, C]) images, or a (T, H, W[, C]) array
        They are read one at a time, and a source may reuse its buffer.
    probs, logits, labels : iterable or array
        Exactly one, with one entry per frame. A label must have the same id in every frame.
    lookahead : int
        How many later frames vote on a frame. Its result is yielded once they are read. Use 0 for a live stream.
    crf, max_boundary_error, exact, threads, **options
        As for `refine`, and the same for every frame. Axis numbers do not count the time axis.

    Examples
    --------
    >>> frames = np.tile(np.repeat([0, 255], 8).astype(np.uint8), (5, 16, 1))
    >>> masks = frames > 0
    >>> masks[2] = False  # The model missed the object in one frame.
    >>> [int(result.labels.sum()) for result in refine_video(frames, labels=masks)]
    [128, 128, 128, 128, 128]
    """
    kind, scores = select_score_argument(probs, logits, labels)
    signature(prepare_inputs).bind_partial(**options)  # An unknown option fails here, not at the first frame.
    for name, value in (("frames", frames), (kind, scores)):
        _check_sequence(value, name)
    if isinstance(frames, Sized) and isinstance(scores, Sized) and len(frames) != len(scores):
        raise InputError(
            f"There are {len(frames):,} frames, but {kind}= has {len(scores):,} entries. Pass one entry per frame.",
            parameter=kind,
        )
    refiner = VideoRefiner.create(lookahead, crf, max_boundary_error, exact, threads)
    pairs = pair_frames(frames, scores, kind)
    return refiner.refine_frames({"image": frame, kind: entry, **options} for frame, entry in pairs)


def _check_sequence(value: object, name: str) -> None:
    if isinstance(value, str | bytes | os.PathLike):
        problem = "is a path. Refine files with crispseg.batch.refine_video_file"
    elif not isinstance(value, Iterable) or getattr(value, "ndim", 3) < 3:
        description = (
            f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        )
        problem = f"{description}. Call refine for a single image"
    else:
        return
    raise InputError(f"{name}= must have one array per frame, but it {problem}.", parameter=name)


def pair_frames[Frame, Entry](
    frames: Iterable[Frame], scores: Iterable[Entry], kind: str
) -> Iterator[tuple[Frame, Entry]]:
    """Zip `frames` and `scores`, and raise `InputError` if one ends before the other."""
    frame_iterator, score_iterator, end = iter(frames), iter(scores), object()
    for index in count():
        pair: Any = next(frame_iterator, end), next(score_iterator, end)
        if pair[0] is end and pair[1] is end:
            return
        if pair[0] is end or pair[1] is end:
            problem = f"the video has {index:,} frames, but {kind}= has more"
            if pair[1] is end:
                problem = f"{kind}= has {index:,} entries, but the video has more frames"
            raise InputError(f"The counts differ: {problem}. Pass one entry per frame.", parameter=kind)
        yield pair


class _RefinedFrame(NamedTuple):
    """A frame that is refined by itself, as the input of the temporal filter."""

    result: FrameRefinement
    colors: NDArray[np.uint8]
    codes: NDArray[np.int32]
    label_dtype: np.dtype[Any]
    own_weight: float


@dataclass(frozen=True)
class VideoRefiner:
    """The validated settings of `refine_video`."""

    lookahead: int
    crf: CRF | None
    max_boundary_error: float | None
    exact: bool
    thread_count: int

    @classmethod
    def create(
        cls, lookahead: int, crf: CRFSpec, max_boundary_error: float | None, exact: bool, threads: int | None
    ) -> VideoRefiner:
        if check_integer(lookahead, "lookahead", 0) > _MAX_LOOKAHEAD:
            raise InputError(
                f"lookahead= must be at most {_MAX_LOOKAHEAD}, but it is {lookahead}.", parameter="lookahead"
            )
        thread_count = get_default_thread_count() if threads is None else check_integer(threads, "threads", 1)
        return cls(lookahead, parse_crf(crf), max_boundary_error, exact, thread_count)

    def refine_frames(
        self,
        frames: Iterable[FrameArguments],
        first_index: int = 0,
        known_labels: Mapping[int, NDArray[Any]] | None = None,
    ) -> Iterator[FrameRefinement]:
        """Yield the result of each frame. If a frame is invalid, the earlier ones are yielded before the error.

        To resume a run at frame n, start `HISTORY` frames earlier, and pass `{n - 1: its result}` as `known_labels`.
        """
        pending, reader, label_dtype = deque[tuple[int, FrameRefinement, float]](), FrameReader(), np.dtype(bool)
        window: TemporalFilter | None = None

        def pop_frames(kept_count: int) -> Iterator[FrameRefinement]:
            while window is not None and len(pending) > kept_count:
                index, result, own_weight = pending.popleft()
                labels = _decode_labels(window.pop_frame(own_weight), result.labels, label_dtype)
                if known_labels and index in known_labels:
                    window.set_previous_output(_encode_labels(known_labels[index], None))
                yield replace(result, labels=labels)

        try:
            for index, arguments in enumerate(frames, first_index):
                result, colors, codes, dtype, own_weight = self._refine_frame(index, arguments, reader)
                is_resized = window is not None and window.shape != codes.shape
                if window is None or is_resized:
                    yield from pop_frames(0)
                    window = TemporalFilter(codes.shape, self.lookahead, self.thread_count)
                result = replace(result, is_scene_cut=window.push_frame(colors, codes) or is_resized)
                pending.append((index, result, own_weight))
                label_dtype = np.promote_types(label_dtype, dtype)
                yield from pop_frames(self.lookahead)
        except InputError:
            yield from pop_frames(0)
            raise
        yield from pop_frames(0)

    def _refine_frame(self, index: int, arguments: FrameArguments, reader: FrameReader) -> _RefinedFrame:
        try:
            inputs = reader.prepare_frame(arguments)
            largest_id = max(abs(int(label)) for label in inputs.scores.ids[[0, -1]])
            check_limit(largest_id, _CODE_OFFSET - 1, "as the magnitude of a label id", "Renumber the labels.")
            crf = resolve_crf(inputs, self.crf, self.max_boundary_error)
            result = run_inference(inputs, crf, exact=self.exact, threads=self.thread_count)
        except InputError as error:
            raise InputError(f"Frame {index}: {error}", parameter=error.parameter) from error
        labels, image = to_numeric_array(result.labels, "labels"), inputs.guide_image
        has_boundary, refiner = bool(labels.min() < labels.max()), find_refiner(result.crf)
        reader.record_frame(inputs, has_boundary=has_boundary)
        return _RefinedFrame(
            FrameRefinement(result.labels, result.before, result.crf, False),
            convert_to_rgb_levels(image),
            _encode_labels(labels, image.valid),
            labels.dtype,
            _EXACT_FRAME_WEIGHT if has_boundary and refiner and refiner.boundary_error == 0 else 1.0,
        )


def _encode_labels(labels: NDArray[Any], valid: NDArray[np.float32] | None) -> NDArray[np.int32]:
    codes = np.add(labels, _CODE_OFFSET, dtype=np.int32, casting="unsafe", order="C")
    if valid is not None:
        codes[valid.reshape(codes.shape) == 0] = NO_DATA
    return codes


def _decode_labels(codes: NDArray[np.int32], own_labels: DeviceArray, dtype: np.dtype[Any]) -> DeviceArray:
    """Convert `codes` to ids of `dtype`, on the device of the frame's `own_labels`, which nodata pixels keep."""
    labels = to_numeric_array(own_labels, "labels").astype(dtype)
    np.copyto(labels, codes - _CODE_OFFSET, casting="unsafe", where=codes != NO_DATA)
    return get_namespace(own_labels).asarray(labels, device=own_labels.device) if is_tensor(own_labels) else labels
