"""An image file and its score file as the inputs of `refine`, read in one way for refine, evaluate and tune."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from crispseg.core.labels import Color
from crispseg.core.letterbox import Letterbox
from crispseg.core.scores import ScoreKind
from crispseg.io.alignment import align_raster, is_same_space
from crispseg.io.lazy_array import LazyArray, read_optional_window
from crispseg.io.lazy_inputs import LazyInputs, arrange_axes
from crispseg.io.mask_decoding.decoder import MaskDecoder
from crispseg.io.masks import MASK_KEYS
from crispseg.io.nodata import merge_masks, open_nodata_mask
from crispseg.io.orientation import Orientation, orient_letterbox
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster, read_full_array, read_image
from crispseg.io.resampling import resize_nearest
from crispseg.io.rough_masks import read_rough_mask
from crispseg.io.saved_scores import ModelInputs, read_model_inputs
from crispseg.io.scores import open_soft_scores
from crispseg.io.stacks import resolve_stack_axes
from crispseg.utils.errors import InputError
from crispseg.utils.types import Axis, FilePath

type ArrayCache = Callable[[LazyArray, bool], LazyArray]
"""Given an array and whether it is a volume, returns the same values with cheap random access."""


@dataclass(frozen=True)
class FileInputs:
    arrays: LazyInputs
    image: Raster
    """The image's header, for `write_mask(like=)`."""
    colors: dict[int, Color]
    """The display colors of a mask's ids, if its file defines them."""


def open_inputs(
    image: FilePath | Raster,
    kind: ScoreKind,
    scores_path: FilePath | Raster,
    *,
    cache: ArrayCache | None = None,
    key: str | None = None,
    unknown: int | str | None = "auto",
    decoder: MaskDecoder | None = None,
    channel_axis: Axis = "auto",
    label_axis: Axis = "auto",
    spacing: Sequence[float] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: float | None = None,
    letterbox: Letterbox = None,
    check_alignment: bool = True,
    score_orientation: Orientation = "auto",
) -> FileInputs:
    """Open an image and its logits, probabilities or mask, aligned to the image's grid.

    The headers supply the axes, spacing, nodata and scale, and a file of `--save-logits` supplies the model's other
    inputs. The keywords are those of `refine_file`, and override the files. Without `cache`, arrays are read in full.
    """
    raster = image if isinstance(image, Raster) else open_raster(image)
    scores = scores_path if isinstance(scores_path, Raster) else _open_scores(kind, scores_path, key, unknown)
    raster, scores = resolve_stack_axes(raster, scores, kind, channel_axis=channel_axis, label_axis=label_axis)
    raster, mask = _cache_raster(raster, cache), None
    if kind == "labels":
        mask = read_rough_mask(scores, unknown, decoder)
        axis = scores.channel_axis if mask.ids.ndim == scores.pixels.ndim else None
        scores = replace(scores, pixels=mask.ids, channel_axis=axis, indices=None, nodata_mask=None, lossy=False)
    model_inputs = read_model_inputs(scores.path) if scores.format == "array" and kind == "logits" else None
    if model_inputs is not None:
        scores, score_orientation = replace(scores, channel_axis=0), "displayed"
    if letterbox is None and (model_inputs is not None or is_same_space(scores, raster)):
        letterbox = "stretch"
    scores, letterbox = _align_scores(kind, scores, raster, cache, score_orientation, letterbox)
    pixels, planes, shape = arrange_axes(
        raster.pixels,
        kind,
        scores.pixels,
        channel_axis=raster.channel_axis,
        label_axis=scores.channel_axis,
        spacing=raster.spacing if spacing is None else spacing,
        any_aspect_ratio=letterbox is not None,
    )
    raster = replace(raster, pixels=pixels, channel_axis=-1 if pixels.ndim > len(shape) else None)
    nodata_mask, score_nodata = open_nodata_mask(raster, nodata=nodata), scores.nodata_mask
    if mask is not None and score_nodata is not None:  # These pixels lie outside the mask's extent.
        nodata_mask, score_nodata = merge_masks(nodata_mask, resize_nearest(score_nodata, shape)), None
    arrays = LazyInputs(
        pixels,
        kind,
        planes,
        shape,
        nodata_mask,
        score_nodata,
        spacing=raster.spacing,
        unknown=None if mask is None else mask.unknown,
        letterbox=letterbox,
        check_alignment=check_alignment,
    )
    if model_inputs is not None:
        arrays = _restore_model_inputs(arrays, model_inputs, scores)
    overrides: dict[str, Any] = {"spacing": spacing, "value_range": value_range}
    arrays = replace(arrays, **{name: value for name, value in overrides.items() if value is not None})
    return FileInputs(arrays, raster, {} if mask is None else mask.colors)


