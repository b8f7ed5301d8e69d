import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from numpy.testing import assert_array_equal
from rasterio.control import GroundControlPoint

from crispseg.io import open_raster, write_mask
from crispseg.io.nodata import open_nodata_mask
from tests.io.helpers import TRANSFORM, compute_iou, create_sample, refine_to_array, write_geotiff

IMAGE, TRUTH, LOGITS = create_sample()
GEO_TAGS = [(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0))]


def test_write_mask_copies_georeferencing(tmp_path, scene):
    image = open_raster(write_geotiff(tmp_path / "image.tif", scene.image.transpose(2, 0, 1)))
    write_mask(tmp_path / "mask.tif", scene.truth, like=image, nodata=255)
    with rasterio.open(tmp_path / "mask.tif") as mask:
        assert (mask.transform, mask.crs, mask.nodata) == (TRANSFORM, "EPSG:32616", 255)
        assert mask.colormap(1)[1] == (242, 84, 45, 255)
        assert_array_equal(mask.read(1), scene.truth)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["image.tif", "mask.tif"]


def test_write_mask_copies_control_points_and_world_file(tmp_path, scene):
    points = [GroundControlPoint(row, column, 10 + column, 50 - row) for row, column in [(0, 0), (0, 9), (9, 0)]]
    write_geotiff(tmp_path / "points.tif", scene.truth[None], transform=None, gcps=points)
    tifffile.imwrite(tmp_path / "world.tif", scene.truth)
    (tmp_path / "world.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    for name in ("points", "world"):
        write_mask(tmp_path / f"{name}-mask.tif", scene.truth, like=open_raster(tmp_path / f"{name}.tif"))
    with rasterio.open(tmp_path / "points-mask.tif") as by_points, rasterio.open(tmp_path / "world-mask.tif") as world:
        assert [(point.x, point.y) for point in by_points.gcps[0]] == [(10, 50), (19, 50), (10, 41)]
        assert world.transform == rasterio.Affine(2, 0, 100, 0, -2, 200)


@pytest.mark.parametrize("declaration", ["zero", "nan", "one channel", "lowest float", "alpha", "mask"])
def test_open_nodata_mask_finds_every_declaration(tmp_path, scene, declaration):
    nodata_mask, channels, options = scene.truth == 2, scene.image.transpose(2, 0, 1).copy(), {}
    channels[0, 0, 0] = 0  # A valid color without red.
    if declaration == "alpha":
        channels = np.concatenate([channels, ~nodata_mask[None] * np.uint8(255)])
    elif declaration == "mask":
        options["mask"] = ~nodata_mask
    else:
        options["nodata"] = {"zero": 0, "nan": np.nan, "one channel": -9999, "lowest float": np.finfo("f4").min}[
            declaration
        ]
        channels = channels if declaration == "zero" else channels.astype(np.float32)
        channels[2 if declaration == "one channel" else slice(None), nodata_mask] = options["nodata"]
    image = open_raster(write_geotiff(tmp_path / "a.tif", channels, **options))
    assert_array_equal(open_nodata_mask(image, image.channel_axis)[3:20, 5:], nodata_mask[3:20, 5:])
    assert not open_nodata_mask(image, image.channel_axis)[:1, :1].any()


def write_nodata_image(path, form):
    """Write one band whose last 16 columns are nodata in the given form."""
    band = IMAGE[None, ..., 0].astype(np.int16 if form in ("aux.xml", "sparse") else np.float32)
    if form in ("rounded minimum", "rounded fill value"):
        band[..., 48:], tag = (
            (np.finfo("f4").min, "-3.40282e+38") if "minimum" in form else (9.969209968e36, "9.96921e36")
        )
        tifffile.imwrite(path, band[0], extratags=[*GEO_TAGS, (42113, "s", 0, tag)])
    elif form == "aux.xml":
        band[..., 48:] = -9999
        sidecar = '<PAMDataset><PAMRasterBand band="1"><NoDataValue>-9999</NoDataValue></PAMRasterBand></PAMDataset>'
        write_geotiff(path, band).with_suffix(".tif.aux.xml").write_text(sidecar)
    elif form == "sparse":
        band[..., 48:] = -9999
        write_geotiff(path, band, nodata=-9999, tiled=True, blockxsize=16, blockysize=16, sparse_ok=True)
    elif form == "external mask":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
            write_geotiff(path, band, mask=np.broadcast_to(np.arange(64) < 48, (48, 64)))
    else:
        band[..., 48:] = np.nan
        write_geotiff(path, band, compress="lerc", nodata=np.nan if form == "lerc" else None)
    return path


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize(
    "form", ["rounded minimum", "rounded fill value", "aux.xml", "sparse", "external mask", "lerc", "undeclared nan"]
)
def test_refine_file_marks_image_nodata(tmp_path, form, tile):
    np.save(tmp_path / "logits.npy", LOGITS)
    labels = refine_to_array(
        write_nodata_image(tmp_path / "image.tif", form), logits=tmp_path / "logits.npy", tile=tile
    )
    assert (labels[:, 48:] == 255).all()
    assert (labels[:, :48] != 255).all()
    assert compute_iou(labels == 1, TRUTH) > 0.95


def test_write_mask_copies_control_points_without_crs(tmp_path):
    points = [(0, 0, 10, 90), (64, 0, 74, 92), (0, 48, 8, 42), (64, 48, 72, 44)]
    tie_points = [value for column, row, x, y in points for value in (column, row, 0, x, y, 0)]
    tifffile.imwrite(tmp_path / "image.tif", IMAGE, extratags=[(33922, "d", len(tie_points), tie_points)])
    write_mask(tmp_path / "mask.tif", TRUTH, like=open_raster(tmp_path / "image.tif"))
    with rasterio.open(tmp_path / "mask.tif") as file:
        assert [(point.col, point.row, point.x, point.y) for point in file.gcps[0]] == points


@pytest.mark.parametrize(("name", "driver"), [("image.jp2", "JP2OpenJPEG"), ("image.png", "PNG")])
def test_write_mask_copies_georeferencing_of_bitmap(tmp_path, name, driver):
    rasterio.shutil.copy(write_geotiff(tmp_path / "source.tif", IMAGE.transpose(2, 0, 1)), tmp_path / name, driver)
    if name.endswith(".jp2"):
        (tmp_path / f"{name}.aux.xml").unlink(missing_ok=True)
    write_mask(tmp_path / "mask.tif", TRUTH, like=open_raster(tmp_path / name))
    with rasterio.open(tmp_path / "mask.tif") as file:
        assert (file.transform, file.crs) == (TRANSFORM, "EPSG:32616")


def test_write_mask_copies_pixel_is_point_transform(tmp_path):
    with rasterio.open(write_geotiff(tmp_path / "image.tif", IMAGE.transpose(2, 0, 1)), "r+") as file:
        file.update_tags(AREA_OR_POINT="Point")
    write_mask(tmp_path / "mask.tif", TRUTH, like=open_raster(tmp_path / "image.tif"))
    with rasterio.open(tmp_path / "image.tif") as image, rasterio.open(tmp_path / "mask.tif") as mask:
        assert (mask.transform, mask.tags()["AREA_OR_POINT"]) == (image.transform, "Point")


@pytest.mark.parametrize("compress", ["deflate", "lerc"])
@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_geotiff_window_matches_array(tmp_path, interleave, compress):
    raster = open_raster(
        write_geotiff(tmp_path / "a.tif", IMAGE.transpose(2, 0, 1), interleave=interleave, compress=compress)
    )
    assert_array_equal(raster.move_channels_last().pixels[5:20, 7:, 1:], IMAGE[5:20, 7:, 1:], strict=True)


def test_near_infrared_band_tagged_as_alpha_marks_no_nodata(tmp_path, scene):
    near_infrared = np.where(scene.truth == 0, 0, scene.image[..., 1])
    image = open_raster(write_geotiff(tmp_path / "a.tif", np.stack([*scene.image.transpose(2, 0, 1), near_infrared])))
    assert image.has_alpha
    assert open_nodata_mask(image, image.channel_axis) is None
