import numpy as np
import pytest

from crispseg.data import open_dataset, survey
from crispseg.utils.errors import InputError
from tests.data.helpers import create_dataset_directory, create_image, create_mask, save_image, write_geotiff


def test_survey_reports_nonfatal_problems(tmp_path):
    for name, pixels in {
        "train/a": create_image(),
        "train/b": create_image(1)[..., 0],
        "val/a": create_image(),
    }.items():
        save_image(tmp_path / f"images/{name}.png", pixels)
        save_image(tmp_path / f"masks/{name}.png", create_mask())
    save_image(tmp_path / "images/val/c.jpg", create_image(2))
    save_image(tmp_path / "masks/val/c.png", np.full((24, 32), 255, np.uint8))
    result = survey(open_dataset(tmp_path))
    result.check_usable()
    expected = ("Every pixel is unlabeled", "1 channel of uint8", "val shares an image with train")
    assert [text in problem.message for text, problem in zip(expected, result.problems, strict=True)] == [True] * 3


def test_survey_rejects_nan_pixels(tmp_path):
    save_image(tmp_path / "images/a.tif", np.where(create_mask() == 2, np.nan, 1).astype(np.float32))
    save_image(tmp_path / "masks/a.png", create_mask())
    with pytest.raises(InputError, match=r"a\.tif has 145 NaN"):
        survey(open_dataset(tmp_path)).check_usable()


def test_survey_accepts_nan_declared_as_nodata(tmp_path):
    write_geotiff(tmp_path / "images/a.tif", np.where(create_mask() == 2, np.nan, 1).astype(np.float32), nodata=np.nan)
    save_image(tmp_path / "masks/a.png", create_mask())
    dataset = open_dataset(tmp_path)
    assert survey(dataset).usable_indices == [0]
    np.testing.assert_array_equal(dataset[0].nodata_mask, create_mask() == 2)


def test_survey_mask_digests_depend_on_pixel_positions(tmp_path):
    masks = [create_mask(), create_mask(), create_mask()[:, ::-1]]
    first, second, third = survey(open_dataset(create_dataset_directory(tmp_path, masks)), images=False).mask_digests
    assert first == second != third
