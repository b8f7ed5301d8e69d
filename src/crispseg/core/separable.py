"""Linear maps between grids that act on one axis at a time: interpolation, pooling and Gaussian blur."""

from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Taps:
    """Along one axis, output `i` is `sum(weight[i] * input[index[i]])`. `index` is sorted along both axes."""

    index: NDArray[np.int32]
    weight: NDArray[np.float32]
    size: int
    """The input's length."""

    @classmethod
    def create_interpolation(cls, positions: NDArray[Any], size: int) -> "Taps":
        """Interpolate linearly at `positions`. Positions outside the input take its edge value."""
        positions = np.clip(positions, 0, size - 1)
        lower = positions.astype(np.int32)
        fraction = positions - lower
        index = np.stack([lower, np.minimum(lower + 1, size - 1)], axis=1)
        return cls(index, np.stack([1 - fraction, fraction], axis=1).astype(np.float32), size)

    @classmethod
    def create_resize(cls, size: int, new_size: int, window: slice = slice(None)) -> "Taps":
        """Resize linearly with half-pixel centers, and keep a `window` of the result."""
        return cls.create_interpolation((np.arange(*window.indices(new_size)) + 0.5) * (size / new_size) - 0.5, size)

    @classmethod
    def create_stencil(cls, size: int, weights: NDArray[Any]) -> "Taps":
        """Correlate with an odd number of `weights`, with zero padding."""
        index = np.arange(size, dtype=np.int32)[:, None] + np.arange(len(weights), dtype=np.int32) - len(weights) // 2
        clipped_index = np.minimum(np.maximum(index, 0), size - 1)
        return cls(clipped_index, np.where(clipped_index == index, weights, 0).astype(np.float32), size)

    @classmethod
    def create_gaussian(cls, size: int, sigma: float, radius: int | None = None) -> "Taps":
        """Blur with a Gaussian whose weights sum to 1 away from the ends."""
        radius = min(radius or ceil(3 * sigma), size - 1)
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        return cls.create_stencil(size, weights / weights.sum())

    def scale_weights(self, before: NDArray[Any] | None, after: NDArray[Any] | None) -> "Taps":
        """Multiply the input by `before` and the output by `after`."""
        weight = self.weight if before is None else self.weight * before[self.index]
        return Taps(self.index, (weight if after is None else weight * after[:, None]).astype(np.float32), self.size)

    @property
    def nearest_indices(self) -> NDArray[np.int32]:
        """The input index with the largest weight for each output."""
        return self.index[np.arange(len(self.index)), self.weight.argmax(axis=1)]

    @cached_property
    def transposed(self) -> "Taps":
        outputs, tap_indices = np.nonzero(self.weight)
        inputs = self.index[outputs, tap_indices]
        first_outputs = np.full(self.size, len(self.index) - 1)
        np.minimum.at(first_outputs, inputs, outputs)
        first_outputs = np.minimum.accumulate(first_outputs[::-1])[::-1]
        offsets = outputs - first_outputs[inputs]
        weight = np.zeros((self.size, offsets.max(initial=0) + 1), np.float32)
        np.add.at(weight, (inputs, offsets), self.weight[outputs, tap_indices])
        index = np.minimum(first_outputs[:, None] + np.arange(weight.shape[1]), len(self.index) - 1)
        return Taps(index.astype(np.int32), weight, len(self.index))


@dataclass(frozen=True, eq=False)
class Separable:
    """Taps for every axis of a grid, mapping a table with one row for each input cell to one for each output cell."""

    axes: tuple[Taps, ...]
    scale: Any = field(default=None, repr=False)
    """An optional factor for each output cell."""

    @classmethod
    def create_resize(cls, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> "Separable":
        return cls(tuple(map(Taps.create_resize, shape, new_shape)))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(taps.size for taps in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(len(taps.index) for taps in self.axes)

    @property
    def row_count(self) -> int:
        return prod(self.input_shape)
