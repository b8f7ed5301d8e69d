"""Sampling pixels of a raster on disk, so that it gets the same automatic settings as an array."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crispseg.core.guide_image import GuideImage
from crispseg.core.scores import HardLabels, Scores, SoftScores
from crispseg.crf.auto.sampling import ArraySampler, Coordinates, PixelSample
from crispseg.refinement.unary import resample_planes
from crispseg.tiling.source import RasterSource
from crispseg.utils.types import Window

_BLOCK_VALUE_COUNT = 1 << 20


class RasterSampler:
    """A `PixelSampler` that reads one small window per block of the raster that contains sampled coordinates."""

    def __init__(self, source: RasterSource) -> None:
        self._source, self.shape = source, source.shape
        self.spacing = source.read_guide_image((slice(0, 1),) * len(source.shape)).spacing
        self._block_side = max(
            8, int((_BLOCK_VALUE_COUNT / (source.label_count + source.channel_count)) ** (1 / len(source.shape)))
        )

    def sample(self, coordinates: Coordinates, labels: NDArray[np.intp] | None = None) -> PixelSample:
        if not coordinates.size:
            return ArraySampler(*self._read_window((slice(0, 1),) * len(self.shape))).sample(coordinates, labels)
        block_indices = np.ravel_multi_index(tuple(coordinates // self._block_side), self.shape)
        order = np.argsort(block_indices, kind="stable")
        samples = []
        for group in np.split(order, np.flatnonzero(np.diff(block_indices[order])) + 1):
            minimum, maximum = coordinates[:, group].min(axis=1), coordinates[:, group].max(axis=1)
            sampler = ArraySampler(*self._read_window(tuple(map(slice, minimum.tolist(), (maximum + 1).tolist()))))
            requested_labels = None if labels is None else np.broadcast_to(labels, (len(labels), len(order)))[:, group]
            samples.append(sampler.sample(coordinates[:, group] - minimum[:, None], requested_labels))
        colors, valid, logits = zip(*samples, strict=True)
        inverse_order = np.argsort(order)
        return PixelSample(
            np.concatenate(colors)[inverse_order],
            np.concatenate(valid)[inverse_order],
            np.hstack(logits)[:, inverse_order],
        )

    def sample_labels(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.int32]:
        def split_blocks(positions: NDArray[np.intp]) -> list[NDArray[np.intp]]:
            return np.split(positions, np.flatnonzero(np.diff(positions // self._block_side)) + 1)

        def read_block(*axes: NDArray[np.intp]) -> NDArray[np.int32]:
            window = tuple(slice(int(positions[0]), int(positions[-1]) + 1) for positions in axes)
            return ArraySampler(*self._read_window(window)).sample_labels(*(values - values[0] for values in axes))

        return np.block([[read_block(y, x) for x in split_blocks(columns)] for y in split_blocks(rows)])

    def _read_window(self, window: Window) -> tuple[GuideImage, Scores]:
        source = self._source
        if source.ids is None or source.scores_shape == source.shape:
            inputs = source.read_inputs(window)
            guide_image, scores = inputs.guide_image, inputs.scores
            if isinstance(scores, SoftScores) and scores.resizing is not None:
                scores = replace(scores, planes=resample_planes(scores.planes, scores.resizing), resizing=None)
            return guide_image, scores
        # Coarse hard labels are sampled by nearest neighbor, not interpolated as they are for inference.
        axes = zip(window, source.scores_shape, source.shape, strict=True)
        cells = [np.arange(side.start, side.stop) * size // full_size for side, size, full_size in axes]
        labels = source.read_score_window(tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in cells))
        assert isinstance(labels, HardLabels)
        return source.read_guide_image(window), replace(
            labels, index=labels.index[np.ix_(*(indices - indices[0] for indices in cells))]
        )
