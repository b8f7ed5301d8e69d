"""The directory run in journal-0.2.0 was written by crispseg 0.2.0. Images a and b finished, and c failed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from crispseg.batch import Task, journal
from crispseg.cli.app import main
from crispseg.io import read_mask, write_mask
from crispseg.utils.fingerprint import compute_file_digest

COMMAND = ["refine", "images", "--logits", "scores", "--crf", "psa", "--out", "masks", "--overlay", "masks/overlays"]


@pytest.fixture(autouse=True)
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("journal-0.2.0"), tmp_path / "run"))


def create_task(name):
    inputs = Path(f"images/{name}.png"), Path(f"scores/{name}.npy")
    return Task(inputs, (Path(f"masks/{name}.png"), Path(f"masks/overlays/{name}.jpg")))


def test_journal_loads_all_claims_and_records():
    stored_journal = journal.Journal(Path("masks"))
    assert all(stored_journal.is_claimed(path) for name in "abc" for path in create_task(name).outputs)
    assert stored_journal.get_record(create_task("c")) is None
    for task in map(create_task, "ab"):
        actual_digests = [stamp.digest for stamp in stored_journal.get_record(task).stamps]
        assert actual_digests == [compute_file_digest(path) for path in (*task.inputs, *task.outputs)]


@pytest.mark.parametrize(("options", "done_count"), [([], 1), (["--iterations", "9"], 3)])
def test_refine_resumes_stored_run(capsys, options, done_count):
    """Other settings recompute the finished images, and need no --force to replace them."""
    assert main([*COMMAND, *options]) == 0
    assert capsys.readouterr().out.startswith(f"{done_count} done")
    for index, name in enumerate("abc"):
        assert np.array_equal(read_mask(f"masks/{name}.png"), np.tile(np.arange(16) >= 6 + index, (12, 1)))


def test_refine_keeps_corrected_mask_of_stored_run():
    write_mask("masks/a.png", corrected_mask := np.eye(12, 16, dtype=np.uint8))
    assert main(COMMAND) == 0
    assert np.array_equal(read_mask("masks/a.png"), corrected_mask)
    assert Path("masks/c.png").exists()
