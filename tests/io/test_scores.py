import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio import Affine

from crispseg.io import read_scores, write_image
from crispseg.utils.errors import InputError
from tests.io.helpers import TRANSFORM, compute_iou, create_sample, refine_to_array, write_geotiff

IMAGE, TRUTH, LOGITS = create_sample()
PROBABILITIES = 1 / (1 + np.exp(-LOGITS))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P", "I;16"])
def test_read_scores_scales_gray_bitmap(tmp_path, mode):
    levels = np.array([[0, 51, 255]], np.uint8)
    bitmap = Image.fromarray(levels * np.uint16(257)) if mode == "I;16" else Image.fromarray(levels).convert(mode)
    bitmap.save(tmp_path / "p.png")
    np.testing.assert_allclose(read_scores(tmp_path / "p.png"), [[0, 0.2, 1]])


@pytest.mark.parametrize("name", ["heat.jpg", "heat.png"])
def test_read_scores_rejects_color_image(tmp_path, scene, name):
    write_image(tmp_path / name, scene.image)
    with pytest.raises(InputError, match="color image"):
        read_scores(tmp_path / name)


@pytest.fixture
def image_path(tmp_path):
    return write_geotiff(tmp_path / "image.tif", IMAGE.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("kind", "dtype", "scale", "offset"),
    [("probs", "u1", 0.01, 0), ("probs", "u2", 1e-4, 0), ("logits", "u1", 0.05, -6)],
)
def test_refine_file_applies_scale_and_offset(image_path, kind, dtype, scale, offset):
    expected = PROBABILITIES if kind == "probs" else LOGITS
    stored = ((expected[None] - offset) / scale).round().astype(dtype)
    path = write_geotiff(image_path.with_name("scores.tif"), stored, scale=scale, offset=offset)
    assert_allclose(read_scores(path), expected, atol=scale)
    assert compute_iou(refine_to_array(image_path, **{kind: path}) == 1, TRUTH) > 0.95


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("plane_count", [1, 2])
@pytest.mark.parametrize(("dtype", "full_scale", "nodata"), [("u1", 254, 255), ("f4", 1, -9999), ("f4", 1, np.nan)])
def test_refine_file_marks_probability_nodata(image_path, dtype, full_scale, nodata, plane_count, tile):
    stored = (np.stack([1 - PROBABILITIES, PROBABILITIES])[-plane_count:] * full_scale).astype(dtype)
    stored[:, 30:, 44:] = nodata
    path = write_geotiff(image_path.with_name("scores.tif"), stored, nodata=nodata)
    labels = refine_to_array(image_path, probs=path, tile=tile)
    assert np.count_nonzero(labels == 255) == np.count_nonzero(labels[30:, 44:] == 255) == 18 * 20
    assert compute_iou(labels == 1, TRUTH) > 0.95
    assert np.ma.count_masked(read_scores(path)) == plane_count * 18 * 20


@pytest.mark.parametrize("tile", [None, 32])
def test_refine_file_marks_coarse_logit_nodata(image_path, tile):
    logits = LOGITS.reshape(1, 12, 4, 16, 4).mean(axis=(2, 4))
    logits[:, 4:6, 5:7] = -9999
    path = write_geotiff(image_path.with_name("a.tif"), logits, transform=TRANSFORM @ Affine.scale(4), nodata=-9999)
    labels = refine_to_array(image_path, logits=path, tile=tile)
    assert np.count_nonzero(labels == 255) == np.count_nonzero(labels[16:24, 20:28] == 255) == 64
    assert compute_iou(labels > 0, TRUTH) > 0.95


def test_refine_file_reads_zero_probability_that_is_declared_nodata(image_path):
    path = write_geotiff(image_path.with_name("a.tif"), (PROBABILITIES[None] * 255).astype("u1"), nodata=0)
    assert np.unique(refine_to_array(image_path, probs=path)).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_read_scores_uses_alpha_of_cutout(tmp_path, name):
    Image.fromarray(np.dstack([IMAGE, (PROBABILITIES * 255).round().astype("u1")])).save(tmp_path / name)
    scores = read_scores(tmp_path / name)
    assert_allclose(scores / scores.max(), PROBABILITIES, atol=0.01)


@pytest.mark.parametrize(("dtype", "full_scale"), [("u1", 255), ("f4", 1)])
def test_read_scores_keeps_fourth_plane_that_is_tagged_alpha(tmp_path, dtype, full_scale):
    planes = (np.stack([1 - PROBABILITIES, 0 * LOGITS, 0 * LOGITS, PROBABILITIES]) * full_scale).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", planes.transpose(1, 2, 0), photometric="rgb")
    for path in (tmp_path / "a.tif", write_geotiff(tmp_path / "b.tif", planes)):
        assert_array_equal(read_scores(path), planes)
        assert not np.ma.is_masked(read_scores(path))


def test_read_scores_masks_transparent_geotiff_pixels(tmp_path):
    bands = np.stack([PROBABILITIES * 255, 255 * ~TRUTH]).astype("u1")
    scores = read_scores(write_geotiff(tmp_path / "a.tif", bands, alpha="yes"))
    assert_array_equal(scores.mask, TRUTH[None])


@pytest.mark.parametrize(("maximum", "dtype"), [(1, np.uint8), (100, np.uint8), (255, np.uint16)])
def test_read_scores_rejects_bitmap_that_saturates_below_full_scale(maximum, dtype, tmp_path):
    ramp = np.tile(np.linspace(-1, 2, 60).clip(0, 1), (8, 1))
    Image.fromarray((ramp * maximum).round().astype(dtype)).save(tmp_path / "probs.png")
    with pytest.raises(InputError, match=f"levels up to {maximum},"):
        read_scores(tmp_path / "probs.png")


def test_read_scores_keeps_weak_prediction_in_bitmap(tmp_path):
    Image.fromarray(np.tile(np.arange(101, dtype=np.uint8), (8, 1))).save(tmp_path / "probs.png")
    assert read_scores(tmp_path / "probs.png").max() == pytest.approx(100 / 255)
