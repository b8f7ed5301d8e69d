import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crispseg.cli.app import main
from crispseg.io import read_mask
from crispseg.tiling import refine_file
from crispseg.utils.errors import InputError, MissingExtraError

TRUTH = np.pad(np.ones((20, 30), np.uint8), ((6, 22), (8, 26)))
WORLD_FILE = "2\n0\n0\n-2\n101\n199\n"


@pytest.fixture(autouse=True)
def base_install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    monkeypatch.delitem(sys.modules, "crispseg.io.geotiff", raising=False)
    Image.fromarray(TRUTH).save("rough.png")


@pytest.mark.parametrize(
    ("name", "output"), [("a.png", "a-mask.png"), ("a.jpg", "a-mask.png"), ("a.tif", "a-mask.tif")]
)
def test_refine_accepts_world_file_without_geo_extra(name, output):
    Image.fromarray(TRUTH * 200).save(name)
    Path("a.wld").write_text(WORLD_FILE)
    Path("rough.pgw").write_text(WORLD_FILE)
    assert main(["refine", name, "--labels", "rough.png", "--crf", "irn"]) == 0
    assert np.mean(read_mask(output) == TRUTH) > 0.99
    assert Path(output).with_suffix(".pgw" if output.endswith("png") else ".tfw").read_text() == WORLD_FILE


def test_refine_keeps_foreign_world_file():
    Image.fromarray(TRUTH * 200).save("a.png")
    Path("a.pgw").write_text(WORLD_FILE)
    Path("out.pgw").write_text("other")
    with pytest.raises(InputError, match="already exists"):
        refine_file("a.png", "out.png", labels="rough.png", crf="irn")
    assert Path("out.pgw").read_text() == "other"


@pytest.mark.parametrize(
    ("sidecar", "text"),
    [
        ("rough.pgw", WORLD_FILE.replace("101", "121")),
        ("a.png.aux.xml", "<NoDataValue>0</NoDataValue>"),
        ("a.png.aux.xml", "<SRS>EPSG:32616</SRS>"),
    ],
)
def test_refine_requires_geo_extra_if_sidecar_changes_result(sidecar, text):
    Image.fromarray(TRUTH * 200).save("a.png")
    Path("a.pgw").write_text(WORLD_FILE)
    Path(sidecar).write_text(text)
    with pytest.raises(MissingExtraError, match="geo"):
        refine_file("a.png", "out.png", labels="rough.png", crf="irn")
