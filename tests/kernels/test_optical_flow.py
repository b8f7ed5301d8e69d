import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from crispseg.kernels.optical_flow import average_cells
from crispseg.refinement.video.motion import build_pyramid, estimate_flow, estimate_motion
from tests.refinement.video.clips import create_texture


@pytest.mark.parametrize("cell_size", [1, 2, 5])
def test_average_cells_matches_numpy(cell_size):
    colors, out = create_texture((13, 17), 0), np.empty((-(-13 // cell_size), -(-17 // cell_size)), np.float32)
    average_cells(colors, cell_size, out)
    padded = np.pad(colors.mean(axis=2), [(0, -13 % cell_size), (0, -17 % cell_size)], "edge")
    np.testing.assert_allclose(out, padded.reshape(len(out), cell_size, -1, cell_size).mean(axis=(1, 3)), rtol=1e-6)


@pytest.mark.parametrize(("shift", "angle"), [((0, 0), 0), ((0.4, -1.3), 0), ((-7, 12), 0), ((2, 1), 0.04)])
def test_flow_is_as_accurate_as_opencv_dense_inverse_search(shift, angle):
    cv2 = pytest.importorskip("cv2")
    scene, grid = create_texture((160, 200), 0)[..., 0].astype(float), np.indices((120, 160)) + 20.0
    expected = np.reshape(shift, (2, 1, 1)) + angle * np.stack([grid[1] - 100, 80 - grid[0]])
    source, target = (np.rint(map_coordinates(scene, points)).astype(np.uint8) for points in (grid + expected, grid))
    flow = estimate_flow(*(build_pyramid(np.dstack([gray] * 3)) for gray in (source, target)))
    reference = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(source, target, None)[..., ::-1]
    error, reference_error = (
        np.linalg.norm(values - np.moveaxis(expected, 0, -1), axis=-1)[20:-20, 20:-20].mean()
        for values in (flow, reference)
    )
    assert error < reference_error + 0.05


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (7, 3), (17, 700)])
def test_tiny_and_narrow_frames_have_finite_motion(shape):
    pyramids = [build_pyramid(np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)) for seed in (0, 1)]
    assert np.isfinite(estimate_motion(*pyramids).flows).all()
