"""Bitwise equal results from every run, thread and process."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from crispseg import CRF, InputError, refine
from crispseg.utils.parallel import get_default_thread_count


@pytest.fixture
def large_inputs(scene):
    """Large enough to be split between threads."""
    noise = np.random.default_rng(0).normal(size=(3, 192, 256))
    return np.tile(scene.image, (8, 8, 1)), np.tile(np.log(scene.probs), (1, 8, 8)) + noise


@pytest.mark.parametrize("options", [{}, {"crf": "deeplab"}, {"crf": "psa", "exact": True}])
def test_refine_is_deterministic_for_any_thread_count(large_inputs, options):
    image, logits = large_inputs
    expected = refine(image, logits=logits, threads=1, **options).probs
    for threads in (1, 2, 2, 3, 7, None, 1, 2, 64):
        assert_array_equal(refine(image, logits=logits, threads=threads, **options).probs, expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["threads", *sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})])
def test_pools_match_serial_results(large_inputs, method):
    image, logits = large_inputs
    run_refine = partial(refine, logits=logits, crf=CRF.preset("deeplab"), threads=2)
    images = [np.roll(image, shift, 1) for shift in range(8)]
    expected = [run_refine(image) for image in images]
    if method == "threads":
        pool = ThreadPoolExecutor(4)
    else:
        pool = ProcessPoolExecutor(2 if method == "fork" else 1, multiprocessing.get_context(method))
    with pool:
        for result, serial in zip(pool.map(run_refine, images), expected, strict=True):
            assert_array_equal(result.probs, serial.probs)
            assert (result.crf, result.changed) == (serial.crf, serial.changed)
        assert method == "threads" or pool.submit(get_default_thread_count).result() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the loader's workers must be forked to see a local function")
def test_data_loader_workers_match_serial_results(large_inputs):
    torch = pytest.importorskip("torch")
    image, logits = large_inputs

    def run_refine(shift):
        return refine(np.roll(image, shift, 1), logits=logits).labels

    expected = [run_refine(shift) for shift in range(8)]
    options = {"batch_size": None, "num_workers": 2, "collate_fn": run_refine, "multiprocessing_context": "fork"}
    assert_array_equal(list(torch.utils.data.DataLoader(range(8), **options)), expected)


def test_presets_survive_pickling():
    assert all(pickle.loads(pickle.dumps(CRF.preset(name))) == CRF.preset(name) for name in CRF.presets())


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "all"])
def test_refine_refuses_invalid_thread_count(scene, threads):
    with pytest.raises(InputError, match="threads= must be an integer of at least 1"):
        refine(scene.image, probs=scene.probs, threads=threads)


def test_refine_runs_without_torch_pydensecrf_or_compiler(scene, base_labels, tmp_path):
    np.savez(tmp_path / "scene.npz", image=scene.image, probs=scene.probs)
    script = """
import os, sys
os.environ["PATH"] = ""
sys.modules.update(torch=None, pydensecrf=None)
import crispseg, numpy
assert "numba" not in sys.modules
numpy.save("labels.npy", crispseg.refine(**numpy.load("scene.npz")).labels)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert_array_equal(np.load(tmp_path / "labels.npy"), base_labels)
