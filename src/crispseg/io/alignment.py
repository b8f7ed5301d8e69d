"""Aligning scores and masks to the grid of their image."""

from dataclasses import replace
from importlib import import_module
from math import prod

import numpy as np

from crispseg.io.axis_order import match_axis_order
from crispseg.io.edge_evidence import select_aligned_raster
from crispseg.io.geometry import AxisMapping, Geometry, map_axes
from crispseg.io.lazy_array import LazyArray
from crispseg.io.nodata import resolve_nodata
from crispseg.io.orientation import Orientation, match_orientation
from crispseg.io.raster import Raster
from crispseg.io.resampling import Extent, fill_outside, open_outside_mask, resample_raster
from crispseg.utils.errors import InputError

_MIN_MAP_OVERLAP = 0.5
"""The fraction of the smaller of two maps that must overlap. Less suggests a neighboring tile."""


def align_mask(
    mask: Raster, image: Raster, *, orientation: Orientation = "auto", parameter: str = "mask_orientation"
) -> Raster:
    """Align a mask as `align_raster` does, and resample it to the shape of `image` if both have a geometry."""
    if not is_same_space(mask, image):
        return align_raster(mask, image, is_mask=True, orientation=orientation, parameter=parameter)
    mask = align_raster(resolve_nodata(mask, ignore_zero=True), image, is_mask=True)
    if mask.shape == image.shape or len(mask.shape) != len(image.shape):
        return mask
    extents = [(0, size) for size in mask.shape]
    return replace(resample_raster(mask, extents, image.shape, is_mask=True), geometry=image.geometry)


def align_raster(
    raster: Raster,
    image: Raster,
    *,
    is_mask: bool = False,
    orientation: Orientation = "auto",
    parameter: str = "score_orientation",
) -> Raster:
    """Return scores or a mask with the axis order, axis directions and extent of `image`.

    If both files have a geometry, axes are permuted and flipped exactly. A grid with the image's extent keeps its
    resolution, and any other parallel grid is resampled to the image's. Pixels that it does not cover become nodata,
    or background in the mask of a patient volume. Without a geometry, only axis order and EXIF orientation are matched.

    Parameters
    ----------
    raster : Raster
        With its nodata resolved by `resolve_nodata`, if it holds scores.
    is_mask : bool
        Whether the values are ids, which must not be interpolated.
    orientation : {"auto", "displayed", "stored"}
        Whether `raster` describes the image after or before its EXIF orientation.
    parameter : str
        The caller's name for `orientation`, for error messages.

    Raises
    ------
    InputError
        If the grids are in different coordinate systems, are rotated against each other, or hardly overlap.
    """
    has_positions = raster.unparsed_position and image.unparsed_position
    if has_positions and (raster.unparsed_position, raster.shape) != (image.unparsed_position, image.shape):
        import_module("crispseg.io.geotiff")  # Raises MissingExtraError: only GDAL can compare the positions.
    if raster.geometry is None or image.geometry is None or not is_same_space(raster, image):
        raster = match_axis_order(raster, image, is_mask=is_mask)
        return match_orientation(raster, image, orientation, is_mask=is_mask, parameter=parameter)
    geometry = raster.geometry.match_unit(image.geometry)
    if len(image.shape) == 2 and len(raster.shape) == 3 and 1 in raster.shape:
        axis = raster.shape.index(1)
        raster = raster.transform_grid(lambda array: array.drop_axis(axis))
        geometry = geometry.transpose((*(other for other in range(3) if other != axis), axis))
    if len(raster.shape) != len(image.shape):
        return raster
    mappings = _map_grids(raster, geometry, image, image.geometry)
    reoriented = _reorient_raster(raster, mappings)
    extents = [(mapping.start, mapping.stop) for mapping in mappings]
    if _has_same_extent(reoriented, image, extents):
        geometry = image.geometry.resize(image.shape, reoriented.shape)
        return raster if reoriented is raster else replace(reoriented, geometry=geometry)
    _check_overlap(reoriented, image, extents)
    placed = replace(resample_raster(reoriented, extents, image.shape, is_mask=is_mask), geometry=image.geometry)
    if (outside_mask := open_outside_mask(reoriented.shape, extents, image.shape)) is not None:
        # Annotation tools crop the mask of a volume to the bounding box of its labels.
        placed = fill_outside(placed, outside_mask, with_zeros=is_mask and image.is_medical)
    has_image_transform = np.allclose(extents, [(0, size) for size in image.shape], rtol=0, atol=1e-3)
    if not has_image_transform and reoriented.shape != image.shape:
        return placed
    if select_aligned_raster(image, [placed, reoriented], is_mask=is_mask) is not reoriented:
        return placed
    if has_image_transform:
        raise InputError(
            f"{raster.path} has the origin and pixel size of {image.path} with the shape {raster.shape} instead of "
            f"{image.shape}, but its values show the whole image. Save it with its own pixel size, or as .npy."
        )
    raise InputError(
        f"{raster.path} has another origin or pixel size than {image.path}, but its shape and its values match the "
        "image pixel for pixel. Save it with the image's transform or affine, or as .npy."
    )


