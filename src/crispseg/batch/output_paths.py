"""Choosing an output path for each input, so that no two inputs share one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from crispseg.io.filenames import get_stem, normalize_name


@dataclass(frozen=True)
class Task:
    """A unit of work: the files that it reads and the files that it writes."""

    inputs: tuple[Path, ...]
    outputs: tuple[Path, ...]


def plan_outputs(
    images: Sequence[Path], root: Path, out: Path, suffix: str | Callable[[Path], str] = ".png"
) -> list[Path]:
    """Return a path under `out` for each image, with the subdirectories and the name that it has under `root`.

    Images that differ only in extension or letter case keep their extension in the name.

    >>> [path.name for path in plan_outputs([Path("in/a.jpg"), Path("in/a.png"), Path("in/b.jpg")], Path("in"), Path())]
    ['a.jpg.png', 'a.png.png', 'b.png']
    """
    get_suffix = suffix if callable(suffix) else lambda _: suffix
    directories = [out / image.parent.relative_to(root) for image in images]
    stems = [get_stem(image) for image in images]
    for disambiguate in (lambda image, _: image.name, lambda image, occurrence: f"{image.name}.{occurrence}"):
        # Names are compared as a case-insensitive file system compares them.
        keys = [normalize_name(f"{directory}/{stem}") for directory, stem in zip(directories, stems, strict=True)]
        counts, occurrences = Counter(keys), Counter[str]()
        for index, key in enumerate(keys):
            occurrences[key] += 1
            if counts[key] > 1:
                stems[index] = disambiguate(images[index], occurrences[key])
    return [
        directory / f"{stem}{get_suffix(image)}"
        for directory, stem, image in zip(directories, stems, images, strict=True)
    ]
