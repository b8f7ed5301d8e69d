import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crispseg.cli.app import main
from crispseg.io import read_mask
from crispseg.refinement import refine
from crispseg.segmenter import Segmenter
from crispseg.training.checkpoint import read_run_state
from tests.training.helpers import create_sample, write_dataset

SMALL_OPTIONS = "--network fcn8s --backbone test_resnet --no-pretrained --batch-size 4 --crop 64"

IMAGE, MASK = create_sample(99, (70, 90))


def run_cli(command_line, *arguments):
    return main([*command_line.split(), *map(str, arguments)])


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    data = write_dataset(directory / "data", 12)
    assert run_cli(f"train {SMALL_OPTIONS} --steps 30 --lr 5e-3 -o", directory / "model", data) == 0
    return directory


@pytest.fixture(autouse=True)
def _change_directory(trained_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data", "model"):
        Path(name).symlink_to(trained_directory / name)
    Image.fromarray(IMAGE).save("photo.png")


def test_predict_writes_mask_overlay_and_logits(capsys):
    assert run_cli("predict photo.png -m model --overlay seen.jpg --save-logits scores.npy") == 0
    mask = read_mask("photo-mask.png")
    assert (mask == MASK).mean() > 0.85
    np.testing.assert_array_equal(mask, Segmenter.load("model").predict(IMAGE))
    assert (np.load("scores.npy").argmax(0) == mask).mean() > 0.999
    assert Image.open("seen.jpg").size == (90, 70)
    assert f"disc {(mask == 1).mean():.1%}" in capsys.readouterr().err


def test_predict_with_crf_matches_refined_saved_logits():
    assert run_cli("predict photo.png -m model --max-side 64 -o plain.png") == 0
    assert run_cli("predict photo.png -m model --max-side 64 --crf psa -o crisp.png --save-logits scores.npy") == 0
    refined, logits = read_mask("crisp.png"), np.load("scores.npy")
    assert (refined == MASK).mean() > (read_mask("plain.png") == MASK).mean()
    assert logits.shape == (3, 49, 64)
    assert (refine(IMAGE, logits=logits, crf="psa").labels == refined).mean() > 0.999


@pytest.mark.parametrize("array", [IMAGE, IMAGE.transpose(2, 0, 1)])
def test_predict_accepts_either_channel_axis(array):
    np.save("photo.npy", array)
    assert run_cli("predict photo.npy -m model") == 0
    np.testing.assert_array_equal(np.load("photo-mask.npy"), Segmenter.load("model").predict(IMAGE))


def test_predict_directory_skips_invalid_and_finished_files(capsys):
    Path("photos/more").mkdir(parents=True)
    for name in ("a.jpg", "more/a.png"):
        Image.fromarray(IMAGE).save(f"photos/{name}")
    Path("photos/broken.png").write_text("not an image")
    assert run_cli("predict photos -m model -o photos/masks --overlay seen") == 1
    assert "broken.png" in capsys.readouterr().err
    np.testing.assert_array_equal(read_mask("photos/masks/more/a.png"), Segmenter.load("model").predict(IMAGE))
    assert Path("seen/a.jpg").is_file()
    Path("photos/broken.png").unlink()
    assert run_cli("predict photos -m model -o photos/masks --overlay seen") == 0
    assert "2 already finished" in capsys.readouterr().out
    assert run_cli("predict photos -m model -o photos/masks --overlay seen --crf auto") == 0
    assert "2 done" in capsys.readouterr().out


@pytest.mark.parametrize("options", ["", "--crf psa"])
def test_predict_preserves_georeferencing_and_nodata(options):
    rasterio = pytest.importorskip("rasterio")
    channels = IMAGE.transpose(2, 0, 1).astype(np.float32)
    channels[1, :9] = -9999
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open("scene.tif", "w", "GTiff", 90, 70, 3, dtype="float32", nodata=-9999, **georeference) as file:
        file.write(channels)
    assert run_cli(f"predict scene.tif -m model {options}") == 0
    with rasterio.open("scene-mask.tif") as file:
        assert (file.transform, file.nodata) == (georeference["transform"], 255)
        mask = file.read(1)
    assert (mask[:9] == 255).all()
    assert (mask[9:] == MASK[9:]).mean() > 0.75


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("predict missing.png -m model", "does not exist"),
        ("predict photo.png -m model -o photo.png", "photo.png"),
        ("predict photo.png -m model -o mask.jpg", "mask.jpg"),
        ("predict photo.png -m data", "contains no model"),
        ("predict data/images -m model -o data/images", "separate directory"),
        ("predict model -m model", "no images"),
        ("predict photo.png -m model --device gpu", "not a device"),
        ("export model -o photo.png", ".onnx"),
        (f"train data {SMALL_OPTIONS} -o model", "differs from this one"),
        ("train missing.toml", "missing.toml"),
        ("train data --lr 0", "lr is 0"),
    ],
)
def test_commands_reject_invalid_arguments_without_writing(command_line, message, capsys):
    assert run_cli(command_line) == 1
    error = capsys.readouterr().err
    assert message in error
    assert "bug in crispseg" not in error
    np.testing.assert_array_equal(Image.open("photo.png"), IMAGE)


