"""Detecting masks that store class k as the value k + 1, and reserve 0 for unlabeled pixels.

ADE20K and many land-cover maps do so. MMSegmentation calls the conversion `reduce_zero_label`, and Transformers calls
it `do_reduce_labels`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from crispseg.data.class_rows import ClassRow
from crispseg.data.class_tables import ClassTable
from crispseg.io.mask_decoding.decoder import IGNORED
from crispseg.io.mask_decoding.encoding import MaskEncoding, MaskValues
from crispseg.utils.errors import InputError

ADE20K_CLASS_COUNT = 150
_ADE20K_FIRST_NAMES = ["wall", "building", "sky", "floor", "tree"]


def create_one_based_table(
    encoding: MaskEncoding, mask_values: MaskValues, *, is_zero_nodata: bool
) -> ClassTable | None:
    """Return numbered classes for masks without a class table if their 0 is unlabeled, and otherwise None.

    A declared nodata value of 0 beside a single other value is the background of a binary mask.
    """
    values = _list_class_values(encoding, mask_values)
    if not values or not (mask_values == "one-based" or (is_zero_nodata and len(values) > 1)):
        return None
    values = list(range(1, max(values) + 1)) if encoding.kind == "ids" else values
    return _assign_values([ClassRow(f"class {label}") for label in range(len(values))], values)


def resolve_label_offset(
    table: ClassTable, encoding: MaskEncoding, mask_values: MaskValues, *, is_zero_nodata: bool
) -> ClassTable | None:
    """Return `table` with each class's mask value if the masks' 0 is unlabeled, and otherwise None."""
    if mask_values not in ("auto", "one-based") or not (values := _list_class_values(encoding, mask_values)):
        return None
    rows = table.numbered_rows
    is_forced = mask_values == "one-based"
    is_zero_nodata = is_zero_nodata and len(rows) > 1
    listed_values = [row.value for row in rows if row.value is not None]
    positions = range(1, len(rows) + 1)

    if listed_values and 0 not in listed_values:
        is_unlabeled = is_forced or is_zero_nodata
        return ClassTable((ClassRow("ignore", 0), *table.rows), table.path) if is_unlabeled else None
    if (is_forced or is_zero_nodata) and len(rows) > 2 and (rows[0].is_void or rows[0].is_ignore):
        # The first row names the unlabeled pixels themselves.
        return _assign_values(rows[1:], listed_values[1:] or positions[:-1], table.path)
    if is_forced:
        return _assign_values(rows, [value + 1 for value in listed_values] or positions, table.path)
    if listed_values and not (table.has_model_indices and listed_values == list(range(len(rows)))):
        return None
    if encoding.kind != "ids":
        return _assign_values(rows, values, table.path) if is_zero_nodata and len(values) == len(rows) else None
    if any(row.is_background or row.is_void or row.is_ignore for row in rows) or len(rows) == 1:
        return None

    statistics, exceeds_table = encoding.statistics, max(values) == len(rows)
    # Masks that were already converted mark their unlabeled pixels with 255.
    is_converted = 255 in statistics and not exceeds_table
    if is_zero_nodata or (table.reduces_labels and not is_converted) or (exceeds_table and 0 not in statistics):
        return _assign_values(rows, positions, table.path)
    is_zero_dominant = max(statistics, key=lambda code: statistics[code].pixel_count) == 0
    if exceeds_table and (listed_values or not is_zero_dominant):
        raise InputError(
            f"{table} names {len(rows)} classes, but the masks hold the values 0 to {len(rows)}, as "
            f"{statistics[len(rows)].example_path} does. If 0 is unlabeled, use mask_values=one-based. If 0 is the "
            f"background, list it first in classes=. If {len(rows)} is unlabeled, list a last class named 'ignore'.",
            parameter=("mask_values", "classes"),
        )
    return None


def _list_class_values(encoding: MaskEncoding, mask_values: MaskValues) -> list[int]:
    """List the nonzero scalar values that occur as classes in the masks."""
    if encoding.by_color and mask_values == "one-based":
        raise InputError(
            "mask_values=one-based applies to ids, but the masks hold colors. Exclude a color with ignore=.",
            parameter=("mask_values", "ignore"),
        )
    if encoding.by_color or encoding.unmapped_policy != "refuse":
        return []
    return sorted(code for code in encoding.statistics if code and encoding.ids.get(code, IGNORED) != IGNORED)


def _assign_values(rows: Sequence[ClassRow], values: Iterable[int], path: Path | None = None) -> ClassTable:
    valued_rows = (replace(row, value=value) for row, value in zip(rows, values, strict=False))
    return ClassTable((ClassRow("ignore", 0), *valued_rows), path)


def normalize_ade20k_table(table: ClassTable) -> ClassTable:
    """If `table` lists ADE20K's classes, numbered from 0 or from 1, reduce it to one unique name for each."""
    names = list(map(_get_first_synonym, table.rows))
    if len(names) != ADE20K_CLASS_COUNT or [name.lower() for name in names[:5]] != _ADE20K_FIRST_NAMES:
        return table
    rows = (
        ClassRow(name if names.count(name) == 1 else f"{name} ({label})", color=row.color)
        for label, (name, row) in enumerate(zip(names, table.rows, strict=True))
    )
    return ClassTable(tuple(rows), table.path, reduces_labels=True)


def _get_first_synonym(row: ClassRow) -> str:
    """Return "building" for ADE20K's "building, edifice"."""
    return row.name.replace(";", ",").partition(",")[0].strip()
