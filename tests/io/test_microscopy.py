import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from crispseg.io import open_raster, read_mask, write_mask

STACK = np.random.default_rng(0).integers(0, 3, (5, 8, 9), np.uint8)
OME_PIXELS = {"PhysicalSizeY": 0.25, "PhysicalSizeX": 0.25}


@pytest.mark.parametrize(
    ("format", "metadata", "expected"),
    [
        ("imagej", {"spacing": 1.0}, (4, 1, 1)),
        ("imagej", {"unit": "micron"}, (4, 1, 1)),
        ("imagej", {"unit": "um", "spacing": 500, "zunit": "nm"}, (2, 1, 1)),
        ("imagej", {}, (1, 1, 1)),
        ("ome", {**OME_PIXELS, "PhysicalSizeZ": 2}, (8, 1, 1)),
        ("ome", {**OME_PIXELS, "PhysicalSizeZ": 500, "PhysicalSizeZUnit": "nm"}, (2, 1, 1)),
        ("ome", {"PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}, (1, 2, 1)),
    ],
)
def test_stack_spacing_is_in_pixel_widths(tmp_path, format, metadata, expected):
    tifffile.imwrite(
        tmp_path / "a.tif", STACK, resolution=(4, 4), metadata={"axes": "ZYX", **metadata}, **{format: True}
    )
    assert_allclose(open_raster(tmp_path / "a.tif").spacing, expected)


@pytest.mark.parametrize(("resolution", "expected"), [((4, 4), None), ((4, 2), (2, 1))])
def test_2d_image_has_spacing_only_if_anisotropic(tmp_path, resolution, expected):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0], imagej=True, resolution=resolution, metadata={"unit": "um"})
    assert open_raster(tmp_path / "a.tif").spacing == expected


def test_write_mask_copies_calibration(tmp_path):
    metadata = {"axes": "ZYX", "unit": "nm", "spacing": 1.0}
    tifffile.imwrite(tmp_path / "a.tif", STACK, imagej=True, resolution=(4, 4), metadata=metadata)
    write_mask(tmp_path / "mask.tif", STACK, like=open_raster(tmp_path / "a.tif"))
    mask = open_raster(tmp_path / "mask.tif")
    assert_allclose([*mask.spacing, mask.pixel_width], [4, 1, 1, 0.00025])
    assert_array_equal(read_mask(mask.path), STACK)
