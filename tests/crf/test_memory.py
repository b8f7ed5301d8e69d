"""Each term's memory estimate against the allocations that tracemalloc records."""

import tracemalloc
from math import prod

import numpy as np
import pytest

from crispseg import Appearance, Balance, Contrast, Detections, KeepArea, LookAlikes, Smoothness
from crispseg.backends.base import Message
from crispseg.backends.cpu import buffer_pool
from crispseg.backends.cpu.factory import create_cpu_backend
from crispseg.core.auxiliary_inputs import attach_auxiliary_inputs
from crispseg.core.guide_image import prepare_image
from crispseg.crf.mean_field import run_mean_field
from crispseg.crf.memory import estimate_inference_bytes, measure_vertex_densities
from crispseg.crf.terms.base import TermContext
from crispseg.crf.terms.pairwise import spatial_lattice_cache
from tests.backends.helpers import EVERY_TERM

SHAPE, ITERATIONS = (330, 340), 3


def measure_peak_bytes(term, guide_image, logits, exact):
    labels = np.arange(len(logits))
    spatial_lattice_cache.clear()
    tracemalloc.start()
    try:
        backend = create_cpu_backend(SHAPE, len(labels), iterations=ITERATIONS, tolerance=None if exact else 0.01)
        unary = Message(None, backend.pack_logits(logits, labels))
        factor = term.create_factor(TermContext(guide_image, backend, labels, labels, exact))
        run_mean_field(unary, [factor], ITERATIONS, backend, find_initial_argmax=True)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def create_terms(label_count):
    matrix = 1.1 - np.eye(label_count)
    return EVERY_TERM | {
        "dense_lattice": LookAlikes(2, 3, 1),
        "lattice_matrix": Appearance(2, 3, 1, compatibility=matrix),
        "stencil_matrix": Smoothness(1, 1, compatibility=matrix),
        "contrast_matrix": Contrast(compatibility=matrix),
        "fine_balance": Balance(1, 1),
        "fine_keep_area": KeepArea(1),
    }


@pytest.mark.parametrize("name", create_terms(2))
@pytest.mark.parametrize(("label_count", "exact"), [(2, True), (11, False)])
def test_estimate_inference_bytes_bounds_peak(monkeypatch, name, label_count, exact):
    # Pooled buffers are rounded up, and reusing one is not traced.
    monkeypatch.setattr(buffer_pool, "MAX_IDLE_BYTES", 0)
    rng, term = np.random.default_rng(0), create_terms(label_count)[name]
    guide_image = prepare_image(rng.integers(0, 40, (*SHAPE, 3), np.uint8), SHAPE, -1)
    guide_image = attach_auxiliary_inputs(guide_image, detections=Detections(None, [1], [0.9], [np.ones(SHAPE)]))
    logits = rng.standard_normal((label_count, prod(SHAPE)), np.float32)
    sizes = {"spacing": (1.0, 1.0), "channel_count": 3, "label_count": label_count}
    densities = measure_vertex_densities([term], [guide_image], np.arange(label_count), exact)
    estimate = estimate_inference_bytes([term], **sizes, vertex_densities=densities)
    # The first run may compile kernels, which allocates too.
    peak = min(measure_peak_bytes(term, guide_image, logits, exact) for _ in range(2)) / prod(SHAPE)
    assert peak <= estimate <= 4 * peak
