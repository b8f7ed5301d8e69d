"""Scores of another kind or scale than declared, and the benchmark's real scores."""

from io import BytesIO

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.special import softmax

from crispseg import InputError, refine
from crispseg.core.interpretation import interpret_scores
from crispseg.refinement import upsample_scores
from tests.core.helpers import compute_iou, create_disc, create_disc_scene, create_image, create_probabilities

IMAGE, TRUTH = create_disc_scene()
PROBS = create_probabilities(TRUTH)
GRAY = np.array(Image.fromarray(IMAGE).convert("L"))
ALPHA = np.rint(PROBS * 255).astype(np.uint8)


@pytest.mark.parametrize("probs", [PROBS, ALPHA, np.stack([1 - PROBS, PROBS]), np.stack([255 - ALPHA, ALPHA])])
def test_probabilities_passed_as_logits_are_read_as_probabilities(probs):
    assert_array_equal(refine(IMAGE, logits=probs, crf="irn").probs, refine(IMAGE, probs=probs, crf="irn").probs)


def test_positive_logits_are_foreground():
    assert refine(IMAGE, logits=2 + 5 * PROBS, crf="none").labels.all()


def test_rectified_activations_passed_as_logits_are_refused():
    with pytest.raises(InputError, match="every pixel would be foreground"):
        refine(IMAGE, logits=(20 * PROBS - 1).clip(0))


@pytest.mark.parametrize(
    ("scale", "dtype"), [(100, np.uint8), (255, np.uint16), (10000, np.int16), (255, np.int64), (255, np.float32)]
)
def test_integer_scale_of_a_sigmoid_is_inferred(scale, dtype):
    labels = refine(IMAGE, probs=np.rint(PROBS * scale).astype(dtype), crf="none").labels
    assert compute_iou(labels == 1, PROBS > 0.5) > 0.99


def create_peaks():
    activations = gaussian_filter(TRUTH.astype(float), 6) ** 2
    return activations / activations.max()


@pytest.mark.parametrize("maximum", [12, 40, 120])
def test_faint_8_bit_sigmoid_stays_background(maximum):
    assert not refine(IMAGE, probs=(create_peaks() * maximum).astype(np.uint8), crf="none").labels.any()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64])
@pytest.mark.parametrize(
    "values",
    [
        sum(np.roll(TRUTH, shift, axis=1) for shift in range(-4, 5, 2)),
        np.rint(PROBS * 2),
        np.rint(5 + PROBS * 75),
        np.rint(create_peaks() * 92),
        3 * create_disc(TRUTH.shape, (30, 30), 1.5),
        np.rint(PROBS * 120),
    ],
    ids=["5 votes", "2 votes", "unconfident percentages", "activations in percent", "small object", "7 bits"],
)
def test_integer_plane_of_unknown_scale_is_refused(values, dtype):
    with pytest.raises(InputError, match=r"probs=.*maximum.*labels="):
        refine(IMAGE, probs=values.astype(dtype))


@pytest.mark.parametrize("scale", [1, 5, 255])
def test_block_without_probabilities_is_refused_unless_masked(scale):
    probs = np.stack([1 - PROBS, PROBS]) * (np.arange(128) < 108)
    probs = probs if scale == 1 else np.rint(probs * scale).astype(np.uint8)
    with pytest.raises(InputError, match="0 for all 2 labels in a block"):
        refine(IMAGE, probs=probs)
    masked = np.ma.masked_array(probs, np.broadcast_to(probs.sum(0) == 0, probs.shape))
    assert not refine(IMAGE, probs=masked, crf="irn").labels[:, 108:].any()


@pytest.mark.parametrize("kind", ["probs", "logits"])
def test_unary_energies_are_refused(kind):
    with pytest.raises(InputError, match="Negate them"):
        refine(IMAGE, **{kind: -np.log(np.stack([1 - PROBS, PROBS]))})


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"probs": 1 / (1 + np.exp(-PROBS))}, "second sigmoid"),
        ({"probs": PROBS / 2 - 0.25}, "must not be negative"),
        ({"logits": TRUTH + 1}, "class ids as labels="),
        ({"logits": TRUTH.astype(np.uint8) + 1}, "class ids as labels="),
        ({"probs": (PROBS * 4095).astype(np.uint16)}, "every pixel would be background"),
        ({"probs": IMAGE}, "color image"),
        ({"probs": np.dstack([0.3 + PROBS / 2, PROBS, 0.4 - PROBS / 4, np.ones_like(PROBS)])}, "color image"),
    ],
    ids=["sigmoid twice", "small logits", "ids", "8-bit ids", "12 bits", "photo", "RGBA heat map"],
)
def test_other_values_than_scores_are_refused(scores, message):
    with pytest.raises(InputError, match=message):
        refine(IMAGE, **scores)


def test_crop_beside_an_object_stays_background():
    edge_of_object = np.broadcast_to(np.rint(95 * np.exp(-np.arange(128) / 8)), TRUTH.shape).astype(np.uint8)
    assert not refine(IMAGE, probs=edge_of_object, crf="none").labels.any()


@pytest.mark.parametrize("index", [np.s_[None, None], np.s_[:, None]], ids=["ONNX output list", "nnU-Net 2-D"])
def test_leading_axes_of_length_1_are_dropped(index):
    assert_array_equal(refine(IMAGE, probs=np.stack([1 - PROBS, PROBS])[index], crf="none").labels, PROBS > 0.5)


def test_logarithm_of_a_sigmoid_is_refused():
    with pytest.raises(InputError, match="log-probabilities"):
        refine(IMAGE, logits=np.log(PROBS))


