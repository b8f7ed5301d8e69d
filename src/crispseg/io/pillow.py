"""PNG, JPEG and the other bitmap formats, which are decoded in full."""

import logging
import zlib
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike
from PIL import ExifTags, Image, ImageFile, ImageMode

from crispseg.core.limits import MAX_PIXELS, check_limit
from crispseg.io.lazy_array import LazyArray
from crispseg.io.raster import Raster
from crispseg.utils.errors import InputError

_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_OTHER_FORMATS = ("BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA", "TIFF")
_PNG_CHANNEL_COUNTS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}  # by color type
_BLACK_AND_WHITE = np.array([[0, 0, 0], [255, 255, 255]], np.uint8)

# libpng logs warnings for valid files, such as interlaced ones. A configured logger still receives them.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def open_bitmap(path: Path, data: bytes) -> Raster:
    """Open the bitmap whose encoded bytes are `data`."""
    header = _open_header(data)
    fix = "Save it as a TIFF, which is read in windows."
    check_limit(header.width * header.height, MAX_PIXELS, f"pixels in {path}", fix)
    # A phone's JPEG often carries a depth or gain map as a second frame, which no viewer shows.
    if header.format not in ("JPEG", "MPO") and getattr(header, "is_animated", False):
        raise InputError(f"{path} is an animation. Save one frame, or save all of them as a multi-page TIFF.")
    channel_count, dtype, decode = _create_decoder(path, header, data)
    size = (header.height, header.width)
    palette = _read_palette(header)
    raster = Raster(
        path,
        "bitmap",
        LazyArray.from_loader((*size, channel_count) if channel_count > 1 else size, dtype, decode),
        channel_axis=-1 if channel_count > 1 else None,
        indices=None
        if palette is None
        else LazyArray.from_loader(size, np.uint8, lambda: _read_indices(_open_header(data))),
        palette=palette,
        has_alpha=channel_count in (2, 4),
        lossy=header.format in ("JPEG", "MPO"),
    )
    if header.format == "TIFF":  # Pillow applies the orientation of a TIFF.
        return raster
    # The base class reads the header alone; the PNG class would decode the pixels to reach trailing chunks.
    return raster.apply_orientation(Image.Image.getexif(header).get(ExifTags.Base.Orientation))


def _open_header(data: bytes) -> ImageFile.ImageFile:
    # Image.open applies Pillow's own pixel limit, which is lower than MAX_PIXELS and is a process-wide setting.
    if data.startswith(_PNG):
        from PIL.PngImagePlugin import PngImageFile

        return PngImageFile(BytesIO(data))
    if data.startswith(_JPEG):
        from PIL.JpegImagePlugin import JpegImageFile

        return JpegImageFile(BytesIO(data))
    return Image.open(BytesIO(data), formats=_OTHER_FORMATS)


def _create_decoder(
    path: Path, header: ImageFile.ImageFile, data: bytes
) -> tuple[int, DTypeLike, Callable[[], np.ndarray]]:
    """Return the channel count, the dtype and a decoding function. Pillow would reduce 16-bit color to 8 bits."""
    if header.format == "PNG":
        bits, color_type = data[24:26]
        channel_count = _PNG_CHANNEL_COUNTS[color_type] + ("transparency" in header.info)
        return channel_count, np.uint16 if bits == 16 else np.uint8, lambda: imagecodecs.png_decode(data)
    if header.format == "JPEG" and header.mode in ("L", "RGB") and data.endswith(_JPEG_END):
        # Twice as fast as Pillow, but it would pad a truncated file.
        return len(header.mode), np.uint8, lambda: imagecodecs.jpeg8_decode(data)
    if header.format == "JPEG2000":
        values = imagecodecs.jpeg2k_decode(data)
        return np.atleast_3d(values).shape[-1], values.dtype, values.copy
    if header.format == "PPM" and header.mode == "RGB" and _get_ppm_maximum(header) > 255:
        raise InputError(f"{path} is a PPM file with more than 8 bits per channel. Save it as a PNG or TIFF.")
    if header.mode in ("L", "LA", "I", "I;16", "F"):
        mode = header.mode
    else:
        mode = "L" if header.mode == "1" else "RGBA" if header.has_transparency_data else "RGB"

    def decode_pixels() -> np.ndarray:
        bitmap = _open_header(data)
        return np.array(bitmap if bitmap.mode == mode else bitmap.convert(mode))

    return Image.getmodebands(mode), ImageMode.getmode(mode).typestr, decode_pixels


def _get_ppm_maximum(header: ImageFile.ImageFile) -> int:
    arguments: Any = header.tile[0].args
    return 255 if header.tile[0].codec_name == "raw" else arguments[-1]


def _read_palette(header: ImageFile.ImageFile) -> np.ndarray | None:
    if header.mode == "1":
        return _BLACK_AND_WHITE
    if header.mode != "P" or header.palette is None:
        return None
    # getpalette() would decode the pixels first.
    palette_image = Image.new("P", (1, 1))
    palette_image.putpalette(header.palette.palette, header.palette.rawmode or header.palette.mode)
    return np.array(palette_image.getpalette(), np.uint8).reshape(-1, 3)


def _read_indices(bitmap: Image.Image) -> np.ndarray:
    return np.array(bitmap).astype(np.uint8, copy=False) if bitmap.mode == "P" else np.array(bitmap.convert("L")) // 255


def write_png_mask(path: Path, ids: np.ndarray, palette: np.ndarray) -> None:
    """Write uint8 ids with their palette, or uint16 ids as grayscale."""
    bitmap = Image.fromarray(ids)
    if ids.dtype == np.uint8:
        bitmap.putpalette(palette.tobytes())
    bitmap.save(path, "PNG", compress_type=zlib.Z_RLE)  # A full match search takes 7 times as long.


def write_bitmap(path: Path, image: np.ndarray) -> None:
    """Write grayscale, RGB or RGBA pixels in the format that the suffix names."""
    if path.suffix.lower() == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image), level=3))
    else:
        # Given a file, Pillow's JPEG encoder writes to its descriptor and ignores a short write.
        buffer = BytesIO()
        Image.fromarray(image).save(buffer, "WEBP" if path.suffix.lower() == ".webp" else "JPEG", quality=92)
        path.write_bytes(buffer.getvalue())
