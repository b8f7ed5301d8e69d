import numpy as np
import pytest
from numpy.testing import assert_array_equal

from crispseg.io import open_raster, read_scores
from crispseg.utils.errors import InputError


@pytest.mark.parametrize("convert", [np.asfortranarray, lambda p: p.astype(">f4"), lambda p: p.astype(np.float16)])
def test_read_scores_preserves_values(tmp_path, scene, convert):
    np.save(tmp_path / "a.npy", convert(scene.probs))
    scores = read_scores(tmp_path / "a.npy")
    assert_array_equal(scores, convert(scene.probs))
    assert scores.dtype.isnative


def test_read_scores_selects_npz_member(tmp_path, scene):
    np.savez_compressed(tmp_path / "one.npz", scene.probs)
    np.savez(tmp_path / "usual.npz", names=["a"], logits=scene.probs)
    np.savez(tmp_path / "two.npz", first=scene.truth, second=scene.probs)
    for name, key in [("one.npz", None), ("usual.npz", None), ("two.npz", "second")]:
        assert_array_equal(read_scores(tmp_path / name, key), scene.probs)
    with pytest.raises(InputError, match=r"first, second.*key="):
        read_scores(tmp_path / "two.npz")


@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez, "a.npz")])
def test_read_scores_rejects_pickles(tmp_path, scene, save, name):
    save(tmp_path / name, np.array({"logits": scene.probs}))
    with pytest.raises(InputError, match="pickled"):
        read_scores(tmp_path / name)


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_npz_member_is_read_in_planes(tmp_path, monkeypatch, order):
    monkeypatch.setattr("crispseg.io.npy.CHUNK_BYTES", 100)
    values = np.random.default_rng(0).random((2, 3, 5, 7)).copy(order)
    np.savez_compressed(tmp_path / "a.npz", values)
    pixels = open_raster(tmp_path / "a.npz").pixels
    assert pixels.block_shape != pixels.shape
    assert_array_equal(pixels[1:, 1:, 2:4, 3:], values[1:, 1:, 2:4, 3:])
    assert_array_equal(np.asarray(pixels), values)
