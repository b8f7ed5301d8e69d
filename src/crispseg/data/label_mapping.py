"""Combining the encoding of mask files with a class table, or generated names, into labels and a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crispseg.core.labels import Color, LabelSet
from crispseg.data.class_rows import ClassRow
from crispseg.data.class_tables import ClassTable
from crispseg.data.label_offsets import create_one_based_table, normalize_ade20k_table, resolve_label_offset
from crispseg.io.colors import create_default_palette
from crispseg.io.mask_decoding.codes import (
    BLACK,
    GRAY_MULTIPLIER,
    TRANSPARENT,
    VOC_VOID,
    pack_colors,
    unpack_color,
    unpack_colors,
)
from crispseg.io.mask_decoding.decoder import COLOR_TOLERANCE, IGNORED, MaskDecoder, find_nearest_codes
from crispseg.io.mask_decoding.encoding import MaskEncoding, MaskValues, find_class_colors, infer_encoding
from crispseg.io.mask_decoding.histogram import MaskHistogram, StatisticsByCode, compute_histogram, merge_statistics
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import sample_evenly
from crispseg.utils.types import ProgressCallback

_MAX_SAMPLED_MASKS = 200
"""The number of masks read when a table lists the classes. Without a table all are read, as any may add a class."""


class TableMismatchError(InputError):
    """The rows of a class table cannot be matched to the codes in the masks."""


@dataclass(frozen=True)
class LabelMapping:
    """The labels of a set of masks, the decoder that reads them, and notes on what was inferred."""

    labels: LabelSet
    decoder: MaskDecoder
    notes: tuple[str, ...] = ()


def infer_label_mapping(
    paths: Sequence[Path],
    table: ClassTable | None,
    mask_values: MaskValues = "auto",
    progress: ProgressCallback | None = None,
) -> LabelMapping:
    """Infer the labels and the decoder of the masks at `paths`."""
    histogram = compute_histogram(paths if table is None else sample_evenly(paths, _MAX_SAMPLED_MASKS), progress)
    # A sample can miss a rare class, so all masks confirm the result.
    if (
        histogram.only_value_beside_nodata is not None
        and (value := compute_histogram(paths).only_value_beside_nodata) is not None
    ):
        raise InputError(
            f"The masks, such as {paths[0]}, hold only the value {value} and unlabeled nodata pixels. If the "
            f"nodata value is the {'background' if value else 'object'}, remove its declaration, for example with "
            "`rio edit-info --unset-nodata`."
        )
    is_zero_nodata = histogram.is_zero_nodata and mask_values == "auto"
    if table is None:
        encoding = infer_encoding(histogram, mask_values)
        one_based_table = create_one_based_table(encoding, mask_values, is_zero_nodata=is_zero_nodata)
        return _map_one_based(one_based_table, encoding) if one_based_table else _map_without_table(histogram, encoding)
    if mask_values in ("auto", "one-based"):
        table = normalize_ade20k_table(table)
    if mask_values in ("auto", "colors") and _is_color_coded(histogram, table):
        colors = [None if row.color is None else int(pack_colors(row.color)) for row in table.rows]
        return _map_by_code(table, colors, histogram.colors, by_color=True, lossy=histogram.lossy)

    rows = [row for row in table.rows if not row.is_excluded]
    if not rows:
        raise InputError(f"{table} lists only ignored classes. Add at least one other class.")
    encoding = infer_encoding(histogram, mask_values, may_be_instances=len(rows) <= 2)
    if one_based_table := resolve_label_offset(table, encoding, mask_values, is_zero_nodata=is_zero_nodata):
        return _map_one_based(one_based_table, encoding)
    if not encoding.by_color and encoding.kind != "instances" and rows[0].value is not None:
        values = [row.value for row in table.rows]
        stored_values = encoding.ids.keys() & encoding.statistics.keys()
        has_jpeg_levels = histogram.lossy and max(row.value or 0 for row in rows) >= 32
        if stored_values - {0} <= set(values) or has_jpeg_levels or encoding.kind == "ids":
            lossy = encoding.unmapped_policy == "nearest"
            return _map_by_code(table, values, encoding.statistics, by_color=False, lossy=lossy)
    return _map_by_order(table, sorted(rows, key=lambda row: row.value or 0), encoding)


def create_label_set(rows: Sequence[ClassRow], background: Sequence[int] | None = None) -> LabelSet:
    """Create labels for `rows` in order, each with a color and a unique name."""
    names: dict[str, None] = {}
    for label, row in enumerate(rows):
        names[f"{row.name} ({label})" if row.name in names else row.name] = None
    colors = [
        row.color or default for row, default in zip(rows, create_default_palette(len(rows)).tolist(), strict=True)
    ]
    if background is None:
        named = [label for label, row in enumerate(rows) if row.is_background]
        background = named or [label for label, row in enumerate(rows) if row.is_void] or [0]
    return LabelSet(names, colors, background)


def _map_one_based(table: ClassTable, encoding: MaskEncoding) -> LabelMapping:
    """Map by the values of `table`, in which 0 is ignored."""
    mapping = _map_by_code(table, [row.value for row in table.rows], encoding.statistics, by_color=False, lossy=False)
    labels = mapping.labels
    if not any(row.is_background for row in table.rows):
        labels = LabelSet(labels.names, labels.colors, [labels.ignore])
    note = "The mask value 0 marks unlabeled pixels. If it is a class, use mask_values=ids."
    return LabelMapping(labels, mapping.decoder, (note, *mapping.notes))


def _is_color_coded(histogram: MaskHistogram, table: ClassTable) -> bool:
    """Test whether the masks' colors, rather than their scalar values, identify the rows of `table`."""
    listed = np.array([pack_colors(row.color) for row in table.rows if row.color is not None])
    if not listed.size:
        return False
    if histogram.rgb_statistics:
        is_dark = unpack_colors(np.array(list(histogram.rgb_statistics))).max() < 32
        return not is_dark or bool(histogram.rgb_statistics.keys() - {BLACK} <= set(listed.tolist()))
    mask_colors = np.array(
        [color for color in find_class_colors(histogram) if color not in (BLACK, VOC_VOID)], np.int64
    )
    if (
        histogram.gray_statistics.keys() - {0}
        and not histogram.lossy
        and min(histogram.gray_statistics.keys() - {0}) < 8
    ):
        return bool(mask_colors.size and np.isin(mask_colors, listed).all())
    tolerance = 16 if histogram.lossy else COLOR_TOLERANCE
    return bool(mask_colors.size and (find_nearest_codes(mask_colors, listed, by_color=True)[1] <= tolerance).all())


