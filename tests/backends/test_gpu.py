"""The Triton kernels: on a GPU, or with TRITON_INTERPRET=1 on the simulated device."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from crispseg import CRF, Appearance, Balance, InputError, LookAlikes, Smoothness, refine
from crispseg.backends.tensor import streams, triton_launch, triton_ops
from crispseg.backends.tensor.torch_ops import TorchOps
from crispseg.backends.tensor.triton_ops import TritonOps
from crispseg.nn import CRFLayer
from tests.backends.helpers import (
    EVERY_TERM,
    assert_all_close,
    check_primitives,
    compute_outputs_and_gradients,
    create_batch,
    create_detections,
)
from tests.backends.simulated_device import IS_INTERPRETED, record_activity

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(IS_INTERPRETED or not torch.cuda.is_available(), reason="there is no CUDA device")
SHAPE = (5, 7) if IS_INTERPRETED else (67, 93)
MIXED_CRF = CRF([Appearance(3, 25, 2), LookAlikes(3, 25, 0.8), Balance(4, 0.5), Smoothness(2, 1)], 2)


@pytest.fixture
def device(gpu_device, monkeypatch):
    if IS_INTERPRETED:
        # The interpreter's time follows the number of programs and loop iterations, and not the size of a block.
        monkeypatch.setattr(triton_ops, "RUN_LENGTH", 3)
        monkeypatch.setattr(triton_ops, "BLOCK_SIZE", 4096)
    return gpu_device


@pytest.mark.parametrize(
    ("shape", "label_count", "channel_count"), [((1, 1), 2, 9), (SHAPE, 21, 3), ((1, 2), 260, 1), ((2, 3, 3), 3, 1)]
)
def test_triton_ops_match_reference(device, shape, label_count, channel_count):
    check_primitives(TritonOps(shape, label_count, device, torch.float32), channel_count)


def test_find_simplices_rounds_as_torch_ops_on_faces(device):
    scaled = torch.tensor(np.random.default_rng(0).integers(-9, 9, (3, 300)) / 2, dtype=torch.float32)
    operands = [tensor.to(device) for tensor in (scaled, torch.tensor([1, 99, 9999, -10099]), torch.tensor([5, 2**62]))]
    actual, expected = (
        [result.cpu() for result in ops_type((150,), 2, device, torch.float32).find_simplices(*operands)]
        for ops_type in (TritonOps, TorchOps)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("distinct_count", [1, 40, 10**9])
def test_hash_table_numbers_each_key_once(device, distinct_count):
    rng, key_count = np.random.default_rng(0), 900 if IS_INTERPRETED else 3_000_000
    keys = torch.tensor(rng.integers(0, distinct_count, (key_count // 3, 3)) * 0x61C8864680B583EB)
    with torch.no_grad():
        ops = TritonOps((len(keys),), 2, device, torch.float32)
        operator = ops.connect_vertices(keys.to(device), None, torch.tensor([1, 2, -3]).to(device)).operator
    index, vertex_count = operator.index.cpu(), len(keys.unique())
    assert int(operator.used_row_count) == vertex_count
    assert torch.equal(index.unique(), torch.arange(vertex_count, dtype=torch.int32))
    assert torch.equal(keys.new_zeros(vertex_count).scatter_(0, index.flatten().long(), keys.flatten())[index], keys)


def test_layer_gradients_match_float64(device):
    crf = CRF([EVERY_TERM[name] for name in ("stencil", "guided", "balance")], 2)
    layer, (image, logits) = CRFLayer(crf, 3), create_batch(SHAPE, image_count=2, stride=2)
    nodata = image[:, 0] < 3
    expected = compute_outputs_and_gradients(layer, image, logits.double(), nodata=nodata)
    actual = compute_outputs_and_gradients(layer.to(device), image.to(device), logits.to(device), nodata=nodata)
    assert_all_close(actual, expected)


def test_layer_without_gradients_matches_float64(device):
    layer, (image, logits) = CRFLayer(CRF(MIXED_CRF.terms[:3], 1), 5), create_batch(SHAPE, 5, 2)
    with torch.no_grad():
        expected = layer(image, logits.double())
        assert_all_close([layer.to(device)(image.to(device), logits.to(device)).cpu()], [expected])


def count_activity(layer, image_count, device):
    """Record a repeated call without gradients. The counts do not depend on values, so no kernel is interpreted."""
    inputs = [tensor.to(device) for tensor in create_batch(SHAPE, layer.num_labels, image_count)]
    with torch.no_grad(), mock.patch.object(triton_launch, "_run_kernel") if IS_INTERPRETED else nullcontext():
        layer.to(device)(*inputs)
        with record_activity() as activity:
            layer(*inputs)
    return activity


@pytest.mark.parametrize("learn_compatibility", [False, True])
def test_layer_without_gradients_makes_no_transfer(device, learn_compatibility):
    layer = CRFLayer(MIXED_CRF, 5, learn_compatibility=learn_compatibility)
    small, large = (count_activity(layer, image_count, device) for image_count in (2, 16))
    assert small.launches == large.launches
    assert (large.uploads, large.downloads) == ([], [])
    assert (large.launches["insert_keys"], large.launches["mm"]) == (3, 0)


def test_dense_crf_iteration_takes_eight_launches(device):
    layer, counts = CRFLayer("pydensecrf", 3, learn_compatibility=False), []
    for layer.iterations in (4, 5):
        counts.append(count_activity(layer, 2, device).launches)
    assert counts[1] - counts[0] == {"run_step": 1, "blur_lattice": 5, "transform_rows": 2}
    assert counts[1].total() <= 100


def test_layer_reads_vertex_count_if_worst_case_does_not_fit(device):
    layer, (image, logits) = CRFLayer(CRF([Appearance(3, 25, 2)], 1), 3), create_batch(SHAPE)
    with torch.no_grad(), mock.patch.object(streams, "get_total_memory", return_value=0):
        expected, inputs = layer(image, logits), (image.to(device), logits.to(device))
        layer.to(device)
        with record_activity() as activity:
            actual = layer(*inputs)
    assert len(activity.downloads) == 1
    assert_all_close([actual.cpu()], [expected])


def test_training_step_makes_no_transfer_during_capture(device):
    layer, (image, logits) = CRFLayer(CRF(MIXED_CRF.terms[:1], 2), 3, value_range=(0, 1)), create_batch(SHAPE)
    expected = compute_outputs_and_gradients(layer, image / 255, logits)
    layer, image, logits = layer.to(device), (image / 255).to(device), logits.to(device)
    compute_outputs_and_gradients(layer, image, logits)
    with mock.patch.object(streams, "is_capturing", return_value=True):
        with record_activity() as activity:
            actual = compute_outputs_and_gradients(layer, image, logits)
        with pytest.raises(InputError, match="Run the same calls once"):
            layer(image[..., :-1], logits[..., :-1])
    assert (activity.uploads, len(activity.downloads)) == ([], len(actual))
    assert_all_close(actual, expected)


def test_deterministic_mode_is_bit_reproducible(device):
    layer, (image, logits) = CRFLayer(CRF([Appearance(3, 25, 2)], 1), 5), create_batch(SHAPE, 5, 2)
    expected = compute_outputs_and_gradients(layer, image, logits)
    layer, image, logits = layer.to(device), image.to(device), logits.to(device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with record_activity() as activity:
            results = [compute_outputs_and_gradients(layer, image, logits) for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_all_close(*results, 0)
    assert_all_close(results[0], expected)
    assert not {"insert_keys", "scatter_weighted_sum"} & set(activity.launches)


@needs_cuda
@pytest.mark.parametrize("name", EVERY_TERM)
def test_layer_on_cuda_matches_cpu(name):
    terms, (image, logits) = [EVERY_TERM[name]], create_batch(SHAPE, 21, 2)
    layer, detections = CRFLayer(CRF(terms), 21), create_detections(terms, 2)
    expected = compute_outputs_and_gradients(layer, image, logits, detections)
    with torch.autocast("cuda"):
        assert_all_close(
            compute_outputs_and_gradients(layer.cuda(), image.cuda(), logits.cuda(), detections), expected, 1e-3
        )


@needs_cuda
def test_cuda_graph_replays_layer_on_new_inputs():
    layer = CRFLayer(MIXED_CRF, 5).cuda()
    first, second = ([tensor.cuda() for tensor in create_batch(SHAPE, 5, 2, seed)] for seed in (0, 1))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = layer(*second)
        with torch.cuda.graph(graph):
            actual = layer(*first)
    torch._foreach_copy_(first, second)
    graph.replay()
    assert_all_close([actual.cpu()], [expected.cpu()])


def test_refine_returns_device_tensors(device, scene):
    image, probs = (torch.tensor(array).to(device) for array in (scene.image, scene.probs))
    result = refine(image, probs=probs, crf=CRF([Appearance(80, 13, 10)], 1))
    assert result.probs.device == result.labels.device == device
    assert result.labels.tolist() == scene.truth.tolist()
