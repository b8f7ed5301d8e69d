"""Where each file of a data set lies in its refined copy, and copying the files that hold no shapes."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from crispseg.batch.output_paths import Task
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.types import FilePath


def normalize_path(path: FilePath) -> Path:
    """Make `path` absolute and remove its `..` parts, without following links."""
    return Path(os.path.normpath(Path(path).absolute()))


class OutputLayout:
    """Mirrors the files under `root` in `directory`. Files elsewhere go below the name of their common directory."""

    def __init__(self, root: Path, files: Iterable[Path], directory: Path) -> None:
        self.directory, self._root = directory, normalize_path(root)
        parents = set(map(normalize_path, {path.parent for path in files}))
        external_parents = [parent for parent in parents if not parent.is_relative_to(self._root)]
        self._external_root = Path(os.path.commonpath(external_parents or [self._root])).parent

    def relocate_path(self, path: Path) -> Path:
        """Return the location of the file or directory `path` in the copy."""
        path = normalize_path(path)
        base = self._root if path.is_relative_to(self._root) else self._external_root
        return self.directory.joinpath(*(part for part in Path(os.path.relpath(path, base)).parts if part != ".."))


@dataclass(frozen=True)
class CopyWorker:
    """A task function that copies a file, or writes the text that `texts` has for it."""

    texts: Mapping[Path, str]

    def __call__(self, task: Task) -> None:
        with write_atomically(task.outputs[0]) as temporary:
            if (text := self.texts.get(task.inputs[0])) is None:
                shutil.copyfile(task.inputs[0], temporary)
            else:
                temporary.write_bytes(text.encode())
