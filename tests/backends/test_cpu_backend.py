"""The fused CPU step against the reference backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg.backends.base import Message
from crispseg.backends.cpu.backend import CpuBackend
from crispseg.core.separable import Separable, Taps
from crispseg.kernels.row_ops import PADDING_LOGIT, get_row_layout
from tests.backends.reference import ReferenceBackend, create_table


def run_step_with_all_operators(backend, coarse_unary):
    rng, shape, label_count = np.random.default_rng(0), backend.shape, backend.label_count
    pixel_count = int(np.prod(shape))

    def create_random_table(row_count, padding=0):
        return create_table(backend, rng.normal(size=(row_count, label_count)), padding)

    coarse = Separable.create_resize(tuple(-(-size // 3) for size in shape), shape)
    stencil = Separable(tuple(Taps.create_gaussian(size, 1.0) for size in shape))
    scaled = Separable(coarse.axes, rng.random(pixel_count).astype(np.float32))
    sparse_operators = [
        backend.create_sparse_operator(rng.integers(0, 9, (pixel_count, k)), rng.random((pixel_count, k)), 9)
        for k in (1, 3, 6, 7)
    ]
    unary = (
        Message(coarse, create_random_table(coarse.row_count, PADDING_LOGIT))
        if coarse_unary
        else Message(None, create_random_table(pixel_count, PADDING_LOGIT))
    )
    messages = [
        Message(
            operator, create_random_table(operator.row_count), backend.pad_to_row_width(rng.normal(size=label_count))
        )
        for operator in (stencil, scaled, *sparse_operators)
    ]
    return backend.run_step([unary, *messages], [scaled, *sparse_operators], keep_marginals=True, find_argmax=True)


@pytest.mark.parametrize("label_count", [2, 3, 8, 9, 21, 32, 50])
@pytest.mark.parametrize("shape", [(1, 1), (1, 37), (23, 17), (3, 300), (5, 9, 7)])
@pytest.mark.parametrize("coarse_unary", [False, True])
def test_fused_step_matches_reference(shape, label_count, coarse_unary):
    actual, expected = (
        run_step_with_all_operators(backend_type(shape, label_count), coarse_unary)
        for backend_type in (CpuBackend, ReferenceBackend)
    )
    assert_allclose(actual.marginals[:, :label_count], expected.marginals, atol=1e-5)
    assert_array_equal(actual.argmax_labels, expected.argmax_labels)
    for splatted, expected_splatted in zip(actual.splatted_marginals, expected.splatted_marginals, strict=True):
        assert_allclose(splatted[:, :label_count], expected_splatted, rtol=1e-4, atol=1e-5)


def test_row_layouts_have_eight_variants():
    assert len({get_row_layout(count).variant for count in range(1, 1000)}) == 8
