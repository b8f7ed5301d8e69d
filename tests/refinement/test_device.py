"""`refine` and its variants on the simulated accelerator, with torch operations. `test_gpu.py` covers Triton."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import CRF, InputError, Refiner, choose_crf, refine, refine_batch, refine_instances
from crispseg.nn import create_network
from crispseg.segmenter import Segmenter
from tests.backends.helpers import EVERY_TERM, create_batch, create_detections
from tests.backends.simulated_device import record_activity, simulate_device
from tests.refinement.helpers import create_region_batch

BATCHABLE_CRF = CRF([EVERY_TERM[name] for name in ("stencil", "appearance", "estimated_sigma", "look_alikes")], 2, 1.3)


@pytest.fixture
def device():
    with simulate_device() as simulated_device:
        yield simulated_device


def move_inputs(device, **inputs):
    return {name: torch.as_tensor(array).to(device) for name, array in inputs.items()}


def assert_same_result(actual, expected, tolerance=1e-4):
    assert actual.crf == expected.crf
    for name in ("labels", "before", "label_ids", "probs"):
        assert getattr(actual, name).is_meta
        assert_allclose(getattr(actual, name).cpu(), getattr(expected, name), atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("kind", "stride"), [("logits", 2), ("probs", 1)])
def test_terms_that_read_host_data_match_cpu(device, kind, stride):
    crf = CRF([*BATCHABLE_CRF.terms, EVERY_TERM["superpixels"], EVERY_TERM["object_cues"]], 3, 1.3, (0.5, 0, 0, -0.2))
    image, logits = create_batch((24, 32), 4, stride=stride)
    scores = (logits if kind == "logits" else logits.softmax(1) * (logits > -1))[0].movedim(0, -1)
    options = {"crf": crf, "detections": create_detections(crf.terms)[0], "exact": True}
    actual = refine(**move_inputs(device, image=image[0], **{kind: scores}), **options)
    expected = refine(image[0].numpy(), **{kind: scores.numpy()}, **options)
    assert_same_result(actual, expected)
    assert_allclose(actual.validity.cpu(), expected.validity, atol=1e-4)


SCORE_FORMS = {
    "coarse logits": lambda logits, labels: {"logits": logits},
    "coarse probs": lambda logits, labels: {"probs": logits.softmax(1)},
    "half logits": lambda logits, labels: {"logits": torch.nn.functional.interpolate(logits, labels.shape[1:]).half()},
    "sigmoid": lambda logits, labels: {"probs": (logits[:, 0] - logits[:, 1:].amax(1)).sigmoid()},
    "labels": lambda logits, labels: {"labels": 3 * labels},
    "coarse labels": lambda logits, labels: {"labels": labels[:, ::2, ::2].byte()},
    "bool labels": lambda logits, labels: {"labels": labels == 0},
    "one-hot": lambda logits, labels: {"probs": torch.eye(logits.shape[1])[labels].movedim(-1, 1)},
}


@pytest.mark.parametrize(
    ("form", "crf"),
    [
        *((form, BATCHABLE_CRF) for form in ("coarse logits", "coarse probs", "labels", "coarse labels")),
        *((form, None) for form in ("half logits", "sigmoid", "labels", "bool labels", "one-hot")),
    ],
)
def test_batch_equals_single_images_on_cpu(device, form, crf):
    images, logits, labels = create_region_batch(3)
    images = images / 255 if "probs" in form else images
    ((kind, scores),) = SCORE_FORMS[form](logits, labels).items()
    results = refine_batch(**move_inputs(device, images=images, **{kind: scores}), crf=crf)
    for actual, image, entry in zip(results, images, scores, strict=True):
        expected = refine(image, **{kind: entry}, crf=crf)
        assert actual.labels.dtype == expected.labels.dtype
        assert_same_result(actual, expected, 2e-3)


@pytest.mark.parametrize(
    ("form", "crf"), [("coarse probs", BATCHABLE_CRF), ("half logits", None), ("bool labels", None)]
)
def test_activity_does_not_grow_with_batch_size(device, form, crf):
    (images, logits, labels), counts = create_region_batch(2), []
    for repeat_count in (2, 3):
        inputs = {"images": images / 255} | SCORE_FORMS[form](logits, labels)
        inputs = move_inputs(device, **{name: torch.cat([array] * repeat_count) for name, array in inputs.items()})
        refine_batch(**inputs, crf=crf)  # Uploads the constants.
        with record_activity() as activity:
            assert refine_batch(**inputs, crf=crf).labels.is_meta
        counts.append(activity.get_counts())
    assert counts[0] == counts[1]
    assert len(activity.downloads) <= 20


@pytest.mark.parametrize("kind", ["logits", "labels"])
def test_checks_and_settings_read_only_samples(device, kind):
    images, logits, labels = create_region_batch(1)
    scores = logits if kind == "logits" else labels[:, None].float()
    image, scores = (torch.nn.functional.interpolate(x, (2048, 2048), mode="nearest")[0] for x in (images, scores))
    inputs = move_inputs(device, image=image, **{kind: scores if kind == "logits" else scores[0].byte()})
    with record_activity() as activity:
        choose_crf(**inputs)
    # The largest sample is a window of 720x720 labels.
    assert max(activity.downloads) < image.nbytes / 6


def test_mixed_sizes_and_options_match_cpu(device):
    images, _, labels = create_region_batch(2)
    unknown = labels[1, :40, :50].masked_fill(torch.arange(50) % 9 == 0, 255)
    inputs = [images[0], images[1, :, :40, :50]], [labels[0], unknown]
    crf = CRF([Refiner(2, max_distance=3), EVERY_TERM["appearance"]], 1)
    for options in ({}, {"nodata": 30}):
        results = refine_batch(
            [x.to(device) for x in inputs[0]], labels=[x.to(device) for x in inputs[1]], crf=crf, **options
        )
        for actual, image, mask in zip(results, *inputs, strict=True):
            assert_same_result(actual, refine(image, labels=mask, crf=crf, **options), 2e-3)


def test_invalid_entry_is_named(device):
    images, logits, labels = create_region_batch(2)
    is_second = torch.tensor([False, True]).view(2, 1, 1, 1)
    for inputs, message in [
        ({"images": images, "logits": logits.masked_fill(is_second, torch.nan)}, "NaN"),
        ({"images": images.float().masked_fill(is_second, torch.inf), "logits": logits}, "infinite"),
        ({"images": images, "probs": logits.softmax(1) - 2.0 * is_second}, "negative"),
        ({"images": images, "labels": labels + 0.5 * is_second[:, 0]}, "fractional"),
    ]:
        with pytest.raises(InputError, match=f"Image 1 of the batch: .*{message}"):
            refine_batch(**move_inputs(device, **inputs), crf="psa")


def test_refine_instances_matches_cpu(device):
    images, logits, _ = create_region_batch(1)
    image, planes = images[0], logits[0, :2] - logits[0].logsumexp(0) + 1
    actual = refine_instances(**move_inputs(device, image=image, logits=planes)).masks
    assert_array_equal(actual.cpu(), refine_instances(image, logits=planes).masks)


def test_predict_keeps_logits_on_device(device, monkeypatch):
    images, logits, _ = create_region_batch(1)
    image, full_logits = (
        images[0].permute(1, 2, 0).numpy(),
        torch.nn.functional.interpolate(logits, images.shape[2:])[0],
    )
    segmenter = Segmenter(create_network("fcn8s", 5, backbone="resnet18"), list("abcde"), crf="psa", device="cpu")
    monkeypatch.setattr(segmenter, "_run_network", lambda *_: full_logits)
    expected, full_logits = segmenter.refine(image), full_logits.to(device)
    with record_activity() as activity:
        actual = segmenter.refine(image)
    assert max(activity.downloads) < full_logits.nbytes / 4
    assert (actual.labels.dtype, type(actual.probs)) == (expected.labels.dtype, np.ndarray)
    assert_array_equal(actual.labels, expected.labels)