def _map_by_code(
    table: ClassTable, codes: Sequence[int | None], statistics: StatisticsByCode, *, by_color: bool, lossy: bool
) -> LabelMapping:
    """Map by `codes`, which holds the mask value or packed color of each row of `table`."""
    pairs = list(dict.fromkeys(zip(table.rows, codes, strict=True)))
    pairs.sort(key=lambda pair: pair[0].value or 0)
    notes = []
    if 0 not in codes and 0 in statistics and (not by_color or statistics[0].is_solid):
        pairs.insert(0, (ClassRow("background", color=(0, 0, 0)), 0))
        notes.append(f"The masks hold {'black' if by_color else '0'}, which {table} lacks. It is read as background.")

    # "Void" marks a few unlabeled pixels in some data sets, and the background in others.
    fractions = _compute_pixel_fractions(statistics, [row_code for _, row_code in pairs], by_color)
    has_background = any(row.is_background for row, _ in pairs)
    ignored = {row for row, _ in pairs if row.is_excluded}
    for row, row_code in pairs:
        if row.is_void and row not in ignored and row_code is not None and len(pairs) - len(ignored) > 2:
            if (has_background or fractions[row_code] < 1 / 3) and (by_color or row is pairs[-1][0]):
                ignored.add(row)
                notes.append(f"{row.name!r} is ignored. To learn and score it, rename it in {table}.")
            else:
                notes.append(
                    f"{row.name!r} ({fractions[row_code]:.0%} of pixels) is a class. To exclude it, use ignore=."
                )

    # Rows with the same name are one class with several codes.
    by_name: dict[str, ClassRow] = {}
    for row, _ in pairs:
        if row not in ignored:
            by_name.setdefault(row.name, row)
    labels = create_label_set(list(by_name.values()))
    label_by_name = {name: label for label, name in enumerate(by_name)}
    ids: dict[int, int] = {}
    for row, row_code in pairs:
        label = IGNORED if row in ignored else label_by_name[row.name]
        if row_code is not None and ids.setdefault(row_code, label) != label and fractions[row_code]:
            raise InputError(f"{table} gives {row.name!r} the color of another class. Each needs its own.")
    if by_color:
        ids.setdefault(TRANSPARENT, labels.background[0])
    if not lossy:
        ids.setdefault(VOC_VOID if by_color else labels.ignore, IGNORED)
    if not by_color and any(label not in (row_code, IGNORED) for row_code, label in ids.items()):
        notes.append(f"The mask values are renumbered to the class ids 0 to {len(labels) - 1}, in order.")
    error_hint = f"Correct the mask, or add the class to {table}."
    return LabelMapping(
        labels, MaskDecoder(ids, len(labels), by_color, "nearest" if lossy else "refuse", error_hint), tuple(notes)
    )


def _compute_pixel_fractions(
    statistics: StatisticsByCode, codes: Sequence[int | None], by_color: bool
) -> dict[int, float]:
    defined_codes = [row_code for row_code in codes if row_code is not None]
    pixels = np.array([value_statistics.pixel_count for value_statistics in statistics.values()])
    closest, distance = find_nearest_codes(np.array(list(statistics)), np.array(defined_codes), by_color)
    counts = np.bincount(closest, pixels * (distance <= COLOR_TOLERANCE * by_color), len(defined_codes)) / pixels.sum()
    return {row_code: float(counts[defined_codes.index(row_code)]) for row_code in defined_codes}