def is_same_space(raster: Raster, image: Raster) -> bool:
    """Whether both files declare a position, and both on a map or both in a patient."""
    geometry, image_geometry = raster.geometry, image.geometry
    if geometry is None or image_geometry is None or geometry.space != image_geometry.space:
        return False
    if not (geometry.is_placeholder or image_geometry.is_placeholder):
        return True
    if max(len(raster.shape), len(image.shape)) > 3 or (geometry.is_placeholder and image_geometry.is_placeholder):
        return False
    # An identity affine is real if the other file describes the same box with different axes.
    corners, image_corners = geometry.compute_corners(raster.shape), image_geometry.compute_corners(image.shape)
    return all(np.allclose(bound(corners, 0), bound(image_corners, 0), atol=0.25) for bound in (np.min, np.max))


def _map_grids(raster: Raster, geometry: Geometry, image: Raster, image_geometry: Geometry) -> list[AxisMapping]:
    corners = image_geometry.compute_corners(image.shape)
    if geometry.crs is not None and image_geometry.crs is not None and geometry.crs != image_geometry.crs:
        from crispseg.io.geotiff import reproject_points

        # Two definitions of one CRS can compare unequal, so the test is whether reprojection moves the corners.
        reprojected = reproject_points(corners, image_geometry.crs, geometry.crs)
        pixel_size = np.linalg.norm(image_geometry.affine[:3, :2], axis=0).min()
        if not np.abs(reprojected - corners).max() <= pixel_size / 4:
            raise InputError(
                f"{raster.path} has the coordinate reference system {geometry.crs}, but {image.path} has "
                f"{image_geometry.crs}. {_suggest_resampling(image)}"
            )
    mappings = map_axes(geometry, raster.shape, corners)
    if mappings is None:
        raise InputError(
            f"The grid of {raster.path} is rotated, sheared or in another plane relative to that of {image.path}. "
            f"{_suggest_resampling(image)}"
        )
    return mappings


def _reorient_raster(raster: Raster, mappings: list[AxisMapping]) -> Raster:
    if all(mapping.axis == axis and not mapping.is_flipped for axis, mapping in enumerate(mappings)):
        return raster

    def reorient_array(array: LazyArray) -> LazyArray:
        array = array.transpose([*(mapping.axis for mapping in mappings), *range(len(mappings), array.ndim)])
        for axis, mapping in enumerate(mappings):
            array = array.flip(axis) if mapping.is_flipped else array
        return array

    return raster.transform_grid(reorient_array)


def _has_same_extent(raster: Raster, image: Raster, extents: list[Extent]) -> bool:
    """Whether resizing `raster` to the image's shape positions it correctly, and keeps its aspect ratio."""
    scales = np.divide(raster.shape, image.shape)
    errors = np.abs(np.array(extents) - [(0, size) for size in raster.shape]).max(axis=1) / scales
    # Writers disagree on whether a coordinate is the corner or the center of a pixel.
    tolerance = 0.501 if raster.shape == image.shape else 0.25
    return bool(errors.max() <= tolerance and np.ptp(scales) <= 0.05 * scales.max())


def _check_overlap(raster: Raster, image: Raster, extents: list[Extent]) -> None:
    axes = list(zip(extents, raster.shape, strict=True))
    overlaps = [max(0.0, min(stop, size) - max(start, 0)) for (start, stop), size in axes]
    fraction = prod(overlaps) / min(prod(raster.shape), prod(stop - start for start, stop in extents))
    if image.is_medical:
        # A volume that is neither a crop nor a padded copy has usually lost its origin, so its affine is wrong.
        margins = [max(1.0, (stop - start) / size) for (start, stop), size in zip(extents, image.shape, strict=True)]
        is_accepted = all(
            overlap >= min(size, stop - start) - margin and overlap > 0
            for overlap, margin, ((start, stop), size) in zip(overlaps, margins, axes, strict=True)
        )
    else:
        is_accepted = fraction >= _MIN_MAP_OVERLAP
    if not is_accepted:
        raise InputError(
            f"{raster.path} does not cover the same area as {image.path}: by their headers they overlap by "
            f"{fraction:.0%}. Check that the files belong together. {_suggest_resampling(image)}"
        )


def _suggest_resampling(image: Raster) -> str:
    if image.is_medical:
        return "Resample it to the image's grid, or save it with the image's affine."
    return "Resample it to the image's grid, for example with `rio warp --like`."
