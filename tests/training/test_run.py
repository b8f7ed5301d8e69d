import multiprocessing.process

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from crispseg.segmenter import Segmenter
from crispseg.training.job import SegmenterJob
from crispseg.utils.errors import CrispsegError
from tests.training.helpers import (
    TINY_SETTINGS,
    compute_accuracy,
    create_dataset,
    run_training,
)


def test_train_learns_and_writes_models_and_logs(tmp_path):
    random_state = torch.get_rng_state()
    segmenter = run_training(tmp_path, create_dataset(12), steps=40, batch_size=4, lr=5e-3, validate_every=10)
    assert compute_accuracy(segmenter) > 0.9
    assert torch.equal(torch.get_rng_state(), random_state)
    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.step for event in logs.Scalars("train/loss")] == list(range(1, 41))
    best = max(logs.Scalars("val/mean_iou"), key=lambda event: event.value)
    assert (segmenter.info["step"], segmenter.info["mean_iou"]) == (best.step, pytest.approx(best.value))
    assert Segmenter.load(tmp_path / "last").info["step"] == 40


def test_train_stops_on_divergence_without_saving(tmp_path):
    with pytest.raises(CrispsegError, match="lower lr"):
        run_training(tmp_path, optimizer="sgd", lr=1e30, warmup=0, steps=9)
    assert not (tmp_path / "last").exists()


def test_weights_depend_on_seed_but_not_on_workers(tmp_path):
    first = run_training(tmp_path / "a").digest
    assert (
        run_training(tmp_path / "b", workers=1, cache_gb=0).digest
        == first
        != run_training(tmp_path / "c", seed=1).digest
    )


def test_train_selects_later_model_on_tied_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(SegmenterJob, "validate", lambda *_: {"val/mean_iou": 1.0})
    assert run_training(tmp_path, validate_every=1).info["step"] == TINY_SETTINGS["steps"]


def test_loader_workers_start_no_process(tmp_path, monkeypatch):
    """A worker process would import the calling script again, which then needs a __main__ guard."""
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    assert run_training(tmp_path, workers=2).info["step"] == TINY_SETTINGS["steps"]
