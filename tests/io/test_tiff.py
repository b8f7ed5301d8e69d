import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg.io import open_raster, read_image, read_mask, read_scores
from crispseg.utils.errors import InputError
from tests.io.helpers import create_window_strategy

VALUES = np.random.default_rng(0).integers(0, 60000, (5, 37, 53), np.uint16)
CHANNELS_LAST = np.moveaxis(VALUES, 0, -1)
GRAYSCALE = {"photometric": "minisblack"}
LAYOUTS = {
    "contiguous": (CHANNELS_LAST, {**GRAYSCALE, "planarconfig": "contig"}),
    "big-endian": (CHANNELS_LAST, {**GRAYSCALE, "planarconfig": "contig", "byteorder": ">"}),
    "strips": (CHANNELS_LAST, {**GRAYSCALE, "planarconfig": "contig", "compression": "lzw", "rowsperstrip": 7}),
    "tiles": (CHANNELS_LAST, {**GRAYSCALE, "planarconfig": "contig", "compression": "zlib", "tile": (16, 32)}),
    "planes": (VALUES, {**GRAYSCALE, "planarconfig": "separate", "compression": "zstd", "tile": (16, 16)}),
    "predictor": (VALUES, {**GRAYSCALE, "planarconfig": "separate", "compression": "zlib", "predictor": True}),
    "pages": (VALUES, {**GRAYSCALE, "compression": "zlib", "rowsperstrip": 8, "metadata": None}),
    "bricks": (VALUES, {**GRAYSCALE, "volumetric": True, "tile": (2, 16, 16), "bigtiff": True}),
    "hyperstack": (VALUES[:4].reshape(2, 2, 37, 53), {"imagej": True, "compression": "zlib"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@given(data=st.data())
def test_tiff_window_matches_array(tmp_path_factory, layout, data):
    values, options = LAYOUTS[layout]
    path = tmp_path_factory.getbasetemp() / f"{layout}.tif"
    tifffile.imwrite(path, values, **options)
    pixels, window = open_raster(path).pixels, data.draw(create_window_strategy(values.shape))
    assert_array_equal(pixels[window], values[window], strict=True)
    assert_array_equal(np.asarray(pixels), values, strict=True)


def test_jpeg_tiff_window_matches_full_read(tmp_path, scene):
    tifffile.imwrite(tmp_path / "a.tif", np.tile(scene.image, (3, 3, 1)), compression="jpeg", tile=(32, 32))
    assert_array_equal(
        open_raster(tmp_path / "a.tif").pixels[20:50, 30:70], read_image(tmp_path / "a.tif")[20:50, 30:70]
    )


@pytest.mark.parametrize("layout", ["tiles", "planes"])
def test_tiff_channels_are_last_in_image_and_first_in_scores(tmp_path, layout):
    tifffile.imwrite(tmp_path / "a.tif", LAYOUTS[layout][0], **LAYOUTS[layout][1])
    assert_array_equal(read_image(tmp_path / "a.tif"), CHANNELS_LAST)
    assert_array_equal(read_scores(tmp_path / "a.tif"), VALUES)


def test_read_image_stacks_appended_pages(tmp_path):
    first, *rest = map(Image.fromarray, VALUES)
    first.save(tmp_path / "pillow.tif", save_all=True, append_images=rest)
    for page in VALUES:
        tifffile.imwrite(tmp_path / "appended.tif", page, append=True)
    for name in ("pillow.tif", "appended.tif"):
        assert_array_equal(read_image(tmp_path / name), VALUES)


def test_read_image_skips_thumbnail_and_rejects_second_image(tmp_path):
    for name, kind in [("thumbnail.tif", 1), ("two.tif", 0)]:
        with tifffile.TiffWriter(tmp_path / name) as file:
            file.write(VALUES[0])
            file.write(VALUES[1, :9, :20], subfiletype=kind)
    assert_array_equal(read_image(tmp_path / "thumbnail.tif"), VALUES[0])
    with pytest.raises(InputError, match="several separate images"):
        read_image(tmp_path / "two.tif")


def test_read_image_applies_tiff_orientation(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VALUES[0], extratags=[(274, "H", 1, 6)])
    assert_array_equal(read_image(tmp_path / "a.tif"), np.rot90(VALUES[0], -1))


def test_miniswhite_tiff_inverts_image_but_not_ids(tmp_path, scene):
    tifffile.imwrite(tmp_path / "a.tif", scene.truth, photometric="miniswhite")
    assert_array_equal(read_image(tmp_path / "a.tif"), 255 - scene.truth)
    assert_array_equal(read_mask(tmp_path / "a.tif"), scene.truth)


def test_read_image_converts_ycbcr_to_rgb(tmp_path, scene):
    Image.fromarray(scene.image).convert("YCbCr").save(tmp_path / "a.tif", compression="tiff_lzw")
    assert np.abs(read_image(tmp_path / "a.tif").astype(int) - scene.image).max() <= 3


def test_read_image_preserves_real_tiff_channels_and_depth(real_data):
    for name, shape, dtype in [
        ("geotiff_4band/rgbn_suba.tif", (212, 276, 4), np.uint8),
        ("geotiff_16bit/sample_geotiff.tif", (900, 900), np.uint16),
        ("tiff_16bit/img3d.tif", (31, 61, 57), np.uint16),
    ]:
        image = read_image(real_data / "forms" / name)
        assert (image.shape, image.dtype) == (shape, dtype)


def test_oversized_tiff_is_read_only_in_windows(tmp_path):
    tiles = (None if number else np.zeros((4096, 4096), "u1") for number in range(25))
    tifffile.imwrite(
        tmp_path / "a.tif", tiles, shape=(20_000, 20_000), dtype="u1", tile=(4096, 4096), compression="zlib"
    )
    assert not open_raster(tmp_path / "a.tif").pixels[19_990:, :5].any()
    with pytest.raises(InputError, match="400,000,000 pixels"):
        read_image(tmp_path / "a.tif")
