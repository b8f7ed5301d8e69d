"""Statistics of the codes in a set of masks, from which their encoding is inferred."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from crispseg.io.mask_decoding.codes import GRAY_MULTIPLIER, MaskCodes, MaskSource, read_codes
from crispseg.utils.errors import InputError
from crispseg.utils.scanning import count_values, map_files
from crispseg.utils.types import ProgressCallback

_MAX_COLORS_PER_MASK = 512
_MAX_EXAMPLES = 8


@dataclass
class ValueStatistics:
    """The pixel counts of one code."""

    pixel_count: int = 0
    interior_count: int = 0
    """Pixels whose neighbors along every axis have the same code."""
    border_count: int = 0
    """Pixels on the outer border of a mask."""
    example_path: Path = Path()

    @property
    def is_solid(self) -> bool:
        """Whether the code fills regions, as a class does and an antialiased edge does not."""
        return self.interior_count >= max(0.3 * self.pixel_count, 4)

    def add(self, other: ValueStatistics) -> None:
        if not self.pixel_count:
            self.example_path = other.example_path
        self.pixel_count += other.pixel_count
        self.interior_count += other.interior_count
        self.border_count += other.border_count


StatisticsByCode = dict[int, ValueStatistics]


def merge_statistics(items: Iterable[tuple[int, ValueStatistics]]) -> StatisticsByCode:
    """Sum the statistics of equal codes, and sort by code."""
    sums: StatisticsByCode = defaultdict(ValueStatistics)
    for code, statistics in items:
        sums[code].add(statistics)
    return dict(sorted(sums.items()))


@dataclass
class MaskHistogram:
    """The non-negative codes of a set of masks, separated by pixel format."""

    gray_statistics: StatisticsByCode = field(default_factory=lambda: defaultdict(ValueStatistics))
    rgb_statistics: StatisticsByCode = field(default_factory=lambda: defaultdict(ValueStatistics))
    palette_statistics: dict[tuple[int, int], ValueStatistics] = field(
        default_factory=lambda: defaultdict(ValueStatistics)
    )
    """Keyed by (index, packed color)."""
    uncounted_pixel_count: int = 0
    """Pixels whose color is not among the most frequent of their mask."""
    lossy: bool = False
    is_zero_nodata: bool = False
    """Whether every mask declares 0 as nodata."""
    has_nodata: bool = False
    """Whether any mask has nodata pixels."""
    value_summaries: Counter[tuple[int, int]] = field(default_factory=Counter)
    """The number of masks for each (count of nonzero codes, largest code)."""
    examples: list[MaskSource] = field(default_factory=list)
    """The first few masks that have a nonzero code."""

    @property
    def scalars(self) -> StatisticsByCode:
        """The statistics by gray value or palette index."""
        by_index = ((index, statistics) for (index, _), statistics in self.palette_statistics.items())
        return merge_statistics([*self.gray_statistics.items(), *by_index])

    @property
    def only_value_beside_nodata(self) -> int | None:
        """The value of all other pixels, if the masks have nodata pixels and only one value."""
        values = self.scalars if self.has_nodata and not self.rgb_statistics else ()
        return next(iter(values)) if len(values) == 1 else None

    @property
    def colors(self) -> StatisticsByCode:
        """The statistics of all masks by displayed color."""
        palette_colors = ((color, statistics) for (_, color), statistics in self.palette_statistics.items())
        gray_colors = (
            (value * GRAY_MULTIPLIER, statistics) for value, statistics in self.gray_statistics.items() if value <= 255
        )
        return merge_statistics([*self.rgb_statistics.items(), *palette_colors, *gray_colors])


def compute_histogram(sources: Sequence[MaskSource], progress: ProgressCallback | None = None) -> MaskHistogram:
    """Count the codes in `sources`. Unreadable files are skipped here, and raise when they are decoded."""
    histogram, first_error = MaskHistogram(is_zero_nodata=True), None
    for source, result in zip(sources, map_files(_compute_mask_statistics, sources, progress), strict=True):
        if isinstance(result, Exception):
            first_error = first_error or result
            continue
        mask, statistics_by_code, uncounted_pixel_count = result
        histogram.uncounted_pixel_count += uncounted_pixel_count
        histogram.lossy |= mask.lossy
        histogram.has_nodata |= mask.has_nodata
        histogram.is_zero_nodata &= mask.is_zero_nodata
        for code, statistics in statistics_by_code.items():
            if mask.palette is not None:
                histogram.palette_statistics[code, int(mask.palette[code])].add(statistics)
            else:
                (histogram.rgb_statistics if mask.is_color else histogram.gray_statistics)[code].add(statistics)
        if nonzero_count := len(statistics_by_code.keys() - {0}):
            histogram.value_summaries[nonzero_count, max(statistics_by_code)] += 1
            if len(histogram.examples) < _MAX_EXAMPLES:
                histogram.examples.append(source)
    if not (histogram.gray_statistics or histogram.rgb_statistics or histogram.palette_statistics):
        raise InputError(f"None of the masks can be read. {first_error or 'Every pixel is nodata.'}")
    return histogram


def _compute_mask_statistics(source: MaskSource) -> tuple[MaskCodes, StatisticsByCode, int]:
    """Return the mask without its pixels, the statistics of its codes, and the number of uncounted pixels."""
    mask = read_codes(source)
    codes, pixel_counts = count_values(mask.codes)
    if mask.is_color and len(codes) > _MAX_COLORS_PER_MASK:
        most_frequent = np.argsort(-pixel_counts)[:_MAX_COLORS_PER_MASK]
        codes, pixel_counts = codes[most_frequent], pixel_counts[most_frequent]
    border = np.concatenate([mask.codes.take([0, -1], axis).ravel() for axis in range(mask.codes.ndim)])
    edge_counts, border_counts = _count_codes(mask.codes[compute_edge_mask(mask.codes)]), _count_codes(border)
    statistics_by_code = {
        code: ValueStatistics(count, count - edge_counts.get(code, 0), border_counts.get(code, 0), mask.path)
        for code, count in zip(codes.tolist(), pixel_counts.tolist(), strict=True)
        if code >= 0
    }
    return mask._replace(codes=np.empty(0)), statistics_by_code, mask.codes.size - int(pixel_counts.sum())


def _count_codes(codes: np.ndarray) -> dict[int, int]:
    return dict(zip(*(part.tolist() for part in count_values(codes)), strict=True)) if codes.size else {}


def compute_edge_mask(codes: np.ndarray) -> np.ndarray:
    """Find the pixels that differ from a neighbor along any axis."""
    edge_mask = np.zeros_like(codes, bool)
    for axis in range(codes.ndim):
        code_view, edge_view = np.moveaxis(codes, axis, 0), np.moveaxis(edge_mask, axis, 0)
        differs = code_view[1:] != code_view[:-1]
        edge_view[1:] |= differs
        edge_view[:-1] |= differs
    return edge_mask
