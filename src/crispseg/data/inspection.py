"""Reading every sample of a data set to count its classes and shapes, and to find unusable files."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from crispseg.core.labels import LabelSet
from crispseg.data.dataset import NOTE_PARAMETERS, Dataset, Problem, Sample
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import compute_runs, map_files
from crispseg.utils.types import ProgressCallback

PixelFormat = tuple[int, str]
"""The channel count and the dtype name of an image."""


@dataclass(frozen=True)
class Survey:
    """The statistics of a data set. Samples with a fatal problem are excluded from all counts."""

    labels: LabelSet
    usable_indices: list[int]
    pixel_counts: np.ndarray
    """The pixel count of each class."""
    ignored_pixel_count: int
    labels_per_sample: list[tuple[int, ...]]
    """The classes that occur in each usable sample."""
    shape_counts: Counter[tuple[int, ...]]
    pixel_format_counts: Counter[PixelFormat]
    """Empty if the images were not read."""
    problems: list[Problem]
    digests: tuple[bytes | None, ...] = ()
    """A digest of each usable sample's image, for finding duplicates. None if the images were not read."""
    mask_digests: tuple[bytes, ...] = ()
    """A digest of each usable sample's decoded mask."""

    @property
    def total_pixel_count(self) -> int:
        """The count of all pixels, including ignored ones."""
        return int(self.pixel_counts.sum()) + self.ignored_pixel_count

    @property
    def shares(self) -> np.ndarray:
        """Each class's fraction of all pixels."""
        return self.pixel_counts / max(self.total_pixel_count, 1)

    @property
    def image_counts(self) -> np.ndarray:
        """The number of samples in which each class occurs."""
        return np.bincount([label for labels in self.labels_per_sample for label in labels], minlength=len(self.labels))

    @property
    def background_rate(self) -> float:
        """The fraction of pixels that have one of the labels' background ids. It sets the strength of bokeh."""
        counts = (
            self.ignored_pixel_count if label == self.labels.ignore else self.pixel_counts[label]
            for label in self.labels.background
        )
        return int(sum(counts)) / max(self.total_pixel_count, 1)

    def check_usable(self) -> None:
        """Raise one `InputError` that lists the fatal problems, if there are any."""
        if fatal := [problem for problem in self.problems if problem.fatal]:
            listed = "".join(f"\n  {problem}" for problem in fatal[:10])
            raise InputError(
                f"The data set has {len(fatal)} problem{'s' * (len(fatal) > 1)} to fix first "
                f"(`crispseg inspect` lists them all):{listed}",
                parameter=NOTE_PARAMETERS,
            )


@dataclass(frozen=True)
class _SampleStatistics:
    shape: tuple[int, ...]
    counts: np.ndarray
    """The pixel count of each of `ids`."""
    ids: np.ndarray
    mask_digest: bytes
    pixel_format: PixelFormat | None
    digest: bytes | None


