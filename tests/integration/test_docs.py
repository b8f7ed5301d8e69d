"""Every Python block and `crispseg` line of a Bash block in the docs runs, in order, in a directory of samples."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crispseg.cli.app import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def create_sample(seed):
    """A photo of three regions, its true mask, and logits whose argmax is shifted by a few pixels."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:96, :128]
    truth = (x >= rng.integers(30, 50)).astype(np.uint8)
    truth[(y - rng.integers(35, 60)) ** 2 + (x - 85) ** 2 < 600] = 2
    photo = np.array([[40, 60, 200], [60, 180, 70], [220, 50, 40]])[truth] + rng.integers(-6, 7, (96, 128, 3))
    logits = 1.5 * (np.arange(3)[:, None, None] == np.roll(truth, (2, 3), (0, 1))) + rng.normal(0, 0.1, (3, 96, 128))
    return photo.astype(np.uint8), truth, logits.astype(np.float32)


@pytest.fixture
def sample_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo, _, logits = create_sample(0)
    Image.fromarray(photo).save("photo.png")
    Image.fromarray(logits.argmax(0).astype(np.uint8)).save("rough.png")
    np.save("logits.npy", logits)
    np.save("probs.npy", np.exp(logits) / np.exp(logits).sum(0))
    for directory in ("dataset/images", "dataset/masks", "scores"):
        Path(directory).mkdir(parents=True)
    for number in range(8):
        photo, truth, logits = create_sample(number)
        Image.fromarray(photo).save(f"dataset/images/{number}.png")
        Image.fromarray(truth).save(f"dataset/masks/{number}.png")
        np.save(f"scores/{number}.npy", logits)


def run_command(line):
    try:
        return main(shlex.split(line, comments=True)[1:])
    except SystemExit as exit_request:
        return exit_request.code


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.stem)
def test_examples_run(page, sample_directory, monkeypatch):
    if page.stem == "recipes":
        pytest.importorskip("tests.integration.model_stand_ins").install_stand_ins(monkeypatch)
    namespace = {"__name__": "example"}
    for language, code in extract_examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("crispseg "):
                assert not run_command(line), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
