from functools import wraps
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crispseg import InputError
from crispseg.batch import refine_directory, refinement
from crispseg.io import read_mask
from crispseg.tiling import memory_limit
from tests.batch.helpers import read_files
from tests.io.helpers import write_nifti


@pytest.fixture
def write_sample(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("images", "scores"):
        Path(directory).mkdir()

    def write_repeated_scene(name, repeat_count=1):
        Image.fromarray(np.tile(scene.image, (repeat_count, repeat_count, 1))).save(f"images/{name}.png")
        np.save(f"scores/{name}.npy", np.tile(scene.probs, (1, repeat_count, repeat_count)))

    return write_repeated_scene


def test_refine_directory_returns_result_of_each_image(write_sample, scene):
    write_sample("a")
    Image.fromarray(scene.image).save("images/unpaired.png")
    outcome = refine_directory("images", "masks", probs="scores", crf="psa")
    assert [result.changed for result in outcome.done.values()] == [np.mean(scene.rough != scene.truth)]
    assert [task.inputs[0].name for task in outcome.failed] == ["unpaired.png"]
    assert np.array_equal(read_mask("masks/a.png"), scene.truth)
    assert len(refine_directory("images", "masks", probs="scores", crf="psa").skipped) == 1


def test_refine_directory_never_skips_with_opaque_option(write_sample):
    write_sample("a")
    for _ in range(2):
        assert len(refine_directory("images", "masks", probs="scores", adjust=lambda crf: crf).done) == 1


def test_refine_directory_rejects_invalid_arguments_once(write_sample):
    write_sample("a")
    with pytest.raises(TypeError, match="cfr"):
        refine_directory("images", "masks", probs="scores", cfr="psa")
    with pytest.raises(InputError, match="directories"):
        refine_directory("images", "masks", probs="scores/a.npy")


def test_refine_directory_gives_same_files_in_processes(write_sample, monkeypatch):
    write_sample("a")
    write_sample("b", 2)
    refine_directory("images", "threads", probs="scores", crf="psa")
    monkeypatch.setattr("crispseg.batch.runner._MAX_THREAD_WORKERS", 0)
    monkeypatch.setattr("crispseg.batch.runner._MIN_TASKS_PER_PROCESS", 1)
    assert len(refine_directory("images", "processes", probs="scores", crf="psa", workers=1).done) == 2
    assert read_files(Path("processes")) == read_files(Path("threads"))


def test_refine_directory_divides_memory_and_refines_large_image_alone(write_sample, monkeypatch):
    for name, repeat_count in (("a", 1), ("b", 1), ("large", 12)):
        write_sample(name, repeat_count)
    options = {"probs": "scores", "crf": "short-range", "memory": "40MB"}
    refine_directory("images", "sequential", workers=1, **options)
    limits, progress_calls, refine_file = [], [], refinement.refine_file

    @wraps(refine_file)
    def record_limit(image, **arguments):
        limits.append((image.stem, memory_limit.parse_size(arguments["memory"])))
        return refine_file(image, **arguments)

    monkeypatch.setattr(memory_limit, "_MIN_WORKER_BUDGET", 5_000_000)
    monkeypatch.setattr(refinement, "refine_file", record_limit)
    outcome = refine_directory(
        "images", "parallel", workers=3, progress=lambda *counts: progress_calls.append(counts), **options
    )
    assert sorted(limits[:3]) == [("a", 20_000_000), ("b", 20_000_000), ("large", 20_000_000)]
    assert limits[3:] == [("large", 40_000_000)]
    assert (len(outcome.done), outcome.failed, progress_calls[-1]) == (3, {}, (3, 3))
    assert read_files(Path("parallel")) == read_files(Path("sequential"))


def test_refine_directory_repeats_image_whose_sidecar_changed(write_sample):
    write_sample("a")
    for pixel_size in (1, 2):
        Path("images/a.pgw").write_text(f"{pixel_size}\n0\n0\n-{pixel_size}\n500\n900\n")
        assert len(refine_directory("images", "masks", probs="scores", crf="psa").done) == 1
    assert list(read_files(Path("masks"))) == ["a.tif"]


@pytest.mark.parametrize("kind", ["probs", "labels"])
def test_refine_directory_reads_nnunet_predictions_with_all_modalities(write_sample, scene, kind):
    """Only the second modality shows the boundaries."""
    volume, coarse_mask, truth = (
        np.stack([array] * 6, -1) for array in (scene.image[..., 0], scene.rough, scene.truth)
    )
    write_nifti("images/case_0000.nii.gz", np.full_like(volume, 50))
    write_nifti("images/case_0001.nii.gz", truth * np.uint8(100))
    write_nifti("scores/case.nii.gz", coarse_mask)
    np.savez("scores/case.npz", probabilities=np.stack([scene.probs] * 6, -1).transpose(0, 3, 2, 1))
    Path("scores/case.pkl").touch()
    assert not refine_directory("images", "masks", crf="psa", **{kind: "scores"}).failed
    assert np.array_equal(read_mask("masks/case_0000.nii.gz"), truth)
