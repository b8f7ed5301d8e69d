"""Splitting a raster into tiles, each with a halo that is computed and discarded."""

from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import NamedTuple

from crispseg.io.lazy_array import iterate_windows, shift_window
from crispseg.utils.types import Window


class Tile(NamedTuple):
    core: Window
    """The pixels whose labels come from this tile."""
    padded: Window
    """The core with its halo."""

    @property
    def core_in_padded(self) -> Window:
        """The core in the coordinates of the padded tile."""
        return shift_window(self.core, [-side.start for side in self.padded])


class TileGrid(NamedTuple):
    shape: tuple[int, ...]
    counts: tuple[int, ...]
    """The number of tiles along each axis."""
    halo: tuple[int, ...]

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(ceil(size / count) for size, count in zip(self.shape, self.counts, strict=True))

    @property
    def max_tile_size(self) -> int:
        """The number of pixels in the largest padded tile."""
        axes = zip(self.steps, self.counts, self.halo, self.shape, strict=True)
        return prod(min(step + min(count - 1, 2) * halo, size) for step, count, halo, size in axes)

    @property
    def overhead(self) -> float:
        """The approximate ratio of computed pixels to output pixels."""
        axes = zip(self.counts, self.halo, self.shape, strict=True)
        return prod(min(1 + 2 * halo * (count - 1) / size, count) for count, halo, size in axes)

    def iterate_tiles(self) -> Iterator[Tile]:
        for core in iterate_windows(self.shape, self.steps):
            axes = zip(core, self.halo, self.shape, strict=True)
            yield Tile(core, tuple(slice(max(s.start - halo, 0), min(s.stop + halo, size)) for s, halo, size in axes))


def plan_tile_grid(shape: Sequence[int], halo: Sequence[int], max_tile_size: int) -> TileGrid | None:
    """Return a grid of few padded tiles of at most `max_tile_size` pixels, or None if the halo alone is larger.

    >>> plan_tile_grid((1000, 3000), (50, 50), 500_000).counts
    (2, 4)
    """
    grid = TileGrid(tuple(shape), (1,) * len(shape), tuple(halo))
    while grid.max_tile_size > max_tile_size:
        if not (divisible_axes := [axis for axis, step in enumerate(grid.steps) if step > max(1, halo[axis] // 2)]):
            return None
        axis = max(divisible_axes, key=lambda axis: grid.steps[axis] / (halo[axis] + 1))
        counts = list(grid.counts)
        counts[axis] += 1 + counts[axis] // 32
        grid = grid._replace(counts=tuple(counts))
    return grid


def sample_windows(shape: Sequence[int], pixel_count: int, count: int) -> list[Window]:
    """Return `count` windows of about `pixel_count` pixels, placed by the R3 low-discrepancy sequence."""
    side = round(pixel_count ** (1 / len(shape)))
    strides = (0.8191725134, 0.6710436067, 0.5497004779)
    windows = []
    for index in range(count):
        starts = [
            int((0.5 + index * stride) % 1 * max(size - side, 0)) for size, stride in zip(shape, strides, strict=False)
        ]
        windows.append(tuple(slice(start, min(start + side, size)) for start, size in zip(starts, shape, strict=True)))
    return windows
