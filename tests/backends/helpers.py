from dataclasses import replace
from math import prod

import numpy as np
import torch
from numpy.testing import assert_allclose

from crispseg.backends.base import Features, Message
from crispseg.core.detections import Detections
from crispseg.core.separable import Separable, Taps
from crispseg.crf.terms import TERMS, Affinity, Appearance, Contrast, ObjectCues, Smoothness, Superpixels
from tests.backends.reference import ReferenceBackend

REQUIRED_SETTINGS = {"sigma": 3, "color_sigma": 25, "weight": 0.8, "reach": 4}


def _create_example_term(term):
    fields = term.__dataclass_fields__
    return term(**{name: value for name, value in REQUIRED_SETTINGS.items() if name in fields})


EVERY_TERM = {
    **{name: _create_example_term(term) for name, term in TERMS.items() if name != "refiner"},
    "stencil": Smoothness(1, 1.5),
    "after": Appearance(4, 30, 2, normalization="after"),
    "unnormalized": Appearance(2, 20, 0.3, normalization="none"),
    "estimated_sigma": Contrast(),
    "guided": Contrast(0.2, radius=2).with_guide(4, hidden=2),
    "rings": Affinity((1, 3), 0.7, 25),
    "calibrated_cues": ObjectCues(score_bias=1),
    "superpixels": Superpixels(100, 2),
    "robust_pixels": Superpixels(5, 2),
    "mean": Superpixels(100, 2, "mean"),
    "potts": Superpixels(100, 0.2, "potts"),
    "potts_pixels": Superpixels(4, 1, "potts"),
}
"""One instance of each registered term, so that new terms are covered, and of each other code path."""


def create_batch(shape=(12, 16), label_count=3, image_count=1, seed=0, stride=1):
    """Return images with two noisy halves, and logits that approximately match them."""
    rng = np.random.default_rng(seed)
    is_right = np.arange(shape[-1]) >= shape[-1] // 2
    image = rng.integers(0, 30, (image_count, 3, *shape)) + 120 * is_right
    logits = rng.normal(0, 1, (image_count, label_count, *shape))
    logits[:, 0] += 4 * ~np.roll(is_right, 1)
    logits[:, 1] += 2 * np.roll(is_right, 1)
    coarse = logits[(..., *[slice(None, None, stride)] * len(shape))]
    return torch.tensor(image, dtype=torch.uint8), torch.tensor(coarse, dtype=torch.float32)


def create_detections(terms, image_count=1):
    if any(isinstance(term, ObjectCues) for term in terms):
        return [Detections([[1, 1, 7, 6], [4, 2, 12, 9]], [1, 2], [0.9, 0.7])] * image_count
    return None


def check_primitives(ops, channel_count=3):
    """Compare every primitive of a tensor backend with the reference backend."""
    shape, rng = ops.shape, np.random.default_rng(0)
    reference, pixel_count = ReferenceBackend(shape, ops.row_width), prod(shape)

    def assert_close(actual, expected):
        assert_allclose(ops.to_numpy(actual), expected, atol=2e-5 * max(1, np.abs(expected).max()))

    colors = rng.integers(0, 90, (pixel_count, channel_count)).astype(np.uint8)
    positions = [(axis, np.arange(size, dtype=np.float32) / 3) for axis, size in enumerate(shape)]
    features = Features(shape, positions, colors, np.full(channel_count, 30, np.float32))
    values, scale, gain = rng.random((pixel_count, ops.row_width)), rng.random(pixel_count), rng.random(ops.row_width)
    for reverse in (False, True):
        results = []
        for backend in (ops, reference):
            lattice = backend.build_lattice(features)
            operator = replace(lattice.operator, scale=backend.asarray(scale))
            table = backend.blur_lattice(
                lattice, backend.splat_values(operator, backend.asarray(values)), reverse=reverse
            )
            results.append(backend.slice_values(operator, table))
        assert_close(*results)

    index, weight = rng.integers(0, 7, (pixel_count, 3)), rng.random((pixel_count, 3))
    coarse = Separable.create_resize(tuple(-(-size // 2) for size in shape), shape)
    stencil = Separable(tuple(Taps.create_gaussian(size, 0.7) for size in shape))
    tables = [
        rng.normal(size=(row_count, ops.row_width))
        for row_count in (7, coarse.row_count, pixel_count, coarse.row_count)
    ]
    steps = []
    for backend in (ops, reference):
        operators = [backend.create_sparse_operator(index, weight, 7), coarse, stencil, replace(coarse, scale=scale)]
        messages = [
            Message(operator, *map(backend.asarray, (table, gain)))
            for operator, table in zip(operators, tables, strict=True)
        ]
        step = backend.run_step([Message(None, backend.asarray(values)), *messages], operators, keep_marginals=True)
        steps.append([step.marginals, *step.splatted_marginals])
    for pair in zip(*steps, strict=True):
        assert_close(*pair)
    products = ops.compute_entry_products(
        ops.create_sparse_operator(index, weight, 7), ops.asarray(values), ops.asarray(tables[0])
    )
    assert_close(products, np.einsum("nl,nkl->nk", values, tables[0][index]))

    matrix = rng.normal(size=(ops.row_width, ops.row_width))
    assert_close(ops.matmul(ops.asarray(values), ops.asarray(matrix)), values @ matrix)
    assert_close(ops.sum_outer_products(ops.asarray(values), ops.asarray(tables[2])), values.T @ tables[2])

    grad_output, table = rng.normal(size=values.shape), torch.tensor(values**4, requires_grad=True)
    log_ratios = torch.log1p(table / table.sum(1, keepdim=True) / 0.02)
    log_ratios.backward(torch.tensor(grad_output))
    for backend in (ops, reference):
        assert_allclose(
            backend.to_numpy(backend.compute_log_ratio(backend.asarray(values**4), 0.02)),
            log_ratios.detach(),
            atol=2e-6,
        )
    assert_close(
        ops.backpropagate_log_ratio(ops.asarray(values**4), 0.02, ops.asarray(grad_output)), table.grad.numpy()
    )
    assert not ops.compute_log_ratio(ops.asarray(0 * values), 0.02).any()

    for entries_per_row in (1, 2, 5, 8, 24):
        index, weight = rng.integers(0, 7, (pixel_count, entries_per_row)), rng.random((pixel_count, entries_per_row))
        assert_close(
            ops.slice_values(ops.create_sparse_operator(index, weight, 7), ops.asarray(tables[0])),
            np.einsum("nk,nkl->nl", weight, tables[0][index]),
        )

    offsets = rng.integers(-2, 3, (5, len(shape)))
    for pair in zip(
        ops.find_neighbors(offsets, ops.asarray(colors)), reference.find_neighbors(offsets, colors * 1.0), strict=True
    ):
        assert_close(*pair)


def compute_outputs_and_gradients(layer, image, logits, *args, **kwargs):
    layer.zero_grad()
    logits = logits.detach().clone().requires_grad_()
    out = layer(image, logits, *args, **kwargs)
    (out * torch.arange(out.numel(), device=out.device).view_as(out).cos()).sum().backward()
    return [x.detach().double().cpu() for x in (out, logits.grad, *(p.grad for p in layer.parameters()))]


def assert_all_close(actual, expected, tolerance=1e-4):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_allclose(actual_tensor, expected_tensor, atol=tolerance * max(1, float(expected_tensor.abs().max())))
