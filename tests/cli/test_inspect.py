import json

import numpy as np
import pytest
from PIL import Image

from crispseg.cli.app import main
from crispseg.data import open_dataset, survey
from crispseg.utils.errors import InputError
from tests.data.helpers import (
    create_dataset_directory,
    create_image,
    create_mask,
    save_image,
    write_file,
)

MASKS = [create_mask(seed) for seed in range(4)]


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_dataset_directory(tmp_path / "data", MASKS)


def test_inspect_writes_summary_json_and_montage(dataset_directory, capsys):
    write_file(dataset_directory / "classes.txt", "sea\n[bold]land\nsun :smile:\nmoon")
    save_image(dataset_directory / "images/stray.png", create_image(9))
    assert main(["inspect", "data", "--json", "found.json"]) == 0
    displayed = capsys.readouterr().out
    for text in ("32 x 24 (4)", "[bold]land", "sun :smile:", "31.25%", "0.3125 (sea)", "In no mask: moon", "stray.png"):
        assert text in displayed
    result = json.loads((dataset_directory.parent / "found.json").read_text())
    assert [row["pixels"] for row in result["classes"]] == np.bincount(np.ravel(MASKS), minlength=4).tolist()
    assert Image.open("contact-sheet.png").width > 1000


def test_inspect_passes_options_to_dataset(dataset_directory):
    options = "--classes sea,land,sun --merge dry=land --merge dry=sun --rest wet --background dry --samples 0"
    assert main(["inspect", "data", "--json", "found.json", *options.split()]) == 0
    result = json.loads((dataset_directory.parent / "found.json").read_text())
    assert ([row["name"] for row in result["classes"]], result["background_rate"]) == (["wet", "dry"], 0.6875)
    assert not (dataset_directory.parent / "contact-sheet.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--merge land", "vehicle=car,bus"),
        ("--rest other", "Add one"),
        ("--ignore moon", "no class 'moon'"),
        ("--true-masks nowhere", "no file in"),
        ("--sheet data/masks/0.png", "overwrite the input"),
    ],
)
def test_inspect_rejects_invalid_options(dataset_directory, capsys, options, message):
    assert main(["inspect", "data", *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_inspect_is_repeatable_inside_dataset(dataset_directory, monkeypatch, capsys):
    monkeypatch.chdir(dataset_directory)
    outputs = [(main(["inspect", "."]), capsys.readouterr().out) for _ in range(2)]
    assert outputs[0] == outputs[1]
    assert "No problems" in outputs[0][1]


def test_survey_lists_every_unusable_sample(dataset_directory, capsys):
    write_file(dataset_directory / "images/0.png", (dataset_directory / "images/0.png").read_bytes()[:200])
    write_file(dataset_directory / "masks/1.png", "")
    save_image(dataset_directory / "masks/2.png", create_mask()[:20])
    result = survey(open_dataset(dataset_directory))
    assert result.usable_indices == [3]
    assert [problem.path for problem in result.problems] == [
        dataset_directory / "images/0.png",
        dataset_directory / "masks/1.png",
        dataset_directory / "masks/2.png",
    ]
    with pytest.raises(InputError, match="3 problems"):
        result.check_usable()
    assert main(["inspect", "data"]) == 1
    assert capsys.readouterr().out.count("error: ") == 3


@pytest.mark.parametrize(("name", "options"), [("contact-sheet.png", []), ("notes.json", ["--json", "notes.json"])])
def test_inspect_keeps_existing_file_without_force(dataset_directory, capsys, name, options):
    path = write_file(dataset_directory.parent / name, "my own file")
    assert main(["inspect", "data", *options]) == 1
    assert "--force" in capsys.readouterr().err
    assert path.read_text() == "my own file"
    assert main(["inspect", "data", *options, "--force"]) == 0
    assert path.read_bytes() != b"my own file"


def test_inspect_names_options_in_notes(dataset_directory, capsys):
    save_image(dataset_directory / "masks/0.png", np.where(create_mask() == 1, 255, create_mask()))
    assert main(["inspect", "data", "--samples", "0"]) == 0
    assert "--mask-values levels" in capsys.readouterr().out
