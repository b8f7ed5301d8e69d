"""The result of every reader: a file's lazily read pixels and its header fields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from crispseg.io.geometry import Geometry
from crispseg.io.lazy_array import LazyArray, remove_axis
from crispseg.utils.types import Axis, FilePath, Shape

# For each EXIF orientation: whether to swap rows and columns, then whether to flip the rows, and the columns.
ORIENTATIONS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}


@dataclass(frozen=True, eq=False)
class Raster:
    """An open image, volume, mask or score array. It does not need to be closed."""

    path: Path
    format: Literal["bitmap", "tiff", "geotiff", "nifti", "itk", "array"]
    """"bitmap" is PNG, JPEG and the like; "itk" is NRRD, MetaImage and DICOM; "array" is .npy and .npz."""
    pixels: LazyArray
    """The values as a viewer displays them. Slice it to read a window, or use `numpy.asarray` to read all of it."""
    channel_axis: Axis = None
    """The channel axis of `pixels`: None if there is none, "auto" if the file does not declare it."""
    indices: LazyArray | None = None
    """The stored values of a palette or one-bit image."""
    palette: np.ndarray | None = None
    """The (n, 3) colors of `indices`."""
    has_alpha: bool = False
    """Whether the last channel is opacity."""
    lossy: bool = False
    orientation: int = 1
    """The EXIF orientation that has been applied to `pixels`. 1 means that they are displayed as stored."""
    spacing: tuple[float, ...] | None = None
    stack_spacing: tuple[float, ...] | None = None
    """The spacing of a TIFF if its channels are read as slices."""
    pixel_width: float | None = None
    """In micrometers, for a calibrated ImageJ or OME-TIFF file, whose `spacing` is in pixel widths."""
    geometry: Geometry | None = None
    unparsed_position: bytes | None = None
    """Without the [geo] extra, replaces the `geometry` of a file with a world file. Equal bytes are equal positions."""
    nodata: float | None = None
    """The declared nodata value. Use `open_nodata_mask` to find the nodata pixels."""
    nodata_mask: LazyArray | None = None
    """The nodata pixels, if a comparison with `nodata` does not find them, as with a GDAL mask band."""
    scales: tuple[tuple[float, float], ...] | None = None
    """GDAL's (scale, offset) for each channel. `pixels` holds the values before scaling."""
    key: str | None = None
    """The name of the array in a .npz file."""
    header: Any = None
    """The NIfTI header, if any."""

    @classmethod
    def from_array(cls, values: np.ndarray, path: FilePath) -> Self:
        """Wrap an array without channels. `path` names it in error messages."""
        return cls(Path(path), "array", LazyArray.from_array(values))

    @property
    def shape(self) -> Shape:
        """The shape of `pixels`, without the channel axis if the file declares one."""
        axis = self.channel_axis
        return remove_axis(self.pixels.shape, axis) if isinstance(axis, int) else self.pixels.shape

    @property
    def channel_count(self) -> int:
        return self.pixels.shape[self.channel_axis] if isinstance(self.channel_axis, int) else 1

    @property
    def is_medical(self) -> bool:
        """Whether the format is NIfTI, NRRD, MetaImage or DICOM."""
        return self.format in ("nifti", "itk")

    def move_channels_last(self) -> Self:
        """Make the channel axis the last axis of `pixels`, if the file declares one."""
        if not isinstance(self.channel_axis, int) or self.channel_axis == -1:
            return self
        return replace(self, pixels=self.pixels.moveaxis(self.channel_axis, -1), channel_axis=-1)

    def transform_grid(self, transform: Callable[[LazyArray], LazyArray]) -> Self:
        """Apply `transform` to every array. It gets the spatial axes first, and must keep a further axis last."""
        raster = self.move_channels_last()
        return replace(
            raster,
            pixels=transform(raster.pixels),
            indices=raster.indices and transform(raster.indices),
            nodata_mask=raster.nodata_mask and transform(raster.nodata_mask),
        )

    def apply_orientation(self, orientation: object, row_axis: int = 0) -> Self:
        """Apply an EXIF orientation. `row_axis` is an index into `shape`, and the next axis holds the columns."""
        if not isinstance(orientation, int) or orientation not in ORIENTATIONS:
            return self
        swap, *flips = ORIENTATIONS[orientation]

        def orient_array(array: LazyArray) -> LazyArray:
            if swap:
                array = array.moveaxis(row_axis, row_axis + 1)
            for offset in np.flatnonzero(flips):
                array = array.flip(row_axis + int(offset))
            return array

        return replace(self.transform_grid(orient_array), orientation=int(orientation))
