import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from crispseg.core.detections import Region
from crispseg.data.formats.coco_rle import decode_region, decode_segmentations, encode_region, paint_runs


@given(st.integers(0, 1000), st.sampled_from([0, 0.002, 0.5, 0.998, 1]), st.integers(1, 90))
def test_paint_runs_matches_pycocotools(seed, density, height):
    expected = np.asfortranarray(np.random.default_rng(seed).random((height, 70)) < density)
    painted = np.zeros(expected.size, np.uint8)
    paint_runs(painted, decode_segmentations([coco_mask.encode(expected)], height, 70)[0], 1)
    np.testing.assert_array_equal(painted, expected.ravel("F"))


@given(st.integers(0, 1000), st.sampled_from([0, 0.0005, 0.5, 0.998, 1]), st.integers(1, 90))
def test_encode_region_matches_pycocotools(seed, density, height):
    mask = np.asfortranarray(np.random.default_rng(seed).random((height, 70)) < density)
    region = Region.from_mask(mask)
    assert encode_region(region, mask.shape)["counts"] == coco_mask.encode(mask)["counts"].decode()
    decoded = decode_region(encode_region(region, mask.shape, compressed=False), mask.shape)
    np.testing.assert_array_equal(decoded.mask, region.mask)
    assert decoded.window == region.window or not mask.any()
