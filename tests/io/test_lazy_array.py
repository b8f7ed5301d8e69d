import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from crispseg.io import lazy_array
from tests.io.helpers import create_window_strategy

VALUES = np.random.default_rng(0).integers(0, 60000, (5, 37, 53), np.uint16)


@given(data=st.data())
def test_lazy_array_views_match_numpy(tmp_path_factory, data):
    axes, axis = data.draw(st.permutations(range(3))), data.draw(st.integers(0, 2))
    view = lazy_array.LazyArray.from_array(VALUES).transpose(axes).flip(axis)
    expected = np.flip(VALUES.transpose(axes), axis)
    window = data.draw(create_window_strategy(expected.shape))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_array, "CHUNK_BYTES", data.draw(st.sampled_from([700, 5000])))
        decoded = lazy_array.decode_to_file(view, tmp_path_factory.getbasetemp() / "decoded")
        assert_array_equal(view[window], expected[window])
        assert_array_equal(decoded[window], expected[window])
    assert_array_equal(np.asarray(view.crop(window)), expected[window])
    assert_array_equal(np.asarray(view.drop_axis(axis)), expected.take(0, axis))
    assert_array_equal(np.asarray(view.map_pixels(lambda channels: channels.sum(-1), axis)), expected.sum(axis))


@pytest.mark.parametrize("key", [2, np.s_[:, 3], np.s_[::2, 1::7], np.s_[-1, :, ::5]])
def test_lazy_array_accepts_integers_and_steps(monkeypatch, key):
    monkeypatch.setattr(lazy_array, "CHUNK_BYTES", 700)
    assert_array_equal(lazy_array.LazyArray.from_array(VALUES)[key], VALUES[key], strict=True)
