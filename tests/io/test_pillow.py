import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from crispseg.io import open_raster, read_image, write_image
from crispseg.utils.errors import InputError


def create_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def test_read_image_preserves_pngsuite_channels_and_depth(real_data):
    files = sorted((real_data / "forms/pngsuite").glob("*.png"))
    assert len(files) == 39
    for path in files:
        image, header = read_image(path), open_raster(path)
        channels = {"0": 1, "2": 3, "3": 3, "4": 2, "6": 4}[path.name[4]] + path.name.startswith("tb")
        assert np.atleast_3d(image).shape == (32, 32, channels), path
        assert image.dtype == (np.uint16 if path.stem.endswith("16") else np.uint8), path
        assert (header.pixels.shape, header.pixels.dtype) == (image.shape, image.dtype)
        if path.name.startswith("basi"):
            assert_array_equal(image, read_image(path.with_name(path.name.replace("basi", "basn"))))
        with Image.open(path) as bitmap:
            top_bits = np.asarray(bitmap) >> 8 if bitmap.mode == "I;16" else np.asarray(bitmap.convert("RGB"))
        actual = np.atleast_3d(image >> 8 if image.dtype == np.uint16 else image)
        assert_array_equal(actual[..., 0], np.atleast_3d(top_bits)[..., 0], path.name)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_write_image_round_trips_16_bits(tmp_path, channels, suffix):
    image = np.random.default_rng(0).integers(0, 65536, (5, 7, channels), np.uint16).squeeze()
    write_image(tmp_path / f"a{suffix}", image)
    assert_array_equal(read_image(tmp_path / f"a{suffix}"), image, strict=True)


def test_read_image_keeps_16_bit_jp2_and_rejects_16_bit_ppm(tmp_path):
    image = np.random.default_rng(0).integers(0, 65536, (40, 48, 3), np.uint16)
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(image, reversible=True))
    assert_array_equal(read_image(tmp_path / "a.jp2"), image, strict=True)
    (tmp_path / "a.ppm").write_bytes(b"P6 48 40 65535\n" + image.astype(">u2").tobytes())
    with pytest.raises(InputError, match="more than 8 bits"):
        read_image(tmp_path / "a.ppm")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_read_image_applies_exif_orientation(tmp_path, scene, orientation, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(scene.image).save(path, exif=create_exif(orientation))
    with Image.open(path) as bitmap:
        expected = np.asarray(ImageOps.exif_transpose(bitmap))
    assert_array_equal(read_image(path), expected)
    assert open_raster(path).shape == expected.shape[:2]


def test_read_image_orients_real_photos(real_data):
    upright, *rotated_images = (read_image(real_data / f"forms/exif_rotated/Landscape_{n}.jpg") for n in (1, 3, 6))
    for image in rotated_images:
        mirrored = [np.abs(np.flip(image, axes).astype(np.int16) - upright).mean() for axes in [(), 0, 1, (0, 1)]]
        assert np.argmin(mirrored) == 0


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_read_image_converts_cmyk_to_rgb(tmp_path, scene, name):
    Image.fromarray(scene.image).convert("CMYK").save(tmp_path / name, **({"quality": 100} if "jpg" in name else {}))
    assert np.abs(read_image(tmp_path / name).astype(int) - scene.image).max() <= 3


def test_read_image_accepts_bytes(scene):
    assert_array_equal(read_image(bytes(imagecodecs.png_encode(scene.image))), scene.image)


def test_read_image_accepts_mpo_and_rejects_animation(tmp_path, scene):
    frames = {"save_all": True, "append_images": [Image.fromarray(255 - scene.image)]}
    Image.fromarray(scene.image).save(tmp_path / "a.jpg", "MPO", quality=100, subsampling=0, **frames)
    assert np.abs(read_image(tmp_path / "a.jpg").astype(int) - scene.image).max() < 6
    Image.fromarray(scene.image).save(tmp_path / "a.gif", **frames)
    with pytest.raises(InputError, match="animation"):
        read_image(tmp_path / "a.gif")


def test_open_raster_rejects_oversized_bitmap_from_header(tmp_path):
    data = bytearray(imagecodecs.png_encode(np.zeros((2, 2), np.uint8)))
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(InputError, match=r"900,000,000 pixels.*TIFF"):
        open_raster(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("mode", "options"), [("L", {}), ("RGB", {}), ("RGB", {"progressive": True}), ("RGB", {"keep_rgb": True})]
)
def test_read_image_matches_pillow_and_rejects_truncated_jpeg(scene, tmp_path, mode, options):
    path = tmp_path / "photo.jpg"
    Image.fromarray(scene.image).convert(mode).save(path, **options)
    data = path.read_bytes()
    assert np.array_equal(read_image(data), np.asarray(Image.open(path)))
    assert np.array_equal(read_image(data + b"a phone's own notes"), read_image(data))
    with pytest.raises(InputError, match="truncated"):
        read_image(data[:-40])
