"""Inferring from a histogram of mask codes how they encode classes."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from typing import Literal

import numpy as np

from crispseg.core.unknown_label import are_gray_levels
from crispseg.io.filenames import MEDICAL_SUFFIXES, get_suffix
from crispseg.io.mask_decoding.codes import BLACK, TRANSPARENT, VOC_IDS, WHITE, read_codes, unpack_colors
from crispseg.io.mask_decoding.decoder import (
    COLOR_TOLERANCE,
    IGNORED,
    UnmappedValuePolicy,
    find_blended_colors,
    find_nearest_codes,
    format_code,
    is_between_regions,
)
from crispseg.io.mask_decoding.histogram import MaskHistogram, StatisticsByCode, merge_statistics
from crispseg.utils.errors import InputError

MaskValues = Literal["auto", "ids", "one-based", "levels", "colors", "binary", "instances"]

_JPEG_NOISE = 16
"""Two constant regions of a JPEG belong to one class if they differ by at most this many levels."""
_JPEG_RINGING = 64
"""The largest overshoot of JPEG compression beside an edge, in levels."""
_MIN_GRAY_LEVEL = 32
"""Gray levels meant for display start at or above this value, and class ids start below it."""
_MIN_INSTANCE_COUNT = 16
_MAX_COLOR_COUNT = 1024


class NotMasksError(InputError):
    """The files have no constant regions, so they are images or scores."""


@dataclass(frozen=True)
class MaskEncoding:
    """A mapping from stored codes to class ids, without class names."""

    kind: Literal["ids", "levels", "colors", "binary", "instances"]
    ids: dict[int, int]
    statistics: StatisticsByCode
    by_color: bool = False
    unmapped_policy: UnmappedValuePolicy = "refuse"
    note: str | None = None

    @property
    def label_count(self) -> int:
        return max(max(self.ids.values()) + 1, 2 if self.kind in ("binary", "instances", "ids") else 1)


def infer_encoding(
    histogram: MaskHistogram, mask_values: MaskValues = "auto", *, may_be_instances: bool = True
) -> MaskEncoding:
    """Return the most likely encoding of `histogram`, or the one that `mask_values` specifies.

    "one-based" gives the encoding of "ids". The offset is applied together with the class table.
    """
    mask_values = "ids" if mask_values == "one-based" else mask_values
    statistics = _get_scalar_statistics(histogram, trust_indices=mask_values in ("ids", "instances"))
    if statistics is None or mask_values == "colors":
        if mask_values in ("ids", "instances") and histogram.rgb_statistics.keys() - VOC_IDS.keys():
            raise InputError(
                f"The masks hold colors, not {mask_values}. Omit mask_values=, or use mask_values=colors.",
                parameter="mask_values",
            )
        return _infer_color_encoding(histogram, mask_values)
    values = list(statistics)
    if mask_values == "auto" and not histogram.lossy and may_be_instances and _are_instance_masks(histogram):
        mask_values = "instances"
    if mask_values == "instances":
        note = "The masks hold instance ids, so all objects are one class. If they are class ids, use mask_values=ids."
        return MaskEncoding("instances", {0: 0}, statistics, unmapped_policy="foreground", note=note)
    if mask_values == "binary":
        has_other_classes = not histogram.lossy and any(statistics[value].is_solid for value in values[:-1] if value)
        if max(values) < _MIN_GRAY_LEVEL or has_other_classes:
            return MaskEncoding("binary", {0: 0}, statistics, unmapped_policy="foreground")
        return _create_level_encoding([0, max(values)], statistics, antialiased=len(values) > 2)
    if mask_values == "ids" or (mask_values == "auto" and histogram.palette_statistics and set(values) - {0, 255}):
        return _create_id_encoding(values, statistics)
    if histogram.lossy:
        _check_flat_regions(statistics)
        return _create_level_encoding(_find_jpeg_levels(statistics), statistics, antialiased=True)
    if mask_values == "auto" and (levels := _find_antialiased_levels(statistics)):
        return _create_level_encoding(levels, statistics, antialiased=True)
    if values == [0, 1, 255] and mask_values == "auto" and set(histogram.value_summaries) == {(1, 1), (1, 255)}:
        note = "Some masks hold 0 and 1, others 0 and 255, so both 1 and 255 are read as class 1."
        return MaskEncoding("binary", {0: 0, 1: 1, 255: 1}, statistics, note=note)
    if mask_values == "levels" or _are_level_codes(values):
        return _create_level_encoding(values, statistics)
    if len(values) > 2 * _MIN_GRAY_LEVEL:
        _check_flat_regions(statistics)
    return _create_id_encoding(values, statistics)


def _get_scalar_statistics(histogram: MaskHistogram, *, trust_indices: bool) -> StatisticsByCode | None:
    """Return the statistics by scalar value, or None if only the colors identify the classes."""
    if histogram.rgb_statistics:
        channels = unpack_colors(np.array(list(histogram.rgb_statistics)))
        is_single_channel = (
            np.count_nonzero(channels.any(0)) == 1 and 0 < channels[channels > 0].min() < _MIN_GRAY_LEVEL
        )
        if histogram.lossy or TRANSPARENT in histogram.rgb_statistics or not is_single_channel:
            return None
        return merge_statistics(
            [*histogram.scalars.items(), *zip(channels.max(1).tolist(), histogram.rgb_statistics.values(), strict=True)]
        )
    palette_colors = {color for _, color in histogram.palette_statistics}
    palettes_differ = len({index for index, _ in histogram.palette_statistics}) < len(histogram.palette_statistics)
    # PNG optimizers reorder the palette.
    is_reordered = palettes_differ or (palette_colors == {BLACK, WHITE} and len(histogram.palette_statistics) == 2)
    return None if is_reordered and not trust_indices else histogram.scalars


def _are_level_codes(values: list[int]) -> bool:
    """Test whether the sorted `values` are display levels (0, 128, 255) or sparse codes (10, 20, 30), not ids."""
    nonzero_values = [value for value in values if value]
    if not nonzero_values or len(values) > 2 * _MIN_GRAY_LEVEL:
        return False
    is_sparse = max((value for value in values if value != 65535), default=0) > 1024
    has_common_step = len(nonzero_values) > 2 and 255 not in values and gcd(*nonzero_values) >= 10
    return are_gray_levels(values) or is_sparse or has_common_step


def _create_id_encoding(values: list[int], statistics: StatisticsByCode) -> MaskEncoding:
    # 255 is a class where the ids continue up to it or beyond.
    ignore_index = 65535 if any(value >= 254 and value not in (255, 65535) for value in values) else 255
    ids = {value: IGNORED if value in (ignore_index, 65535) else value for value in [0, *values]}
    return MaskEncoding("ids", {**ids, ignore_index: IGNORED}, statistics)


def _create_level_encoding(
    levels: list[int], statistics: StatisticsByCode, *, antialiased: bool = False
) -> MaskEncoding:
    if len(levels) == 1:
        levels = [0, levels[0] if levels[0] >= _MIN_GRAY_LEVEL else 255]
    note = f"The mask values {_format_values(levels)} are read as the classes {_format_values(range(len(levels)))}."
    if antialiased:
        note += " Antialiased pixels map to the nearest of them."
    ids = {level: label for label, level in enumerate(levels)}
    return MaskEncoding(
        "binary" if len(levels) == 2 else "levels", ids, statistics, False, _select_policy(antialiased), note
    )


def _select_policy(antialiased: bool) -> UnmappedValuePolicy:
    return "nearest" if antialiased else "refuse"


def _find_jpeg_levels(statistics: StatisticsByCode) -> list[int]:
    """Find the levels of JPEG masks before compression. A thin class has no solid region, but is an extremum."""
    solid_codes = [value for value in _sort_by_frequency(statistics) if statistics[value].is_solid]
    if max(statistics) < _JPEG_NOISE:
        raise InputError(
            f"{statistics[max(statistics)].example_path} is a JPEG with values up to {max(statistics)}. "
            "JPEG compression does not preserve class ids. Export the masks as PNG."
        )
    levels = _deduplicate_codes(solid_codes, _JPEG_NOISE, by_color=False)
    for extreme in (min(statistics), max(statistics)):
        if all(abs(extreme - level) > _JPEG_RINGING for level in levels):
            levels.append(extreme)
    return sorted(levels)


def _find_antialiased_levels(statistics: StatisticsByCode) -> list[int] | None:
    """Find the levels of masks with antialiased edges. Return None if every value is a class."""
    levels = [value for value, counts in statistics.items() if counts.is_solid or value in (0, 255)]
    intermediate_values = [value for value in statistics if value not in levels]
    if (
        len(levels) < 2
        or not _are_level_codes(levels)
        or not any(_MIN_GRAY_LEVEL <= value < levels[-1] for value in intermediate_values)
    ):
        return None
    _check_flat_regions(statistics)
    if (
        len(intermediate_values) > 4
        or sum(statistics[value].pixel_count for value in intermediate_values)
        < 0.02 * statistics[levels[-1]].pixel_count
    ):
        return levels
    codes = read_codes(statistics[intermediate_values[0]].example_path).to_scalars()
    return levels if is_between_regions(codes, np.isin(codes, intermediate_values)) else None


def _are_instance_masks(histogram: MaskHistogram) -> bool:
    """Test whether each mask numbers its objects 1, 2, 3, ..., with one connected component for each number."""
    if histogram.palette_statistics or histogram.rgb_statistics or not histogram.value_summaries:
        return False
    # In medical volumes, many single-component ids are organs.
    if get_suffix(next(iter(histogram.gray_statistics.values())).example_path) in MEDICAL_SUFFIXES:
        return False
    counts = [count for count, _ in histogram.value_summaries]
    if max(counts) < _MIN_INSTANCE_COUNT or (len(counts) == 1 and histogram.value_summaries.total() > 1):
        return False
    is_wide_dtype = False
    component_count = instance_count = 0
    for source in histogram.examples:
        codes = read_codes(source).codes
        is_wide_dtype |= codes.dtype.itemsize > 1 and codes.min() >= 0
        codes = codes.clip(0)
        component_count += count_components(codes)
        instance_count += int(np.count_nonzero(np.unique(codes)))
    # Cropping leaves gaps in the instance ids. A dtype of 16 or more bits still indicates instances.
    consecutive_count = sum(
        mask_count for (count, max_value), mask_count in histogram.value_summaries.items() if count >= 0.9 * max_value
    )
    allows_missing_ids = is_wide_dtype and max(counts) >= 4 * _MIN_INSTANCE_COUNT
    return component_count <= 1.2 * instance_count and (
        consecutive_count >= 0.8 * histogram.value_summaries.total() or allows_missing_ids
    )


def find_class_colors(histogram: MaskHistogram) -> list[int]:
    """Find the colors that are classes, most frequent first, excluding noise, rounding errors and antialiasing."""
    colors = histogram.colors
    codes = [code for code in _sort_by_frequency(colors) if code != TRANSPARENT]
    if len(codes) > 2 * _MIN_GRAY_LEVEL:
        _check_flat_regions(colors, histogram.uncounted_pixel_count)
    solid_codes = [code for code in codes if colors[code].is_solid]
    if len(solid_codes) > _MAX_COLOR_COUNT:
        raise InputError(
            f"The masks have {len(solid_codes):,} solid colors, but at most {_MAX_COLOR_COUNT:,} can be classes "
            "without a class table. If each object has its own color, use mask_values=binary.",
            parameter="mask_values",
        )
    if histogram.lossy:
        class_colors = _deduplicate_codes(solid_codes, _JPEG_NOISE, by_color=True) or codes[:1]
        if len(class_colors) == 1:
            distance = find_nearest_codes(np.array(codes), np.array(class_colors), by_color=True)[1]
            class_colors += [codes[int(distance.argmax())]] if distance.max() > _JPEG_RINGING else []
        return class_colors
    is_dark = unpack_colors(np.array(codes or [BLACK])).max() < _MIN_GRAY_LEVEL
    class_colors = _deduplicate_codes(solid_codes, 0 if is_dark else COLOR_TOLERANCE, by_color=True)
    thin_codes = np.array([code for code in codes if not colors[code].is_solid], np.int64)
    if len(thin_codes) <= 4 or is_dark:
        return _deduplicate_codes(
            [*class_colors, *thin_codes.tolist()], 0 if is_dark else COLOR_TOLERANCE, by_color=True
        )
    # Distant colors go first, so that a thin class is found before its blends with the surrounding classes.
    total = sum(colors[code].pixel_count for code in thin_codes.tolist())
    thin_codes = thin_codes[
        np.argsort(-find_nearest_codes(thin_codes, np.array(class_colors or [BLACK]), by_color=True)[1], kind="stable")
    ]
    for code in thin_codes.tolist():
        is_frequent = len(thin_codes) <= _MIN_GRAY_LEVEL // 2 or colors[code].pixel_count >= 0.02 * total
        if is_frequent and not find_blended_colors(np.array([code]), np.array(class_colors, np.int64))[0]:
            class_colors = _deduplicate_codes([*class_colors, code], COLOR_TOLERANCE, by_color=True)
    return class_colors


def _infer_color_encoding(histogram: MaskHistogram, mask_values: MaskValues) -> MaskEncoding:
    statistics = histogram.colors
    if mask_values == "binary" and not histogram.lossy and set(statistics) - {BLACK, WHITE}:
        background = BLACK if BLACK in statistics else _sort_by_frequency(statistics)[0]
        return MaskEncoding("binary", {background: 0, TRANSPARENT: 0}, statistics, True, "foreground")
    class_colors = find_class_colors(histogram)
    total = sum(counts.pixel_count for counts in statistics.values())
    if not class_colors or (TRANSPARENT in statistics and statistics[TRANSPARENT].pixel_count > 0.01 * total):
        class_colors = list(dict.fromkeys([*class_colors, BLACK]))
    if set(class_colors) <= VOC_IDS.keys() and BLACK in class_colors and mask_values != "colors":
        note = "The masks use the PASCAL VOC colors, which are read as their ids."
        ids = {color: VOC_IDS[color] for color in class_colors}
        return MaskEncoding("ids", {**ids, TRANSPARENT: 0}, statistics, True, _select_policy(histogram.lossy), note)

    darkest = min(class_colors, key=lambda color: unpack_colors(color).max())
    background = darkest if unpack_colors(darkest).max() <= _JPEG_NOISE else class_colors[0]
    order = [background, *sorted(set(class_colors) - {background})]
    ids = {color: label for label, color in enumerate(order)}
    if len(order) == 2:
        note = f"The mask {' and the '.join(format_code(code, True) for code in order)} are the classes 0 and 1."
    else:
        note = "No class table lists the masks' colors, so each color is a class. Name them with classes=."
    kind: Literal["binary", "colors"] = "binary" if len(order) == 2 else "colors"
    return MaskEncoding(
        kind,
        {**ids, TRANSPARENT: 0},
        statistics,
        True,
        _select_policy(histogram.lossy or len(statistics) > len(ids)),
        note,
    )


def _check_flat_regions(statistics: StatisticsByCode, uncounted_pixel_count: int = 0) -> None:
    pixel_count = sum(counts.pixel_count for counts in statistics.values())
    interior_count = sum(counts.interior_count for counts in statistics.values())
    is_noisy = interior_count < 0.1 * pixel_count or uncounted_pixel_count > pixel_count / 2
    if is_noisy and len(statistics) > 2 * _MIN_GRAY_LEVEL:
        raise NotMasksError(
            f"Files such as {next(iter(statistics.values())).example_path} were selected as masks, but they have no "
            "flat regions, like images or scores. Select the directories with images= and masks=.",
            parameter=("images", "masks"),
        )


def _sort_by_frequency(statistics: StatisticsByCode) -> list[int]:
    return sorted(statistics, key=lambda code: -statistics[code].pixel_count)


def _deduplicate_codes(codes: list[int], tolerance: int, *, by_color: bool) -> list[int]:
    """Drop each code that is within `tolerance` of an earlier one."""
    points = unpack_colors(np.array(codes, np.int64)) if by_color else np.array(codes)[:, None]
    retained_indices: list[int] = []
    for index, point in enumerate(points):
        if not retained_indices or np.abs(points[retained_indices] - point).max(-1).min() > tolerance:
            retained_indices.append(index)
    return [codes[index] for index in retained_indices]


def _format_values(values: Iterable[int]) -> str:
    texts = [str(value) for value in values]
    return ", ".join(texts if len(texts) <= 8 else [*texts[:6], "...", texts[-1]])


def count_components(codes: np.ndarray) -> int:
    """Count the fully connected components of equal nonzero values.

    >>> count_components(np.array([[1, 0, 1], [2, 1, 0], [0, 0, 2]]))
    3
    """
    from scipy import ndimage

    structure = np.ones((3,) * codes.ndim, bool)
    boxes = enumerate(ndimage.find_objects(codes), 1)
    return sum(ndimage.label(codes[box] == code, structure)[1] for code, box in boxes if box)
