"""The rule that maps image values of any dtype to 8-bit levels, the unit of `color_sigma`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from crispseg.core.arrays import to_numeric_array
from crispseg.utils.errors import InputError
from crispseg.utils.types import Shape, Window

type ImageBlock = tuple[Window, NDArray[np.number], NDArray[np.bool_] | None]
"""A spatial window, its (..., C) pixels, and its nodata mask or None."""

_SAMPLE_COUNT = 4096
_MIN_8_BIT_MAXIMUM = 64
"""Fractional values within 0..255 are 8-bit levels, as in a resized photo, if their maximum exceeds this."""
_MAX_LEVEL = 1 << 16
"""Levels of a larger magnitude lose precision on the permutohedral lattice."""
_OUTLIER_FRACTION = 0.002
_MIN_PADDING_FRACTION = 0.01
_PADDING_RIM_FRACTION = 0.03
"""Resampling leaves up to this fraction of the pixels between the padding value and the data."""


@dataclass(frozen=True)
class ValueRange:
    """The image values that map to the levels 0 and 255, and the limits to which values are clipped first."""

    low: float
    high: float
    clip_limits: tuple[float, float] | None = None

    def convert_to_levels(self, pixels: NDArray[np.number]) -> NDArray[np.uint8] | NDArray[np.float32]:
        """Scale finite `pixels` to 8-bit levels. uint8 pixels that need no scaling are returned as they are."""
        if pixels.dtype == np.uint8 and (self.low, self.high) == (0, 255):
            return pixels  # type: ignore[return-value]
        offset, scale, low, high = self.compute_transform(float(pixels.min()) if self._is_unscaled else self.low)
        with np.errstate(over="ignore"):
            levels = np.subtract(pixels, offset, dtype=np.result_type(pixels.dtype, np.float32))
            levels *= scale
        if self.clip_limits is not None:
            levels.clip(low, high, out=levels)
        return levels.astype(np.float32, copy=False)

    def compute_transform(self, minimum: float) -> tuple[float, float, float, float]:
        """Return the parameters of `levels = clip((pixels - offset) * scale, low, high)` for pixels of this minimum."""
        offset, scale = self.low, 255 / (self.high - self.low)
        if self._is_unscaled:
            # Only differences matter, so levels far from 0 are shifted toward it.
            offset += float(np.trunc(minimum / _MAX_LEVEL)) * _MAX_LEVEL
        low, high = self.clip_limits or (-np.inf, np.inf)
        return offset, scale, (low - offset) * scale, (high - offset) * scale

    @property
    def _is_unscaled(self) -> bool:
        return self.clip_limits is None and (self.low, self.high) == (0, 255)


def parse_value_range(value_range: Sequence[float] | ValueRange) -> ValueRange:
    """Validate an explicit `value_range`. It clips, as a CT window does, but (0, 255) leaves values unchanged."""
    if isinstance(value_range, ValueRange):
        return value_range
    limits = to_numeric_array(value_range, "value_range").astype(float)
    if limits.shape != (2,) or not np.isfinite(limits).all() or limits[0] >= limits[1]:
        raise InputError(
            f"value_range= must be (low, high) with low < high, but it is {value_range!r}.", parameter="value_range"
        )
    low, high = limits.tolist()
    return ValueRange(low, high, None if (low, high) == (0, 255) else (low, high))


def infer_value_range(image: NDArray[np.number], nodata_mask: NDArray[np.bool_] | None = None) -> ValueRange:
    """Infer the value range of a (..., C) image, ignoring nodata, non-finite pixels, padding and hot pixels.

    Examples
    --------
    >>> hounsfield = np.r_[[-3024] * 30, np.linspace(-1000, 100, 70)][:, None]
    >>> round(infer_value_range(hounsfield).low, -2)
    -1000.0
    """
    if image.dtype == np.uint8:
        return ValueRange(0.0, 255.0)
    shape = image.shape[:-1]
    block = tuple(slice(0, size) for size in shape), image, nodata_mask
    pixels = _select_valid_pixels(image, nodata_mask)
    if not pixels.size:
        return ValueRange(0.0, 1.0)
    pixels = pixels[:, : pixels.shape[1] - has_opaque_alpha(pixels)]
    return _select_value_range(
        float(pixels.min()),
        float(pixels.max()),
        lambda: _is_integer_valued(pixels),
        lambda: _compute_medians(_gather_samples(create_sample_coordinates(shape), block))[:, : pixels.shape[1]],
    )


def infer_value_range_from_blocks(shape: Shape, blocks: Iterable[ImageBlock]) -> ValueRange:
    """Compute `infer_value_range` of a raster of spatial `shape` in one pass over disjoint blocks that cover it."""
    coordinates, extremes, is_integer = create_sample_coordinates(shape), [], True
    samples: NDArray[np.float64] = np.array(np.nan)
    for block in blocks:
        _, image, nodata_mask = block
        if image.dtype == np.uint8:
            return ValueRange(0.0, 255.0)
        samples = np.fmax(samples, _gather_samples(coordinates, block))
        if (channels := np.ascontiguousarray(_select_valid_pixels(image, nodata_mask).T)).size:
            extremes += [channels.min(axis=1), channels.max(axis=1)]
            is_integer = is_integer and _is_integer_valued(channels)
    if not extremes:
        return ValueRange(0.0, 1.0)
    pixels = np.array(extremes)
    channel_count = pixels.shape[1] - has_opaque_alpha(pixels)
    return _select_value_range(
        float(pixels[:, :channel_count].min()),
        float(pixels[:, :channel_count].max()),
        lambda: is_integer,
        lambda: _compute_medians(samples)[:, :channel_count],
    )


def infer_value_range_from_summary(
    minimum: float, maximum: float, is_integer: bool, read_samples: Callable[[], NDArray[np.float64]]
) -> ValueRange:
    """Compute `infer_value_range` of an image without alpha. `read_samples` reads `create_sample_coordinates`."""
    return _select_value_range(minimum, maximum, lambda: is_integer, lambda: _compute_medians(read_samples()))


def find_inlier_range(
    sample: NDArray[np.number], minimum: float, maximum: float, outlier_fraction: float = _OUTLIER_FRACTION
) -> tuple[float, float]:
    """Narrow (`minimum`, `maximum`) on each side where a wide gap separates it from the bulk of `sample`.

    The bulk excludes both extremes, which are often fill values, and `outlier_fraction` of the values on each side.
    """
    interior = np.sort(sample[(sample > minimum) & (sample < maximum)])
    if not len(interior):
        return minimum, maximum
    has_padding = np.count_nonzero(sample <= minimum) >= _MIN_PADDING_FRACTION * sample.size
    low = float(interior[int(len(interior) * (_PADDING_RIM_FRACTION if has_padding else outlier_fraction))])
    high = float(interior[-1 - int(len(interior) * outlier_fraction)])
    if (span := high - low) <= 0:
        return minimum, maximum
    min_low_gap = span / 2 if has_padding else span
    return low if low - minimum > min_low_gap else minimum, high if maximum - high > span else maximum


def has_opaque_alpha(pixels: NDArray[np.number]) -> bool:
    """Whether (N, C) `pixels` have 2 or 4 channels, the last of which is 1, 255 or 65535 everywhere."""
    alpha = pixels[:, -1]
    is_candidate = pixels.shape[1] in (2, 4) and float(alpha[0]) in (1, 255, 65535)
    return bool(is_candidate and alpha[0] == alpha[len(alpha) // 2] and (alpha == alpha[0]).all())


def _select_value_range(
    minimum: float, maximum: float, is_integer: Callable[[], bool], read_sample: Callable[[], NDArray[np.float64]]
) -> ValueRange:
    if standard := _find_standard_range(minimum, maximum, is_integer):
        return ValueRange(*standard)
    sample = read_sample()
    low, high = find_inlier_range(sample, minimum, maximum)
    if (low, high) != (minimum, maximum):
        low, high = _find_standard_range(low, high, lambda: _is_integer_valued(sample)) or (low, high)
    high = high if high > low else low + max(1.0, abs(low))
    # Outliers may be small bright objects, so they are clipped only as far as the lattice requires.
    margin = (high - low) * _MAX_LEVEL / 256
    return ValueRange(low, high, (low - margin, high + margin))


def _find_standard_range(minimum: float, maximum: float, is_integer: Callable[[], bool]) -> tuple[float, float] | None:
    if minimum >= 0 and maximum <= 1:
        return 0.0, 1.0
    if minimum >= 0 and maximum <= 255 and (maximum > _MIN_8_BIT_MAXIMUM or is_integer()):
        return 0.0, 255.0
    return None


def _is_integer_valued(values: NDArray[np.number]) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())


def _select_valid_pixels(image: NDArray[np.number], nodata_mask: NDArray[np.bool_] | None) -> NDArray[np.number]:
    pixels = image.reshape(-1, image.shape[-1])
    if nodata_mask is not None:
        pixels = pixels.compress(~nodata_mask.reshape(-1), axis=0)
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        pixels = pixels.compress(np.isfinite(pixels).all(axis=1), axis=0)
    return pixels


def create_sample_coordinates(shape: Shape) -> NDArray[np.intp]:
    """Return (3, n, axes) coordinates: evenly spaced pixels, each with its two neighbors on the diagonal."""
    centers = np.transpose(np.unravel_index(np.arange(0, prod(shape), prod(shape) // _SAMPLE_COUNT | 1), shape))
    return np.clip(centers + np.array([-1, 0, 1])[:, None, None], 0, np.array(shape) - 1)


def _gather_samples(coordinates: NDArray[np.intp], block: ImageBlock) -> NDArray[np.float64]:
    """Return the (3, n, C) values at `coordinates`, with NaN outside the block and at nodata pixels."""
    window, image, nodata_mask = block
    offsets = coordinates - [side.start for side in window]
    is_inside = ((offsets >= 0) & (offsets < image.shape[:-1])).all(axis=-1)
    index = tuple(offsets[is_inside].T)
    values = image[index].astype(np.float64)
    if nodata_mask is not None:
        values[nodata_mask[index]] = np.nan
    samples = np.full((*is_inside.shape, image.shape[-1]), np.nan)
    samples[is_inside] = values
    return samples


def _compute_medians(samples: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the median of each valid triple, which removes hot pixels and keeps small bright objects."""
    first, second, third = samples[:, np.isfinite(samples).all(axis=(0, 2))]
    return np.maximum(np.minimum(first, second), np.minimum(np.maximum(first, second), third))