def read_refine_arguments(
    image: FilePath | Raster,
    kind: ScoreKind,
    scores_path: FilePath,
    *,
    pixels: np.ndarray | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Read an image and its score file as keyword arguments for `refine` or `prepare_inputs`.

    `pixels` is the result of `read_image`, if the caller has it. `options` are those of `open_inputs`.
    """
    return open_inputs(_open_image(image, pixels), kind, scores_path, **options).arrays.read_refine_arguments()


def read_image_arguments(image: FilePath | Raster, *, pixels: np.ndarray | None = None) -> dict[str, Any]:
    """Read the arguments of `refine` that describe an image file: `image`, `channel_axis`, `spacing` and `nodata`.

    `pixels` is the result of `read_image`, if the caller has it.
    """
    raster = _open_image(image, pixels).move_channels_last()
    pixels = read_image(raster)
    nodata_mask = open_nodata_mask(replace(raster, pixels=LazyArray.from_array(pixels)))
    return {
        "image": pixels,
        "channel_axis": raster.channel_axis,
        "spacing": raster.spacing,
        "nodata": read_optional_window(nodata_mask),
    }


def _open_image(image: FilePath | Raster, pixels: np.ndarray | None) -> Raster:
    raster = image if isinstance(image, Raster) else open_raster(image)
    return raster if pixels is None else replace(raster.move_channels_last(), pixels=LazyArray.from_array(pixels))


def _open_scores(kind: ScoreKind, path: FilePath, key: str | None, unknown: int | str | None) -> Raster:
    if kind == "labels":
        return open_raster(path, key=key, preferred_keys=MASK_KEYS)
    if unknown not in ("auto", None):
        raise InputError(f"unknown= applies to labels=, but {kind}= was given.", parameter=("unknown", "labels", kind))
    return open_soft_scores(kind, path, key)


def _align_scores(
    kind: ScoreKind,
    scores: Raster,
    image: Raster,
    cache: ArrayCache | None,
    orientation: Orientation,
    letterbox: Letterbox,
) -> tuple[Raster, Letterbox]:
    align = partial(align_raster, image=image, is_mask=kind == "labels", orientation=orientation)
    if is_same_space(scores, image):  # Only the part that covers the image is decoded.
        return _cache_raster(align(scores), cache), letterbox
    scores = _cache_raster(scores, cache)
    if image.orientation != 1 and scores.channel_axis == "auto" and len(image.shape) == 2:
        scores = _resolve_label_axis(scores)
    aligned = align(scores)
    if aligned.orientation != scores.orientation and aligned.shape != image.shape:
        letterbox = orient_letterbox(letterbox, kind, aligned, image)
    return aligned, letterbox


def _cache_raster(raster: Raster, cache: ArrayCache | None) -> Raster:
    def cache_array(array: LazyArray) -> LazyArray:
        if cache is not None:
            return cache(array, len(raster.shape) == 3)
        return array if array.block_shape is None else LazyArray.from_array(read_full_array(raster, array))

    return replace(
        raster, pixels=cache_array(raster.pixels), nodata_mask=raster.nodata_mask and cache_array(raster.nodata_mask)
    )


def _resolve_label_axis(scores: Raster) -> Raster:
    """Find the label axis of a photo's scores without the photo's shape, since they may be transposed against it."""
    pixels = scores.pixels
    while pixels.ndim > 2 and pixels.shape[0] == 1:
        pixels = pixels.drop_axis(0)
    if pixels.ndim != 3:
        return replace(scores, pixels=pixels, channel_axis=None if pixels.ndim == 2 else "auto")
    # Scores change less between neighboring cells than between labels.
    section = np.nan_to_num(pixels[:, pixels.shape[1] // 2].astype(np.float32)).clip(-1e6, 1e6)
    first_change, last_change = (
        np.abs(np.diff(section, axis=axis)).mean() if section.shape[axis] > 1 else np.inf for axis in (0, 1)
    )
    return replace(scores, pixels=pixels, channel_axis=0 if first_change >= last_change else -1)


def _restore_model_inputs(arrays: LazyInputs, model: ModelInputs, scores: Raster) -> LazyInputs:
    if arrays.shape != model.image_shape[:-1]:
        if model.spacing is None and model.guide is None and model.detections is None:
            return arrays
        raise InputError(
            f"{scores.path} holds a model's outputs for an image of shape {model.image_shape[:-1]}, but the image "
            f"has {arrays.shape}. Predict on this image."
        )
    image, channel_count = arrays.image, model.image_shape[-1]
    if arrays.channel_count == 1 < channel_count:  # The model repeats a gray image for each of its channels.
        image = image.append_axis() if arrays.channel_axis is None else image
        image = image.map_pixels(lambda gray: np.repeat(gray, channel_count, axis=-1), -1)
    return replace(
        arrays,
        image=image,
        spacing=model.spacing,
        value_range=model.value_range,
        detections=model.detections,
        guide=None if model.guide is None else LazyArray.from_array(model.guide),
        check_alignment=False,
    )
