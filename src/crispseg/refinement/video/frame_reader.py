"""Preparing the frames of a video consistently."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from crispseg.core.alignment import ContentBox
from crispseg.core.hard_labels import HardLabels
from crispseg.core.inputs import PreparedInputs, prepare_inputs
from crispseg.utils.errors import InputError

type FrameArguments = Mapping[str, Any]
"""The arguments of `prepare_inputs` for one frame."""

_CHECKED_FRAME_COUNT = 5


class FrameReader:
    """Calls `prepare_inputs`, with what the first frames showed about the padding, orientation and unknown label.

    Otherwise one unclear frame among thousands would be refused or misplaced.
    """

    def __init__(self) -> None:
        self._shapes: object = None
        self._content_boxes: deque[ContentBox | None] = deque(maxlen=_CHECKED_FRAME_COUNT)
        self._inferred: dict[str, Any] = {}

    def prepare_frame(self, arguments: FrameArguments) -> PreparedInputs:
        shapes = [getattr(arguments.get(name), "shape", None) for name in ("image", "probs", "logits", "labels")]
        if shapes != self._shapes:
            self._shapes, self._inferred = shapes, {}
            self._content_boxes.clear()
        inputs = prepare_inputs(**{**arguments, **self._inferred})
        if len(shape := inputs.guide_image.shape) != 2:
            raise InputError(f"A frame must be a 2-D image, but its spatial shape is {shape}.")
        return inputs

    def record_frame(self, inputs: PreparedInputs, *, has_boundary: bool) -> None:
        """Take note of a frame. One without a boundary shows nothing about the geometry."""
        if isinstance(inputs.scores, HardLabels) and inputs.scores.unknown is not None:
            self._inferred.setdefault("unknown", inputs.scores.unknown)
        if "letterbox" not in self._inferred and has_boundary:
            self._content_boxes.append(box := inputs.content_box)
            if self._content_boxes.count(box) == _CHECKED_FRAME_COUNT:
                letterbox = "stretch" if box is None else (box[1][0], box[0][0], box[1][1], box[0][1])
                self._inferred.update(letterbox=letterbox, check_alignment=False)
