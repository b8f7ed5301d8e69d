import numpy as np
import pytest
from safetensors.torch import load_file

from crispseg.data import Dataset
from crispseg.segmenter import Segmenter
from crispseg.training.checkpoint import CHECKPOINT_FILENAME, read_run_state, write_run_state
from crispseg.training.run_directory import lock_run_directory
from crispseg.utils.errors import InputError
from tests.training.helpers import (
    LABELS,
    RecordingListener,
    create_dataset,
    create_tiny_segmenter,
    run_training,
)


def test_train_replaces_run_only_on_restart(tmp_path):
    first, listener = run_training(tmp_path).digest, RecordingListener()
    (tmp_path / "last/notes.txt").write_text("mine")
    assert (run_training(tmp_path, listener=listener).digest, listener.steps) == (first, [])
    with pytest.raises(InputError, match=r"lr: 0\.1 instead of 0\.0015"):
        run_training(tmp_path, lr=0.1)
    with pytest.raises(InputError, match="data: different contents"):
        run_training(tmp_path, create_dataset(first_seed=1))
    with pytest.raises(InputError, match="a model that it starts from"):
        run_training(tmp_path, init=tmp_path / "best", restart=True)
    with lock_run_directory(tmp_path), pytest.raises(InputError, match="Another run"):
        run_training(tmp_path, restart=True)
    assert Segmenter.load(tmp_path).digest == first
    assert "mean_iou" not in run_training(tmp_path, val_share=0, restart=True).info
    assert (tmp_path / "last/notes.txt").exists()


def test_train_rejects_directory_with_saved_model(tmp_path):
    create_tiny_segmenter().save(tmp_path)
    with pytest.raises(InputError, match="contains a model"):
        run_training(tmp_path, restart=True)


def flip_samples(dataset, field):
    samples = [sample._replace(**{field: getattr(sample, field)[:, ::-1]}) for sample in dataset]
    return Dataset.from_samples(samples, LABELS)


@pytest.mark.parametrize("split", ["dataset", "validation"])
@pytest.mark.parametrize("field", ["image", "mask"])
def test_resume_rejects_replaced_data_with_equal_names_and_class_counts(split, field, tmp_path):
    data = {"dataset": create_dataset(2), "validation": create_dataset(1, first_seed=9)}
    run_training(tmp_path, **data, steps=1)
    with pytest.raises(InputError, match=f"{field}s: different contents"):
        run_training(tmp_path, **data | {split: flip_samples(data[split], field)}, steps=1)


def test_resume_migrates_checkpoint_without_digests_and_value_range(tmp_path):
    dataset = create_dataset(2, convert=lambda image: image * np.uint16(9))
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path, dataset, RecordingListener(interrupt_step=2), save_every=0)
    state = read_run_state(tmp_path)
    for key in ("images_digest", "masks_digest", "value_range"):
        del state.identity[key]
    write_run_state(tmp_path, state, load_file(tmp_path / CHECKPOINT_FILENAME))

    model = run_training(tmp_path, dataset, save_every=0)
    values = np.stack([sample.image for sample in dataset])
    interior = values[(values > values.min()) & (values < values.max())]
    assert model.preprocessing.value_range == tuple(np.percentile(interior, [0.1, 99.9]))
    assert run_training(tmp_path, dataset).digest == model.digest
    with pytest.raises(InputError, match="images: different contents"):
        run_training(tmp_path, flip_samples(dataset, "image"))


def test_train_keeps_foreign_tensorboard_logs(tmp_path):
    (tmp_path / "logs").mkdir()
    (foreign_log := tmp_path / "logs/events.out.tfevents.1.host.2.0").write_bytes(b"events")
    for restart in (False, True):
        run_training(tmp_path, restart=restart, steps=1)
        assert foreign_log.read_bytes() == b"events"
        assert len(list((tmp_path / "logs").iterdir())) == 2


def test_restart_keeps_foreign_checkpoint(tmp_path):
    (tmp_path / CHECKPOINT_FILENAME).write_bytes(b"weights of another program")
    with pytest.raises(InputError, match="not a crispseg checkpoint"):
        run_training(tmp_path, restart=True)
    assert (tmp_path / CHECKPOINT_FILENAME).read_bytes() == b"weights of another program"
