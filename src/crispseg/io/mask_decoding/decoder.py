"""Mapping the codes of one mask to class ids, with a table that is fixed for the whole set."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Literal

import numpy as np

from crispseg.core.labels import get_default_ignore_index
from crispseg.io.mask_decoding.codes import TRANSPARENT, MaskSource, read_codes, unpack_color, unpack_colors
from crispseg.io.mask_decoding.histogram import compute_edge_mask
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import compute_runs

IGNORED = -1
"""A placeholder for the ignore index, whose value depends on the number of classes."""

COLOR_TOLERANCE = 2
"""The largest difference per channel from a listed color, to allow for color profile conversions."""

_BLEND_TOLERANCE = 3.0

UnmappedValuePolicy = Literal["refuse", "nearest", "foreground"]


@dataclass(frozen=True)
class MaskDecoder:
    """Maps stored codes (scalars, or packed colors if `by_color`) to class ids. Nodata maps to the ignore index."""

    ids: Mapping[int, int]
    label_count: int
    by_color: bool = False
    unmapped_policy: UnmappedValuePolicy = "refuse"
    """How to handle a code that is not in `ids`."""
    error_hint: str = "Correct the mask, or name every value in a class table."

    def __call__(self, source: MaskSource) -> np.ndarray:
        mask = read_codes(source)
        codes = mask.to_colors() if self.by_color else mask.to_scalars()
        run_codes, run_lengths = compute_runs(codes)
        unique_codes, inverse = np.unique(run_codes, return_inverse=True)
        unique_codes = unique_codes.astype(np.int64)
        is_unmapped = np.array([code >= 0 and code not in self.ids for code in unique_codes.tolist()])
        ids = np.array([self.ids.get(code, IGNORED) for code in unique_codes.tolist()])
        if is_unmapped.any():
            pixel_counts = np.bincount(inverse, run_lengths).astype(np.int64)
            ids[is_unmapped] = self._resolve_unmapped_codes(mask.path, codes, unique_codes, pixel_counts, is_unmapped)
        ignore_index = get_default_ignore_index(self.label_count)
        lookup = np.where(ids == IGNORED, ignore_index, ids).astype(np.min_scalar_type(ignore_index))
        return np.repeat(lookup[inverse], run_lengths).reshape(codes.shape)

    def _resolve_unmapped_codes(
        self, path: Path, codes: np.ndarray, unique_codes: np.ndarray, pixel_counts: np.ndarray, is_unmapped: np.ndarray
    ) -> np.ndarray:
        """Return the id of each of `unique_codes[is_unmapped]` under `unmapped_policy`."""
        if self.unmapped_policy == "foreground":
            return np.ones(np.count_nonzero(is_unmapped), np.int64)
        reference_codes = np.array([code for code in self.ids if not (self.by_color and code == TRANSPARENT)])
        reference_ids = np.array([self.ids[code] for code in reference_codes.tolist()])
        nearest, distances = find_nearest_codes(unique_codes, reference_codes, self.by_color)
        is_close = (distances <= COLOR_TOLERANCE * self.by_color) & (unique_codes >= 0)
        is_invalid = is_unmapped & ~is_close
        if self.unmapped_policy == "nearest" or not is_invalid.any():
            return reference_ids[nearest[is_unmapped]]
        used = np.unique(nearest[is_close])
        if self.by_color and _is_antialiased(
            codes, unique_codes[is_invalid], pixel_counts[is_invalid], reference_codes[used]
        ):
            nearest[is_invalid] = used[find_nearest_codes(unique_codes[is_invalid], reference_codes[used], True)[0]]
            return reference_ids[nearest[is_unmapped]]
        most_frequent = int(np.argmax(pixel_counts * is_invalid))
        code, pixel_count = int(unique_codes[most_frequent]), int(pixel_counts[most_frequent])
        position = tuple(np.argwhere(codes == code)[0].tolist())
        raise InputError(
            f"{path} holds the {format_code(code, self.by_color)} in {pixel_count:,} pixel{'s' * (pixel_count > 1)}, "
            f"first at {position}, which belongs to no class. {self.error_hint}"
        )


def format_code(code: int, by_color: bool) -> str:
    """Format `code` for a message."""
    return f"color {unpack_color(code)}" if by_color else f"value {code}"


def find_nearest_codes(codes: np.ndarray, reference_codes: np.ndarray, by_color: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return for each code the index of the nearest of `reference_codes`, and the largest channel difference to it."""
    points, targets = (
        unpack_colors(part) if by_color else np.asarray(part, np.int64)[:, None] for part in (codes, reference_codes)
    )
    min_distance, index = np.full(len(points), np.inf), np.zeros(len(points), np.intp)
    for position, target in enumerate(targets):
        distance = np.square(points - target, dtype=np.float64).sum(-1)
        index[distance < min_distance] = position
        min_distance = np.minimum(min_distance, distance)
    return index, np.abs(points - targets[index]).max(-1)


def find_blended_colors(colors: np.ndarray, reference_codes: np.ndarray) -> np.ndarray:
    """Find the packed `colors` that are linear blends of two `reference_codes`, as antialiased pixels are."""
    points = unpack_colors(colors).astype(np.float64)
    is_blend = np.zeros(len(points), bool)
    for start, end in combinations(unpack_colors(reference_codes), 2):
        line = end - start
        projection = np.clip((points - start) @ line / max(line @ line, 1), 0, 1)
        is_blend |= np.abs(start + projection[:, None] * line - points).max(-1) <= _BLEND_TOLERANCE
    return is_blend


def _is_antialiased(
    codes: np.ndarray, unmapped_codes: np.ndarray, pixel_counts: np.ndarray, reference_codes: np.ndarray
) -> bool:
    """Test whether `unmapped_codes` are blends along edges. A tenth may not be, for junctions of three classes."""
    is_blend = find_blended_colors(unmapped_codes, reference_codes)
    if pixel_counts[is_blend].sum() < 0.9 * pixel_counts.sum():
        return False
    selection = np.isin(codes, unmapped_codes)
    if np.count_nonzero(selection & ~compute_edge_mask(codes)) > 0.1 * pixel_counts.sum():
        return False
    # A line of one unmapped color through a constant region is an unlisted class.
    return len(unmapped_codes) > 4 or is_between_regions(codes, selection)


def is_between_regions(codes: np.ndarray, selection: np.ndarray) -> bool:
    """Test whether most pixels in `selection` have two different unselected codes in their 5-pixel window."""
    from scipy import ndimage

    low, high = codes.min(), codes.max()
    local_minimum = ndimage.minimum_filter(np.where(selection, high, codes), 5)
    local_maximum = ndimage.maximum_filter(np.where(selection, low, codes), 5)
    return bool(np.mean((local_minimum < local_maximum)[selection]) >= 0.5)
