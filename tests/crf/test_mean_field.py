"""The mean-field loop must return the same quantities on every backend."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from crispseg import Appearance, Balance, Contrast
from crispseg.backends.base import Message
from crispseg.backends.cpu.active_set import ActiveSetBackend
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.backends.tensor.factory import create_torch_backend
from crispseg.core.guide_image import prepare_image
from crispseg.crf.mean_field import compute_mean_field_logits, run_mean_field
from crispseg.crf.terms.base import TermContext
from tests.backends.reference import ReferenceBackend

SHAPE, ACTIVE_LABELS, RESIDUAL_LABELS = (9, 13), np.array([0, 2, 3]), np.array([1, 4])
BACKENDS = {
    "cpu": CpuBackend,
    "active_set": partial(ActiveSetBackend, tolerance=1e-6, iterations=3),
    "numba_ops": partial(create_torch_backend, device=torch.device("cpu")),
    "torch_ops": partial(create_torch_backend, device=torch.device("cpu"), dtype=torch.float64),
}


def create_problem(create_backend, iterations):
    rng, backend = np.random.default_rng(0), create_backend(SHAPE, 3, residual_channel_count=1)
    logits = rng.normal(size=(5, np.prod(SHAPE))).astype(np.float32)
    logits[RESIDUAL_LABELS] = logits[ACTIVE_LABELS].max(axis=0) - 3
    guide_image = prepare_image(rng.integers(0, 60, (*SHAPE, 3), np.uint8), SHAPE, -1)
    context = TermContext(guide_image, backend, np.arange(5), ACTIVE_LABELS)
    factors = [term.create_factor(context) for term in (Appearance(3, 20, 2), Contrast(0.3), Balance(3, 0.5))]
    unary = Message(None, backend.pack_logits(logits, ACTIVE_LABELS, residual_labels=RESIDUAL_LABELS))
    return unary, factors, iterations, backend


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("iterations", [0, 3])
def test_run_mean_field_matches_reference_with_pruned_labels(name, iterations):
    expected = run_mean_field(*create_problem(ReferenceBackend, iterations), find_initial_argmax=True)
    actual = run_mean_field(*create_problem(BACKENDS[name], iterations), find_initial_argmax=True)
    assert_allclose(actual.marginals[:, :4], expected.marginals, atol=1e-4)
    assert_array_equal(actual.argmax_labels, expected.argmax_labels)
    assert_array_equal(actual.initial_argmax_labels, expected.initial_argmax_labels)
    assert (expected.argmax_labels != expected.initial_argmax_labels).any() == bool(iterations)


@pytest.mark.parametrize("name", ["cpu", "numba_ops", "torch_ops"])
def test_compute_mean_field_logits_omits_only_last_softmax(name):
    logits = compute_mean_field_logits(*create_problem(BACKENDS[name], 3))
    result = run_mean_field(*create_problem(BACKENDS[name], 3), find_argmax=False)
    assert_allclose(softmax(np.asarray(logits), axis=1), result.marginals, atol=1e-5)
    assert (result.argmax_labels, result.initial_argmax_labels) == (None, None)
