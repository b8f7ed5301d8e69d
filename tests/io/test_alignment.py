import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import CRS, Affine
from rasterio.control import GroundControlPoint

from crispseg.io import load_mask, open_raster
from crispseg.io.alignment import align_mask, align_raster
from crispseg.utils.errors import InputError
from tests.io.helpers import (
    AFFINE,
    TRANSFORM,
    compute_iou,
    create_sample,
    refine_to_array,
    write_geotiff,
    write_itk,
    write_nifti,
)

IMAGE, TRUTH, LOGITS = create_sample()
VOLUME = np.random.default_rng(0).integers(1, 200, (6, 7, 8), np.uint8)


@pytest.fixture
def image(tmp_path):
    return open_raster(write_geotiff(tmp_path / "image.tif", IMAGE.transpose(2, 0, 1)))


@pytest.fixture
def volume(tmp_path):
    return open_raster(write_nifti(tmp_path / "image.nii", VOLUME))


def open_geotiff(image, values, index_transform, **profile):
    """Open `values` on the grid whose (column, row) `index_transform` maps to those of `image`."""
    path = image.path.with_name("other.tif")
    return open_raster(write_geotiff(path, values[None], transform=TRANSFORM @ index_transform, **profile))


def translate_affine(offsets):
    return AFFINE @ nibabel.affines.from_matvec(np.eye(3), offsets)


def test_align_raster_keeps_coarse_grid_with_same_extent(image):
    assert align_raster(open_geotiff(image, LOGITS[::4, ::4], Affine.scale(4)), image).shape == (12, 16)


@pytest.mark.parametrize(
    ("values", "index_transform"),
    [
        (LOGITS[::-1], Affine(1, 0, 0, 0, -1, 48)),
        (LOGITS.T, Affine(0, 1, 0, 1, 0, 0)),
        (np.pad(LOGITS, ((3, 9), (5, 0))), Affine.translation(-5, -3)),
    ],
    ids=["south-up", "transposed", "padded"],
)
def test_align_raster_reorients_and_crops_exactly(image, values, index_transform):
    aligned = align_raster(open_geotiff(image, values, index_transform), image)
    assert_array_equal(np.asarray(aligned.pixels), LOGITS, strict=True)


def test_align_raster_places_coarse_grid_by_its_transform(image):
    centers = (np.arange(8) + 0.5) * 10 - 3
    aligned = align_raster(open_geotiff(image, np.tile(centers, (5, 1)), Affine(10, 0, -3, 0, 10, 0)), image)
    assert aligned.nodata_mask is None
    assert_allclose(aligned.pixels[7:9, 2:], np.tile(np.arange(2, 64) + 0.5, (2, 1)), atol=1e-4)


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_refine_file_marks_pixels_outside_scores_as_nodata(image, kind, tile):
    values = LOGITS if kind == "logits" else TRUTH.astype(np.uint8)
    scores = open_geotiff(image, np.roll(values, -4, axis=1), Affine.translation(4, 0))
    labels = refine_to_array(image.path, **{kind: scores.path}, tile=tile)
    assert_array_equal(labels == 255, np.broadcast_to(np.arange(64) < 4, TRUTH.shape))
    assert compute_iou(labels == 1, TRUTH) > 0.95


def test_align_mask_resamples_to_image_grid(image):
    coarse = TRUTH[::2, ::2].astype(np.uint8)
    mask = load_mask(align_mask(open_geotiff(image, coarse, Affine(2, 0, 8, 0, 2, 0)), image))
    assert_array_equal(mask.values[:, 8:], coarse.repeat(2, 0).repeat(2, 1)[:, :-8])
    assert mask.nodata_mask[:, :7].all()
    assert not mask.nodata_mask[:, 8:].any()
    assert align_mask(open_geotiff(image, coarse, Affine.scale(2)), image).shape == TRUTH.shape


