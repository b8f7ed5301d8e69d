"""Images and mask files in any directory layout, including those of ADE20K, nnU-Net and Roboflow."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from crispseg.data.dataset import Dataset
from crispseg.data.formats import ade20k, camvid
from crispseg.data.formats.mask_files import read_pairs
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.yolo_config import assign_splits, find_config
from crispseg.io.filenames import (
    IMAGE_WORDS,
    JPEG_SUFFIXES,
    MASK_WORDS,
    get_stem,
    get_suffix,
    split_words,
)
from crispseg.io.pairing import Pairing, is_image_path, pair_files
from crispseg.io.reading import read_image
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import compute_runs, map_files, sample_evenly

_Partition = tuple[list[Path], list[Path]]
"""Candidate images and candidate masks."""


def read_directory(source: DatasetSource) -> Dataset | None:
    """Pair the images of `source` with mask files."""
    pairing = find_pairs(source)
    if pairing is None:
        return None
    source.report_unpaired(pairing)
    if camvid_dataset := camvid.read_camvid(source, pairing.pairs):
        return camvid_dataset
    entries, labels = read_pairs(source, pairing.pairs, ade20k.create_default_table(source, pairing.pairs))
    if pairing.extra_channels:
        source.notes.append("The files CASE_0000, CASE_0001, ... are the channels of one image, as in nnU-Net.")
        channels = pairing.extra_channels
        entries = [replace(entry, extra_channels=tuple(channels.get(entry.image_path, ()))) for entry in entries]
    is_roboflow = any(table.path and table.path.name == "_classes.csv" for table in source.tables)
    entries = assign_splits(source, entries, find_config(source))
    return source.create_dataset(entries, labels, "Roboflow masks" if is_roboflow else "images and masks")


def find_pairs(source: DatasetSource) -> Pairing | None:
    """Try the partitions into images and masks in turn, and return the pairing with the most pairs."""
    best = ambiguous_pairing = None
    for images, masks in _generate_partitions(source):
        if not (images and masks):
            continue
        roots = {"left_root": source.root, "right_root": source.root} if source.images is source.masks is None else {}
        pairing = pair_files(images, masks, **roots)
        if len(images) == len(masks) == 1:
            pairing = Pairing({images[0]: masks[0]}, [], [], {})
        if len(pairing.ambiguous) > len(pairing.pairs):
            ambiguous_pairing = ambiguous_pairing or pairing
        elif len(pairing.pairs) > (len(best.pairs) if best else 0):
            best = pairing
        if ambiguous_pairing or (best and 2 * len(best.pairs) > len(best.left_only)):
            break
    if ambiguous_pairing and not best:
        image, candidates = next(iter(ambiguous_pairing.ambiguous.items()))
        conflicting_images = [
            other for other, other_candidates in ambiguous_pairing.ambiguous.items() if other_candidates == candidates
        ]
        conflicting_paths = ", ".join(map(str, [*conflicting_images[:3], *candidates[:3]]))
        raise InputError(
            f"Cannot pair the files, because {conflicting_paths} share the name {get_stem(image)!r}. "
            "Select a directory or a pattern with each of images= and masks=.",
            parameter=("images", "masks"),
        )
    return best


def _generate_partitions(source: DatasetSource) -> Iterator[_Partition]:
    """Generate partitions of the files into images and masks, from the most reliable criterion to the least."""
    files = [path for path in source.files if _is_raster_path(path) and not source.is_model_output(path)]
    if source.images is not None or source.masks is not None:
        selected = {*(source.images or ()), *(source.masks or ())}
        others = [path for path in files if path not in selected]
        images, masks = (
            None if side is None else [path for path in side if _is_raster_path(path)]
            for side in (source.images, source.masks)
        )
        if images is not None and masks is not None:
            mask_set = set(masks)
            yield [path for path in images if path not in mask_set], masks
            return
        image_like, mask_like = _partition_files(others, lambda path: is_mask_path(source, path))
        for side in (image_like if images is None else mask_like, others):
            yield (side, masks or []) if images is None else (images, side)
        return

    yield _partition_files(files, lambda path: is_mask_path(source, path))
    yield _partition_files(files, _has_mask_name)
    yield from _orient_by_content(_partition_files(files, lambda path: get_suffix(path) not in JPEG_SUFFIXES))
    yield from _orient_by_content(_select_largest_groups(files, lambda path: path.parent.name))
    yield from _orient_by_content(_select_largest_groups(files, lambda path: source.get_directories(path)[:1]))
    yield from _orient_by_content(_select_largest_groups(files, get_suffix))


def _is_raster_path(path: Path) -> bool:
    return get_suffix(path) == ".npy" or is_image_path(path)


def is_mask_path(source: DatasetSource, path: Path) -> bool:
    """Test whether the directories of `path`, or else its name, mark it as a mask."""
    role = _infer_directory_role(source, path)
    return role == "mask" if role else _has_mask_name(path)


def _infer_directory_role(source: DatasetSource, path: Path) -> str | None:
    for directory in reversed(source.get_directories(path)):
        if not MASK_WORDS.isdisjoint(split_words(directory)):
            return "mask"
        if not IMAGE_WORDS.isdisjoint(split_words(directory)):
            return "image"
    return None


def _has_mask_name(path: Path) -> bool:
    stem = get_stem(path)
    parts = [word for word in split_words(stem) if not word.isdecimal() and word != "ome"]
    ends_like_image = not IMAGE_WORDS.isdisjoint(parts[-1:])
    return stem.endswith("_L") or not MASK_WORDS.isdisjoint(parts[-1:] if ends_like_image else parts[:1] + parts[-1:])


def _partition_files(files: list[Path], predicate: Callable[[Path], bool]) -> _Partition:
    partition: _Partition = [], []
    for path in files:
        partition[predicate(path)].append(path)
    return partition


def _select_largest_groups(files: list[Path], key: Callable[[Path], object]) -> _Partition:
    groups = defaultdict(list)
    for path in files:
        groups[key(path)].append(path)
    largest = Counter({name: len(group) for name, group in groups.items()}).most_common(2)
    return (groups[largest[0][0]], groups[largest[1][0]]) if len(largest) == 2 else ([], [])


def _orient_by_content(partition: _Partition) -> Iterator[_Partition]:
    """Yield `partition` with its piecewise constant side as the masks, if one side clearly is."""
    if all(partition):
        first, second = (_compute_transition_rate(side) for side in partition)
        if min(first, second) < min(0.3, max(first, second) / 2):
            yield partition if second < first else (partition[1], partition[0])


def _compute_transition_rate(paths: list[Path]) -> float:
    """Compute the largest fraction, over a few of `paths`, of pixels that differ from their predecessor."""

    def measure_file(path: Path) -> float:
        pixels = read_image(path)
        channel = pixels[..., 0] if pixels.ndim > 2 and pixels.shape[-1] <= 4 else pixels
        return len(compute_runs(channel)[0]) / channel.size

    return max(
        (rate for rate in map_files(measure_file, sample_evenly(paths, 3)) if isinstance(rate, float)), default=1.0
    )
