import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from torch.nn.functional import nll_loss

from crispseg import CRF, Appearance, Contrast, InputError, Smoothness, Superpixels, refine
from crispseg.backends.tensor import factory
from crispseg.nn import CRFLayer
from tests.backends.helpers import (
    EVERY_TERM,
    assert_all_close,
    compute_outputs_and_gradients,
    create_batch,
    create_detections,
)
from tests.backends.simulated_device import record_activity, simulate_device

parametrize_terms = pytest.mark.parametrize("name", EVERY_TERM)
MIXED_CRF = CRF(
    [EVERY_TERM[name] for name in ("stencil", "appearance", "guided", "superpixels", "potts", "object_cues")], 3
)


def create_perturbed_layer(crf, label_count=3, **options):
    """Return a layer whose parameters all differ from their initial values."""
    layer, rng = CRFLayer(crf, label_count, **options), torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=rng)
    return layer


def to_tensor_batch(scene, count=1):
    image, logits = torch.tensor(scene.image).permute(2, 0, 1), torch.tensor(scene.probs).log()
    return image.expand(count, -1, -1, -1), logits.repeat(count, 1, 1, 1)


@parametrize_terms
@pytest.mark.parametrize("learn_compatibility", [False, True])
def test_layer_passes_gradcheck(name, learn_compatibility):
    # Some terms, such as `KeepArea`, respond only to changes that another term causes.
    terms, (image, logits) = [EVERY_TERM[name], Smoothness(0.5, 0.5)], create_batch((6, 10))
    layer = create_perturbed_layer(CRF(terms, 3), learn_compatibility=learn_compatibility).double()
    names, detections = dict(layer.named_parameters()), create_detections(terms)

    def run_layer(logits, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), (image, logits, detections))

    inputs = logits.double().requires_grad_(), *names.values()
    assert torch.autograd.gradcheck(run_layer, inputs, atol=1e-8, rtol=1e-5, fast_mode=True)
    gradients = torch.autograd.grad(run_layer(*inputs)[:, 1].sum(), inputs)
    assert all(gradient.any() for gradient in gradients)


def test_layer_passes_gradcheck_on_volume_with_nodata_and_guide():
    image, logits = create_batch((3, 4, 4), stride=2)
    layer = create_perturbed_layer(
        CRF([Appearance(2, 30, 2), Smoothness(1, 1), Contrast(0.3)], 2), spacing=(2, 1, 1)
    ).double()
    guide = torch.randn(1, 2, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = logits.double().requires_grad_(), guide.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, g: layer(image, x, guide=g, nodata=image[:, 0] < 5), inputs, atol=1e-8, rtol=1e-5, fast_mode=True
    )


