import numpy as np
from numpy.testing import assert_array_equal

from crispseg.io import convert_to_rgb, create_default_palette, overlay


def test_create_default_palette_has_distinct_colors():
    assert len(np.unique(create_default_palette(4096), axis=0)) == 4096


def test_convert_to_rgb_accepts_any_dtype(scene):
    assert_array_equal(convert_to_rgb(scene.image / 255), scene.image)
    assert_array_equal(convert_to_rgb(np.tile(scene.image, 3)), scene.image)
    stretched = convert_to_rgb(scene.image[..., 1].astype(np.int16) * 8 - 1000)
    assert (stretched.shape, stretched.min(), stretched.max()) == ((24, 32, 3), 0, 255)
    assert not convert_to_rgb(np.full((2, 2), np.nan)).any()


def test_overlay_tints_outlines_and_skips_clear_ids(scene):
    bitmap = overlay(np.zeros((24, 32)), scene.truth, [(9, 9, 9), (200, 0, 0), (0, 100, 0)], clear=[0])
    assert [bitmap[12, x].tolist() for x in (0, 10, 12, 21)] == [[0, 0, 0], [200, 0, 0], [100, 0, 0], [0, 50, 0]]
