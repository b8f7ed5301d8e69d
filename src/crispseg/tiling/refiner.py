"""Refining one raster: in one piece if it fits in memory, and otherwise tile by tile."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import ceil, prod
from typing import Any

import numpy as np

from crispseg.backends.cpu.buffer_pool import limit_idle_bytes
from crispseg.core.arrays import check_integer
from crispseg.core.inputs import PreparedInputs, prepare_inputs
from crispseg.crf.auto import ArraySampler, PixelSampler
from crispseg.crf.auto.default import resolve_refiner, select_default_crf
from crispseg.crf.auxiliary_inputs import add_auxiliary_terms
from crispseg.crf.model import CRF
from crispseg.crf.resolution import resolve_crf
from crispseg.crf.terms import Refiner
from crispseg.refinement import Refinement
from crispseg.refinement.sam.corrector import SamSpec
from crispseg.refinement.sam.label_maps import refine_with_sam
from crispseg.refinement.solve import run_inference
from crispseg.tiling.checkpoint import TileCheckpoint, TileResult, compute_tile_key
from crispseg.tiling.global_statistics import resolve_global_parameters
from crispseg.tiling.memory import compute_max_tile_size, is_within_memory_budget
from crispseg.tiling.sampling import RasterSampler
from crispseg.tiling.source import RasterSource
from crispseg.tiling.tile_grid import Tile, TileGrid, plan_tile_grid
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import compute_runs
from crispseg.utils.types import ProgressCallback, Shape, Window

type ArrayAllocator = Callable[[Shape, np.dtype], Any]

_MAX_TILE_SIZE = 1 << 24
"""In pixels. Larger tiles hardly reduce the overhead of the halos."""
_MAX_OVERHEAD = 6
_HALO_FRACTIONS = (1, 0.8, 0.6, 0.45, 0.3)


@dataclass(frozen=True)
class TiledRefinement:
    """The result of `refine_tiled` and `refine_file`."""

    labels: Any
    """The output array, or the output file opened for reading in windows."""
    label_ids: np.ndarray
    crf: CRF
    """The settings that were used for every tile."""
    changed: float
    """The fraction of pixels whose label changed."""
    vanished: tuple[int, ...]
    """The ids of the classes that had pixels before refinement and have none after it."""
    tiles: int
    """The number of tiles."""
    unknown: int | None = None
    """The id that was read as unlabeled in a mask file, if any."""
    _probs: Any = field(default=None, repr=False)
    """The (L, *shape) probabilities, until `refine_file` has saved them."""


@dataclass(frozen=True)
class TiledRefiner:
    """The settings and resources with which a raster is refined."""

    budget: int
    """The bytes available for arrays."""
    crf: CRF | None = None
    adjust: Callable[[CRF], CRF] | None = None
    """Modifies the automatic settings after they are selected."""
    tile: int | None = None
    exact: bool = False
    threads: int | None = None
    progress: ProgressCallback | None = None
    sam: SamSpec = None

    def refine_source(
        self, source: RasterSource, allocate: ArrayAllocator, checkpoint: TileCheckpoint | None = None
    ) -> TiledRefinement:
        """Refine `source` into the array that `allocate(shape, dtype)` returns."""
        with limit_idle_bytes(self.budget // 8):
            resolved_source, crf = source.with_ids(), self.crf
            if self.sam:
                self._check_untiled(resolved_source)
                inputs = prepare_inputs(**source.read_refine_arguments())
                result = refine_with_sam(inputs, self.sam, self._resolve_crf, self.exact, self.threads)
                return _store_result(result, allocate, source.has_probs_output)
            # An ordinary photo needs no global statistics. The psa preset stands in for the automatic settings.
            if self.tile is None and is_within_memory_budget(resolved_source, crf or CRF.preset("psa"), self.budget):
                inputs = prepare_inputs(**source.read_refine_arguments())
                crf = crf or self._select_crf(ArraySampler(inputs.guide_image, inputs.scores), inputs)
                if is_within_memory_budget(resolved_source, crf, self.budget):
                    return self._refine_untiled(inputs, crf, allocate, source.has_probs_output)
                del inputs
            resolved_source = resolved_source.resolve_global_statistics()
            corner = resolved_source.read_inputs((slice(0, 1),) * len(source.shape))
            sampler = RasterSampler(resolved_source)
            crf = resolve_refiner(resolve_crf(corner, crf or self._select_crf(sampler, corner)), sampler)
            halos = [term.compute_halo_pixels(corner.guide_image.spacing) for term in crf.terms]
            halo = tuple(map(ceil, np.max([np.zeros(len(source.shape)), *halos], axis=0)))
            grid = self._plan_grid(resolved_source, crf, halo)
            if prod(grid.counts) == 1:
                inputs = prepare_inputs(**source.read_refine_arguments())
                return self._refine_untiled(inputs, crf, allocate, source.has_probs_output)
            crf = resolve_global_parameters(crf, resolved_source)
            tiles = list(grid.iterate_tiles())
            results = self._refine_tiles(resolved_source, tiles, crf, checkpoint)
            ids = corner.scores.ids
            probs = allocate((len(ids), *source.shape), np.dtype(np.float32)) if source.has_probs_output else None
            refinement = _merge_tiles(tiles, results, allocate(source.shape, ids.dtype), probs, ids, crf)
        if grid.halo != halo:
            warnings.warn(
                f"The memory limit narrowed the halo of the tiles from {max(halo)} to {max(grid.halo)} pixels, so "
                "labels near the seams may differ from those of an untiled run. Raise the limit to avoid that.",
                stacklevel=3,
            )
        return refinement

    def _select_crf(self, sampler: PixelSampler, inputs: PreparedInputs) -> CRF:
        crf = select_default_crf(sampler, inputs.guide_image)
        return add_auxiliary_terms(inputs.guide_image, crf if self.adjust is None else self.adjust(crf))

    def _refine_untiled(
        self, inputs: PreparedInputs, crf: CRF, allocate: ArrayAllocator, with_probs: bool
    ) -> TiledRefinement:
        result = run_inference(inputs, resolve_crf(inputs, crf), exact=self.exact, threads=self.threads)
        return _store_result(result, allocate, with_probs)

    def _resolve_crf(self, inputs: PreparedInputs) -> CRF:
        return resolve_crf(
            inputs, self.crf or self._select_crf(ArraySampler(inputs.guide_image, inputs.scores), inputs)
        )

    def _check_untiled(self, source: RasterSource) -> None:
        if self.tile is not None or not is_within_memory_budget(source, self.crf or CRF((Refiner(),)), self.budget):
            raise InputError(
                "sam= needs the whole image at once. Omit tile=, and pass a memory= in which the image fits.",
                parameter=("sam", "tile", "memory"),
            )

    def _plan_grid(self, source: RasterSource, crf: CRF, halo: Shape) -> TileGrid:
        """Return a grid of tiles that fit in the budget. Halos that would be most of the work are narrowed."""
        if self.tile is not None:
            max_side = check_integer(self.tile, "tile", 1)
            return TileGrid(source.shape, tuple(ceil(size / max_side) for size in source.shape), halo)
        max_tile_size = compute_max_tile_size(source, crf, self.exact, self.budget)
        if prod(source.shape) <= max_tile_size:
            return TileGrid(source.shape, (1,) * len(halo), halo)
        for fraction in _HALO_FRACTIONS:
            narrowed_halo = [ceil(fraction * size) for size in halo]
            grid = plan_tile_grid(source.shape, narrowed_halo, min(max_tile_size, _MAX_TILE_SIZE))
            if grid is not None and grid.overhead <= _MAX_OVERHEAD:
                return grid
        raise InputError(
            f"The memory limit allows tiles of {max_tile_size:,} pixels, too few for a CRF with a halo of {max(halo)} "
            "pixels. Pass a larger memory=, or use smaller sigmas.",
            parameter="memory",
        )

    def _refine_tiles(
        self,
        source: RasterSource,
        tiles: Sequence[Tile],
        crf: CRF,
        checkpoint: TileCheckpoint | None,
    ) -> Iterator[TileResult]:
        """Yield the result of each tile. Progress starts at the number of tiles that an earlier run had finished."""
        report_progress = self.progress or (lambda completed_count, tile_count: None)
        is_resuming = True
        for index, (tile, inputs) in enumerate(_prefetch_tiles(source, tiles)):
            key = compute_tile_key(tile, inputs, crf, self.exact, source.has_probs_output) if checkpoint else ""
            if (result := checkpoint.load_tile(key) if checkpoint else None) is None:
                if is_resuming:
                    is_resuming = False
                    report_progress(index, len(tiles))
                result = _crop_result(
                    run_inference(inputs, crf, exact=self.exact, threads=self.threads),
                    tile.core_in_padded,
                    source.has_probs_output,
                )
                if checkpoint:
                    checkpoint.save_tile(key, result)
            yield result
            if not is_resuming or index + 1 == len(tiles):
                report_progress(index + 1, len(tiles))


def _store_result(result: Refinement, allocate: ArrayAllocator, with_probs: bool) -> TiledRefinement:
    labels = allocate(result.labels.shape, result.labels.dtype)
    labels[(slice(None),) * result.labels.ndim] = result.labels
    probs = result.probs if with_probs else None
    return TiledRefinement(labels, result.label_ids, result.crf, result.changed, result.vanished, 1, _probs=probs)


def _prefetch_tiles(source: RasterSource, tiles: Sequence[Tile]) -> Iterator[tuple[Tile, PreparedInputs]]:
    """Yield each tile with its inputs, and read the next tile on another thread meanwhile."""
    with ThreadPoolExecutor(1, "crispseg-read") as reader:
        future = reader.submit(source.read_inputs, tiles[0].padded)
        for next_index, tile in enumerate(tiles, 1):
            inputs = future.result()
            if next_index < len(tiles):
                future = reader.submit(source.read_inputs, tiles[next_index].padded)
            yield tile, inputs


def _merge_tiles(
    tiles: Sequence[Tile], results: Iterator[TileResult], labels: Any, probs: Any, label_ids: np.ndarray, crf: CRF
) -> TiledRefinement:
    """Write the results to `labels`, and to `probs` unless it is None, and sum their statistics."""
    changed_count, absent_ids, reduced_ids = 0, set(label_ids.tolist()), set[int]()
    for tile, result in zip(tiles, results, strict=True):
        labels[tile.core] = result.labels
        if probs is not None:
            probs[(slice(None), *tile.core)] = result.probs
        changed_count += result.changed_count
        reduced_ids.update(result.reduced_ids.tolist())
        if absent_ids:
            absent_ids.difference_update(np.unique(compute_runs(result.labels)[0]).tolist())
    vanished_ids = tuple(sorted(map(int, reduced_ids & absent_ids)))
    changed = changed_count / prod(labels.shape)
    return TiledRefinement(labels, label_ids, crf, changed, vanished_ids, len(tiles), _probs=probs)


def _crop_result(refinement: Refinement, core: Window, with_probs: bool) -> TileResult:
    labels, initial_labels = refinement.labels[core], refinement.before[core]
    replaced_labels = initial_labels[labels != initial_labels]
    probs = refinement.probs[(slice(None), *core)] if with_probs else None
    return TileResult(labels, len(replaced_labels), np.unique(replaced_labels), probs)
