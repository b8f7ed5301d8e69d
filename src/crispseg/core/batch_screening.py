"""The orientation check of many small images at once, where the cost of each NumPy call would dominate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from crispseg.core.interpretation import screen_batch
from crispseg.core.layout import MAX_PHOTO_CHANNELS, infer_layout
from crispseg.core.scores import ScoreKind
from crispseg.utils.errors import InputError

_MAX_VALUE_COUNT = 1 << 16
"""Stacking a larger array costs more than it saves."""
_CHUNK_SIZE = 64
_AFFECTING_OPTIONS = {"check_alignment", "channel_axis", "label_axis", "letterbox", "nodata", "spacing", "value_range"}


def find_aligned_images(
    images: Sequence[object], scores: Sequence[object], kind: ScoreKind, options: Mapping[str, object]
) -> set[int]:
    """Return the indices of images that are certain to pass the orientation check with these `options` of `refine`."""
    groups: dict[object, list[tuple[int, np.ndarray, np.ndarray]]] = defaultdict(list)
    for index, (image, array) in enumerate(zip(images, scores, strict=True)):
        if (
            type(image) is np.ndarray
            and type(array) is np.ndarray
            and 0 < max(image.size, array.size) <= _MAX_VALUE_COUNT
        ):
            groups[image.shape, image.dtype, array.shape, array.dtype].append((index, image, array))
    aligned: set[int] = set()
    for entries in groups.values() if _AFFECTING_OPTIONS.isdisjoint(options) else ():
        for start in range(0, len(entries) - 1, _CHUNK_SIZE):
            indices, image_group, score_group = zip(*entries[start : start + _CHUNK_SIZE], strict=True)
            with suppress(InputError):  # `refine` reports it for the image.
                is_aligned = _screen_stacks(np.stack(image_group), np.stack(score_group), kind)
                aligned.update(np.compress(is_aligned, indices).tolist())
    return aligned


def _screen_stacks(images: np.ndarray, scores: np.ndarray, kind: ScoreKind) -> np.ndarray:
    """Run `screen_batch` if the shapes alone determine the axes, as they do for a photo and scores of its size."""
    is_numeric = all(array.size and array.dtype.kind in "buif" for array in (images, scores))
    layout = infer_layout(images.shape[1:], scores.shape[1:], is_labels=kind == "labels")
    is_photo = len(layout.shape) == 2 and images[0].size <= MAX_PHOTO_CHANNELS * prod(layout.shape)
    if not (is_numeric and is_photo and layout.shape == layout.scores_shape) or layout.batched:
        return np.zeros(len(images), bool)
    return screen_batch(_move_axis(images, layout.channel_axis, -1), _move_axis(scores, layout.label_axis, 1), kind)


def _move_axis(stack: np.ndarray, axis: int | None, destination: int) -> np.ndarray:
    """Move the `axis` of the entries of `stack`, or insert one."""
    return np.expand_dims(stack, destination) if axis is None else np.moveaxis(stack, axis + (axis >= 0), destination)
