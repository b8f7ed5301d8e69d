"""What file paths say about the source of each image."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

_WORD_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_SEPARATOR = r"[-_. ]"
_SOURCE_WORDS = "patient|pat|pt|subject|subj|sub|case|study|scan|volume|vol|slide|video|vid|clip|sequence|seq|scene"
_SOURCE_ID = rf"{_SEPARATOR}?(?:\d+|[A-Z](?![A-Za-z])\d*)|{_SEPARATOR}[A-Za-z]*\d+"

_SOURCE_PATTERN = re.compile(rf"{_WORD_START}(?i:{_SOURCE_WORDS})(?:{_SOURCE_ID})(?!\d)")
"""A source and its id, as in `patient07_12` or `clip-3/0001`."""

_PART_PATTERNS = [
    re.compile(rf"(.*?){_WORD_START}(?i:frame|slice){_SEPARATOR}?\d+"),
    re.compile(rf"(.*?[^/]){_WORD_START}(?i:tile|patch|chip){_SEPARATOR}?\d+"),
    re.compile(rf"(.*?\d){_SEPARATOR}(?i:crop|[fzt]){_SEPARATOR}?\d+(?![A-Za-z\d])"),
    re.compile(rf"(.*?){_WORD_START}(?i:x|y|r|row){_SEPARATOR}?\d+{_SEPARATOR}?(?i:x|y|c|col){_SEPARATOR}?\d+"),
    re.compile(r"(.*?)\.rf\.[0-9a-f]+$"),  # Roboflow's augmented copies
]
"""A part of a larger whole, whose name the first capture group holds, as in `harbor_tile_12`."""

_COPY_SUFFIX = re.compile(rf"{_SEPARATOR}+(?i:aug(?:mented)?|copy|[hv]?flip(?:ped)?|rot(?:ated)?){_SEPARATOR}?\d*$")
_SPLIT_DIRECTORY = re.compile(r"(?<![^/])(?i:train(?:ing)?|val(?:id|idation)?|test(?:ing)?)/")
_GRID_PATTERN = re.compile(rf"(.*?)(?<!\d)(\d+){_SEPARATOR}(\d+)$")
_LAST_NUMBER = re.compile(r"(.*?)(\d+)([^\d/]*)$")


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each distinct key, in order of first occurrence, skipping None."""
    members = defaultdict(list)
    for index, key in enumerate(keys):
        if key is not None:
            members[key].append(index)
    return list(members.values())


def find_named_groups(paths: Sequence[str]) -> Iterator[list[int]]:
    """Yield the sets of images whose paths state a common source."""
    yield from group_indices(map(_parse_source, paths))
    yield from group_indices(_COPY_SUFFIX.sub("", path) for path in paths)
    yield from _find_tile_grids(paths)


def _parse_source(path: str) -> str | None:
    if (match := _SOURCE_PATTERN.search(path)) and (match.end() < len(path)):
        return _SPLIT_DIRECTORY.sub("", path[: match.end()])  # A patient in both `train` and `val` is one group.
    return next((match[1] for pattern in _PART_PATTERNS if (match := pattern.match(path))), None)


def _find_tile_grids(paths: Sequence[str]) -> Iterator[list[int]]:
    """Yield names such as `austin_0_512` whose last two numbers fill a grid, unlike a date and a time."""
    matches = [_GRID_PATTERN.match(path) for path in paths]
    candidates = group_indices(match and match[1] for match in matches)
    for members in candidates:
        cells = [(int(match[2]), int(match[3])) for index in members if (match := matches[index])]
        rows, columns = (set(values) for values in zip(*cells, strict=True))
        is_grid = min(len(rows), len(columns)) > 1 and len(members) >= 0.75 * len(rows) * len(columns)
        # In a single grid of small numbers, such as `img_3_1`, the first number may identify the source.
        has_offsets = min(value for value in rows | columns | {1 << 30} if value) >= 32 and 0 in rows | columns
        if is_grid and (len(candidates) > 1 or has_offsets or "tile" in paths[members[0]].casefold()):
            yield members


def list_sequences(paths: Sequence[str]) -> list[list[int]]:
    """Return the sets of paths that differ only in their last number, each sorted by that number."""
    matches = {index: match for index, path in enumerate(paths) if (match := _LAST_NUMBER.match(path))}
    keys = (matches[index].group(1, 3) if index in matches else None for index in range(len(paths)))
    return [sorted(members, key=lambda index: int(matches[index][2])) for members in group_indices(keys)]


def list_candidate_keys(paths: Sequence[str]) -> list[list[str]]:
    """Return the ways in which paths may encode a source: the directory, and the name without its last part."""
    return [
        [path.rpartition("/")[0] for path in paths],
        [match[1] if (match := _LAST_NUMBER.match(path)) else path for path in paths],
        [re.sub(rf"{_SEPARATOR}[^-_. /]*$", "", path) for path in paths],
    ]
