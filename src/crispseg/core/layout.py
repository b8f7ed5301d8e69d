"""Inference of the spatial, channel and label axes of an image and its scores from their shapes."""

from collections.abc import Iterator
from functools import lru_cache
from math import log
from numbers import Integral
from typing import NamedTuple

from crispseg.core.arrays import DeviceArray, get_namespace
from crispseg.utils.errors import InputError
from crispseg.utils.types import Axis, Shape

MAX_PHOTO_CHANNELS = 4

_MAX_TYPICAL_CHANNELS = 16
_MAX_ASPECT_ERROR = log(1.4)
_NEGLIGIBLE_ASPECT_ERROR = 0.02


class Layout(NamedTuple):
    """The roles of the axes of an image and its scores."""

    shape: Shape
    """The image's spatial shape."""
    channel_axis: int | None
    label_axis: int | None
    """The index after a batch axis is dropped, or None for a label map or a sigmoid without that axis."""
    scores_shape: Shape
    """The scores' spatial shape."""
    batched: bool
    """Whether the scores have a leading batch axis of length 1."""

    def extract_planes(self, scores: DeviceArray) -> DeviceArray:
        """Return a view of `scores` with shape (planes, *scores_shape)."""
        scores = scores[0] if self.batched else scores
        if self.label_axis == 0:
            return scores
        return scores[None] if self.label_axis is None else get_namespace(scores).moveaxis(scores, self.label_axis, 0)


def infer_layout(
    image_shape: Shape,
    scores_shape: Shape,
    *,
    is_labels: bool = False,
    channel_axis: Axis = "auto",
    label_axis: Axis = "auto",
    rank: int | None = None,
    any_aspect_ratio: bool = False,
) -> Layout:
    """Match the two shapes. Scores of the image's size take precedence, then channels last and labels first.

    `rank` is the number of spatial axes, if it is known. Pass `any_aspect_ratio` if the caller has stated how the
    scores map to the image, as `letterbox` does.
    """
    for name, axis in (("channel_axis", channel_axis), ("label_axis", label_axis)):
        if not (axis is None or isinstance(axis, str | int | Integral)):
            raise InputError(f'{name}= must be "auto", None or an integer, but it is {axis!r}.', parameter=name)
    return _match_shapes(
        tuple(image_shape), tuple(scores_shape), is_labels, channel_axis, label_axis, rank, any_aspect_ratio
    )


@lru_cache(maxsize=256)
def _match_shapes(
    image_shape: Shape,
    scores_shape: Shape,
    is_labels: bool,
    channel_axis: Axis,
    label_axis: Axis,
    rank: int | None,
    any_aspect_ratio: bool,
) -> Layout:
    if channel_axis == "auto":
        _check_not_channels_first_batch(image_shape, scores_shape)
    candidates = [
        layout
        for layout in _list_candidate_layouts(image_shape, scores_shape, channel_axis, label_axis, is_labels)
        if len(layout.shape) == len(layout.scores_shape) and len(layout.shape) in ((rank,) if rank else (2, 3))
    ]
    if exact_layouts := [layout for layout in candidates if layout.shape == layout.scores_shape]:
        return _select_exact_layout(exact_layouts, image_shape, is_labels)
    # A spatial axis that is as short as a photo's channel axis is the last resort.
    candidates = [layout for layout in candidates if min(layout.shape) > MAX_PHOTO_CHANNELS] or candidates
    candidates.sort(key=lambda layout: _compute_layout_penalty(layout, image_shape))
    matching = [layout for layout in candidates if _has_plausible_aspect_ratio(layout)]
    if not matching and any_aspect_ratio:
        matching = sorted(candidates, key=lambda layout: min(layout.scores_shape) <= MAX_PHOTO_CHANNELS)
    if not matching:
        raise _create_mismatch_error(image_shape, scores_shape, candidates, is_labels, rank)
    if label_axis == "auto":
        _check_not_frame_scores(matching[0], image_shape, scores_shape)
    return matching[0]


def compute_aspect_error(shape: Shape, scores_shape: Shape) -> float:
    """Return the log ratio of the strides of the last two axes, less what rounding the scores' size explains."""
    (height, width), (row_count, column_count) = shape[-2:], scores_shape[-2:]
    rounding_error = log(1 + 1 / min(row_count, column_count))
    return max(0.0, abs(log(height * column_count / (width * row_count))) - rounding_error)