def _map_by_order(table: ClassTable, rows: list[ClassRow], encoding: MaskEncoding) -> LabelMapping:
    """Map `rows`, which have no usable codes, to the ids or levels of `encoding` in order."""
    notes = [encoding.note] if encoding.note else []
    statistics = encoding.statistics
    max_label = max(
        [label for code, label in encoding.ids.items() if code in statistics] + [int(encoding.kind == "instances")]
    )
    is_zero_dominant = max(statistics, key=lambda code: statistics[code].pixel_count) == 0
    is_one_short = max_label == len(table.numbered_rows if encoding.kind == "ids" else rows) and is_zero_dominant
    if not any(row.is_background for row in rows) and (len(rows) == 1 or is_one_short):
        rows = [ClassRow("background"), *rows]
        notes.append(f"{table} has one name too few for the masks, so class 0 is read as background.")
    if encoding.kind == "ids":
        if not encoding.by_color:
            rows = [row for row in rows if row not in table.rows] + table.numbered_rows
            numbered = ClassTable(tuple(replace(row, value=label) for label, row in enumerate(rows)), table.path)
            mapping = _map_by_code(numbered, range(len(rows)), statistics, by_color=False, lossy=False)
            return replace(mapping, notes=(*notes, *mapping.notes))
        encoding = replace(encoding, ids={code: label for code, label in encoding.ids.items() if label < len(rows)})
    elif encoding.kind == "colors":
        raise TableMismatchError(
            f"The masks hold colors, but {table} does not list the color of each class. Add the columns r,g,b."
        )
    elif encoding.label_count != len(rows):
        raise TableMismatchError(
            f"{table} names {len(rows)} classes, but the masks hold {encoding.label_count} distinct codes. "
            "Add each class's mask value to the table, or use mask_values=ids.",
            parameter="mask_values",
        )
    error_hint = f"Correct the mask, or add the class to {table}."
    decoder = MaskDecoder(encoding.ids, len(rows), encoding.by_color, encoding.unmapped_policy, error_hint)
    return LabelMapping(create_label_set(rows), decoder, tuple(notes))


def _map_without_table(histogram: MaskHistogram, encoding: MaskEncoding) -> LabelMapping:
    count = encoding.label_count
    notes = [encoding.note] if encoding.note else []
    codes = {label: code for code, label in reversed(encoding.ids.items())}
    colors: dict[int, Color] = {}
    if encoding.kind == "ids" and not encoding.by_color:
        colors = {
            index: unpack_color(color) for index, color in histogram.palette_statistics if color % GRAY_MULTIPLIER
        }
    elif encoding.by_color and encoding.kind != "binary":
        colors = {label: unpack_color(code) for label, code in codes.items()}

    if count == 2:
        names = ["background", "foreground"]
        if encoding.kind == "binary" and _covers_border(codes.get(1), encoding):
            names.reverse()
            colors = {
                1 - label: unpack_color(int(code)) for label, code in enumerate(pack_colors(create_default_palette(2)))
            }
            notes.append("Class 1 surrounds class 0, so it is the background. If not, use classes=background,object.")
    elif encoding.kind == "colors":
        names = [f"#{codes[label]:06x}" for label in range(count)]
    else:
        names = [f"class {label}" for label in range(count)]
    ignored = [code for code, label in encoding.ids.items() if label == IGNORED and code in encoding.statistics]
    if ignored and not encoding.by_color:
        notes.append(f"The mask value {ignored[0]} marks unlabeled pixels. If it is a class, use mask_values=levels.")
    labels = create_label_set([ClassRow(name, color=colors.get(label)) for label, name in enumerate(names)])
    return LabelMapping(
        labels, MaskDecoder(encoding.ids, count, encoding.by_color, encoding.unmapped_policy), tuple(notes)
    )


def _covers_border(code: int | None, encoding: MaskEncoding) -> bool:
    """Test whether `code` covers far more of the masks' border than of their area, as a background does."""
    statistics = encoding.statistics
    if encoding.unmapped_policy == "nearest":
        codes = np.array([stored for stored in encoding.ids if stored != TRANSPARENT])
        snapped = codes[find_nearest_codes(np.array(list(statistics)), codes, encoding.by_color)[0]]
        statistics = merge_statistics(zip(snapped.tolist(), statistics.values(), strict=True))
    if code not in statistics or len(statistics) < 2:
        return False
    border = statistics[code].border_count / sum(
        value_statistics.border_count for value_statistics in statistics.values()
    )
    area = statistics[code].pixel_count / sum(value_statistics.pixel_count for value_statistics in statistics.values())
    return border > 0.95 or (border > 0.75 and 1 - border < (1 - area) / 2)
