import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from crispseg.io import Raster, open_raster
from crispseg.io.alignment import align_mask
from crispseg.utils.errors import InputError
from tests.io.helpers import compute_iou, create_sample, refine_to_array, write_photo

IMAGE, TRUTH, LOGITS = create_sample((96, 128), (30, 40), 22)


def orient_array(values, orientation):
    return np.asarray(Raster.from_array(values, "array").apply_orientation(orientation).pixels)


def resize_logits(logits, shape):
    return np.asarray(Image.fromarray(logits).resize(shape[::-1], Image.BILINEAR))


@pytest.mark.parametrize("frame", ["stored", "displayed"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_align_mask_infers_frame(tmp_path, orientation, frame):
    image, expected = open_raster(write_photo(tmp_path / "a.jpg", IMAGE, orientation)), orient_array(TRUTH, orientation)
    mask = Raster.from_array(TRUTH if frame == "stored" else expected, "mask")
    assert_array_equal(np.asarray(align_mask(mask, image).pixels), expected)


@pytest.mark.parametrize("frame", ["stored", "displayed"])
@pytest.mark.parametrize(("orientation", "label_axis"), [(3, 0), (6, 0), (8, -1)])
def test_refine_file_infers_frame_of_square_scores(tmp_path, orientation, label_axis, frame):
    plane = resize_logits(LOGITS if frame == "stored" else orient_array(LOGITS, orientation), (32, 32))
    np.save(tmp_path / "a.npy", np.stack([-plane, plane], label_axis))
    labels = refine_to_array(write_photo(tmp_path / "a.jpg", IMAGE, orientation), logits=tmp_path / "a.npy")
    assert compute_iou(labels == 1, orient_array(TRUTH, orientation)) > 0.95


@pytest.mark.parametrize("letterbox", [None, "top-left"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_refine_file_removes_letterbox_in_stored_frame(tmp_path, orientation, letterbox):
    np.save(tmp_path / "a.npy", np.pad(resize_logits(LOGITS, (48, 64)), ((0, 16), (0, 0)), constant_values=-6))
    image_path = write_photo(tmp_path / "a.jpg", IMAGE, orientation)
    labels = refine_to_array(image_path, logits=tmp_path / "a.npy", letterbox=letterbox)
    assert compute_iou(labels == 1, orient_array(TRUTH, orientation)) > 0.95


def test_refine_file_requires_option_without_edge_evidence(tmp_path):
    image_path = write_photo(tmp_path / "a.jpg", 0 * IMAGE, 3)
    np.save(tmp_path / "a.npy", LOGITS)
    with pytest.raises(InputError, match="score_orientation=stored"):
        refine_to_array(image_path, logits=tmp_path / "a.npy")
    for frame, expected in (("stored", TRUTH[::-1, ::-1]), ("displayed", TRUTH)):
        labels = refine_to_array(image_path, logits=tmp_path / "a.npy", score_orientation=frame, crf="none")
        assert_array_equal(labels, expected)


def test_align_mask_accepts_empty_mask(tmp_path):
    mask = Raster.from_array(np.zeros_like(TRUTH), "mask")
    assert align_mask(mask, open_raster(write_photo(tmp_path / "a.jpg", IMAGE, 3))) is mask
