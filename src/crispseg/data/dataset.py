"""A labeled data set: images and ground-truth masks, read on demand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, override

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.core.run_lengths import InstanceMasks
from crispseg.data.mask_alignment import MaskOrientation
from crispseg.io.channel_stack import stack_channels
from crispseg.io.filenames import SCORE_SUFFIXES, STANDARD_SPLITS, get_suffix, normalize_split_name
from crispseg.io.lazy_array import LazyArray
from crispseg.io.mask_decoding.decoder import MaskDecoder
from crispseg.io.nodata import open_nodata_mask
from crispseg.io.pairing import list_files, pair_predictions
from crispseg.io.raster import Raster
from crispseg.io.reading import read_image
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath

NOTE_PARAMETERS = ("classes", "format", "ignore", "mask_orientation", "mask_values")
"""The parameters of `open_dataset` that notes and problems can name, as `name=` or `name=value`."""


class _SampleFields(NamedTuple):
    name: str
    image: np.ndarray
    mask: np.ndarray


class Sample(_SampleFields):
    """The tuple `(name, image, mask)`, with the image's metadata as further attributes.

    `image` is `(H, W[, C])` or `(D, H, W[, C])`. `mask` is on the same grid, and holds the class ids 0 to L - 1 and
    the labels' `ignore` index.
    """

    spacing: tuple[float, ...] | None = None
    """The pixel or voxel size along each axis of `mask`, if the image declares one."""
    nodata_mask: np.ndarray | None = None
    """The nodata pixels of the image, if it declares any."""


@dataclass(frozen=True)
class Problem:
    """A defect of one file. A fatal problem makes its sample unusable."""

    path: Path
    message: str
    fatal: bool = False

    @override
    def __str__(self) -> str:
        return self.message if str(self.path) in self.message else f"{self.path}: {self.message}"


@dataclass(frozen=True)
class Entry:
    """The files and readers of one sample. The readers are thread-safe and can be pickled."""

    name: str
    image_path: Path
    mask_path: Path
    open_image: Callable[[], Raster]
    read_mask: Callable[[Raster], np.ndarray]
    """Returns the class ids on the grid of the opened image."""
    splits: tuple[str, ...] = ()
    decoder: MaskDecoder | None = None
    """The decoder of the mask file. None for polygons and arrays."""
    extra_channels: tuple[Path, ...] = ()
    """Files that hold further channels of the image, as in nnU-Net's layout."""
    open_grid: Callable[[], Raster] | None = None
    """A faster `open_image` for reading only the mask. Its result need not have the image's pixels."""
    read_instances: Callable[[Callable[[], Raster]], InstanceMasks] | None = None
    """For COCO, YOLO and labelme, returns the objects as annotated, without EXIF alignment. It takes `open_grid`."""


@dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """A sequence of `Sample`s. Create one with `open_dataset` or `Dataset.from_samples`."""

    entries: tuple[Entry, ...]
    labels: LabelSet
    format: str = "arrays"
    root: Path | None = None
    protocol: str | None = None
    """Which classes of a benchmark are scored. Results under different protocols are not comparable."""
    split_name: str | None = None
    full_sizes: Mapping[str | None, int] = field(default_factory=dict)
    """The known sample count of each split of a complete copy. The key None stands for all splits."""
    notes: tuple[str, ...] = ()
    """What was inferred while opening, such as the mask encoding. Show these to the user."""
    problems: tuple[Problem, ...] = ()
    """The problems found while opening, such as unpaired files. `survey` reads every file to find the others."""
    files: tuple[Path, ...] = ()
    """The files of all splits, which no output may overwrite."""
    label_lookup: np.ndarray | None = None
    """After `regroup`, maps the ids of `original_labels` to those of `labels`."""
    original_labels: LabelSet | None = None
    """After `regroup`, the labels that the entries' ids refer to."""
    mask_orientation: MaskOrientation = "auto"
    """The argument of `open_dataset`."""

    @classmethod
    def from_samples(
        cls,
        samples: Iterable[tuple[str, np.ndarray, np.ndarray]],
        labels: LabelSet,
        spacing: Sequence[float] | None = None,
    ) -> Dataset:
        """Create a data set from `(name, image, mask)` tuples in memory.

        `spacing` is the pixel or voxel size along each mask axis. By default each `Sample` keeps its own.
        """
        entries = []
        for sample in samples:
            name, image, mask = sample[0], sample[1], np.asarray(sample[2])
            if (is_invalid := ~np.isin(mask, [*range(len(labels)), labels.ignore])).any():
                raise InputError(
                    f"The mask of {name!r} holds {mask[is_invalid][0]}, but the class ids are 0 to {len(labels) - 1}, "
                    f"and {labels.ignore} marks unlabeled pixels."
                )
            if spacing is not None and (len(spacing) != mask.ndim or not all(0 < size < np.inf for size in spacing)):
                raise InputError(
                    f"spacing= is {tuple(spacing)}, but it must hold one positive size for each of the {mask.ndim} "
                    f"axes of the mask of {name!r}.",
                    parameter="spacing",
                )
            sample_spacing = getattr(sample, "spacing", None) if spacing is None else tuple(map(float, spacing))
            path = Path(f"{name}.png")
            open_image = partial(_copy_image, image, path, mask.ndim, sample_spacing)
            entries.append(Entry(name, path, path, open_image, partial(_copy_mask, mask, labels.dtype)))
        return cls(tuple(entries), labels)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Sample:
        entry = self.entries[index]
        raster = _open_all_channels(entry)
        image, mask = read_image(raster), self._read_mask(entry, raster)
        if image.shape[: mask.ndim] != mask.shape or image.ndim > mask.ndim + 1:
            raise InputError(
                f"{entry.mask_path} has the shape {mask.shape}, but its image {entry.image_path} has {image.shape}. "
                "Check whether one of them was resized or rotated after annotation."
            )
        sample = Sample(entry.name, image, mask)
        channel_axis = -1 if image.ndim > mask.ndim else None
        loaded = replace(raster, pixels=LazyArray.from_array(image), channel_axis=channel_axis)
        nodata_mask = open_nodata_mask(loaded, channel_axis)
        sample.spacing, sample.nodata_mask = raster.spacing, None if nodata_mask is None else nodata_mask[()]
        return sample

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    @override
    def __repr__(self) -> str:
        return f"<Dataset: {self.description}>"

    def open_image(self, index: int) -> Raster | None:
        """Open the image file of a sample without reading its pixels. Return None for a data set in memory."""
        return None if self.root is None else _open_all_channels(self.entries[index])

    def read_image(self, index: int) -> np.ndarray:
        """Read only the image of a sample."""
        return read_image(_open_all_channels(self.entries[index]))

    def read_mask(self, index: int) -> np.ndarray:
        """Read only the mask of a sample, and the image's header to align it."""
        entry = self.entries[index]
        return self._read_mask(entry, (entry.open_grid or entry.open_image)())

    def _read_mask(self, entry: Entry, image: Raster) -> np.ndarray:
        ids = entry.read_mask(image)
        return ids if self.label_lookup is None else self.label_lookup[ids]

    @property
    def names(self) -> list[str]:
        """The unique name of each sample. Names include directories only if file names repeat."""
        return [entry.name for entry in self.entries]

    @property
    def splits(self) -> dict[str, int]:
        """The sample count of each split."""
        counts = Counter(split for entry in self.entries for split in entry.splits)
        return {split: counts[split] for split in dict.fromkeys([*STANDARD_SPLITS, *counts]) if counts[split]}

    @property
    def full_size(self) -> int | None:
        """The sample count of a complete copy, if it is known."""
        return self.full_sizes.get(self.split_name)

    @property
    def description(self) -> str:
        """One line for reports: the data set's name, split, protocol and sample count."""
        title = self.format if self.root is None or self.protocol else f"{self.root.resolve().name} ({self.format})"
        images = f"{len(self):,} image{'s' * (len(self) != 1)}"
        if self.full_size and self.full_size > len(self):
            images = f"{len(self):,} of {self.full_size:,} images"
        classes = self.protocol or f"{len(self.labels)} classes"
        return f"{title}{f' {self.split_name}' if self.split_name else ''}, {classes}, {images}"

    def subset(self, indices: Iterable[int]) -> Dataset:
        """Select the samples at `indices`, in that order."""
        full_sizes = {self.split_name: len(self), **self.full_sizes}
        return replace(self, entries=tuple(self.entries[index] for index in indices), full_sizes=full_sizes)

    def split(self, name: str) -> Dataset:
        """Select a split such as `train`, `val` or `test`, or several joined with `+`."""
        available = self.splits
        parts = map(str.strip, name.split("+"))
        requested = [part if part in available else normalize_split_name(part) for part in parts]
        if missing := [part for part in requested if part not in available]:
            choices = f"It has: {', '.join(available)}." if available else "It is not divided into splits."
            raise InputError(f"{self.root or 'The data set'} has no split {missing[0]!r}. {choices}")
        entries = tuple(entry for entry in self.entries if not set(requested).isdisjoint(entry.splits))
        return replace(self, entries=entries, split_name="+".join(requested))

    def regroup(
        self,
        groups: Mapping[str, Iterable[str | int] | str] | None = None,
        *,
        rest: str | None = None,
        ignore: Iterable[str | int] = (),
    ) -> Dataset:
        """Merge and ignore classes, as `LabelSet.regroup` describes."""
        labels, lookup = self.labels.regroup(groups, rest=rest, ignore=ignore)
        return replace(
            self,
            labels=labels,
            protocol=self.protocol and f"{len(labels)} classes regrouped from the {self.protocol}",
            label_lookup=lookup if self.label_lookup is None else lookup[self.label_lookup],
            original_labels=self.original_labels or self.labels,
        )

    def match_files(self, directory: FilePath, kind: str = "logits") -> FileMatch:
        """Find each sample's prediction file under `directory`. `kind` is "logits", "probs" or "labels"."""
        directory = Path(directory)
        if not directory.exists():
            raise InputError(f"{directory} does not exist. Expected a directory with one file named like each image.")
        files = list_files(directory, SCORE_SUFFIXES) if directory.is_dir() else [directory]
        # Pairing sees only each image's name and split, so that its real directory does not matter.
        images = [
            Path(*_get_split_directory(entry), entry.name + get_suffix(entry.image_path)) for entry in self.entries
        ]
        root = directory if directory.is_dir() else directory.parent
        pairing = pair_predictions(images, files, kind, left_root=Path(), right_root=root)
        for image, candidates in pairing.ambiguous.items():
            raise InputError(
                f"The image {image} matches {_format_items(candidates)}, but not one to one. "
                "Keep one file per image, or choose a split."
            )
        if not pairing.pairs:
            raise InputError(
                f"No file in {directory} is named like an image of {self.description}. The images are "
                f"{_format_items(self.names)}; the files are {_format_items([path.name for path in files]) or 'none'}."
            )
        return FileMatch(
            dataset=self.subset(index for index, image in enumerate(images) if image in pairing.pairs),
            files=list(pairing.pairs.values()),
            missing=[name for name, image in zip(self.names, images, strict=True) if image not in pairing.pairs],
            unused=pairing.right_only,
        )


class FileMatch(NamedTuple):
    """The result of `Dataset.match_files`."""

    dataset: Dataset
    """The samples that have a file."""
    files: list[Path]
    """Their files, in the same order."""
    missing: list[str]
    """The names of the samples that have no file."""
    unused: list[Path]
    """The files that match no sample."""


def _copy_image(image: np.ndarray, path: Path, axis_count: int, spacing: tuple[float, ...] | None) -> Raster:
    pixels = np.array(image)
    return replace(
        Raster.from_array(pixels, path), channel_axis=-1 if pixels.ndim > axis_count else None, spacing=spacing
    )


def _copy_mask(mask: np.ndarray, dtype: np.dtype, _image: Raster) -> np.ndarray:
    return np.array(mask, dtype)


def _open_all_channels(entry: Entry) -> Raster:
    return stack_channels(entry.open_image(), entry.extra_channels)


def _get_split_directory(entry: Entry) -> tuple[str, ...]:
    """Return the entry's split as a directory. An entry in several splits can match files of any."""
    splits = tuple(split for split in entry.splits if split in STANDARD_SPLITS)
    return splits if len(splits) == 1 and "/" not in entry.name else ()


def _format_items(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:3])) + (", ..." if len(items) > 3 else "")