def create_batch_error(image_shape: Shape, scores_shape: Shape, volume_fix: str) -> InputError:
    """Return the error for a batch of images that also fits as one volume."""
    return InputError(
        f"An image of shape {image_shape} with scores of shape {scores_shape} looks like a batch of {image_shape[0]}. "
        f"Pass it to crispseg.refine_batch, or refine one image at a time. If it is one volume, pass {volume_fix}.",
        parameter=("channel_axis", "label_axis", "spacing"),
    )


def _list_candidate_layouts(
    image_shape: Shape, scores_shape: Shape, channel_axis: Axis, label_axis: Axis, is_labels: bool
) -> Iterator[Layout]:
    for batched in (False, True) if len(scores_shape) > 3 and scores_shape[0] == 1 else (False,):
        unbatched_shape = scores_shape[batched:]
        unbatched_axis = label_axis - 1 if batched and isinstance(label_axis, int) and label_axis > 0 else label_axis
        for image_axis in _list_candidate_axes(channel_axis, image_shape, "channel_axis", (-1, None, 0)):
            for scores_axis in _list_candidate_axes(unbatched_axis, unbatched_shape, "label_axis", (0, -1, None)):
                if not (is_labels and scores_axis is not None and unbatched_shape[scores_axis] > 1):
                    shape, cell_shape = _drop_axis(image_shape, image_axis), _drop_axis(unbatched_shape, scores_axis)
                    yield Layout(shape, image_axis, scores_axis, cell_shape, batched)


def _list_candidate_axes(
    axis: Axis, shape: Shape, name: str, auto_axes: tuple[int | None, ...]
) -> tuple[int | None, ...]:
    if isinstance(axis, str) and axis == "auto":
        return auto_axes if shape else ()
    if axis is not None and not (isinstance(axis, Integral) and -len(shape) <= axis < len(shape)):
        raise InputError(
            f'{name}= must be "auto", None or an axis of shape {shape}, but it is {axis!r}.', parameter=name
        )
    return (axis,)


