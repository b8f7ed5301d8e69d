"""Label pruning and the active set against exact inference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.ndimage import gaussian_filter

from crispseg import CRF, Appearance, Smoothness, refine
from crispseg.core.scores import SoftScores
from crispseg.refinement import upsample_scores
from crispseg.refinement.unary import prune_labels

SEEDS = st.integers(0, 2**32 - 1)


def create_random_scene(rng, shape, labels, logit_scale, noise=0.0):
    """Return an image of colored blobs, and logits that approximate them."""
    fields = gaussian_filter(rng.normal(size=(2, labels, *shape)), (0, 0, *[rng.uniform(3, 9)] * len(shape)))
    fields /= fields.std()
    image = rng.uniform(0, 255, (labels, 3))[fields[0].argmax(0)] + rng.normal(0, rng.uniform(1, 12), (*shape, 3))
    logits = logit_scale * (fields[0] + 0.5 * fields[1]) + noise * rng.normal(size=fields[0].shape)
    return image.clip(0, 255).astype(np.uint8), logits.astype(np.float32)


def test_active_set_amplifies_small_margins():
    image, logits = create_random_scene(np.random.default_rng(0), (120, 140), 2, 1e-4)
    actual, exact = (refine(image, logits=logits, crf="psa", exact=exact) for exact in (False, True))
    assert exact.probs.max() > 0.99
    assert (actual.labels == exact.labels).mean() >= 0.999


@settings(max_examples=60)
@given(SEEDS, st.sampled_from(["psa", "irn", None]), st.sampled_from([1, 4]), st.sampled_from([0, 0.5, 2]))
def test_pruning_does_not_change_labels(seed, preset, stride, noise):
    rng = np.random.default_rng(seed)
    image, logits = create_random_scene(rng, (120, 140), 3, rng.choice([0.5, 2, 6]), noise)
    # Labels that trail the best everywhere, some narrowly: steady runners-up, and noise.
    trailing = logits.max(0) - rng.uniform(0.2, 8, (9, 1, 1)) - rng.uniform(0, 2, (9, 1, 1)) * rng.random((9, 120, 140))
    logits = np.concatenate([logits, trailing], dtype=np.float32)[rng.permutation(12), ::stride, ::stride]
    crf = preset or CRF([Smoothness(3, rng.uniform(1, 8)), Appearance(*rng.uniform(3, 30, 2), rng.uniform(1, 8))])
    actual, exact = (refine(image, logits=logits, crf=crf, exact=exact).labels for exact in (False, True))
    assert (actual == exact).mean() >= 0.999


def test_pruning_keeps_runner_up_among_shuffled_labels():
    rng = np.random.default_rng(0)
    logits = np.full((31, 40, 40), -30, np.float32)
    np.put_along_axis(logits, rng.integers(0, 30, (1, 40, 40)), 0, axis=0)
    logits[30] = -2.9
    assert (refine(np.zeros((40, 40)), logits=logits, crf="psa").labels == 30).mean() > 0.9


def test_pruning_keeps_label_that_wins_between_cells():
    logits = np.array([[[0, -20]] * 2, [[-20, 0]] * 2, [[-5, -5]] * 2], np.float32)
    image = np.zeros((64, 64), np.uint8)
    assert 2 in upsample_scores(logits, (64, 64)).argmax(0)
    assert 2 in refine(image, logits=logits, crf="deeplab").labels


@pytest.mark.parametrize("stride", [1, 8])
@pytest.mark.parametrize("are_probs", [False, True])
@pytest.mark.parametrize(
    ("margin", "side_length", "expected_labels"), [(2.3, 1, [0, 1]), (0.5, 1, [0, 1, 2]), (2.3, 16, [0, 1, 2])]
)
def test_pruning_removes_label_that_trails_and_is_rare(stride, are_probs, margin, side_length, expected_labels):
    shape = (320, 320)
    logits = np.full((3, shape[0] // stride, shape[1] // stride), -12, np.float32)
    logits[0, :, :20], logits[1, :, 20:] = 0, 0
    logits[2, 3 : 3 + side_length, 3 : 3 + side_length] = -margin
    scores = SoftScores(np.exp(logits) if are_probs else logits, are_probs, np.arange(3))
    _, selection = prune_labels(scores, shape, CRF.preset("psa"), np.zeros(3, np.float32), exact=False, thread_count=1)
    assert selection.active_labels.tolist() == expected_labels


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([1, 4]))
def test_pruning_rare_labels_does_not_change_labels(seed, stride):
    rng = np.random.default_rng(seed)
    image, logits = create_random_scene(rng, (120, 140), 5, rng.choice([0.5, 2, 6]), rng.choice([0, 0.5, 2]))
    logits = logits[:, ::stride, ::stride]
    # Each of these labels is 1 to 2.5 logits behind the best at about one cell, and 5 behind at the others.
    is_close = rng.random((20, *logits.shape[1:])) < 1 / logits[0].size
    trailing = logits.max(0) - np.where(is_close, rng.uniform(1, 2.5, is_close.shape), 5)
    logits = np.concatenate([logits, trailing], dtype=np.float32)
    actual, exact = (refine(image, logits=logits, crf="psa", exact=exact).labels for exact in (False, True))
    assert (actual == exact).mean() >= 0.999


@pytest.mark.parametrize("crf", ["psa", "deeplab", None])
@pytest.mark.parametrize("exact", [False, True])
def test_thread_count_does_not_change_result(crf, exact):
    image, logits = create_random_scene(np.random.default_rng(1), (330, 340), 11, 3)
    one, *others = (refine(image, logits=logits, crf=crf, exact=exact, threads=threads) for threads in (1, 2, 7))
    for other in others:
        assert_array_equal(other.probs, one.probs)
        assert_array_equal(other.labels, one.labels)
