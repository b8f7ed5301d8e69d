"""Split lists: text files that name the images of a split, one per line."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from crispseg.data.dataset import Entry, Problem
from crispseg.data.formats.source import DatasetSource
from crispseg.io.filenames import (
    IMAGE_SUFFIXES,
    STANDARD_SPLITS,
    count_common_suffix,
    get_stem,
    get_suffix,
    normalize_name,
    normalize_split_name,
)
from crispseg.io.text import read_text

_ALIASES = {"trainaug": "train_aug", "trainvalaug": "trainval_aug"}
_PADDING = ' \t\xa0,;"'


def get_list_split(path: Path) -> str:
    """Return the split that the name of the list file `path` specifies."""
    stem = path.stem.lower().removesuffix("_list").removeprefix("autosplit_")
    return _ALIASES.get(stem, normalize_split_name(stem))


def find_split_lists(source: DatasetSource) -> list[Path]:
    """Find the files named like `train.txt`, `val_list.txt` or Ultralytics' `autosplit_test.txt`."""
    return [path for path in source.files if get_suffix(path) == ".txt" and get_list_split(path) in STANDARD_SPLITS]


def read_list_lines(path: Path) -> list[str]:
    """Read the lines of a list file, without blank lines and comments."""
    lines = (line.strip(_PADDING) for line in read_text(path).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def apply_split_lists(source: DatasetSource, entries: Sequence[Entry], lists: Iterable[Path]) -> list[Entry]:
    """Assign the splits whose `lists` name it to each entry that has no split from its directory."""
    splits: dict[int, dict[str, None]] = defaultdict(dict)
    for path in lists:
        for index in match_split_list(source, entries, path, get_list_split(path)):
            splits[index][get_list_split(path)] = None
    entries = [
        entry if entry.splits else replace(entry, splits=tuple(splits[index])) for index, entry in enumerate(entries)
    ]
    report_split_overlap(source, entries)
    return entries


def match_split_list(source: DatasetSource, entries: Sequence[Entry], path: Path, split: str) -> list[int]:
    """Return the indices of the `entries` that the list file `path` names. Directories resolve repeated names."""
    source.used_list_paths.append(path)
    indices_by_name: dict[str, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        indices_by_name[normalize_name(entry.name)].append(index)
    lines, indices, missing = read_list_lines(path), [], []
    for line in lines:
        # A line holds a name, a path, or an image's path followed by its mask's.
        listed_paths = [PureWindowsPath(line), PureWindowsPath(re.split(r'[\s,;"]', line)[0])]
        listed_path = next((each for each in listed_paths if _get_listed_name(each) in indices_by_name), None)
        if listed_path is None:
            missing.append(listed_paths[-1].name)
            continue
        candidates = indices_by_name[_get_listed_name(listed_path)]
        scores = [
            count_common_suffix(entries[index].image_path.parts[:-1], listed_path.parts[:-1]) for index in candidates
        ]
        indices += [index for index, score in zip(candidates, scores, strict=True) if score == max(scores)]
    if missing and indices:
        message = f"{len(missing):,} of its {len(lines):,} names have no annotated image, such as {missing[0]!r}."
        source.problems.append(Problem(path, message))
    elif missing and split != "test":
        source.problems.append(Problem(path, f"None of its names is an annotated image, such as {missing[0]!r}."))
    return indices


def report_split_overlap(source: DatasetSource, entries: Sequence[Entry]) -> None:
    """Report the entries that are in the training split and in a held-out split."""
    if shared := [entry for entry in entries if "train" in entry.splits and {"val", "test"} & set(entry.splits)]:
        message = f"{len(shared):,} images are listed for training and for scoring, such as {shared[0].name!r}."
        source.problems.append(Problem(source.root, message))


def _get_listed_name(path: PureWindowsPath) -> str:
    return normalize_name(get_stem(path) if get_suffix(path) in (*IMAGE_SUFFIXES, ".npy") else path.name)
