import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg.io import read_image, write_image, write_mask
from crispseg.utils.errors import InputError


@pytest.mark.parametrize("format", ["BMP", "PPM", "TIFF", "PNG"])
def test_read_image_detects_format_by_signature(tmp_path, scene, format):
    Image.fromarray(scene.image).save(tmp_path / "wrong name ü.JPG", format)
    assert_array_equal(read_image(tmp_path / "wrong name ü.JPG"), scene.image)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".npy", ".npz", ".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.6])
def test_read_image_reports_truncated_file(tmp_path, suffix, retained_fraction):
    path, values = tmp_path / f"partial{suffix}", np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    {".jpg": write_image, ".npz": np.savez}.get(suffix, write_mask)(path, values)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * retained_fraction)])
    with pytest.raises(InputError, match="partial"):
        read_image(path)


def test_read_image_reports_unreadable_path(tmp_path):
    (tmp_path / "page.png").write_text("<html>Not found</html>")
    for name, message in [("page.png", "not in a format"), ("gone.png", "no file"), (".", "Cannot read")]:
        with pytest.raises(InputError, match=message):
            read_image(tmp_path / name)