def test_train_options_override_toml_file():
    Path("run.toml").write_text("data = 'data'\nout = 'run'\ninit = 'model'\nepochs = 9\nbatch_size = 2\ncrf = 'psa'")
    assert run_cli("train run.toml --steps 2 --merge thing=disc,bar --rest background") == 0
    segmenter = Segmenter.load("run")
    assert (segmenter.info["steps"], set(segmenter.labels.names)) == (2, {"thing", "background"})
    assert segmenter.crf.iterations == 10


def test_evaluate_and_tune_accept_model():
    assert run_cli("evaluate data --model model --crf psa --json result.json") == 0
    before, after = (row["figures"]["mean_iou"] for row in json.loads(Path("result.json").read_text())["rows"])
    assert 0.7 < before < after
    assert run_cli("tune data --model model --trials 2 --out crf.json") == 0
    assert run_cli("predict photo.png -m model --crf crf.json") == 0


def test_export_matches_torch_and_protects_existing_file():
    onnxruntime = pytest.importorskip("onnxruntime")
    Path("model.onnx").write_bytes(b"another model")
    assert run_cli("export model") == 1
    assert Path("model.onnx").read_bytes() == b"another model"
    assert run_cli("export model --force") == 0
    pixels = IMAGE.transpose(2, 0, 1)[None] / np.float32(255)
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": pixels})
    np.testing.assert_allclose(logits[0], Segmenter.load("model", precision="fp32").logits(IMAGE), atol=1e-3)


def test_compare_trains_variants_equally_and_writes_report(capsys):
    assert run_cli("compare data --init model --steps 2 --batch-size 2 --lr 1e-4 --val-share 0.25") == 0
    rows = [row["name"] for row in json.loads(Path("comparison/results.json").read_text())["rows"]]
    assert rows == ["plain", "bokeh", "Fusion", "Shrink", "trained on predicted masks", "oracle"]
    runs = [read_run_state(Path("comparison", name)) for name in ("plain", "bokeh", "shrink", "predicted")]
    assert len({(run.step, run.identity["seed"], run.identity["init_digest"]) for run in runs}) == 1
    assert not any(run.history for run in runs)
    assert "mIoU without the background" in capsys.readouterr().out
    assert "disc according to bokeh" in Path("comparison/report.html").read_text(encoding="utf-8")


def test_compare_protects_existing_report_before_training():
    Path("comparison").mkdir()
    Path("comparison/report.html").write_text("another report")
    assert run_cli("compare data --init model --steps 1 --batch-size 2") == 1
    assert [path.read_text() for path in Path("comparison").iterdir()] == ["another report"]


def test_commands_name_missing_torch_extra():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from crispseg.cli.app import main\n"
        "for line in ['train data', 'compare data', 'predict photo.png', 'export model']:\n"
        "    assert main(line.split()) == 1"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("[torch] extra")) == (0, 4), result.stderr
