"""Resolution of the axes of in-memory inputs, from their values where their shapes are ambiguous."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import DeviceArray, get_namespace, is_tensor, to_numeric_array
from crispseg.core.grid_sampling import create_grid_indices, read_grid
from crispseg.core.layout import MAX_PHOTO_CHANNELS, Layout, create_batch_error, infer_layout
from crispseg.core.mask_images import is_cutout, is_gray, select_gray_channel
from crispseg.utils.errors import InputError
from crispseg.utils.types import Axis, Shape


def has_batch_axis(image_shape: Shape, scores_shape: Shape, kind: str, rank: int | None) -> bool:
    """Whether the image is a batch of one: (1, C, H, W), (1, H, W, C), or the same with a depth axis."""
    if len(image_shape) not in (4, 5) or image_shape[0] != 1:
        return False
    # Without its first axis, a volume with these scores would be no deeper than a photo's channel axis.
    has_volume_scores = kind != "labels" and len(scores_shape) >= 4 and scores_shape[0] > 1 < scores_shape[1]
    has_photo_channels = min(image_shape[1], image_shape[3]) <= MAX_PHOTO_CHANNELS
    return len(image_shape) == 5 or (has_photo_channels and rank != 3 and not has_volume_scores)


def drop_color_axis(scores: DeviceArray, kind: str, image: NDArray[Any]) -> DeviceArray:
    """Drop the leading axes of length 1 of a 2-D image's scores, and reduce a color image of a mask to one plane.

    That plane is the alpha channel of a cutout, or one channel of a gray mask as `cv2.imread` returns it.
    """
    is_2d = image.ndim == 2 or (image.ndim == 3 and min(image.shape[::2]) <= MAX_PHOTO_CHANNELS)
    if is_2d and image.shape[:-2] != (1,):  # Otherwise the image may be a volume with one slice.
        while scores.ndim > 3 and 1 in scores.shape[:-2]:
            scores = scores[*(slice(None),) * scores.shape.index(1), 0]
    if not is_2d or scores.ndim != 3 or (kind == "logits" and scores.dtype != np.uint8):
        return scores
    is_channels_last = scores.shape[-1] <= MAX_PHOTO_CHANNELS
    channels = get_namespace(scores).moveaxis(scores, -1, 0) if is_channels_last else scores
    if 1 < len(channels) <= MAX_PHOTO_CHANNELS and (mask := _select_mask_channel(channels, kind, image)) is not None:
        return mask
    if kind == "labels" and len(channels) > 1:
        raise InputError(
            f"labels= must hold one id for each pixel, but its shape is {scores.shape}. Convert a color mask to ids "
            "with np.unique(mask.reshape(-1, 3), axis=0, return_inverse=True). Pass a stack of binary masks to "
            "refine_instances. If the image is a thin volume, pass channel_axis=None.",
            parameter=("labels", "channel_axis"),
        )
    return scores


def resolve_layout(
    image: NDArray[Any],
    kind: str,
    scores: DeviceArray,
    *,
    channel_axis: Axis,
    label_axis: Axis,
    rank: int | None,
    any_aspect_ratio: bool,
) -> Layout:
    """Run `infer_layout`, and let the values of `scores` decide where several layouts fit the shapes."""
    is_ambiguous = kind == "probs" and image.ndim == 3 and image.shape == scores.shape
    if is_ambiguous and (channel_axis, rank) == ("auto", None) and image.shape[-1] > MAX_PHOTO_CHANNELS:
        # A 2-D image with as many labels as channels, or a volume with a sigmoid? Only the former sums to 1.
        samples = {-1: scores[::7, ::7], 0: scores[:, ::7, ::7]}
        sums = {axis: to_numeric_array(sample, kind).sum(axis=axis, dtype=float) for axis, sample in samples.items()}
        channel_axis = next((axis for axis in sums if np.allclose(sums[axis], 1, atol=0.01)), channel_axis)
    match_shapes = partial(
        infer_layout,
        image.shape,
        is_labels=kind == "labels",
        channel_axis=channel_axis,
        rank=rank,
        any_aspect_ratio=any_aspect_ratio,
    )
    layout = match_shapes(scores.shape, label_axis=label_axis)
    is_color_stack = image.ndim == 4 and layout.channel_axis == -1 and image.shape[-1] <= MAX_PHOTO_CHANNELS
    may_be_batch = is_color_stack and (channel_axis, rank) == ("auto", None) and scores.shape[0] == image.shape[0] > 1
    # Consecutive RGB video frames are as similar as the slices of a volume, so only a leading label axis tells.
    may_be_video = image.shape[-1] == 3 and layout.label_axis != 0
    if may_be_batch and (may_be_video or not _are_adjacent_slices(image)):
        raise create_batch_error(image.shape, tuple(scores.shape), "channel_axis=-1 or its spacing=")
    if label_axis == "auto" and layout.label_axis is not None and layout.scores_shape != layout.shape:
        # By chance, coarse scores may fit with their label axis at either end.
        unbatched = scores[0] if layout.batched else scores
        if _is_spatial_axis(unbatched, layout.label_axis):
            with suppress(InputError):
                other = match_shapes(unbatched.shape, label_axis=-1 - layout.label_axis)
                return other._replace(batched=layout.batched) if other.shape == layout.shape else layout
    return layout


def infer_point_layout(point_count: int, kind: str, scores_shape: Shape, label_axis: Axis) -> Layout:
    """Find the label axis of the scores of `point_count` points."""
    shape = (point_count,)
    if scores_shape == shape:
        return Layout(shape, -1, None, shape, False)
    for axis in (0, 1) if label_axis == "auto" else (label_axis,):
        is_fitting = len(scores_shape) == 2 and axis in (0, 1, -1, -2) and scores_shape[1 - axis % 2] == point_count
        if is_fitting and (kind != "labels" or np.prod(scores_shape) == point_count):
            return Layout(shape, -1, axis, shape, False)
    expected = "(N,)" if kind == "labels" else "(L, N), (N, L) or (N,)"
    raise InputError(
        f"There are N = {point_count} points, so {kind} must be {expected}, but its shape is {scores_shape}."
    )


def _select_mask_channel(channels: DeviceArray, kind: str, image: NDArray[Any]) -> DeviceArray:
    """Return the mask of (C, h, w) `channels` that are a color image, or None if they are score planes."""
    is_float = is_tensor(channels) or channels.dtype.kind == "f"
    if len(channels) == 2 and channels.dtype != np.uint8:
        return None
    if is_float and kind != "labels" and len(channels) > 2:
        # Class probabilities sum to 1, which a sample shows. Equal ones are not a gray image either.
        sums = read_grid(channels, create_grid_indices(channels.shape[1:], 16), 1).sum(axis=0, dtype=float)
        if not (np.abs(sums - 1) > 0.05).any():
            return None
    pixels = np.moveaxis(to_numeric_array(channels, kind), 0, -1)
    is_channels_first = image.ndim == 3 and image.shape[-1] > MAX_PHOTO_CHANNELS
    colors = get_namespace(image).moveaxis(image, 0, -1) if is_channels_first else image.reshape(*image.shape[:2], -1)
    if is_cutout(pixels, colors):
        alpha = channels[-1]
        if kind == "labels":
            return (alpha > alpha.max() / 2) * alpha.max()
        return alpha / 255 if alpha.max() > 2 and alpha.dtype not in (np.uint8, np.uint16) else alpha
    if kind == "labels":
        return channels[0] if is_gray(pixels) or select_gray_channel(pixels) is not None else None
    gray = select_gray_channel(pixels)
    return channels[0] if gray is not None and (not is_float or gray.min() < gray.max()) else None


def _are_adjacent_slices(image: NDArray[Any]) -> bool:
    """Whether consecutive (H, W, C) slices differ far less than distant parts of one slice do, as in a volume."""
    grid = read_grid(image, [np.arange(image.shape[0]), *create_grid_indices(image.shape[1:3], 32)]).astype(np.float64)
    with np.errstate(invalid="ignore"):
        differences = (np.diff(grid, axis=0), grid - np.roll(grid, [size // 4 for size in grid.shape[1:3]], (1, 2)))
        between_slices, within_slices = (np.square(d[np.isfinite(d)]).sum() / d.size for d in differences)
    return bool(between_slices <= 0.25 * within_slices)


def _is_spatial_axis(scores: DeviceArray, axis: int) -> bool:
    """Whether `scores` change far less along `axis`, the first or the last, than along the opposite axis."""
    section = to_numeric_array(scores[:, *(size // 2 for size in scores.shape[1:-1])], "scores").astype(np.float64)
    if min(section.shape) < 2:
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        return bool(2 * np.abs(np.diff(section, axis=axis)).mean() < np.abs(np.diff(section, axis=-1 - axis)).mean())
