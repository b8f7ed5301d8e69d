"""Refining an image file and a score file into a mask file."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from crispseg.core.detections import Detections
from crispseg.core.letterbox import Letterbox
from crispseg.core.scores import select_score_argument
from crispseg.crf.auxiliary_inputs import add_object_cues
from crispseg.crf.model import CRF
from crispseg.crf.parsing import CRFSpec, parse_crf
from crispseg.io import Raster, open_raster, write_image, write_mask
from crispseg.io.channel_stack import stack_channels
from crispseg.io.colors import Colors
from crispseg.io.inputs import open_inputs
from crispseg.io.lazy_array import LazyArray
from crispseg.io.mask_decoding.decoder import MaskDecoder
from crispseg.io.orientation import Orientation
from crispseg.io.sidecars import find_world_file, list_sidecar_files
from crispseg.io.writing import (
    can_store_geometry,
    check_image_suffix,
    check_probs_suffix,
    get_default_mask_suffix,
    write_probs,
)
from crispseg.refinement.sam.corrector import SamSpec
from crispseg.tiling.checkpoint import TileCheckpoint
from crispseg.tiling.memory_limit import DEFAULT_MEMORY
from crispseg.tiling.preview import MAX_PREVIEW_PIXELS, PREVIEW_BYTES_PER_PIXEL, draw_preview
from crispseg.tiling.refiner import TiledRefinement, TiledRefiner
from crispseg.tiling.scratch import ScratchSpace
from crispseg.tiling.source import RasterSource
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.output_guard import protect_outputs
from crispseg.utils.types import Axis, FilePath, ProgressCallback, Window

if TYPE_CHECKING:
    from crispseg.data import CocoDetections

_MIN_PREVIEW_PIXELS = 1 << 20
_WORLD_FILE_SUFFIXES = {".png": ".pgw", ".tif": ".tfw", ".tiff": ".tfw"}


def refine_file(
    image: FilePath,
    out: FilePath,
    *,
    probs: FilePath | None = None,
    logits: FilePath | None = None,
    labels: FilePath | None = None,
    overlay: FilePath | None = None,
    save_probs: FilePath | None = None,
    extra_channels: Sequence[FilePath] = (),
    crf: CRFSpec = None,
    adjust: Callable[[CRF], CRF] | None = None,
    sam: SamSpec = None,
    detections: "Detections | CocoDetections | None" = None,
    key: str | None = None,
    unknown: int | str = "auto",
    decoder: MaskDecoder | None = None,
    colors: Colors | None = None,
    channel_axis: Axis = "auto",
    label_axis: Axis = "auto",
    letterbox: Letterbox = None,
    check_alignment: bool = True,
    score_orientation: Orientation = "auto",
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: float | None = None,
    confidence: float = 0.7,
    memory: int | str = DEFAULT_MEMORY,
    tile: int | None = None,
    exact: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    force: bool = False,
) -> TiledRefinement:
    """Read an image and its scores, refine them within the memory limit, and write the mask, as `crispseg refine` does.

    The file headers supply the axes, the voxel spacing and the nodata value, and the mask gets the image's
    georeferencing or affine. The result's `labels` is None: read the labels from `out`.

    Parameters
    ----------
    image, out, overlay : path
    probs, logits, labels : path
        Exactly one.
    save_probs : path, optional
        A .npy, .tif, .nii or .nii.gz file for the refined probabilities: one float32 plane per id of `label_ids`.
    extra_channels : sequence of paths
        Further channels of the image, such as the other modalities of an nnU-Net case.
    adjust : callable, optional
        Receives the automatic settings, and returns the settings to use.
    sam : bool, str, path or transformers.Sam2Model, optional
        As for `refine`. The image must fit in `memory` without tiles.
    detections : Detections or CocoDetections, optional
        With detections, `crf` gets an `ObjectCues` term if it has none.
    key : str, optional
        The name of the scores in a .npz file.
    unknown : int or str
        The id or color of unlabeled pixels, "transparent" or "none". "auto" uses -1, 255 or the file's nodata value if
        it occurs together with class ids.
    decoder : MaskDecoder, optional
        The result of `crispseg.io.rough_masks.infer_decoder`, which gives a color the same id in many files.
    colors : sequence or mapping of (r, g, b), optional
        The palette of the mask. The default is the palette of `labels`, if it has one.
    score_orientation : {"auto", "displayed", "stored"}
        Whether the scores describe a photo after or before its EXIF orientation. "auto" infers it.

    The other arguments are those of `refine_tiled`.
    """
    kind, scores_path = select_score_argument(probs, logits, labels)
    if overlay is not None:
        check_image_suffix(overlay)
    if save_probs is not None:
        check_probs_suffix(save_probs)
    input_paths = [Path(path) for path in (image, scores_path, *extra_channels)]
    sidecar_paths = [sidecar for path in input_paths for sidecar in list_sidecar_files(path)]
    with (
        protect_outputs([out, overlay, save_probs], input_paths + sidecar_paths, force=force),
        ScratchSpace(Path(out).parent, memory) as scratch,
    ):
        files = open_inputs(
            stack_channels(open_raster(image), extra_channels, scratch.cache_array),
            kind,
            scores_path,
            cache=scratch.cache_array,
            key=key,
            unknown=unknown,
            decoder=decoder,
            channel_axis=channel_axis,
            label_axis=label_axis,
            spacing=spacing,
            value_range=value_range,
            nodata=nodata,
            letterbox=letterbox,
            check_alignment=check_alignment,
            score_orientation=score_orientation,
        )
        crf, colors = parse_crf(crf), files.colors if colors is None else colors
        source = RasterSource.from_inputs(files.arrays, crf, confidence=confidence)
        source = replace(source, has_probs_output=save_probs is not None)
        _preserve_geometry(Path(out), scratch.check_mask_output(out, source.shape), files.image, force)
        if detections is not None:
            image_detections: Any = (
                detections.for_image(image, source.shape) if hasattr(detections, "for_image") else detections
            )
            source, crf = source.with_detections(image_detections), crf and add_object_cues(crf)
        refiner = TiledRefiner(scratch.remaining_bytes, crf, adjust, tile, exact, threads, progress, sam)
        with TileCheckpoint(Path(out)) as checkpoint:
            result = refiner.refine_source(source, scratch.allocate_array, checkpoint)
            refined = LazyArray.from_array(result.labels)
            nodata_mask = source.open_output_nodata()
            ids, nodata_id = _mark_nodata(refined, nodata_mask, result.label_ids)
            write_mask(out, ids, colors, like=files.image, nodata=nodata_id)
            if save_probs is not None:
                write_probs(save_probs, LazyArray.from_array(result._probs), files.image, nodata_mask)
            if overlay is not None:
                max_pixel_count = min(
                    MAX_PREVIEW_PIXELS, max(_MIN_PREVIEW_PIXELS, scratch.remaining_bytes // PREVIEW_BYTES_PER_PIXEL)
                )
                write_image(overlay, draw_preview(source.image, ids, colors, nodata_id, max_pixel_count))
    return replace(
        result, labels=None, _probs=None, unknown=source.unknown if isinstance(source.unknown, int) else None
    )


def _preserve_geometry(out: Path, mask_suffix: str, image: Raster, force: bool) -> None:
    """Copy a world file that only the [geo] extra could embed, or warn if the chosen format holds no geometry."""
    if image.unparsed_position and mask_suffix in _WORLD_FILE_SUFFIXES:
        world_file = find_world_file(image.path)
        if world_file is None:
            import_module("crispseg.io.geotiff")  # Raises MissingExtraError.
            return
        path, contents = out.with_suffix(_WORLD_FILE_SUFFIXES[mask_suffix]), world_file.read_bytes()
        if not (path.is_file() and path.read_bytes() == contents):
            with protect_outputs([path], [world_file], force=force), write_atomically(path) as temporary_path:
                temporary_path.write_bytes(contents)
    elif image.unparsed_position or not can_store_geometry(mask_suffix, image):
        suffix = get_default_mask_suffix(image.path)
        warnings.warn(f"{out} cannot store the geometry of {image.path}. A {suffix} file keeps it.", stacklevel=3)


def _mark_nodata(labels: LazyArray, nodata_mask: LazyArray | None, ids: np.ndarray) -> tuple[LazyArray, int | None]:
    """Give nodata pixels an id that no class has, 255 if that is free. Return the labels and that id."""
    if nodata_mask is None:
        return labels, None
    class_ids = set(ids.tolist())
    nodata_id = next(value for value in (*range(255, 127, -1), 65535, max(class_ids) + 1) if value not in class_ids)
    dtype: Any = np.promote_types(labels.dtype, np.min_scalar_type(nodata_id))

    def read_window(window: Window) -> np.ndarray:
        return np.where(nodata_mask[window], dtype.type(nodata_id), labels[window])

    return LazyArray(labels.shape, dtype, read_window), nodata_id
