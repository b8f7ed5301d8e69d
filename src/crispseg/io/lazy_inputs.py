"""An image and its scores as lazy arrays with resolved axes: the common form of files and tiled arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from crispseg.core.axes import drop_color_axis, has_batch_axis, resolve_layout
from crispseg.core.detections import Detections
from crispseg.core.hard_labels import UnknownLabel
from crispseg.core.layout import MAX_PHOTO_CHANNELS
from crispseg.core.letterbox import Letterbox
from crispseg.core.limits import MAX_CHANNELS, MAX_LABELS, MAX_RASTER_PIXELS, check_limit
from crispseg.core.scores import ScoreKind
from crispseg.core.value_range import ValueRange
from crispseg.io.lazy_array import LazyArray, read_optional_window, sample_indices
from crispseg.io.scores import mask_scores
from crispseg.utils.types import Axis, Shape, Window

_SAMPLE_SIZE = 128
_OPTION_NAMES = ("spacing", "value_range", "unknown", "num_labels", "detections", "letterbox", "check_alignment")


@dataclass(frozen=True)
class LazyInputs:
    """The input arguments of `refine`, not yet read."""

    image: LazyArray
    """With its channels last, if it has any."""
    kind: ScoreKind
    scores: LazyArray
    """With the label axis first, if there is more than one plane."""
    shape: Shape
    """The spatial shape of `image`."""
    nodata: LazyArray | None = None
    """The nodata pixels of the image."""
    score_nodata: LazyArray | None = None
    """The nodata cells of the scores."""
    spacing: Sequence[float] | None = None
    value_range: Sequence[float] | ValueRange | None = None
    unknown: UnknownLabel = "auto"
    num_labels: int | None = None
    detections: Detections | None = None
    guide: LazyArray | None = None
    """(K, *shape) features."""
    letterbox: Letterbox = None
    check_alignment: bool = True

    @property
    def scores_shape(self) -> Shape:
        return self.scores.shape[-len(self.shape) :]

    @property
    def channel_axis(self) -> int | None:
        return -1 if self.image.ndim > len(self.shape) else None

    @property
    def label_axis(self) -> int | None:
        return 0 if self.scores.ndim > len(self.shape) else None

    @property
    def channel_count(self) -> int:
        return 1 if self.channel_axis is None else self.image.shape[-1]

    @property
    def plane_count(self) -> int:
        return 1 if self.label_axis is None else self.scores.shape[0]

    def read_score_values(self, cells: Window) -> np.ndarray:
        """Read a spatial window of the scores, as a masked array if it has nodata cells."""
        values = self.scores[cells if self.label_axis is None else (slice(None), *cells)]
        return mask_scores(values, read_optional_window(self.score_nodata, cells))

    def read_refine_arguments(self) -> dict[str, Any]:
        """Read everything, as keyword arguments for `refine` or `prepare_inputs`."""
        arguments = {
            "image": self.image[()],
            self.kind: self.read_score_values(()),
            "channel_axis": self.channel_axis,
            "label_axis": self.label_axis,
            "nodata": read_optional_window(self.nodata),
            "guide": read_optional_window(self.guide),
            **{name: getattr(self, name) for name in _OPTION_NAMES},
        }
        # None is the default of the other arguments.
        return {
            name: value for name, value in arguments.items() if value is not None or name.endswith(("axis", "unknown"))
        }


def arrange_axes(
    image: LazyArray,
    kind: ScoreKind,
    scores: LazyArray,
    *,
    channel_axis: Axis,
    label_axis: Axis,
    spacing: Sequence[float] | None,
    any_aspect_ratio: bool,
) -> tuple[LazyArray, LazyArray, Shape]:
    """Resolve the axes as `prepare_inputs` does. Return the `image`, `scores` and `shape` of `LazyInputs`."""
    rank = int(np.size(spacing)) if np.ndim(spacing) and np.size(spacing) in (2, 3) else None  # type: ignore[arg-type]
    if channel_axis == "auto" and has_batch_axis(image.shape, scores.shape, kind, rank):
        image = image.drop_axis(0)
    if label_axis == "auto" and channel_axis is not None and rank != 3:
        scores = _drop_color_axis(scores, kind, image)
    if (
        label_axis == "auto"
        and scores.ndim > 3
        and scores.shape[0] == 1
        and (scores.ndim > 4 or channel_axis is not None)
    ):
        scores = scores.drop_axis(0)  # A batch of one, which indexing would read in full.
    axes: dict[str, Any] = {"channel_axis": channel_axis, "label_axis": label_axis, "rank": rank}
    layout = resolve_layout(image, kind, scores, any_aspect_ratio=any_aspect_ratio, **axes)  # type: ignore[arg-type]
    check_limit(prod(layout.shape), MAX_RASTER_PIXELS, "pixels", "Split the raster up.")
    scores = scores.drop_axis(0) if layout.batched else scores
    if layout.channel_axis is not None:
        image = image.moveaxis(layout.channel_axis, -1)
        check_limit(image.shape[-1], MAX_CHANNELS, "channels", "Reduce them first, or check the order of the axes.")
    if layout.label_axis is not None:
        scores = scores.moveaxis(layout.label_axis, 0)
        check_limit(scores.shape[0], MAX_LABELS, "labels", "Check the order of the axes, or merge some classes.")
        scores = scores.drop_axis(0) if scores.shape[0] == 1 else scores
    return image, scores, layout.shape


def _drop_color_axis(scores: LazyArray, kind: ScoreKind, image: LazyArray) -> LazyArray:
    """Apply `drop_color_axis`. The scores are read in full only if a sample shows that they are a color image."""
    channel_count = scores.shape[-1 if scores.shape[-1] <= MAX_PHOTO_CHANNELS else 0]
    may_be_color = channel_count == 4 or kind == "labels" or scores.dtype == np.uint8
    if kind == "logits" or scores.ndim != 3 or not (may_be_color and 1 < channel_count <= MAX_PHOTO_CHANNELS):
        return scores
    score_sample, image_sample = (
        array.read_indices([sample_indices(size, min(size, _SAMPLE_SIZE)) for size in array.shape])
        for array in (scores, image)
    )
    if drop_color_axis(score_sample, kind, image_sample).ndim == 3:
        return scores
    return LazyArray.from_array(drop_color_axis(scores[()], kind, image_sample))
