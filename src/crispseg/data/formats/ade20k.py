"""ADE20K's scene parsing benchmark (ADEChallengeData2016), whose masks store 150 classes from 1."""

import re
from collections.abc import Mapping
from pathlib import Path

from crispseg.data.class_rows import ClassRow
from crispseg.data.class_tables import ClassTable
from crispseg.data.formats.source import DatasetSource
from crispseg.data.label_offsets import ADE20K_CLASS_COUNT
from crispseg.io.mask_decoding.histogram import compute_histogram
from crispseg.utils.scanning import sample_evenly

_IMAGE_NAME_PATTERN = re.compile(r"ADE_(train|val)_\d{8}")


def create_default_table(source: DatasetSource, pairs: Mapping[Path, Path]) -> ClassTable | None:
    """Return 150 numbered classes if `pairs` are ADE20K without a class table, and otherwise None."""
    if source.tables or source.mask_values != "auto":
        return None
    if not all(_IMAGE_NAME_PATTERN.fullmatch(image.stem) and image.stem == mask.stem for image, mask in pairs.items()):
        return None
    histogram = compute_histogram(sample_evenly(list(pairs.values()), 8))
    # Binary masks that are derived from ADE20K keep its file names.
    if histogram.rgb_statistics or not 2 < max(histogram.scalars.keys() - {255}, default=0) <= ADE20K_CLASS_COUNT:
        return None
    return ClassTable(tuple(ClassRow(f"class {label}") for label in range(ADE20K_CLASS_COUNT)), reduces_labels=True)
