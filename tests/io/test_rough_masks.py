import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import crispseg
from crispseg.io import open_raster
from crispseg.io.rough_masks import read_rough_mask
from tests.io.helpers import compute_iou, create_sample, refine_to_array, write_geotiff

IMAGE, TRUTH, LOGITS = create_sample((96, 128), (44, 52), 28)


def create_matte(slope, full_scale=255):
    rows, columns = np.ogrid[:96, :128]
    levels = full_scale / (1 + np.exp(slope * (np.hypot(rows - 44, columns - 52) - 28))) * 0.999
    return levels.astype(np.min_scalar_type(full_scale))


@pytest.mark.parametrize(
    ("name", "matte"),
    [
        ("a.png", create_matte(0.3)),
        ("a.png", create_matte(2)),
        ("a.png", create_matte(0.5, 65535)),
        ("a.jpg", create_matte(0.3)),
        ("a.tif", create_matte(0.3)),
        ("a.png", np.dstack([create_matte(0.3)] * 3)),
        ("a.png", np.dstack([IMAGE, create_matte(0.3)])),
    ],
    ids=["wide", "narrow", "16-bit", "jpeg", "tiff", "rgb", "cutout"],
)
def test_read_rough_mask_thresholds_matte(tmp_path, name, matte):
    Image.fromarray(matte).save(tmp_path / name)
    mask = read_rough_mask(open_raster(tmp_path / name))
    assert (mask.values, mask.unknown) == ([0, 255], None)
    assert compute_iou(np.asarray(mask.ids) == 255, TRUTH) > 0.97


def test_read_rough_mask_keeps_antialiased_gray_class(tmp_path):
    levels = np.where(TRUTH, 255, 128 * (np.arange(128) > 90)).astype(np.uint8)
    Image.fromarray(levels).resize((300, 225), Image.BILINEAR).save(tmp_path / "a.png")
    assert read_rough_mask(open_raster(tmp_path / "a.png")).values == [0, 128, 255]


def test_read_rough_mask_keeps_instance_ids(tmp_path):
    ids = np.arange(240, dtype=np.uint8).reshape(12, 20).repeat(8, 0).repeat(8, 1)
    Image.fromarray(ids).save(tmp_path / "a.png")
    assert_array_equal(np.asarray(read_rough_mask(open_raster(tmp_path / "a.png")).ids), ids)


def test_read_rough_mask_merges_nodata_and_void(tmp_path):
    values = TRUTH.astype(np.float32)
    values[:4], values[-4:] = np.nan, 255
    mask = read_rough_mask(open_raster(write_geotiff(tmp_path / "a.tif", values[None], nodata=np.nan)))
    assert_array_equal(np.asarray(mask.ids) == mask.unknown, ~(values <= 1))


@pytest.mark.parametrize("tile", [None, 64])
@pytest.mark.parametrize("ids", [(0, 1, 255), (0, 255, 255), (0, 128, 255)])
def test_label_255_means_the_same_in_refine_and_refine_file(tmp_path, ids, tile):
    labels = np.array(ids, np.uint8)[np.where(np.arange(96)[:, None] < 8, 2, TRUTH)]
    Image.fromarray(IMAGE).save(tmp_path / "image.png")
    Image.fromarray(labels).save(tmp_path / "a.png")
    expected = crispseg.refine(IMAGE, labels=labels, crf="short-range").labels
    actual = refine_to_array(tmp_path / "image.png", labels=tmp_path / "a.png", crf="short-range", tile=tile)
    assert_array_equal(actual, expected)
