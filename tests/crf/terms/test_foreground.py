"""The masks that are estimated from bounding boxes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crispseg import Detections, box_foregrounds


def draw_cross(shape, dtype, channel_count, seed=0):
    """Return an image of a cross, which an ellipse fits poorly, and its mask."""
    rng = np.random.default_rng(seed)
    offsets = np.abs([(index + 0.5) / size - 0.5 for index, size in zip(np.indices(shape), shape, strict=True)])
    mask = (offsets.max(0) < 0.3) & (offsets.min(0) < 0.12)
    image = np.where(mask[..., None], 170, 60) + rng.integers(-12, 13, (*shape, channel_count))
    return (image * (1 if dtype == np.uint8 else 100)).astype(dtype), mask


@pytest.mark.parametrize(
    ("shape", "dtype", "channel_count"),
    [
        ((60, 80), np.uint8, 3),
        ((60, 80), np.uint16, 1),
        ((50, 50), np.float32, 12),
        ((700, 500), np.uint8, 3),
        ((30, 30, 20), np.int16, 1),
    ],
)
def test_foreground_matches_object(shape, dtype, channel_count):
    image, mask = draw_cross(shape, dtype, channel_count)
    actual = box_foregrounds(image, Detections(Detections(None, [1], None, [mask]).boxes, [1])).masks[0]
    assert (actual & mask).sum() / (actual | mask).sum() > 0.95


@given(st.lists(st.floats(-20, 50), min_size=4, max_size=4), st.booleans())
def test_foreground_lies_inside_box(corners, flat):
    box = np.sort(np.reshape(corners, (2, 2)), axis=0).ravel()
    image = draw_cross((24, 32), np.uint8, 3)[0] * (not flat)
    mask = box_foregrounds(image, Detections([box, [2, 2, 22, 22]], [1, 1])).masks
    y, x = np.nonzero(mask[0])
    assert ((x + 1 > box[0]) & (x < box[2]) & (y + 1 > box[1]) & (y < box[3])).all()
    assert mask[1].sum() > 40
