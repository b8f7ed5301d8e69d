"""Images of every dtype, range and channel count, and nodata pixels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import CRF, Appearance, InputError, refine

IMAGE_CONVERTERS = {
    "unit range": lambda image: image / 255.0,
    "standardized": lambda image: (image / 255.0 - 0.45) / 0.225,
    "half floats": lambda image: (image / 255.0).astype(np.float16),
    "signed unit range": lambda image: image / 127.5 - 1,
    "float levels": lambda image: image.astype(np.float32),
    "16 bits": lambda image: image.astype(np.uint16) * 257,
    "12 bits, big-endian": lambda image: (image.astype(np.uint16) * 16).astype(">u2"),
    "signed": lambda image: image.astype(np.int16) * 8 - 1000,
    "8 bits, signed": lambda image: (image.astype(int) - 128).astype(np.int8),
    "far from zero": lambda image: image + 1e9,
    "tiny and signed": lambda image: (image - 99.0) * 1e-9,
    "eight channels": lambda image: np.tile(image, 3)[..., :8],
    "nested lists": lambda image: image.tolist(),
    "Pillow": Image.fromarray,
    "Pillow with a palette": lambda image: Image.fromarray(image).quantize(200),
}


@pytest.mark.parametrize("crf", [None, "psa"])
@pytest.mark.parametrize("variant", IMAGE_CONVERTERS)
def test_refine_accepts_any_image_dtype_and_range(scene, variant, crf):
    assert (
        refine(IMAGE_CONVERTERS[variant](scene.image), probs=scene.probs, crf=crf).labels == scene.truth
    ).mean() >= 0.99


@pytest.mark.parametrize("convert", [lambda image: np.tile(image, 14), lambda image: image * 16.0 / 65535])
def test_auto_settings_handle_many_channels_and_low_contrast(scene, convert):
    assert (refine(convert(scene.image), probs=scene.probs).labels == scene.truth).mean() >= 0.99


def test_refine_accepts_hundreds_of_channels(scene):
    result = refine(np.tile(scene.image, 67), probs=scene.probs, crf=CRF([Appearance(80, 200, 10)]))
    assert (result.labels == scene.truth).mean() >= 0.99


def test_refine_accepts_grayscale_images(scene):
    gray = scene.image[..., 1]
    labels = refine(gray, probs=scene.probs).labels
    assert (labels == scene.truth).mean() >= 0.99
    for variant in (gray[..., None], gray[None], Image.fromarray(gray), Image.fromarray(gray).convert("LA")):
        assert_array_equal(refine(variant, probs=scene.probs).labels, labels)


def test_refine_reads_palette_image_as_colors(scene):
    indexed = Image.fromarray(scene.image).quantize(200)
    assert_array_equal(*(refine(image, probs=scene.probs).probs for image in (indexed, indexed.convert("RGB"))))


def test_refine_reads_fractional_values_as_8_bit_levels(scene):
    dim = scene.image // 2
    rounded, fractional = (refine(image, probs=scene.probs, crf="short-range") for image in (dim, dim + 1e-4))
    assert_allclose(fractional.probs, rounded.probs, atol=1e-3)


@pytest.mark.parametrize("convert", [np.uint8, lambda rgba: rgba / 255, lambda rgba: rgba.astype(np.uint16) * 257])
def test_refine_drops_opaque_alpha_channel(scene, convert):
    rgba = convert(np.dstack([scene.image, np.full((24, 32), 255)]))
    assert_array_equal(refine(rgba, probs=scene.probs).probs, refine(rgba[..., :3], probs=scene.probs).probs)


def test_refine_accepts_color_sigma_per_channel(scene):
    noisy = np.dstack([scene.image, np.random.default_rng(0).integers(0, 256, (24, 32), np.uint8)])
    labels = refine(noisy, probs=scene.probs, crf=CRF([Appearance(50, (5, 5, 5, 1000), 10)])).labels
    assert_array_equal(labels, scene.truth)
    with pytest.raises(InputError, match="color_sigma has 2 values, but the input has 4 channels"):
        refine(noisy, probs=scene.probs, crf=CRF([Appearance(50, (5, 5), 10)]))


@pytest.mark.parametrize("offset", [1e6, -1e6, 1e12])
def test_raw_value_range_is_offset_invariant(scene, offset):
    unshifted, shifted = (
        refine(scene.image + shift, probs=scene.probs, value_range=(0, 255)).labels for shift in (0.0, offset)
    )
    assert (unshifted != shifted).mean() < 0.01


@pytest.mark.parametrize(
    ("scale", "fill", "rows"),
    [(np.uint16(3), 65535, 1), (np.int16(3), -32768, 5), (np.float32(1 / 255), -9999, 5), (np.float32(4), -3.4e38, 5)],
)
def test_refine_ignores_hot_pixels_and_fill_values(scene, scale, fill, rows):
    image = scene.image * scale
    image[:rows, :rows] = fill
    assert (refine(image, probs=scene.probs, crf="irn").labels == scene.truth).mean() >= 0.99


@pytest.mark.parametrize("value", [0, 0.5, 7, -3.5, 1e20, True])
def test_refine_accepts_constant_image(scene, value):
    result = refine(np.full((24, 32, 3), value), probs=scene.probs)
    assert_allclose(result.probs.sum(axis=0), 1, atol=1e-5)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_refine_reports_count_and_index_of_nan_pixels(scene, invalid_value):
    image = scene.image / 255
    image[3:7, 5:10] = invalid_value
    with pytest.raises(InputError, match=r"image has 20 NaN or infinite values, the first at \(3, 5\).*nodata"):
        refine(image, probs=scene.probs)


@pytest.mark.parametrize("crf", [None, "deeplab"])
def test_nodata_pixels_send_no_messages_and_keep_labels(scene, crf):
    nodata_mask = np.zeros((24, 32), bool)
    nodata_mask[4:16, 6:14] = True
    image = scene.image.astype(np.float32)
    expected = refine(image, probs=scene.probs, nodata=nodata_mask, crf=crf)
    assert_array_equal(expected.labels[nodata_mask], scene.rough[nodata_mask])
    assert (expected.labels == scene.truth)[~nodata_mask].mean() > 0.98
    channel_mask = nodata_mask[..., None]
    variants = [
        (np.where(channel_mask, np.nan, image), np.nan),
        (np.where(channel_mask, -9999, image), -9999),
        (np.where(channel_mask, np.float32(-3.4e38), image), -3.4e38),
        (np.where(channel_mask, (255, 0, 255), image), (255, 0, 255)),
        (np.ma.array(np.where(channel_mask, np.nan, image), mask=np.tile(channel_mask, 3)), None),
    ]
    for variant, nodata in variants:
        assert_array_equal(refine(variant, probs=scene.probs, nodata=nodata, crf=expected.crf).probs, expected.probs)
    for fill in (np.nan, -9999, scene.probs[::-1]):
        other = refine(image, probs=np.where(nodata_mask, fill, scene.probs), nodata=nodata_mask, crf=expected.crf)
        assert_allclose(other.probs[:, ~nodata_mask], expected.probs[:, ~nodata_mask], atol=1e-6)


def test_all_nodata_image_keeps_labels(scene):
    assert_array_equal(refine(np.zeros((24, 32)), labels=scene.rough, nodata=0).labels, scene.rough)


def test_unknown_labels_at_nodata_pixels_stay_unknown(scene):
    nodata_mask = np.arange(32) < np.full((24, 1), 3)
    result = refine(scene.image, labels=np.where(nodata_mask, 255, scene.rough), unknown=255, nodata=nodata_mask)
    assert_array_equal(result.labels == 255, nodata_mask)


def test_nan_labels_at_nodata_pixels_add_no_class(scene):
    nodata_mask = np.arange(32) < np.full((24, 1), 3)
    result = refine(scene.image, labels=np.where(nodata_mask, np.nan, scene.rough + 5), nodata=nodata_mask)
    assert result.label_ids.tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "photo.png"}, "crispseg.io"),
        ({"image": None}, "image must be an array of real numbers, but it is None"),
        ({"image": np.zeros((24, 32), complex)}, "complex128"),
        ({"image": np.zeros((0, 32, 3))}, "empty"),
        ({"image": [[1, 2], [3]]}, "cannot be converted"),
        ({"image": np.zeros((24, 32, 2000), np.uint8)}, "2,000 channels"),
        ({"nodata": np.zeros((24, 32), np.uint8)}, "bool mask"),
        ({"nodata": np.zeros((32, 24), bool)}, r"shape \(24, 32\)"),
        ({"nodata": True}, "bool mask"),
        ({"value_range": (1, 0)}, "low < high"),
        ({"value_range": 255}, "low < high"),
    ],
)
def test_refine_refuses_invalid_image_arguments(scene, options, message):
    with pytest.raises(InputError, match=message):
        refine(**{"image": scene.image, "probs": scene.probs, **options})


def test_refine_checks_pixel_limit_before_allocating():
    huge = np.broadcast_to(np.uint8(0), (30000, 30000))
    with pytest.raises(InputError, match=r"900,000,000 pixels.*tiles"):
        refine(huge, labels=huge)