@parametrize_terms
@pytest.mark.parametrize(("label_count", "learn_compatibility"), [(3, False), (21, True)])
def test_numba_gradients_match_float64(name, label_count, learn_compatibility):
    terms, (image, logits) = [EVERY_TERM[name]], create_batch((13, 17), label_count, stride=1 + label_count % 7 // 3)
    layer = create_perturbed_layer(CRF(terms, 3), label_count, learn_compatibility=learn_compatibility)
    detections = create_detections(terms)
    assert_all_close(*(compute_outputs_and_gradients(layer, image, x, detections) for x in (logits, logits.double())))


def test_layer_supports_block_rows_and_threads():
    image, logits = create_batch((130, 170), 35, stride=10)
    layer, results, thread_count = create_perturbed_layer(CRF(MIXED_CRF.terms[:-1], 2), 35), [], torch.get_num_threads()
    assert_all_close(
        *(compute_outputs_and_gradients(layer, image[..., :20, :20], x[..., :2, :2]) for x in (logits, logits.double()))
    )
    for count in (2, 2, 1):
        torch.set_num_threads(count)
        results.append(compute_outputs_and_gradients(layer, image, logits))
    torch.set_num_threads(thread_count)
    assert_all_close(results[0], results[1], 0)
    assert torch.equal(results[0][0], results[2][0])


@parametrize_terms
def test_refine_matches_layer(name):
    terms, (image, logits) = [EVERY_TERM[name]], create_batch((24, 32), stride=2)
    layer, detections = create_perturbed_layer(CRF(terms), exact=True), create_detections(terms)
    crf = CRF.from_dict(layer.to_crf().to_dict())
    result = refine(
        image[0].numpy(), logits=logits[0].numpy(), crf=crf, detections=detections and detections[0], exact=True
    )
    assert_allclose(layer(image, logits, detections)[0].exp().detach(), result.probs, atol=1e-4)


@pytest.mark.parametrize("learn_compatibility", [False, True])
def test_refine_matches_layer_on_real_scores(real_data, learn_compatibility):
    path = sorted((real_data / "scores" / "VOC2012").rglob("*.np*"))[0]
    logits, image = np.load(path), np.array(Image.open(real_data / "VOC2012" / "JPEGImages" / f"{path.stem}.jpg"))
    layer = create_perturbed_layer(
        CRF([Smoothness(1, 1), Appearance(60, 10, 4), Contrast(), Superpixels()]),
        21,
        learn_compatibility=learn_compatibility,
    )
    with torch.no_grad():
        actual = layer(torch.tensor(image).permute(2, 0, 1)[None] / 255, torch.tensor(logits)[None])[0].argmax(0)
    assert np.mean(actual.numpy() == refine(image, logits=logits, crf=layer.to_crf()).labels) >= 0.999


def test_batch_equals_individual_images():
    layer = create_perturbed_layer(MIXED_CRF)
    image, logits = create_batch(image_count=3)
    detections = [*create_detections(MIXED_CRF.terms, 2), None]
    image = image * torch.tensor([0.5, 3, 900]).view(3, 1, 1, 1)
    single_results = [layer(image[[index]], logits[[index]], [detections[index]]) for index in range(3)]
    for _ in range(10):
        assert torch.equal(layer(image, logits, detections), torch.cat(single_results))
    assert layer(image[:0], logits[:0]).shape == (0, 3, 12, 16)


@parametrize_terms
def test_batch_on_device_equals_individual_images_on_cpu(name):
    terms, (image, logits) = [EVERY_TERM[name], Smoothness(0.5, 0.5)], create_batch(image_count=3, stride=2)
    layer, detections = create_perturbed_layer(CRF(terms, 2)), create_detections(terms, 3)
    # The images have different value ranges, and only the second has nodata.
    image, nodata = image * torch.tensor([1 / 255, 1, 900]).view(3, 1, 1, 1), torch.zeros(3, 12, 16, dtype=torch.bool)
    nodata[1, :3] = True
    expected = compute_outputs_and_gradients(layer, image, logits, detections, nodata=nodata)
    with simulate_device() as device:
        image, logits, nodata = (tensor.to(device) for tensor in (image, logits, nodata))
        assert_all_close(
            compute_outputs_and_gradients(layer.to(device), image, logits, detections, nodata=nodata), expected
        )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_training_step_activity_does_not_grow_with_batch_size(dtype):
    terms, counts = [term for term in EVERY_TERM.values() if term.can_batch], []
    with simulate_device() as device:
        layer = CRFLayer(CRF(terms, 1), 3).to(device)
        for image_count in (2, 4):
            image, logits = (tensor.to(device) for tensor in create_batch((6, 8), image_count=image_count))
            image = image.to(dtype)
            layer(image, logits).sum().backward()
            with record_activity() as activity:
                layer(image, logits).sum().backward()
            counts.append(activity.get_counts())
    lattice_count = activity.launches["searchsorted"]
    assert counts[0] == counts[1]
    assert counts[0][1:] == (0, lattice_count + (dtype != torch.uint8))


@pytest.mark.parametrize(
    ("convert", "options", "nodata"),
    [
        (lambda image: torch.cat([image, 0 * image[:, :1] + 255], 1), {}, None),
        (lambda image: torch.cat([image, image[:, :1]], 1), {}, None),
        (lambda image: image.short() * 20 - 1000, {"value_range": (-500, 1500)}, None),
        (lambda image: image + 1e6, {"value_range": (0, 255)}, None),
        (lambda image: (image / 255).half(), {}, None),
        (lambda image: image.long(), {}, None),
        (lambda image: torch.where(image > 3, image, torch.nan), {}, np.nan),
    ],
)
def test_batched_layer_reads_any_image_as_cpu_does(convert, options, nodata):
    layer, (image, logits) = CRFLayer(CRF([Appearance(4, 20, 3)], 2), 3, **options), create_batch(image_count=2)
    actual, expected = (layer(convert(image), x, nodata=nodata).detach() for x in (logits.double(), logits))
    assert_all_close([actual], [expected])


def test_layer_resizes_larger_logits_as_refine_does():
    layer, (image, _), (_, logits) = CRFLayer("short-range", 3, exact=True), create_batch(), create_batch((27, 36))
    expected = refine(image[0], logits=logits[0], crf="short-range", exact=True).probs
    assert_allclose(layer(image, logits)[0].exp().detach(), expected, atol=1e-4)


def test_padding_does_not_affect_valid_pixels():
    layer = create_perturbed_layer(CRF([Appearance(4, 20, 3), Smoothness(3, 1), Contrast(), Superpixels()]))
    image, logits = create_batch()
    padding, segments = torch.arange(16).expand(1, 12, 16) >= 11, torch.arange(16).expand(1, 12, 16) // 4
    padded = layer(image, logits, nodata=padding, segments=segments)[..., :11]
    other = layer(image * ~padding, logits * ~padding, nodata=padding, segments=segments)[..., :11]
    assert torch.equal(padded, other)


def test_training_reduces_loss_with_nonzero_gradients(scene):
    layer, (image, logits) = CRFLayer(CRF([Smoothness(1, 0.3), Appearance(7, 10, 0.5)]), 3), to_tensor_batch(scene, 4)
    optimizer, truth, losses = torch.optim.Adam(layer.parameters(), 0.02), torch.tensor(scene.truth).long(), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(nll_loss(layer(image, logits.requires_grad_()), truth.expand(4, -1, -1)))
        losses[-1].backward()
        assert all(x.grad.isfinite().all() and x.grad.any() for x in (logits, *layer.parameters()))
        optimizer.step()
    assert (torch.stack(losses).diff() < 0).all()


def test_learned_guide_separates_low_contrast_classes():
    rng = torch.Generator().manual_seed(0)
    truth = (torch.arange(24) // 3 % 2).expand(1, 24, 24)
    image = torch.rand(1, 3, 24, 24, generator=rng)
    image[:, 2] = 0.4 + 0.1 * truth
    logits = torch.stack([1 - truth, truth], 1) + torch.randn(1, 2, 24, 24, generator=rng)
    errors = []
    for term in (color_term := Contrast(0.3, radius=2, floor=0), color_term.with_guide()):
        layer = CRFLayer(CRF([term], 3), 2)
        optimizer = torch.optim.Adam(layer.parameters(), 0.1)
        for _ in range(60):
            optimizer.zero_grad()
            nll_loss(layer(image, logits), truth).backward()
            optimizer.step()
        errors.append((refine(image[0], logits=logits[0], crf=layer.to_crf()).labels != truth[0]).float().mean())
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_change_output(dtype):
    layer = create_perturbed_layer(MIXED_CRF)
    image, logits = create_batch()
    detections = create_detections(MIXED_CRF.terms)
    expected = layer(image, logits.to(dtype).float(), detections)
    logits = logits.to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        out = layer(image, logits, detections)
        out[:, 0].mean().backward()
    assert torch.equal(out, expected)
    assert logits.grad.isfinite().all()
    assert layer.to(dtype)(image, logits, detections).dtype == torch.float32


def test_layer_runs_inside_compiled_model():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.crf = create_perturbed_layer(MIXED_CRF)

        def forward(self, image, logits):
            return self.crf(image, logits.sin()) * 2

    model, inputs = Model(), create_batch()
    expected = compute_outputs_and_gradients(model, *inputs)
    assert_all_close(compute_outputs_and_gradients(torch.compile(model, backend="aot_eager"), *inputs), expected, 1e-6)


def test_unused_parameters_receive_gradients():
    layer = CRFLayer(MIXED_CRF.replace(iterations=0), 3)
    image, logits = create_batch()
    assert_allclose(compute_outputs_and_gradients(layer, image, logits)[0], logits.log_softmax(1), atol=1e-6)


def test_layer_preserves_negative_infinity_and_nan():
    layer, (image, logits) = create_perturbed_layer(MIXED_CRF), create_batch(stride=2)
    logits[:, 2] = -torch.inf
    logits.requires_grad_()
    out = layer(image, logits)
    out[:, 0].mean().backward()
    assert not out[:, 2].exp().any()
    assert all(x.grad.isfinite().all() for x in (logits, *layer.parameters()))
    # A gradient scaler must see an overflow to skip the step, so NaN raises no error.
    assert layer(image, logits * torch.nan).isnan().any()


def test_layer_preserves_inputs_and_frees_graph(monkeypatch):
    references, create_ops = [], factory.create_tensor_ops

    def ops_for(*arguments, **options):
        ops = create_ops(*arguments, **options)
        references.append(weakref.ref(ops))
        return ops

    monkeypatch.setattr(factory, "create_tensor_ops", ops_for)
    layer, (image, logits) = create_perturbed_layer(MIXED_CRF), create_batch(label_count=3)
    out, gradient = layer(image, logits), torch.ones(1, 3, 12, 16)
    first, second = (torch.autograd.grad(out, [*layer.parameters()], gradient, retain_graph=True) for _ in range(2))
    assert_all_close([*first, image, logits, gradient], [*second, *create_batch(), torch.ones(1, 3, 12, 16)], 0)
    gc.disable()
    del out
    freed = references[0]() is None
    gc.enable()
    assert freed


def test_settings_and_state_round_trip():
    start = CRF([Appearance(7, 10, 0.6), EVERY_TERM["keep_area"], EVERY_TERM["object_cues"]], 4, 1.7, (0.1, 0, -0.3))
    assert CRFLayer(start, 3).to_crf() == start
    layer, inputs = create_perturbed_layer(MIXED_CRF), create_batch()
    loaded = CRFLayer(MIXED_CRF, 3)
    loaded.load_state_dict(layer.state_dict())
    for clone in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), CRFLayer(layer.to_crf(), 3)):
        assert_allclose(clone(*inputs).detach(), layer(*inputs).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x, z: layer(x[0], z[0]), r"Expected \(B, C, H, W\)"),
        (lambda layer, x, z: layer(x.numpy(), z), "must be a tensor"),
        (lambda layer, x, z: layer(x, z[:, :1]), "sigmoid"),
        (lambda layer, x, z: layer(x.permute(0, 2, 3, 1), z), "channels belong on axis 1"),
        (lambda layer, x, z: layer(x * torch.nan, z), "NaN"),
        (lambda layer, x, z: layer(x, z, [None, None]), "one entry for each"),
        (lambda layer, x, z: layer(x, z, segments=x[:, 0]), "no Superpixels term"),
        (lambda layer, x, z: layer(x, z.to("meta")), "Call layer.to"),
        (lambda *_: CRFLayer("psa", 1), "at least 2"),
        (lambda *_: CRFLayer(CRF([], bias=(0, 1)), 3), "covers 2 labels"),
        (lambda *_: CRFLayer(Contrast(), 3), "must be a CRF"),
    ],
)
def test_invalid_inputs_raise(call, message):
    with pytest.raises(InputError, match=message):
        call(CRFLayer("psa", 3), *create_batch())
