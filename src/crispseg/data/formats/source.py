"""The input of every format reader, with the methods that assemble its entries and its data set."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.core.run_lengths import InstanceMasks
from crispseg.data.class_tables import ClassTable, find_class_tables
from crispseg.data.dataset import Dataset, Entry, Problem
from crispseg.data.mask_alignment import MaskOrientation, decode_aligned_mask, open_pixel_grid, rasterize_aligned_mask
from crispseg.io.filenames import (
    OUTPUT_WORDS,
    get_stem,
    get_suffix,
    infer_split,
    split_words,
)
from crispseg.io.mask_decoding.decoder import MaskDecoder
from crispseg.io.mask_decoding.encoding import MaskValues
from crispseg.io.pairing import Pairing, is_image_path
from crispseg.io.raster import Raster
from crispseg.io.reading import open_raster
from crispseg.utils.types import ProgressCallback


@dataclass
class DatasetSource:
    """The files under a data set's root directory, and the arguments of `open_dataset`."""

    root: Path
    files: list[Path]
    images: list[Path] | None = None
    masks: list[Path] | None = None
    """The mask or annotation files, if the caller selected them."""
    config_path: Path | None = None
    """The YAML file that the caller passed as the data set."""
    table: ClassTable | None = None
    """The class table that the caller passed."""
    use_tables: bool = True
    mask_values: MaskValues = "auto"
    mask_orientation: MaskOrientation = "auto"
    protocol: str | None = None
    is_format_explicit: bool = False
    progress: ProgressCallback | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    used_table_paths: list[Path] = field(default_factory=list)
    used_list_paths: list[Path] = field(default_factory=list)
    """The files that define the splits."""

    def list_annotation_files(self, suffixes: Collection[str]) -> list[Path]:
        """List the files that may hold annotations and have one of `suffixes`."""
        return [path for path in (self.files if self.masks is None else self.masks) if get_suffix(path) in suffixes]

    @cached_property
    def image_paths(self) -> list[Path]:
        """The files that may be images."""
        paths = self.files if self.images is None else self.images
        return [path for path in paths if is_image_path(path)]

    @cached_property
    def tables(self) -> list[ClassTable]:
        """The caller's class table, or else those among the files."""
        if self.table is not None:
            return [self.table]
        if not self.use_tables:
            return []
        config_tables = find_class_tables([self.config_path] if self.config_path else [], lambda _: False)
        return config_tables or find_class_tables(self.files, self.is_model_output)

    def select_class_table(self, path: Path) -> ClassTable | None:
        """Select the table in the closest ancestor directory of `path`, or else the one closest to the root."""
        directory = path.parts[:-1]

        def compute_distance(table: ClassTable) -> tuple[bool, int]:
            table_directory = table.path.parts[:-1] if table.path else ()
            is_ancestor = directory[: len(table_directory)] == table_directory
            return not is_ancestor, -len(table_directory) if is_ancestor else len(table_directory)

        table = min(self.tables, key=compute_distance, default=None)
        if table and table.path:
            self.used_table_paths.append(table.path)
        return table

    def get_directories(self, path: Path) -> tuple[str, ...]:
        """Return the directories between the root and `path`, or its last two if it lies outside the root."""
        parts, root_parts = path.parts, self.root.parts
        is_inside = parts[: len(root_parts)] == root_parts and path.is_absolute() == self.root.is_absolute()
        return parts[len(root_parts) : -1] if is_inside else parts[-3:-1]

    def respell_path(self, path: Path) -> Path:
        """Spell `path` as `files` does if it lies under the root."""
        absolute_path, root = (Path(os.path.normpath(each.absolute())) for each in (path, self.root))
        return self.root / absolute_path.relative_to(root) if absolute_path.is_relative_to(root) else absolute_path

    def infer_file_split(self, path: Path) -> str | None:
        """Return the split that the name or the directories of the annotation file `path` specify."""
        return infer_split([*self.get_directories(path), path.stem])

    def is_model_output(self, path: Path) -> bool:
        """Test whether the name of `path` marks it as a prediction or a visualization."""
        for directory in map(split_words, self.get_directories(path)):
            if not OUTPUT_WORDS.isdisjoint(directory) or directory == ("segmentation", "object"):
                return True
        return not OUTPUT_WORDS.isdisjoint(split_words(get_stem(path))[-1:]) or path.name == "contact-sheet.png"

    def create_mask_entry(self, image: Path, mask: Path, decoder: MaskDecoder, split: str | None = None) -> Entry:
        """Create an entry whose ground truth is the file `mask`."""
        read_mask = partial(decode_aligned_mask, decoder, mask, self.mask_orientation)
        splits = self._infer_splits(image, mask, split)
        return Entry(get_stem(image), image, mask, partial(open_raster, image), read_mask, splits, decoder)

    def create_shape_entry(
        self,
        image: Path,
        annotation: Path,
        rasterize: Callable[[Raster], np.ndarray],
        split: str | None = None,
        *,
        is_displayed: bool = False,
        read_instances: Callable[[Callable[[], Raster]], InstanceMasks] | None = None,
    ) -> Entry:
        """Create an entry whose ground truth `rasterize` draws. See `rasterize_aligned_mask` for `is_displayed`."""
        read_mask = partial(
            rasterize_aligned_mask, rasterize, annotation, self.mask_orientation, is_displayed=is_displayed
        )
        splits = self._infer_splits(image, annotation, split)
        open_image, open_grid = partial(open_raster, image), partial(open_pixel_grid, image)
        return Entry(
            get_stem(image),
            image,
            annotation,
            open_image,
            read_mask,
            splits,
            open_grid=open_grid,
            read_instances=read_instances,
        )

    def _infer_splits(self, image: Path, annotation: Path, split: str | None) -> tuple[str, ...]:
        split = split or infer_split(self.get_directories(image)) or infer_split(self.get_directories(annotation))
        return (split,) if split else ()

    def report_unpaired(self, pairing: Pairing, annotation_kind: str = "mask") -> None:
        """Add a problem for every unpaired file."""
        for image in pairing.left_only:
            if candidates := pairing.ambiguous.get(image):
                cause = f"Its name matches {' and '.join(map(str, candidates[:3]))}, but not one to one"
            else:
                cause = f"This image has no {annotation_kind}"
            self.problems.append(Problem(image, f"{cause}, so it is skipped."))
        message = f"This {annotation_kind} has no image, so it is skipped."
        self.problems += [Problem(path, message) for path in pairing.right_only]

    def create_dataset(
        self,
        entries: Iterable[Entry],
        labels: LabelSet,
        format: str,
        *,
        protocol: str | None = None,
        full_sizes: Mapping[str | None, int] | None = None,
        extra_files: Iterable[Path] = (),
    ) -> Dataset:
        """Assemble the data set, with the notes and problems that were collected."""
        entries = tuple(self._make_names_unique(list(entries)))
        tables = list(dict.fromkeys(self.used_table_paths))
        files = [path for entry in entries for path in (entry.image_path, entry.mask_path, *entry.extra_channels)]
        files += [*tables, *self.used_list_paths, *extra_files]
        files += [problem.path for problem in self.problems if problem.path.is_file()]
        others = f" and {len(tables) - 1} more" if len(tables) > 1 else ""
        notes = [f"The classes are read from {tables[0]}{others}."] if tables else []
        return Dataset(
            entries,
            labels,
            format,
            self.root,
            notes=tuple(dict.fromkeys([*notes, *self.notes])),
            problems=tuple(self.problems),
            files=tuple(dict.fromkeys(files)),
            protocol=protocol,
            full_sizes=full_sizes or {},
            mask_orientation=self.mask_orientation,
        )

    def _make_names_unique(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """If names repeat, prefix all of them with the directories that differ between the entries."""
        if len({entry.name.casefold() for entry in entries}) == len(entries):
            return entries
        directories = [self.get_directories(entry.image_path) for entry in entries]
        shared = set.intersection(*map(set, set(directories)))
        paths = [
            "/".join([*(part for part in parts if part not in shared), entry.name])
            for parts, entry in zip(directories, entries, strict=True)
        ]
        name_counts: Mapping[str, int] = Counter(path.casefold() for path in paths)
        return [
            replace(entry, name=path if name_counts[path.casefold()] == 1 else path + get_suffix(entry.image_path))
            for entry, path in zip(entries, paths, strict=True)
        ]
