import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.ndimage import gaussian_filter

from crispseg import InputError, refine
from tests.core.helpers import (
    COLORS,
    create_disc,
    create_image,
    create_instance_scene,
    create_logits,
    create_probabilities,
)

IMAGE, TRUTH, MASKS = create_instance_scene()
SIGMOIDS = np.stack([create_probabilities(mask) for mask in MASKS])
ACTIVATIONS = gaussian_filter(MASKS.astype(float), (0, 5, 5))
ACTIVATIONS /= ACTIVATIONS.max(axis=(1, 2), keepdims=True)
SOFTMAX = np.concatenate([1 - SIGMOIDS.sum(0, keepdims=True), SIGMOIDS]).clip(0)

INDEPENDENT_SCORES = {
    "sigmoids": {"probs": SIGMOIDS},
    "sigmoids, labels last": {"probs": np.moveaxis(SIGMOIDS, 0, -1)},
    "sigmoids of Mask R-CNN": {"probs": SIGMOIDS[:, None]},
    "8-bit sigmoids": {"probs": (SIGMOIDS * 255).astype(np.uint8)},
    "unconfident sigmoids": {"probs": 0.2 + 0.6 * SIGMOIDS},
    "sigmoids passed as logits": {"logits": SIGMOIDS},
    "sigmoid logits": {"logits": np.stack([create_logits(mask) for mask in MASKS])},
    "binary masks": {"probs": MASKS},
    "activation maps": {"probs": ACTIVATIONS},
    "rectified activations as logits": {"logits": (12 * ACTIVATIONS - 1).clip(0)},
    "signed activations as logits": {"logits": 12 * ACTIVATIONS - 1},
    "sigmoid logits of tiny objects": {
        "logits": 12.0 * np.stack([create_disc((60, 96), (20, x), 1.2) for x in (20, 60)]) - 6
    },
    "logarithms of sigmoids": {"logits": np.log(SIGMOIDS)},
    "8-bit sigmoids passed as logits": {"logits": (SIGMOIDS * 255).astype(np.uint8)},
    "overlapping candidates of SAM": {"logits": create_logits(MASKS[0]) + np.array([0, -1, 2])[:, None, None]},
    "candidates for a large object": {"logits": create_logits(~MASKS[0]) + np.array([0, -1, 2])[:, None, None]},
    "sigmoid logits with different floors": {
        "logits": np.stack([create_logits(mask) * gain for mask, gain in zip(MASKS, (0.7, 2, 3), strict=True)])
    },
    "raw activation maps": {"probs": (37.5 * ACTIVATIONS - 5).clip(0)},
}
EXCLUSIVE_SCORES = {
    "vote counts": np.rint(SOFTMAX * 5),
    "varying voter count": np.rint(SOFTMAX * np.where(np.arange(96) < 48, 2, 20)),
    "PSA, exponent 4": np.concatenate([(1 - ACTIVATIONS.max(0, keepdims=True)) ** 4, ACTIVATIONS]),
    "PSA, exponent 32": np.concatenate([(1 - ACTIVATIONS.max(0, keepdims=True)) ** 32, ACTIVATIONS]),
    "constant background": np.concatenate([np.full((1, 60, 96), 0.15), ACTIVATIONS]),
    "exponentiated logits": SOFTMAX * np.exp(np.linspace(-3, 9, 96)),
    "smooth weights": SOFTMAX * np.linspace(0.2, 1, 96),
    "columns without scores": SOFTMAX * (np.arange(96) % 24 > 2),
    "one-hot with void borders": (SOFTMAX > 0.9).astype(np.float32),
}


@pytest.mark.parametrize("name", INDEPENDENT_SCORES)
def test_independent_planes_are_refused(name):
    with pytest.raises(InputError, match=r"independent planes.*refine_instances"):
        refine(IMAGE, **INDEPENDENT_SCORES[name])


@pytest.mark.parametrize("has_background", [False, True])
def test_nested_regions_are_refused(has_background):
    regions = [create_disc((24, 32, 40), (12, 16, 18), radius) for radius in (11, 8, 5)]
    planes = [create_probabilities(region, 0.6) for region in regions]
    with pytest.raises(InputError, match="independent planes"):
        refine(create_image(np.sum(regions, axis=0))[..., 0], probs=[1 - planes[0]] * has_background + planes)


@pytest.mark.parametrize("name", EXCLUSIVE_SCORES)
def test_unnormalized_probabilities_are_accepted(name):
    probs = EXCLUSIVE_SCORES[name]
    is_decided = np.diff(np.sort(probs, axis=0)[-2:], axis=0)[0] > 1e-3
    assert_array_equal(refine(IMAGE, probs=probs, crf="none").labels[is_decided], probs.argmax(0)[is_decided])


def test_negative_distances_to_prototypes_are_accepted():
    shaded = IMAGE * np.linspace(1.05, 0.7, 96)[:, None]
    logits = -np.linalg.norm(shaded - COLORS[:, None, None], axis=-1) / 12
    assert_array_equal(refine(IMAGE, logits=logits, crf="none").labels, TRUTH)


def test_suggested_background_plane_recovers_the_instances():
    probs = np.concatenate([1 - SIGMOIDS.max(0, keepdims=True), SIGMOIDS])
    assert (refine(IMAGE, probs=probs).labels == TRUTH).mean() > 0.99
