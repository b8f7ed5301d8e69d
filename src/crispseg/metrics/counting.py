"""Validation of a pair of masks, and run-length counting of their pixels by true and predicted id."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from crispseg.utils.errors import InputError

_CHUNK_SIZE = 1 << 18  # Temporary arrays of this many pixels fit in the CPU cache.


def convert_mask_pair(truth: ArrayLike, prediction: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return `truth` and `prediction` as integer arrays of equal shape."""
    true_ids, predicted_ids = convert_to_ids(truth, "truth"), convert_to_ids(prediction, "prediction")
    if true_ids.shape != predicted_ids.shape:
        advice = (
            "If prediction holds scores, take the argmax over their label axis."
            if predicted_ids.ndim > true_ids.ndim
            else "Upsample the scores to the shape of truth before the argmax."
        )
        raise InputError(f"truth has shape {true_ids.shape}, but prediction has shape {predicted_ids.shape}. {advice}")
    return true_ids, predicted_ids


def convert_to_ids(mask: ArrayLike, name: str) -> np.ndarray:
    """Return an array, a list, or a tensor on any device as an integer array. Errors refer to it as `name`."""
    ids = np.asarray(mask.detach().cpu() if hasattr(mask, "detach") else mask)
    if ids.dtype.kind in "iu":
        return ids
    if ids.dtype.kind == "b":
        return ids.astype(np.uint8)
    if ids.dtype.kind != "f":
        raise InputError(f"{name} must hold integer class ids, but its dtype is {ids.dtype}.")
    if (is_invalid := ~np.isfinite(ids) | (ids != np.rint(ids))).any():
        raise InputError(
            f"{name} must hold integer class ids, but it holds {ids[is_invalid].flat[0]:.4g}. "
            "Convert scores to ids first, and resize masks only with nearest-neighbor interpolation."
        )
    return ids.astype(np.int64)


def iterate_runs(
    truth: np.ndarray, prediction: np.ndarray, num_labels: int, ignore: int | None, *region_masks: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, list[np.ndarray], np.ndarray | np.int64]]:
    """Yield (true ids, predicted ids, region flags, run lengths) by chunk, with `ignore` mapped to `num_labels`.

    Masks consist mostly of long runs of one pair of ids, so only the first pixel of each run is checked and counted.
    """
    planes = [plane.ravel() for plane in (truth, prediction, *region_masks)]
    for start in range(0, truth.size, _CHUNK_SIZE):
        chunks = [plane[start : start + _CHUNK_SIZE] for plane in planes]
        is_run_start = np.zeros(len(chunks[0]) + 1, bool)
        is_run_start[0] = is_run_start[-1] = True
        for chunk in chunks:
            is_run_start[1:-1] |= chunk[1:] != chunk[:-1]
        run_lengths: np.ndarray | np.int64 = np.int64(1)
        if np.count_nonzero(is_run_start) < len(is_run_start) // 4:
            run_starts = np.flatnonzero(is_run_start)
            chunks, run_lengths = [chunk[run_starts[:-1]] for chunk in chunks], np.diff(run_starts)
        true_ids = _compact_ids(chunks[0], "truth", num_labels, ignore)
        yield true_ids, _compact_ids(chunks[1], "prediction", num_labels, ignore), chunks[2:], run_lengths


def _compact_ids(ids: np.ndarray, name: str, num_labels: int, ignore: int | None) -> np.ndarray:
    indices = ids.astype(np.int64, copy=False)
    # Negative ids wrap around when viewed as unsigned, so one comparison checks both bounds.
    is_out_of_range = indices.view(np.uint64) >= num_labels
    is_ignored = np.zeros_like(is_out_of_range) if ignore is None else ids == ignore
    if (is_invalid := is_out_of_range & ~is_ignored).any():
        ignore_clause = "" if ignore is None else f", and {ignore} marks unlabeled pixels"
        raise InputError(
            f"{name} holds the id {ids[is_invalid][0]}, but the classes are 0 to {num_labels - 1}{ignore_clause}. "
            "Check num_labels and ignore."
        )
    if ignore is not None and 0 <= ignore < num_labels:
        return np.where(is_ignored, num_labels, indices)
    return np.minimum(indices.view(np.uint64), np.uint64(num_labels)).view(np.int64) if is_ignored.any() else indices


def count_class_pixels(
    truth: np.ndarray, prediction: np.ndarray, num_labels: int, ignore: int | None, *region_masks: np.ndarray
) -> np.ndarray:
    """Return the `(3, L)` class counts: true positives, true pixels and predicted pixels, without unlabeled pixels.

    With `region_masks`, true pixels count only inside the first, and predicted pixels only inside the last.
    """
    totals = np.zeros((3, num_labels + 1), np.int64)
    for true_ids, predicted_ids, flags, lengths in iterate_runs(truth, prediction, num_labels, ignore, *region_masks):
        true_counts, predicted_counts = (lengths * flags[0], lengths * flags[-1]) if flags else (lengths, lengths)
        np.add.at(totals[0], true_ids, np.minimum(true_counts, predicted_counts) * (true_ids == predicted_ids))
        np.add.at(totals[1], true_ids, true_counts)
        np.add.at(totals[2], predicted_ids, predicted_counts * (true_ids < num_labels))
    return totals[:, :-1]
