"""Listing files, and pairing images by name with their masks, scores or predictions."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from crispseg.io.dicom import is_dicom_directory
from crispseg.io.filenames import (
    ARRAY_SUFFIXES,
    IMAGE_SUFFIXES,
    ROLE_WORDS,
    SCORE_SUFFIXES,
    get_stem,
    get_suffix,
    infer_split,
    normalize_directories,
    normalize_name,
    split_words,
)

_FIRST_CHANNEL_POSTFIX = "_0000"
# Postfixes of Cityscapes, DRIVE, CHASE and nnU-Net that do not identify the sample.
_KNOWN_POSTFIX_PATTERN = re.compile(
    r"[_-](leftimg8bit|gt(fine|coarse)_[a-z]+|manual1|1stho|training|test)$|(?<=\d)_0000$", re.IGNORECASE
)
_NON_DICOM_SUFFIXES = (".txt", ".json", ".xml", *(suffix for suffix in SCORE_SUFFIXES if suffix != ".dcm"))
_EXCLUDED_DIRECTORIES = frozenset({"__MACOSX", "__pycache__", "@eaDir"})


def list_files(directory: str | os.PathLike[str], suffixes: Collection[str] | None = None) -> list[Path]:
    """List the files under `directory` that have one of `suffixes`, recursively and sorted.

    Symbolic links are followed, and hidden files are skipped. A subdirectory that holds a DICOM series is listed as one
    path, as if it were a `.dcm` file.
    """
    paths: list[Path] = []

    def visit_directory(parent: Path, ancestors: frozenset[Path]) -> None:
        resolved = parent.resolve()
        if resolved in ancestors:
            return
        with os.scandir(parent) as directory_entries:
            children = sorted(directory_entries, key=lambda child: child.name)
        children = [
            child for child in children if not child.name.startswith(".") and child.name not in _EXCLUDED_DIRECTORIES
        ]
        if ancestors and (suffixes is None or ".dcm" in suffixes) and _is_series(parent, children):
            paths.append(parent)
            children = [
                child for child in children if child.is_dir() or child.name.lower().endswith(_NON_DICOM_SUFFIXES)
            ]
        for child in children:
            path = parent / child.name
            if child.is_dir():
                visit_directory(path, ancestors | {resolved})
            elif suffixes is None or get_suffix(path) in suffixes:
                paths.append(path)

    visit_directory(Path(directory), frozenset())
    return paths


def _is_series(directory: Path, children: Sequence[os.DirEntry[str]]) -> bool:
    # Testing the names first avoids a second listing of every large directory of images or annotations.
    return any(
        not child.name.lower().endswith(_NON_DICOM_SUFFIXES) and child.is_file() for child in children
    ) and is_dicom_directory(directory)


def is_image_path(path: Path) -> bool:
    """Test whether a path from `list_files` is an image file or a DICOM series."""
    suffix = get_suffix(path)
    return suffix in IMAGE_SUFFIXES or (suffix not in _NON_DICOM_SUFFIXES and path.is_dir())


@dataclass(frozen=True)
class Pairing:
    """The result of `pair_files`."""

    pairs: dict[Path, Path]
    """The matching right file of each left file that has one, in input order."""
    left_only: list[Path]
    right_only: list[Path]
    ambiguous: dict[Path, list[Path]]
    """The candidates of those files in `left_only` whose name matches, but not one to one."""
    extra_channels: dict[Path, list[Path]] = field(default_factory=dict)
    """For nnU-Net's `CASE_0000` that is paired with `CASE`: the files `CASE_0001`, `CASE_0002`, ..."""


@dataclass(frozen=True, eq=False, slots=True)
class _ParsedPath:
    path: Path
    stem: str
    location: tuple[str, ...]
    """The normalized directories below the root."""
    split: str | None


_KeyFunction = Callable[[_ParsedPath], Hashable]


