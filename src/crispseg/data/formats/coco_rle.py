"""COCO's `segmentation` field: polygons, or run-length encoding (RLE) as a list or as compressed text.

Painting from runs touches only the object's columns, whereas pycocotools decodes each object to a full image.
"""

from collections.abc import Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from crispseg.core.detections import Region
from crispseg.core.run_lengths import convert_region_to_runs, convert_runs_to_region, expand_runs
from crispseg.utils.errors import require_extra

_MAX_DIGITS = 12
"""The 5-bit digits that an int64 holds."""


def import_pycocotools() -> ModuleType:
    """Import `pycocotools.mask`, or raise an error that names the extra to install."""
    with require_extra("coco", "Reading COCO polygons"):
        from pycocotools import mask
    module: ModuleType = mask
    return module


def decode_segmentations(segmentations: Sequence[Any], height: int, width: int) -> list[np.ndarray]:
    """Return the run lengths of each segmentation: a list of `(n, 2)` polygons, or compressed or uncompressed RLE."""
    if not segmentations:
        return []
    masks = [_encode_polygons(each, height, width) if isinstance(each, list) else each for each in segmentations]
    for mask in masks:
        if mask["size"] != [height, width] and list(map(int, mask["size"])) != [height, width]:
            raise ValueError(f"a run-length mask has the size {mask['size']}, but its image has {[height, width]}")
    counts = [mask["counts"] for mask in masks]
    if not all(counts):
        raise ValueError("a run-length mask has no runs")
    texts = [each.encode() if isinstance(each, str) else each for each in counts if not isinstance(each, list)]
    decompressed = iter(_decompress_counts(texts) if texts else ())
    runs = [np.array(each, np.int64) if isinstance(each, list) else next(decompressed) for each in counts]
    lengths = np.concatenate(runs)
    totals = np.add.reduceat(lengths, np.cumsum([0, *map(len, runs[:-1])]))
    if (totals != height * width).any() or lengths.min() < 0 or lengths.max() > height * width:
        raise ValueError("the runs of a mask do not add up to its size")
    return runs


def decode_region(segmentation: Any, shape: Sequence[int]) -> Region:
    """Return the pixels of one segmentation, in any form that `decode_segmentations` takes."""
    return convert_runs_to_region(decode_segmentations([segmentation], *shape)[0], shape[0])


def encode_region(region: Region, shape: Sequence[int], *, compressed: bool = True) -> dict[str, Any]:
    """Return the RLE of `region` in an image of `shape`, as pycocotools writes it.

    >>> encode_region(Region.from_mask(np.eye(2, dtype=bool)), (2, 3))
    {'size': [2, 3], 'counts': '01200'}
    """
    lengths = convert_region_to_runs(region, shape)
    return {"size": list(map(int, shape)), "counts": _compress_counts(lengths) if compressed else lengths.tolist()}


def paint_runs(flat_mask: np.ndarray, lengths: np.ndarray, label: int) -> None:
    """Set the object's pixels to `label` in a mask that is flattened in column-major order."""
    covered = expand_runs(lengths)
    flat_mask[lengths[0] : lengths[0] + len(covered)][covered] = label


def _encode_polygons(polygons: Sequence[np.ndarray], height: int, width: int) -> Any:
    coco = import_pycocotools()
    parts = coco.frPyObjects([polygon.ravel().tolist() for polygon in polygons], height, width)
    return parts[0] if len(parts) == 1 else coco.merge(parts)


def _decompress_counts(texts: Sequence[bytes]) -> list[np.ndarray]:
    """Decode compressed RLE. A character holds 5 bits of a signed integer, low bits first, and a continuation bit.

    From the fourth number of a text on, each is the difference from the run two positions earlier.
    """
    codes = np.frombuffer(b"".join(texts), np.uint8) - np.uint8(48)
    text_ends = np.cumsum(list(map(len, texts)))
    if (codes[text_ends - 1] & 32).any() or codes.max() > 63:
        raise ValueError("the counts of a run-length mask are truncated or have invalid characters")
    last = np.flatnonzero(codes < 32)
    numbers = (codes[last] ^ 16).astype(np.int64) - 16
    # Most numbers have one digit. The others get their lower digits by Horner's rule.
    pending = np.arange(len(last))
    for distance in range(1, _MAX_DIGITS):
        pending = pending[codes.take(last[pending] - distance, mode="wrap") >= 32]
        if not len(pending):
            break
        numbers[pending] = (numbers[pending] << 5) + (codes[last[pending] - distance] & 31)
    bounds = np.concatenate([[0], np.searchsorted(last, text_ends)])
    runs = [numbers[start:stop] for start, stop in pairwise(bounds.tolist())]
    for lengths in runs:
        for differences in (lengths[1::2], lengths[2::2]):
            np.add.accumulate(differences, out=differences)
    return runs


def _compress_counts(lengths: np.ndarray) -> str:
    numbers = lengths.copy()
    numbers[3:] -= lengths[1:-2]
    remainders = numbers[:, None] >> 5 * np.arange(_MAX_DIGITS)
    is_continued = (remainders < -16) | (remainders > 15)
    codes = 48 + (remainders & 31) + 32 * is_continued
    is_written = np.column_stack([np.ones(len(numbers), bool), is_continued[:, :-1]])
    return codes[is_written].astype(np.uint8).tobytes().decode()
