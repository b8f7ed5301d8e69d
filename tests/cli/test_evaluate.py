import io
import json
import sys

import pytest

from crispseg import CRF
from crispseg.cli.app import main
from tests.evaluation.helpers import write_scenes


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    write_scenes(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_command(line, expected_status=0):
        status, output = main(line.split()), capsys.readouterr()
        assert status == expected_status, output.err
        return output.out + output.err

    return run_command


def read_json(path):
    return json.loads(path.read_text())


def test_evaluate_prints_table_and_writes_json_and_report(run_command, tmp_path):
    output = run_command("evaluate data --probs probs --classes [red]sea,land,sun --json out.json --report out.html")
    stored = read_json(tmp_path / "out.json")
    assert stored["verdict"] in output
    assert "[red]sea" in output
    assert "sun: HD95 (px)" in output
    assert f"{100 * stored['rows'][0]['iou'][2]:.2f}" in next(line for line in output.splitlines() if "sun" in line)
    assert stored["verdict"] in (tmp_path / "out.html").read_text()


def test_evaluate_compares_several_settings_or_none(run_command, tmp_path):
    CRF.preset("irn").save(tmp_path / "mine.json")
    run_command("evaluate data --labels predicted --crf auto --crf psa --crf mine.json --json out.json")
    row_names = [row["name"] for row in read_json(tmp_path / "out.json")["rows"]]
    assert row_names == ["No CRF", "Default CRF", "CRF psa", "CRF mine.json"]
    assert "No CRF: boundary IoU is" in run_command("evaluate data --labels predicted --crf none --metric boundary-iou")


def test_evaluate_applies_result_options(run_command, tmp_path):
    (tmp_path / "groups.csv").write_text("image,patient\n" + "".join(f"scene{n}.png,{n // 4}\n" for n in range(8)))
    options = "--groups groups.csv --no-surface-metrics --letterbox 0,0,32,24 --no-report-images"
    assert "HD95" not in run_command(f"evaluate data --probs probs {options} --json out.json --report out.html")
    assert read_json(tmp_path / "out.json")["groups"] == list("00001111")
    assert "base64" not in (tmp_path / "out.html").read_text()


def test_evaluate_succeeds_with_cp1252_stdout(run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    run_command("evaluate data --probs probs --crf none --classes sea,道路,sun --report out.html")
    assert "道路" in (tmp_path / "out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["evaluate data --crf none --json", "tune data --crf psa --trials 1 --out"])
def test_command_replaces_only_its_own_unmodified_output(run_command, tmp_path, command):
    line, path = f"{command} out.json --probs probs", tmp_path / "out.json"
    run_command(line)
    run_command(line)
    path.write_text(edited_text := path.read_text() + "\n")
    assert "--force" in run_command(line, 1)
    assert path.read_text() == edited_text
    run_command(f"{line} --force")
    assert path.read_text() != edited_text


def test_tune_writes_settings_that_refine_reads(run_command, tmp_path):
    output = run_command(
        "tune data --probs probs --out crf.json --trials 3 --holdout 50% --add contrast --report a.html"
    )
    assert "Class biases alone" in output
    assert "from 4 other images" in output
    assert (tmp_path / "crf.study.json").exists()
    run_command("refine data/images --probs probs --crf crf.json --out refined --workers 1")
    run_command("evaluate data --labels refined --crf none --json files.json")
    run_command("evaluate data --probs probs --crf crf.json --json direct.json")
    file_rows, direct_rows = (read_json(tmp_path / name)["rows"] for name in ("files.json", "direct.json"))
    assert file_rows[0]["confusion"] == direct_rows[1]["confusion"] != direct_rows[0]["confusion"]


def test_tune_reads_detections_from_coco_file(run_command, tmp_path):
    boxes = [{"image_id": f"scene{n}", "category_id": 2, "bbox": [13, 4, 16, 16], "score": 0.9} for n in range(8)]
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    run_command(
        "tune data --probs probs --detections boxes.json --detection-ids --out crf.json --trials 1 --json a.json"
    )
    start = read_json(tmp_path / "a.json")["tuning"]["candidates"]["Starting CRF"]
    assert start["terms"][-1]["kind"] == "object_cues"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate data", "Give exactly one of --logits"),
        ("evaluate data --probs nowhere", "nowhere does not exist"),
        ("evaluate data --probs probs --report data/masks/scene0.png", "must end in .html"),
        ("evaluate data --logits predicted", "logits"),
        ("evaluate data --probs probs --crf fancy", "no preset and no file"),
        ("evaluate data --probs probs --groups patient", "--groups must be"),
        ("tune data --probs probs --out crf.txt", "must end in .json"),
        ("tune data --probs probs --out a.json --json a.json", "a.json"),
    ],
)
def test_invalid_command_line_gives_clear_error(run_command, line, message):
    assert message in run_command(line, 1)