def _drop_axis(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else tuple(size for index, size in enumerate(shape) if index != axis % len(shape))


def _count_channels(layout: Layout, image_shape: Shape) -> int:
    return 1 if layout.channel_axis is None else image_shape[layout.channel_axis]


def _select_exact_layout(layouts: list[Layout], image_shape: Shape, is_labels: bool) -> Layout:
    """Select among exact fits. Two arrays of one 3-D shape may be a 2-D image with as many labels as channels."""
    image_layouts = [layout for layout in layouts if len(layout.shape) == 2]
    volume_layouts = [layout for layout in layouts if len(layout.shape) == 3]
    if not (image_layouts and volume_layouts):
        return min(layouts, key=lambda layout: max(_count_channels(layout, image_shape), MAX_PHOTO_CHANNELS))
    for layout in image_layouts:
        if _count_channels(layout, image_shape) <= MAX_PHOTO_CHANNELS:
            return layout
    if is_labels or volume_layouts[0].label_axis is not None or image_shape[-1] > _MAX_TYPICAL_CHANNELS:
        return volume_layouts[0]
    raise InputError(
        f"The image and the scores both have shape {image_shape}. Pass channel_axis=-1 if this is a 2-D image with "
        f"{image_shape[-1]} channels and as many labels, or channel_axis=None for a volume with one score per voxel.",
        parameter="channel_axis",
    )


def _compute_layout_penalty(layout: Layout, image_shape: Shape) -> tuple[bool, bool, int, float]:
    """Return the sort key of a layout whose scores need resizing. The most plausible layout sorts first."""
    rank, aspect_error = len(layout.shape), compute_aspect_error(layout.shape, layout.scores_shape)
    is_unusual = _count_channels(layout, image_shape) > _MAX_TYPICAL_CHANNELS or (
        rank == 3 and not _has_uniform_stride(layout)
    )
    is_fitting = _is_square(layout) or aspect_error < _NEGLIGIBLE_ASPECT_ERROR
    return _exceeds_image(layout), is_unusual, rank, aspect_error * (not is_fitting)


def _is_square(layout: Layout) -> bool:
    """Whether the scores are square. Many networks resize any image to a square."""
    return layout.scores_shape[-1] == layout.scores_shape[-2]


def _exceeds_image(layout: Layout) -> bool:
    return any(cell_count > size for cell_count, size in zip(layout.scores_shape, layout.shape, strict=True))


def _has_plausible_aspect_ratio(layout: Layout) -> bool:
    if _exceeds_image(layout) and min(*layout.shape, *layout.scores_shape) <= MAX_PHOTO_CHANNELS:
        return False
    if len(layout.shape) == 3 and _exceeds_image(layout) and not _has_uniform_stride(layout):
        # Otherwise the axes of a volume in reversed order would fit.
        return layout.scores_shape[0] == layout.shape[0] and _is_square(layout)
    aspect_error = compute_aspect_error(layout.shape, layout.scores_shape)
    return _is_square(layout) or aspect_error <= min(_MAX_ASPECT_ERROR, _compute_transposed_aspect_error(layout))


def _has_uniform_stride(layout: Layout) -> bool:
    """Whether one stride, to within one cell, maps the image's size to the scores' size on every axis."""
    sizes = list(zip(layout.shape, layout.scores_shape, strict=True))
    return max((count - 1) / size for size, count in sizes) < min((count + 1) / size for size, count in sizes)


def _compute_transposed_aspect_error(layout: Layout) -> float:
    return compute_aspect_error(layout.shape, layout.scores_shape[-2:][::-1])


def _check_not_channels_first_batch(image_shape: Shape, scores_shape: Shape) -> None:
    """Refuse a (B, C, H, W) batch, which also fits as a volume with B channels and a depth of C."""
    has_batch_axis = len(image_shape) == 4 and len(scores_shape) > 2 and image_shape[0] == scores_shape[0] > 1
    if has_batch_axis and image_shape[1] <= MAX_PHOTO_CHANNELS < image_shape[3]:
        raise create_batch_error(image_shape, scores_shape, "channel_axis=0")


def _check_not_frame_scores(layout: Layout, image_shape: Shape, scores_shape: Shape) -> None:
    """Refuse (B, L, h, w) scores of B frames, which also fit as a coarse volume with B labels and a depth of L."""
    is_labels_first_volume = len(layout.shape) == 3 and layout.label_axis == 0 and not layout.batched
    if is_labels_first_volume and 1 < layout.shape[0] == scores_shape[0] != layout.scores_shape[0]:
        raise create_batch_error(image_shape, scores_shape, "its label_axis=")


def _create_mismatch_error(
    image_shape: Shape, scores_shape: Shape, candidates: list[Layout], is_labels: bool, rank: int | None
) -> InputError:
    name = "labels" if is_labels else "scores"
    problem = f"The {name} have shape {scores_shape}, which does not fit an image of shape {image_shape}"
    problem += f" with a spacing for {rank} axes" if rank else ""
    if len(scores_shape) == 4 and scores_shape[0] > 1 == scores_shape[1]:
        return InputError(
            f"{problem}. If these are {scores_shape[0]} instance masks, as Mask R-CNN returns them, they are "
            "independent planes without a background: pass them to refine_instances (crispseg refine-instances)."
        )
    if len(image_shape) > 3 and image_shape[0] == scores_shape[0] > 1:
        return create_batch_error(image_shape, scores_shape, "its channel_axis= and label_axis=")
    for layout in candidates:
        aspect_error = compute_aspect_error(layout.shape, layout.scores_shape)
        if _compute_transposed_aspect_error(layout) < min(0.1, aspect_error):
            return InputError(f"{problem}: height and width seem to be swapped. Transpose the {name} or the image.")
    expected = "(H, W)" if is_labels else "(L, H, W), (H, W, L) or (H, W)"
    return InputError(
        f"{problem}. Expected an image (H, W[, C]) with {name} {expected}, or the same with a depth axis. The {name} "
        "may have another size if they are square or keep the image's aspect ratio; otherwise state how they map to "
        "the image with letterbox=. Name the axes with channel_axis= and label_axis=.",
        parameter=("letterbox", "channel_axis", "label_axis"),
    )
