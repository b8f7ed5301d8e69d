import numpy as np
import pytest
from scipy import ndimage

from crispseg.data import open_dataset
from crispseg.data.predicted_masks import create_mask_reader
from crispseg.io import read_mask, read_scores
from crispseg.tiling import refine_file
from crispseg.utils.errors import InputError

rasterio = pytest.importorskip("rasterio")

ROWS, COLUMNS = np.mgrid[:64, :96]
TRUTH = ((ROWS - 22) / 15) ** 2 + ((COLUMNS - 30) / 22) ** 2 < 1
IMAGE = (TRUTH * 120 + np.random.default_rng(0).integers(40, 50, TRUTH.shape)).astype(np.uint8)
LEVELS = (ndimage.gaussian_filter(TRUTH.astype(float), 2) * 255).round().astype(np.uint8)


def write_geotiff(path, values, pixel_size=10, nodata=None):
    path.parent.mkdir(exist_ok=True)
    options = {"crs": "EPSG:32633", "transform": rasterio.Affine(pixel_size, 0, 5e5, 0, -pixel_size, 4e6)}
    with rasterio.open(path, "w", "GTiff", 96, 64, 1, dtype=values.dtype, nodata=nodata, **options) as file:
        file.write(values, 1)
    return path


@pytest.mark.parametrize(
    ("kind", "values", "nodata"),
    [
        ("probs", LEVELS, 255),
        ("labels", np.where(TRUTH, 1, 255).astype(np.uint8), 255),
        ("labels", np.where(TRUTH, 1, np.nan).astype(np.float32), np.nan),
    ],
)
def test_refine_file_keeps_object_beside_declared_nodata(kind, values, nodata, tmp_path):
    scores = {kind: write_geotiff(tmp_path / "scores.tif", values, nodata=nodata)}
    refine_file(write_geotiff(tmp_path / "image.tif", IMAGE), tmp_path / "out.tif", crf="irn", **scores)
    assert np.mean((read_mask(tmp_path / "out.tif") == 1) == TRUTH) > 0.99


def test_read_scores_masks_nodata_margin_at_full_scale(tmp_path):
    values = np.where(COLUMNS > 80, 255, LEVELS.clip(0, 254)).astype(np.uint8)
    scores = read_scores(write_geotiff(tmp_path / "scores.tif", values, nodata=255))
    np.testing.assert_array_equal(scores.mask, COLUMNS > 80)


def test_refine_file_rejects_wrong_pixel_size_on_image_grid(tmp_path):
    mask = write_geotiff(tmp_path / "mask.tif", TRUTH.astype(np.uint8), pixel_size=20)
    with pytest.raises(InputError, match="pixel for pixel"):
        refine_file(write_geotiff(tmp_path / "image.tif", IMAGE), tmp_path / "out.tif", labels=mask, crf="irn")


ONE_VALUE_MASKS = [
    (TRUTH * np.uint8(255), 255),
    (TRUTH.astype(np.uint8), 1),
    (np.where(TRUTH, 1, 255).astype(np.uint8), 255),
]


@pytest.mark.parametrize(("values", "nodata"), ONE_VALUE_MASKS)
def test_open_dataset_rejects_one_value_beside_nodata(values, nodata, tmp_path):
    write_geotiff(tmp_path / "images/a.tif", IMAGE)
    write_geotiff(tmp_path / "masks/a.tif", values, nodata=nodata)
    with pytest.raises(InputError, match="unset-nodata"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(("values", "nodata"), ONE_VALUE_MASKS)
def test_predicted_masks_read_nodata_as_second_class(values, nodata, tmp_path):
    write_geotiff(tmp_path / "images/a.tif", IMAGE)
    write_geotiff(tmp_path / "masks/a.tif", TRUTH.astype(np.uint8))
    dataset = open_dataset(tmp_path)
    write_geotiff(tmp_path / "predicted/a.tif", values, nodata=nodata)
    read_prediction, *_ = create_mask_reader(dataset, [tmp_path / "predicted/a.tif"])
    np.testing.assert_array_equal(read_prediction(0), TRUTH)


@pytest.mark.parametrize("nodata", [None, np.nan, -9999])
def test_read_scores_keeps_infinite_logits(nodata, tmp_path):
    logits = np.where(TRUTH, np.inf, -np.inf).astype(np.float32)
    scores = read_scores(write_geotiff(tmp_path / "logits.tif", logits, nodata=nodata))
    assert not np.ma.is_masked(scores)
    np.testing.assert_array_equal(scores, logits)


@pytest.mark.parametrize("tile", [None, 48])
def test_refine_file_reads_nan_in_nifti_as_nodata(tile, tmp_path):
    nibabel = pytest.importorskip("nibabel")
    image = np.where(COLUMNS > 80, np.nan, IMAGE).astype(np.float32)
    for name, values in (("image", image), ("mask", TRUTH.astype(np.uint8))):
        nibabel.save(nibabel.Nifti1Image(np.dstack([values] * 5), np.eye(4)), tmp_path / f"{name}.nii.gz")
    refine_file(tmp_path / "image.nii.gz", tmp_path / "out.nii", labels=tmp_path / "mask.nii.gz", crf="irn", tile=tile)
    assert np.mean(read_mask(tmp_path / "out.nii")[..., 2] == np.where(COLUMNS > 80, 255, TRUTH)) > 0.99