def pair_files(
    left: Sequence[Path], right: Sequence[Path], *, left_root: Path | None = None, right_root: Path | None = None
) -> Pairing:
    """Pair files one to one by name, ignoring extensions, letter case and common prefixes and postfixes.

    Stricter matches take precedence. Repeated names are resolved by the directories below each root, and files of
    different splits never pair. A root defaults to the common ancestor of that side's files.

    >>> pairing = pair_files([Path("img/a.JPG"), Path("img/b.jpg")], [Path("gt/A_mask.png")])
    >>> [(a.name, b.name) for a, b in pairing.pairs.items()], [path.name for path in pairing.left_only]
    ([('a.JPG', 'A_mask.png')], ['b.jpg'])
    """
    left_names, right_names = _parse_paths(left, left_root), _parse_paths(right, right_root)
    shared_locations = {name.location for name in left_names} & {name.location for name in right_names}
    matches: dict[Path, Path] = {}
    matched_right: set[Path] = set()
    ambiguous: dict[Path, list[Path]] = {}
    key_functions = _create_key_functions(right_names)
    for depth in (None, 2, 1, 0):
        # A file whose location exists on both sides can only pair within that location.
        excluded = set() if depth is None else shared_locations
        for left_key, right_key in key_functions:
            left_names, right_names = (
                [name for name in side if name.path not in matched and name.location not in excluded]
                for side, matched in ((left_names, matches), (right_names, matched_right))
            )
            if not (left_names and right_names):
                break
            right_groups = _group_paths(right_names, right_key, depth)
            for key, left_group in _group_paths(left_names, left_key, depth).items():
                right_group = right_groups.get(key, [])
                if len(left_group) == len(right_group) == 1:
                    if len({left_group[0].split, right_group[0].split} - {None}) < 2:
                        matches[left_group[0].path] = right_group[0].path
                        matched_right.add(right_group[0].path)
                elif right_group:
                    candidates = [name.path for name in right_group]
                    for name in left_group:
                        ambiguous[name.path] = candidates
    extra_channels = _find_extra_channels(matches, {path for path in left if path not in matches})
    used_left = matches.keys() | {path for paths in extra_channels.values() for path in paths}
    return Pairing(
        pairs={path: matches[path] for path in left if path in matches},
        left_only=[path for path in left if path not in used_left],
        right_only=[path for path in right if path not in matched_right],
        ambiguous={path: candidates for path, candidates in ambiguous.items() if path not in used_left},
        extra_channels=extra_channels,
    )


def pair_predictions(
    images: Sequence[Path],
    files: Sequence[Path],
    kind: str,
    *,
    left_root: Path | None = None,
    right_root: Path | None = None,
) -> Pairing:
    """Pair `images` with the `files` of a prediction directory, which may hold both scores and masks.

    For `kind` "logits" or "probs", only the NumPy arrays are used if there are any. For "labels", image files take
    precedence over arrays.

    >>> files = [Path("case.nii.gz"), Path("case.npz")]
    >>> pair_predictions([Path("case_0000.nii.gz")], files, "probs").pairs[Path("case_0000.nii.gz")].name
    'case.npz'
    """
    arrays = [path for path in files if get_suffix(path) in ARRAY_SUFFIXES]
    image_files = [path for path in files if get_suffix(path) not in ARRAY_SUFFIXES]
    preferred = image_files if kind == "labels" else arrays
    pairing = pair_files(images, preferred or files, left_root=left_root, right_root=right_root)
    if kind != "labels" or not (image_files and arrays):
        return pairing
    array_pairing = pair_files(images, arrays, left_root=left_root, right_root=right_root)
    pairs = {image: path for image, path in array_pairing.pairs.items() if image not in pairing.ambiguous}
    pairs |= pairing.pairs
    extra_channels = array_pairing.extra_channels | pairing.extra_channels
    used_images = pairs.keys() | {path for paths in extra_channels.values() for path in paths}
    return Pairing(
        pairs={image: pairs[image] for image in images if image in pairs},
        left_only=[image for image in pairing.left_only if image not in used_images],
        right_only=pairing.right_only,
        ambiguous=pairing.ambiguous,
        extra_channels=extra_channels,
    )


