"""A mask file as hard labels: its ids, their display colors, and the id of unlabeled pixels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import ImageColor

from crispseg.core.labels import Color, get_default_ignore_index
from crispseg.core.limits import MAX_LABELS, check_limit
from crispseg.core.mattes import is_soft_mask
from crispseg.core.unknown_label import are_gray_levels, infer_unknown_label
from crispseg.io.lazy_array import LazyArray
from crispseg.io.mask_decoding.codes import TRANSPARENT, MaskSource, unpack_color
from crispseg.io.mask_decoding.decoder import COLOR_TOLERANCE, IGNORED, MaskDecoder
from crispseg.io.mask_decoding.encoding import NotMasksError, infer_encoding
from crispseg.io.mask_decoding.histogram import compute_histogram
from crispseg.io.masks import get_nodata_id, load_mask, open_stored_ids
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import compute_runs

_MAX_PLAIN_VALUE_COUNT = 8
"""A mask with more gray values than this may have antialiased edges."""
_SAMPLE_PIXEL_COUNT = 1 << 18


@dataclass(frozen=True)
class RoughMask:
    ids: LazyArray
    values: list[int]
    """The sorted distinct ids."""
    colors: dict[int, Color] = field(default_factory=dict)
    """The display color of each id, if the file defines them."""
    unknown: int | None = None


def find_unique_values(labels: LazyArray) -> np.ndarray:
    """Return the sorted distinct values of a label map, which is read in chunks."""
    values = np.empty(0, labels.dtype)
    for window in labels.iterate_chunks():
        values = np.union1d(values, compute_runs(labels[window])[0])
        check_limit(len(values) - 1, MAX_LABELS, "distinct labels", "Check that this is a label map, not an image.")
    return values


def infer_decoder(sources: Sequence[MaskSource]) -> MaskDecoder:
    """Return one decoder for the colors or the antialiased gray levels of all these masks."""
    try:
        encoding = infer_encoding(compute_histogram(sources), may_be_instances=False)
    except NotMasksError as error:
        path = sources[0].path if isinstance(sources[0], Raster) else sources[0]
        raise InputError(
            f"{path} has no flat regions, so it is not a mask. Pass the image first, and probabilities as probs=.",
            parameter="probs",
        ) from error
    if not encoding.by_color:  # Gray levels keep their values.
        return MaskDecoder(
            {code: code for code in encoding.ids}, max(encoding.ids) + 1, False, encoding.unmapped_policy
        )
    return MaskDecoder(encoding.ids, encoding.label_count, True, encoding.unmapped_policy)


def read_rough_mask(
    raster: Raster, unknown: int | str | None = "auto", decoder: MaskDecoder | None = None
) -> RoughMask:
    """Open a mask. Ids are read in windows; colors and lossy files are decoded in full.

    `unknown` is an id, a color, "transparent", "none" or None, or "auto" for the rule of `infer_unknown_label`.
    """
    ids, text = open_stored_ids(raster), str(unknown).strip().lower()
    if decoder is not None and decoder.by_color:
        mask = _decode_mask(raster, decoder)
    elif ids is None or raster.format == "bitmap" or raster.lossy:
        mask = _read_bitmap_mask(raster, decoder)
    else:
        mask = _read_scalar_mask(raster, ids, raster.palette)
    if text == "transparent":
        return _mark_transparent_pixels(mask, raster)
    if text == "auto":
        nodata_id = get_nodata_id(raster.nodata)
        if raster.nodata and len(mask.values) == 2 and nodata_id in mask.values and 0 not in mask.values:
            return mask  # Objects on a nodata background. Filling it in would cover the image with their class.
        return _mark_conventional_ids(mask, nodata_id)
    if text == "none":
        return mask
    if re.fullmatch(r"-?\d+", text):
        return _mark_unknown(mask, [value for value in mask.values if value == int(text)])
    return _mark_unknown(mask, _find_ids_of_color(mask, _parse_color(text)))


def _read_bitmap_mask(raster: Raster, decoder: MaskDecoder | None) -> RoughMask:
    stored = load_mask(raster)
    if stored.is_color:
        return _decode_mask(raster, decoder or infer_decoder([raster]))
    ids = LazyArray.from_array(stored.fill_nodata())
    if stored.lossy and stored.values.any() and not _is_matte(ids):
        return _decode_mask(raster, decoder or infer_decoder([raster]))
    return _read_scalar_mask(raster, ids, stored.palette)


def _read_scalar_mask(raster: Raster, ids: LazyArray, palette: np.ndarray | None) -> RoughMask:
    values = find_unique_values(ids).tolist()
    if palette is not None and not (palette == np.arange(len(palette))[:, None]).all():
        return RoughMask(ids, values, dict(enumerate(map(tuple, palette.tolist()))))
    if len(values) > _MAX_PLAIN_VALUE_COUNT:
        if _is_matte(ids):
            threshold = (255 if values[-1] <= 255 else 65535) / 2
            ids = ids.map(lambda levels: (levels > threshold) * np.uint8(255), np.uint8)
            values = find_unique_values(ids).tolist()
        elif raster.format == "bitmap" and ids.dtype == np.uint8 and values[-1] > 127:
            return _decode_mask(raster, infer_decoder([raster]))
    return RoughMask(ids, values, _get_gray_colors(values))


def _is_matte(levels: LazyArray) -> bool:
    """Whether `levels` is one object's probability or opacity, as opposed to ids or antialiased gray levels."""
    if levels.dtype not in (np.uint8, np.uint16):
        return False
    if not is_soft_mask(levels.append_axis().moveaxis(-1, 0)):
        return False
    sample = levels.read_thumbnail(levels.ndim, _SAMPLE_PIXEL_COUNT)
    full_scale = 255 if sample.max() <= 255 else 65535
    histogram = np.histogram(sample, 15, (0.125 * full_scale, 0.875 * full_scale))[0]
    is_mostly_saturated = histogram.sum() < sample.size / 2 and sample.max() > full_scale / 2
    # A gray class, unlike a ramp, makes a peak in the histogram.
    return bool(is_mostly_saturated and histogram.max() <= max(histogram.sum() / 3, 8))


