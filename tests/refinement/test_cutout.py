import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from skimage import data

from benchmarks.composites import create_composite, create_rough_mask
from crispseg import InputError, blur_background, create_cutout, estimate_alpha
from crispseg.cli.app import main

PHOTOS = [Image.fromarray(photo) for photo in (data.coffee(), data.chelsea(), data.astronaut())]
RED, GREEN = np.array([220, 40, 30]), np.array([20, 200, 90])


@pytest.fixture(scope="module")
def disk():
    """A red disk with a blurred edge on green, its alpha, and its binary mask."""
    y, x = np.indices((120, 160))
    alpha = np.clip((46 - np.hypot(y - 60, x - 80)) / 4 + 0.5, 0, 1).astype(np.float32)
    return np.rint(GREEN + alpha[..., None] * (RED - GREEN)).astype(np.uint8), alpha, alpha > 0.5


@pytest.mark.parametrize("shape", [(360, 480), (721, 963)], ids=["one level", "two levels"])
@pytest.mark.parametrize("edge", ["sharp", "blurred", "hair"])
def test_estimate_alpha_halves_mask_error(edge, shape):
    image, alpha, _ = create_composite(PHOTOS, shape, edge, seed=0)
    mask = create_rough_mask(alpha, 4)
    assert np.abs(estimate_alpha(image, mask) - alpha).sum() < 0.5 * np.abs(mask - alpha).sum()


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask.astype(np.int64),
        lambda mask: mask * np.uint8(255),
        lambda mask: mask * np.uint8(15),
        lambda mask: mask[None, None] * 255.0,
        lambda mask: np.dstack([mask * np.uint8(255)] * 3),
        lambda mask: np.dstack([np.full((*mask.shape, 3), 7), mask * 255]).astype(np.uint8),
        Image.fromarray,
    ],
)
def test_estimate_alpha_ignores_mask_encoding(disk, encode):
    image, _, mask = disk
    assert_array_equal(estimate_alpha(image, encode(mask)), estimate_alpha(image, mask))


@pytest.mark.parametrize(
    "encode", [lambda image: image / 255, lambda image: image.transpose(2, 0, 1), lambda image: image * np.uint16(257)]
)
def test_create_cutout_ignores_image_encoding(disk, encode):
    image, _, mask = disk
    assert_array_equal(create_cutout(encode(image), mask), create_cutout(image, mask))


def test_estimate_alpha_accepts_coarse_soft_and_gray_inputs(disk):
    image, alpha, mask = disk
    for estimate in (
        estimate_alpha(image, mask[2::4, 2::4]),
        estimate_alpha(image, ndimage.gaussian_filter(alpha, 2)),
        estimate_alpha(image[..., 0], mask),
    ):
        assert np.abs(estimate - alpha).sum() < 0.5 * np.abs(mask - alpha).sum()


def test_estimate_alpha_solves_only_gray_pixels_of_trimap(disk):
    image, alpha, mask = disk
    trimap = 128 * ndimage.binary_dilation(mask, iterations=12) + 127 * ndimage.binary_erosion(mask, iterations=4)
    estimate = estimate_alpha(image, trimap.astype(np.uint8))
    assert_array_equal(estimate[trimap != 128], trimap[trimap != 128] / 255)
    assert np.abs(estimate - alpha).sum() < 0.5 * np.abs(mask - alpha).sum()


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (40, 50)])
@pytest.mark.parametrize("value", [False, True])
def test_constant_mask_gives_constant_alpha(shape, value):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    assert (create_cutout(image, np.full(shape, value))[..., 3] == 255 * value).all()
    assert blur_background(image, np.full(shape, value)).shape == image.shape


def test_create_cutout_has_no_halo_and_hides_background(disk):
    image, _, mask = disk
    cutout = create_cutout(image, mask)
    assert_allclose(cutout[cutout[..., 3] > 50, :3].mean(axis=0), RED, atol=2)
    assert cutout[cutout[..., 3] > 50, 1].max() < RED[1] + 40 < image[cutout[..., 3] > 50, 1].max() - 60
    assert not cutout[cutout[..., 3] == 0].any()


def test_create_cutout_keeps_image_transparency(disk):
    image, _, mask = disk
    opacity = np.where(np.arange(160) < 80, 0, 255) * np.ones((120, 1))
    cutout = create_cutout(np.dstack([image, opacity]).astype(np.uint8), mask)
    assert (cutout[:, :80, 3].max(), cutout[60, 90, 3]) == (0, 255)


def test_blur_background_keeps_object_and_does_not_bleed(disk):
    image, alpha, mask = disk
    noise = np.random.default_rng(0).integers(-15, 16, image.shape)
    noisy = (image + noise).astype(np.uint8)
    blurred = blur_background(noisy, mask, radius=12)
    inside, outside = (ndimage.binary_erosion(alpha == value, iterations=5) for value in (1, 0))
    assert_array_equal(blurred[inside], noisy[inside])
    assert np.abs(blurred[outside] - GREEN).max() < 7


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (np.arange(120 * 160).reshape(120, 160) % 3, {}, "class ids"),
        (np.full((120, 160), -4.0), {}, "sigmoid"),
        (np.full((120, 160), np.nan), {}, "opacities"),
        (np.zeros((5, 120, 160)), {}, "one object's plane"),
        (np.zeros((120, 160)), {"max_boundary_error": -1}, "positive number"),
    ],
)
def test_estimate_alpha_refuses_invalid_arguments(disk, mask, options, message):
    with pytest.raises(InputError, match=message):
        estimate_alpha(disk[0], mask, **options)


def test_cutout_command_writes_outputs_and_protects_user_files(disk, tmp_path, monkeypatch):
    image, _, mask = disk
    monkeypatch.chdir(tmp_path)
    Image.fromarray(image).save("photo.png")
    Image.fromarray(mask).save("mask.png")
    assert main(["cutout", "photo.png", "--mask", "mask.png", "--alpha", "alpha.png"]) == 0
    assert_array_equal(Image.open("photo-cutout.png"), create_cutout(image, mask))
    assert_array_equal(Image.open("alpha.png"), create_cutout(image, mask)[..., 3])
    assert main(["cutout", "photo.png", "--mask", "photo-cutout.png", "--radius", "5", "-o", "blurred.jpg"]) == 0
    assert main(["cutout", "photo.png", "--mask", "mask.png", "-o", "no-alpha.jpg"]) == 1

    Image.fromarray(image).save("photo-cutout.png")
    assert main(["cutout", "photo.png", "--mask", "mask.png"]) == 1
    assert_array_equal(Image.open("photo-cutout.png"), image)


def test_letterbox_places_a_square_mask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, mask = np.full((40, 80, 3), 90, np.uint8), np.zeros((80, 80), np.uint8)
    mask[28:52, 20:60] = 255
    assert estimate_alpha(image, mask, letterbox="center")[:, 40].round().sum() == 24
    Image.fromarray(image).save("photo.png")
    Image.fromarray(mask).save("mask.png")
    assert not main(["cutout", "photo.png", "--mask", "mask.png", "--letterbox", "stretch", "--no-check-alignment"])
    assert (np.array(Image.open("photo-cutout.png"))[:, 40, 3] > 127).sum() == 12
