"""Ultralytics' `data.yaml`: the data set's root, its splits and its class count."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import cast

import yaml

from crispseg.data.dataset import Entry, Problem
from crispseg.data.formats.source import DatasetSource
from crispseg.data.formats.split_lists import (
    apply_split_lists,
    find_split_lists,
    match_split_list,
    read_list_lines,
    report_split_overlap,
)
from crispseg.io.filenames import IMAGE_SUFFIXES, STANDARD_SPLITS, get_suffix, infer_split, normalize_split_name
from crispseg.io.pairing import is_image_path, list_files
from crispseg.io.text import read_text, read_yaml, wrap_format_errors
from crispseg.utils.errors import InputError

_CLASS_KEY_PATTERN = re.compile(r"(^|[{,])\W*(names|nc)\W*:", re.MULTILINE)
_CONVENTIONAL_STEMS = ("data", "dataset")


@dataclass(frozen=True)
class YoloConfig:
    path: Path
    splits: dict[str, list[Path]]
    """The image directories, list files or images of each split that exist."""
    unresolved: dict[str, str]
    """A listed path that does not exist, by split."""
    resolved: dict[str, Path]
    """The path that each listed text stands for."""
    class_count: int
    """`nc`, or 0 if it is not specified."""
    has_keypoints: bool


def find_config(source: DatasetSource) -> YoloConfig | None:
    """Read the configuration that the caller passed, or else the one closest to the root."""
    paths = [
        path for path in source.files if get_suffix(path) in (".yaml", ".yml") and not source.is_model_output(path)
    ]
    paths = [path for path in ([source.config_path] if source.config_path else paths) if _is_config(path)]
    if not paths:
        return None

    def rank_path(path: Path) -> tuple[int, bool]:
        return len(path.parts), path.stem.lower() not in _CONVENTIONAL_STEMS

    best_rank = min(map(rank_path, paths))
    configs = [_read_config(source, path) for path in paths if rank_path(path) == best_rank]
    configs = [config for config in configs if config.splits] or configs
    if len({config.path.parent for config in configs}) > 1:
        return None  # several data sets, each in its own directory
    if conflicting := [config for config in configs if config.splits != configs[0].splits]:
        raise InputError(
            f"{configs[0].path} and {conflicting[0].path} define different splits. Pass one of these files as the "
            "data set instead of their directory."
        )
    return configs[0]


def list_external_files(source: DatasetSource, config: YoloConfig) -> list[Path]:
    """List the images of `config` outside the root of `source`, and their label files."""
    images: list[Path] = []
    for path in dict.fromkeys(path for paths in config.splits.values() for path in paths):
        if get_suffix(path) == ".txt":
            images += filter(None, (_find_path([path.parent], line) for line in read_list_lines(path)))
        else:
            images += list_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
    known = set(source.files)
    images = [image for image in dict.fromkeys(map(source.respell_path, images)) if image not in known]
    return [*images, *(path for path in map(_get_label_path, images) if path not in known and path.is_file())]


def assign_splits(source: DatasetSource, entries: Sequence[Entry], config: YoloConfig | None) -> list[Entry]:
    """Assign the splits of `config`, which take precedence over directory names, or else those of split lists."""
    if config is None:
        return apply_split_lists(source, entries, find_split_lists(source))
    source.used_list_paths.append(config.path)
    for split, listed_path in config.unresolved.items():
        if split != "test":  # exports often list a test split that they do not contain
            source.problems.append(Problem(config.path, f"Its {split} split, {listed_path!r}, does not exist."))
    if not config.splits:
        return apply_split_lists(source, entries, find_split_lists(source))
    splits: dict[int, dict[str, None]] = defaultdict(dict)
    for split, paths in config.splits.items():
        # Ultralytics requires the key `val`, so a data set without a validation split repeats `train` there.
        if split == "val" and paths == config.splits.get("train"):
            source.notes.append(f"{config.path} lists the training images as val, so there is no val split.")
            continue
        for path in paths:
            if get_suffix(path) == ".txt":
                indices = match_split_list(source, entries, path, split)
            else:
                length = len(path.parts)
                indices = [
                    index for index, entry in enumerate(entries) if entry.image_path.parts[:length] == path.parts
                ]
            for index in indices:
                splits[index][split] = None
    entries = [
        replace(entry, splits=tuple(splits[index] or (split for split in entry.splits if split not in config.splits)))
        for index, entry in enumerate(entries)
    ]
    report_split_overlap(source, entries)
    return entries


def _is_config(path: Path) -> bool:
    if not _CLASS_KEY_PATTERN.search(read_text(path)):
        return False
    document = read_yaml(path)
    return isinstance(document, dict) and not document.keys().isdisjoint({"names", "nc"})


def _read_config(source: DatasetSource, path: Path) -> YoloConfig:
    document = read_yaml(path)
    splits: dict[str, list[Path]] = defaultdict(list)
    unresolved, resolved_paths = {}, {}
    with wrap_format_errors(path, "Ultralytics data.yaml"):
        root = _find_path([path.parent], document["path"], drop_leading=False) if document.get("path") else None
        bases = [path.parent] if root is None else [root, path.parent]
        for key, value in document.items():
            if (split := normalize_split_name(str(key))) in STANDARD_SPLITS and isinstance(value, str | list):
                for listed_path in filter(None, [value] if isinstance(value, str) else value):
                    if (resolved := _find_split_path(bases, listed_path)) is None:
                        unresolved[split] = listed_path
                    else:
                        resolved_paths[listed_path] = source.respell_path(resolved)
                        splits[split].append(resolved_paths[listed_path])
        class_count = int(document.get("nc") or 0)
        return YoloConfig(path, dict(splits), unresolved, resolved_paths, class_count, "kpt_shape" in document)


def relocate_configs(
    source: DatasetSource, paths: Collection[Path], relocate: Callable[[Path], Path]
) -> dict[Path, str]:
    """Return the new text of each configuration and split list among `paths`, for a copy of the data set.

    `relocate` gives the location of a path in the copy. Every path becomes relative to the file that lists it, and the
    key `path` becomes null, which Ultralytics reads as that file's directory. Comments and other keys stay.
    """

    def format_path(target: Path, listing: Path) -> str:
        return Path(os.path.relpath(relocate(target), relocate(listing).parent)).as_posix()

    texts, listings = {}, [path for path in find_split_lists(source) if path in paths]
    for path in (path for path in paths if get_suffix(path) in (".yaml", ".yml") and _is_config(path)):
        config, text, replacements = _read_config(source, path), read_text(path), {}
        for key, value in cast("yaml.MappingNode", yaml.compose(text, yaml.BaseLoader)).value:
            for node in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not (isinstance(node, yaml.ScalarNode) and node.value):
                    continue
                # A node's span includes its anchor, which aliases need.
                span = node.start_mark.index, node.end_mark.index
                anchor = "".join(re.findall(r"^&\S+\s+", text[slice(*span)]))
                if key.value == "path":
                    replacements[span] = f"{anchor}null"
                elif normalize_split_name(str(key.value)) in STANDARD_SPLITS and node.value in config.resolved:
                    relative_path = format_path(config.resolved[node.value], path)
                    if relative_path != node.value:
                        replacements[span] = anchor + json.dumps(relative_path, ensure_ascii=False)
        for (start, end), replacement in sorted(replacements.items(), reverse=True):
            text = text[:start] + replacement + text[end:]
        texts[path] = text
        listings += [each for each in config.resolved.values() if get_suffix(each) == ".txt"]
    for listing in listings:
        lines = read_list_lines(listing)
        images = [_find_path([listing.parent], line) if is_image_path(Path(line)) else None for line in lines]
        if any(images):
            texts[listing] = "".join(
                f"./{format_path(source.respell_path(image), listing)}\n" if image else f"{line}\n"
                for line, image in zip(lines, images, strict=True)
            )
    return texts


def _find_split_path(bases: Sequence[Path], text: str) -> Path | None:
    """Resolve one path of a split. Roboflow writes `../train/images` for `train/images`."""
    if text.startswith("../") and (path := _find_path(bases, text.removeprefix("../"), drop_leading=False)):
        return path
    return _find_path(bases, text)


def _find_path(bases: Sequence[Path], text: str, *, drop_leading: bool = True) -> Path | None:
    """Resolve `text` against `bases`. With `drop_leading`, its suffixes are tried too, for a moved data set."""
    return next((path for path in _generate_candidates(bases, text, drop_leading) if path.exists()), None)


def _generate_candidates(bases: Sequence[Path], text: str, drop_leading: bool) -> Iterator[Path]:
    relative_paths = [Path(text.replace("\\", "/")).expanduser()]
    if drop_leading:
        parts = PureWindowsPath(text).parts
        # `/old/valid/images` must not resolve to `images`, which would hold every split.
        names_split = infer_split(parts) is not None
        suffixes = (parts[start:] for start in range(1, len(parts)))
        relative_paths += [Path(*suffix) for suffix in suffixes if not names_split or infer_split(suffix)]
    for relative_path in relative_paths:
        for base in bases:
            yield Path(os.path.normpath(base / relative_path))


def _get_label_path(image: Path) -> Path:
    """Apply Ultralytics' convention: the last directory `images` becomes `labels`, and the suffix `.txt`."""
    parts = list(image.with_suffix(".txt").parts)
    if indices := [index for index, part in enumerate(parts[:-1]) if part == "images"]:
        parts[indices[-1]] = "labels"
    return Path(*parts)
