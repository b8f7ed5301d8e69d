import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import crispseg
from crispseg.io.inputs import read_image_arguments, read_refine_arguments
from crispseg.io.saved_scores import write_scores
from crispseg.utils.errors import InputError
from tests.io.helpers import compute_iou, create_sample, refine_to_array, write_geotiff

IMAGE, TRUTH, LOGITS = create_sample()


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "image.png")
    return tmp_path / "image.png"


def test_read_refine_arguments_reproduces_refine_file(tmp_path):
    bands = IMAGE.transpose(2, 0, 1).astype(np.float32)
    bands[0, 30:, 50:] = -9999
    image_path = write_geotiff(tmp_path / "image.tif", bands, nodata=-9999)
    np.save(tmp_path / "a.npy", np.roll(LOGITS, 2, axis=1)[::2, ::2])
    arguments = read_refine_arguments(image_path, "logits", tmp_path / "a.npy")
    assert_array_equal(arguments["nodata"], bands[0] < 0)
    assert_array_equal(read_image_arguments(image_path)["nodata"], bands[0] < 0)
    expected = np.where(bands[0] < 0, 255, crispseg.refine(**arguments).labels)
    assert_array_equal(refine_to_array(image_path, logits=tmp_path / "a.npy"), expected)


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("letterbox", [None, "center", (0, 4, 32, 28)])
@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_refine_file_removes_letterbox(image_path, kind, letterbox, tile):
    logits = np.pad(LOGITS.reshape(24, 2, 32, 2).mean(axis=(1, 3)), ((4, 4), (0, 0)), constant_values=-6)
    np.save(image_path.with_name("a.npy"), logits if kind == "logits" else logits > 0)
    labels = refine_to_array(image_path, **{kind: image_path.with_name("a.npy")}, letterbox=letterbox, tile=tile)
    assert compute_iou(labels == 1, TRUTH) > 0.95


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_refine_file_downsamples_larger_scores(image_path, kind, tile):
    logits = LOGITS.repeat(3, 0).repeat(3, 1)
    np.save(image_path.with_name("a.npy"), np.stack([-logits, logits]) if kind == "logits" else logits > 0)
    labels = refine_to_array(image_path, **{kind: image_path.with_name("a.npy")}, tile=tile)
    assert compute_iou(labels == 1, TRUTH) > 0.95


@pytest.mark.parametrize("kind", ["probs", "labels"])
def test_refine_file_reads_cutout_array(image_path, kind):
    np.save(image_path.with_name("a.npy"), np.dstack([IMAGE, (255 / (1 + np.exp(-LOGITS))).astype(np.uint8)]))
    labels = refine_to_array(image_path, **{kind: image_path.with_name("a.npy")})
    assert len(np.unique(labels)) == 2
    assert compute_iou(labels > 0, TRUTH) > 0.95


class TestSavedScores:
    @pytest.fixture
    def arguments(self):
        detections = crispseg.Detections([[9, 5, 35, 31], [1, 1, 9, 9]], [1, 1], [0.9, 0.2], [TRUTH, None])
        guide = np.random.default_rng(0).normal(size=(2, 48, 64)).astype(np.float16)
        logits = np.roll(np.stack([-LOGITS, LOGITS]), 2, axis=2)[:, ::2, ::2].astype(np.float16) / 8
        options = {"spacing": (0.5, 0.5), "value_range": (10, 200), "letterbox": "stretch", "label_axis": 0}
        return {"image": IMAGE, "logits": logits, "guide": guide, "detections": detections, **options}

    def test_numpy_reads_logits(self, tmp_path, arguments):
        write_scores(tmp_path / "a.npy", arguments)
        assert_array_equal(np.load(tmp_path / "a.npy", mmap_mode="r"), arguments["logits"])

    def test_model_inputs_are_restored(self, image_path, arguments):
        path = image_path.with_name("a.npy")
        write_scores(path, arguments)
        crf = crispseg.CRF(
            [crispseg.Affinity(), crispseg.Appearance(sigma=10, color_sigma=10, weight=2), crispseg.ObjectCues()],
            iterations=2,
        )
        expected = crispseg.refine(**arguments, crf=crf)
        assert_array_equal(
            crispseg.refine(**read_refine_arguments(image_path, "logits", path), crf=crf).probs, expected.probs
        )
        assert_array_equal(refine_to_array(image_path, logits=path, crf=crf), expected.labels)
        assert np.mean(refine_to_array(image_path, logits=path, crf=crf, tile=32) == expected.labels) > 0.99

    def test_inputs_without_term_are_dropped(self, image_path, arguments):
        write_scores(image_path.with_name("a.npy"), arguments)
        assert (
            compute_iou(refine_to_array(image_path, logits=image_path.with_name("a.npy"), crf="psa") == 1, TRUTH) > 0.9
        )

    def test_other_image_size_is_rejected(self, tmp_path, arguments):
        write_scores(tmp_path / "a.npy", arguments)
        Image.fromarray(IMAGE[::2, ::2]).save(tmp_path / "small.png")
        with pytest.raises(InputError, match=r"shape \(48, 64\)"):
            read_refine_arguments(tmp_path / "small.png", "logits", tmp_path / "a.npy")
