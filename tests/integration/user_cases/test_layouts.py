"""Axes in every order, batches, coarse scores and volumes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from crispseg import CRF, Appearance, InputError, Smoothness, refine
from crispseg.core.layout import infer_layout


@pytest.mark.parametrize("convert", [np.float64, np.float16, np.asfortranarray, lambda a: a.astype(">f4"), list])
def test_refine_accepts_any_score_dtype_and_order(scene, base_labels, convert):
    assert_array_equal(refine(scene.image, probs=convert(scene.probs)).labels, base_labels)


def test_refine_accepts_strided_images(scene, base_labels):
    padded = np.pad(scene.image, 2)[2:-2, 2:-2, 2:-2]
    for image in (scene.image[..., ::-1], np.asfortranarray(scene.image), padded, scene.image[::-1].copy()[::-1]):
        assert_array_equal(refine(image, probs=scene.probs).labels, base_labels)


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("kind", ["probs", "logits", "labels"])
def test_refine_does_not_modify_inputs(scene, kind, writable):
    arguments = {"probs": scene.probs, "logits": np.log(scene.probs), "labels": scene.rough.astype(np.int32)}[kind]
    arrays = [scene.image.astype(np.float32), arguments]
    copies = [array.copy() for array in arrays]
    for array in arrays:
        array.flags.writeable = writable
    result = refine(arrays[0], **{kind: arguments})
    for array, copy in zip(arrays, copies, strict=True):
        assert_array_equal(array, copy)
        assert array.flags.writeable == writable
        assert not any(np.shares_memory(array, out) for out in (result.labels, result.before, result.probs))


@pytest.mark.parametrize("labels_last", [True, False])
@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize(("image_batch", "scores_batch"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_refine_infers_axes_from_shapes(scene, base_labels, labels_last, channels_first, image_batch, scores_batch):
    image = np.moveaxis(scene.image, -1, 0) if channels_first else scene.image
    probs = np.moveaxis(scene.probs, 0, -1) if labels_last else scene.probs
    result = refine(image[(None,) * image_batch], probs=probs[(None,) * scores_batch])
    assert_array_equal(result.labels, base_labels, strict=True)


def test_ambiguous_label_axis_defaults_to_first():
    image, probs = np.zeros((3, 3, 3), np.uint8), np.random.default_rng(0).random((3, 3, 3))
    assert_array_equal(refine(image, probs=probs).before, probs.argmax(0))
    assert_array_equal(refine(image, probs=probs, label_axis=-1).before, probs.argmax(-1))


def test_refine_is_equivariant_to_transposition(scene, base_labels):
    labels = refine(scene.image.swapaxes(0, 1), probs=scene.probs.swapaxes(1, 2)).labels
    assert (base_labels == labels.T).mean() >= 0.99


@pytest.mark.parametrize("batch", [2, 3, 8])
@pytest.mark.parametrize("scores", [(2, 24, 32), (3, 24, 32), (21, 24, 32), (3, 6, 8), (1, 24, 32), (24, 32)])
def test_refine_refuses_channels_first_batch(batch, scores):
    with pytest.raises(InputError, match="batch"):
        refine(np.zeros((batch, 3, 24, 32)), logits=np.zeros((batch, *scores)))


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("size", [(6, 8), (7, 9), (16, 16), (24, 8 * 3), (1, 1)])
def test_coarse_scores_are_resized_bilinearly_with_half_pixel_centers(scene, kind, size):
    coarse = np.random.default_rng(0).dirichlet(np.ones(3), size).transpose(2, 0, 1)
    coarse = np.log(coarse) if kind == "logits" else coarse
    full = ndimage.zoom(coarse, (1, 24 / size[0], 32 / size[1]), order=1, mode="nearest", grid_mode=True)
    actual, expected = (
        refine(scene.image, **{kind: scores}, crf="short-range", exact=True) for scores in (coarse, full)
    )
    assert_allclose(actual.probs, expected.probs, atol=1e-4)


def test_coarse_inputs_give_full_size_labels(scene):
    for arguments in ({"logits": np.log(scene.probs)[:, ::4, ::4]}, {"labels": scene.rough[::4, ::4]}):
        assert refine(scene.image, **arguments).labels.shape == (24, 32)
        assert (refine(scene.image, **arguments, crf="psa").labels == scene.truth).mean() >= 0.99


@pytest.mark.parametrize("shape", [(3, 32, 24), (3, 8, 6), (32, 24)])
def test_refine_refuses_swapped_height_and_width(scene, shape):
    with pytest.raises(InputError, match="swapped"):
        refine(scene.image, logits=np.zeros(shape))


@pytest.mark.parametrize("shape", [(3, 24 * 32), (24 * 32,), (), (2, 3, 24, 32), (3, 2, 30)])
def test_refine_refuses_mismatched_shapes(scene, shape):
    with pytest.raises(InputError, match=r"does not fit an image of shape \(24, 32, 3\)"):
        refine(scene.image, logits=np.zeros(shape))


@pytest.mark.parametrize(
    ("image", "scores", "expected"),
    [
        ((683, 512, 3), (150, 128, 128), ((683, 512), 0)),
        ((600, 512, 3), (1, 150, 128, 128), ((600, 512), 0)),
        ((375, 500, 3), (21, 21, 28), ((375, 500), 0)),
        ((375, 500, 3), (64, 64, 21), ((375, 500), 2)),
        ((8, 40, 64, 64), (8, 40, 64, 64), ((40, 64, 64), 0)),
        ((375, 500, 3), (47, 63, 21), ((375, 500), 2)),
        ((360, 480, 3), (11, 25, 34), ((360, 480), 0)),
        ((3, 360, 480), (2, 90, 120), ((360, 480), 0)),
        ((360, 480), (90, 120), ((360, 480), None)),
        ((13, 256, 256), (5, 64, 64), ((256, 256), 0)),
        ((256, 256, 200), (16, 64, 64), ((256, 256), 0)),
        ((40, 64, 64), (20, 32, 32), ((40, 64, 64), None)),
        ((40, 64, 64), (3, 20, 32, 32), ((40, 64, 64), 0)),
        ((40, 64, 64), (3, 40, 16, 16), ((40, 64, 64), 0)),
        ((4, 40, 64, 64), (4, 40, 64, 64), ((40, 64, 64), 0)),
        ((1, 40, 64, 64), (1, 2, 40, 64, 64), ((40, 64, 64), 0)),
    ],
)
def test_infer_layout_handles_network_output_shapes(image, scores, expected):
    layout = infer_layout(image, scores)
    axis = layout.label_axis if layout.label_axis is None else layout.label_axis % (len(layout.shape) + 1)
    assert (layout.shape, axis) == expected


@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize(("size", "labels"), [((16, 12), 9), ((12, 12), 9), ((12, 9), 12), ((12, 9), 9), ((12, 9), 16)])
def test_values_resolve_ambiguous_label_axis(size, labels, batch):
    logits = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(labels, *size)), (0, 2, 2))
    image = np.zeros((64, 48), np.uint8)
    expected = refine(image, logits=logits, label_axis=0, crf=CRF([])).labels
    for form in (logits, np.moveaxis(logits, 0, -1)):
        assert_array_equal(refine(image, logits=form[(None,) * batch], crf=CRF([])).labels, expected)


@pytest.mark.parametrize("options", [{"label_axis": 3}, {"channel_axis": "last"}, {"label_axis": 0.0}])
def test_refine_refuses_invalid_axis(scene, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}= must be"):
        refine(scene.image, probs=scene.probs, **options)


@pytest.mark.parametrize("form", ["gray", "last", "first", "batch"])
def test_refine_accepts_volumes_with_spacing(scene, form):
    volume = np.stack([scene.image[..., 1]] * 6)
    modalities = np.stack([np.dstack([scene.image, scene.image[..., 1]])] * 6)
    first = np.moveaxis(modalities, -1, 0)
    image = {"gray": volume, "last": modalities, "first": first, "batch": first[None]}[form]
    labels = refine(image, probs=np.stack([scene.probs] * 6, 1), spacing=(5, 1, 1)).labels
    assert labels.shape == (6, 24, 32)
    assert (labels == scene.truth).mean() >= 0.99


@pytest.mark.parametrize("exact", [True, False])
def test_sigmas_use_spacing_units(exact):
    rng = np.random.default_rng(0)
    volume, logits = rng.integers(0, 40, (6, 9, 20)), rng.normal(size=(3, 6, 9, 20))
    physical, voxels = (
        CRF([Smoothness(smoothness_sigma, 1), Appearance(appearance_sigma, 9, 2)])
        for smoothness_sigma, appearance_sigma in [(1, 10), ((0.2, 1, 1), (2, 10, 10))]
    )
    spaced = refine(volume, logits=logits, crf=physical, spacing=(5, 1, 1), exact=exact)
    assert_allclose(spaced.probs, refine(volume, logits=logits, crf=voxels, exact=exact).probs, atol=1e-5)


def test_refine_accepts_volume_with_sigmoid_or_mask(scene):
    volume = np.stack([scene.image[..., 1]] * 6)
    for arguments in ({"probs": np.stack([scene.probs[1]] * 6)}, {"labels": np.stack([scene.rough == 1] * 6)}):
        assert (refine(volume, **arguments, crf="irn").labels == (scene.truth == 1)).mean() >= 0.99


def test_equal_label_and_channel_counts_are_resolved_by_sum(scene):
    image, probs = np.tile(scene.image, 2), np.moveaxis(np.concatenate([scene.probs, 0 * scene.probs]), 0, -1)
    assert refine(image, probs=probs).labels.shape == (24, 32)
    with pytest.raises(InputError, match=r"channel_axis=-1.*channel_axis=None"):
        refine(image, logits=probs - 1)


@pytest.mark.parametrize("spacing", [(1, 0), (1, -1), (1, np.nan), (1, 1, 1), (1, 1, 1, 1), "1mm", [1, (2, 3)]])
def test_refine_refuses_invalid_spacing(scene, spacing):
    with pytest.raises(InputError, match="spacing"):
        refine(scene.image, probs=scene.probs, spacing=spacing)


@pytest.mark.parametrize("crf", [None, "psa"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 2), (3, 5), (1, 1, 1), (2, 1, 7)])
def test_tiny_images_keep_confident_labels(shape, crf):
    truth = np.random.default_rng(0).integers(0, 2, shape)
    logits = 50.0 * np.stack([1 - truth, truth])
    result = refine(np.zeros((*shape, 3), np.uint8), logits=logits, crf=crf, channel_axis=-1, label_axis=0)
    assert_array_equal(result.labels, truth)


def test_refine_accepts_multichannel_volume_with_adjacent_slices(scene):
    labels = refine(
        np.stack([scene.image[..., [0, 1, 2, 1]]] * 6), labels=np.stack([scene.rough] * 6), crf="irn"
    ).labels
    assert (labels == scene.truth).mean() >= 0.99


def test_refine_refuses_batch_of_masks_unless_declared_a_volume(scene):
    images, masks = (
        np.stack([np.roll(array, 7 * index, 1) for index in range(6)]) for array in (scene.image, scene.truth)
    )
    with pytest.raises(InputError, match=r"batch of 6.*channel_axis=-1"):
        refine(images, labels=masks)
    assert_array_equal(refine(images, labels=masks, channel_axis=-1, crf="none").labels, masks)


@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_refine_refuses_similar_rgb_frames_unless_declared_a_volume(scene, kind):
    frames = np.stack([scene.image] * 5)
    scores = {kind: np.stack([np.log(scene.probs).transpose(1, 2, 0) if kind == "logits" else scene.rough] * 5)}
    with pytest.raises(InputError, match=r"batch of 5.*refine_batch"):
        refine(frames, **scores)
    assert refine(frames, **scores, spacing=(1, 1, 1), crf="irn").labels.shape == frames.shape[:3]
