"""The tracer, compared with the rasterizers that its conventions name."""

from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw
from scipy import ndimage

from crispseg import InputError
from crispseg.data.formats.rasterization import fill_polygon
from crispseg.io.polygons import Convention, join_rings, trace_polygons

CONVENTIONS = get_args(Convention)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def rasterize_polygons(polygons, shape, convention):
    mask = np.zeros(shape, np.uint8)
    for ring in (polygon.to_ring() for polygon in polygons):
        if convention == "center":
            fill_polygon(mask, ring, 1)
        elif convention == "coco":
            coco = pytest.importorskip("pycocotools.mask")
            mask |= coco.decode(coco.frPyObjects([ring.ravel().tolist()], *shape))[..., 0]
        elif convention == "opencv":
            pytest.importorskip("cv2").fillPoly(mask, [ring.astype(np.int32)], 1)
        else:
            canvas = Image.new("1", shape[::-1])
            ImageDraw.Draw(canvas).polygon(ring.ravel().tolist(), outline=1, fill=1)
            mask |= np.asarray(canvas)
    return mask > 0


def create_blobs(seed, sigma, size):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(size, size + 7)), sigma) > 0


def count_vertices(polygons):
    return sum(len(ring) for polygon in polygons for ring in (polygon.exterior, *polygon.holes))


@pytest.mark.parametrize("convention", ["center", "coco", "opencv"])
@pytest.mark.parametrize("sigma", [0, 1, 4])
def test_zero_tolerance_is_lossless(convention, sigma):
    for seed in range(5):
        mask = create_blobs(seed, sigma, 16 + 16 * sigma)
        polygons = trace_polygons(mask, tolerance=0, convention=convention)
        assert_array_equal(rasterize_polygons(polygons, mask.shape, convention), mask)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("sigma", [1, 3, 12, 30])
def test_default_tolerance_keeps_iou(convention, sigma):
    for seed in range(3):
        mask = create_blobs(seed, sigma, 10 * sigma + 20)
        actual = rasterize_polygons(trace_polygons(mask, convention=convention), mask.shape, convention)
        assert (actual & mask).sum() / (actual | mask).sum() >= 0.99


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("tolerance", [1, 3])
def test_tolerance_bounds_error_and_reduces_vertices(convention, tolerance):
    mask = create_blobs(0, 15, 200)
    polygons = trace_polygons(mask, tolerance=tolerance, convention=convention)
    is_wrong = rasterize_polygons(polygons, mask.shape, convention) != mask
    depths = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1] + ndimage.distance_transform_edt(~mask)
    assert depths[is_wrong].max() <= tolerance + 1
    assert count_vertices(polygons) < count_vertices(trace_polygons(mask, tolerance=0, convention=convention)) / 2


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_large_tolerance_keeps_holes_and_parts(convention):
    mask = np.zeros((40, 60), bool)
    mask[2:38, 2:38], mask[10:30, 10:30], mask[18:22, 18:22], mask[5, 50], mask[10:30, 55] = True, False, 1, 1, 1
    polygons = trace_polygons(mask, tolerance=100, convention=convention)
    assert [len(polygon.holes) for polygon in polygons] == [1, 0, 0, 0]
    actual = rasterize_polygons(polygons, mask.shape, convention)
    assert ndimage.label(actual, np.ones((3, 3)))[1] == 4
    assert not actual[13:16, 13:16].any()


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_rectangle_has_four_vertices(convention):
    (polygon,) = trace_polygons(np.ones((30, 50), bool), origin=(4, 2), convention=convention)
    expected = np.zeros((40, 60), bool)
    expected[2:32, 4:54] = True
    assert len(polygon.exterior) == 4
    assert_array_equal(rasterize_polygons([polygon], expected.shape, convention), expected)


def test_joined_parts_cover_no_background():
    mask = create_blobs(1, 2, 50)
    rings = [ring for polygon in trace_polygons(mask, tolerance=0) for ring in (polygon.exterior, *polygon.holes)]
    actual = np.zeros(mask.shape, bool)
    fill_polygon(actual, join_rings(rings), True)
    assert_array_equal(actual, mask)


@pytest.mark.parametrize("shape", [(0, 0), (3, 4)])
def test_empty_mask_has_no_polygons(shape):
    assert trace_polygons(np.zeros(shape, bool)) == []


@pytest.mark.parametrize("tolerance", [-1, np.nan, np.inf, "1"])
def test_invalid_tolerance_is_rejected(tolerance):
    with pytest.raises(InputError, match="tolerance="):
        trace_polygons(np.ones((2, 2), bool), tolerance=tolerance)