def _decode_mask(raster: Raster, decoder: MaskDecoder) -> RoughMask:
    decoded = decoder(raster)
    is_8_bit_gray = not decoder.by_color and decoded.max() < 256
    ids = LazyArray.from_array(decoded.astype(np.uint8) if is_8_bit_gray else decoded)
    values = find_unique_values(ids).tolist()
    if not decoder.by_color:
        return RoughMask(ids, values, _get_gray_colors(values))
    ignore_index = get_default_ignore_index(decoder.label_count)
    colors = {
        ignore_index if label == IGNORED else label: unpack_color(code)
        for code, label in reversed(list(decoder.ids.items()))
        if code != TRANSPARENT
    }
    return RoughMask(ids, values, colors)


def _get_gray_colors(values: list[int]) -> dict[int, Color]:
    """Display levels, such as 0, 128 and 255, stay gray in the output."""
    is_gray = 0 <= values[0] <= values[-1] == 255 and are_gray_levels(values)
    return {value: (value, value, value) for value in values} if is_gray else {}


def _mark_conventional_ids(mask: RoughMask, nodata_id: int) -> RoughMask:
    """A mask can have both nodata and a void id such as 255."""
    unknown_ids: list[int] = []
    values = mask.values
    while (unknown := infer_unknown_label(values, nodata=nodata_id, negative=not unknown_ids)) is not None:
        unknown_ids.append(unknown)
        values = [value for value in values if value != unknown]
    return _mark_unknown(mask, unknown_ids)


def _mark_unknown(mask: RoughMask, unknown_ids: list[int]) -> RoughMask:
    """Merge `unknown_ids` into the first of them."""
    if len(unknown_ids) > 1:
        merged = mask.ids.map(lambda ids: np.where(np.isin(ids, unknown_ids), unknown_ids[0], ids).astype(ids.dtype))
        mask = replace(mask, ids=merged, values=[value for value in mask.values if value not in unknown_ids[1:]])
    return replace(mask, unknown=unknown_ids[0] if unknown_ids else None)


def _find_ids_of_color(mask: RoughMask, color: Color) -> list[int]:
    """A palette can hold one color several times."""
    tolerance = COLOR_TOLERANCE if mask.colors else 0
    colors = {value: mask.colors.get(value, (value,) * 3) for value in mask.values}
    return [value for value, displayed in colors.items() if np.abs(np.subtract(displayed, color)).max() <= tolerance]


def _mark_transparent_pixels(mask: RoughMask, raster: Raster) -> RoughMask:
    if not raster.has_alpha:
        raise InputError(
            f"unknown= is 'transparent', but {raster.path} has no transparency. Pass an id or a color.",
            parameter="unknown",
        )
    is_transparent = raster.move_channels_last().pixels[()][..., -1] == 0
    unused_id = max(mask.values) + 1
    ids = LazyArray.from_array(np.where(is_transparent, np.min_scalar_type(unused_id).type(unused_id), mask.ids[()]))
    return RoughMask(ids, find_unique_values(ids).tolist(), mask.colors, unused_id if is_transparent.any() else None)


def _parse_color(text: str) -> Color:
    try:
        red, green, blue = ImageColor.getrgb(f"rgb({text.strip('()')})" if re.match(r"\(?\d+ *,", text) else text)[:3]
    except ValueError:
        raise InputError(
            f"unknown= got {text!r}. Expected an id such as 255, a color such as black, 0,0,0 or #000000, "
            "or one of transparent, auto and none.",
            parameter="unknown",
        ) from None
    return red, green, blue
