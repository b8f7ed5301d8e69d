"""The CPU kernels against the tensor operations, and the component filter against SciPy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from crispseg.kernels.components import remove_weak_components
from crispseg.refiner import network
from crispseg.refiner.cpu_ops import CpuOps
from crispseg.refiner.guide import create_guide
from crispseg.refiner.inference import refine_margins
from crispseg.refiner.tensor_ops import TensorOps
from crispseg.refiner.weights import load_weights
from tests.refiner.helpers import create_random_weights

TENSOR_OPS = TensorOps(torch.device("cpu"))


def create_inputs(shape, channel_count=3, plane_count=2):
    random = np.random.default_rng(0)
    colors = random.integers(256, size=(channel_count, *shape)).astype(np.uint8)
    margins = ndimage.gaussian_filter(random.normal(size=(plane_count, *shape)), (0, 8, 8))
    return colors, (10 * margins / margins.std()).astype(np.float32)


def convert_to_tensors(weights):
    return {name: torch.tensor(layer) for name, layer in weights.items()}


@pytest.mark.parametrize(
    ("shape", "channel_count", "stride", "has_nodata"),
    [((64, 64), 3, 1, False), ((37, 101), 1, 1, True), ((70, 45), 7, 2, True), ((1, 2), 3, 1, False)],
)
def test_refine_margins_cpu_matches_tensors(shape, channel_count, stride, has_nodata):
    (colors, margins), weights = create_inputs(shape, channel_count), create_random_weights()
    valid = (np.indices(shape).sum(0) % 47 > 9).astype(np.float32) if has_nodata else None
    options = (3.0, stride, (5, 70))
    actual = refine_margins(CpuOps(), weights, colors, valid, margins, *options)
    expected = refine_margins(TENSOR_OPS, convert_to_tensors(weights), colors, valid, torch.tensor(margins), *options)
    assert np.abs(actual - margins).max() > 1
    assert_allclose(actual, expected, atol=5e-3)


def test_describe_patches_cpu_matches_tensors():
    (colors, margins), weights = create_inputs((48, 48), 6), create_random_weights()
    arrays = (colors / 400).astype(np.float32).reshape(2, 3, 48, 48), np.ones((2, 48, 48), np.float32)
    actual = network.describe_patches(CpuOps(), weights, create_guide(*arrays), margins)
    guide = create_guide(*map(torch.tensor, arrays))
    expected = network.describe_patches(TENSOR_OPS, convert_to_tensors(weights), guide, torch.tensor(margins))
    assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("label_count", [1, 2, 5])
def test_margins_and_argmax_cpu_match_tensors(label_count):
    logits = np.random.default_rng(0).integers(4, size=(label_count, 5, 37)).astype(np.float32)
    assert_array_equal(CpuOps().find_argmax(logits[:, 1:, 2:]), logits[:, 1:, 2:].argmax(0))
    assert_array_equal(CpuOps().convert_to_margins(logits.copy()), TENSOR_OPS.convert_to_margins(torch.tensor(logits)))


@pytest.mark.parametrize(("level_count", "unused_layers"), [(1, ("coarse", "middle")), (2, ("coarse",))])
def test_refine_margins_skips_the_coarser_levels(level_count, unused_layers):
    (colors, margins), weights = create_inputs((64, 64), 3), create_random_weights()
    weights = {name: layer for name, layer in weights.items() if not name.startswith(unused_layers)}
    actual = refine_margins(CpuOps(), weights, colors, None, margins, 1.0, level_count=level_count)
    assert actual.shape == margins.shape
    assert np.abs(actual - margins).max() > 1


def test_refine_margins_is_independent_of_thread_count():
    colors, margins = create_inputs((128, 192))
    single, multiple = (
        refine_margins(CpuOps(count), load_weights("v1"), colors, None, margins, 3.0) for count in (1, 3)
    )
    assert_array_equal(single, multiple)


def test_run_stage_windows_match_whole_image(monkeypatch):
    colors, margins = create_inputs((200, 330), plane_count=3)
    expected = refine_margins(CpuOps(), load_weights("v1"), colors, None, margins, 3.0)
    monkeypatch.setattr(CpuOps, "max_window_side", 192)
    monkeypatch.setattr(CpuOps, "max_batch_pixels", 2 * 192**2)
    assert_allclose(refine_margins(CpuOps(), load_weights("v1"), colors, None, margins, 3.0), expected, atol=1e-3)


def test_remove_weak_components_matches_scipy():
    random = np.random.default_rng(0)
    labels = (ndimage.gaussian_filter(random.normal(size=(60, 70)), 1.2) > 0.25).astype(np.int32)
    margins = np.where(labels, random.normal(1, 2, labels.shape), 100).astype(np.float32)
    components, count = ndimage.label(labels, np.ones((3, 3)))
    initial_labels = random.integers(2, size=labels.shape, dtype=np.int32)
    is_strong = ndimage.sum_labels((1 + margins.clip(min=0)) * (1 + initial_labels), components, range(count + 1)) >= 30
    assert 0 < is_strong[1:].sum() < count
    expected = labels * is_strong[components]
    remove_weak_components(labels, margins, initial_labels, 30.0, 2.0)
    assert_array_equal(labels, expected)
