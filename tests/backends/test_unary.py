"""The unary's primitives on each backend, against the reference backend and NumPy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from crispseg.backends.cpu import unary as cpu_unary
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.backends.tensor import unary as tensor_unary
from crispseg.backends.tensor.factory import create_torch_backend
from crispseg.refinement.unary import upsample_scores
from tests.backends.reference import ReferenceBackend

CPU = torch.device("cpu")


def create_logits(label_count=7, pixel_count=600):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 8, (label_count, pixel_count)).astype(np.float32)
    logits[1, ::3] = logits[:, 5] = -np.inf
    return logits, rng.normal(size=label_count).astype(np.float32)


@pytest.mark.parametrize("residual_labels", [[], [2], [2, 3, 6]])
@pytest.mark.parametrize("floor", [-1e20, -12.0])
def test_pack_logits_matches_reference(residual_labels, floor):
    (logits, bias), active_labels = create_logits(), np.array([0, 1, 5])
    logits[residual_labels] -= 50  # Pruned labels are never a pixel's maximum.
    options = {"residual_labels": np.array(residual_labels, np.int64), "inverse_temperature": 0.7, "floor": floor}
    sizes = {"shape": (20, 30), "label_count": 3, "residual_channel_count": min(1, len(residual_labels))}
    expected = ReferenceBackend(**sizes).pack_logits(logits, active_labels, bias=bias, **options)
    row = (0.7 * logits[:, 1] + bias)[active_labels]
    assert_allclose(expected[1, :3], np.maximum(row - row.max(), floor), atol=1e-5)
    for backend in (CpuBackend(**sizes), create_torch_backend(**sizes, device=CPU)):
        actual = backend.to_numpy(backend.pack_logits(logits, active_labels, bias=bias, **options))
        assert_allclose(actual[:, : expected.shape[1]], expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(("module", "convert"), [(cpu_unary, np.asarray), (tensor_unary, torch.tensor)])
def test_compute_min_logit_margins_matches_numpy(module, convert):
    logits, bias = create_logits()
    logits[3] -= 60
    logits = np.delete(logits, 5, axis=1)
    adjusted = 0.7 * logits + bias[:, None]
    expected = (adjusted.max(axis=0) - adjusted).min(axis=1)
    assert expected[3] > 1
    assert_allclose(module.compute_min_logit_margins(convert(logits), 0.7, bias, 1), expected, atol=1e-5)
    for invalid in (np.nan, np.inf):
        logits[4, 77] = invalid
        assert module.compute_min_logit_margins(convert(logits), 0.7, bias, 1) is None


def test_resize_planes_matches_upsample_scores():
    planes = torch.rand(3, 1, 5, 7, generator=torch.Generator().manual_seed(0))
    expected = upsample_scores(planes[:, 0], (13, 20))
    assert_allclose(tensor_unary.resize_planes(planes, (13, 20), -1)[:, 0], expected, atol=1e-6)
