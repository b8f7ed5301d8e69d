import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg.io import (
    open_raster,
    read_image,
    read_mask,
    read_scores,
    write_mask,
)
from tests.io.helpers import AFFINE, write_nifti

VOLUME = np.random.default_rng(0).integers(0, 200, (6, 7, 8), np.uint8)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_write_mask_copies_affine_but_not_scaling(tmp_path, suffix):
    stored = nibabel.Nifti1Image(VOLUME, AFFINE)
    stored.header.set_slope_inter(2, -1024)
    stored.header.set_xyzt_units("mm")
    nibabel.save(stored, tmp_path / f"ct{suffix}")
    image = open_raster(tmp_path / f"ct{suffix}")
    assert_allclose(image.spacing, (0.9, 0.8, 3))
    assert_array_equal(image.pixels[1:4, 2:, :3], VOLUME[1:4, 2:, :3] * np.float32(2) - 1024, strict=True)
    write_mask(tmp_path / f"mask{suffix}", VOLUME % 3, like=image)
    mask = nibabel.load(tmp_path / f"mask{suffix}")
    assert_allclose(mask.affine, AFFINE)
    assert (mask.header.get_zooms(), mask.header.get_xyzt_units()[0]) == (stored.header.get_zooms(), "mm")
    assert_array_equal(np.asarray(mask.dataobj), VOLUME % 3, strict=True)


@pytest.mark.parametrize("shape", [(6, 7, 4, 2), (6, 7, 4, 1, 2)])
def test_nifti_fourth_axis_holds_channels(tmp_path, shape):
    path = write_nifti(tmp_path / "a.nii.gz", VOLUME.reshape(shape))
    assert (read_image(path).shape, read_scores(path).shape) == ((6, 7, 4, 2), (2, 6, 7, 4))


def test_read_mask_converts_real_label_volumes_to_ids(real_data):
    for path in (real_data / "forms/nifti/labels").iterdir():
        ids = read_mask(path)
        assert (ids.dtype.kind in "iu", np.unique(ids).tolist()) == (True, [0, 1, 2])
