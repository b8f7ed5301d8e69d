import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from crispseg.batch import run_tasks
from crispseg.io import read_mask
from crispseg.tiling import refine_file, refine_tiled
from tests.batch.helpers import copy_uppercase, create_tasks
from tests.tiling.helpers import create_blob_sample

OPTIONS = {"crf": "short-range", "tile": 60, "memory": "1MB"}  # 6 tiles, with the labels in a scratch file.


@pytest.fixture(autouse=True)
def sample_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, logits = create_blob_sample((120, 180))
    np.save("image.npy", image)
    np.save("logits.npy", logits)


def refine_sample(out="out/mask.tif", interrupt_count=None, **options):
    """Return the result, and the number of tiles that were reused before the first was computed."""
    completed_counts = []

    def record_progress(completed_count, tile_count):
        completed_counts.append(completed_count)
        if completed_count == interrupt_count:
            raise KeyboardInterrupt

    result = refine_file("image.npy", out, logits="logits.npy", progress=record_progress, **OPTIONS | options)
    return result, completed_counts[0]


def list_output_directory():
    return sorted(path.name for path in Path("out").iterdir())


def test_refine_file_resumes_after_kill():
    script = (
        "import os; from crispseg.tiling import refine_file\n"
        f"refine_file('image.npy', 'out/mask.tif', logits='logits.npy', **{OPTIONS!r},"
        " progress=lambda completed_count, _: completed_count == 4 and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert list(Path("out").glob(".partial-*"))
    (actual, reused_count), (expected, _) = refine_sample(), refine_sample("expected.tif")
    assert (reused_count, actual.changed, actual.vanished) == (4, expected.changed, expected.vanished)
    assert Path("out/mask.tif").read_bytes() == Path("expected.tif").read_bytes()
    assert list_output_directory() == [".crispseg-outputs.jsonl", "mask.tif"]


@pytest.mark.parametrize("change", ["scores", "image", "crf", "tile", "truncated checkpoint"])
def test_refine_file_recomputes_tiles_after_change(change):
    with pytest.raises(KeyboardInterrupt):
        refine_sample(interrupt_count=4)
    options = {"crf": {"crf": "psa"}, "tile": {"tile": 50}}.get(change, {})
    if change in ("scores", "image"):
        path = "logits.npy" if change == "scores" else "image.npy"
        np.save(path, np.roll(np.load(path), 1, axis=1))
    elif change == "truncated checkpoint":
        for path in Path("out").rglob("*.npz"):
            path.write_bytes(path.read_bytes()[:-30])
    assert refine_sample(**options)[1] == 0
    refine_sample("expected.tif", **options)
    assert np.array_equal(read_mask("out/mask.tif"), read_mask("expected.tif"))
    assert list_output_directory() == [".crispseg-outputs.jsonl", "mask.tif"]


def test_run_tasks_keeps_files_of_live_tiled_run(tmp_path):
    def run_directory(completed_count, tile_count):
        if completed_count == 2:
            assert list(Path("out").glob(".partial-*"))
            assert run_tasks(copy_uppercase, create_tasks(tmp_path, "a"), "out", {}).done

    arrays = {"image": np.load("image.npy"), "logits": np.load("logits.npy")}
    actual = refine_tiled(**arrays, out="out/mask.tif", progress=run_directory, **OPTIONS)
    assert np.array_equal(actual.labels, refine_tiled(**arrays, **OPTIONS).labels)
