import numpy as np
import pytest

from crispseg import CRF, Contrast, InputError, refine
from crispseg.io import open_raster
from crispseg.tiling import refine_tiled
from tests.tiling.helpers import create_blob_sample


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(0)


def create_scribbles(logits):
    labels = np.array([3, 9, 200], np.uint8)[logits.argmax(0)]
    labels[np.arange(len(labels)) % 8 > 4] = 255
    return {"labels": labels, "unknown": 255}


SCORE_FORMS = {
    "logits": lambda logits: {"logits": logits},
    "coarse logits": lambda logits: {"logits": np.moveaxis(logits[:, 2::5, 2::5], 0, -1).astype(np.float16)},
    "coarse probs": lambda logits: {"probs": compute_softmax(logits[:, 2::5, 2::5])},
    "8-bit sigmoid": lambda logits: {"probs": (compute_softmax(logits)[0] * 255).astype(np.uint8)},
    "one-hot": lambda logits: {"probs": np.eye(3)[logits.argmax(0)]},
    "scribbles": create_scribbles,
    "coarse labels": lambda logits: {"labels": logits[:, 2::5, 2::5].argmax(0) * 7},
}


def compute_seam_mask(shape, tile):
    seam_mask = np.zeros(shape, bool)
    for axis, size in enumerate(shape):
        step = -(-size // -(-size // tile))
        np.moveaxis(seam_mask, axis, 0)[(np.arange(size) + 2) % step < 4] = True
    return seam_mask


@pytest.mark.parametrize("crf", [None, "short-range"])
@pytest.mark.parametrize("form", SCORE_FORMS)
def test_refine_tiled_matches_refine_including_seams(form, crf):
    image, logits = create_blob_sample((200, 260))
    scores = SCORE_FORMS[form](logits)
    expected, actual = refine(image, **scores, crf=crf), refine_tiled(image, **scores, crf=crf, tile=100)
    is_equal = actual.labels == expected.labels
    assert (actual.tiles, actual.crf, actual.labels.dtype) == (6, expected.crf, expected.labels.dtype)
    assert min(is_equal.mean(), is_equal[compute_seam_mask(is_equal.shape, 100)].mean()) >= 0.999
    assert actual.changed == pytest.approx(expected.changed, abs=1e-3)


def test_refine_tiled_uses_global_value_range():
    image, logits = create_blob_sample((150, 200), channel_count=5)
    image = image * np.linspace(1, 40, 200, dtype=np.float32)[:, None] - 500
    image[:80, :90] = np.nan  # Larger than a tile with its halo.
    options = {"logits": logits, "nodata": np.nan, "crf": "short-range"}
    actual = refine_tiled(np.moveaxis(image, -1, 0), **options, tile=50)
    assert (actual.labels == refine(image, **options).labels).mean() >= 0.999


def test_refine_tiled_scales_halo_by_spacing():
    image, logits = create_blob_sample((40, 60, 70), label_count=2, channel_count=1)
    options = {"logits": logits, "spacing": (4, 2, 2), "crf": "short-range"}
    actual = refine_tiled(image[..., 0], **options, tile=36)
    assert actual.tiles == 8
    assert (actual.labels == refine(image[..., 0], **options).labels).mean() >= 0.999


def test_refine_tiled_reports_class_absent_from_all_tiles():
    labels = np.zeros((40, 80), np.uint8)
    labels[5, 5], labels[9, 9], labels[:, 60:] = 1, 2, 2
    image = np.zeros((40, 80), np.uint8)
    image[:, 60:] = 200
    assert refine_tiled(image, labels=labels, crf="short-range", tile=40).vanished == (1,)


def test_refine_tiled_writes_to_array_of_sufficient_dtype(scene):
    out = np.zeros((24, 32), np.uint8)
    assert refine_tiled(scene.image, labels=scene.rough.astype(int), crf="psa", out=out, tile=16).labels is out
    assert np.array_equal(out, scene.truth)
    with pytest.raises(InputError, match="uint8"):
        refine_tiled(scene.image, labels=scene.rough.astype(int) * 200, crf="psa", out=out, tile=16)


def test_refine_tiled_never_overwrites_input(scene, tmp_path):
    with pytest.raises(InputError, match="overwrite the input"):
        refine_tiled(scene.image, labels=scene.rough, out=scene.rough[:])
    np.save(tmp_path / "rough.npy", scene.rough)
    for labels in (np.load(tmp_path / "rough.npy", mmap_mode="r"), open_raster(tmp_path / "rough.npy").pixels):
        with pytest.raises(InputError, match="overwrite the input"):
            refine_tiled(scene.image, labels=labels, out=tmp_path / "rough.npy")


def test_refine_tiled_locates_invalid_value_and_leaves_no_file(scene, tmp_path):
    scene.probs[1, 20, 30] = np.nan
    with pytest.raises(InputError, match=r"NaN.*tile that begins at \(12, 16\)"):
        refine_tiled(scene.image, probs=scene.probs, crf=CRF(()), tile=16, out=tmp_path / "mask.tif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fill", [-9999, -3.4e38])
def test_refine_tiled_excludes_undeclared_fill_from_value_range(fill):
    image, logits = create_blob_sample((150, 200))
    image = image * np.float32(3.3)
    image[:20, :30] = fill
    expected, actual = refine(image, logits=logits), refine_tiled(image, logits=logits, tile=100)
    assert actual.crf == expected.crf
    assert (actual.labels == expected.labels).mean() >= 0.999


def test_refine_tiled_uses_global_color_sigma_and_pixel_halo_for_contrast():
    image, logits = create_blob_sample((60, 80))
    options = {"logits": logits / 6, "spacing": (30, 30), "crf": CRF([Contrast(weight=2)], iterations=3)}
    assert np.array_equal(refine_tiled(image, **options, tile=10).labels, refine(image, **options).labels)
