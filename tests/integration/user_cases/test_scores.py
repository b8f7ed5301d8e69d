"""Probabilities, logits, sigmoids and hard labels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from crispseg import CRF, InputError, refine


def test_probs_and_logits_give_equal_results(scene):
    expected = refine(scene.image, probs=scene.probs)
    for logits in (np.log(scene.probs), np.log(scene.probs) + 5):
        result = refine(scene.image, logits=logits)
        assert_array_equal(result.labels, expected.labels)
        assert_allclose(result.probs, expected.probs, atol=1e-4)


@pytest.mark.parametrize("shift", [0, 5, 1.8])
def test_refine_refuses_logits_passed_as_probs(scene, shift):
    with pytest.raises(InputError, match="logits="):
        refine(scene.image, probs=np.log(scene.probs) + shift)


def test_probabilities_need_not_sum_to_one(scene, base_labels):
    scaled = scene.probs * np.random.default_rng(0).uniform(0.2, 1, (24, 32))
    for probs in (scaled, scene.probs * 100, scene.probs * 3, (scene.probs * 255).astype(np.uint8), scaled * 1e-12):
        assert_array_equal(refine(scene.image, probs=probs).labels, base_labels)


def test_probs_accept_bicubic_overshoot(scene):
    confident = np.where(scene.probs > 0.5, 0.98, 0.01).astype(np.float32)[:, ::2, ::2]
    probs = np.stack([Image.fromarray(plane).resize((32, 24), Image.Resampling.BICUBIC) for plane in confident])
    assert probs.min() < -0.05
    for arguments, clipped in ((probs, probs.clip(0)), (probs[2], probs[2].clip(0, 1))):
        assert_array_equal(refine(scene.image, probs=arguments).probs, refine(scene.image, probs=clipped).probs)


def test_single_plane_is_read_as_sigmoid(scene):
    p = scene.probs[2]
    expected = refine(scene.image, probs=np.stack([1 - p, p]))
    assert (expected.labels == (scene.truth == 2)).mean() >= 0.99
    levels = (p * 255).round().astype(np.uint8)
    for variant in (p, p[None], p[..., None], p[None, None], levels, levels * np.uint16(257), np.dstack([levels] * 3)):
        assert_array_equal(refine(scene.image, probs=variant).labels, expected.labels)
    assert_allclose(refine(scene.image, logits=np.log(p / (1 - p))).probs, expected.probs, atol=1e-4)


def test_binary_mask_keeps_its_encoding(scene):
    mask = scene.rough == 2
    expected = refine(scene.image, labels=mask).labels
    assert expected.dtype == bool
    assert (expected == (scene.truth == 2)).mean() >= 0.99
    for foreground_id in (np.int64(1), np.uint8(255), np.float32(1), np.uint16(65535)):
        assert_array_equal(
            refine(scene.image, labels=mask * foreground_id).labels, expected * foreground_id, strict=True
        )


def test_refine_accepts_masks_from_image_readers(scene):
    expected = refine(scene.image, labels=scene.rough).labels
    indexed = Image.fromarray(scene.rough)
    indexed.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
    gray = Image.fromarray(scene.rough)
    variants = [
        indexed,
        gray,
        gray.convert("RGB"),
        gray.convert("RGBA"),
        gray.convert("LA"),
        np.stack([scene.rough] * 3),
    ]
    for variant in (*variants, scene.rough[None], scene.rough[..., None]):
        for image in (scene.image, np.moveaxis(scene.image, -1, 0)):
            assert_array_equal(refine(image, labels=variant).labels, expected, strict=True)


def test_color_mask_is_not_read_as_volume(scene):
    for labels in (np.eye(3, dtype=np.uint8)[scene.rough] * 255, scene.probs > 0.5):
        with pytest.raises(InputError, match="one id for each pixel"):
            refine(scene.image, labels=labels)


@pytest.mark.parametrize("ids", [[2, 4, 13], [13, 2, 4], [-1, 0, 1], [7, 26001, 1 << 40], [0.0, 3.0, 9.0]])
def test_label_ids_are_kept(scene, ids):
    result = refine(scene.image, labels=np.array(ids)[scene.rough])
    assert (result.labels == np.array(ids)[scene.truth]).mean() >= 0.99
    assert_array_equal(result.label_ids[result.probs.argmax(0)], result.labels)


def test_vanished_class_is_reported_and_shifts_no_id(scene):
    labels = np.array([2, 4, 13])[scene.rough]
    labels[5, 3] = 3
    result = refine(scene.image, labels=labels, crf="psa")
    assert_array_equal(result.labels, np.array([2, 4, 13])[scene.truth])
    assert (result.vanished, result.label_ids.tolist()) == ((3,), [2, 3, 4, 13])


@pytest.mark.parametrize("unknown", [255, -1, np.nan, "masked"])
def test_unknown_pixels_are_filled(scene, unknown):
    is_hidden = np.broadcast_to(np.arange(24)[:, None] % 6 > 0, (24, 32))
    if unknown == "masked":
        result = refine(scene.image, labels=np.ma.array(np.where(is_hidden, 77, scene.truth), mask=is_hidden))
    else:
        result = refine(scene.image, labels=np.where(is_hidden, unknown, scene.truth.astype(int)), unknown=unknown)
        assert result.changed == pytest.approx(5 / 6)
    assert (result.labels == scene.truth).mean() >= 0.99
    assert result.label_ids.tolist() == [0, 1, 2]


@pytest.mark.parametrize("crf", [None, "psa"])
def test_single_label_is_unchanged(scene, crf):
    for arguments, label in (({"labels": np.zeros((24, 32), int)}, 0), ({"labels": np.full((24, 32), 7)}, 7)):
        assert (refine(scene.image, **arguments, crf=crf).labels == label).all()
    result = refine(scene.image, probs=scene.probs[:1], num_labels=1, crf=crf)
    assert (result.labels.any(), result.changed) == (False, 0)
    assert_allclose(result.probs, np.ones((1, 24, 32)), atol=1e-6)


def test_num_labels_adds_planes_for_absent_labels(scene):
    result = refine(scene.image, labels=scene.rough, num_labels=5)
    assert result.probs.shape == (5, 24, 32)
    assert (result.labels == scene.truth).mean() >= 0.99


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("count", [3, 4, 9, 33, 256, 257, 300])
def test_refine_accepts_any_label_count(scene, count, exact):
    ids = np.array([count - 1, 0, count // 2])
    logits = np.full((count, 24, 32), -20.0)
    logits[ids] = np.log(scene.probs)
    result = refine(scene.image, logits=logits, crf="psa", exact=exact)
    assert_array_equal(result.labels, ids[scene.truth])
    assert result.labels.dtype == (np.uint8 if count <= 256 else np.uint16)
    assert_allclose(result.probs.sum(axis=0), 1, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_zero_probabilities_give_finite_results(scene, kind, step):
    probs = scene.probs.copy()
    probs[0, :4] = probs[:, 12, 22] = 0
    with np.errstate(divide="ignore"):
        scores = (probs if kind == "probs" else np.log(probs))[:, ::step, ::step]
    result = refine(scene.image, **{kind: scores})
    assert_allclose(result.probs.sum(axis=0), 1, atol=1e-5)
    assert result.labels[12, 22] == 2
    assert (result.labels[:3] != 0).all()


@pytest.mark.parametrize("kind", ["probs", "logits"])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_refine_reports_count_and_index_of_nan_scores(scene, kind, invalid_value):
    scores = scene.probs if kind == "probs" else np.log(scene.probs)
    scores[1, 5, 7] = invalid_value
    with pytest.raises(InputError, match=rf"{kind}.* has 1 NaN or \+inf value, the first at \(1, 5, 7\)"):
        refine(scene.image, **{kind: scores})


def test_one_hot_probabilities_are_hard_labels(scene, base_labels):
    result = refine(scene.image, probs=np.eye(3)[scene.rough])
    assert_array_equal(result.labels, base_labels)
    assert result.changed == (base_labels != scene.rough).mean()
    assert refine(scene.image, probs=np.eye(3)[scene.rough], one_hot=False, crf="deeplab").changed == 0


def test_one_soft_pixel_keeps_probs_soft(scene):
    probs = np.eye(3)[scene.rough]
    probs[0, 5] = 0.5, 0.5, 0
    assert_array_equal(*(refine(scene.image, probs=probs, one_hot=flag, crf="psa").probs for flag in (True, False)))


def test_labels_last_scores_are_transposed_correctly():
    logits = np.random.default_rng(0).normal(size=(90, 101, 21))
    assert_array_equal(refine(np.zeros((90, 101)), logits=logits, crf=CRF([])).labels, logits.argmax(-1))


def test_tensors_are_read_as_arrays(scene, base_labels):
    torch = pytest.importorskip("torch")
    image = torch.from_numpy(scene.image).permute(2, 0, 1)[None] / 255
    logits = torch.from_numpy(scene.probs).log()[None].requires_grad_()
    for variant in (logits, logits.half(), logits.bfloat16()):
        assert_array_equal(refine(image, logits=variant).labels, base_labels)


PLANE = np.zeros((24, 32), int)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of.*none"),
        ({"probs": PLANE, "labels": PLANE}, "probs and labels"),
        ({"probs": PLANE + 2}, "labels="),
        ({"probs": PLANE, "unknown": 255}, "unknown= applies to labels="),
        ({"probs": PLANE, "num_labels": 5}, "num_labels is 5"),
        ({"logits": {"out": PLANE}}, "a dict"),
        ({"labels": PLANE + 0.5}, "768 fractional or NaN.*probs="),
        ({"labels": PLANE, "unknown": 0}, "Every pixel"),
        ({"labels": np.ma.array(PLANE, mask=True)}, "Every pixel"),
        ({"labels": PLANE, "unknown": (0, 0, 0)}, "one label id"),
        ({"labels": PLANE + 255, "num_labels": 3}, "holds 255.*unknown="),
        ({"labels": PLANE, "num_labels": 0}, "num_labels= must"),
        ({"labels": PLANE, "confidence": 70}, "between 0 and 1"),
        ({"labels": PLANE, "num_labels": 2, "confidence": 0.4}, "above 0.5"),
    ],
)
def test_refine_refuses_invalid_scores(scene, arguments, message):
    with pytest.raises(InputError, match=message):
        refine(scene.image, **arguments)
