"""A motion-compensated mode filter over a sliding window of label maps."""

from __future__ import annotations

from math import ceil

import numpy as np
from numpy.typing import NDArray

from crispseg.kernels.components import remove_weak_components
from crispseg.kernels.temporal_vote import summarize_blocks, vote_labels
from crispseg.refinement.video.motion import Pyramid, build_pyramid, estimate_motion, plan_grid
from crispseg.utils.parallel import map_parallel
from crispseg.utils.types import Shape

HISTORY = 6
"""The number of past frames that vote."""
_ROWS_PER_PART = 16
_MIN_SPECK_CELLS = 12


class TemporalFilter:
    """Filters frames of one size. A frame is pushed, and popped after at most `lookahead` more frames are pushed.

    Labels are the codes of `kernels.temporal_vote`. The memory is allocated once.
    """

    def __init__(self, shape: Shape, lookahead: int, thread_count: int) -> None:
        self.shape, self._lookahead, self._thread_count = shape, lookahead, thread_count
        self._cell_size, grid_shape = plan_grid(shape)
        slot_count = HISTORY + 1 + lookahead
        self._codes = np.empty((slot_count, *shape), np.int32)
        self._colors = np.empty((slot_count, *shape, 3), np.uint8)
        self._blocks = np.empty((slot_count, *grid_shape), np.int32)
        self._flows = np.empty((slot_count, 2, *grid_shape, 2), np.float32)
        self._consistencies = np.empty((slot_count, 2, *grid_shape), np.float32)
        self._is_shot_start = np.zeros(slot_count, bool)
        self._previous_output = np.empty(shape, np.int32)
        self._previous_pyramid: Pyramid | None = None
        self._pushed_count = self._popped_count = 0

    def push_frame(self, colors: NDArray[np.uint8], codes: NDArray[np.int32]) -> bool:
        """Copy a frame's (H, W, 3) `colors` and its `codes`. Return whether a scene cut precedes it."""
        slot = self._pushed_count % len(self._codes)
        self._colors[slot], self._codes[slot] = colors, codes
        summarize_blocks(self._codes[slot], self._cell_size, self._blocks[slot])
        pyramid, is_scene_cut = build_pyramid(self._colors[slot]), False
        if self._previous_pyramid is not None:
            motion = estimate_motion(pyramid, self._previous_pyramid, self._thread_count)
            self._flows[slot, 0], self._flows[slot - 1, 1] = motion.flows
            self._consistencies[slot, 0], self._consistencies[slot - 1, 1] = motion.consistencies
            is_scene_cut = motion.is_scene_cut
        self._is_shot_start[slot] = is_scene_cut or self._previous_pyramid is None
        self._previous_pyramid, self._pushed_count = pyramid, self._pushed_count + 1
        return is_scene_cut

    def pop_frame(self, own_weight: float) -> NDArray[np.int32]:
        """Return the filtered codes of the oldest pushed frame, whose own label votes with `own_weight`.

        The next call reads the returned array, so the caller must not modify it.
        """
        slots, center = self._find_window()
        codes = self._codes[slots[center]]
        output, is_clear = codes.copy(), np.ones(self.shape, bool)
        row_count = self._blocks.shape[1]

        def vote_on_part(part: int) -> None:
            rows = part * _ROWS_PER_PART, min((part + 1) * _ROWS_PER_PART, row_count)
            window = self._codes, self._colors, self._blocks, self._flows, self._consistencies, slots, center
            vote_labels(*window, self._cell_size, own_weight, self._previous_output, rows, output, is_clear)

        map_parallel(vote_on_part, ceil(row_count / _ROWS_PER_PART), self._thread_count)
        # One pixel with a clear majority is enough evidence, so that small objects survive.
        min_area = float(_MIN_SPECK_CELLS * self._cell_size**2)
        remove_weak_components(output, is_clear * np.float32(min_area), codes, min_area, 1.0)
        self._previous_output, self._popped_count = output, self._popped_count + 1
        return output

    def set_previous_output(self, codes: NDArray[np.int32]) -> None:
        """Replace the result of the last `pop_frame`, whose labels the next frame tends to keep."""
        self._previous_output = codes

    def _find_window(self) -> tuple[NDArray[np.int64], int]:
        """Return the slots of the frames of one shot around the oldest pushed frame, and its position among them."""
        index, slot_count = self._popped_count, len(self._codes)
        first = last = index
        while first > index - HISTORY and not self._is_shot_start[first % slot_count]:
            first -= 1
        while last + 1 < self._pushed_count and not self._is_shot_start[(last + 1) % slot_count]:
            last += 1
        return np.arange(first, last + 1) % slot_count, index - first
