import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crispseg.core.labels import LabelSet
from crispseg.nn.networks.base import resize_bilinear
from crispseg.segmenter import masks


def test_resize_in_strips_matches_full_resize(monkeypatch):
    monkeypatch.setattr(masks, "_MAX_STRIP_ELEMENTS", 700)
    logits = torch.randn(3, 7, 9)
    strips = list(masks.resize_in_strips(logits, (40, 31)))
    assert len(strips) > 3
    torch.testing.assert_close(torch.cat(strips, 1), resize_bilinear(logits[None], (40, 31))[0])


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([1, 30, 90]), st.integers(1, 200), st.integers(1, 200))
def test_resized_labels_match_full_resize(seed, label_count, side, height, width):
    logits = resize_bilinear(
        torch.randn(1, label_count, 2, 3, generator=torch.Generator().manual_seed(seed)), (side, 70)
    )
    full = resize_bilinear(logits, (height, width))[0]
    labels = torch.from_numpy(masks.compute_resized_labels(logits[0], (height, width), np.dtype(np.uint8))).long()
    torch.testing.assert_close(full.gather(0, labels[None])[0], full.amax(0))


@pytest.mark.parametrize("label_count", [1, 2, 12, 300])
def test_argmax_labels_match_numpy_with_ties(label_count):
    logits = torch.randint(4, (label_count, 9, 11)).float()
    np.testing.assert_array_equal(
        masks.compute_argmax_labels(logits, LabelSet.numbered(label_count).dtype), logits.numpy().argmax(0)
    )
