"""Decoding a directory of predicted masks, which may hold class ids, the ground truth's codes or class colors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from crispseg.data.dataset import Dataset
from crispseg.data.mask_alignment import MaskOrientation, decode_aligned_mask
from crispseg.io.colors import create_default_palette
from crispseg.io.mask_decoding.codes import BLACK, NODATA, WHITE, pack_colors, read_codes
from crispseg.io.mask_decoding.decoder import IGNORED, MaskDecoder
from crispseg.io.mask_decoding.histogram import compute_histogram
from crispseg.io.masks import MASK_KEYS
from crispseg.io.reading import open_raster
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import map_files, sample_evenly

_MAX_DECODED_FILES = 64
_MAX_COMPARED_FILES = 8


class _Candidate(NamedTuple):
    decoder: MaskDecoder
    description: str = ""
    uses_original_labels: bool = False
    """Whether the decoded ids are those before `Dataset.regroup`."""


def create_mask_reader(
    dataset: Dataset, files: Sequence[Path], orientation: MaskOrientation = "auto"
) -> tuple[Callable[[int], np.ndarray], int, tuple[str, ...]]:
    """Select one decoder for all `files`, the predicted masks of the samples of `dataset` in order.

    The first candidate that decodes a sample of the files is selected. The ground truth's own numbering replaces it
    only if it more than doubles the class accuracy and halves the error, which indicates a label offset.

    Returns
    -------
    read_mask : callable
        Maps a sample index to the predicted ids on the grid of its image.
    label_count : int
        The number of labels that the ids refer to. It is that of `dataset.original_labels` if they do.
    notes : tuple of str
        How the files are decoded, unless they hold plain class ids.
    """
    sampled_files = sample_evenly(files, _MAX_DECODED_FILES)
    selected: _Candidate | None = None
    errors: list[Exception] = []
    for candidate in _generate_candidates(dataset, lossy=read_codes(files[0]).lossy):
        if selected is not None and not _is_offset_correction(dataset, files, orientation, selected, candidate):
            continue
        results = map_files(partial(_check_decoding, candidate.decoder), sampled_files)
        if (error := next(filter(None, results), None)) is None:
            selected = candidate
        else:
            errors.append(error)
    if selected is None:
        raise InputError(str(errors[0]))
    selected = _resolve_nodata_class(dataset, files, orientation, selected, sampled_files)
    notes = (f"The predicted masks are read {selected.description}.",) if selected.description else ()
    return partial(_read_mask, dataset, files, orientation, selected.decoder), selected.decoder.label_count, notes


def _resolve_nodata_class(
    dataset: Dataset,
    files: Sequence[Path],
    orientation: MaskOrientation,
    selected: _Candidate,
    sampled_files: Sequence[Path],
) -> _Candidate:
    """Read nodata as the second class of two, if no mask has that class and the ground truth agrees far better."""
    if (
        len(dataset.labels) != 2
        or selected.decoder.label_count != 2
        or not open_raster(files[0], preferred_keys=MASK_KEYS).nodata
    ):
        return selected
    if (value := compute_histogram(sampled_files).only_value_beside_nodata) is None:
        return selected
    label = int(value == 0)
    decoder = replace(selected.decoder, ids={**selected.decoder.ids, NODATA: label})
    candidate = _Candidate(decoder, f"with nodata as {dataset.labels.names[label]!r}", selected.uses_original_labels)
    baseline, accuracy = (_compute_accuracy(dataset, files, orientation, each) for each in (selected, candidate))
    return candidate if 1 - accuracy < (1 - baseline) / 2 else selected


def _check_decoding(decoder: MaskDecoder, path: Path) -> None:
    decoder(path)


def _read_mask(
    dataset: Dataset, files: Sequence[Path], orientation: MaskOrientation, decoder: MaskDecoder, index: int
) -> np.ndarray:
    return decode_aligned_mask(decoder, files[index], orientation, dataset.entries[index].open_image())


def _generate_candidates(dataset: Dataset, *, lossy: bool) -> Iterator[_Candidate]:
    labels, label_count = dataset.labels, len(dataset.labels)
    hint = f"A predicted mask must hold the ids 0 to {label_count - 1}, or be encoded like the ground truth."
    ids = {label: label for label in range(label_count)}
    # With two classes, 255 is more often the object than the ignore index.
    ignored = {} if label_count == 2 else {labels.ignore: IGNORED}
    if not lossy:
        yield _Candidate(MaskDecoder(ids | ignored, label_count, error_hint=hint))
    if (decoder := dataset.entries[0].decoder) is not None:
        yield _Candidate(decoder, "as the true masks are", uses_original_labels=True)
    if (original := dataset.original_labels) is not None and not lossy:
        original_ids = {label: label for label in range(len(original))} | {original.ignore: IGNORED}
        yield _Candidate(MaskDecoder(original_ids, len(original)), "as the classes before merging", True)
    if label_count == 2:
        binary = MaskDecoder({BLACK: 0, WHITE: 1}, 2, True, "nearest" if lossy else "refuse", hint)
        yield _Candidate(binary, f"with white as {labels.names[1]!r}")
        yield _Candidate(MaskDecoder(ids | {labels.ignore: IGNORED}, 2))
    colors = create_default_palette(label_count) if labels.colors is None else np.array(labels.colors)
    ids_by_color = {int(color): label for label, color in enumerate(pack_colors(colors))}
    yield _Candidate(MaskDecoder(ids_by_color, label_count, by_color=True, error_hint=hint), "by the classes' colors")


def _is_offset_correction(
    dataset: Dataset, files: Sequence[Path], orientation: MaskOrientation, selected: _Candidate, candidate: _Candidate
) -> bool:
    """Test whether `candidate` reads the same values in the ground truth's numbering, and agrees with it far better."""
    if not candidate.uses_original_labels or candidate.decoder.by_color:
        return False
    is_identity = all(label in (code, IGNORED) for code, label in candidate.decoder.ids.items())
    if is_identity and dataset.label_lookup is None:
        return False
    baseline, accuracy = (_compute_accuracy(dataset, files, orientation, each) for each in (selected, candidate))
    return accuracy > 2 * baseline and 1 - accuracy < (1 - baseline) / 2


def _compute_accuracy(
    dataset: Dataset, files: Sequence[Path], orientation: MaskOrientation, candidate: _Candidate
) -> float:
    """Compute the mean class accuracy of a few `files` under `candidate`. Unreadable files count for nothing."""
    label_count = len(dataset.labels)

    def count_pixels(index: int) -> np.ndarray:
        truth, ids = dataset.read_mask(index), _read_mask(dataset, files, orientation, candidate.decoder, index)
        if candidate.uses_original_labels and dataset.label_lookup is not None:
            ids = dataset.label_lookup[ids]
        if ids.shape != truth.shape and ids.ndim == truth.ndim:  # sample the prediction at the pixel centers
            sizes = zip(ids.shape, truth.shape, strict=True)
            ids = ids[np.ix_(*((2 * np.arange(size) + 1) * own_size // (2 * size) for own_size, size in sizes))]
        if ids.shape != truth.shape:
            return np.zeros((2, label_count), np.int64)
        parts = truth[ids == truth], truth.ravel()
        return np.stack([np.bincount(part[part < label_count], minlength=label_count) for part in parts])

    results = map_files(count_pixels, sample_evenly(range(len(files)), _MAX_COMPARED_FILES))
    correct, total = sum((result for result in results if isinstance(result, np.ndarray)), np.zeros((2, label_count)))
    return float(np.mean(correct[total > 0] / total[total > 0])) if total.any() else 0.0