@pytest.mark.parametrize(
    "scores",
    [
        {"logits": np.log(np.stack([1 - PROBS, PROBS]))},
        {"logits": np.dstack([ALPHA] * 3)},
        {"probs": np.stack([PROBS] * 3)},
        {"probs": np.dstack([PROBS] * 3 + [np.ones_like(PROBS)])},
        {"probs": np.stack([np.full_like(ALPHA, 127), ALPHA])},
    ],
    ids=["log-softmax", "gray RGB as logits", "float RGB", "float RGBA", "8-bit background threshold"],
)
def test_encodings_of_a_sigmoid_give_its_mask(scores):
    assert_array_equal(refine(IMAGE, **scores, crf="none").labels, ALPHA > 127)


@pytest.mark.parametrize("kind", ["probs", "logits", "labels"])
@pytest.mark.parametrize(
    "colors",
    [IMAGE, IMAGE[..., ::-1], IMAGE * TRUTH[..., None], np.zeros_like(IMAGE), GRAY, np.full_like(GRAY, 255), ALPHA],
)
def test_cutout_is_read_as_its_alpha_channel(colors, kind):
    labels = refine(IMAGE, **{kind: np.dstack([colors, ALPHA])}, crf="none").labels
    assert_array_equal(labels > 0, ALPHA > 127)


def test_four_8_bit_classes_are_not_a_cutout():
    truth = np.arange(128) // 32 + np.zeros((72, 1), int)
    probs = np.where(np.eye(4)[truth], 240, 5).astype(np.uint8)
    assert_array_equal(refine(create_image(truth), probs=probs, crf="none").labels, truth)


@pytest.mark.parametrize(
    ("sigma", "scale"), [(0.6, 255), (6, 255), (6, 65535), (150, 255), (0.7, 90), (2, 15), (6, 63), (40, 50)]
)
def test_soft_mask_passed_as_labels_is_refused(sigma, scale):
    size = int(max(128, 6 * sigma))
    matte = gaussian_filter(create_disc((size, size), (size / 2, size / 2), size / 3).astype(np.float32), sigma)
    with pytest.raises(InputError, match=r"soft mask.*probs=.*num_labels="):
        refine(np.zeros((size, size), np.uint8), labels=(matte * scale).astype(np.uint16))


@pytest.mark.parametrize("damage", ["JPEG", "enlarged", "reduced"])
def test_binary_mask_with_edge_artifacts_is_refused_as_labels(damage):
    mask, file = Image.fromarray(TRUTH * np.uint8(255)), BytesIO()
    mask.save(file, "JPEG")
    damaged = {"JPEG": Image.open(file), "enlarged": mask.resize((256, 144), Image.BILINEAR), "reduced": mask.reduce(2)}
    with pytest.raises(InputError, match="interpolation or JPEG"):
        refine(IMAGE, labels=damaged[damage])
    assert compute_iou(refine(IMAGE, probs=damaged[damage], crf="none").labels == 1, TRUTH) > 0.95


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(288).reshape(12, 24).repeat(6, 0).repeat(6, 1),
        np.random.default_rng(0).integers(0, 200, (40, 40)),
        ((np.arange(96)[:, None] + 8 * np.sin(np.arange(128) / 20) - 30) // 3).clip(0, 10).astype(int),
    ],
    ids=["numbered grid", "noise", "retinal layers"],
)
def test_label_maps_with_many_ids_are_accepted(labels):
    assert_array_equal(refine(np.zeros(labels.shape), labels=labels, crf="none").labels, labels)


def read_benchmark_cases(real_data):
    """Yield each test image of the accuracy benchmark, its ground truth, and the logits of both networks."""
    paths = sorted((real_data / "benchmark" / "sets").glob("*/test/*.jpg"))
    assert paths
    for path in paths:
        directory = real_data / "benchmark" / "scores" / path.parts[-3]
        logits = [np.load(directory / network / f"{path.stem}.npy").astype(np.float32) for network in ("dinov2", "fpn")]
        yield np.array(Image.open(path)), np.array(Image.open(path.with_suffix(".png"))), logits


def test_benchmark_inputs_are_read_as_declared(real_data):
    for image, truth, network_logits in read_benchmark_cases(real_data):
        cases = [("labels", truth[None]), ("labels", truth[None, 4::8, 4::8])]
        for logits in network_logits:
            full_size = upsample_scores(logits, truth.shape)
            cases += [("logits", logits), ("logits", full_size), ("probs", softmax(logits, axis=0))]
            cases += [("labels", logits.argmax(0)[None]), ("labels", full_size.argmax(0)[None])]
        for kind, planes in cases:
            interpretation = interpret_scores(image, planes, kind)
            assert (interpretation.kind, interpretation.content_box) == (kind, None)


def test_letterboxed_benchmark_logits_are_rarely_stretched(real_data):
    rng, is_stretched = np.random.default_rng(0), []
    for image, truth, (_, logits) in list(read_benchmark_cases(real_data))[::3]:
        if (height := round(120 * truth.shape[0] / truth.shape[1])) > 100:
            continue
        # The padding has the background's mean logits, and varies as a network's output does.
        background = logits[:, logits.argmax(0) == 0].mean(axis=1)
        noise = gaussian_filter(rng.normal(size=(len(logits), 120, 120)), (0, 6, 6))
        padded = background[:, None, None] + noise * (0.15 * logits.std() / noise.std())
        padded[:, (120 - height) // 2 :][:, :height] = upsample_scores(logits, (height, 120))
        try:
            is_stretched.append(interpret_scores(image, padded, "logits").content_box is None)
        except InputError:
            is_stretched.append(False)
    assert len(is_stretched) > 30
    assert np.mean(is_stretched) < 0.03
