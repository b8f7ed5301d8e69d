"""CRF settings and joint checkpoints of earlier releases load unchanged."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from crispseg import CRF, Balance, Contrast, InputError, LookAlikes, Superpixels, train
from crispseg.training import TrainConfig, layer_settings
from crispseg.training.checkpoint import CHECKPOINT_FILENAME, read_run_state, write_run_state
from tests.training.helpers import RecordingListener, create_dataset, create_tiny_segmenter


@pytest.fixture
def run_training(tmp_path):
    create_tiny_segmenter().save(tmp_path / "fcn")

    def run_training(name, interrupt_step=None, **overrides):
        settings = {"recipe": "crf-fcn", "detector": "none", "steps": 3, "batch_size": 2, "crop": 64, "save_every": 0}
        config = TrainConfig(**settings, **overrides, init=tmp_path / "fcn", out=tmp_path / name)
        return train(config, dataset=create_dataset(3), listener=RecordingListener(interrupt_step))

    return run_training


def test_crf_settings_round_trip_unchanged(tmp_path):
    """A model's digest includes this JSON, and a checkpoint stores the digest of its initial model."""
    stored = Path(__file__).with_name("crf-version-1.json")
    CRF.load(stored).save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == stored.read_text()


@pytest.mark.parametrize("recorded", [False, True], ids=["as of 0.1.0", "with its settings"])
def test_joint_run_resumes_with_initial_terms(run_training, tmp_path, monkeypatch, recorded):
    contrast = Contrast(0.15, radius=2, floor=0).with_guide()
    initial_crf = CRF([contrast, LookAlikes(10, 8, 1.5), Balance(15, 1.5), Superpixels(200, 0.5)], 5 + recorded)
    with monkeypatch.context() as patch:
        patch.setattr(layer_settings, "create_recipe_crf", lambda with_object_cues: initial_crf)
        uninterrupted = run_training("uninterrupted")
        with pytest.raises(KeyboardInterrupt):
            run_training("stopped", interrupt_step=2)
    if not recorded:
        state = read_run_state(tmp_path / "stopped")
        assert CRF.from_dict(json.loads(state.identity.pop("layer_contents"))) == initial_crf
        write_run_state(tmp_path / "stopped", state, load_file(tmp_path / "stopped" / CHECKPOINT_FILENAME))
    assert run_training("stopped").digest == uninterrupted.digest


def test_joint_run_rejects_changed_settings_file(run_training, tmp_path):
    CRF([Contrast()]).save(path := tmp_path / "crf.json")
    with pytest.raises(KeyboardInterrupt):
        run_training("stopped", interrupt_step=2, crf=str(path))
    CRF([Superpixels()]).save(path)
    with pytest.raises(InputError, match="layer: different contents"):
        run_training("stopped", crf=str(path))
