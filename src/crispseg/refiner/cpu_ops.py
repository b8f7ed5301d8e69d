"""The refiner's operations on NumPy arrays. Only active pixels are stored and computed."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crispseg.backends.cpu.buffer_pool import empty
from crispseg.kernels import components, convolution, refiner_features
from crispseg.refiner.features import CELL_SIZES, FEATURE_COUNT, compute_spline_weights
from crispseg.refiner.guide import Guide
from crispseg.utils.parallel import map_parallel

type Planes = NDArray[np.float32]

_ROWS_PER_TASK = 3072


class Sites:
    """The active pixels of one pyramid level, in blocks of side `1 << shift`."""

    def __init__(self, blocks: NDArray[np.int32], index_map: NDArray[np.int32], shift: int) -> None:
        self.blocks, self.index_map, self.shift = blocks, index_map, shift
        self.block_area = 1 << 2 * shift
        self.row_count = len(blocks) * self.block_area
        self.neighbors: NDArray[np.int32] | None = None

    @cached_property
    def is_active(self) -> NDArray[np.bool_]:
        return self.index_map[:, 1:-1, 1:-1] >= 0

    def coarsen(self) -> Sites:
        if self.shift:
            return Sites(self.blocks, self.index_map, self.shift - 1)
        return _create_sites(_pool_flags(self.is_active), 0)


class SparseTensor(NamedTuple):
    values: NDArray[np.float32]
    """(sites.row_count + 1, channels), of which the last row is 0."""
    sites: Sites


class CpuOps:
    """The result is the same for any `thread_count`."""

    max_window_side, max_batch_pixels = 1280, 1 << 18

    def __init__(self, thread_count: int = 1) -> None:
        self._thread_count = thread_count

    def find_argmax(self, planes: Planes) -> NDArray[np.int32]:
        output = np.empty(planes.shape[1:], np.int32)
        planes = planes if planes.strides[2] == planes.itemsize else np.ascontiguousarray(planes)
        refiner_features.find_argmax[planes.flags.c_contiguous](planes, output)
        return output

    def convert_to_margins(self, logits: Planes) -> Planes:
        logits = np.ascontiguousarray(logits)
        refiner_features.convert_to_margins(logits)
        return logits

    def remove_weak_components(
        self,
        labels: NDArray[np.int32],
        margins: Planes,
        initial_labels: NDArray[np.int32],
        label_count: int,
        min_evidence: float,
        weight: float,
    ) -> NDArray[np.int32]:
        components.remove_weak_components(labels, margins, initial_labels, min_evidence, weight)
        return labels

    def upsample(self, planes: Planes) -> Planes:
        output = empty((len(planes), 2 * planes.shape[1], 2 * planes.shape[2]))
        refiner_features.upsample_planes(np.ascontiguousarray(planes), output)
        return output

    def find_sites(self, margins: Planes, coverage: Planes, threshold: float, radius: int) -> Sites:
        planes = map(np.ascontiguousarray, (margins, coverage))
        return _create_sites(refiner_features.find_active_blocks(*planes, threshold, radius), 2)

    def compute_features(
        self, guide: Guide, margins: Planes, inputs: Planes, log_errors: Planes, sites: Sites
    ) -> SparseTensor:
        margins, inputs, log_errors, colors, coverage, gradients = map(
            np.ascontiguousarray, (margins, inputs, log_errors, guide.colors, guide.coverage, guide.gradients)
        )
        record_shape = (2, refiner_features.RECORD_HEADER + colors.shape[1])
        grids = tuple(
            np.zeros((len(margins), *(side // size + 2 for side in margins.shape[1:]), *record_shape), np.float32)
            for size in CELL_SIZES
        )
        cells, _ = convolution.index_blocks(_dilate_flags(_pool_flags(_pool_flags(sites.is_active))))
        self._run_parts(
            lambda part, _: refiner_features.compute_prototypes(cells[part], margins, colors, coverage, *grids),
            len(cells),
            CELL_SIZES[-1] ** 2 // 8,
        )
        output = _create_table(sites, FEATURE_COUNT)
        planes = (margins, inputs, log_errors, colors, guide.color_count, coverage, gradients, grids, _get_splines())
        self._run_parts(
            lambda part, rows: refiner_features.compute_block_features(sites.blocks[part], output[rows], *planes),
            len(sites.blocks),
            sites.block_area,
        )
        return SparseTensor(output, sites)

    def convolve(self, hidden: SparseTensor, layer: Planes, stride: int = 1) -> SparseTensor:
        if stride == 2:
            sites = hidden.sites.coarsen()
            return self._apply_layer(hidden, layer, sites, self._find_neighbors(sites, hidden.sites, 1), None)
        sites = hidden.sites
        if sites.neighbors is None:
            sites.neighbors = self._find_neighbors(sites, sites, 0)
        return self._apply_layer(hidden, layer, sites, sites.neighbors, None)

    def merge(self, skip: SparseTensor, coarse: SparseTensor, layer: Planes) -> SparseTensor:
        parents = self._find_neighbors(skip.sites, coarse.sites, -1)
        return self._apply_layer(coarse, layer, skip.sites, parents, skip.values)

    def add_output(self, margins: Planes, hidden: SparseTensor, layer: Planes) -> Planes:
        margins = np.ascontiguousarray(margins)
        convolution.add_projection(hidden.sites.blocks, hidden.values, margins, layer)
        return margins

    def average(self, hidden: SparseTensor) -> Planes:
        sites = hidden.sites
        is_member = np.arange(len(sites.index_map))[:, None] == sites.blocks[:, 0].repeat(sites.block_area)
        return is_member @ hidden.values[:-1] / (sites.is_active[0].size * sites.block_area)

    def _find_neighbors(self, target: Sites, source: Sites, level_step: int) -> NDArray[np.int32]:
        neighbors = empty((target.row_count, 9 if level_step >= 0 else 1), np.int32)
        levels = (target.shift, source.index_map, source.shift, source.row_count, level_step)
        self._run_parts(
            lambda part, rows: convolution.find_neighbors(target.blocks[part], neighbors[rows], *levels),
            len(target.blocks),
            target.block_area,
        )
        return neighbors

    def _apply_layer(
        self, source: SparseTensor, layer: Planes, sites: Sites, neighbors: NDArray[np.int32], skip: Planes | None
    ) -> SparseTensor:
        output = _create_table(sites, layer.shape[1])
        addend = output if skip is None else skip
        self._run_parts(
            lambda rows, _: convolution.convolve_rows(
                neighbors[rows], output[rows], addend[rows], source.values, layer, skip is not None
            ),
            sites.row_count,
            1,
        )
        return SparseTensor(output, sites)

    def _run_parts(self, work: Callable[[slice, slice], object], count: int, rows_per_item: int) -> None:
        """Split `count` items among the threads. `work` gets a slice of the items and the slice of their rows."""
        part_count = max(1, min(self._thread_count, count * rows_per_item // _ROWS_PER_TASK))

        def run_part(part: int) -> None:
            start, stop = count * part // part_count, count * (part + 1) // part_count
            work(slice(start, stop), slice(start * rows_per_item, stop * rows_per_item))

        map_parallel(run_part, part_count, self._thread_count)


def _create_sites(is_active: NDArray[np.bool_], shift: int) -> Sites:
    blocks, index_map = convolution.index_blocks(is_active)
    return Sites(blocks, index_map, shift)


def _create_table(sites: Sites, width: int) -> NDArray[np.float32]:
    table = empty((sites.row_count + 1, width))
    table[-1] = 0
    return table


def _pool_flags(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    rows = flags[:, ::2] | flags[:, 1::2]
    return rows[:, :, ::2] | rows[:, :, 1::2]


def _dilate_flags(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    padded = np.zeros((len(flags), flags.shape[1] + 2, flags.shape[2] + 2), bool)
    padded[:, 1:-1, 1:-1] = flags
    rows = padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
    return rows[:, :, :-2] | rows[:, :, 1:-1] | rows[:, :, 2:]


@cache
def _get_splines() -> NDArray[np.float32]:
    """Get the spline weights in the layout of `compute_block_features`."""
    blocks = [
        compute_spline_weights(size).reshape(size // 4, 4, size // 4, 4, 9).transpose(0, 2, 4, 1, 3).reshape(-1, 9, 16)
        for size in CELL_SIZES
    ]
    return np.ascontiguousarray(np.concatenate(blocks))
