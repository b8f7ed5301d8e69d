"""`refine` with tensors, and torch beside threads and worker processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import DataLoader

from crispseg import CRF, refine
from crispseg.nn import CRFLayer
from tests.backends.helpers import EVERY_TERM, create_batch

MIXED_CRF = CRF([EVERY_TERM[name] for name in ("stencil", "appearance", "estimated_sigma", "superpixels")])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_tensor_inputs_give_tensor_results(scene, dtype):
    logits = torch.tensor(scene.probs).log().to(dtype)[None].requires_grad_()
    result = refine(torch.tensor(scene.image).permute(2, 0, 1) / 255, logits=logits, crf="psa")
    expected = refine(scene.image, logits=logits.detach().float().numpy(), crf="psa")
    assert (result.labels.dtype, result.before.dtype, result.probs.dtype) == (torch.int64, torch.int64, torch.float32)
    assert_array_equal(result.labels, scene.truth)
    assert_allclose(result.probs, expected.probs, atol=1e-5)
    assert (result.changed, result.vanished) == (expected.changed, ())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.bool, torch.float16])
def test_hard_labels_keep_their_dtype(scene, dtype):
    result = refine(scene.image, labels=torch.tensor(scene.rough == 2).to(dtype), crf="psa")
    assert result.labels.dtype == dtype
    assert_array_equal(result.labels, scene.truth == 2)


def test_vanished_class_is_reported():
    labels = torch.zeros(9, 9, dtype=torch.int64)
    labels[4, 4] = 7
    assert refine(torch.zeros(9, 9), labels=labels, crf="psa").vanished == (7,)


def run_forward_and_backward(seed):
    image, logits = create_batch((24, 32), seed=seed)
    CRFLayer(MIXED_CRF, 3)(image, logits.requires_grad_())[:, 0].sum().backward()
    return np.stack([refine(image[0], logits=logits[0], crf=MIXED_CRF).probs, logits.grad[0]])


class SceneDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, seed):
        return run_forward_and_backward(seed)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("runner", ["threads", "fork", "loader", "spawned loader"])
def test_workers_match_serial_results(runner):
    serial = [run_forward_and_backward(seed) for seed in range(8)]
    if runner == "threads":
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(run_forward_and_backward, range(8)))
    elif runner == "fork":
        if "fork" not in multiprocessing.get_all_start_methods():
            pytest.skip("this system cannot fork")
        with multiprocessing.get_context("fork").Pool(2, torch.set_num_threads, (1,)) as pool:
            results = pool.map(run_forward_and_backward, range(8))
    else:
        context, workers = ("spawn", 1) if runner == "spawned loader" else (None, 2)
        results = list(
            DataLoader(SceneDataset(), None, num_workers=workers, multiprocessing_context=context, timeout=300)
        )
    assert_array_equal(np.stack(results), serial)
