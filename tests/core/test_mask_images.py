import numpy as np
import pytest

from crispseg.core.mask_images import is_cutout, select_gray_channel
from tests.core.helpers import create_disc, create_image, create_instance_scene

IMAGE, TRUTH, MASKS = create_instance_scene()
ALPHA = (TRUTH > 0) * np.uint8(255)


@pytest.mark.parametrize("image", [None, IMAGE])
@pytest.mark.parametrize("colors", [IMAGE, np.zeros_like(IMAGE), ALPHA, np.dstack([ALPHA] * 3)])
def test_cutout_is_recognized_with_and_without_its_image(colors, image):
    assert is_cutout(np.dstack([colors, ALPHA]), image)


def test_cutout_of_a_tiny_object_is_recognized():
    truth = create_disc((400, 600), (201, 303), 2)
    image = create_image(truth)
    assert is_cutout(np.dstack([image, truth * np.uint8(255)]), image)


def test_color_mask_with_a_transparent_background_is_not_a_cutout():
    assert not is_cutout(np.dstack([np.eye(4, 3, -1, np.uint8)[TRUTH] * 255, ALPHA]))


def test_disjoint_planes_are_not_a_cutout():
    assert not is_cutout(np.dstack([*MASKS, create_disc(TRUTH.shape, (50, 85), 6)]) * np.uint8(255), IMAGE)


def test_gray_channel_needs_equal_colors_and_an_opaque_alpha_channel():
    opaque = np.full_like(ALPHA, 255)
    for channels in ([ALPHA] * 3, [ALPHA] * 3 + [opaque], [ALPHA, opaque]):
        assert np.array_equal(select_gray_channel(np.dstack(channels)), ALPHA)
    for channels in ([ALPHA] * 2, [ALPHA, ALPHA, opaque], [ALPHA] * 3 + [~ALPHA]):
        assert select_gray_channel(np.dstack(channels)) is None
