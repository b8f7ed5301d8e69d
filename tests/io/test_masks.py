import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg.io import colorize_labels, load_mask, read_mask
from crispseg.utils.errors import InputError
from tests.io.helpers import write_geotiff


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA", "I;16"])
def test_read_mask_returns_gray_ids_in_any_mode(tmp_path, scene, mode):
    Image.fromarray(scene.truth).convert(mode).save(tmp_path / "a.png")
    assert_array_equal(read_mask(tmp_path / "a.png"), scene.truth)


def test_read_mask_unpacks_grayscale_palette(tmp_path, scene):
    packed = Image.fromarray(scene.truth)
    packed.putpalette([26, 26, 26, 7, 7, 7, 11, 11, 11])
    packed.save(tmp_path / "a.png")
    assert_array_equal(read_mask(tmp_path / "a.png"), np.array([26, 7, 11])[scene.truth])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_read_mask_returns_bits_of_bilevel_file(tmp_path, scene, name):
    Image.fromarray(scene.truth == 2).save(tmp_path / name)
    assert_array_equal(read_mask(tmp_path / name), (scene.truth == 2).astype(np.uint8), strict=True)


def test_read_mask_rejects_colors(tmp_path, scene):
    Image.fromarray(colorize_labels(scene.truth)).save(tmp_path / "a.png")
    assert_array_equal(load_mask(tmp_path / "a.png").values, colorize_labels(scene.truth))
    with pytest.raises(InputError, match="colors"):
        read_mask(tmp_path / "a.png")


def test_read_mask_uses_alpha_of_one_color_layer(tmp_path, scene):
    layer = np.zeros((24, 32, 4), np.uint8)
    layer[scene.truth == 2, 3] = 255
    Image.fromarray(layer).save(tmp_path / "a.png")
    assert_array_equal(read_mask(tmp_path / "a.png"), layer[..., 3])


def test_read_mask_restores_binary_jpeg(tmp_path, scene):
    mask = (scene.truth == 2) * np.uint8(255)
    Image.fromarray(mask).convert("RGB").save(tmp_path / "a.jpg", quality=60)
    assert_array_equal(read_mask(tmp_path / "a.jpg"), mask)


@pytest.mark.parametrize("step", [1, 127])
def test_read_mask_rejects_multiclass_jpeg(tmp_path, scene, step):
    Image.fromarray(scene.truth * np.uint8(step)).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="JPEG"):
        read_mask(tmp_path / "a.jpg")


def test_read_mask_accepts_only_integer_valued_floats(tmp_path, scene):
    np.save(tmp_path / "ids.npy", scene.truth.astype(np.float32))
    assert_array_equal(read_mask(tmp_path / "ids.npy"), scene.truth)
    np.save(tmp_path / "probs.npy", scene.probs[0])
    with pytest.raises(InputError, match="integers"):
        read_mask(tmp_path / "probs.npy")


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected_id"), [("u1", 15, 15), ("f4", np.nan, -1), ("f4", -3.4e38, -1), ("u1", None, -1)]
)
def test_load_mask_reports_nodata(tmp_path, scene, dtype, nodata, expected_id):
    is_nodata = scene.truth == 2
    values = np.where(is_nodata, nodata or 0, scene.truth).astype(dtype)[None]
    path = write_geotiff(tmp_path / "a.tif", values, mask=~is_nodata if nodata is None else None, nodata=nodata)
    assert_array_equal(load_mask(path).nodata_mask, is_nodata)
    assert_array_equal(read_mask(path), np.where(is_nodata, expected_id, scene.truth.astype(int)))


def test_load_mask_keeps_background_that_is_declared_nodata(tmp_path, scene):
    mask = load_mask(write_geotiff(tmp_path / "a.tif", scene.truth[None], nodata=0))
    assert (mask.nodata, mask.nodata_mask) == (0, None)


def test_load_mask_tells_cutout_from_color_layer(tmp_path, scene):
    alpha = (scene.truth > 0) * np.uint8(255)
    Image.fromarray(np.dstack([scene.image, alpha])).save(tmp_path / "cutout.png")
    Image.fromarray(np.dstack([colorize_labels(scene.truth), alpha])).save(tmp_path / "layer.png")
    assert_array_equal(read_mask(tmp_path / "cutout.png"), alpha)
    assert_array_equal(load_mask(tmp_path / "layer.png").values, colorize_labels(scene.truth))


def test_read_mask_accepts_empty_jpeg(tmp_path):
    Image.new("RGB", (32, 24)).save(tmp_path / "a.jpg")
    assert_array_equal(read_mask(tmp_path / "a.jpg"), np.zeros((24, 32), np.uint8), strict=True)


def test_load_mask_rejects_binary_planes_as_colors(tmp_path):
    planes = np.arange(3)[:, None, None] == np.arange(48).reshape(6, 8) // 16
    tifffile.imwrite(tmp_path / "mask.tif", planes.astype(np.uint8), photometric="rgb", planarconfig="separate")
    with pytest.raises(InputError, match="one-hot"):
        load_mask(tmp_path / "mask.tif")
