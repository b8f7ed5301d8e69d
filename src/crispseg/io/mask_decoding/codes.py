"""Reading a mask as one integer code per pixel: a gray value, a palette index or a packed color."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from crispseg.core.labels import Color
from crispseg.io.masks import load_mask
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError

MaskSource = Path | Raster

BLACK, WHITE = 0, 0xFFFFFF
GRAY_MULTIPLIER = 0x010101
"""Converts a gray level to a packed color."""
TRANSPARENT = 1 << 24
"""The color code of fully transparent pixels. It unpacks as black."""
NODATA = -1
"""The code of nodata pixels. All negative codes decode to the ignore index."""


def pack_colors(colors: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """Pack `(..., 3)` 8-bit RGB values into 0xRRGGBB integers."""
    levels = np.asarray(colors)
    packed = levels[..., 0].astype(np.int32)
    for channel in (1, 2):
        packed <<= 8
        packed |= levels[..., channel]
    return packed


def unpack_colors(codes: np.ndarray | int) -> np.ndarray:
    """Invert `pack_colors`."""
    return (np.asarray(codes, np.int64)[..., None] >> np.array([16, 8, 0])) & 255


def unpack_color(code: int) -> Color:
    """Return one packed color as an (r, g, b) tuple."""
    red, green, blue = unpack_colors(code).tolist()
    return red, green, blue


def compute_voc_color(label: int) -> Color:
    """Return PASCAL VOC's color for `label`, whose bits go to red, green and blue in turn, from the top bit down.

    >>> compute_voc_color(15), compute_voc_color(255)
    ((192, 128, 128), (224, 224, 192))
    """
    red, green, blue = (
        sum((label >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3)
    )
    return red, green, blue


VOC_VOID = int(pack_colors(compute_voc_color(255)))
VOC_IDS = {**{int(pack_colors(compute_voc_color(label))): label for label in range(21)}, VOC_VOID: -1}


class MaskCodes(NamedTuple):
    """The codes of one mask, and how its file stores them."""

    path: Path
    codes: np.ndarray
    is_color: bool = False
    palette: np.ndarray | None = None
    """The packed color of each index."""
    lossy: bool = False
    is_zero_nodata: bool = False
    """Whether the file declares 0 as nodata. Those pixels keep the code 0, which is often the background."""
    has_nodata: bool = False
    """Whether any pixel has the code `NODATA`."""

    def to_colors(self) -> np.ndarray:
        """Return the displayed colors, packed. Negative codes stay negative."""
        if self.is_color:
            return self.codes
        if self.palette is None:
            return self.codes.astype(np.int32) * GRAY_MULTIPLIER
        colors = self.palette[self.codes]
        return colors if self.codes.dtype.kind == "u" else np.where(self.codes < 0, NODATA, colors)

    def to_scalars(self) -> np.ndarray:
        """Return the gray values or palette indices. A color file may hold them in one of its channels."""
        if not self.is_color:
            return self.codes
        used_bits = int(np.bitwise_or.reduce(self.codes, axis=None, where=self.codes >= 0))
        for shift in (0, 8, 16):
            if used_bits == used_bits & (255 << shift):
                return self.codes >> shift
        raise InputError(f"{self.path} is a color mask, but the other masks hold ids. Save all masks in one format.")


def read_codes(source: MaskSource) -> MaskCodes:
    """Read the codes of a mask file, or of a raster that is already open."""
    if isinstance(source, Path) and source.suffix.lower() == ".mat":
        return MaskCodes(source, _read_sbd_mask(source))
    mask = load_mask(source)
    codes, palette, lossy = pack_colors(mask.values) if mask.is_color else mask.values, None, mask.lossy
    if mask.palette is not None:
        palette = np.zeros(max(len(mask.palette), 256), np.int32)
        palette[: len(mask.palette)] = pack_colors(mask.palette)
    elif mask.transparent is not None and mask.transparent.any():
        codes, lossy = np.where(mask.transparent, TRANSPARENT if mask.is_color else 0, codes), False
    if mask.nodata_mask is not None:
        codes = np.where(mask.nodata_mask, np.int32(NODATA), codes)
    return MaskCodes(mask.path, codes, mask.is_color, palette, lossy, mask.nodata == 0, mask.nodata_mask is not None)


def _read_sbd_mask(path: Path) -> np.ndarray:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return np.ascontiguousarray(loadmat(path, squeeze_me=True)["GTcls"]["Segmentation"].item())
    except (LookupError, ValueError, TypeError, NotImplementedError, MatReadError) as error:
        raise InputError(f"{path} is not an SBD class mask: expected the field GTcls.Segmentation.") from error
