"""Assigning a group to each image, from the `groups` argument or from paths and content."""

import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from crispseg.data import Dataset
from crispseg.evaluation.grouping.content import ContentIndex, ImageSignature, compute_signature
from crispseg.evaluation.grouping.footprints import find_adjacent_tiles
from crispseg.evaluation.grouping.names import find_named_groups, group_indices, list_candidate_keys, list_sequences
from crispseg.evaluation.intervals import MIN_GROUP_COUNT
from crispseg.utils.errors import InputError
from crispseg.utils.parallel import map_parallel

Groups = str | Mapping[str, Hashable] | Callable[[str], Hashable]
"""`auto`, `none`, `directory`, a regular expression for the image names, `{name: group}`, or a function of the name."""


def find_groups(dataset: Dataset, groups: Groups, thread_count: int) -> list[str]:
    """Return the name of each image's group. With `auto`, this reads every image."""

    def read_signature(index: int) -> ImageSignature:
        sample = dataset[index]
        return compute_signature(sample.image, sample.mask.shape)

    return resolve_groups(dataset, groups) or detect_groups(
        dataset, map_parallel(read_signature, len(dataset), thread_count)
    )


def resolve_groups(dataset: Dataset, groups: Groups) -> list[str] | None:
    """Return the name of each image's group as `groups` states it, or None for `auto`."""
    match groups:
        case "auto":
            return None
        case "none":
            return dataset.names
        case "directory":
            return [path.rpartition("/")[0] or "." for path in _list_relative_paths(dataset)]
        case str():
            return _match_pattern(groups, dataset.names)
        case Mapping():
            if missing_names := [name for name in dataset.names if name not in groups]:
                raise InputError(
                    f"groups= has no entry for {len(missing_names)} of the images, such as {missing_names[0]!r}.",
                    parameter="groups",
                )
            return [str(groups[name]) for name in dataset.names]
    if not callable(groups):
        raise InputError(
            "groups= must be 'auto', 'none', 'directory', a regular expression, {image name: group} or a function of "
            f"the image name, but is {groups!r:.60}.",
            parameter="groups",
        )
    return [str(groups(name)) for name in dataset.names]


def _match_pattern(pattern: str, names: Sequence[str]) -> list[str]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"groups= is not a valid regular expression: {error}.", parameter="groups") from error
    group_names = []
    for name in names:
        if not (match := expression.search(name)):
            raise InputError(
                "groups= must be auto, none, directory, or a regular expression that matches every image name, but "
                f"'{pattern}' does not match {name!r}.",
                parameter="groups",
            )
        group_names.append("_".join(match.groups("")) or match[0])
    return group_names


def detect_groups(dataset: Dataset, signatures: Sequence[ImageSignature]) -> list[str]:
    """Return the name of each image's group, which is the name of the group's first image."""
    parents = list(range(len(dataset)))  # A union-find forest whose roots are the lowest indices.

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for members in _find_related_sets(dataset, signatures) if len(dataset) > 1 else ():
        roots = set(map(find_root, members))
        lowest_root = min(roots)
        for root in roots:
            parents[root] = lowest_root
    return [dataset.entries[find_root(index)].name for index in range(len(dataset))]


def _find_related_sets(dataset: Dataset, signatures: Sequence[ImageSignature]) -> Iterator[list[int]]:
    paths, content = _list_relative_paths(dataset), ContentIndex(signatures)
    yield from find_named_groups(paths)
    yield from find_adjacent_tiles(dataset)
    yield from content.find_duplicates()
    for sequence in list_sequences(paths):
        yield from content.find_continuations(sequence)
    nearest_neighbors = content.find_nearest_neighbors()
    for keys in list_candidate_keys(paths):
        if _is_source_key(keys, nearest_neighbors):
            yield from group_indices(keys)


def _is_source_key(keys: Sequence[str], nearest_neighbors: np.ndarray) -> bool:
    """Test whether images have the key of their nearest neighbor far more often than chance predicts.

    That holds for the sources in `bear_00010` and `P07/12`, but not for the categories in `cat_001` or `2007_000032`.
    """
    distinct_keys, key_ids, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
    # A few keys without digits, such as `day` and `night`, are conditions instead of sources.
    if len(distinct_keys) < MIN_GROUP_COUNT and not all(re.search(r"\d", key) for key in distinct_keys):
        return False
    has_peers = key_counts[key_ids] > 1
    chances = (key_counts[key_ids[has_peers]] - 1) / (len(keys) - 1)
    excess = np.count_nonzero((key_ids[nearest_neighbors] == key_ids)[has_peers]) - chances.sum()
    standard_deviation = np.sqrt(np.sum(chances * (1 - chances)))
    return bool(excess > max(0.5 * np.sum(1 - chances), 3 * standard_deviation))


def _list_relative_paths(dataset: Dataset) -> list[str]:
    """Return each image's path without its suffix, below the deepest directory that contains all of them."""
    directories = [entry.image_path.absolute().parent for entry in dataset.entries]
    common_directory = Path(os.path.commonpath(directories))
    return [
        (directory.relative_to(common_directory) / entry.name.rpartition("/")[2]).as_posix()
        for directory, entry in zip(directories, dataset.entries, strict=True)
    ]
