"""`refine` for arrays that need not fit in memory."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from crispseg.core.detections import Detections
from crispseg.core.hard_labels import UnknownLabel
from crispseg.core.letterbox import Letterbox
from crispseg.core.scores import select_score_argument
from crispseg.crf.parsing import CRFSpec, parse_crf
from crispseg.io import open_raster, write_mask
from crispseg.io.masks import open_stored_ids
from crispseg.tiling.checkpoint import TileCheckpoint
from crispseg.tiling.memory_limit import DEFAULT_MEMORY
from crispseg.tiling.refiner import TiledRefinement, TiledRefiner
from crispseg.tiling.scratch import ScratchSpace, to_lazy_array, unmap_array
from crispseg.tiling.source import RasterSource
from crispseg.utils.errors import InputError
from crispseg.utils.output_guard import check_output_paths, protect_outputs
from crispseg.utils.types import ArrayInput, Axis, FilePath, ProgressCallback


class SliceableArray(Protocol):
    """An array that is accessed in windows, such as a memory-mapped file or a Zarr, HDF5 or Dask array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: tuple[slice, ...], /) -> Any: ...


type RasterInput = ArrayInput | SliceableArray


def refine_tiled(
    image: RasterInput,
    *,
    probs: RasterInput | None = None,
    logits: RasterInput | None = None,
    labels: RasterInput | None = None,
    out: FilePath | SliceableArray | None = None,
    memory: int | str = DEFAULT_MEMORY,
    tile: int | None = None,
    progress: ProgressCallback | None = None,
    crf: CRFSpec = None,
    detections: Detections | None = None,
    channel_axis: Axis = "auto",
    label_axis: Axis = "auto",
    letterbox: Letterbox = None,
    check_alignment: bool = True,
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: RasterInput | None = None,
    unknown: UnknownLabel = "auto",
    num_labels: int | None = None,
    confidence: float = 0.7,
    one_hot: bool = True,
    exact: bool = False,
    threads: int | None = None,
    force: bool = False,
) -> TiledRefinement:
    """Refine a raster or a volume in overlapping tiles, reading and writing one window at a time.

    The value range, the label ids and the automatic settings are determined once for the whole raster. A raster that
    fits in memory is refined in one piece, with the same result as `refine`.

    Parameters
    ----------
    image, probs, logits, labels : arrays
        As for `refine`, or any sliceable array with a shape and a NumPy dtype: a memory-mapped file, a Zarr, HDF5 or
        Dask array, or `open_raster(path).pixels`.
    out : path or array, optional
        A mask file, or an array that supports slice assignment. With a file, an interrupted call resumes from its
        finished tiles. By default the labels are returned in memory, which does not count toward the limit.
    memory : int or str
        The memory limit of the process, in bytes or as a string such as "8GB".
    tile : int, optional
        The longest side of a tile without its halo, instead of the size that `memory` allows.
    progress : callable, optional
        Called with the number of finished tiles and the total number of tiles.
    force : bool
        Replace an existing output file that crispseg did not write, or that was modified since.

    The other arguments are those of `refine`.

    Examples
    --------
    >>> image = np.repeat([[0, 0, 0, 0, 255, 255, 255, 255]], 8, axis=0).astype(np.uint8)
    >>> mask = np.repeat([[0, 0, 0, 0, 0, 1, 1, 1]], 8, axis=0)
    >>> result = refine_tiled(image, labels=mask, crf="psa", tile=4)
    >>> result.tiles, result.labels[0]
    (4, array([0, 0, 0, 0, 1, 1, 1, 1]))
    """
    kind, scores = select_score_argument(probs, logits, labels)
    path = Path(out) if isinstance(out, str | os.PathLike) else None
    _check_no_overlap(out, [image, scores, nodata])
    input_paths = [getattr(array, "filename", None) for array in (image, scores, nodata)]
    check_output_paths([getattr(out, "filename", None)], input_paths)
    with (
        protect_outputs([path], input_paths, force=force),
        ScratchSpace(path and path.parent, memory) as scratch,
    ):
        source = RasterSource.open(
            to_lazy_array(image, "image"),
            kind,
            to_lazy_array(scores, kind),
            scratch,
            channel_axis=channel_axis,
            label_axis=label_axis,
            letterbox=letterbox,
            check_alignment=check_alignment,
            nodata=to_lazy_array(nodata, "nodata") if len(getattr(nodata, "shape", ())) > 1 else nodata,
            spacing=spacing,
            value_range=value_range,
            unknown=unknown,
            num_labels=num_labels,
            confidence=confidence,
            one_hot=one_hot,
        ).with_detections(detections)
        refiner = TiledRefiner(scratch.remaining_bytes, parse_crf(crf), None, tile, exact, threads, progress)
        if out is None:
            return refiner.refine_source(source, np.zeros)
        if path is None:
            source = source.with_ids()
            target = _prepare_output_array(out, source)
            return replace(refiner.refine_source(source, lambda *_: target), labels=out)
        scratch.check_mask_output(path, source.shape)
        with TileCheckpoint(path) as checkpoint:
            result = refiner.refine_source(source, scratch.allocate_array, checkpoint)
            write_mask(path, result.labels)
    return replace(result, labels=open_stored_ids(open_raster(path)))


def _prepare_output_array(out: Any, source: RasterSource) -> Any:
    if tuple(getattr(out, "shape", ())) != source.shape:
        raise InputError(
            f"out= must be a path or an array of shape {source.shape}, but is {out!r:.80}.", parameter="out"
        )
    ids = np.arange(source.label_count) if source.ids is None else source.ids
    if (ids.astype(out.dtype) != ids).any():
        raise InputError(
            f"out= has the dtype {out.dtype}, which cannot hold the ids {ids[0]} to {ids[-1]}. Use a wider dtype.",
            parameter="out",
        )
    return unmap_array(out)


def _check_no_overlap(out: Any, inputs: Sequence[Any]) -> None:
    """Refuse an output array that shares memory with an input: later tiles read what earlier ones would overwrite."""
    for array in inputs if out is not None else ():
        are_both_arrays = isinstance(out, np.ndarray) and isinstance(array, np.ndarray)
        if out is array or (are_both_arrays and np.may_share_memory(out, array)):
            raise InputError(
                "Writing to out= would overwrite the input. Pass another array or a path.", parameter="out"
            )
