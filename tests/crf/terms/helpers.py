"""Comparisons of a term's message with its definition."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from crispseg.backends.cpu.backend import CpuBackend
from crispseg.core.auxiliary_inputs import attach_auxiliary_inputs
from crispseg.core.guide_image import prepare_image
from crispseg.crf.terms.base import TermContext
from tests.backends.reference import ReferenceBackend

MARGINALS = np.array([[0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.5, 0.25, 0.25]])
CHAIN = np.array([[0, 10, 40, 40]], np.uint8)
parametrize_backends = pytest.mark.parametrize("backend_type", [ReferenceBackend, CpuBackend])


def compute_costs(term, image, marginals, backend_type=ReferenceBackend, exact=True, segments=None, **image_options):
    """Return the term's message as a cost for each pixel and label."""
    shape, label_count = image.shape[:2], marginals.shape[1]
    guide_image = attach_auxiliary_inputs(
        prepare_image(image, shape, -1 if image.ndim == 3 else None, **image_options), segments=segments
    )
    backend = backend_type(shape, label_count)
    factor = term.create_factor(
        TermContext(guide_image, backend, np.arange(label_count), np.arange(label_count), exact)
    )
    padded = backend.asarray(np.pad(marginals, ((0, 0), (0, backend.row_width - label_count))))
    message, _ = factor.compute_message(
        padded if factor.splat_target is None else backend.splat_values(factor.splat_target, padded), None
    )
    return -backend.sum_messages([message])[:, :label_count]


def compute_expected_energy(energy, marginals):
    """Return the energy's expectation conditional on each pixel's label, by enumerating all labelings."""
    pixels, means = np.arange(len(marginals)), np.zeros_like(marginals)
    for labels in map(np.array, product(range(marginals.shape[1]), repeat=len(marginals))):
        means[pixels, labels] += energy(labels) * marginals[pixels, labels].prod() / marginals[pixels, labels]
    return means


def assert_same_effect(actual, expected, atol=1e-5):
    assert_allclose(actual - actual[:, :1], expected - expected[:, :1], atol=atol)


def create_random_case(shape=(2, 3)):
    rng = np.random.default_rng(1)
    return rng.integers(0, 90, (*shape, 3)).astype(np.uint8), rng.dirichlet([1, 1, 1], np.prod(shape))
