"""The refiner's Triton kernels: on a GPU, or with TRITON_INTERPRET=1 on the simulated device."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from crispseg import CRF, Refiner, refine, refine_batch, refine_instances
from crispseg.kernels.components import remove_weak_components
from crispseg.refiner import network, triton_ops
from crispseg.refiner.guide import create_guide, downsample_guide
from crispseg.refiner.tensor_ops import TensorOps
from crispseg.refiner.triton_ops import TritonOps
from tests.backends.simulated_device import IS_INTERPRETED, record_activity
from tests.refinement.helpers import create_region_batch
from tests.refiner.helpers import create_random_weights

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter is too slow for whole images")


@pytest.fixture
def device(gpu_device, monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(triton_ops, "TILE_SIZE", 32)
        monkeypatch.setattr(triton_ops, "COMPONENT_BLOCK_SIZE", 1024)
    return gpu_device


@pytest.mark.parametrize(
    ("stage", "channel_count", "plane_count"), [(network.STAGES[0], 3, 1), (network.STAGES[-1], 1, 4)]
)
def test_stage_matches_tensor_ops(device, stage, channel_count, plane_count):
    random, shape = np.random.default_rng(0), (16, 32) if IS_INTERPRETED else (112, 80)
    coverage = torch.tensor(np.indices(2 * np.array(shape)).sum(0) % 47 > 9)[None].float()
    colors = torch.tensor(random.random((min(2, plane_count), channel_count, *coverage.shape[1:]))).float()
    guide = downsample_guide(create_guide(colors * coverage, coverage))
    ramp = np.linspace(-40, 20, shape[1]) + random.normal(0, 2, (plane_count, *shape))
    margins, log_errors = torch.tensor(ramp).float(), torch.linspace(0, 1, plane_count)
    weights, results = create_random_weights(), []
    for ops, target in ((TritonOps(device), device), (TensorOps(torch.device("cpu")), "cpu")):
        moved_guide = guide._make(part.to(target) if torch.is_tensor(part) else part for part in guide)
        inputs = (tensor.to(target) for tensor in (margins.clone(), margins.clamp(-12, 12), log_errors))
        results.append(
            network.run_stage(ops, ops.upload_weights(weights), stage._replace(radius=1), moved_guide, *inputs).cpu()
        )
    is_changed = (results[1] != margins)[:, guide.coverage[0] > 0]
    assert 0.1 < is_changed.float().mean() < 0.9
    assert_allclose(*results, atol=5e-3)


def remove_components(device, labels, margins, initial_labels, label_count):
    tensors = (torch.tensor(array).to(device) for array in (labels, margins, initial_labels))
    return TritonOps(device).remove_weak_components(*tensors, label_count, 30.0, 2.0).cpu()


def test_remove_weak_components_matches_cpu(device):
    random, shape = np.random.default_rng(0), (2, 30, 37) if IS_INTERPRETED else (3, 500, 700)
    labels = (ndimage.gaussian_filter(random.normal(size=shape), (0, 1.2, 1.2)) > 0.2).astype(np.int32)
    labels[:, :3] = -1
    labels[:, 3:5] = 0
    margins = np.where(labels, random.integers(-2, 4, shape), 100).astype(np.float32)
    initial_labels, expected = random.integers(2, size=shape, dtype=np.int32), labels.copy()
    for planes in zip(expected, margins, initial_labels, strict=True):
        remove_weak_components(*planes, 30.0, 2.0)
    assert 0 < (expected == 1).sum() < (labels == 1).sum()
    assert_array_equal(remove_components(device, labels, margins, initial_labels, 2), expected)


def test_nested_weak_components_are_removed(device):
    labels = np.full((1, 12, 12), 2, np.int32)
    labels[:, 4:7, 4:7], labels[:, 5, 5] = 0, 1
    assert (remove_components(device, labels, np.zeros(labels.shape, np.float32), labels, 3) == 2).all()


@needs_cuda
@pytest.mark.parametrize("kind", ["logits", "probs", "labels"])
@pytest.mark.parametrize("crf", [None, "psa", CRF([Refiner(12)])], ids=["default", "psa", "stride"])
def test_refine_batch_matches_cpu(device, kind, crf):
    images, logits, labels = create_region_batch(3, (200, 264))
    scores = {"logits": logits, "probs": logits.softmax(1), "labels": labels}[kind]
    results = refine_batch(images.to(device), **{kind: scores.to(device)}, crf=crf)
    for actual, image, entry in zip(results, images, scores, strict=True):
        expected = refine(image, **{kind: entry}, crf=crf)
        assert (actual.labels.device, actual.probs.device) == (device, device)
        assert (actual.labels.cpu() == expected.labels).float().mean() >= 0.999


@needs_cuda
def test_default_activity_does_not_grow_with_batch_size(device):
    (images, logits, _), counts = create_region_batch(2, (128, 160)), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for repeat_count in (1, 4):
            batch, scores = (torch.cat([tensor] * repeat_count).to(device) for tensor in (images, logits))
            refine_batch(batch, logits=scores)
            with record_activity() as activity:
                refine_batch(batch, logits=scores)
            counts.append(activity.get_counts())
    assert counts[0] == counts[1]


@needs_cuda
def test_refine_instances_matches_cpu(device):
    images, logits, _ = create_region_batch(1, (200, 264))
    planes = logits[0, :2] - logits[0].logsumexp(0) + 1
    actual = refine_instances(images[0].to(device), logits=planes.to(device)).masks
    assert (actual.cpu() == refine_instances(images[0], logits=planes).masks).float().mean() >= 0.999
