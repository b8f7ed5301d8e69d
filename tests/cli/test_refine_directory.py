import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from crispseg.cli.app import main
from crispseg.io import read_mask, write_mask
from tests.batch.helpers import read_files
from tests.data.test_mask_alignment import write_dicom_series

COMMAND = ["refine", "images", "--probs", "scores", "--crf", "psa"]


@pytest.fixture
def write_samples(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_samples(*names):
        for shift, name in enumerate(names):
            image, scores = Path("images", name), Path("scores", name).with_suffix(".npy")
            for path in (image, scores):
                path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.roll(scene.image, shift, 0)).save(image)
            np.save(scores, np.roll(scene.probs, shift, 1))

    return write_samples


def test_refine_mirrors_directory_and_repeats_only_changed_images(write_samples, scene, capsys):
    write_samples("a.png", "deep/a.bmp", "deep/b.tif")
    command = [*COMMAND, "--out", "images/masks", "--overlay", "views"]
    assert main(command) == 0
    for shift, name in enumerate(["a.png", "deep/a.png", "deep/b.tif"]):
        assert np.array_equal(read_mask(Path("images/masks", name)), np.roll(scene.truth, shift, 0))
    assert sorted(read_files(Path("views"))) == ["a.jpg", "deep/a.jpg", "deep/b.jpg"]
    np.save("scores/a.npy", scene.probs[::-1])
    assert main([*command, "--workers", "1"]) == main([*command, "--iterations", "4"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [(line.split()[0], "2 already finished" in line) for line in lines] == [
        ("3", False),
        ("1", True),
        ("3", False),
    ]
    assert main([*COMMAND, "--out", "elsewhere"]) == 0, "Earlier outputs must not be read as images."


def test_refine_lists_invalid_and_unpaired_files_and_continues(write_samples, capsys):
    write_samples("good.png", "cut.png", "lonely.png", "gone.png")
    Path("images/cut.png").write_bytes(Path("images/cut.png").read_bytes()[:200])
    Path("scores/lonely.npy").unlink()
    Path("images/gone.png").unlink()
    assert main(COMMAND) == 1
    captured = capsys.readouterr()
    assert all(name in captured.err for name in ("cut.png", "lonely.png", "gone.npy"))
    assert "2 failed" in captured.out
    assert list(read_files(Path("images-masks"))) == ["good.png"]


@pytest.mark.parametrize("out", ["images", "scores", "images/a.png"])
def test_refine_rejects_input_directory_as_output(write_samples, tmp_path, out):
    write_samples("a.png")
    initial_files = read_files(tmp_path)
    assert main([*COMMAND, "--out", out, "--force"]) == 1
    assert read_files(tmp_path) == initial_files


def test_refine_uses_one_id_per_color_across_directory(scene, tmp_path):
    colors = np.array([[0, 0, 0], [0, 200, 0], [200, 0, 0]], np.uint8)
    expected = {"all": scene.truth, "disc": (scene.truth == 2) * 2, "none": scene.truth * 0}
    for name, ids in expected.items():
        Image.fromarray(scene.image).save(tmp_path / f"{name}.png")
        Image.fromarray(colors[ids]).save(tmp_path / f"{name}_mask.png")
    assert main(["refine", str(tmp_path), "--labels", str(tmp_path), "--crf", "psa", "-o", str(tmp_path / "out")]) == 0
    for name, ids in expected.items():
        assert np.array_equal(read_mask(tmp_path / f"out/{name}.png"), ids)


def test_refine_preserves_ids_after_label_pruning(write_samples, scene):
    write_samples("a.png", "b.png")
    ids, logits = np.array([5, 90, 181]), np.random.default_rng(0).normal(-20, 1, (182, 24, 32)).astype(np.float16)
    for shift, name in enumerate("ab"):
        logits[ids] = np.log(np.roll(scene.probs, shift, 1))
        np.save(f"scores/{name}.npy", logits)
    assert main(["refine", "images", "--logits", "scores", "--crf", "psa"]) == 0
    assert np.array_equal(read_mask("images-masks/b.png"), ids[np.roll(scene.truth, 1, 0)])


def test_refine_keeps_corrected_mask_and_names_options_in_failures(write_samples, scene, capsys):
    write_samples("a.png", "b.png")
    assert main(COMMAND) == 0
    write_mask("images-masks/a.png", scene.rough)
    assert main(COMMAND) == 0
    assert "kept 1 modified output" in capsys.readouterr().err
    assert main([*COMMAND, "--iterations", "4"]) == 1
    captured = capsys.readouterr()
    assert "replace it with --force." in captured.err
    assert captured.out.startswith("1 done")
    assert np.array_equal(read_mask("images-masks/a.png"), scene.rough)


def test_refine_resumes_killed_directory_run(write_samples, capsys):
    write_samples(*(f"{index}.png" for index in range(120)))
    assert main([*COMMAND, "-o", "whole"]) == 0
    with subprocess.Popen([sys.executable, "-m", "crispseg", *COMMAND, "-o", "killed"]) as process:
        while len(list(Path("killed").glob("[0-9]*.png"))) < 20 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    expected_files, partial_run_files = read_files(Path("whole")), read_files(Path("killed"))
    assert all(expected_files[name] == data for name, data in partial_run_files.items() if not name.startswith("."))
    assert main([*COMMAND, "-o", "killed"]) == 0
    assert "already finished" in capsys.readouterr().out
    assert read_files(Path("killed")) == expected_files


def test_refine_treats_dicom_series_as_one_image(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, coarse_mask = np.stack([scene.truth] * 6), np.stack([scene.rough] * 6)
    write_dicom_series(Path("scans/case"), sitk.GetImageFromArray(truth * np.int16(500)))
    Path("coarse").mkdir()
    np.save("coarse/case.npy", coarse_mask)
    assert main(["refine", "scans/case", "--labels", "coarse/case.npy", "--crf", "psa"]) == 0
    assert main(["refine", "scans", "--labels", "coarse", "--crf", "psa"]) == 0
    for path in ("case-mask.nrrd", "scans-masks/case.nrrd"):
        assert np.array_equal(read_mask(path), truth)
