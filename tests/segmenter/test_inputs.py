import numpy as np
import pytest
import torch
from PIL import Image

from crispseg.segmenter import Preprocessing
from crispseg.utils.errors import InputError
from tests.training.helpers import (
    create_color_segmenter,
    create_sample,
)

IMAGE, MASK = create_sample(0, (37, 53))


@pytest.mark.parametrize(
    "image",
    [
        IMAGE / 255,
        IMAGE.astype(np.float32),
        torch.from_numpy(IMAGE.copy()).float(),
        IMAGE.astype(np.int64),
        IMAGE.astype(np.uint16) * 257,
        (IMAGE * (4095 / 255)).astype(np.uint16),
        np.dstack([IMAGE, np.full(MASK.shape, 255, np.uint8)]),
        np.asfortranarray(IMAGE),
        IMAGE[::-1].copy()[::-1],
        Image.fromarray(IMAGE),
        torch.from_numpy(IMAGE.copy()),
    ],
)
def test_logits_are_independent_of_image_type(image):
    before = np.asarray(image).copy()
    np.testing.assert_allclose(
        create_color_segmenter().logits(image), create_color_segmenter().logits(IMAGE), atol=0.02
    )
    np.testing.assert_array_equal(np.asarray(image), before)


def test_predict_accepts_grayscale_and_palette_images():
    gray = IMAGE[..., 0]
    np.testing.assert_array_equal(
        create_color_segmenter().logits(gray), create_color_segmenter().logits(np.dstack([gray] * 3))
    )
    np.testing.assert_array_equal(create_color_segmenter().predict(Image.fromarray(IMAGE).quantize(16)), MASK)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (IMAGE.transpose(2, 0, 1), "channels last"),
        (np.tile(IMAGE, 3), "9 channels"),
        ((IMAGE / 255 - 0.45) / 0.225, "standardized"),
        ("photo.jpg", "read_image"),
        (IMAGE[:0], "shape"),
    ],
)
def test_predict_rejects_invalid_images(image, message):
    with pytest.raises(InputError, match=message):
        create_color_segmenter().predict(image)


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0], np.broadcast_to(IMAGE[::-1], IMAGE.shape)])
def test_uint8_resize_matches_float_resize(image):
    preprocessing = Preprocessing(max_side=20)
    torch.testing.assert_close(
        preprocessing.to_tensor(image, 3), preprocessing.to_tensor(image / 255, 3), atol=1 / 255, rtol=0
    )


def test_float_image_with_highlights_keeps_unit_range():
    image = IMAGE / 255
    image[0, 0] = 1.6
    assert (create_color_segmenter().predict(image) == MASK).mean() > 0.99
