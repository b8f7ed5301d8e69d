"""PASCAL VOC 2012 with SBD's additional masks, and the exports of CVAT and labelme in the same layout."""

import re
from dataclasses import replace
from pathlib import Path

from crispseg.core.labels import LabelSet
from crispseg.data.dataset import Dataset, Entry
from crispseg.data.formats.mask_files import create_entries, read_pairs
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.split_lists import apply_split_lists, get_list_split
from crispseg.io.filenames import IMAGE_SUFFIXES, get_suffix
from crispseg.io.mask_decoding.codes import compute_voc_color
from crispseg.io.mask_decoding.decoder import IGNORED, MaskDecoder
from crispseg.io.pairing import pair_files

LABELS = LabelSet(
    [
        *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
        *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
    ],
    map(compute_voc_color, range(21)),
    background=(0, 255),
)
FULL_SIZES = {"train": 1464, "val": 1449, "trainval": 2913, "train+val": 2913, "train_aug": 10582, None: 2913}
_IMAGE_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")


def read_voc(source: DatasetSource) -> Dataset | None:
    """Read the directories `JPEGImages` and `SegmentationClass`."""
    files = source.files
    if any("VOC2012" in source.get_directories(path) for path in files):
        # A development kit may hold other years, whose splits must not mix with these.
        files = [
            path
            for path in files
            if not any(re.fullmatch(r"VOC20(?!12)\d\d", part) for part in source.get_directories(path))
        ]
    masks = _filter_by_directory(files, "segmentationclass") or _filter_by_directory(files, "segmentationclasspng")
    sbd_masks = _filter_by_directory(files, "segmentationclassaug") or _filter_by_directory(files, "cls", (".mat",))
    images = _filter_by_directory(files, "jpegimages") or _filter_by_directory(files, "img")
    if source.images is not None:
        images = source.image_paths
    if source.masks is not None or not images or not (masks or sbd_masks):
        return None

    # VOC's own masks are finer than SBD's, so they take precedence where an image has both.
    pairing = pair_files(images, masks)
    sbd_pairs = pair_files(pairing.left_only, sbd_masks).pairs
    pairs = dict(sorted({**sbd_pairs, **pairing.pairs}.items()))
    if not pairs:
        return None
    lists = [path for path in files if get_suffix(path) == ".txt" and _is_split_list(path)]
    matches_file_names = all(_IMAGE_NAME.fullmatch(image.stem) for image in pairs) and bool(lists or sbd_masks)
    matches_directory_name = any(
        "voc2012" in re.sub(r"[\W_]", "", part.lower()) for part in next(iter(pairs)).resolve().parts[-4:-2]
    )
    if source.tables or source.mask_values != "auto" or not (matches_file_names or matches_directory_name):
        source.report_unpaired(
            replace(pairing, left_only=[image for image in pairing.left_only if image not in sbd_pairs])
        )
        entries, labels = read_pairs(source, pairs)
        is_cvat = any(table.path and table.path.name == "labelmap.txt" for table in source.tables)
        lists = [path for path in lists if get_list_split(path) != "default"]
        return source.create_dataset(
            apply_split_lists(source, entries, lists), labels, "CVAT masks" if is_cvat else "VOC layout"
        )

    # Most of VOC's images belong to its other tasks, and have no mask.
    source.report_unpaired(replace(pairing, left_only=[]))
    decoder = MaskDecoder(
        {label: label for label in range(21)} | {255: IGNORED}, 21, error_hint="VOC's masks hold 0 to 20."
    )
    entries = apply_split_lists(source, create_entries(source, pairs, decoder), lists)
    if sbd_masks:
        entries = _add_sbd_split(source, entries)
    sizes = FULL_SIZES | ({None: 12031} if sbd_masks else {})
    return source.create_dataset(entries, LABELS, "VOC 2012", protocol="21 classes (void ignored)", full_sizes=sizes)


def _filter_by_directory(files: list[Path], directory: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    return [path for path in files if directory in map(str.lower, path.parts[-4:-1]) and get_suffix(path) in suffixes]


def _is_split_list(path: Path) -> bool:
    directory = path.parent.name.lower()
    is_in_image_sets = (
        directory in ("segmentation", "segmentationaug") and path.parent.parent.name.lower() == "imagesets"
    )
    return is_in_image_sets or get_list_split(path) == "train_aug"


def _add_sbd_split(source: DatasetSource, entries: list[Entry]) -> list[Entry]:
    """Assign `train_aug`, excluding VOC's validation images, many of which are in SBD's own lists."""
    if not any("val" in entry.splits for entry in entries):
        source.notes.append("There is no train_aug split, because it needs ImageSets/Segmentation/val.txt to exclude.")
        return entries
    has_list = any("train_aug" in entry.splits for entry in entries)
    updated = []
    for entry in entries:
        others = tuple(split for split in entry.splits if split != "train_aug")
        is_member = "train_aug" in entry.splits or not has_list
        if is_member and "val" in others and has_list:
            source.notes.append("The train_aug list names validation images. They are excluded from it.")
        updated.append(replace(entry, splits=(*others, "train_aug") if is_member and "val" not in others else others))
    return updated
