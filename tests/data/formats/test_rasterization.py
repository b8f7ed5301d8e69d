import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import points_in_poly

from crispseg.data.formats.rasterization import fill_polygon, paste_patch, rasterize_contour


@given(st.integers(0, 1000), st.integers(3, 9))
def test_fill_polygon_matches_point_in_polygon(seed, corners):
    points = np.random.default_rng(seed).uniform(-6, 30, (corners, 2))
    mask = np.zeros((17, 23), np.uint8)
    fill_polygon(mask, points, 1)
    centers = np.argwhere(np.ones_like(mask))[:, ::-1] + 0.5
    np.testing.assert_array_equal(mask.ravel(), points_in_poly(centers, points))


@given(st.integers(0, 1000), st.integers(3, 9))
def test_rasterize_contour_matches_opencv(seed, vertex_count):
    vertices = np.random.default_rng(seed).integers(0, (41, 31), (vertex_count, 2))
    actual, expected = np.zeros((2, 31, 41), np.uint8)
    paste_patch(actual, *rasterize_contour(vertices), 1)
    cv2.fillPoly(expected, [vertices.astype(np.int32)], 1)
    np.testing.assert_array_equal(actual, expected)
