"""Entries and labels for the layouts whose ground truth is stored as mask files."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from crispseg.core.labels import LabelSet
from crispseg.data.class_rows import ClassRow
from crispseg.data.class_tables import ClassTable
from crispseg.data.dataset import Entry, Problem
from crispseg.data.formats.source import DatasetSource
from crispseg.data.label_mapping import LabelMapping, TableMismatchError, create_label_set, infer_label_mapping
from crispseg.io.mask_decoding.decoder import IGNORED, MaskDecoder


def create_entries(source: DatasetSource, pairs: Mapping[Path, Path], decoder: MaskDecoder) -> list[Entry]:
    """Create an entry for each (image, mask) pair."""
    return [source.create_mask_entry(image, mask, decoder) for image, mask in pairs.items()]


def read_pairs(
    source: DatasetSource, pairs: Mapping[Path, Path], default_table: ClassTable | None = None
) -> tuple[list[Entry], LabelSet]:
    """Infer the labels from the masks and their class tables. Tables of different directories are merged by name."""
    distinct_tables: dict[tuple[ClassRow, ...], ClassTable] = {}
    groups: dict[ClassTable | None, dict[Path, Path]] = defaultdict(dict)
    groups_by_directory: dict[Path, dict[Path, Path]] = {}
    for image, mask in pairs.items():
        if mask.parent not in groups_by_directory:
            table = source.select_class_table(mask) or default_table
            groups_by_directory[mask.parent] = groups[table and distinct_tables.setdefault(table.rows, table)]
        groups_by_directory[mask.parent][image] = mask

    mappings = []
    for table, group in groups.items():
        mappings.append(_infer_mapping(source, list(group.values()), table))
        source.notes += mappings[-1].notes
    if len(mappings) == 1:
        return create_entries(source, pairs, mappings[0].decoder), mappings[0].labels

    rows: dict[str, ClassRow] = {}
    for mapping in sorted(mappings, key=lambda mapping: -len(mapping.labels)):
        for name, color in zip(mapping.labels.names, mapping.labels.colors or (), strict=True):
            rows.setdefault(name, ClassRow(name, color=color))
    labels = create_label_set(list(rows.values()))
    entries = []
    for mapping, group in zip(mappings, groups.values(), strict=True):
        merged_ids = {IGNORED: IGNORED} | dict(enumerate(map(labels.id_of, mapping.labels.names)))
        ids = {code: merged_ids[label] for code, label in mapping.decoder.ids.items()}
        entries += create_entries(source, group, replace(mapping.decoder, ids=ids, label_count=len(labels)))
    return entries, labels


def _infer_mapping(source: DatasetSource, masks: list[Path], table: ClassTable | None) -> LabelMapping:
    try:
        return infer_label_mapping(masks, table, source.mask_values, source.progress)
    except TableMismatchError as error:
        if source.table or not (table and table.path):
            raise
        # The caller did not pass this table, and the masks can be decoded without it.
        source.problems.append(Problem(table.path, f"{error} Until then it is not used."))
        source.used_table_paths[:] = [path for path in source.used_table_paths if path != table.path]
        return infer_label_mapping(masks, None, source.mask_values, source.progress)
