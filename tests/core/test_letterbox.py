import numpy as np
import pytest
from numpy.testing import assert_allclose

from crispseg import InputError, refine
from crispseg.core.letterbox import crop_to_content
from tests.core.helpers import compute_iou, create_disc, create_disc_scene, create_image, create_padded_logits

PLACEMENTS = {
    "centered square": ((54, 96), ((21, 21), (0, 0))),
    "centered rectangle": ((54, 96), ((5, 5), (0, 0))),
    "top-left": ((36, 64), ((0, 28), (0, 0))),
    "larger than the image": ((144, 256), ((56, 56), (0, 0))),
    "stretched": ((64, 64), ((0, 0), (0, 0))),
}


@pytest.mark.parametrize("portrait", [False, True])
@pytest.mark.parametrize("kind", ["logits", "probs", "labels"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_placement_is_detected(placement, kind, portrait):
    image, truth = create_disc_scene()
    logits = create_padded_logits(truth, *PLACEMENTS[placement])
    scores = {"logits": logits, "probs": 1 / (1 + np.exp(-2 * logits[1])), "labels": logits.argmax(0)}[kind]
    if portrait:
        image, truth, scores = image.swapaxes(0, 1), truth.T, scores.swapaxes(-1, -2)
    assert compute_iou(refine(image, **{kind: scores}, crf="none").labels == 1, truth) > 0.85


def test_padding_to_a_stride_multiple_is_detected():
    image, truth = create_disc_scene((75, 100))
    logits = create_padded_logits(truth, (75, 100), ((0, 21), (0, 28)))
    assert compute_iou(refine(image, logits=logits, crf="none").labels == 1, truth) > 0.95


@pytest.mark.parametrize(
    ("letterbox", "padding"),
    [
        ("center", ((21, 21), (0, 0))),
        ("top-left", ((0, 42), (0, 0))),
        ("stretch", ((0, 0), (0, 0))),
        ((50, 3, 146, 57), ((3, 0), (50, 20))),
    ],
)
def test_explicit_letterbox_needs_no_image_evidence(letterbox, padding):
    image, truth = create_disc_scene()
    logits = create_padded_logits(truth, (54, 96), padding)
    labels = refine(np.zeros_like(image), logits=logits, letterbox=letterbox, crf="none").labels
    assert compute_iou(labels == 1, truth) > 0.9


def test_unclear_placement_is_refused():
    image, truth = create_disc_scene()
    mask = create_padded_logits(truth, *PLACEMENTS["centered square"]).argmax(0)
    with pytest.raises(InputError, match=r"letterbox=stretch.*letterbox=center.*letterbox=top-left"):
        refine(np.zeros_like(image), labels=mask)


@pytest.mark.parametrize("padding", [((21, 21), (0, 0)), ((0, 42), (0, 0)), ((5, 5), (0, 0))])
def test_padded_small_object_is_never_stretched(padding):
    truth = create_disc((216, 384), (30, 300), 10)
    mask = create_padded_logits(truth, (54, 96), padding).argmax(0)
    assert compute_iou(refine(create_image(truth), labels=mask, crf="none").labels == 1, truth) > 0.6
    with pytest.raises(InputError, match="letterbox="):
        refine(np.zeros(truth.shape, np.uint8), labels=mask)


@pytest.mark.parametrize("side", [72, 63])
def test_center_crop_is_refused(side):
    image, truth = create_disc_scene()
    crop = truth[(72 - side) // 2 :, (128 - side) // 2 :][:side, :side]
    with pytest.raises(InputError, match=r"center of the image.*CenterCrop"):
        refine(image, logits=create_padded_logits(crop, (56, 56)))


def test_narrow_padding_without_evidence_is_refused():
    image, truth = create_disc_scene()
    mask = create_padded_logits(truth, (90, 160), ((3, 3), (0, 0))).argmax(0)
    assert compute_iou(refine(image, labels=mask, crf="none").labels == 1, truth) > 0.9
    with pytest.raises(InputError, match="letterbox="):
        refine(np.zeros_like(image), labels=mask)


def test_constant_padding_is_detected_without_image_edges():
    image, truth = create_disc_scene()
    logits = np.pad(create_padded_logits(truth, (54, 96)), ((0, 0), (21, 21), (0, 0)))
    assert compute_iou(refine(np.zeros_like(image), logits=logits, crf="none").labels == 1, truth) > 0.9


@pytest.mark.parametrize("letterbox", ["middle", True, (0, 0, 97, 54), (9, 0, 5, 54), (0, 0.2, 1, 0.8), (0, 0, 96)])
def test_invalid_letterbox_is_refused(letterbox):
    with pytest.raises(InputError, match=r"letterbox= must be.*96 wide and 96 high"):
        refine(np.zeros((72, 128)), logits=np.zeros((2, 96, 96)), letterbox=letterbox)


def test_crop_to_content_keeps_fractional_offsets():
    cell_centers = np.broadcast_to(np.arange(20.0)[:, None] + 0.5, (1, 20, 4))
    cropped = crop_to_content(cell_centers, ((4.375, 15.625), (0, 4)), (90, 160), is_labels=False)
    row_count = cropped.shape[1]
    assert_allclose(cropped[0, :, 0], 4.375 + (np.arange(row_count) + 0.5) * 11.25 / row_count, atol=1e-5)