@pytest.mark.parametrize(
    ("index_transform", "crs", "message"),
    [
        (Affine.identity(), "EPSG:32617", "coordinate reference system"),
        (Affine.identity(), "EPSG:4326", "coordinate reference system"),
        (Affine.translation(60, 0), "EPSG:32616", "overlap by 6%"),
        (Affine.rotation(5), "EPSG:32616", "rotated"),
    ],
)
def test_align_raster_rejects_other_map_grid(image, index_transform, crs, message):
    with pytest.raises(InputError, match=message):
        align_raster(open_geotiff(image, LOGITS, index_transform, crs=crs), image)


@pytest.mark.parametrize("crs", [None, CRS.from_proj4("+proj=utm +zone=16 +ellps=WGS84")])
def test_align_raster_accepts_missing_or_equivalent_crs(image, crs):
    scores = open_geotiff(image, LOGITS, Affine.identity(), crs=crs)
    assert align_raster(scores, image) is scores


def test_align_raster_compares_control_points(tmp_path):
    def open_with_points(name, row_offset):
        corners = [(0, 0), (0, 60), (40, 0), (40, 60)]
        points = [GroundControlPoint(row + row_offset, column, 10 + column, 90 - row) for row, column in corners]
        return open_raster(
            write_geotiff(tmp_path / name, np.roll(LOGITS, row_offset, 0)[None], transform=None, gcps=points)
        )

    aligned = align_raster(open_with_points("scores.tif", 4), open_with_points("image.tif", 0))
    assert_array_equal(aligned.pixels[:44], LOGITS[:44])


@pytest.mark.parametrize("write", [write_nifti, write_itk])
@pytest.mark.parametrize("orientation", [[[0, -1], [1, -1], [2, 1]], [[1, 1], [2, -1], [0, 1]]])
def test_align_raster_reorients_volume(volume, orientation, write):
    reoriented = nibabel.load(volume.path).as_reoriented(np.array(orientation))
    path = volume.path.with_name("other.nii" if write is write_nifti else "other.nrrd")
    write(path, np.asarray(reoriented.dataobj), reoriented.affine)
    assert_array_equal(np.asarray(align_raster(open_raster(path), volume).pixels), VOLUME)


def test_align_mask_pads_cropped_volume_with_background(volume):
    path = write_itk(volume.path.with_name("crop.seg.nrrd"), VOLUME[1:4, 2:, :5], translate_affine([1, 2, 0]))
    mask = load_mask(align_mask(open_raster(path), volume))
    assert_array_equal(mask.values, np.pad(VOLUME[1:4, 2:, :5], ((1, 2), (2, 0), (0, 3))))
    assert mask.nodata_mask is None


def test_align_raster_rejects_shifted_volume_and_accepts_placeholder_affine(volume):
    unpositioned = open_raster(write_nifti(volume.path.with_name("a.nii"), VOLUME, np.eye(4)))
    assert align_raster(unpositioned, volume) is unpositioned
    with pytest.raises(InputError, match="same area"):
        align_raster(
            open_raster(write_nifti(volume.path.with_name("b.nii"), VOLUME, translate_affine([0, 0, 3]))), volume
        )


def test_align_mask_reorients_to_identity_affine_once(tmp_path):
    image = open_raster(write_nifti(tmp_path / "image.nii", VOLUME, np.eye(4)))
    nibabel.save(nibabel.load(image.path).as_reoriented(np.array([[1, -1], [0, -1], [2, 1]])), tmp_path / "mask.nii")
    aligned = align_mask(open_raster(tmp_path / "mask.nii"), image)
    assert_array_equal(np.asarray(aligned.pixels), VOLUME)
    assert_array_equal(np.asarray(align_mask(aligned, image).pixels), VOLUME)


@pytest.mark.parametrize("resized", [LOGITS[::2, ::2], LOGITS.repeat(2, 0).repeat(2, 1)], ids=["coarser", "finer"])
def test_align_raster_rejects_resized_scores_with_copied_transform(image, resized):
    with pytest.raises(InputError, match="own pixel size"):
        align_raster(open_geotiff(image, resized, Affine.identity()), image)


def test_align_raster_crops_mosaic_with_same_origin(image):
    mosaic = open_geotiff(image, np.tile(LOGITS, (2, 2)), Affine.identity())
    assert_array_equal(np.asarray(align_raster(mosaic, image).pixels), LOGITS)
