"""CamVid in the version of SegNet, with 11 classes and one id for unlabeled pixels."""

import re
from collections.abc import Mapping
from pathlib import Path

from crispseg.core.labels import LabelSet
from crispseg.data.dataset import Dataset
from crispseg.data.formats.mask_files import create_entries
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.split_lists import apply_split_lists, find_split_lists
from crispseg.io.mask_decoding.decoder import IGNORED, MaskDecoder
from crispseg.io.mask_decoding.histogram import compute_histogram
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import sample_evenly

CLASSES = {
    "Sky": (128, 128, 128),
    "Building": (128, 0, 0),
    "Pole": (192, 192, 128),
    "Road": (128, 64, 128),
    "Sidewalk": (60, 40, 222),
    "Tree": (128, 128, 0),
    "SignSymbol": (192, 128, 128),
    "Fence": (64, 64, 128),
    "Car": (64, 0, 128),
    "Pedestrian": (64, 64, 0),
    "Bicyclist": (0, 128, 192),
    "Unlabelled": (0, 0, 0),
}
_CAR_ID, UNLABELED_ID = 8, 11
FULL_SIZES = {"train": 367, "val": 101, "test": 233, "train+val": 468, None: 701}
_FRAME_NAME = re.compile(r"(0001TP|0006R0|0016E5|Seq05VD)_", re.IGNORECASE)


def read_camvid(source: DatasetSource, pairs: Mapping[Path, Path]) -> Dataset | None:
    """Return CamVid if the names and ids of `pairs` match it. Other data sets use the same layout."""
    matches_name = "camvid" in source.root.resolve().name.lower() and not source.tables
    matches_name = matches_name or all(_FRAME_NAME.match(image.name) for image in pairs)
    if source.protocol is None:
        matches_layout = (
            all(mask.parent.name.lower().endswith("annot") for mask in pairs.values()) and not source.tables
        )
        if (
            source.table
            or source.is_format_explicit
            or source.mask_values != "auto"
            or not (matches_name or matches_layout)
        ):
            return None
    histogram = compute_histogram(sample_evenly(list(pairs.values()), 8))
    max_id = max(histogram.scalars.keys() - {255}, default=0)
    if histogram.rgb_statistics or not 1 < max_id <= UNLABELED_ID:
        return None
    # Copies whose classes were merged keep CamVid's names, but lack its higher ids.
    if source.protocol is None and max_id < (_CAR_ID if matches_name else UNLABELED_ID):
        return None
    if source.protocol is None and not matches_name:
        source.notes.append("The layout and ids are CamVid's. If the classes are your own, use format=folder.")

    label_count = _parse_protocol(source.protocol or "11")
    labels = LabelSet(
        list(CLASSES)[:label_count], list(CLASSES.values())[:label_count], [UNLABELED_ID if label_count == 12 else 255]
    )
    void = UNLABELED_ID if label_count == 12 else IGNORED
    ids = {label: label for label in range(UNLABELED_ID)} | {UNLABELED_ID: void, 255: void}
    entries = create_entries(source, pairs, MaskDecoder(ids, label_count, error_hint="CamVid's masks hold 0 to 11."))
    protocol = f"{label_count}-class protocol (Unlabelled {'is a class' if label_count == 12 else 'ignored'})"
    entries = apply_split_lists(source, entries, find_split_lists(source))
    return source.create_dataset(entries, labels, "CamVid", protocol=protocol, full_sizes=FULL_SIZES)


def _parse_protocol(protocol: str) -> int:
    if match := re.fullmatch(r"(?:camvid)?[-_ ]?(11|12)(?:[-_ ]?class(?:es)?)?", protocol.strip().lower()):
        return int(match[1])
    raise InputError(
        f"protocol= is {protocol!r}, but it must be 11 (the standard, which ignores Unlabelled) "
        "or 12 (which scores it as a class).",
        parameter="protocol",
    )
