"""Writing masks and images atomically, in the format that the suffix names."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from crispseg.core.limits import MAX_PIXELS, check_limit
from crispseg.io.colors import Colors, create_palette
from crispseg.io.dicom import is_dicom_file
from crispseg.io.lazy_array import LazyArray, RawArray
from crispseg.io.npy import write_npy
from crispseg.io.raster import Raster
from crispseg.io.sidecars import is_gdal_available, is_georeferenced_bitmap
from crispseg.utils.atomic_write import write_atomically
from crispseg.utils.errors import InputError
from crispseg.utils.types import FilePath, Shape, Window

_TIFF_SUFFIXES, _NIFTI_SUFFIXES, _ITK_SUFFIXES = (".tif", ".tiff"), (".nii", ".nii.gz"), (".nrrd", ".mha")
MASK_SUFFIXES = (".png", *_TIFF_SUFFIXES, *_NIFTI_SUFFIXES, *_ITK_SUFFIXES, ".npy")
PROBS_SUFFIXES = (".npy", *_TIFF_SUFFIXES, *_NIFTI_SUFFIXES)
OUTPUT_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", *_TIFF_SUFFIXES)
_DEFAULT_MASK_SUFFIXES = {
    **{".tif": ".tif", ".tiff": ".tif", ".npy": ".npy", ".npz": ".npy", ".nii": ".nii", ".gz": ".nii.gz"},
    **{".nrrd": ".nrrd", ".nhdr": ".nrrd", ".mha": ".mha", ".mhd": ".mha"},
}


def get_default_mask_suffix(image_path: Path) -> str:
    """Return the suffix of a mask format that can hold the axes and the geometry of an image or a DICOM series."""
    if image_path.is_dir():
        return ".nrrd"
    if suffix := _DEFAULT_MASK_SUFFIXES.get(image_path.suffix.lower()):
        return suffix
    if is_dicom_file(image_path):
        return ".nrrd"
    return ".tif" if is_georeferenced_bitmap(image_path) and is_gdal_available() else ".png"


def can_store_geometry(suffix: str, image: Raster) -> bool:
    """Whether a mask with `suffix` keeps the georeferencing or affine of `image`. True if the image has none."""
    geometry = image.geometry
    if geometry is None or geometry.is_placeholder:
        return True
    return suffix in (_TIFF_SUFFIXES if geometry.space == "map" else _NIFTI_SUFFIXES + _ITK_SUFFIXES)


def check_mask_suffix(path: FilePath, shape: Shape) -> str:
    """Return the suffix of `path`, or raise InputError if its format cannot hold a mask of `shape`."""
    suffix = _match_suffix(path, MASK_SUFFIXES, "a mask, whose ids must be kept exactly")
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(f"A mask has two or three spatial axes, but the mask for {path} has the shape {shape}.")
    if suffix == ".png" and len(shape) == 3:
        raise InputError(f"{path} cannot hold a volume of shape {shape}. Use .tif, .nii.gz, .nrrd or .npy.")
    if suffix in (".png", *_ITK_SUFFIXES):
        fix = "Use .tif or .nii.gz, which are written in windows."
        check_limit(int(np.prod(shape)), MAX_PIXELS, f"pixels for {path}", fix)
    return suffix


def check_image_suffix(path: FilePath) -> str:
    """Return the suffix of `path`, or raise InputError if `write_image` does not support it."""
    return _match_suffix(path, OUTPUT_IMAGE_SUFFIXES, "an image")


def check_probs_suffix(path: FilePath) -> str:
    """Return the suffix of `path`, or raise InputError if `write_probs` does not support it."""
    return _match_suffix(path, PROBS_SUFFIXES, "probabilities")


def get_default_probs_suffix(mask_suffix: str) -> str:
    """Return the suffix of the probabilities that go with a mask."""
    return mask_suffix if mask_suffix in PROBS_SUFFIXES else ".npy"


def _match_suffix(path: FilePath, suffixes: tuple[str, ...], description: str) -> str:
    for suffix in suffixes:
        if Path(path).name.lower().endswith(suffix):
            return suffix
    raise InputError(f"Cannot write {path} as {description}. End the name in one of {', '.join(suffixes)}.")


def write_mask(
    path: FilePath,
    ids: ArrayLike | LazyArray | RawArray,
    colors: Colors | None = None,
    *,
    like: Raster | None = None,
    nodata: int | None = None,
) -> None:
    """Write a mask that is visible in a viewer and reads back to the same ids.

    Parameters
    ----------
    path : path
        Ends in .png, .tif, .nii, .nii.gz, .nrrd, .mha or .npy. PNG and TIFF get a palette, or are grayscale if an id
        exceeds 255.
    ids : (H, W) or (D, H, W) array of integers or booleans
        Any array that can be sliced. For TIFF, NIfTI and .npy it is read in chunks.
    colors : sequence or mapping of (r, g, b), optional
        Colors by id; the default palette provides the others.
    like : Raster, optional
        The image, whose georeferencing, affine or pixel size the mask gets. `ids` has its axis order.
    nodata : int, optional
        The id that a TIFF declares as its nodata value.
    """
    values = LazyArray.from_array(ids if hasattr(ids, "shape") else np.asarray(ids))
    suffix = check_mask_suffix(path, values.shape)
    if (
        like is not None
        and (like.format == "geotiff" or like.is_medical or like.geometry)
        and like.shape != values.shape
    ):
        raise InputError(f"The mask for {path} has the shape {values.shape}, but {like.path} has {like.shape}.")
    values = _narrow_dtype(values, nodata)
    if suffix == ".png" and values.dtype not in (np.uint8, np.uint16):
        raise InputError(f"{path} can hold ids from 0 to 65535 only. Use .tif or .npy for these ids.")
    with write_atomically(path, is_durable=False) as temporary_path:
        if suffix == ".png":
            from crispseg.io.pillow import write_png_mask

            write_png_mask(temporary_path, values[()], create_palette(colors, 256))
        elif suffix in _TIFF_SUFFIXES:
            from crispseg.io.tiff_writing import write_tiff_mask

            write_tiff_mask(temporary_path, values, create_palette(colors, 256), like, nodata)
        elif suffix == ".npy":
            with temporary_path.open("wb") as file:
                write_npy(file, values)
        else:
            _write_medical_file(temporary_path, values, values.ndim, like, is_nifti=suffix in _NIFTI_SUFFIXES)


def write_probs(path: FilePath, probs: LazyArray, like: Raster, nodata_mask: LazyArray | None = None) -> None:
    """Write (L, *shape) float32 probabilities in chunks, with the geometry of `like`, and NaN in `nodata_mask`."""
    suffix = check_probs_suffix(path)

    def read_window(window: Window) -> np.ndarray:
        return probs[window] if nodata_mask is None else np.where(nodata_mask[window[1:]], np.nan, probs[window])

    values = LazyArray(probs.shape, probs.dtype, read_window)
    with write_atomically(path, is_durable=False) as temporary_path:
        if suffix in _TIFF_SUFFIXES:
            from crispseg.io.tiff_writing import write_tiff_probs

            write_tiff_probs(temporary_path, values, like, has_nodata=nodata_mask is not None)
        elif suffix == ".npy":
            with temporary_path.open("wb") as file:
                write_npy(file, values)
        else:
            _write_medical_file(temporary_path, values.moveaxis(0, -1), values.ndim - 1, like, is_nifti=True)


def _write_medical_file(path: Path, values: LazyArray, rank: int, like: Raster | None, *, is_nifti: bool) -> None:
    """Write ids, or as NIfTI also probabilities, whose labels follow the `rank` spatial axes."""
    geometry = like.geometry if like is not None and like.is_medical else None
    spacing = like.spacing if like is not None and like.spacing and len(like.spacing) == rank else None
    if like is not None and like.pixel_width:
        spacing = tuple(step * like.pixel_width / 1000 for step in spacing or (1,) * rank)  # In millimeters.
    if like is not None and like.format == ("itk" if is_nifti else "nifti"):
        # NIfTI arrays are (x, y, z) and SimpleITK's are (z, y, x). Either library must see the image's own order.
        axes = tuple(range(rank))[::-1]
        values, geometry = values.transpose((*axes, *range(rank, values.ndim))), geometry and geometry.transpose(axes)
        spacing = spacing and spacing[::-1]
    if is_nifti:
        from crispseg.io.nifti import write_nifti

        write_nifti(path, values, rank, like and like.header, geometry, spacing)
    else:
        from crispseg.io.itk import write_itk_mask

        write_itk_mask(path, values[()], geometry, spacing)


def _narrow_dtype(ids: LazyArray, nodata: int | None) -> LazyArray:
    """Convert ids to the smallest integer type that holds them and that viewers open."""
    if ids.dtype.kind not in "biu":
        raise InputError(f"ids must be integers or booleans, but got {ids.dtype}. Take the argmax of scores first.")
    extremes = [nodata or 0]
    if ids.dtype not in (bool, np.uint8):
        for chunk in map(ids.fetch, ids.iterate_chunks()):
            extremes += int(chunk.min()), int(chunk.max())
    candidates = (np.iinfo(name) for name in ("uint8", "uint16", "int16", "int32", "uint32", "int64", "uint64"))
    dtype = next(limits.dtype for limits in candidates if limits.min <= min(extremes) and max(extremes) <= limits.max)
    return ids.map(lambda values: values.astype(dtype, copy=False), dtype)


def write_image(path: FilePath, image: np.ndarray) -> None:
    """Write an (H, W[, C]) image. PNG takes up to 4 channels of 8 or 16 bits, and TIFF takes any array."""
    suffix, image = check_image_suffix(path), np.asarray(image)
    if image.ndim not in (2, 3):
        raise InputError(f"An image for {path} must have the shape (H, W) or (H, W, C), but it has {image.shape}.")
    channel_count = np.atleast_3d(image).shape[2]
    image = image.reshape(image.shape[:2]) if channel_count == 1 else image
    dtypes, channel_counts = (("uint8", "uint16"), (1, 2, 3, 4)) if suffix == ".png" else (("uint8",), (1, 3))
    if suffix not in _TIFF_SUFFIXES and (image.dtype.name not in dtypes or channel_count not in channel_counts):
        raise InputError(
            f"{path} cannot hold {channel_count} channels of {image.dtype}. Use .tif, or call convert_to_rgb first."
        )
    with write_atomically(path, is_durable=False) as temporary_path:
        if suffix in _TIFF_SUFFIXES:
            from crispseg.io.tiff_writing import write_tiff_image

            write_tiff_image(temporary_path, image)
        else:
            from crispseg.io.pillow import write_bitmap

            write_bitmap(temporary_path, image)