def survey(
    dataset: Dataset,
    *,
    images: bool = True,
    progress: ProgressCallback | None = None,
    on_sample: Callable[[int, Sample], object] | None = None,
) -> Survey:
    """Read every sample on several threads, and return the data set's statistics and problems.

    With `images=False` only the masks are read, which is enough for the class fractions and the background rate.
    Otherwise `on_sample` is called on the reading threads with the index and the value of each usable sample.

    >>> mask = np.array([[0, 0, 0, 1]])
    >>> survey(Dataset.from_samples([("a", mask, mask)], LabelSet(["road", "car"]))).background_rate
    0.75
    """
    labels, entries = dataset.labels, dataset.entries
    problems = list(dataset.problems)
    usable: dict[int, _SampleStatistics] = {}
    results = map_files(partial(_compute_sample_statistics, dataset, images, on_sample), range(len(dataset)), progress)
    for index, (entry, result) in enumerate(zip(entries, results, strict=True)):
        if isinstance(result, _SampleStatistics):
            usable[index] = result
        else:
            path = entry.mask_path if str(entry.mask_path) in str(result) else entry.image_path
            problems.append(Problem(path, str(result), fatal=True))

    counts = np.zeros(len(labels) + 1, np.int64)
    labels_per_sample = []
    for index, statistics in usable.items():
        counts[statistics.ids] += statistics.counts
        labels_per_sample.append(tuple(statistics.ids[statistics.ids < len(labels)].tolist()))
        if not labels_per_sample[-1]:
            problems.append(Problem(entries[index].mask_path, "Every pixel is unlabeled."))
    format_counts = Counter(statistics.pixel_format for statistics in usable.values() if statistics.pixel_format)
    if format_counts:
        problems += _find_image_problems(dataset, usable, format_counts.most_common(1)[0][0])
    if dataset.root is not None and np.count_nonzero(counts[:-1]) == 1:
        class_name = labels.names[int(counts[:-1].argmax())]
        problems.append(Problem(dataset.root, f"Every labeled pixel has the class {class_name!r}."))
    return Survey(
        labels=labels,
        usable_indices=list(usable),
        pixel_counts=counts[:-1],
        ignored_pixel_count=int(counts[-1]),
        labels_per_sample=labels_per_sample,
        shape_counts=Counter(statistics.shape for statistics in usable.values()),
        pixel_format_counts=format_counts,
        problems=list({str(problem): problem for problem in problems}.values()),
        digests=tuple(statistics.digest for statistics in usable.values()),
        mask_digests=tuple(statistics.mask_digest for statistics in usable.values()),
    )


def _compute_sample_statistics(
    dataset: Dataset, with_image: bool, on_sample: Callable[[int, Sample], object] | None, index: int
) -> _SampleStatistics:
    pixel_format = digest = None
    if with_image:
        sample = dataset[index]
        _, image, mask = sample
        if image.dtype.kind == "f":
            valid_pixels = image if sample.nodata_mask is None else image[~sample.nodata_mask]
            if nonfinite_count := np.count_nonzero(~np.isfinite(valid_pixels)):
                raise InputError(
                    f"{dataset.entries[index].image_path} has {nonfinite_count:,} NaN or infinite values. Declare "
                    "them as nodata, or replace them with a number and mark those pixels as unlabeled in the mask."
                )
        pixel_format = (image.shape[-1] if image.ndim > mask.ndim else 1), image.dtype.name
        digest = _compute_digest(image.shape, image)
        if on_sample is not None:
            on_sample(index, sample)
    else:
        mask = dataset.read_mask(index)
    run_values, run_lengths = compute_runs(mask)
    ids, inverse = np.unique(np.minimum(run_values.astype(np.int64), len(dataset.labels)), return_inverse=True)
    counts = np.bincount(inverse, run_lengths).astype(np.int64)
    mask_digest = _compute_digest(mask.shape, run_values, run_lengths)
    return _SampleStatistics(mask.shape, counts, ids, mask_digest, pixel_format, digest)


def _compute_digest(shape: tuple[int, ...], *arrays: np.ndarray) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest() + repr(shape).encode()


def _find_image_problems(
    dataset: Dataset, usable: dict[int, _SampleStatistics], common_format: PixelFormat
) -> list[Problem]:
    """Report images in another pixel format than `common_format`, and duplicates, which can leak between splits."""
    problems = []
    first_by_digest: dict[bytes | None, int] = {}
    for index, statistics in usable.items():
        entry, first = dataset.entries[index], dataset.entries[first_by_digest.setdefault(statistics.digest, index)]
        if statistics.pixel_format and statistics.pixel_format != common_format:
            actual, expected = format_pixel_format(statistics.pixel_format), format_pixel_format(common_format)
            problems.append(Problem(entry.image_path, f"It has {actual}, but most images have {expected}."))
        if first is not entry:
            spans_splits = entry.splits and first.splits and set(entry.splits).isdisjoint(first.splits)
            leak = f", so {entry.splits[0]} shares an image with {first.splits[0]}" if spans_splits else ""
            problems.append(Problem(entry.image_path, f"It has the same pixels as {first.image_path}{leak}."))
    return problems


def format_pixel_format(pixel_format: PixelFormat) -> str:
    """Format a key of `Survey.pixel_format_counts`."""
    return f"{pixel_format[0]} channel{'s' * (pixel_format[0] > 1)} of {pixel_format[1]}"
