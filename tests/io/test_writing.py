import sys
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg.io import (
    load_mask,
    open_raster,
    read_mask,
    write_image,
    write_mask,
)
from crispseg.io.writing import get_default_mask_suffix
from crispseg.utils.errors import InputError
from tests.io.helpers import write_geotiff

NOISE = np.random.default_rng(0).integers(0, 255, (40, 40), np.uint8)


@contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` fail, as they do on a full disk."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_failed_write_keeps_file(path, write):
    write()
    expected = path.read_bytes()
    for byte_count in (10, len(expected) // 2, len(expected) - 9, len(expected) - 1):
        with pytest.raises(OSError, match=r"large|incomplete"), limit_file_size(byte_count):
            write()
        assert [file.read_bytes() for file in path.parent.iterdir()] == [expected]


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
class TestFullDisk:
    @pytest.mark.parametrize("suffix", [".png", ".tif", ".npy", ".nii", ".nii.gz", ".nrrd", ".mha"])
    def test_write_mask_keeps_previous_file(self, tmp_path, suffix):
        path = tmp_path / f"mask{suffix}"
        assert_failed_write_keeps_file(path, lambda: write_mask(path, NOISE))

    def test_write_mask_keeps_previous_geotiff(self, tmp_path):
        image, path = open_raster(write_geotiff(tmp_path / "image.tif", NOISE[None])), tmp_path / "output/mask.tif"
        assert_failed_write_keeps_file(path, lambda: write_mask(path, NOISE, like=image))

    @pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif"])
    def test_write_image_keeps_previous_file(self, tmp_path, suffix):
        path = tmp_path / f"overlay{suffix}"
        assert_failed_write_keeps_file(path, lambda: write_image(path, NOISE))


@pytest.mark.parametrize("name", ["mask.png", "mask.tif"])
def test_write_mask_makes_binary_mask_visible(tmp_path, scene, name):
    write_mask(tmp_path / name, scene.truth == 2)
    with Image.open(tmp_path / name) as bitmap:
        brightness = np.asarray(bitmap.convert("L"))
    assert brightness[scene.truth == 2].min() > 100
    assert not brightness[scene.truth != 2].any()
    assert_array_equal(read_mask(tmp_path / name), scene.truth == 2)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".npy", ".nii", ".nii.gz", ".nrrd", ".mha"])
@given(data=st.data())
def test_write_mask_round_trips_ids(tmp_path_factory, suffix, data):
    is_2d = suffix == ".png"
    low, high = data.draw(st.sampled_from([(0, 255), (0, 65535)] + ([] if is_2d else [(-1, 5), (0, 100_000)])))
    shapes = array_shapes(min_dims=2, max_dims=2 if is_2d else 3, min_side=2)
    ids = data.draw(arrays(np.int64, shapes, elements=st.integers(low, high)))
    path = tmp_path_factory.getbasetemp() / f"ids{suffix}"
    write_mask(path, ids)
    assert_array_equal(read_mask(path), ids)


def test_write_mask_uses_provided_colors(tmp_path, scene):
    write_mask(tmp_path / "a.png", scene.truth, {2: (1, 2, 3)})
    assert load_mask(tmp_path / "a.png").palette[2].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "ids", "message"),
    [
        ("a.jpg", np.zeros((2, 2), int), "kept exactly"),
        ("a.png", np.zeros((2, 2, 2), int), "volume"),
        ("a.png", np.full((2, 2), -1), "0 to 65535"),
        ("a.png", np.full((2, 2), 0.5), "argmax"),
    ],
)
def test_write_mask_keeps_previous_file_on_invalid_ids(tmp_path, name, ids, message):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(InputError, match=message):
        write_mask(tmp_path / name, ids)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.JPG", ".png"),
        ("a.tiff", ".tif"),
        ("a.nii.gz", ".nii.gz"),
        ("a.mhd", ".mha"),
        ("a.dcm", ".nrrd"),
        ("map.jpg", ".tif"),
    ],
)
def test_get_default_mask_suffix_keeps_geometry(tmp_path, name, expected):
    (tmp_path / "map.jgw").touch()
    assert get_default_mask_suffix(tmp_path / name) == expected
