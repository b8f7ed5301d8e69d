"""A raster's image and scores, from which any window can be prepared for inference."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, override

import numpy as np

from crispseg.core.auxiliary_inputs import attach_auxiliary_inputs
from crispseg.core.detections import check_detections
from crispseg.core.guide_image import GuideImage, prepare_image
from crispseg.core.hard_labels import HardLabels, prepare_hard_labels
from crispseg.core.inputs import PreparedInputs
from crispseg.core.interpretation import interpret_scores
from crispseg.core.layout import Layout
from crispseg.core.nodata import compute_nodata_mask
from crispseg.core.scores import ScoreKind, Scores, SoftScores, convert_to_soft_scores, prepare_scores
from crispseg.core.value_range import infer_value_range_from_blocks
from crispseg.crf.auxiliary_inputs import list_unused_model_outputs
from crispseg.crf.parsing import CRFSpec
from crispseg.io.lazy_array import LazyArray, get_window_shape, iterate_windows, read_optional_window
from crispseg.io.lazy_inputs import LazyInputs, arrange_axes
from crispseg.io.nodata import merge_masks
from crispseg.io.resampling import resample_array, resize_nearest
from crispseg.io.rough_masks import find_unique_values
from crispseg.refinement.unary import find_source_cells
from crispseg.tiling.scratch import ScratchSpace
from crispseg.utils.errors import InputError
from crispseg.utils.types import Axis, Shape, Window

_CHUNK_VALUE_COUNT = 1 << 21
_MAX_2D_CHANNELS = 16
"""An array whose three axes are all longer than this is cached as a volume."""


@dataclass(frozen=True)
class RasterSource(LazyInputs):
    """What `refine` infers from all pixels is inferred once for all tiles, by `resolve_global_statistics`."""

    confidence: float = 0.7
    one_hot: bool = True
    ids: np.ndarray | None = None
    """The ids of hard labels, once `with_ids` has found them."""
    has_probs_output: bool = False
    """Whether the refined probabilities are kept, and not only the labels."""

    @classmethod
    def open(
        cls,
        image: LazyArray,
        kind: ScoreKind,
        scores: LazyArray,
        scratch: ScratchSpace,
        *,
        channel_axis: Axis,
        label_axis: Axis,
        nodata: Any = None,
        **options: Any,
    ) -> Self:
        """Resolve the axes of two arrays, and make every window of them cheap to read. `options` are fields."""
        is_volume = image.ndim > 3 or (
            image.ndim == 3 and (channel_axis is None or min(image.shape) > _MAX_2D_CHANNELS)
        )
        image, scores = scratch.cache_array(image, is_volume), scratch.cache_array(scores, is_volume)
        image, scores, shape = arrange_axes(
            image,
            kind,
            scores,
            channel_axis=channel_axis,
            label_axis=label_axis,
            spacing=options.get("spacing"),
            any_aspect_ratio=options.get("letterbox") is not None,
        )
        return cls(image, kind, scores, shape, _create_nodata_mask(image, shape, nodata), **options)

    @classmethod
    def from_inputs(cls, inputs: LazyInputs, crf: CRFSpec, *, confidence: float) -> Self:
        """Wrap the arrays of `open_inputs`, without the saved model outputs that `crf` has no term for."""
        fields: dict[str, Any] = vars(inputs) | dict.fromkeys(list_unused_model_outputs(crf))
        return cls(**fields, confidence=confidence)

    def with_detections(self, detections: object) -> Self:
        if (checked := check_detections(detections)) is not None:
            checked.check_image(self.shape)
        return replace(self, detections=checked)

    @property
    def label_count(self) -> int:
        """The number of labels. For hard labels, call `with_ids` first."""
        return len(self.ids) if self.ids is not None else self.num_labels or max(2, self.plane_count)

    @override
    def read_refine_arguments(self) -> dict[str, Any]:
        return super().read_refine_arguments() | {"confidence": self.confidence, "one_hot": self.one_hot}

    def open_output_nodata(self) -> LazyArray | None:
        """Return the pixels where the image or the scores are nodata, or None if neither declares any."""
        source = self if self.score_nodata is None or self.letterbox == "stretch" else self._interpret_scores()
        return merge_masks(self.nodata, source.score_nodata and resize_nearest(source.score_nodata, self.shape))

    def read_inputs(self, window: Window) -> PreparedInputs:
        """Read and prepare one window. Coarse scores stay coarse."""
        guide_image = self.read_guide_image(window)
        with _add_window_to_errors(window):
            guide_image = attach_auxiliary_inputs(
                guide_image,
                detections=None if self.detections is None else self.detections.crop(window),
                guide=read_optional_window(self.guide, (slice(None), *window)),
            )
            if self.scores_shape == self.shape:
                return PreparedInputs(guide_image, self.read_score_window(window, guide_image.valid))
            return PreparedInputs(guide_image, self._read_coarse_scores(window))

    def read_guide_image(self, window: Window) -> GuideImage:
        with _add_window_to_errors(window):
            return prepare_image(
                self.image[window],
                get_window_shape(window),
                self.channel_axis,
                spacing=self.spacing,
                value_range=self.value_range,
                nodata=read_optional_window(self.nodata, window),
                origin=[axis_slice.start for axis_slice in window],
            )

    def read_score_window(self, cells: Window, valid: np.ndarray | None = None) -> Scores:
        """Read and prepare a window of the scores at their own resolution."""
        values, shape = self.read_score_values(cells), get_window_shape(cells)
        if self.ids is not None:
            unknown = None if isinstance(self.unknown, str) else self.unknown
            return HardLabels(_find_id_indices(values, self.ids), self.ids, self.confidence, unknown)
        options: dict[str, Any] = {
            name: getattr(self, name) for name in ("unknown", "num_labels", "confidence", "one_hot")
        }
        return prepare_scores(
            self.kind, values, Layout(shape, None, self.label_axis, shape, False), valid=valid, **options
        )

    def _read_coarse_scores(self, window: Window) -> SoftScores:
        cells, interpolation = find_source_cells(self.scores_shape, self.shape, window)
        scores = self.read_score_window(cells)
        soft_scores = convert_to_soft_scores(scores) if isinstance(scores, HardLabels) else scores
        return replace(soft_scores, resizing=interpolation, nodata_mask=scores.nodata_mask)

    def iterate_chunks(self, shape: Shape, depth: int) -> Iterator[Window]:
        """Yield windows that cover a grid with `depth` values per cell, each small enough to hold in memory."""
        cell_count = max(1, _CHUNK_VALUE_COUNT // depth)
        row_count = min(shape[-2], 512)
        column_count = min(shape[-1], max(1, cell_count // row_count))
        slice_count = max(1, cell_count // (row_count * column_count))
        return iterate_windows(shape, (slice_count,) * (len(shape) - 2) + (row_count, column_count))

    def resolve_global_statistics(self) -> Self:
        """Scan the raster for its value range, the meaning and position of its scores, and its label ids."""
        source = self._with_value_range()._interpret_scores().with_ids()
        return source._with_probability_encoding() if source.kind == "probs" else source

    def with_ids(self) -> Self:
        """Scan hard labels for their ids."""
        if self.kind != "labels" or self.ids is not None:
            return self
        values = find_unique_values(self.scores)
        labels = prepare_hard_labels(values, None, self.unknown, self.num_labels, self.confidence, len(values))
        if self.detections is not None and self.num_labels is None:
            labels = labels.with_ids(self.detections.class_ids)
        return replace(self, ids=labels.ids, unknown=labels.unknown)

    def _open_channels(self) -> LazyArray:
        """Return the image with a channel axis."""
        return self.image if self.channel_axis else self.image.append_axis()

    def _with_value_range(self) -> Self:
        if self.value_range is not None:
            return self
        image, windows = self._open_channels(), self.iterate_chunks(self.shape, self.channel_count)
        blocks = ((window, image[window], read_optional_window(self.nodata, window)) for window in windows)
        return replace(self, value_range=infer_value_range_from_blocks(self.shape, blocks))

    def _interpret_scores(self) -> Self:
        """Apply `interpret_scores`, so that the scores have no padding, no scale, and no more cells than pixels."""

        def read_planes(window: Window) -> np.ndarray:
            values = self.read_score_values(window[1:])
            return (values[None] if self.label_axis is None else values)[window[0]]

        planes = LazyArray((self.plane_count, *self.scores_shape), self.scores.dtype, read_planes)
        options = {name: getattr(self, name) for name in ("letterbox", "check_alignment", "num_labels", "nodata")}
        interpretation = interpret_scores(self._open_channels(), planes, self.kind, **options)
        source = replace(self, kind=interpretation.kind, letterbox="stretch")
        if interpretation.content_box is not None:  # Letterboxed scores have a network's size, so they fit in memory.
            values = interpretation.transform_planes(planes[()], self.shape)
            content = np.ma.getdata(values if self.label_axis is not None else values[0])
            nodata = self.score_nodata and LazyArray.from_array(np.ma.getmaskarray(values).any(axis=0))
            return replace(source, scores=LazyArray.from_array(content), score_nodata=nodata, ids=None)
        if interpretation.scale != 1:
            source = source._divide_scores(interpretation.scale)
        shape = tuple(map(min, self.scores_shape, self.shape))
        if shape == self.scores_shape:
            return source
        scores = source.scores if self.label_axis is None else source.scores.moveaxis(0, -1)
        extents = [(0, size) for size in self.scores_shape]
        scores = resample_array(scores, self.score_nodata, extents, shape, is_mask=interpretation.is_hard)
        return replace(
            source,
            scores=scores if self.label_axis is None else scores.moveaxis(-1, 0),
            score_nodata=self.score_nodata and resize_nearest(self.score_nodata, shape),
        )

    def _divide_scores(self, scale: float) -> Self:
        return replace(self, scores=self.scores.map(lambda levels: levels / np.float32(scale), np.float32))

    def _with_probability_encoding(self) -> Self:
        """Decide for all tiles whether integers are levels and whether the probabilities are one-hot."""
        source, dtype = self, self.scores.dtype
        chunks = list(self.iterate_chunks(self.scores_shape, self.plane_count))
        is_integer_plane = self.plane_count == 1 and dtype in (np.uint8, np.uint16)
        if is_integer_plane and any((self.read_score_values(cells) > 1).any() for cells in chunks):
            source = self._divide_scores(np.iinfo(dtype).max)
        finite = replace(source, scores=source.scores.map(np.nan_to_num))
        is_one_hot = self.one_hot and all(isinstance(finite.read_score_window(cells), HardLabels) for cells in chunks)
        return replace(source, one_hot=is_one_hot)


def _create_nodata_mask(image: LazyArray, shape: Shape, nodata: Any) -> LazyArray | None:
    if isinstance(nodata, LazyArray) and (nodata.shape, nodata.dtype) != (shape, bool):
        raise InputError(f"nodata= must be one value, or a bool mask of shape {shape}.", parameter="nodata")
    if nodata is None or isinstance(nodata, LazyArray):
        return nodata
    channels = image.append_axis() if image.ndim == len(shape) else image
    return channels.map_pixels(lambda pixels: compute_nodata_mask(pixels, nodata), -1)


def _find_id_indices(labels: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return each label's index into the sorted `ids`, or `len(ids)` if it is not among them."""
    if labels.dtype in (np.uint8, np.uint16):
        table = np.full(1 << 8 * labels.itemsize, len(ids), np.int32)
        table[ids[ids < len(table)]] = np.flatnonzero(ids < len(table))
        return table[labels]
    indices = np.searchsorted(ids, labels).astype(np.int32)
    indices[ids.take(indices, mode="clip") != labels] = len(ids)
    return indices


@contextmanager
def _add_window_to_errors(window: Window) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        origin = tuple(axis_slice.start for axis_slice in window)
        message = f"{error} (Indices are relative to the tile that begins at {origin}.)"
        raise InputError(message, parameter=error.parameter) from error