def _find_extra_channels(matches: Mapping[Path, Path], unmatched: Collection[Path]) -> dict[Path, list[Path]]:
    """Find the files in `unmatched` that continue the channel numbering of a matched `CASE_0000`."""
    extra_channels: dict[Path, list[Path]] = {}
    for first, partner in matches.items() if unmatched else ():
        case = get_stem(first).removesuffix(_FIRST_CHANNEL_POSTFIX)
        # A partner that is numbered 0 too belongs to the first frame of a sequence, not to all channels of a case.
        is_frame = any(character.isdecimal() for character in get_stem(partner).replace(case, "", 1))
        if case != get_stem(first) and not is_frame:
            suffix = first.name[len(get_stem(first)) :]
            siblings = (first.with_name(f"{case}_{channel:04d}{suffix}") for channel in range(1, 10_000))
            if paths := list(takewhile(unmatched.__contains__, siblings)):
                extra_channels[first] = paths
    return extra_channels


def _parse_paths(paths: Sequence[Path], root: Path | None) -> list[_ParsedPath]:
    directories = [path.parts[:-1] for path in paths]
    root_depth = _count_common_prefix(set(directories)) if root is None else len(root.parts)
    directory_info = {
        parts: (normalize_directories(parts[root_depth:]), infer_split(parts[root_depth:]))
        for parts in set(directories)
    }
    return [
        _ParsedPath(path, get_stem(path), *directory_info[parts])
        for path, parts in zip(paths, directories, strict=True)
    ]


def _count_common_prefix(sequences: Collection[Sequence[str]]) -> int:
    """Count the leading items that all of `sequences` share."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False)))


def _group_paths(names: list[_ParsedPath], key: _KeyFunction, depth: int | None) -> dict[Hashable, list[_ParsedPath]]:
    """Group `names` by `key` and by their last `depth` directories, or all of them if `depth` is None."""
    groups: dict[Hashable, list[_ParsedPath]] = defaultdict(list)
    for name in names:
        location = name.location if depth is None else name.location[max(len(name.location) - depth, 0) :]
        groups[location, key(name)].append(name)
    return groups


def _create_key_functions(right_names: list[_ParsedPath]) -> list[tuple[_KeyFunction, _KeyFunction]]:
    """Return (left, right) functions that give matching files equal keys, the strictest first."""
    key_functions: list[tuple[_KeyFunction, _KeyFunction]] = [
        (lambda name: name.path.name, lambda name: name.stem),
        (lambda name: name.stem, lambda name: name.stem),
        (lambda name: normalize_name(name.stem), lambda name: normalize_name(name.stem)),
        (_get_words, lambda name: _get_words(name)[:-1] if set(_get_words(name)[-1:]) <= ROLE_WORDS else None),
        (lambda name: name.stem.removesuffix(_FIRST_CHANNEL_POSTFIX), lambda name: name.stem),
        (_get_identifying_words, _get_identifying_words),
        (_get_unpadded_words, _get_unpadded_words),
    ]
    # A postfix that all right names share, such as a model's name, does not identify the sample.
    reversed_stems = [name.stem[::-1] for name in right_names]
    common_postfix = reversed_stems[0][: _count_common_prefix(reversed_stems)][::-1] if right_names else ""
    if postfix := re.search(r"[_. -][^\W\d].*", common_postfix):
        key_functions.append(
            (lambda name: normalize_name(name.stem), lambda name: normalize_name(name.stem.removesuffix(postfix[0])))
        )
    return key_functions


def _get_words(name: _ParsedPath) -> tuple[str, ...]:
    return split_words(name.stem)


def _get_identifying_words(name: _ParsedPath) -> tuple[str, ...]:
    return tuple(word for word in split_words(_KNOWN_POSTFIX_PATTERN.sub("", name.stem)) if word not in ROLE_WORDS)


def _get_unpadded_words(name: _ParsedPath) -> tuple[str, ...]:
    return tuple(word.lstrip("0") if word.isdecimal() else word for word in _get_identifying_words(name))
